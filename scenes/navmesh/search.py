"""Habitat's path search. It commits to one corridor, so it is neither shortest nor symmetric."""

import math
from typing import NamedTuple

import numpy as np
from numba import uint32, uint64

from scenes.jit import compile_inline, compile_kernel
from scenes.navmesh import surface
from scenes.navmesh.surface import Point, Polygons, cross_xz, get_distance, get_point, set_point

_MAX_NODES, _MAX_CORRIDOR = 2048, 256  # beyond these, Habitat reports no path
_MAX_CORNERS = 2 * _MAX_CORRIDOR + 2  # both ends of every portal, the start and the end
_COST = 3  # a column of `SearchBuffers.nodes`
_HEURISTIC_SCALE = 0.999
_SAME_POINT_M = 1 / 16384


class SearchBuffers(NamedTuple):
    """Scratch memory for searches on one navmesh of P polygons."""

    nodes: np.ndarray  # (P, 4): the entry point, and the cost from the origin
    totals: np.ndarray  # (P,) the cost plus the heuristic; infinite until visited
    parents: np.ndarray  # (P,)
    queue: np.ndarray  # (P,) the open polygons in descending order of total; then the corridor
    corners: np.ndarray  # (_MAX_CORNERS, 3) of the last path


@compile_kernel
def create_search_buffers(mesh: Polygons) -> SearchBuffers:
    count = len(mesh.counts)
    parents, queue = np.empty(count, np.uint32), np.empty(count, np.uint32)
    corners = np.empty((_MAX_CORNERS, 3))
    return SearchBuffers(np.empty((count, 4)), np.empty(count), parents, queue, corners)


@compile_kernel
def find_path(mesh: Polygons, start: Point, end: Point) -> tuple[float, np.ndarray]:
    """Return the path's length and (N, 3) corners, or infinity and no corners if there is none."""
    buffers = create_search_buffers(mesh)
    length_m, corner_count = measure_path(mesh, start, end, buffers)
    return length_m, buffers.corners[:corner_count].copy()


@compile_kernel
def measure_path(
    mesh: Polygons, start: Point, end: Point, buffers: SearchBuffers
) -> tuple[float, int]:
    """Return the path's length and its number of `buffers.corners`, or infinity and 0."""
    first, origin = surface.snap_point(mesh, start)
    last, target = surface.snap_point(mesh, end)
    if first < 0 or last < 0 or mesh.islands[first] != mesh.islands[last]:
        return math.inf, 0
    corners, corner_count = buffers.corners, 2
    if get_distance(origin, target) < 1e-6:
        set_point(corners, 0, origin)
        set_point(corners, 1, target)
    else:
        size = _find_corridor(mesh, (first, last), origin, target, buffers)
        if not 0 < size <= _MAX_CORRIDOR:
            return math.inf, 0
        start, end = _clamp_point(mesh, first, start), _clamp_point(mesh, last, end)
        corner_count = _pull_string(mesh, buffers.queue[:size], start, end, corners)
    length_m = 0.0
    for index in range(1, corner_count):
        length_m += get_distance(get_point(corners, index), get_point(corners, index - 1))
    return length_m, corner_count


@compile_inline
def _clamp_point(mesh: Polygons, polygon: int, point: Point) -> Point:
    is_inside = surface.contains_point(mesh, polygon, point)
    return point if is_inside else surface.project_to_outline(mesh, polygon, point)


