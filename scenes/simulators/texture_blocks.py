"""Block-compressed mip levels, which the embedded renderer samples without expanding them.

A block is four texels high. Blocks, and the indices in a block, are in row-major order, and the
first index is in the lowest bits.

- BC1 is 4 texels wide: a word of two RGB565 colours, and a word of 2-bit indices. Basis textures
  transcode to it.
- LUMA_4X4 and LUMA_8X4 hold other images, for which BC1 is too lossy to match habitat-sim. Like
  JPEG, they keep more luma than chroma. The first word is the RGB colour at the block's centre
  and a luma scale. The second is four signed bytes: the x and y slopes of red minus luma, then of
  blue minus luma, in quarter levels per texel. The remaining words are 4-bit luma indices.
"""

import numpy as np
from numba import int32, int64

from scenes import simd
from scenes.jit import compile_inline
from scenes.simd import LANE_COUNT, Vector

# The format of a level. For a block format, the value is its words per block.
RGBA, BC1, LUMA_4X4, LUMA_8X4 = 0, 2, 4, 6
LUMA_WEIGHTS = (16, 32, 6)  # of red, green and blue: BT.601's, in 54ths
_Layout = tuple[
    Vector, Vector, Vector
]  # each lane's level: word offset from level 0, width, format


def get_block_width(level_format: int) -> int:
    return 8 if level_format == LUMA_8X4 else 4


def count_words(width: int, height: int, level_format: int) -> int:
    """Return the size of a level in 32-bit words. RGBA has a border of one texel."""
    if level_format == RGBA:
        return (width + 2) * (height + 2)
    return -(-width // get_block_width(level_format)) * -(-height // 4) * level_format


@compile_inline
def split_pairs(pairs: Vector) -> tuple[Vector, Vector]:
    """Return the even lanes and the odd lanes of `pairs`."""
    even = simd.shuffle_lanes(pairs, pairs, (0, 2, 4, 6, 8, 10, 12, 14))
    return even, simd.shuffle_lanes(pairs, pairs, (1, 3, 5, 7, 9, 11, 13, 15))


@compile_inline
def _get_width_shifts(formats: Vector) -> Vector:
    """Return the base-2 logarithms of the block widths of `formats`."""
    return simd.select_lanes(formats == LUMA_8X4, 3, simd.broadcast_scalar(int32(2), LANE_COUNT))


@compile_inline
def locate_blocks(layout: _Layout, x: Vector, y: Vector) -> Vector:
    """Return the word offsets from level 0 of the blocks that contain texels (`x`, `y`)."""
    starts, widths, formats = layout
    shift = _get_width_shifts(formats)
    return starts + ((y >> 2) * ((widths - 1 >> shift) + 1) + (x >> shift)) * formats


@compile_inline
def decode_texels(
    words: np.ndarray,
    first_level: np.ndarray,
    layout: _Layout,
    xy: tuple[Vector, Vector],
    rgba: Vector,
) -> Vector:
    """Return the texels at `xy`, or `rgba` in the lanes whose level is not compressed."""
    formats, base, blocks = layout[2], first_level[0], locate_blocks(layout, xy[0], xy[1])
    shift = _get_width_shifts(formats)
    mask = (1 << shift) - 1
    x, y = xy[0] & mask, xy[1] & 3
    texel, pairs = y << shift | x, simd.gather_vector(words, base, blocks, int64)
    colour, second = split_pairs(simd.view_lanes(pairs, int32))
    if first_level[3] == BC1:
        decoded = _decode_bc1(colour, second >> (texel << 1) & 3)
    else:
        indices = simd.gather_vector(words, base, blocks + 2 + (texel >> 3), int32)
        index = indices >> (texel << 2 & 31) & 15
        decoded = _decode_luma(colour, second, index, x * 2 - mask, y * 2 - 3)
    return simd.select_lanes(formats == RGBA, rgba, decoded)


@compile_inline
def _decode_bc1(colours: Vector, index: Vector) -> Vector:
    weight = 0x9C >> (index << 1) & 3  # of the second colour, in thirds
    weights = weight | 3 - weight << 16
    red = _blend_thirds((colours >> 11 & 0x1F001F) * 33 >> 2, weights)
    green = _blend_thirds((colours >> 5 & 0x3F003F) * 65 >> 4, weights)
    blue = _blend_thirds((colours & 0x1F001F) * 33 >> 2, weights)
    return red | green << 8 | blue << 16


@compile_inline
def _blend_thirds(pair: Vector, weights: Vector) -> Vector:
    """Return the weighted sum of bytes 0 and 2 of `pair`, divided by 3."""
    return ((pair & 0xFF00FF) * weights >> 16 & 0x3FF) * 683 >> 11


@compile_inline
def _decode_luma(colour: Vector, slopes: Vector, index: Vector, x: Vector, y: Vector) -> Vector:
    """Return texels that lie (`x`, `y`) half texels from the centres of their blocks."""
    red = (slopes << 24 >> 24) * x + (slopes << 16 >> 24) * y
    blue = (slopes << 8 >> 24) * x + (slopes >> 24) * y
    luma = (index * 2 - 15) * (colour >> 24 & 255) * 8 + 128
    green_offset = luma - LUMA_WEIGHTS[0] * red - LUMA_WEIGHTS[2] * blue
    return (
        _add_saturating(colour, luma + 32 * red)
        | _add_saturating(colour >> 8, green_offset) << 8
        | _add_saturating(colour >> 16, luma + 32 * blue) << 16
    )


@compile_inline
def _add_saturating(value: Vector, offset: Vector) -> Vector:
    """Return the low byte of `value` plus `offset` // 256, clamped to a byte."""
    return simd.min_lanes(simd.max_lanes((value & 255) + (offset >> 8), 0), 255)
