"""Compress a mip level to the luma block formats of texture_blocks.py.

Every inner loop spans a batch of blocks, so that it vectorises.
"""

import numpy as np
from numba import float32, int32, uint64

from scenes.jit import compile_inline, compile_kernel
from scenes.simulators.texture_blocks import LUMA_WEIGHTS, get_block_width

_BATCH_SIZE = 64  # blocks, whose scratch arrays fit in the L1 cache
_RED, _GREEN, _BLUE = (np.float32(weight / sum(LUMA_WEIGHTS)) for weight in LUMA_WEIGHTS)


def compress_level(texels: np.ndarray, level_format: int, words: np.ndarray) -> None:
    """Store the (H, W) uint32 RGBA `texels` in `words`, as blocks of `level_format`."""
    padding = (0, -len(texels) % 4), (0, -texels.shape[1] % get_block_width(level_format))
    texels = np.pad(texels, padding, "edge") if np.any(padding) else texels
    blocks = words.reshape(len(texels) // 4, -1, level_format)
    _compress_blocks(np.require(texels, requirements=["C", "W"]), blocks)


@compile_kernel
def _compress_blocks(texels: np.ndarray, blocks: np.ndarray) -> None:
    count, width = min(blocks.shape[1], _BATCH_SIZE), texels.shape[1] // blocks.shape[1]
    packed, lumas = (
        np.empty((4 * width, count), np.uint32),
        np.empty((4 * width, count), np.float32),
    )
    planes, limits = np.empty((2, 3, count), np.float32), np.empty((2, count), np.float32)
    words = np.empty((blocks.shape[2], count), np.uint32)
    for row in range(len(blocks)):
        for batch_start in range(0, blocks.shape[1], count):
            start = uint64(min(batch_start, blocks.shape[1] - count))
            for texel in range(uint64(4 * width)):
                y, x = uint64(4 * row + texel // width), uint64(texel % width)
                for i in range(uint64(count)):
                    packed[texel, i] = texels[y, (start + i) * uint64(width) + x]
            _measure_lumas(packed, lumas, limits)
            _fit_chroma_planes(packed, lumas, planes)
            _quantise_blocks(lumas, planes, limits, words)
            for k in range(len(words)):
                for i in range(uint64(count)):
                    blocks[row, start + i, k] = words[k, i]


@compile_inline
def _get_channel(colour: int, channel: int) -> float:
    return float32(int32(colour >> 8 * channel & 255))


@compile_inline
def _get_luma(colour: int) -> float:
    red, green, blue = _get_channel(colour, 0), _get_channel(colour, 1), _get_channel(colour, 2)
    return float32(red * _RED + green * _GREEN + blue * _BLUE)


@compile_inline
def _round_clamped(value: float, low: int, high: int) -> int:
    return int32(np.rint(min(max(value, float32(low)), float32(high))))


@compile_inline
def _measure_lumas(packed: np.ndarray, lumas: np.ndarray, limits: np.ndarray) -> None:
    """Store each texel's luma in `lumas`, and each block's minimum and maximum in `limits`."""
    limits[0].fill(255)
    limits[1].fill(0)
    for texel in range(len(packed)):
        for i in range(packed.shape[1]):
            lumas[texel, i] = luma = _get_luma(packed[texel, i])
            limits[0, i], limits[1, i] = min(limits[0, i], luma), max(limits[1, i], luma)


@compile_inline
def _fit_chroma_planes(packed: np.ndarray, lumas: np.ndarray, planes: np.ndarray) -> None:
    """Store the mean and least-squares slopes of red minus luma, then of blue minus luma."""
    planes.fill(0)
    width = len(packed) // 4
    for texel in range(len(packed)):
        weight = float32(1 / len(packed))
        x_weight = float32((texel % width - (width - 1) / 2) * 12 / (width**2 - 1)) * weight
        y_weight = float32((texel // width - 1.5) * 12 / 15) * weight
        for k in range(2):
            for i in range(packed.shape[1]):
                chroma = _get_channel(packed[texel, i], 2 * k) - lumas[texel, i]
                planes[k, 0, i] += chroma * weight
                planes[k, 1, i] += chroma * x_weight
                planes[k, 2, i] += chroma * y_weight


@compile_inline
def _quantise_blocks(
    lumas: np.ndarray, planes: np.ndarray, limits: np.ndarray, words: np.ndarray
) -> None:
    """Fill `words`. `limits` becomes each block's central luma and its inverse luma step."""
    words.fill(0)
    count = words.shape[1]
    for i in range(count):
        red, blue = planes[0, 0, i], planes[1, 0, i]
        green = -(red * _RED + blue * _BLUE) / _GREEN
        luma = (limits[0, i] + limits[1, i]) * float32(0.5)
        scale = _round_clamped((limits[1, i] - limits[0, i]) * float32(16 / 15.5), 1, 255)
        colour = _round_clamped(luma + red, 0, 255) | _round_clamped(luma + green, 0, 255) << 8
        colour |= _round_clamped(luma + blue, 0, 255) << 16
        words[0, i] = colour | scale << 24
        limits[0, i], limits[1, i] = _get_luma(colour), float32(16) / float32(scale)
    for k in range(4):
        for i in range(count):
            slope = _round_clamped(planes[k // 2, 1 + k % 2, i] * float32(4), -128, 127)
            words[1, i] |= (slope & 255) << 8 * k
    for texel in range(len(lumas)):
        for i in range(count):
            position = (lumas[texel, i] - limits[0, i]) * limits[1, i] + float32(7.5)
            words[2 + texel // 8, i] |= _round_clamped(position, 0, 15) << 4 * (texel % 8)
