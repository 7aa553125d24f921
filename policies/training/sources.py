"""Weighted training datasets, and the rule for mixing different frame rates.

A model has one time step. A step spans the nearest whole number of a dataset's frames, and at least
one. Metres and radians are never rescaled for a dataset.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from policies.datasets.dataset import Dataset
from policies.datasets.frame_store import FrameStore
from scenes.robot.frames import to_body
from scenes.robot.profiles import Robot

_SCALE_SAMPLE_COUNT = 4000
_MIN_SCALE = 0.01  # metres or radians, to avoid dividing by zero if the data never moves or turns


@dataclass(frozen=True)
class Source:
    dataset: Dataset
    frames: FrameStore
    weight: float = 1.0

    @property
    def robot(self) -> Robot | None:
        """The robot of simulated data, the only kind with expert chunks, depth and clearance."""
        manifest = self.dataset.manifest
        return Robot(**manifest["settings"]["robot"]) if manifest else None

    def get_stride(self, step_s: float) -> int:
        return compute_stride(self.dataset, step_s)


Sampler = Callable[[Source, int, Generator], Any]  # returns a named tuple of arrays


def compute_stride(dataset: Dataset, step_s: float) -> int:
    """Return the number of frames of `dataset` in a model step of `step_s`."""
    return max(int(step_s / dataset.step_s + 0.5), 1)


class Scales(NamedTuple):
    step_s: float
    step_m: float
    step_rad: float
    d_max_m: float


def fit_scales(sources: Sequence[Source], step_s: float | None) -> Scales:
    """Return `step_s` (by default the first dataset's) and the maximum of each other scale."""
    step_s = step_s or sources[0].dataset.step_s
    scales = [_measure_scales(source, source.get_stride(step_s)) for source in sources]
    return Scales(step_s, *np.max(scales, 0).clip(_MIN_SCALE).tolist())


def _measure_scales(source: Source, stride: int) -> tuple[float, float, float]:
    frames, manifest, robot = source.frames, source.dataset.manifest, source.robot
    if manifest and robot:
        span_s = stride * source.dataset.step_s
        return robot.max_speed_m_s * span_s, robot.max_turn_rad_s * span_s, manifest["d_max"]
    indices = np.random.default_rng(0).integers(len(frames), size=_SCALE_SAMPLE_COUNT)
    rows = frames.read_rows(indices)
    next_rows = frames.read_rows(indices + np.minimum(stride, rows["frames_left"]))
    forward_m, left_m, turn_rad = to_body(rows["pose"], next_rows["pose"]).T
    step_m, step_rad = np.percentile([np.hypot(forward_m, left_m), np.abs(turn_rad)], 99, axis=1)
    return step_m, step_rad, frames.metadata["long_m"]


def sample_mixed_batch(
    sources: Sequence[Source], sampler: Sampler, group_size: int, size: int, rng: Generator
) -> Any:
    """Return `size` examples from `sources`, as the named tuple of arrays of `sampler`.

    Each group of `group_size` consecutive rows comes from one source.
    """
    weights = np.array([source.weight for source in sources])
    group_counts = rng.multinomial(-(-size // group_size), weights / weights.sum())
    counts = np.diff((group_size * group_counts.cumsum()).clip(max=size), prepend=0)
    parts = [sampler(source, count, rng) for source, count in zip(sources, counts) if count]
    return type(parts[0])(*map(np.concatenate, zip(*parts)))
