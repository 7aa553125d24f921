"""The embedded renderer's depth buffer, and occlusion queries against its tiles."""

from typing import NamedTuple

import numpy as np
from numba import float32, int32, uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from scenes import simd
from scenes.jit import compile_inline
from scenes.simd import LANE_COUNT

TILE_PX = 8
PixelBox = tuple[int, int, int, int]  # first and last column, first and last row


class FrameBuffers(NamedTuple):
    """Scratch memory for one view. Pixel arrays are padded to whole tiles."""

    size_px: int
    inverse_depth: np.ndarray  # 1 / depth, 0 where nothing is hit
    slots: np.ndarray  # each pixel's index in `Geometry.order`, -1 where nothing is hit
    tile_inverse_depth: np.ndarray  # a lower bound of `inverse_depth` in each tile
    tile_stale: np.ndarray
    projected: np.ndarray  # (9, LANE_COUNT) float32: the vertices of the current batch
    boxes: np.ndarray  # (4, LANE_COUNT) int32: its triangles' pixel boxes
    equations: np.ndarray  # (4, 3, LANE_COUNT) float64: three boundaries, then inverse depth
    quads: np.ndarray  # (2, 2, LANE_COUNT) int32: the bits of inverse depth at each box's top left
    stack: np.ndarray


def create_frame_buffers(size_px: int) -> FrameBuffers:
    tile_count = -(-size_px // TILE_PX)
    shape = ((tile_count + 1) * TILE_PX, tile_count * TILE_PX)  # a band may overrun the last row
    tile_shape = (tile_count + 1, tile_count + LANE_COUNT)
    return FrameBuffers(
        size_px,
        simd.allocate_aligned(shape, np.inf, np.float32),  # the padding occludes everything
        simd.allocate_aligned(shape, -1, np.int32),
        np.empty(tile_shape, np.float32),
        np.empty(tile_shape, np.bool_),
        simd.allocate_aligned((9, LANE_COUNT), 0, np.float32),
        simd.allocate_aligned((4, LANE_COUNT), 0, np.int32),
        simd.allocate_aligned((4, 3, LANE_COUNT), 0, np.float64),
        simd.allocate_aligned((2, 2, LANE_COUNT), 0, np.int32),
        np.empty(128, np.int32),
    )


@compile_inline
def is_area_visible(frame: FrameBuffers, box: PixelBox, near: float) -> bool:
    x0, x1, y0, y1 = box
    inverse_depth = float32(1.0001) / near
    last_column = x1 // TILE_PX
    for ty in range(y0 // TILE_PX, y1 // TILE_PX + 1):
        for column in range(x0 // TILE_PX, last_column + 1, LANE_COUNT):
            bounds = simd.load_vector(frame.tile_inverse_depth, (ty, column), LANE_COUNT)
            open_tiles = simd.pack_mask(bounds <= inverse_depth)
            open_tiles &= (2 << min(last_column - column, LANE_COUNT)) - 1
            while open_tiles:
                tx = uint64(column + trailing_zeros(open_tiles))
                if not frame.tile_stale[uint64(ty), tx]:
                    return True
                if _update_tile(frame, uint64(ty), tx) <= inverse_depth:
                    return True
                open_tiles &= open_tiles - 1
    return False


@compile_inline
def _update_tile(frame: FrameBuffers, ty: int, tx: int) -> float:
    """Recompute and return the minimum inverse depth of tile (`tx`, `ty`)."""
    top, left = ty * uint64(TILE_PX), tx * uint64(TILE_PX)
    minima = simd.load_vector(frame.inverse_depth, (top, left), TILE_PX)
    for row in range(uint64(1), uint64(TILE_PX)):
        values = simd.load_vector(frame.inverse_depth, (top + row, left), TILE_PX)
        minima = simd.min_lanes(minima, values)
    # Positive floats sort like their bit patterns.
    minimum = np.int32(simd.reduce_min(simd.view_lanes(minima, int32))).view(np.float32)
    frame.tile_inverse_depth[ty, tx], frame.tile_stale[ty, tx] = minimum, False
    return float(minimum)
