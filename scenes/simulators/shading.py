"""The second pass of the embedded renderer: shade each pixel once, with trilinear filtering.

A span is a row's run of pixels that show one triangle. Each step is one loop over a row's spans or
pixels. A loop may write up to a vector past the end of a span, which the next span overwrites.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, float64, int32, uint8, uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from scenes import simd
from scenes.geometry import LEAF_SIZE, Geometry, cross, dot
from scenes.jit import compile_inline
from scenes.simd import LANE_COUNT, Vector
from scenes.simulators.frame_buffers import FrameBuffers
from scenes.simulators.projection import (
    Projection,
    project_point,
    to_float64,
)
from scenes.simulators.surfaces import Surfaces
from scenes.simulators.texture_sampling import (
    TextureSamples,
    create_texture_samples,
    enqueue_samples,
    filter_samples,
)

_HASH_SIZE = 4096
_U, _V, _RED, _INVERSE_DEPTH = 0, 1, 2, 5  # the lanes of a plane; green and blue follow red
_TINT_LANES = 0b111 << _RED
_RGB_BYTES = tuple(index for index in range(4 * LANE_COUNT) if index % 4 < 3)


class PlaneCache(NamedTuple):
    """A ring buffer of recent triangles' attributes over depth, which are linear in x and y."""

    serials: np.ndarray  # (_HASH_SIZE,) int32: by slot hash, how many entries preceded the slot's
    slots: np.ndarray  # (N,) int32, where N is a power of two
    texture_ids: np.ndarray  # (N,) int32
    is_tinted: np.ndarray  # (N,) bool, false if all three vertices are white
    planes: np.ndarray  # (N, 3, LANE_COUNT) float64: x derivative, y derivative, value at (0, 0)
    derivatives: np.ndarray  # (N, 2, LANE_COUNT) float32


class ScanlineBuffers(NamedTuple):
    """Scratch memory for one row."""

    cache: PlaneCache
    span_starts: np.ndarray  # (W + 1,) uint32
    span_entries: np.ndarray  # (W,) uint32 indices into `cache`
    span_values: np.ndarray  # (W, LANE_COUNT) float32: the planes at each span's first pixel
    run_spans: np.ndarray  # (W + 1,) uint32: the first span of each run that has one texture
    samples: TextureSamples
    tints: np.ndarray  # (3, W + LANE_COUNT) int32, 65536 for 1


def create_scanline_buffers(size_px: int) -> ScanlineBuffers:
    entry_count = 1 << (2 * size_px).bit_length()
    cache = PlaneCache(
        serials=np.empty(_HASH_SIZE, np.int32),
        slots=np.zeros(entry_count, np.int32),
        texture_ids=np.zeros(entry_count, np.int32),
        is_tinted=np.zeros(entry_count, np.bool_),
        planes=simd.allocate_aligned((entry_count, 3, LANE_COUNT), 0, np.float64),
        derivatives=simd.allocate_aligned((entry_count, 2, LANE_COUNT), 0, np.float32),
    )
    return ScanlineBuffers(
        cache,
        span_starts=np.zeros(size_px + 1, np.uint32),
        span_entries=np.zeros(size_px, np.uint32),
        span_values=simd.allocate_aligned((size_px, LANE_COUNT), 0, np.float32),
        run_spans=np.zeros(size_px + 1, np.uint32),
        samples=create_texture_samples(size_px),
        tints=simd.allocate_aligned((3, size_px + LANE_COUNT), 0, np.int32),
    )


@compile_inline
def shade_pixels(
    geometry: Geometry,
    surfaces: Surfaces,
    projection: Projection,
    frame: FrameBuffers,
    scanline: ScanlineBuffers,
    image: np.ndarray,
) -> bool:
    """Fill `image`. Return False if it is invalid until the requested textures are loaded."""
    cache, starts, runs = scanline.cache, scanline.span_starts, scanline.run_spans
    cache.serials.fill(-len(cache.slots))
    samples, serial, is_valid = scanline.samples, 0, True
    for y in range(uint64(frame.size_px)):
        first_serial = serial
        span_count = _find_spans(frame, y, starts)
        serial = _assign_entries(frame.slots[y], span_count, serial, scanline)
        for new_serial in range(first_serial, serial):
            entry = uint64(new_serial & len(cache.slots) - 1)
            _fit_planes(geometry, surfaces, projection, entry, cache)
        run_count, is_tinted = _evaluate_planes(y, span_count, scanline)
        for span in range(span_count):
            _prefetch_triangle(surfaces, frame.slots[y + uint64(2), starts[span]])
            _interpolate_span(surfaces, span, is_tinted, scanline)
        queue_size = 0
        for run in range(run_count):
            texture = cache.texture_ids[scanline.span_entries[runs[run]]]
            if surfaces.is_loaded[texture]:
                start, end = starts[runs[run]], starts[runs[run + uint64(1)]]
                queue_size = enqueue_samples(surfaces, texture, start, end, samples, queue_size)
            else:
                surfaces.is_requested[texture], is_valid = True, False
        filter_samples(surfaces, samples, queue_size)
        _write_pixels(scanline, is_tinted, image[y])
    return is_valid


