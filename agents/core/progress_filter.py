"""A histogram filter over the distance along a route."""

from __future__ import annotations

import cmath
import math

import numpy as np

_CELL_M = 0.1
_START_SCALE_M = 1.0  # of the exponential prior
# Each is a probability, and the progress per metre driven along and across the route's last known
# direction. The route may have turned, and its spacing may be inexact.
_TRACKING_MOTIONS = ((0.45, 1.0, 0.0), (0.25, 1.0, 1.0), (0.12, 1.6, 0.5), (0.18, 0.3, -0.5))
_SEARCHING_MOTIONS = ((0.7, 0.0, 0.0), (0.15, 1.5, 1.5), (0.15, -1.5, -1.5))
_MAX_DEAD_RECKONING_M = 1.5  # without a recognised image; then the direction is unknown
_MIN_MOTION_M = 0.04  # so that evidence can move the estimate of a stationary robot
_RECOGNITION_SCORE = 0.7  # one aliased image among several candidates scores less
_TAIL_PROBABILITY = 0.02
_MODE_CELLS = 11


class ProgressFilter:
    def __init__(self, length_m: float, spacing_m: float) -> None:
        self._max_dead_reckoning_m = max(_MAX_DEAD_RECKONING_M, spacing_m)
        self.positions_m = np.arange(math.ceil(length_m / _CELL_M) + 1) * _CELL_M
        prior = np.exp(-self.positions_m / _START_SCALE_M)
        self._probabilities = prior / prior.sum()
        # Since the last recognition, when the robot must have faced roughly along the route.
        self._dead_reckoning_m = self._heading_rad = 0.0
        self.position_m = 0.0  # the estimate, which stays fixed while the robot is searching

    @property
    def _is_tracking(self) -> bool:
        return self._dead_reckoning_m < self._max_dead_reckoning_m

    def _find_mode_m(self) -> float:
        radius = _MODE_CELLS // 2
        masses = np.convolve(self._probabilities, np.ones(_MODE_CELLS))[radius:-radius]
        centre = int(masses.argmax())
        window = slice(max(centre - radius, 0), centre + radius + 1)
        return float(np.average(self.positions_m[window], weights=self._probabilities[window]))

    def get_interval_m(self) -> tuple[float, float]:
        """Return the first and last plausible positions."""
        quantiles = [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY]
        low_m, high_m = self.positions_m[np.searchsorted(self._probabilities.cumsum(), quantiles)]
        return float(low_m), float(high_m)

    def add_motion(self, forward_m: float, left_m: float, turn_rad: float) -> None:
        """Account for one odometry increment."""
        step = complex(forward_m, left_m) * cmath.exp(1j * self._heading_rad)
        self._heading_rad += turn_rad
        self._dead_reckoning_m += abs(step)
        motions = _TRACKING_MOTIONS if self._is_tracking else _SEARCHING_MOTIONS
        cells, moved = np.arange(len(self.positions_m)), np.zeros(len(self.positions_m))
        for probability, along_gain, across_gain in motions:
            progress_m = along_gain * step.real + across_gain * max(abs(step.imag), _MIN_MOTION_M)
            shift, fraction = divmod(progress_m / _CELL_M, 1)
            for offset, weight in (int(shift), 1 - fraction), (int(shift) + 1, fraction):
                targets = (cells + offset).clip(0, cells[-1])
                moved += np.bincount(
                    targets, probability * weight * self._probabilities, len(cells)
                )
        self._probabilities = moved

    def add_evidence(self, scores: np.ndarray, weight: float) -> None:
        """Add `scores`, the log likelihood ratios of `positions_m` to an unknown position."""
        masses = self._probabilities * np.exp(weight * (scores - scores.max()))
        self._probabilities = masses / masses.sum()
        if self._probabilities @ scores > _RECOGNITION_SCORE:
            self._dead_reckoning_m = self._heading_rad = 0.0
        if self._is_tracking:
            self.position_m = self._find_mode_m()
