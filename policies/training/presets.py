"""Model options, and the training defaults of each model and phase. Imports no torch."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from policies.navwam.config import MODELS
from scenes.common.errors import require
from scenes.robot.profiles import Robot

_CONSTANT_RATE_FRACTION = 0.4


@dataclass(frozen=True)
class ModelOptions:
    """The model to train. A field that is None comes from the checkpoint, preset or data."""

    model: str | None = None
    init: str | None = None
    phase: int | None = None
    horizon: int | None = None
    step_s: float | None = None
    d_max_m: float | None = None
    targets: tuple[str, ...] | None = None
    goal: str | None = None
    goal_steps: int | None = None
    prompt: str | None = None
    text_encoder: str | None = None
    base: str | None = None
    variant: str | None = None
    lora_rank: int | None = None
    gradient_checkpointing: bool = True
    hints: bool = True
    recording_robot: Robot | None = None  # whose camera the recordings have

    def reject_other_options(self, model: str, *allowed: str) -> None:
        for name, value in vars(self).items():
            require(
                name in ("model", *allowed) or value == getattr(ModelOptions, name),
                f"{model} has no setting for {name}. Drop that flag.",
            )


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int  # of a step, over all processes
    learning_rate: float
    seed: int = 0
    micro_batch: int | None = None  # examples in one pass; by default the whole batch
    warmup_steps: int = 60
    decay: Literal["linear", "cosine"] = "linear"
    precision: Literal["fp32", "bf16"] = "fp32"

    def get_learning_rate(self, step: int) -> float:
        """Return the rate at `step`: linear warm-up, then cosine or constant-then-linear decay."""
        if self.decay == "cosine":
            progress = max(step - self.warmup_steps, 0) / max(self.steps - self.warmup_steps, 1)
            decay_factor = (1 + math.cos(math.pi * progress)) / 2
        else:
            decay_factor = (self.steps - step) / ((1 - _CONSTANT_RATE_FRACTION) * self.steps)
        return self.learning_rate * min((step + 1) / self.warmup_steps, 1, decay_factor)


@dataclass(frozen=True)
class Preset:
    family: str  # see learner.py
    schedule: Schedule  # its micro-batch is an upper limit, and bf16 applies only on GPUs
    save_steps: int = 100
    held_out: int = 128  # examples of each dataset on which errors are measured
    fine_tuning_rate: float | None = None  # the learning rate with --init, if not the schedule's


_NAVWAM = "policies.navwam.training.learner"
MINI_FAMILY = "policies.navwam.training.mini_learner"
_PAPER = Schedule(30_000, 32, 1e-4, 0, 8, 1000, "cosine", "bf16")
_BACKBONES = {
    "nano": Preset(_NAVWAM, Schedule(2000, 128, 0.004), fine_tuning_rate=0.0004),
    "mini": Preset(MINI_FAMILY, Schedule(600, 32, 0.001), 200),
    "cosmos-2b": Preset(_NAVWAM, _PAPER, 1000, 64),
    "cosmos-tiny": Preset(
        _NAVWAM, replace(_PAPER, steps=200, learning_rate=0.003, warmup_steps=10), 100, 8
    ),
}
PRESETS = {
    **{name: _BACKBONES[c.backbone] for name, c in MODELS.items() if c.backbone in _BACKBONES},
    "scout-senses": Preset(
        "policies.scout.perception_training",
        Schedule(7000, 32, 0.004),
        250,
        fine_tuning_rate=0.0004,
    ),
    "nwm-nano": Preset("policies.nwm.training", Schedule(8000, 64, 0.003), fine_tuning_rate=0.0003),
}
DEFAULT_MODEL = "navwam-nano"
ONLINE_SCHEDULE = Schedule(20_000, 256, 0.003)
ONLINE_FINE_TUNING_RATE = 0.0005


@dataclass(frozen=True)
class CurriculumPhase:
    """A training phase, which refits the time step, action scale and d_max to its data."""

    purpose: str
    horizon: int
    requires_simulation: bool = False
    requires_checkpoint: bool = True
    max_datasets: float = math.inf


PHASES = {
    1: CurriculumPhase(
        "pretraining in simulation", 16, requires_simulation=True, requires_checkpoint=False
    ),
    2: CurriculumPhase("joint fine-tuning on real data", 4),
    3: CurriculumPhase("fine-tuning on the test's own domain", 4, max_datasets=1),
}