@compile_inline
def _find_spans(frame: FrameBuffers, y: int, starts: np.ndarray) -> int:
    """Store the first pixel of each span of row `y`, and then the width. Return the span count."""
    count, last_px = uint64(1), frame.size_px - 1
    for chunk in range(0, last_px, 56):  # the pixels whose bits fit in an int64
        width, changes = min(last_px - chunk, 56), 0
        for x in range(0, width, LANE_COUNT):
            slots = simd.load_vector(frame.slots, (y, chunk + x), LANE_COUNT)
            next_slots = simd.load_vector(frame.slots, (y, chunk + x + 1), LANE_COUNT)
            changes |= simd.pack_mask(slots != next_slots) << x
        changes &= (1 << width) - 1
        while changes:
            starts[count] = chunk + trailing_zeros(changes) + 1
            count, changes = count + uint64(1), changes & changes - 1
    starts[count] = frame.size_px
    return count


@compile_inline
def _assign_entries(
    slots: np.ndarray, span_count: int, serial: int, scanline: ScanlineBuffers
) -> int:
    """Find or append the cache entry of each span, without branches. Return the next serial."""
    cache = scanline.cache
    mask = len(cache.slots) - 1
    max_age = mask - len(scanline.span_entries)  # this row may overwrite older entries
    for span in range(span_count):
        slot = slots[scanline.span_starts[span]]
        key = uint64(slot & _HASH_SIZE - 1)
        found = cache.serials[key]
        is_miss = (serial - found > max_age) | (cache.slots[uint64(found & mask)] != slot)
        found += (serial - found) * is_miss
        cache.serials[key], cache.slots[uint64(serial & mask)] = found, slot
        scanline.span_entries[span] = found & mask
        serial += is_miss
    return serial


@compile_inline
def _prefetch_triangle(surfaces: Surfaces, slot: int) -> None:
    simd.prefetch_element(surfaces.attributes, (slot, 0, 0))
    simd.prefetch_element(surfaces.attributes, (slot, 2, 4))
    simd.prefetch_element(surfaces.texture_ids, slot)


@compile_inline
def _rotate_vertices(point: tuple[Vector, Vector, Vector]) -> tuple[Vector, Vector, Vector]:
    x, y, w = point
    return (
        simd.shuffle_lanes(x, x, (1, 2, 0, 1)),
        simd.shuffle_lanes(y, y, (1, 2, 0, 1)),
        simd.shuffle_lanes(w, w, (1, 2, 0, 1)),
    )


@compile_inline
def _load_attributes(surfaces: Surfaces, slot: int, vertex: int) -> Vector:
    first = simd.load_vector(surfaces.attributes, (slot, vertex, 0), 4)
    blue = simd.broadcast_scalar(surfaces.attributes[slot, vertex, 4], 4)
    last = simd.shuffle_lanes(blue, simd.broadcast_scalar(float32(1), 4), (0, 5, 6, 7))
    return simd.convert_lanes(simd.shuffle_lanes(first, last, (0, 1, 2, 3, 4, 5, 6, 7)), float64)


@compile_inline
def _fit_planes(
    geometry: Geometry, surfaces: Surfaces, projection: Projection, entry: int, cache: PlaneCache
) -> None:
    if cache.slots[entry] < 0:  # the background has a black tint
        cache.texture_ids[entry], cache.is_tinted[entry] = 0, True
        cache.planes[entry].fill(0)
        cache.derivatives[entry].fill(0)
        cache.planes[entry, 2, _INVERSE_DEPTH] = 1
        return
    slot = uint64(cache.slots[entry])
    cache.texture_ids[entry] = surfaces.texture_ids[slot]
    leaves, leaf, lane = geometry.leaves, slot // uint64(LEAF_SIZE), slot % uint64(LEAF_SIZE)
    offsets = simd.min_lanes(simd.enumerate_lanes(int32, 4), 2) * (3 * LEAF_SIZE)
    x = simd.gather_vector(leaves, (leaf, 0, lane), offsets, float32)  # a vertex in each lane
    y = simd.gather_vector(leaves, (leaf, 1, lane), offsets, float32)
    z = simd.gather_vector(leaves, (leaf, 2, lane), offsets, float32)
    projected = project_point(projection, x, y, z)
    following = _rotate_vertices(projected)
    edges = cross(to_float64(following), to_float64(_rotate_vertices(following)))
    scale = 1 / simd.get_lane(dot(to_float64(projected), edges), 0)
    a, b = _load_attributes(surfaces, slot, 0), _load_attributes(surfaces, slot, 1)
    c = _load_attributes(surfaces, slot, 2)
    cache.is_tinted[entry] = simd.pack_mask((a != 1) | (b != 1) | (c != 1)) & _TINT_LANES != 0
    for axis, edge in enumerate(edges):
        weights = edge * scale
        p, q, r = simd.get_lane(weights, 0), simd.get_lane(weights, 1), simd.get_lane(weights, 2)
        plane = a * p + b * q + c * r
        simd.store_vector(cache.planes, (entry, axis, 0), plane)
        if axis < 2:
            simd.store_vector(
                cache.derivatives, (entry, axis, 0), simd.convert_lanes(plane, float32)
            )


