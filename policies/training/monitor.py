"""Training outputs: the loss log, held-out errors, TensorBoard events and a tracker's log."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.tracking import GeneralTracker
from torch.utils.tensorboard import SummaryWriter

from policies.training.learner import Learner
from policies.training.sources import Source
from scenes.common.atomic_io import read_json, write_atomically, write_json

_LOG_FILE = "log.jsonl"
_HELD_OUT_FILE = "held_out.json"
_FORMAT_VERSION = 1
_IMAGE_GRID_ROWS = 8


def read_held_out_errors(directory: Path) -> dict[str, Any]:
    """Return the record in `directory`, whose `before` and `after` map datasets to errors."""
    path = directory / _HELD_OUT_FILE
    return read_json(path, _FORMAT_VERSION) if path.exists() else {"before": {}, "after": {}}


class TrainingMonitor:
    def __init__(
        self,
        directory: Path,
        held_out: Mapping[str, Source],
        example_count: int,
        tracker: GeneralTracker | None = None,
    ) -> None:
        """`tracker` receives all that TensorBoard does, and must be able to log images."""
        self._tracker = tracker
        self._directory, self._held_out, self._example_count = directory, held_out, example_count
        self._writer: SummaryWriter | None = None

    def write_log(self, log: list[dict[str, float]], learning_rate: float) -> None:
        with write_atomically(self._directory / _LOG_FILE) as temporary_path:
            temporary_path.write_text("".join(json.dumps(entry) + "\n" for entry in log))
        values = {**log[-1], "learning_rate": learning_rate}
        step = int(values.pop("step"))
        self._log_scalars("training", values, step)
        self._get_writer(step).flush()

    def evaluate_held_out(self, learner: Learner, step: int) -> None:
        """Write the errors of `learner` at `step`, always on the same examples and noise."""
        writer, errors = self._get_writer(step), {}
        for name, source in self._held_out.items():
            batch = learner.draw(source, self._example_count, np.random.default_rng(0))
            errors[name], images = learner.assess(batch)
            self._log_scalars(f"held_out/{name}", errors[name], step)
            if images is not None:
                grid = np.vstack([np.hstack(row) for row in images[:_IMAGE_GRID_ROWS]])
                writer.add_image(f"predicted_views/{name}", grid, step, dataformats="HWC")
                if self._tracker:
                    self._tracker.log_images({f"predicted_views/{name}": [grid]}, step=step)
        writer.flush()
        record = {**read_held_out_errors(self._directory), "after" if step else "before": errors}
        record.update(format_version=_FORMAT_VERSION, step=step, examples=self._example_count)
        write_json(self._directory / _HELD_OUT_FILE, record)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _log_scalars(self, section: str, values: Mapping[str, float], step: int) -> None:
        scalars = {f"{section}/{name}": value for name, value in values.items()}
        for tag, value in scalars.items():
            self._get_writer(step).add_scalar(tag, value, step)
        if self._tracker:
            self._tracker.log(scalars, step=step)

    def _get_writer(self, step: int) -> SummaryWriter:
        if self._writer is None:  # purge events that a killed run wrote after its last save
            self._writer = SummaryWriter(self._directory / "tensorboard", purge_step=step)
        return self._writer
