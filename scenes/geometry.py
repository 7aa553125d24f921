"""A bounding volume hierarchy of a scene's triangles, for rasterisation and ray casting."""

from typing import NamedTuple

import numpy as np
from numba import float64
from numba.cpython.unsafe.numbers import trailing_zeros

from scenes import simd
from scenes.jit import compile_inline, compile_kernel
from scenes.navmesh.surface import Point
from scenes.simd import LANE_COUNT

LEAF_SIZE = 32
TWIN_OFFSET = LEAF_SIZE // 2  # lanes from a triangle to its twin, the same one in reverse order
# The first and last vertices have the same weights, so twins have the same hash.
_HASH_WEIGHTS = (np.arange(3, 15, 2, dtype=np.uint64) ** np.uint64(41))[[0, 1, 2, 3, 4, 5, 0, 1, 2]]


class Geometry(NamedTuple):
    boxes: np.ndarray  # (N, 6) float32 minimum then maximum x, y, z; node 0 is the root
    children: np.ndarray  # (N, 2) int32; a leaf holds (-1 - its index, its triangle count)
    leaves: np.ndarray  # (L, 9, LEAF_SIZE) float32: vertex coordinates, one lane per triangle
    order: np.ndarray  # (L * LEAF_SIZE,) int32, the mesh triangle index of each slot
    twin_masks: np.ndarray  # (L,) int32: bit i is set if lane i + TWIN_OFFSET is the twin of lane i


