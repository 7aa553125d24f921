"""The first pass of the embedded renderer: the visible triangle at each pixel.

The hierarchy is traversed front to back, and boxes are culled against a per-tile depth buffer.
"""

import math

import numpy as np
from numba import float32, int64, uint64

from scenes import simd
from scenes.geometry import LEAF_SIZE, TWIN_OFFSET, Geometry
from scenes.jit import compile_inline
from scenes.simd import LANE_COUNT
from scenes.simulators.coverage import rasterise_batch
from scenes.simulators.frame_buffers import FrameBuffers, is_area_visible
from scenes.simulators.projection import (
    NEAR_M,
    Projection,
    project_point,
    to_pixel_span,
)


@compile_inline
def rasterise_geometry(geometry: Geometry, projection: Projection, frame: FrameBuffers) -> None:
    for y in range(uint64(frame.size_px)):
        for x in range(uint64(frame.size_px)):
            frame.inverse_depth[y, x] = 0
            frame.slots[y, x] = -1
    frame.tile_inverse_depth.fill(0)
    frame.tile_stale.fill(False)
    frame.stack[0], stack_size, node = 0, 1, -1
    while True:
        # The next leaf is found, and prefetched, before the current one is drawn.
        next_node, stack_size = _find_next_leaf(geometry, projection, frame, stack_size)
        if node >= 0:
            index, count = -1 - geometry.children[node, 0], geometry.children[node, 1]
            leaf, twins = geometry.leaves[index], geometry.twin_masks[index]
            count -= TWIN_OFFSET * (twins != 0)  # a twin is drawn when its front is a back face
            for lane in range(0, count, LANE_COUNT):
                slot = index * LEAF_SIZE + lane
                rasterise_batch(leaf, slot, count - lane, twins >> lane, projection, frame)
        if next_node < 0:
            return
        node = next_node


@compile_inline
def _find_next_leaf(
    geometry: Geometry, projection: Projection, frame: FrameBuffers, stack_size: int
) -> tuple[int, int]:
    """Return the node of the next potentially visible leaf, or -1, and the new stack size."""
    while stack_size:
        stack_size -= 1
        node = uint64(frame.stack[uint64(stack_size)])
        if not _is_box_visible(geometry.boxes[node], projection, frame):
            continue
        first, second = geometry.children[node, 0], geometry.children[node, 1]
        if first < 0:
            step = 32 if geometry.twin_masks[-1 - first] else 16  # 16 floats are a cache line
            for offset in range(0, 9 * LEAF_SIZE, step):
                simd.prefetch_element(geometry.leaves, (-1 - first, 0, offset))
            return int64(node), stack_size
        for child in (first, second):
            simd.prefetch_element(geometry.boxes, (geometry.children[uint64(child), 0], 3))
        first_distance = _get_squared_distance(geometry.boxes[uint64(first)], projection)
        if first_distance < _get_squared_distance(geometry.boxes[uint64(second)], projection):
            first, second = second, first
        frame.stack[stack_size], frame.stack[stack_size + 1] = first, second
        stack_size += 2
    return -1, 0


@compile_inline
def _get_squared_distance(box: np.ndarray, projection: Projection) -> float:
    dx = max(box[0] - projection.x, projection.x - box[3], float32(0))
    dy = max(box[1] - projection.y, projection.y - box[4], float32(0))
    dz = max(box[2] - projection.z, projection.z - box[5], float32(0))
    return dx * dx + dy * dy + dz * dz


@compile_inline
def _is_box_visible(box: np.ndarray, projection: Projection, frame: FrameBuffers) -> bool:
    if not projection.is_level:  # only goal images are tilted, so they skip culling
        return True
    last_px = float32(frame.size_px - 1)
    left = near = right_excess = float32(math.inf)
    right = far = left_margin = float32(-math.inf)
    for k in range(4):
        x, _, w = project_point(projection, box[3 * (k & 1)], projection.y, box[2 + 3 * (k >> 1)])
        near, far = min(near, w), max(far, w)
        left, right = min(left, x / w), max(right, x / w)
        left_margin, right_excess = max(left_margin, x), min(right_excess, x - last_px * w)
    if far < NEAR_M or left_margin < 0 or right_excess > 0:
        return False
    if near < NEAR_M:
        near, left, right = float32(NEAR_M), float32(0), last_px
    top = projection.y_row[1] * (box[4] - projection.y)
    bottom = projection.y_row[1] * (box[1] - projection.y)
    top = projection.centre_px + min(top / near, top / far)
    bottom = projection.centre_px + max(bottom / near, bottom / far)
    x0, x1 = to_pixel_span(left, right, last_px)
    y0, y1 = to_pixel_span(top, bottom, last_px)
    if x0 > x1 or y0 > y1:
        return False
    return is_area_visible(frame, (int(x0), int(x1), int(y0), int(y1)), near)
