"""Local queries on a navmesh: snapping, heights and steps. They follow habitat-sim 0.3.3."""

import math
from typing import NamedTuple

import numpy as np

from scenes.jit import compile_inline, compile_kernel

Point = tuple[float, float, float]

_SNAP_REACH_M, _SNAP_HEIGHT_M = 2.0, 4.0
_MAX_STEP_POLYGONS = 64
_NUDGE_M = 1e-4


class Polygons(NamedTuple):
    """`NavmeshData` arranged for the kernels."""

    corners: np.ndarray
    counts: np.ndarray
    neighbours: np.ndarray
    bounds: np.ndarray  # (P, 6) lowest then highest x, y, z
    islands: np.ndarray  # (P,), -1 where disabled
    detail: np.ndarray
    detail_starts: np.ndarray  # (P + 1,)
    climb_m: float


@compile_inline
def get_point(points: np.ndarray, index: int) -> Point:
    return points[index, 0], points[index, 1], points[index, 2]


@compile_inline
def set_point(points: np.ndarray, index: int, point: Point) -> None:
    points[index, 0], points[index, 1], points[index, 2] = point


@compile_inline
def get_edge(mesh: Polygons, polygon: int, k: int) -> tuple[Point, Point]:
    corners = mesh.corners[polygon]
    return get_point(corners, k), get_point(corners, k + 1 if k + 1 < mesh.counts[polygon] else 0)


@compile_inline
def cross_xz(a: Point, b: Point, c: Point) -> float:
    """Return twice the signed plan area of a triangle: positive if `c` is left of `a` -> `b`."""
    return (c[0] - a[0]) * (b[2] - a[2]) - (b[0] - a[0]) * (c[2] - a[2])


@compile_inline
def lerp_points(a: Point, b: Point, t: float) -> Point:
    return a[0] + t * (b[0] - a[0]), a[1] + t * (b[1] - a[1]), a[2] + t * (b[2] - a[2])


@compile_inline
def get_distance_xz(a: Point, b: Point) -> float:
    return math.sqrt((a[0] - b[0]) ** 2 + (a[2] - b[2]) ** 2)


