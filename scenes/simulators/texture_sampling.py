"""Trilinear texture filtering, a vector of pixels at a time.

Addresses are queued for a whole row and then fetched in a short loop, so that cache misses overlap.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, int32, int64, uint16, uint64

from scenes import simd
from scenes.files.mesh import CLAMP, MIRROR
from scenes.jit import compile_inline
from scenes.simd import LANE_COUNT, Vector
from scenes.simulators.surfaces import Surfaces
from scenes.simulators.texture_blocks import RGBA, decode_texels, locate_blocks, split_pairs

_MIPMAP_NEAREST = (9984, 9985)  # filters that sample one mip level; lower codes use level 0
_BELOW_ONE = 1 - 2**-24
_WHITE_TEXTURE, _PAIR_LANE_COUNT = 0, 2 * LANE_COUNT
# The rows of a queue entry: the word offsets of two pairs of texels, the position in 256ths of a
# texel, the mip level, and the weight in 256ths with which it replaces the previous entry's colour.
_UPPER, _LOWER, _X, _Y, _LEVEL, _WEIGHT = range(6)
_Pair = tuple[Vector, Vector]
_Quad = tuple[Vector, Vector, Vector, Vector]  # the upper two texels, then the lower two


class TextureSamples(NamedTuple):
    """One row's pixels, padded by a vector, and a queue of Q vectors of bilinear samples."""

    uvs: np.ndarray  # (2, W) float32
    lods: np.ndarray  # (W,) int32 mip level, in 256ths
    colours: np.ndarray  # (W,) int32 filtered RGBA
    targets: np.ndarray  # (Q, 2) uint32: the texture, and the first pixel
    queue: np.ndarray  # (Q, 6, LANE_COUNT) int32, in the order of the constants above
    taps: np.ndarray  # (Q, 2, 2 * LANE_COUNT) int32: the upper and the lower pairs of texels


def create_texture_samples(size_px: int) -> TextureSamples:
    width, capacity = size_px + LANE_COUNT, 2 * size_px  # two levels for runs of one pixel
    return TextureSamples(
        uvs=simd.allocate_aligned((2, width), 0, np.float32),
        lods=simd.allocate_aligned((width,), 0, np.int32),
        colours=simd.allocate_aligned((width,), 0, np.int32),
        targets=np.zeros((capacity, 2), np.uint32),
        queue=simd.allocate_aligned((capacity, 6, LANE_COUNT), 0, np.int32),
        taps=simd.allocate_aligned((capacity, 2, 2 * LANE_COUNT), 0, np.int32),
    )


@compile_inline
def enqueue_samples(
    surfaces: Surfaces, texture: int, start: int, end: int, samples: TextureSamples, size: int
) -> int:
    """Append pixels `start` to `end` to a queue of `size` vectors. Return its new size."""
    sampler, levels = surfaces.textures[uint64(texture)], surfaces.levels[uint64(texture)]
    max_lod, wrap_u, wrap_v = sampler[0] * 256, sampler[1], sampler[2]
    mag_filter, min_filter = sampler[3], sampler[4]
    rounding = 128 * (min_filter in _MIPMAP_NEAREST)
    lod_mask = 0 if min_filter < _MIPMAP_NEAREST[0] else ~255 if rounding else -1
    # glTF's filter codes are even for nearest-texel filtering.
    mag_offsets = simd.broadcast_scalar(int32(128 * (1 - mag_filter % 2)), LANE_COUNT)
    min_offset = 128 * (1 - min_filter % 2)
    for x in range(int64(start), int64(end), LANE_COUNT):
        samples.targets[uint64(size), 0], samples.targets[uint64(size), 1] = texture, x
        entry, size = samples.queue[uint64(size)], size + 1
        if texture == _WHITE_TEXTURE:
            continue
        lods = simd.load_vector(samples.lods, x, LANE_COUNT)
        lods = simd.min_lanes(simd.max_lanes(lods, 0), max_lod)
        is_linear = simd.select_lanes(lods > 0, min_offset, mag_offsets) == 0
        lods = lods + rounding & lod_mask
        u = _wrap_coordinates(simd.load_vector(samples.uvs, (0, x), LANE_COUNT), wrap_u)
        v = _wrap_coordinates(simd.load_vector(samples.uvs, (1, x), LANE_COUNT), wrap_v)
        _locate_samples(levels, lods >> 8, (u, v), is_linear, entry)
        _prefetch_texels(surfaces.words, levels[0, 0], entry)
        simd.store_vector(entry, (_WEIGHT, 0), simd.broadcast_scalar(int32(256), LANE_COUNT))
        if simd.pack_mask(lods & 255 != 0):
            samples.targets[uint64(size), 0], samples.targets[uint64(size), 1] = texture, x
            entry, size = samples.queue[uint64(size)], size + 1
            _locate_samples(levels, lods + 255 >> 8, (u, v), is_linear, entry)
            _prefetch_texels(surfaces.words, levels[0, 0], entry)
            simd.store_vector(entry, (_WEIGHT, 0), lods & 255)
    return size