def build_geometry(triangles: np.ndarray) -> Geometry:
    """Return the hierarchy of `triangles`, split at the median of each node's longest axis.

    A triangle and its twin share a leaf, so that the rasteriser sets up only one of them.
    """
    fronts, backs = _pair_twins(triangles)
    capacity = TWIN_OFFSET if len(fronts) < len(triangles) else LEAF_SIZE
    centroids = ((triangles[:, 0] + triangles[:, 1] + triangles[:, 2]) / 3).T.take(fronts, 1)
    groups, children = [np.arange(len(fronts))], []
    leaves: list[np.ndarray] = []
    for index, group in enumerate(groups):  # grows during iteration
        groups[index] = group[:0]
        if len(group) <= capacity:
            children.append((-1 - len(leaves), len(group) + LEAF_SIZE - capacity))
            leaves.append(group if len(group) == capacity else np.resize(group, capacity))
            continue
        points = centroids.take(group, 1)
        split = (-(-len(group) // capacity) // 2) * capacity  # keeps the leaves full
        ordered = group[points[(points.max(1) - points.min(1)).argmax()].argpartition(split)]
        children.append((len(groups), len(groups) + 1))
        groups += [ordered[:split], ordered[split:]]

    members = np.array(leaves)
    order = np.concatenate([fronts[members], backs[members]], 1)[:, :LEAF_SIZE]
    twin_masks = (fronts != backs)[members[:, :TWIN_OFFSET]] @ (1 << np.arange(TWIN_OFFSET))
    vertices = np.ascontiguousarray(triangles.take(order, 0).transpose(0, 2, 3, 1))
    nodes = np.array(children, np.int32)
    return Geometry(
        _compute_boxes(nodes, vertices),
        nodes,
        vertices.reshape(-1, 9, LEAF_SIZE),
        order.ravel().astype(np.int32),
        twin_masks.astype(np.int32),
    )


def _compute_boxes(children: np.ndarray, vertices: np.ndarray) -> np.ndarray:
    """Return each node's box, from the (leaf, vertex, axis, lane) array `vertices`."""
    is_leaf = children[:, 0] < 0
    left, right = children[~is_leaf].T
    bounds = []
    for combine in (np.minimum, np.maximum):
        corners = np.zeros((len(children), 3), np.float32)
        corners[is_leaf] = combine.reduce(combine.reduce(vertices, 1), 2)
        for _ in range(len(children).bit_length()):  # the tree is balanced; one level per pass
            corners[~is_leaf] = combine(corners[left], corners[right])
        bounds.append(corners)
    return np.concatenate(bounds, 1)


def _pair_twins(triangles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the distinct triangles, and of each one's twin or else of itself.

    Double-sided materials have twins. If most triangles have none, none are paired.
    """
    bits = np.ascontiguousarray(triangles, np.float32).reshape(-1, 9).view(np.uint32)
    keys, indices = bits @ _HASH_WEIGHTS, np.arange(len(triangles))
    if 3 * np.count_nonzero(np.diff(np.sort(keys)) == 0) <= len(triangles):
        return indices, indices
    order = np.argsort(keys, stable=True)
    starts = np.flatnonzero(np.diff(keys[order]) == 0)
    starts = starts[(triangles[order[starts]] == triangles[order[starts + 1], ::-1]).all((1, 2))]
    starts = starts[np.diff(starts, prepend=-2) > 1]  # a triangle is in at most one pair
    if 3 * len(starts) <= len(triangles):
        return indices, indices
    twins = indices.copy()
    twins[order[starts]] = order[starts + 1]
    fronts = np.delete(indices, order[starts + 1])
    return fronts, twins[fronts]


@compile_inline
def cross(a: Point, b: Point) -> Point:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@compile_inline
def dot(a: Point, b: Point) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@compile_inline
def _get_vertex(leaf: np.ndarray, lane: int, row: int) -> Point:
    return float64(leaf[row, lane]), float64(leaf[row + 1, lane]), float64(leaf[row + 2, lane])


@compile_inline
def get_triangle(leaf: np.ndarray, lane: int) -> tuple[Point, Point, Point]:
    return _get_vertex(leaf, lane, 0), _get_vertex(leaf, lane, 3), _get_vertex(leaf, lane, 6)


@compile_inline
def _subtract_vectors(a: Point, b: Point) -> Point:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@compile_kernel
def intersect_segments(geometry: Geometry, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the fraction of each segment before its first intersection; inf if it has none."""
    fractions, stack = np.empty(len(starts)), np.empty(128, np.int32)
    for i in range(len(starts)):
        start = starts[i, 0], starts[i, 1], starts[i, 2]
        ray = _subtract_vectors((ends[i, 0], ends[i, 1], ends[i, 2]), start)
        fractions[i] = _intersect_segment(geometry, start, ray, stack)
    return fractions


@compile_inline
def _intersect_segment(geometry: Geometry, start: Point, ray: Point, stack: np.ndarray) -> float:
    stack[0], stack_size, nearest = 0, 1, 1.0
    inverses = 1 / (ray[0] or 1e-30), 1 / (ray[1] or 1e-30), 1 / (ray[2] or 1e-30)
    while stack_size:
        stack_size -= 1
        node = stack[stack_size]
        t_enter, t_exit = 0.0, nearest
        for axis in range(3):
            low = (geometry.boxes[node, axis] - 1e-4 - start[axis]) * inverses[axis]
            high = (geometry.boxes[node, axis + 3] + 1e-4 - start[axis]) * inverses[axis]
            t_enter, t_exit = max(t_enter, min(low, high)), min(t_exit, max(low, high))
        if t_enter > t_exit:
            continue
        left, right = geometry.children[node, 0], geometry.children[node, 1]
        if left >= 0:
            stack[stack_size], stack[stack_size + 1] = left, right
            stack_size += 2
            continue
        for lane in range(0, right, LANE_COUNT):  # a leaf's padding repeats its triangles
            nearest = _intersect_triangles(geometry.leaves[-1 - left], lane, start, ray, nearest)
    return nearest if nearest < 1 else np.inf


@compile_inline
def _intersect_triangles(
    leaf: np.ndarray, lane: int, start: Point, ray: Point, nearest: float
) -> float:
    """Return the minimum of `nearest` and the hit fractions of a vector of triangles."""
    a = _subtract_vectors(_load_vertices(leaf, lane, 0), start)
    b = _subtract_vectors(_load_vertices(leaf, lane, 3), start)
    c = _subtract_vectors(_load_vertices(leaf, lane, 6), start)
    u, v, w = dot(cross(b, c), ray), dot(cross(c, a), ray), dot(cross(a, b), ray)
    hits = simd.pack_mask((u >= 0) & (v >= 0) & (w >= 0) | (u <= 0) & (v <= 0) & (w <= 0))
    while hits:
        fraction = simd.get_lane(dot(a, cross(b, c)) / (u + v + w), trailing_zeros(hits))
        nearest, hits = fraction if 0 < fraction < nearest else nearest, hits & hits - 1
    return nearest


@compile_inline
def _load_vertices(leaf: np.ndarray, lane: int, row: int) -> Point:
    """Return one vertex of each of the LANE_COUNT triangles from `lane` on, as float64 vectors."""
    x = simd.convert_lanes(simd.load_vector(leaf, (row, lane), LANE_COUNT), float64)
    y = simd.convert_lanes(simd.load_vector(leaf, (row + 1, lane), LANE_COUNT), float64)
    return x, y, simd.convert_lanes(simd.load_vector(leaf, (row + 2, lane), LANE_COUNT), float64)