@compile_inline
def get_distance(a: Point, b: Point) -> float:
    return math.sqrt((a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2 + (a[2] - b[2]) ** 2)


@compile_inline
def project_to_segment(a: Point, b: Point, point: Point) -> Point:
    dx, dz = b[0] - a[0], b[2] - a[2]
    t = ((point[0] - a[0]) * dx + (point[2] - a[2]) * dz) / max(dx * dx + dz * dz, 1e-30)
    return lerp_points(a, b, min(max(t, 0.0), 1.0))


@compile_inline
def contains_point(mesh: Polygons, polygon: int, point: Point) -> bool:
    for k in range(mesh.counts[polygon]):
        a, b = get_edge(mesh, polygon, k)
        if cross_xz(a, b, point) < -1e-9:
            return False
    return True


@compile_inline
def project_to_outline(mesh: Polygons, polygon: int, point: Point) -> Point:
    best, best_m = point, math.inf
    for k in range(mesh.counts[polygon]):
        a, b = get_edge(mesh, polygon, k)
        nearest = project_to_segment(a, b, point)
        if get_distance_xz(nearest, point) < best_m:
            best, best_m = nearest, get_distance_xz(nearest, point)
    return best


@compile_inline
def project_to_surface(mesh: Polygons, polygon: int, point: Point) -> Point:
    """Return `point` at the height of the detail triangle that it is furthest inside."""
    y, max_margin = point[1], -math.inf
    for index in range(mesh.detail_starts[polygon], mesh.detail_starts[polygon + 1]):
        face = mesh.detail[index]
        a, b, c = get_point(face, 0), get_point(face, 1), get_point(face, 2)
        area = cross_xz(a, b, c)
        if abs(area) > 1e-7:
            u, v = cross_xz(b, c, point) / area, cross_xz(c, a, point) / area
            if min(u, v, 1 - u - v) > max_margin:
                y, max_margin = u * a[1] + v * b[1] + (1 - u - v) * c[1], min(u, v, 1 - u - v)
    return point[0], y, point[2]


@compile_kernel
def snap_point(mesh: Polygons, point: Point) -> tuple[int, Point]:
    """Return the nearest polygon and the nearest point on it, or -1 and NaNs if out of range."""
    best, best_point, best_m = -1, (math.nan, math.nan, math.nan), math.inf
    x, y, z = point
    # Polygons directly below come first, because they usually prune the whole wider search.
    for reach_m in (0.0, _SNAP_REACH_M):
        for polygon in range(len(mesh.counts)):
            box = mesh.bounds[polygon]
            gap_m = max(box[0] - x, x - box[3], box[2] - z, z - box[5])
            if not gap_m <= reach_m or gap_m >= best_m or mesh.islands[polygon] < 0:
                continue
            if not max(box[1] - y, y - box[4]) <= _SNAP_HEIGHT_M:
                continue
            if contains_point(mesh, polygon, point):
                nearest = project_to_surface(mesh, polygon, point)
                score_m = max(abs(nearest[1] - y) - mesh.climb_m, 0.0)
            else:
                on_outline = project_to_outline(mesh, polygon, point)
                nearest = project_to_surface(mesh, polygon, on_outline)
                score_m = get_distance(nearest, point)
            if score_m < best_m:
                best, best_point, best_m = polygon, nearest, score_m
                if score_m == 0:
                    return best, best_point
    return best, best_point


@compile_inline
def _intersect_edge(a: Point, b: Point, start: Point, end: Point) -> float:
    """Return the fraction along `a` -> `b` at which `start` -> `end` crosses it, or -1."""
    side_a, side_b = cross_xz(start, end, a), cross_xz(start, end, b)
    if abs(side_a - side_b) < 1e-6 or side_a * side_b > 0:
        return -1.0
    return side_a / (side_a - side_b) if cross_xz(a, b, start) * cross_xz(a, b, end) <= 0 else -1.0


@compile_kernel
def try_step(mesh: Polygons, start: Point, end: Point, sliding: bool) -> Point:
    """Return the point at which a move from `start` towards `end` stops."""
    first, origin = snap_point(mesh, start)
    last, _ = snap_point(mesh, end)
    if first < 0 or last < 0 or mesh.islands[first] != mesh.islands[last]:
        return start
    middle, reach_m = lerp_points(origin, end, 0.5), get_distance(origin, end) / 2 + 0.001
    best, best_point, best_m = -1, origin, math.inf
    queue, head = [first], 0
    while head < len(queue):
        polygon = queue[head]
        head += 1
        if contains_point(mesh, polygon, end):
            best, best_point = polygon, end
            break
        for k in range(mesh.counts[polygon]):
            a, b = get_edge(mesh, polygon, k)
            t = _intersect_edge(a, b, origin, end)
            if not sliding and t < 0:
                continue
            neighbour = mesh.neighbours[polygon, k]
            if neighbour < 0:
                stop = project_to_segment(a, b, end) if sliding else lerp_points(a, b, t)
                if get_distance_xz(stop, end) < best_m:
                    best, best_point, best_m = polygon, stop, get_distance_xz(stop, end)
            elif (
                len(queue) < _MAX_STEP_POLYGONS
                and neighbour not in queue
                and get_distance_xz(project_to_segment(a, b, middle), middle) <= reach_m
            ):
                queue.append(neighbour)
    if best < 0:
        return start
    reached = project_to_surface(mesh, best, best_point)
    if mesh.islands[snap_point(mesh, reached)[0]] != mesh.islands[first]:
        corners = mesh.corners[best]
        midpoint = lerp_points(get_point(corners, 0), get_point(corners, 1), 0.5)
        inside = lerp_points(midpoint, get_point(corners, 2), 1 / 3)
        return lerp_points(reached, inside, _NUDGE_M / get_distance(reached, inside))
    return reached


@compile_inline
def cast_ray(mesh: Polygons, polygon: int, start: Point, end: Point) -> int:
    """Return the polygon in which the segment `start` -> `end` ends, or -1 if it hits a wall."""
    for _ in range(len(mesh.counts)):
        exit_edge, exit_t = -1, 1.0
        for k in range(mesh.counts[polygon]):
            a, b = get_edge(mesh, polygon, k)
            before, after = cross_xz(a, b, start), cross_xz(a, b, end)
            # Edges can be collinear, so check that the ray passes between this edge's ends.
            through = cross_xz(start, end, a) <= 1e-9 and cross_xz(start, end, b) >= -1e-9
            if after < -1e-9 and through and before / (before - after) <= exit_t:
                exit_edge, exit_t = k, before / (before - after)
        if exit_edge < 0:
            return polygon if contains_point(mesh, polygon, end) else -1
        polygon = mesh.neighbours[polygon, exit_edge]
        if polygon < 0:
            break
    return -1