@compile_inline
def _prefetch_texels(words: np.ndarray, base: int, entry: np.ndarray) -> None:
    """Prefetch half of the addresses in `entry`. Adjacent lanes mostly share cache lines."""
    for lane in range(0, LANE_COUNT, 2):
        simd.prefetch_element(words, base + entry[_UPPER, lane])
        simd.prefetch_element(words, base + entry[_LOWER, lane + 1])


@compile_inline
def _wrap_coordinates(values: Vector, wrap: int) -> Vector:
    """Return `values` in [0, 1); 0 for NaN."""
    if wrap == MIRROR:
        values = 1 - simd.abs_lanes(values - simd.floor_lanes(values * 0.5) * 2 - 1)
    elif wrap != CLAMP:
        values -= simd.floor_lanes(values)
    return simd.min_lanes(simd.max_lanes(values, 0), _BELOW_ONE)


@compile_inline
def _describe_levels(levels: np.ndarray, indices: Vector) -> tuple[Vector, Vector, Vector]:
    """Return the word offsets from level 0, the widths and the heights of mip levels `indices`."""
    # A texture has fewer than 2**31 words, so the low halves of the addresses suffice.
    first = simd.get_lane(indices, 0)
    starts = simd.broadcast_scalar(int32(levels[uint64(first), 0]), LANE_COUNT)
    if simd.pack_mask(indices != first):
        starts = simd.gather_vector(levels, (0, 0), indices * 4, int32)
    starts -= levels[0, 0]
    widths, heights = levels[0, 1] >> indices, levels[0, 2] >> indices
    return starts, simd.max_lanes(widths, 1), simd.max_lanes(heights, 1)


@compile_inline
def _locate_samples(
    levels: np.ndarray, indices: Vector, uv: _Pair, is_linear: Vector, entry: np.ndarray
) -> None:
    """Fill the queue `entry`, except for its weights, for the mip levels `indices`."""
    starts, widths, heights = _describe_levels(levels, indices)
    x = _to_texel_position(uv[0], widths, is_linear)
    y = _to_texel_position(uv[1], heights, is_linear)
    upper = starts + (y >> 8) * (widths + 2) + (x >> 8)
    lower = upper + widths + 2
    if levels[0, 3] != RGBA:  # fetching a compressed lane only brings its blocks into the cache
        formats = simd.gather_vector(levels, (0, 3), indices * 4, int32)
        column, row = simd.min_lanes(x >> 8, widths - 1), simd.min_lanes(y >> 8, heights - 1)
        above = locate_blocks((starts, widths, formats), column, simd.max_lanes(row - 1, 0))
        below = locate_blocks((starts, widths, formats), column, row)
        upper = simd.select_lanes(formats == RGBA, upper, above)
        lower = simd.select_lanes(formats == RGBA, lower, below)
    simd.store_vector(entry, (_UPPER, 0), upper)
    simd.store_vector(entry, (_LOWER, 0), lower)
    simd.store_vector(entry, (_X, 0), x)
    simd.store_vector(entry, (_Y, 0), y)
    simd.store_vector(entry, (_LEVEL, 0), indices)


@compile_inline
def _to_texel_position(values: Vector, sizes: Vector, is_linear: Vector) -> Vector:
    """Return `values` in 256ths of a texel: minus half a texel, plus one texel of border."""
    positions = simd.convert_lanes(values * simd.convert_lanes(sizes << 8, float32), int32) + 128
    return simd.select_lanes(is_linear, positions, positions + 128 & ~255)


