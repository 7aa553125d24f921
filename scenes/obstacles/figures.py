"""The figure, a row of floats that describes one person or piece of furniture, and its footprint.

The footprint is a rounded rectangle: a disc for a person, and a rectangle for furniture.
"""

import math

import numpy as np

from scenes.jit import compile_inline, compile_kernel
from scenes.navmesh.surface import Point, get_distance_xz, get_point, lerp_points
from scenes.scene import Scene

X, Y, Z, YAW, HALF_WIDTH, HALF_DEPTH, RADIUS, GAIT_PHASE, GAIT_AMPLITUDE, MODEL = range(10)
COLUMN_COUNT = MODEL + 1
POSE, SHAPE = slice(X, HALF_WIDTH), slice(HALF_WIDTH, GAIT_PHASE)
NO_MODEL = -1  # pads a frame that has fewer figures than others in its batch

_STOREY_M = 1.0  # a figure further above or below is on another floor
_MIN_ADVANCE_M = 1e-3


def get_floor_gap_m(scene: Scene) -> float:
    """Return the height of the navmesh, and so of a figure's Y, above the visible floor."""
    return scene.camera_height_m - scene.robot.camera_height_m


def stack_figures(frames: list[np.ndarray]) -> np.ndarray:
    """Return the figures of each of `frames` as one padded (N, F, COLUMN_COUNT) array."""
    stacked = np.full(
        (len(frames), max(map(len, frames), default=0), COLUMN_COUNT), NO_MODEL, float
    )
    for rows, figures in zip(stacked, frames):
        rows[: len(figures)] = figures
    return stacked


@compile_inline
def compute_footprint_distance_m(figures: np.ndarray, index: int, point: Point) -> float:
    """Return the plan distance from `point` to a footprint; inf if it is on another floor."""
    if abs(point[1] - figures[index, Y]) > _STOREY_M:
        return math.inf
    x_m, z_m = point[0] - figures[index, X], point[2] - figures[index, Z]
    if figures[index, HALF_WIDTH] > 0:
        cos, sin = math.cos(figures[index, YAW]), math.sin(figures[index, YAW])
        across_m, along_m = abs(cos * x_m - sin * z_m), abs(sin * x_m + cos * z_m)
        x_m = max(across_m - figures[index, HALF_WIDTH], 0.0)
        z_m = max(along_m - figures[index, HALF_DEPTH], 0.0)
    return math.sqrt(x_m * x_m + z_m * z_m) - figures[index, RADIUS]


@compile_inline
def compute_nearest_distance_m(figures: np.ndarray, point: Point) -> float:
    nearest_m = math.inf
    for index in range(len(figures)):
        nearest_m = min(nearest_m, compute_footprint_distance_m(figures, index, point))
    return nearest_m


@compile_kernel
def compute_gaps_m(figures: np.ndarray, points: np.ndarray, radius_m: float) -> np.ndarray:
    """Return the gap between the nearest footprint and a disc of `radius_m` at each of `points`."""
    gaps_m = np.empty(len(points))
    for row in range(len(points)):
        gaps_m[row] = compute_nearest_distance_m(figures, get_point(points, row)) - radius_m
    return gaps_m


@compile_kernel
def find_contact_fraction(figures: np.ndarray, start: Point, end: Point, radius_m: float) -> float:
    """Return the fraction of a disc's move at which it first pushes into a footprint, or inf.

    A disc that already touches a footprint may move along it or away from it.
    """
    length_m, fraction = get_distance_xz(start, end), math.inf
    for index in range(len(figures)):
        travel_m, gap_m = 0.0, compute_footprint_distance_m(figures, index, start) - radius_m
        while travel_m + max(gap_m, 0.0) < length_m:
            next_m = min(travel_m + max(gap_m, _MIN_ADVANCE_M), length_m)
            point = lerp_points(start, end, next_m / length_m)
            next_gap_m = compute_footprint_distance_m(figures, index, point) - radius_m
            if next_gap_m >= gap_m:  # the footprint is convex, so the gap only grows from here
                break
            if next_gap_m < -1e-9:
                fraction = min(fraction, travel_m / length_m)
                break
            travel_m, gap_m = next_m, next_gap_m
    return fraction
