"""Search random pairs of points for paths of a given length, and measure a path's heading."""

import math
from collections.abc import Iterator

import numpy as np

from scenes.jit import compile_kernel
from scenes.navmesh.search import create_search_buffers, measure_path
from scenes.navmesh.surface import Polygons, get_distance, get_distance_xz, get_point

_DISTANCE_TOLERANCE_M = 0.25
_HEADING_BASELINE_M = 0.5  # the arc length over which a path's end heading is measured


def order_pairs(
    mesh: Polygons,
    points: np.ndarray,
    pairs: np.ndarray,
    range_m: tuple[float, float],
    target_m: float,
) -> Iterator[np.ndarray]:
    """Yield the rows of `pairs`, which index `points`, whose geodesics are within `range_m`.

    Those within a tolerance of `target_m` come first, in order; then the others, nearest first.
    """
    errors_m = np.full(len(pairs), np.nan)  # NaN until measured, and infinite outside `range_m`
    arguments = mesh, points, pairs, (float(range_m[0]), float(range_m[1])), target_m, errors_m
    row = -1
    while (row := _measure_pairs(*arguments, row + 1, True)) < len(pairs):
        yield pairs[row]
    _measure_pairs(*arguments, 0, False)
    rows = np.flatnonzero((errors_m > _DISTANCE_TOLERANCE_M) & (errors_m < math.inf))
    yield from pairs[rows[errors_m[rows].argsort(kind="stable")]]


@compile_kernel
def _measure_pairs(
    mesh: Polygons,
    points: np.ndarray,
    pairs: np.ndarray,
    range_m: tuple[float, float],
    target_m: float,
    errors_m: np.ndarray,
    first_row: int,
    stops_at_match: bool,
) -> int:
    """Fill `errors_m` from `first_row`. Return the row of the match, or the number of rows."""
    buffers = create_search_buffers(mesh)
    for row in range(first_row, len(pairs)):
        start, goal = get_point(points, pairs[row, 0]), get_point(points, pairs[row, 1])
        if not math.isnan(errors_m[row]) or get_distance(start, goal) > range_m[1]:
            continue
        if stops_at_match and get_distance_xz(start, goal) > target_m + _DISTANCE_TOLERANCE_M:
            continue  # no path is shorter than the straight line
        length_m = measure_path(mesh, start, goal, buffers)[0]
        is_in_range = range_m[0] <= length_m <= range_m[1]
        errors_m[row] = abs(length_m - target_m) if is_in_range else math.inf
        if stops_at_match and errors_m[row] <= _DISTANCE_TOLERANCE_M:
            return row
    return len(pairs)


@compile_kernel
def compute_initial_heading(path: np.ndarray) -> float:
    """Return the world yaw from the start of (N, 3) `path` to a point a little way along it."""
    x, z, arc_m = path[-1, 0], path[-1, 2], 0.0
    for index in range(len(path) - 1):
        a, b = get_point(path, index), get_point(path, index + 1)
        next_arc_m = arc_m + get_distance(a, b)
        if next_arc_m > _HEADING_BASELINE_M:
            length_m, remaining_m = next_arc_m - arc_m, _HEADING_BASELINE_M - arc_m
            x = (b[0] - a[0]) / length_m * remaining_m + a[0]
            z = (b[2] - a[2]) / length_m * remaining_m + a[2]
            break
        arc_m = next_arc_m
    return math.atan2(path[0, 0] - x, path[0, 2] - z)