@compile_inline
def _find_corridor(
    mesh: Polygons, ends: tuple[int, int], origin: Point, target: Point, buffers: SearchBuffers
) -> int:
    """Store the polygons that A* finds between `ends` in `buffers.queue`. Return their number.

    The nodes are the midpoints of the edges through which the search first enters each polygon.
    """
    (first, last), (nodes, totals, parents, queue, _) = ends, buffers
    totals.fill(math.inf)
    set_point(nodes, first, origin)
    nodes[first, _COST] = totals[first] = 0.0
    parents[first] = queue[0] = first
    size = node_count = 1
    while size and queue[size - 1] != last:
        size -= 1
        polygon = queue[uint64(size)]
        for k in range(mesh.counts[polygon]):
            if mesh.neighbours[polygon, k] < 0 or mesh.neighbours[polygon, k] == parents[polygon]:
                continue
            neighbour = uint32(mesh.neighbours[polygon, k])
            is_new = totals[neighbour] == math.inf
            if is_new:
                a, b = surface.get_edge(mesh, polygon, k)
                set_point(nodes, neighbour, surface.lerp_points(a, b, 0.5))
                node_count += 1
            entry = get_point(nodes, neighbour)
            cost = nodes[polygon, _COST] + get_distance(get_point(nodes, polygon), entry)
            remaining_m = get_distance(entry, target)
            total = cost + (remaining_m if neighbour == last else remaining_m * _HEURISTIC_SCALE)
            if total < totals[neighbour]:
                nodes[neighbour, _COST], totals[neighbour] = cost, total
                parents[neighbour] = polygon
                size = size if is_new else _remove_polygon(queue, size, neighbour)
                size = _insert_polygon(queue, size, neighbour, totals)
    if not size or node_count > _MAX_NODES:
        return 0
    size, polygon = 1, uint32(last)
    while polygon != first:
        size, polygon = size + 1, parents[polygon]
    queue[size - 1] = last
    for index in range(size - 1, 0, -1):
        queue[index - 1] = parents[queue[index]]
    return size


@compile_inline
def _remove_polygon(queue: np.ndarray, size: int, polygon: int) -> int:
    """Remove `polygon` from the first `size` elements of `queue` if present. Return the size."""
    kept_count = 0
    for index in range(size):
        queue[uint64(kept_count)] = queue[index]
        kept_count += queue[index] != polygon
    return kept_count


@compile_inline
def _insert_polygon(queue: np.ndarray, size: int, polygon: int, totals: np.ndarray) -> int:
    """Insert `polygon` into the sorted `queue`, usually near its end. Return the new size."""
    index = size
    while index:
        other = queue[uint64(index - 1)]
        if (totals[other], other) > (totals[polygon], polygon):
            break
        queue[uint64(index)], index = other, index - 1
    queue[uint64(index)] = polygon
    return size + 1


@compile_inline
def _find_portal(mesh: Polygons, polygon: int, successor: int) -> tuple[Point, Point]:
    k = 0
    while mesh.neighbours[polygon, k] != successor:
        k += 1
    return surface.get_edge(mesh, polygon, k)


@compile_inline
def _pull_string(
    mesh: Polygons, corridor: np.ndarray, start: Point, end: Point, corners: np.ndarray
) -> int:
    """Fill `corners` by the funnel algorithm, and return their number.

    An exit edge runs from right to left.
    """
    set_point(corners, 0, start)
    count = 1
    apex = left = right = start
    left_index = right_index = index = 0
    while index < len(corridor):
        new_right = new_left = end
        if index + 1 < len(corridor):
            new_right, new_left = _find_portal(mesh, corridor[index], corridor[index + 1])
            nearest = surface.project_to_segment(new_right, new_left, apex)
            if index == 0 and surface.get_distance_xz(nearest, apex) < 0.001:
                index += 1
                continue
        apex_index = -1
        if cross_xz(apex, left, new_left) <= 0:
            if get_distance(apex, left) < _SAME_POINT_M or cross_xz(apex, right, new_left) > 0:
                left, left_index = new_left, index
            else:
                apex, apex_index = right, right_index
        if apex_index < 0 and cross_xz(apex, right, new_right) >= 0:
            if get_distance(apex, right) < _SAME_POINT_M or cross_xz(apex, left, new_right) < 0:
                right, right_index = new_right, index
            else:
                apex, apex_index = left, left_index
        if apex_index >= 0:
            if get_distance(apex, get_point(corners, count - 1)) >= _SAME_POINT_M:
                set_point(corners, count, apex)
                count = min(count + 1, _MAX_CORNERS - 1)
            left = right = apex
            left_index = right_index = index = apex_index
        index += 1
    set_point(corners, count, end)
    return count + (count == 1 or get_distance(end, get_point(corners, count - 1)) >= _SAME_POINT_M)
