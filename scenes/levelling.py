"""Find the axes that a scene's planes suggest. The vertical is one of them, even in a tilted scan.

Floors are perpendicular to the vertical and walls are parallel to it. Winding is ignored, because
double-sided faces have both windings.
"""

import math
from typing import NamedTuple

import numpy as np

_SAMPLE_COUNT = 20_000
_SEED_COUNT, _VOTE_COUNT = 300, 4000
_MAX_AXIS_COUNT = 5
_MIN_PLANE_FRACTION = 0.03  # of the surface area, within the seed bandwidth of an axis
_SEED_BANDWIDTH_DEG = 12
_BANDWIDTH_BOUNDS_DEG = 1, 15  # a model's normals are exact, and a scan's are noisy
_ITERATION_COUNT = 12
_MIN_SEPARATION_DEG = 25
_MAX_IGNORED_TILT_DEG = 1.0
_WALL_BANDWIDTH_DEG = 3
_MIN_WALL_FRACTION = 0.01  # of the surface area, that is vertical only without levelling


class SurfaceSamples(NamedTuple):
    """Points that are distributed uniformly over a surface."""

    points: np.ndarray  # (N, 3)
    normals: np.ndarray  # (N, 3) of unit length


def sample_surface(triangles: np.ndarray) -> SurfaceSamples | None:
    """Return samples of (T, 3, 3) `triangles`, or None if they have no area."""
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    areas, rng = np.linalg.norm(normals.astype(np.float64), axis=1), np.random.default_rng(0)
    if not areas.any():
        return None
    indices = rng.choice(len(areas), _SAMPLE_COUNT, p=areas / areas.sum())
    points = (rng.dirichlet(np.ones(3), _SAMPLE_COUNT)[..., None] * triangles[indices]).sum(1)
    return SurfaceSamples(points, normals[indices] / areas[indices, None])


def compute_angle_deg(a: np.ndarray, b: np.ndarray) -> float:
    """Return the angle between the unit vectors `a` and `b`."""
    return math.degrees(math.acos(min(max(float(a @ b), -1), 1)))


def find_nearest_file_axis(direction: np.ndarray) -> np.ndarray:
    """Return the signed coordinate axis that is nearest to `direction`."""
    index = np.abs(direction).argmax()
    return np.eye(3)[index] * np.sign(direction[index]) + 0.0


def compute_tilt_deg(direction: np.ndarray) -> float:
    """Return the angle between the unit vector `direction` and the nearest coordinate axis."""
    return compute_angle_deg(direction, find_nearest_file_axis(direction))


def find_plane_axes(normals: np.ndarray) -> np.ndarray:
    """Return (K, 3) unsigned unit axes: the modes of area-weighted (N, 3) unit `normals`.

    An axis that agrees with one of the file's is exactly that axis.
    """
    seeds, axes = normals[:_SEED_COUNT], list[np.ndarray]()
    min_cosine = math.cos(math.radians(_SEED_BANDWIDTH_DEG))
    fractions = (np.abs(seeds @ normals[:_VOTE_COUNT].T) > min_cosine).mean(1)
    while len(axes) < _MAX_AXIS_COUNT and fractions.max() >= _MIN_PLANE_FRACTION:
        seed = seeds[fractions.argmax()]
        axis = _snap_to_file_axis(_refine_axis(seed, normals), normals)
        max_cosine = math.cos(math.radians(_MIN_SEPARATION_DEG))
        fractions[np.maximum(np.abs(seeds @ axis), np.abs(seeds @ seed)) > max_cosine] = 0
        if all(abs(axis @ other) < max_cosine for other in axes):
            axes.append(axis)
    return np.reshape(axes, (-1, 3))


def measure_alignment(axis: np.ndarray, normals: np.ndarray, bandwidth_deg: float) -> float:
    """Return the fraction of the surface that is either a floor or a wall if `axis` is vertical."""
    return float(np.abs(_weight_normals(axis, normals, bandwidth_deg)).mean())


def _compute_angles_deg(axis: np.ndarray, normals: np.ndarray) -> np.ndarray:
    return np.degrees(np.arccos(np.abs(normals @ axis).clip(0, 1)))


def _weight_normals(axis: np.ndarray, normals: np.ndarray, bandwidth_deg: float) -> np.ndarray:
    """Return Gaussian weights: positive for normals along `axis`, negative for those across it."""
    angles_deg = _compute_angles_deg(axis, normals)
    along, across = np.exp(-0.5 * (np.array([angles_deg, 90 - angles_deg]) / bandwidth_deg) ** 2)
    return along - across


def _refine_axis(axis: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return the local maximum of alignment near `axis`, by reweighted least squares."""
    for _ in range(_ITERATION_COUNT):
        angles_deg = _compute_angles_deg(axis, normals)
        noise_deg = np.median(angles_deg[angles_deg <= max(_MIN_SEPARATION_DEG, angles_deg.min())])
        bandwidth_deg = float(np.clip(2 * noise_deg, *_BANDWIDTH_BOUNDS_DEG))
        weights = _weight_normals(axis, normals, bandwidth_deg)
        axis = np.linalg.eigh(normals.T * weights @ normals)[1][:, -1]
    return axis


def _snap_to_file_axis(axis: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return the nearest file axis if it agrees with `axis`, or if the walls show a slope."""
    file_axis, tilt_deg = find_nearest_file_axis(axis), compute_tilt_deg(axis)
    if tilt_deg <= _MAX_IGNORED_TILT_DEG:
        return file_axis
    bandwidth_deg = min(_WALL_BANDWIDTH_DEG, tilt_deg / 2)
    refined, declared = (
        -_weight_normals(each, normals, bandwidth_deg).clip(max=0).mean()
        for each in (axis, file_axis)
    )
    return file_axis if declared > refined + _MIN_WALL_FRACTION else axis
