"""Run or resume a training job in its output directory, with its logs and progress bar."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import Accelerator

from harness.jobs.output_directory import claim_output_directory
from harness.jobs.progress import show_progress
from harness.versions import get_versions
from policies.training.distributed import is_main_process
from policies.training.learner import Learner
from policies.training.loader import BatchSampler
from policies.training.loop import Trainer, read_saved_step
from policies.training.monitor import TrainingMonitor, read_held_out_errors
from policies.training.presets import Schedule
from policies.training.sources import Source
from policies.training.wandb_tracker import start_wandb_tracker
from scenes.common.atomic_io import read_json, write_json

_FORMAT_VERSION = 2


class TrainingResult(NamedTuple):
    output_directory: Path
    name: str
    last_log_entry: dict[str, float] | None  # None if the job was already finished
    held_out: dict[str, Any]


@dataclass(frozen=True)
class TrainingSession:
    accelerator: Accelerator
    learner: Learner
    schedule: Schedule
    directory: Path
    wandb_project: str | None
    held_out: Mapping[str, Source] = field(default_factory=dict)
    held_out_count: int = 0  # examples of each source
    loader_workers: int = 0

    def run(
        self,
        settings: dict[str, Any],
        training_record: dict[str, Any],
        create_sampler: Callable[[Trainer], BatchSampler],
        save_steps: int,
    ) -> TrainingResult:
        """Train in one process of the group. `settings` identify the job."""
        directory, steps, last_log_entry = self.directory, self.schedule.steps, None
        with contextlib.ExitStack() as stack:
            if is_main_process():
                metadata = {"format_version": _FORMAT_VERSION, "versions": get_versions()}
                metadata["settings"] = settings
                _migrate_record(directory / "train.json")
                stack.enter_context(claim_output_directory(directory / "train.json", metadata))
            if read_saved_step(directory) < steps:
                trainer = self._create_trainer(training_record)
                tracker = None
                if self.wandb_project and is_main_process():
                    tracker = start_wandb_tracker(self.wandb_project, directory, settings)
                    stack.enter_context(tracker.tracker)  # ends the run, as failed after an error
                monitor = TrainingMonitor(directory, self.held_out, self.held_out_count, tracker)
                stack.callback(monitor.close)
                has_progress_bar = is_main_process() and trainer.step < steps
                bar = show_progress("Training steps", steps, trainer.step)
                advance = stack.enter_context(bar) if has_progress_bar else lambda _: None
                sample_batch = create_sampler(trainer)
                for _ in trainer.train(sample_batch, monitor, save_steps, self.loader_workers):
                    advance(1)
                last_log_entry = trainer.log[-1]
            elif is_main_process():
                print(
                    f"{directory} is already finished, at step {steps:,}, so nothing was "
                    "trained. To repeat it, change --out."
                )
        self.accelerator.wait_for_everyone()
        self.accelerator.free_memory()
        errors = read_held_out_errors(directory)
        return TrainingResult(directory, self.learner.name, last_log_entry, errors)

    def _create_trainer(self, training_record: dict[str, Any]) -> Trainer:
        directory = self.directory
        trainer = Trainer(self.accelerator, self.learner, self.schedule, directory, training_record)
        if is_main_process() and trainer.step == 0 < trainer.saved_step:
            print(
                f"{directory} has no resume state, so training starts again. Its checkpoint of "
                f"step {trainer.saved_step:,} is kept until training passes that step.",
                file=sys.stderr,
            )
        return trainer


def _migrate_record(path: Path) -> None:
    """Add to a NavWAM job of release 0.2.0 the empty `camera` that later configs have."""
    record = read_json(path, _FORMAT_VERSION) if path.is_file() else {}
    config = record.get("settings", {}).get("config", {})
    if "backbone" in config and "camera" not in config:
        config["camera"] = []
        write_json(path, record)
