"""Estimate the up axis, the unit and the mounting of furniture models from their bounds."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from scenes.common.errors import require
from scenes.files.mesh import FILE_TO_WORLD
from scenes.houses.realistic.specification import AssetSources

_MIN_SIZE_M, _MAX_SIZE_M = 0.02, 6.0
_MAX_AMBIGUOUS_UNITS = 20
_MAX_MEDIAN_CM = 400  # a directory with a larger median size is in millimetres
_ORIGIN_TOLERANCE = 0.04  # of the extent along an axis
_MAX_ORNAMENT_M, _MAX_WALL_DEPTH_M = 0.55, 0.35


def estimate_transforms(
    files: Sequence[Path], bounds: np.ndarray, sources: AssetSources
) -> np.ndarray:
    """Return (N, 3, 3) maps to Y-up metres, given the (N, 2, 3) `bounds` in file units."""
    sizes = np.ptp(bounds, axis=1).max(1)
    scales = np.full(len(files), sources.furniture_scale or _estimate_scales(sizes))
    for file, size_m, scale in zip(files, sizes * scales, scales):
        require(
            _MIN_SIZE_M <= size_m <= _MAX_SIZE_M,
            f"{file} is {size_m:.3g} m long at {scale:g} m per unit, but furniture must be "
            f"{_MIN_SIZE_M:g} to {_MAX_SIZE_M:g} m. Set furniture_scale, or remove the model.",
        )
    is_z_up = np.full(len(files), sources.furniture_up == "z")
    if not sources.furniture_up:
        is_z_up = _estimate_z_up(bounds * scales[:, None, None])
        _warn_about_estimate(files, is_z_up, "with Z up", "furniture_up")
    if not sources.furniture_scale:
        _warn_about_estimate(files, scales == 0.01, "in centimetres", "furniture_scale")
        _warn_about_estimate(files, scales == 0.001, "in millimetres", "furniture_scale")
    return scales[:, None, None] * np.where(is_z_up[:, None, None], FILE_TO_WORLD, np.eye(3))


def _estimate_scales(sizes: np.ndarray) -> np.ndarray:
    """Return the metres per unit of models whose longest sides are `sizes`."""
    median = np.median(sizes)
    # Among models in metres, one of 8 units may be oversized metres, which the caller rejects.
    max_metres = _MAX_AMBIGUOUS_UNITS if median <= _MAX_SIZE_M else _MAX_SIZE_M / 2
    is_millimetres = (median > _MAX_MEDIAN_CM) | (sizes > 100 * _MAX_SIZE_M)
    return np.where(sizes <= max_metres, 1, np.where(is_millimetres, 0.001, 0.01))


def _estimate_z_up(bounds_m: np.ndarray) -> np.ndarray:
    """Return whether each model stands on z = 0, not on y = 0."""
    low_m, sizes_m = bounds_m[:, 0], np.ptp(bounds_m, axis=1)
    _, is_on_y, is_on_z = (np.abs(low_m) < _ORIGIN_TOLERANCE * sizes_m).T
    # A low Z-up model has the bounds of a wall-mounted Y-up one, so the directory votes first.
    if is_on_z.sum() > 2 * is_on_y.sum() and is_on_z.mean() > 0.5:
        return is_on_z | ~is_on_y
    is_centred_in_y = np.abs(bounds_m[..., 1].mean(1)) < 0.15 * sizes_m[:, 1]
    return is_on_z & is_centred_in_y & (sizes_m[:, 2] >= _MAX_WALL_DEPTH_M)


def _warn_about_estimate(
    files: Sequence[Path], is_affected: np.ndarray, estimate: str, field_name: str
) -> None:
    if is_affected.any():
        message = "Reading %d of %d models %s, such as %s. To override that estimate, set %s."
        logging.getLogger("scenes").warning(
            message,
            is_affected.sum(),
            len(files),
            estimate,
            files[int(is_affected.argmax())],
            field_name,
        )


def classify_model(low_m: np.ndarray, high_m: np.ndarray) -> str:
    """Return "ceiling" or "wall" if the origin is on the top or back, "ornament" or "floor"."""
    size_m = high_m - low_m
    tolerance_m = _ORIGIN_TOLERANCE * size_m
    if abs(high_m[1]) < tolerance_m[1]:
        return "ceiling"
    is_shallow = size_m[2] < _MAX_WALL_DEPTH_M
    if is_shallow and abs(low_m[2]) < tolerance_m[2] and low_m[1] < -0.25 * size_m[1]:
        return "wall"
    return "ornament" if size_m.max() < _MAX_ORNAMENT_M else "floor"
