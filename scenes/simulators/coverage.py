"""Triangle set-up, vectorised over triangles, and depth testing, vectorised over pixels.

Triangles are drawn in slot order, and the first one wins if depths are equal.
"""

import math

import numpy as np
from numba import float32, float64, int32, uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from scenes import simd
from scenes.geometry import LEAF_SIZE, TWIN_OFFSET, cross, dot, get_triangle
from scenes.jit import compile_inline
from scenes.navmesh.surface import Point
from scenes.simd import LANE_COUNT, Vector
from scenes.simulators.frame_buffers import TILE_PX, FrameBuffers, PixelBox, is_area_visible
from scenes.simulators.projection import (
    NEAR_M,
    SNAP_PX,
    Projection,
    Vectors,
    project_point,
    to_float64,
    to_pixel_span,
)

_BAND_ROWS = 4  # the rows of a triangle whose spans are computed together
# In OpenGL, a pixel centre within SNAP_PX of an edge goes to the right-hand triangle. On a vertical
# edge, that rule decides a whole column.
_VERTICAL_SLOPE = 1e-3
_SMALL_AREA_PX = 48  # a triangle with a smaller box costs less to draw than to cull
_Equations = tuple[Vectors, Vectors, Vectors, Vectors]  # as in `FrameBuffers`
_Edges = tuple[Vectors, Vectors, Vectors]


@compile_inline
def rasterise_batch(
    leaf: np.ndarray, slot: int, count: int, twins: int, projection: Projection, frame: FrameBuffers
) -> None:
    """Draw up to LANE_COUNT of the `count` triangles of `leaf` from `slot` on.

    A back face is culled, or replaced by its twin if its bit in the mask `twins` is set.
    """
    lane, last_px = slot % LEAF_SIZE, float32(frame.size_px - 1)
    a = _project_vertices(leaf, 0, lane, projection)
    b = _project_vertices(leaf, 6, lane, projection)  # the y axis flips, so the winding does too
    c = _project_vertices(leaf, 3, lane, projection)
    x0, x1 = _to_pixel_spans(a[0] / a[2], b[0] / b[2], c[0] / c[2], last_px)
    y0, y1 = _to_pixel_spans(a[1] / a[2], b[1] / b[2], c[1] / c[2], last_px)
    near = simd.min_lanes(simd.min_lanes(a[2], b[2]), c[2])
    far = simd.max_lanes(simd.max_lanes(a[2], b[2]), c[2])
    clipped = simd.pack_mask(near <= NEAR_M)  # NEAR_M rounds down to float32
    pending = simd.pack_mask((x0 <= x1) & (y0 <= y1)) | clipped
    pending &= simd.pack_mask(far > NEAR_M) & (1 << count) - 1
    if not pending:
        return
    edges, volume = _compute_edges(to_float64(a), to_float64(b), to_float64(c))
    flipped = simd.pack_mask(volume < 0) & twins
    pending &= simd.pack_mask(volume > 0) | flipped
    if not pending:
        return
    _store_equations(edges, volume, frame.equations)
    for row, limit in enumerate((x0, x1, y0, y1)):
        simd.store_vector(frame.boxes, (row, 0), simd.convert_lanes(limit, int32))
    if pending & clipped:
        for row, values in enumerate(a + b + c):
            simd.store_vector(frame.projected, (row, 0), values)
        pending = _clip_boxes(pending, clipped, frame)
    large = simd.pack_mask((x1 - x0) * (y1 - y0) >= _SMALL_AREA_PX) | clipped
    near = simd.max_lanes(near, NEAR_M)
    tiny = simd.pack_mask((x1 - x0 < 2) & (y1 - y0 < 2)) & ~clipped
    if pending & tiny:
        pending &= _evaluate_quads(frame, (x0, x1, y0, y1)) | ~tiny
    while pending:
        index, boxes = uint64(trailing_zeros(pending)), frame.boxes
        box = int(boxes[0, index]), int(boxes[1, index]), int(boxes[2, index]), int(boxes[3, index])
        drawn_slot = int32(slot + int32(index) + TWIN_OFFSET * (flipped >> index & 1))
        if tiny >> index & 1:
            _write_quad(frame, index, drawn_slot)
        elif not large >> index & 1 or is_area_visible(frame, box, simd.get_lane(near, index)):
            _fill_triangle(frame, index, box, drawn_slot)
        pending &= pending - 1


@compile_inline
def _project_vertices(leaf: np.ndarray, row: int, lane: int, projection: Projection) -> Vectors:
    x = simd.load_vector(leaf, (row, lane), LANE_COUNT)
    y = simd.load_vector(leaf, (row + 1, lane), LANE_COUNT)
    z = simd.load_vector(leaf, (row + 2, lane), LANE_COUNT)
    return project_point(projection, x, y, z)