@compile_inline
def _evaluate_planes(y: int, span_count: int, scanline: ScanlineBuffers) -> tuple[int, bool]:
    """Fill `span_values` and `run_spans` for row `y`. Return the run count, and if it is tinted."""
    is_tinted = False
    planes, run_count, previous_texture = scanline.cache.planes, uint64(0), int32(-1)
    for span in range(span_count):
        entry = scanline.span_entries[span]
        is_tinted |= scanline.cache.is_tinted[entry]
        values = simd.load_vector(planes, (entry, 0, 0), LANE_COUNT) * scanline.span_starts[span]
        values += simd.load_vector(planes, (entry, 1, 0), LANE_COUNT) * y
        values += simd.load_vector(planes, (entry, 2, 0), LANE_COUNT)
        simd.store_vector(scanline.span_values, (span, 0), simd.convert_lanes(values, float32))
        scanline.run_spans[run_count], texture = span, scanline.cache.texture_ids[entry]
        run_count, previous_texture = run_count + uint64(texture != previous_texture), texture
    scanline.run_spans[run_count] = span_count
    return run_count, is_tinted


@compile_inline
def _interpolate_span(
    surfaces: Surfaces, span: int, is_tinted: bool, scanline: ScanlineBuffers
) -> None:
    entry, values = scanline.span_entries[span], scanline.span_values[span]
    dx, dy = scanline.cache.derivatives[entry, 0], scanline.cache.derivatives[entry, 1]
    base_level = surfaces.levels[uint64(scanline.cache.texture_ids[entry]), 0]
    width, height = float32(base_level[1]), float32(base_level[2])
    x, end = uint64(scanline.span_starts[span]), scanline.span_starts[span + uint64(1)]
    steps = simd.enumerate_lanes(float32, LANE_COUNT)
    while True:
        depth = 1 / (steps * dx[_INVERSE_DEPTH] + values[_INVERSE_DEPTH])
        u, v = (steps * dx[_U] + values[_U]) * depth, (steps * dx[_V] + values[_V]) * depth
        u_dx, v_dx = dx[_U] - u * dx[_INVERSE_DEPTH], dx[_V] - v * dx[_INVERSE_DEPTH]
        u_dy, v_dy = dy[_U] - u * dy[_INVERSE_DEPTH], dy[_V] - v * dy[_INVERSE_DEPTH]
        u_dx, v_dx, u_dy, v_dy = u_dx * width, v_dx * height, u_dy * width, v_dy * height
        gradient = simd.max_lanes(u_dy * u_dy + v_dy * v_dy, u_dx * u_dx + v_dx * v_dx)
        # A float's bits are its log2, piecewise linearly: the approximation that drivers use.
        lods = (simd.view_lanes(gradient * depth * depth, int32) >> 16) - (127 << 7)
        simd.store_vector(scanline.samples.lods, x, lods)
        simd.store_vector(scanline.samples.uvs, (0, x), u)
        simd.store_vector(scanline.samples.uvs, (1, x), v)
        if is_tinted:
            for channel in range(3):
                tint = (steps * dx[_RED + channel] + values[_RED + channel]) * (depth * 65536)
                simd.store_vector(scanline.tints, (channel, x), simd.convert_lanes(tint, int32))
        x, steps = x + uint64(LANE_COUNT), steps + LANE_COUNT
        if x >= end:
            return


@compile_inline
def _write_pixels(scanline: ScanlineBuffers, is_tinted: bool, pixels: np.ndarray) -> None:
    """Store the row's texture colours times its tints in the (W, 3) array `pixels`."""
    for x in range(0, len(pixels), LANE_COUNT):
        packed = simd.load_vector(scanline.samples.colours, x, LANE_COUNT)
        if is_tinted:
            packed = _apply_tints(packed, scanline.tints, x)
        rgba = simd.view_lanes(packed, uint8)
        if x + LANE_COUNT <= len(pixels):
            simd.store_vector(pixels, (x, 0), simd.shuffle_lanes(rgba, rgba, _RGB_BYTES))
            continue
        for lane in range(len(pixels) - x):
            for channel in range(3):
                pixels[x + lane, channel] = simd.get_lane(packed, lane) >> 8 * channel


@compile_inline
def _apply_tints(colours: Vector, tints: np.ndarray, x: int) -> Vector:
    packed = colours & 0
    for channel in range(3):
        factors = simd.load_vector(tints, (channel, x), LANE_COUNT)
        packed |= ((colours >> 8 * channel & 255) * factors + 0x8000 >> 16 & 255) << 8 * channel
    return packed
