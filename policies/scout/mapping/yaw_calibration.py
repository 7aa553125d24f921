"""Visual estimation of the ratio of true yaw to the yaw that odometry reports."""

from __future__ import annotations

import numpy as np

from scenes.robot.camera import compute_ray_slopes
from scenes.robot.frames import PlanarPose

_GAIN_STEP = 1.05
_POWERS = np.arange(-7, 15)
_GAINS = _GAIN_STEP**_POWERS
_TURN_RAD = (0.2, 0.7)  # smaller turns are uninformative; larger ones leave too little overlap
_MIN_EVIDENCE = 0.25  # the reduction in log error needed to override the odometry
_DECAY = 0.95
_NOISE_LEVELS = 10.0


class YawGainEstimator:
    def __init__(self, half_width: float) -> None:
        self.gain, self._half_width = 1.0, half_width
        self._errors = np.zeros(len(_GAINS))
        self._previous: np.ndarray | None = None

    def correct_increment(
        self, increment: PlanarPose, view: np.ndarray, depths_m: np.ndarray
    ) -> PlanarPose:
        """Return `increment` with calibrated yaw. `view` is (h, h, 3); `depths_m` is coarser."""
        previous, self._previous = self._previous, view
        forward_m, left_m, turn_rad = increment
        if previous is not None and _TURN_RAD[0] < abs(turn_rad) < _TURN_RAD[1]:
            errors = self._compute_errors(increment, previous, view, depths_m)
            self._errors = _DECAY * self._errors + np.log(errors + _NOISE_LEVELS)
            self.gain = self._estimate_gain()
        chord = complex(forward_m, left_m) * np.exp(0.5j * (self.gain - 1) * turn_rad)
        return chord.real, chord.imag, self.gain * turn_rad

    def _compute_errors(
        self, increment: PlanarPose, previous: np.ndarray, view: np.ndarray, depths_m: np.ndarray
    ) -> np.ndarray:
        """Return, for each gain, the photometric error of `view` reprojected onto `previous`."""
        half_width, side = self._half_width, len(depths_m)
        previous, view = (_to_grey(image, side) for image in (previous, view))
        rows = slice(side // 6, -side // 6, 2)
        ahead_m = depths_m[rows]
        turns = np.exp(0.5j * increment[2] * _GAINS)[:, None, None].astype(np.complex64)
        chord = complex(*increment[:2]) * np.exp(-0.5j * increment[2])
        points = (ahead_m * (1 + 1j * compute_ray_slopes(side, half_width)) * turns + chord) * turns
        previous_m = np.maximum(points.real, 0.05)
        x = (1 - points.imag / previous_m / half_width) * (side / 2) - 0.5
        y = (1 - compute_ray_slopes(side, 1.0)[rows, None] * ahead_m / previous_m) * (side / 2)
        overlap = (x >= 0) & (x < side - 1) & (y >= 0) & (y < side)
        indices = (y.astype(int) * side + x.astype(int)) * overlap
        left, right = previous.take(indices), previous.take(indices + 1)
        errors = np.abs(left + (right - left) * (x % 1) - view[rows])
        return (errors * overlap).sum((1, 2)) / np.maximum(overlap.sum((1, 2)), 1)

    def _estimate_gain(self) -> float:
        best = int(np.clip(self._errors.argmin(), 1, len(_GAINS) - 2))
        low, middle, high = self._errors[best - 1 : best + 2]
        if abs(_POWERS[best]) < 2 or self._errors[_POWERS == 0][0] < middle + _MIN_EVIDENCE:
            return 1.0
        offset = np.clip((low - high) / max(2 * (low + high - 2 * middle), 1e-9), -1, 1)
        return float(_GAIN_STEP ** (_POWERS[best] + offset))


def _to_grey(image: np.ndarray, side: int) -> np.ndarray:
    """Return the sum of the channels of `image`, downsampled to (side, side)."""
    factor = len(image) // side
    rows = image.reshape(side, factor, -1).sum(1, dtype=np.float32)
    return rows.reshape(side, side, -1).sum(2) / factor**2
