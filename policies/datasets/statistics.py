"""The statistics that LeRobot normalises with, over any amount of data in bounded memory."""

from typing import Any

import numpy as np

_PERCENTILES = (1, 10, 50, 90, 99)
_SAMPLE_ROWS = 50_000


def compute_statistics(values: np.ndarray, frame_count: int) -> dict[str, Any]:
    """Return per-column statistics of `values`, whose rows represent `frame_count` frames."""
    values = values.astype(np.float64)
    result = {name: getattr(values, name)(0) for name in ("min", "max", "mean", "std")}
    quantiles = np.percentile(values, _PERCENTILES, axis=0)
    result |= {f"q{percentile:02d}": row for percentile, row in zip(_PERCENTILES, quantiles)}
    return {**{name: value.tolist() for name, value in result.items()}, "count": [frame_count]}


class RunningStatistics:
    """Exact, except for the quantiles, which come from a uniform random sample of the rows."""

    def __init__(self) -> None:
        self._rng, self._sample_fraction = np.random.default_rng(0), 1.0
        self._sample: list[np.ndarray] = []
        self._row_count = self._frame_count = self._sample_size = 0
        self._min, self._max, self._sum, self._squares = map(np.array, (np.inf, -np.inf, 0.0, 0.0))

    def add_rows(self, values: np.ndarray, frame_count: int) -> None:
        values = values.astype(np.float64)
        self._row_count, self._frame_count = (
            self._row_count + len(values),
            self._frame_count + frame_count,
        )
        self._min = np.minimum(self._min, values.min(0))
        self._max = np.maximum(self._max, values.max(0))
        self._sum = self._sum + values.sum(0)
        self._squares = self._squares + np.square(values).sum(0)
        self._sample.append(values[self._rng.random(len(values)) < self._sample_fraction])
        self._sample_size += len(self._sample[-1])
        if self._sample_size > 2 * _SAMPLE_ROWS:
            self._sample = [np.concatenate(self._sample)[self._rng.random(self._sample_size) < 0.5]]
            self._sample_size, self._sample_fraction = (
                len(self._sample[0]),
                self._sample_fraction / 2,
            )

    def compute_summary(self) -> dict[str, Any]:
        mean = self._sum / self._row_count
        std = np.sqrt(np.maximum(self._squares / self._row_count - mean**2, 0))
        exact = {"min": self._min, "max": self._max, "mean": mean, "std": std}
        sampled = compute_statistics(np.concatenate(self._sample), self._frame_count)
        return {**sampled, **{name: value.tolist() for name, value in exact.items()}}