@compile_inline
def _to_pixel_spans(p: Vector, q: Vector, r: Vector, last_px: float) -> tuple[Vector, Vector]:
    """Return `to_pixel_span` of the range of `p`, `q` and `r`, for each lane."""
    low = simd.min_lanes(simd.min_lanes(p, q), r) - 2 * SNAP_PX
    high = simd.max_lanes(simd.max_lanes(p, q), r) + 2 * SNAP_PX
    return simd.max_lanes(simd.ceil_lanes(low), 0), simd.min_lanes(simd.floor_lanes(high), last_px)


@compile_inline
def _compute_edges(a: Vectors, b: Vectors, c: Vectors) -> tuple[_Edges, Vector]:
    """Return the triangles' edge functions, and a volume that is positive for front faces."""
    first_edge = cross(b, c)
    return (first_edge, cross(c, a), cross(a, b)), dot(a, first_edge)


@compile_inline
def _store_equations(edges: _Edges, volume: Vector, equations: np.ndarray) -> None:
    p, q, r = edges
    _store_boundary(p, volume, equations[0])
    _store_boundary(q, volume, equations[1])
    _store_boundary(r, volume, equations[2])
    scale = 1 / volume
    simd.store_vector(equations, (3, 0, 0), (p[0] + q[0] + r[0]) * scale)
    simd.store_vector(equations, (3, 1, 0), (p[1] + q[1] + r[1]) * scale)
    simd.store_vector(equations, (3, 2, 0), (p[2] + q[2] + r[2]) * scale)


@compile_inline
def _store_boundary(edge: Vectors, volume: Vector, boundary: np.ndarray) -> None:
    """Store the slope of the x of `edge` against y, and its offsets as a left and a right boundary.

    One offset is infinite. Both triangles that share an edge get identical finite values, so no
    pixel falls between them.
    """
    x_coefficient = simd.select_lanes(edge[0] == 0, edge[1] * 1e-12, edge[0])
    slope, offset = edge[1] * -1 / x_coefficient, edge[2] * -1 / x_coefficient
    offset = simd.select_lanes(simd.abs_lanes(slope) < _VERTICAL_SLOPE, offset - SNAP_PX, offset)
    is_left = x_coefficient * volume > 0
    simd.store_vector(boundary, (0, 0), slope)
    simd.store_vector(boundary, (1, 0), simd.select_lanes(is_left, offset, -math.inf))
    simd.store_vector(boundary, (2, 0), simd.select_lanes(is_left, math.inf, offset))


@compile_inline
def _clip_boxes(pending: int, clipped: int, frame: FrameBuffers) -> int:
    """Clip the boxes in the bit mask `clipped`. Return `pending` without the empty ones."""
    last_px = float32(frame.size_px - 1)
    for lane in range(LANE_COUNT):
        if (pending & clipped) >> lane & 1:
            a, b, c = get_triangle(frame.projected, lane)
            for axis in range(2):
                low, high = _clip_span(a, b, c, axis, last_px)
                frame.boxes[2 * axis, lane], frame.boxes[2 * axis + 1, lane] = low, high
                pending &= ~((low > high) << lane)
    return pending


@compile_inline
def _clip_span(a: Point, b: Point, c: Point, axis: int, last_px: float) -> tuple[float, float]:
    """Return the pixel span along `axis` of triangle `a`, `b`, `c`, clipped to the near plane."""
    low, high = math.inf, -math.inf
    for p, q in ((a, b), (b, c), (c, a)):
        if p[2] >= NEAR_M:
            low, high = min(low, p[axis] / p[2]), max(high, p[axis] / p[2])
        if (p[2] >= NEAR_M) != (q[2] >= NEAR_M):
            crossing = (p[axis] + (q[axis] - p[axis]) * (NEAR_M - p[2]) / (q[2] - p[2])) / NEAR_M
            low, high = min(low, crossing), max(high, crossing)
    return to_pixel_span(float32(low), float32(high), last_px)


@compile_inline
def _compute_spans(equations: _Equations, y: Vector, box: tuple[Vector, Vector, Vector]) -> Vectors:
    """Return the float32 first column, end column and first inverse depth in the rows `y`.

    `box` is the first column, the end column and the last row. Lanes are rows or triangles.
    """
    left, right, last_row = box
    for slope, left_offset, right_offset in equations[:3]:
        left = simd.max_lanes(y * slope + left_offset, left)
        right = simd.min_lanes(y * slope + right_offset, right)
    left, right = simd.ceil_lanes(left), simd.select_lanes(y <= last_row, simd.ceil_lanes(right), 0)
    per_x, per_y, at_origin = equations[3]
    first = simd.convert_lanes(left * per_x + at_origin + y * per_y, float32)
    return simd.convert_lanes(left, float32), simd.convert_lanes(right, float32), first


@compile_inline
def _interpolate_depth(span: Vectors, per_x: Vector, x: Vector) -> Vector:
    """Return the bits of the inverse depth in the columns `x`, or 0 outside `span`."""
    left, right, first = span
    values = simd.select_lanes((x >= left) & (x < right), (x - left) * per_x + first, 0)
    return simd.view_lanes(values, int32)  # positive floats sort like their bit patterns


