"""The flags that `harness.train` and `harness.ablation` share."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from harness.training.config import TrainingConfig, parse_datasets
from policies.training.presets import ModelOptions, Schedule
from scenes.common.constraints import check_constraints

StepCount = Annotated[int, Field(ge=1, le=100_000_000)]


@dataclass(frozen=True)
class TrainingFlags:
    """Train a model on simulated or recorded trajectories. Repeat the command to resume."""

    model: str | None = None
    """navwam-nano (the default), navwam-2b, navwam-tiny, direct, nwm-nano, scout-senses, or
    world-nano, world-2b or world-tiny for cosmos_cem. With --online, navwam-mini (the default),
    direct-mini or nwm-mini. With --init, the checkpoint's."""
    data: tuple[str, ...] = ()
    """DIR or DIR:WEIGHT; weights are fractions of a batch. By default the one dataset in data/."""
    out: Path | None = None
    """By default named after the settings."""
    init: str | None = None
    """Start from this checkpoint; navwam-nano names the shipped one."""
    phase: Literal[1, 2, 3] | None = None
    """The paper's curriculum: simulation at H = 16, mixed real data, then the test's domain."""
    steps: StepCount | None = None
    """This and the next four default to the model's preset."""
    batch_size: Annotated[int, Field(ge=2, le=16_384)] | None = None
    """Examples in a step, over all processes."""
    micro_batch: Annotated[int, Field(ge=1, le=16_384)] | None = None
    """Examples in one pass, which determines memory use."""
    learning_rate: Annotated[float, Field(ge=1e-8, le=1)] | None = None
    """With --init, the small models' default is a tenth of that for training from scratch."""
    warmup_steps: StepCount | None = None
    seed: Annotated[int, Field(ge=0, le=2**32)] = 0
    horizon: Annotated[int, Field(ge=1, le=64)] | None = None
    """Waypoints in a chunk. By default the phase's, the checkpoint's or the first dataset's."""
    step_s: Annotated[float, Field(ge=0.01, le=10)] | None = None
    """Seconds between waypoints. By default the checkpoint's or the first dataset's."""
    d_max: Annotated[float, Field(ge=0.1, le=1000)] | None = None
    """The distance in metres at which the value reaches 0. By default the data's."""
    goal: Literal["image", "text"] | None = None
    """The goal modality. By default the checkpoint's, or image."""
    goal_steps: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """The farthest hindsight goal in a recording, by default 20 steps. If it is given, simulated
    data is treated as a recording too."""
    prompt: str | None = None
    """What a Cosmos model with an image goal reads as its text. By default nothing."""
    text_encoder: str | None = None
    """A T5's directory or hub name. By default Cosmos's own for 2B, and otherwise t5-small."""
    base: str | None = None
    """A copy of nvidia/Cosmos-Predict2-2B-Video2World, to use instead of the hub."""
    variant: str | None = None
    """Which of its checkpoints. By default 480p-16fps."""
    lora_rank: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Train adapters of this rank instead of all of Cosmos's weights."""
    gradient_checkpointing: bool = True
    """Recompute Cosmos's activations in the backward pass, to save memory."""
    hints: bool = True
    """Nano's auxiliary losses: depth, correspondences, goal pose, clearance and collision."""
    precision: Literal["fp32", "bf16"] | None = None
    """By default bf16 for Cosmos on a GPU, and otherwise fp32."""
    processes: Annotated[int, Field(ge=1, le=64)] | None = None
    """By default one for each GPU, or one on the CPU."""
    save_steps: StepCount | None = None
    """Steps between checkpoints. By default 1,000 for 2B, and otherwise 100."""
    loader_workers: Annotated[int, Field(ge=0, le=64)] | None = None
    """Processes that prefetch batches for each training process. By default 2 on a GPU, else 0."""
    wandb: str | None = None
    """Also log to this Weights & Biases project, given as PROJECT or ENTITY/PROJECT."""

    def create_training_config(self) -> TrainingConfig:
        check_constraints(self)
        values = {name: value for name, value in vars(self).items() if value is not None}
        values.update(model=self.model and self.model.lower(), d_max_m=self.d_max)
        options, schedule = (
            {field.name: values[field.name] for field in fields(kind) if field.name in values}
            for kind in (ModelOptions, Schedule)
        )
        execution = (self.out, self.processes, self.save_steps, self.loader_workers, self.wandb)
        datasets = parse_datasets(self.data)
        return TrainingConfig(datasets, ModelOptions(**options), schedule, *execution)
