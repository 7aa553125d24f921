"""The address and format of each mip level in the embedded renderer's texture memory."""

from collections.abc import Sequence

import numpy as np

from scenes.files.mesh import CLAMP, MIRROR, Texture
from scenes.files.textures import (
    decode_mip_levels,
    is_basis_texture,
    read_level_sizes,
    transcode_mip_levels,
)
from scenes.simulators.texture_blocks import BC1, LUMA_4X4, LUMA_8X4, RGBA, count_words
from scenes.simulators.texture_compression import compress_level

MAX_LEVELS = 16
_ALIGNMENT_WORDS = 16  # a cache line


def plan_levels(textures: Sequence[Texture], max_rgba_bytes: int) -> tuple[np.ndarray, list[int]]:
    """Return `Surfaces.levels` and each last level, for a white texel and then `textures`.

    The largest levels are block-compressed, until the others fit in `max_rgba_bytes`.
    """
    encoded = [texture.data for texture in textures]
    sizes = [read_level_sizes(data) for data in encoded]
    areas = np.sort([width * height for texture in sizes for width, height in texture])
    # A scene that is large even at LUMA_4X4's byte per texel is compressed further.
    is_large = areas.sum() > 2 * max_rgba_bytes
    first_format = LUMA_8X4 if is_large else LUMA_4X4
    rgba_bytes = max_rgba_bytes // 2 if is_large else max_rgba_bytes
    min_block_area = min(areas[4 * areas.cumsum() > rgba_bytes], default=np.inf)
    levels = np.full((len(sizes) + 1, MAX_LEVELS, 4), [0, 1, 1, RGBA], np.int64)
    start = _ALIGNMENT_WORDS
    for index, (data, texture) in enumerate(zip(encoded, sizes), 1):
        block_heights = [height for width, height in texture if width * height >= min_block_area]
        # Flipping BC1 vertically needs whole blocks.
        is_bc1 = is_basis_texture(data) and not any(height % 4 for height in block_heights)
        for level, (width, height) in enumerate(texture):
            block_format = BC1 if is_bc1 else LUMA_4X4 if level else first_format
            level_format = block_format if level < len(block_heights) else RGBA
            levels[index, level:] = start, width, height, level_format
            start += count_words(width, height, level_format)
            start += -start % _ALIGNMENT_WORDS
    return levels, [0, *(len(texture) - 1 for texture in sizes)]


def get_word_count(levels: np.ndarray) -> int:
    """Return the size of the texture memory that `levels` describe, in 32-bit words."""
    start, *level = levels[-1, -1].tolist()
    return int(start + count_words(*level))


def store_levels(texture: Texture, levels: np.ndarray, words: np.ndarray) -> None:
    """Decode `texture` into `words`, at the addresses and in the formats of `levels`."""
    data, wrap = texture.data, texture.wrap
    bc1_count = int(np.count_nonzero(levels[:, 3] == BC1))  # may count the last level repeatedly
    images = transcode_mip_levels(data, bc1_count) if bc1_count else decode_mip_levels(data)
    for image, (start, width, height, level_format) in zip(images, levels.tolist()):
        target = words[start : start + count_words(width, height, level_format)]
        if level_format == BC1:
            target.reshape(len(image), -1, BC1)[:] = image.view(np.uint32)
        elif level_format == RGBA:
            _store_with_border(image.view(np.uint32)[..., 0], wrap, target.reshape(height + 2, -1))
        else:
            compress_level(image.view(np.uint32)[..., 0], level_format, target)


def _store_with_border(texels: np.ndarray, wrap: tuple[int, int], target: np.ndarray) -> None:
    """Copy `texels` to `target` with a border of one texel, so that filters never wrap."""
    target[1:-1, 1:-1] = texels
    for lines, mode in zip((target.T, target), wrap):
        lines[0], lines[-1] = lines[[1, -2] if mode in (CLAMP, MIRROR) else [-2, 1]]