@compile_inline
def _load_equation(equations: np.ndarray, index: int) -> Vectors:
    return (
        simd.load_vector(equations, (index, 0, 0), LANE_COUNT),
        simd.load_vector(equations, (index, 1, 0), LANE_COUNT),
        simd.load_vector(equations, (index, 2, 0), LANE_COUNT),
    )


@compile_inline
def _get_equation(equations: np.ndarray, index: int, lane: int) -> Point:
    return equations[index, 0, lane], equations[index, 1, lane], equations[index, 2, lane]


@compile_inline
def _evaluate_quads(frame: FrameBuffers, boxes: tuple[Vector, Vector, Vector, Vector]) -> int:
    """Fill `frame.quads`. Return a bit mask of the triangles that cover one of those pixels."""
    x0, x1, y0, y1 = boxes
    boundaries = (
        _load_equation(frame.equations, 0),
        _load_equation(frame.equations, 1),
        _load_equation(frame.equations, 2),
    )
    equations = boundaries + (_load_equation(frame.equations, 3),)
    limits, per_x = to_float64((x0, x1 + 1, y1)), simd.convert_lanes(equations[3][0], float32)
    covered = 0
    for row in range(2):
        span = _compute_spans(equations, simd.convert_lanes(y0 + row, float64), limits)
        covered |= simd.pack_mask(span[0] < span[1])
        for column in range(2):
            simd.store_vector(
                frame.quads, (row, column, 0), _interpolate_depth(span, per_x, x0 + column)
            )
    return covered


@compile_inline
def _write_quad(frame: FrameBuffers, lane: int, slot: int) -> None:
    """Draw the triangle in `lane` of `frame.quads`, whose box is at most 2 by 2 pixels."""
    left, top = uint64(frame.boxes[0, lane]), uint64(frame.boxes[2, lane])
    for row in range(2):
        for column in range(2):
            pixel = top + uint64(row), left + uint64(column)
            value, previous = (
                frame.quads[row, column, lane],
                np.float32(frame.inverse_depth[pixel]).view(np.int32),
            )
            frame.inverse_depth[pixel] = np.int32(max(value, previous)).view(np.float32)
            # All ones or all zeros, which avoids a branch.
            nearer_mask = int32(previous - max(value, previous)) >> 31
            frame.slots[pixel] += (slot - frame.slots[pixel]) & nearer_mask
    frame.tile_stale[top // uint64(TILE_PX), left // uint64(TILE_PX)] = True


@compile_inline
def _fill_triangle(frame: FrameBuffers, lane: int, box: PixelBox, slot: int) -> None:
    """Draw the triangle in `lane` of `frame.equations`, in blocks of _BAND_ROWS by TILE_PX."""
    boundaries = (
        _get_equation(frame.equations, 0, lane),
        _get_equation(frame.equations, 1, lane),
        _get_equation(frame.equations, 2, lane),
    )
    equations = boundaries + (_get_equation(frame.equations, 3, lane),)
    limits = (
        simd.broadcast_scalar(float64(box[0]), _BAND_ROWS),
        simd.broadcast_scalar(float64(box[1] + 1), _BAND_ROWS),
        box[3],
    )
    for top in range(box[2], box[3] + 1, _BAND_ROWS):
        y = simd.enumerate_lanes(float64, _BAND_ROWS) + top
        left, right, first = _compute_spans(equations, y, limits)
        start, end = box[0], box[1] + 1
        if end - start > 2 * TILE_PX:
            starts = simd.convert_lanes(simd.select_lanes(left < right, left, end), int32)
            ends = simd.convert_lanes(simd.select_lanes(left < right, right, 0), int32)
            start, end = simd.reduce_min(starts), simd.reduce_max(ends)
        for column in range(start & -TILE_PX, end, TILE_PX):
            x = simd.enumerate_lanes(float32, TILE_PX) + int32(column)
            for row in range(_BAND_ROWS):
                span = (
                    simd.get_lane(left, row),
                    simd.get_lane(right, row),
                    simd.get_lane(first, row),
                )
                values = _interpolate_depth(span, equations[3][0], x)
                _write_nearer_pixels(frame, (top + row, column), values, slot)
            for row in (top, top + _BAND_ROWS - 1):
                frame.tile_stale[uint64(row // TILE_PX), uint64(column // TILE_PX)] = True


@compile_inline
def _write_nearer_pixels(
    frame: FrameBuffers, pixel: tuple[int, int], values: Vector, slot: int
) -> None:
    """Depth-test a row of a tile. `values` are the bits of inverse depths."""
    # With floats, or with the stores swapped, LLVM emits masked stores, which are slow on AMD.
    previous = simd.view_lanes(simd.load_vector(frame.inverse_depth, pixel, TILE_PX), int32)
    slots = simd.load_vector(frame.slots, pixel, TILE_PX)
    simd.store_vector(frame.inverse_depth, pixel, simd.max_lanes(values, previous))
    simd.store_vector(frame.slots, pixel, simd.select_lanes(values > previous, slot, slots))
