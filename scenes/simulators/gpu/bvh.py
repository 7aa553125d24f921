"""A binary bounding volume hierarchy for ray casting, built with the surface area heuristic (SAH).

A node is 16 words: the centre and the half extent of each child's box, the two child references,
and padding. A reference is a node index, or ~(first_triangle << LEAF_COUNT_BITS | triangle_count).
"""

import math

import numpy as np

from scenes.jit import compile_inline, compile_kernel

MAX_DEPTH = 40  # the size of a ray's traversal stack
LEAF_COUNT_BITS = 3
_EMPTY_LEAF = ~0
_MAX_LEAF_SIZE = (1 << LEAF_COUNT_BITS) - 1
_BIN_COUNT = 16
_NODE_COST = 1.0  # relative to a triangle test, which takes as many instructions and loads
# Boxes are padded by more than the float32 rounding error of a ray's distances to their planes.
_RELATIVE_PADDING = 1e-6


def build_bvh(triangles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 16) float32 nodes of (T, 3, 3) `triangles`, and the triangles' leaf order."""
    bounds = np.concatenate([triangles.min(1), triangles.max(1)], 1, dtype=np.float32)
    order = np.arange(len(triangles), dtype=np.int32)
    boxes, children = _build_nodes(bounds, order)
    padding_m = _RELATIVE_PADDING * max(np.abs(bounds).max(initial=0), 10)
    low, high = boxes[..., :3], boxes[..., 3:]
    nodes = np.zeros((len(boxes), 16), np.float32)
    centres, half_extents = (low + high) / 2, (high - low) / 2 + padding_m
    nodes[:, :12] = np.concatenate([centres, half_extents], 2).reshape(-1, 12)
    nodes.view(np.int32)[:, 12:14] = children
    return nodes, order


@compile_inline
def _reset_box(box: np.ndarray) -> None:
    for axis in range(3):
        box[axis], box[axis + 3] = math.inf, -math.inf


@compile_inline
def _extend_box(box: np.ndarray, other: np.ndarray) -> None:
    for axis in range(3):
        box[axis], box[axis + 3] = min(box[axis], other[axis]), max(box[axis + 3], other[axis + 3])


@compile_inline
def _get_half_area(box: np.ndarray) -> float:
    x, y, z = box[3] - box[0], box[4] - box[1], box[5] - box[2]
    return x * y + y * z + z * x


@compile_inline
def _get_bin(box: np.ndarray, axis: int, origin: float, scale: float) -> int:
    return max(min(int((box[axis] + box[axis + 3] - origin) * scale), _BIN_COUNT - 1), 0)


@compile_inline
def _partition_triangles(
    bounds: np.ndarray, order: np.ndarray, max_cost: float, bins: np.ndarray
) -> int:
    """Reorder `bounds` and `order` by the best split, and return the left side's triangle count.

    Return 0 if no split costs less than `max_cost`. `bins` is scratch memory: each row holds a
    box, its triangle count and the cost of a right side that starts at that bin.
    """
    best_cost, best_axis, best_bin, best_origin, best_scale = max_cost, -1, 0, 0.0, 0.0
    merged = bins[_BIN_COUNT]
    for axis in range(3):
        origin, end = math.inf, -math.inf
        for index in range(len(bounds)):
            doubled_centre = bounds[index, axis] + bounds[index, axis + 3]
            origin, end = min(origin, doubled_centre), max(end, doubled_centre)
        if not end > origin:
            continue
        scale = _BIN_COUNT / (end - origin)
        for index in range(_BIN_COUNT):
            _reset_box(bins[index])
            bins[index, 6] = 0
        for index in range(len(bounds)):
            row = bins[_get_bin(bounds[index], axis, origin, scale)]
            _extend_box(row, bounds[index])
            row[6] += 1
        _reset_box(merged)
        right_count = left_count = 0.0
        for index in range(_BIN_COUNT - 1, 0, -1):
            _extend_box(merged, bins[index])
            right_count += bins[index, 6]
            bins[index, 7] = _get_half_area(merged) * right_count
        _reset_box(merged)
        for index in range(_BIN_COUNT - 1):
            _extend_box(merged, bins[index])
            left_count += bins[index, 6]
            cost = _get_half_area(merged) * left_count + bins[index + 1, 7]
            if cost < best_cost:
                best_cost, best_axis, best_bin = cost, axis, index
                best_origin, best_scale = origin, scale
    middle = 0
    for index in range(len(bounds) if best_axis >= 0 else 0):
        if _get_bin(bounds[index], best_axis, best_origin, best_scale) <= best_bin:
            order[index], order[middle] = order[middle], order[index]
            for k in range(6):
                bounds[index, k], bounds[middle, k] = bounds[middle, k], bounds[index, k]
            middle += 1
    return middle


@compile_kernel
def _build_nodes(bounds: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's two boxes and references. `bounds` and `order` are reordered in place."""
    boxes = np.zeros((len(bounds) + 1, 2, 6), np.float32)
    children = np.empty((len(bounds) + 1, 2), np.int32)
    children[0, 0] = children[0, 1] = _EMPTY_LEAF
    bins = np.empty((_BIN_COUNT + 1, 8), np.float32)
    # Node 0 has the whole scene as its only child, so that a scene may be one leaf, or empty.
    pending, node_count = [(0, 0, 0, len(bounds), 1)], 1
    while len(bounds) and pending:
        parent, side, start, end, depth = pending.pop()
        box, count = boxes[parent, side], end - start
        _reset_box(box)
        for index in range(start, end):
            _extend_box(box, bounds[index])
        fits_leaf, left_count = count <= _MAX_LEAF_SIZE, 0
        if count > 1 and depth + math.log2(count) < MAX_DEPTH:  # else even splits bound the depth
            max_cost = (count - _NODE_COST) * _get_half_area(box) if fits_leaf else math.inf
            left_count = _partition_triangles(bounds[start:end], order[start:end], max_cost, bins)
        if fits_leaf and not left_count:
            children[parent, side] = ~(start << LEAF_COUNT_BITS | count)
            continue
        middle = start + (left_count or count // 2)
        children[parent, side] = node_count
        pending.append((node_count, 1, middle, end, depth + 1))
        pending.append((node_count, 0, start, middle, depth + 1))
        node_count += 1
    return boxes[:node_count], children[:node_count]
