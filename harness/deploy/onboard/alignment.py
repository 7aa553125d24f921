"""Compares two camera views after removing the rotation between them."""

from __future__ import annotations

import math

import numpy as np
from PIL import Image

from scenes.robot.profiles import Robot

_SIZE_PX, _SOURCE_SIZE_PX = 48, 64
_USABLE_RATIO = 0.88  # of the half view; pixels beyond it may be padding
_SMOOTHING_PX, _BACKGROUND_PX = 0.9, 3.0  # the Gaussian sigmas of a band-pass filter
_MAX_CORRECTION_RAD = math.radians(2.5)  # for body sway, and the lag between camera and odometry
_ITERATION_COUNT = 3
_MAX_RANGE_M, _MAX_CEILING_M = 10.0, 4.0


class ViewAligner:
    """Residuals are RMS differences of band-passed thumbnails, in 8-bit levels.

    Thumbnails are cylindrical projections, in which a turn is a shift that commutes with filters.
    """

    def __init__(self, robot: Robot) -> None:
        self._half_width, self._half_height = robot.half_view
        self._half_angle_rad = math.atan(self._half_width)
        centres = (np.arange(_SIZE_PX) + 0.5) / _SIZE_PX * 2 - 1
        # Each pixel's point on the unit cylinder, then its ray at unit depth: x right and y down.
        self._azimuth_rad, self._drop = np.meshgrid(
            centres * self._half_angle_rad, centres * self._half_height
        )
        self._x, self._y = np.tan(self._azimuth_rad), self._drop / np.cos(self._azimuth_rad)
        floor, ceiling = self._y / robot.camera_height_m, -self._y / _MAX_CEILING_M
        self._min_inverse_depth = np.maximum(np.maximum(floor, ceiling), 1 / _MAX_RANGE_M)
        self._smoothing = _create_blur_matrix(_SMOOTHING_PX)
        self._background = _create_blur_matrix(_BACKGROUND_PX)

    def create_thumbnail(self, view: np.ndarray) -> np.ndarray:
        gray = Image.fromarray(view).convert("L").convert("F")
        source = np.asarray(gray.resize((_SOURCE_SIZE_PX,) * 2, Image.Resampling.BILINEAR))
        pixels = _sample_bilinear(source, self._x / self._half_width, self._y / self._half_height)
        return self._smoothing @ pixels @ self._smoothing.T

    def measure_residual(self, earlier: np.ndarray, later: np.ndarray, turn_rad: float) -> float:
        """Return the difference that a left turn of about `turn_rad` does not explain."""
        return self._align_views(earlier, later, turn_rad, self._find_overlap(turn_rad))

    def predict_residual(self, later: np.ndarray, turn_rad: float, distance_m: float) -> float:
        """Return about the minimum residual after an arc of `turn_rad` and `distance_m`.

        That is the residual of the farthest scene: no surface is below the floor, above the
        ceiling or beyond the maximum range. The chord of an arc points along half of its turn.
        """
        parallax = distance_m * self._min_inverse_depth
        x = self._x + parallax * math.sin(turn_rad / 2)
        z = 1 + parallax * math.cos(turn_rad / 2)
        advanced = self._sample_cylinder(later, np.arctan2(x, z), self._y / np.hypot(x, z))
        return self._align_views(later, advanced, 0.0, self._find_overlap(turn_rad))

    def measure_contrast(self, later: np.ndarray, turn_rad: float) -> float:
        """Return the residual of `later` against a blank view."""
        return float(self._apply_high_pass(later, self._find_overlap(turn_rad)).std())

    def _apply_high_pass(self, pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return the values inside `mask`, minus their local mean inside it."""
        blur = self._background
        coverage = (blur @ mask @ blur.T)[mask]
        return pixels[..., mask] - (blur @ (pixels * mask) @ blur.T)[..., mask] / coverage

    def _align_views(
        self, earlier: np.ndarray, later: np.ndarray, turn_rad: float, overlap: np.ndarray
    ) -> float:
        """Return the lowest residual of Gauss-Newton on yaw, pitch, gain and a brightness ramp."""
        down, right = np.gradient(earlier, self._drop[:, 0], self._azimuth_rad[0])
        channels = np.stack([earlier, right, down])
        cos, sin, drop = np.cos(self._azimuth_rad), np.sin(self._azimuth_rad), self._drop
        azimuth_per_pitch, drop_per_pitch = drop * sin, cos * (1 + drop**2)
        correction_rad, residuals = np.zeros(2), []
        for _ in range(_ITERATION_COUNT):
            yaw_rad, pitch_rad = correction_rad
            value, right, down = self._sample_cylinder(
                channels,
                self._azimuth_rad - turn_rad + yaw_rad + pitch_rad * azimuth_per_pitch,
                drop + pitch_rad * drop_per_pitch,
            )
            pitch_slope = right * azimuth_per_pitch + down * drop_per_pitch
            terms = np.stack([later - value, right, pitch_slope, value, self._azimuth_rad])
            # The high-pass and the ramp remove vignetting, which turns with the camera.
            terms = self._apply_high_pass(terms, overlap)
            difference, jacobian = terms[0], terms[1:]
            step = np.linalg.solve(jacobian @ jacobian.T + 1e-6 * np.eye(4), jacobian @ difference)
            lighting = np.clip(step[2], -0.1, 0.1) * jacobian[2] + step[3] * jacobian[3]
            residuals.append(math.sqrt(np.mean((difference - lighting) ** 2)))
            correction_rad = np.clip(
                correction_rad + step[:2], -_MAX_CORRECTION_RAD, _MAX_CORRECTION_RAD
            )
        return min(residuals)

    def _find_overlap(self, turn_rad: float) -> np.ndarray:
        """Return the mask of the later view's pixels that the earlier one also shows."""
        offset_rad = np.maximum(np.abs(self._azimuth_rad), np.abs(self._azimuth_rad - turn_rad))
        return (offset_rad < _USABLE_RATIO * self._half_angle_rad) & (
            np.abs(self._drop) < _USABLE_RATIO * self._half_height * np.cos(offset_rad)
        )

    def _sample_cylinder(
        self, pixels: np.ndarray, azimuth_rad: np.ndarray, drop: np.ndarray
    ) -> np.ndarray:
        return _sample_bilinear(
            pixels, azimuth_rad / self._half_angle_rad, drop / self._half_height
        )


def _sample_bilinear(pixels: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return bilinear samples of square images (..., size, size), whose edges are at -1 and 1."""
    size_px = pixels.shape[-1]
    column, row = (np.clip((v + 1) / 2 * size_px - 0.5, 0, size_px - 1.001) for v in (x, y))
    index = row.astype(int) * size_px + column.astype(int)
    flat, across, down = pixels.reshape(*pixels.shape[:-2], -1), column % 1, row % 1
    upper, lower = (
        flat.take(left, -1) * (1 - across) + flat.take(left + 1, -1) * across
        for left in (index, index + size_px)
    )
    return upper * (1 - down) + lower * down


def _create_blur_matrix(sigma_px: float) -> np.ndarray:
    offsets_px = np.arange(_SIZE_PX)[:, None] - np.arange(_SIZE_PX)
    weights = np.exp(-0.5 * (offsets_px / sigma_px) ** 2)
    return weights / weights.sum(1, keepdims=True)
