"""The flags of `harness.train --online`."""

from dataclasses import dataclass, fields, replace
from typing import Annotated

from pydantic import Field

from harness.cli.flags import SceneFlags
from harness.cli.training_flags import TrainingFlags
from harness.training.config import TrainingConfig
from harness.training.online.config import OnlineConfig, OnlineOptions
from scenes.catalog import list_scenes
from scenes.common.constraints import check_constraints
from scenes.common.errors import require
from scenes.robot_file import load_robot
from scenes.simulators.factory import select_backend

_SCHEDULE_FLAGS = ("steps", "batch_size", "learning_rate", "warmup_steps", "seed")
_SHARED_FLAGS = ("model", "init", "robot", "out", "save_steps", "wandb", *_SCHEDULE_FLAGS)
_DEFAULT_HOUSE_COUNT = 400
_MIN_BATCH_SIZE = 8


@dataclass(frozen=True)
class OnlineFlags(SceneFlags):
    online: bool = False
    """Train navwam-mini on its own episodes in --scenes, by DAgger and then PPO, with no dataset.
    The flags of scenes and simulators, and the next eight, need it. Without it, --robot gives the
    camera of the recordings on which navwam-mini is fine-tuned."""
    split: str | None = None
    """By default train."""
    houses: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """The number of generated houses. By default 400."""
    extra_houses: Annotated[int, Field(ge=0, le=100_000)] | None = None
    """Also train in this many plain generated houses, half each from the train and wild splits."""
    envs: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Parallel environments. By default 96."""
    frames_per_step: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """New frames for each optimiser step. By default 48."""
    encoder_batch_size: Annotated[int, Field(ge=0, le=4096)] | None = None
    """Goals, each with two views, in the encoder's batch; 0 freezes the encoder. By default 32."""
    init_encoder: str | None = None
    """Take the encoder from this checkpoint, and only the other weights from --init."""
    rl_fraction: Annotated[float, Field(ge=0, le=1)] | None = None
    """The final fraction of the steps that adds PPO's loss. By default 0.2."""


@dataclass(frozen=True)
class TrainFlags(OnlineFlags, TrainingFlags):
    """Train a model on trajectories, or with --online on its own. Repeat the command to resume."""

    def check_mode(self) -> None:
        """Raise if a flag is set that only the other kind of training reads."""
        for field in fields(TrainingFlags if self.online else OnlineFlags):
            flag = "--" + field.name.replace("_", "-")
            require(
                field.name in _SHARED_FLAGS or getattr(self, field.name) == field.default,
                f"{flag} does not apply to --online, which has no dataset. Drop one of them."
                if self.online
                else f"{flag} applies only to online training. Add --online, or drop it.",
            )

    def create_training_config(self) -> TrainingConfig:
        config, robot = super().create_training_config(), self.robot and load_robot(self.robot)
        options = replace(config.model_options, recording_robot=robot or None)
        return replace(config, model_options=options)

    def create_online_config(self) -> OnlineConfig:
        check_constraints(self)
        require(
            (self.batch_size or _MIN_BATCH_SIZE) >= _MIN_BATCH_SIZE,
            f"--batch-size is {self.batch_size}. With --online, use {_MIN_BATCH_SIZE} or more.",
        )
        values = {name: value for name, value in vars(self).items() if value is not None}
        options = {f.name: values[f.name] for f in fields(OnlineOptions) if f.name in values}
        selection = self.split or "train", self.houses or _DEFAULT_HOUSE_COUNT, self.hm3d_root
        scenes = list_scenes(self.scenes or "houses", *selection, self.placement_overrides)
        for split in ("train", "wild"):
            scenes += list_scenes("houses", split, (self.extra_houses or 0) // 2)
        return OnlineConfig(
            list(dict.fromkeys(scenes)),
            load_robot(self.robot or "diablo"),
            select_backend(self.sim or "embedded"),
            self.model and self.model.lower(),
            self.init,
            OnlineOptions(**options),
            {name: values[name] for name in _SCHEDULE_FLAGS if name in values},
            self.out,
            self.save_steps,
            self.wandb,
            self.init_encoder,
        )