@compile_inline
def filter_samples(surfaces: Surfaces, samples: TextureSamples, size: int) -> None:
    """Fill `samples.colours` from the first `size` vectors of the queue, in order."""
    _fetch_texels(surfaces, samples, size)
    white = simd.broadcast_scalar(int32(-1), LANE_COUNT)
    colour = _split_channels(white)
    for index in range(uint64(size)):
        texture, pixel = samples.targets[index, 0], samples.targets[index, 1]
        if texture == _WHITE_TEXTURE:
            simd.store_vector(samples.colours, pixel, white)
            continue
        entry = samples.queue[index]
        upper = split_pairs(simd.load_vector(samples.taps, (index, 0, 0), _PAIR_LANE_COUNT))
        quad = upper + split_pairs(simd.load_vector(samples.taps, (index, 1, 0), _PAIR_LANE_COUNT))
        if surfaces.levels[texture, 0, 3] != RGBA:
            quad = _decode_quad(surfaces, texture, entry, quad)
        x_weights = simd.load_vector(entry, (_X, 0), LANE_COUNT) & 255
        top = _blend_channels(_split_channels(quad[0]), _split_channels(quad[1]), x_weights)
        bottom = _blend_channels(_split_channels(quad[2]), _split_channels(quad[3]), x_weights)
        sample = _blend_channels(top, bottom, simd.load_vector(entry, (_Y, 0), LANE_COUNT) & 255)
        colour = _blend_channels(colour, sample, simd.load_vector(entry, (_WEIGHT, 0), LANE_COUNT))
        simd.store_vector(samples.colours, pixel, colour[0] | colour[1] << 8)


@compile_inline
def _fetch_texels(surfaces: Surfaces, samples: TextureSamples, size: int) -> None:
    for index in range(uint64(size)):
        texture = samples.targets[index, 0]
        if texture == _WHITE_TEXTURE:
            continue
        base, entry, taps = (
            surfaces.levels[texture, 0, 0],
            samples.queue[index],
            samples.taps[index],
        )
        for row in (_UPPER, _LOWER):
            for lane in range(LANE_COUNT):
                pair = simd.load_vector(surfaces.words, base + entry[row, lane], 2)
                simd.store_vector(taps, (row, 2 * lane), pair)


@compile_inline
def _decode_quad(surfaces: Surfaces, texture: int, entry: np.ndarray, quad: _Quad) -> _Quad:
    """Return `quad`, with decoded texels in the lanes of `entry` whose level is compressed."""
    words, levels = surfaces.words, surfaces.levels[texture]
    indices = simd.load_vector(entry, (_LEVEL, 0), LANE_COUNT)
    formats = simd.gather_vector(levels, (0, 3), indices * 4, int32)
    if not simd.pack_mask(formats != RGBA):
        return quad
    starts, widths, heights = _describe_levels(levels, indices)
    x = simd.load_vector(entry, (_X, 0), LANE_COUNT) >> 8
    y = simd.load_vector(entry, (_Y, 0), LANE_COUNT) >> 8
    left, right = _wrap_pair(x, widths, surfaces.textures[texture, 1])
    top, bottom = _wrap_pair(y, heights, surfaces.textures[texture, 2])
    layout = starts, widths, formats
    return (
        decode_texels(words, levels[0], layout, (left, top), quad[0]),
        decode_texels(words, levels[0], layout, (right, top), quad[1]),
        decode_texels(words, levels[0], layout, (left, bottom), quad[2]),
        decode_texels(words, levels[0], layout, (right, bottom), quad[3]),
    )


@compile_inline
def _wrap_pair(indices: Vector, size: Vector, wrap: int) -> _Pair:
    """Return `indices` - 1 and `indices`, wrapped into a level of `size` texels with no border."""
    if wrap in (CLAMP, MIRROR):
        return simd.max_lanes(indices - 1, 0), simd.min_lanes(indices, size - 1)
    previous = simd.select_lanes(indices > 0, indices, size) - 1
    return previous, simd.select_lanes(indices < size, indices, 0)


@compile_inline
def _split_channels(texels: Vector) -> _Pair:
    """Return red and blue, and then green and alpha, in the 16-bit halves of each lane."""
    odd = simd.view_lanes(simd.view_lanes(texels, uint16) >> 8, int32)
    return texels & 0x00FF00FF, odd


@compile_inline
def _blend_channels(a: _Pair, b: _Pair, weights: Vector) -> _Pair:
    """Interpolate two results of `_split_channels` by `weights`, from 0 to 256."""
    weights = simd.view_lanes(weights | weights << 16, uint16)
    return _blend_halves(a[0], b[0], weights), _blend_halves(a[1], b[1], weights)


@compile_inline
def _blend_halves(a: Vector, b: Vector, weights: Vector) -> Vector:
    total = simd.view_lanes(a, uint16) * (256 - weights) + simd.view_lanes(b, uint16) * weights
    return simd.view_lanes(total + 128 >> 8, int32)
