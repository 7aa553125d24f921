"""The configuration of an online training job. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scenes.catalog import SceneRef
from scenes.robot.profiles import Robot


@dataclass(frozen=True)
class OnlineOptions:
    """The settings that are particular to online training, and part of the job's identity."""

    envs: int = 96
    frames_per_step: int = 48
    encoder_batch_size: int = 32  # 0 freezes the encoder
    rl_fraction: float = 0.2


@dataclass(frozen=True)
class OnlineConfig:
    scenes: Sequence[SceneRef]
    robot: Robot
    simulator: str
    model: str | None = None
    init: str | None = None
    options: OnlineOptions = field(default_factory=OnlineOptions)
    schedule: dict[str, Any] = field(default_factory=dict)  # overrides of the defaults
    output_directory: Path | None = None
    save_steps: int | None = None
    wandb_project: str | None = None
    init_encoder: str | None = None
