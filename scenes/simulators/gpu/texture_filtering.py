"""Sample the mip levels of texture_layout.py with glTF's wrap modes and filters."""

import warp as wp

from scenes.files.mesh import CLAMP, MIRROR, REPEAT
from scenes.simulators.gpu.layout import LEVEL_ROW, TEXTURE_ROW_COUNT, SceneAddresses
from scenes.simulators.gpu.memory_access import load_int, load_vec2i, load_vec4i, offset_address
from scenes.simulators.texture_blocks import BC1, LUMA_8X4, LUMA_WEIGHTS, RGBA

# Minification filters below the first use level 0, and those from the second blend two levels.
_NEAREST_MIPMAP_NEAREST, _NEAREST_MIPMAP_LINEAR = 9984, 9986
_BELOW_ONE = 1 - 2**-24
_RED_WEIGHT, _GREEN_WEIGHT, _BLUE_WEIGHT = LUMA_WEIGHTS


@wp.func
def _expand_rgb565(colour: int) -> int:
    """Return the 8-bit channels of `colour` at bits 0, 10 and 20, so that sums do not overlap."""
    red_blue = (colour >> 11 & 31) | (colour & 31) << 20
    green = colour >> 5 & 63
    return (red_blue * 33 >> 2 & 0x0FF000FF) | (green * 65 >> 4) << 10


@wp.func
def unpack_rgb(texel: int) -> wp.vec3:
    return wp.vec3(float(texel & 255), float(texel >> 8 & 255), float(texel >> 16 & 255))


@wp.func
def _fetch_bc1_texel(words: wp.uint64, width: int, x: int, y: int) -> wp.vec3:
    block = load_vec2i(words, (y >> 2) * (width + 3 >> 2) + (x >> 2))
    index = block[1] >> 2 * ((y & 3) * 4 + (x & 3)) & 3
    thirds = 0x2130 >> 4 * index & 3  # the weight of the second colour
    total = _expand_rgb565(block[0]) * (3 - thirds) + _expand_rgb565(block[0] >> 16) * thirds
    return wp.vec3(float(total & 1023), float(total >> 10 & 1023), float(total >> 20)) * (1.0 / 3.0)


@wp.func
def _get_signed_byte(word: int, index: int) -> int:
    return int(wp.int8(word >> 8 * index))


@wp.func
def _fetch_luma_texel(words: wp.uint64, block_words: int, width: int, x: int, y: int) -> wp.vec3:
    shift = wp.where(block_words == LUMA_8X4, 3, 2)
    mask = (1 << shift) - 1
    block_index = (y >> 2) * (width + mask >> shift) + (x >> shift)
    block, texel = offset_address(words, block_index * block_words, 4), (y & 3) << shift | x & mask
    header, index = load_vec2i(block, 0), load_int(block, 2 + (texel >> 3)) >> 4 * (texel & 7) & 15
    colour, slopes, column, row = header[0], header[1], 2 * (x & mask) - mask, 2 * (y & 3) - 3
    red = _get_signed_byte(slopes, 0) * column + _get_signed_byte(slopes, 1) * row
    blue = _get_signed_byte(slopes, 2) * column + _get_signed_byte(slopes, 3) * row
    luma = (2 * index - 15) * (colour >> 24 & 255) * 8
    offset = wp.vec3(
        float(luma + _GREEN_WEIGHT * red),
        float(luma - _RED_WEIGHT * red - _BLUE_WEIGHT * blue),
        float(luma + _GREEN_WEIGHT * blue),
    )
    return wp.min(wp.max(unpack_rgb(colour) + offset * (1.0 / 256.0), wp.vec3()), wp.vec3(255.0))


@wp.func
def _fetch_rgba_texel(words: wp.uint64, width: int, x: int, y: int) -> wp.vec3:
    return unpack_rgb(load_int(words, (y + 1) * (width + 2) + x + 1))


@wp.func
def _wrap_coordinate(value: float, wrap: int) -> float:
    wrapped = value - wp.floor(value)
    if wrap == CLAMP:
        wrapped = value
    if wrap == MIRROR:
        wrapped = 1.0 - wp.abs(value - 2.0 * wp.floor(value * 0.5) - 1.0)
    return wp.where(wrapped > 0.0, wp.min(wrapped, _BELOW_ONE), 0.0)  # 0 for NaN too


@wp.func
def _locate_texels(value: float, size: int, wrap: int, is_linear: bool) -> tuple[int, int, float]:
    """Return the two texel indices around `value` in [0, 1), and the weight of the second."""
    position = value * float(size) - wp.where(is_linear, 0.5, 0.0)
    floor = wp.floor(position)
    first, second = int(floor), int(floor) + 1
    if first < 0:
        first = wp.where(wrap == REPEAT, size - 1, 0)
    if second >= size:
        second = wp.where(wrap == REPEAT, 0, size - 1)
    return wp.min(first, size - 1), second, wp.where(is_linear, position - floor, 0.0)


@wp.func
def _sample_level(
    scene_words: wp.uint64, level: wp.vec4i, wraps: wp.vec2i, is_linear: bool, uv: wp.vec2
) -> wp.vec3:
    words, width, height = offset_address(scene_words, level[0], 4), level[1], level[2]
    left, right, x_weight = _locate_texels(uv[0], width, wraps[0], is_linear)
    top, bottom, y_weight = _locate_texels(uv[1], height, wraps[1], is_linear)
    # texture_blocks.py describes the formats. One branch for all four texels overlaps their loads.
    level_format = level[3]
    if level_format == RGBA:
        a = _fetch_rgba_texel(words, width, left, top)
        b = _fetch_rgba_texel(words, width, right, top)
        c = _fetch_rgba_texel(words, width, left, bottom)
        d = _fetch_rgba_texel(words, width, right, bottom)
    elif level_format == BC1:
        a = _fetch_bc1_texel(words, width, left, top)
        b = _fetch_bc1_texel(words, width, right, top)
        c = _fetch_bc1_texel(words, width, left, bottom)
        d = _fetch_bc1_texel(words, width, right, bottom)
    else:
        a = _fetch_luma_texel(words, level_format, width, left, top)
        b = _fetch_luma_texel(words, level_format, width, right, top)
        c = _fetch_luma_texel(words, level_format, width, left, bottom)
        d = _fetch_luma_texel(words, level_format, width, right, bottom)
    return wp.lerp(wp.lerp(a, b, x_weight), wp.lerp(c, d, x_weight), y_weight)


@wp.func
def sample_texture(
    scene: SceneAddresses, index: int, uv: wp.vec2, uv_dx: wp.vec2, uv_dy: wp.vec2
) -> wp.vec3:
    """Return texture `index` at `uv`, from 0 to 255. The derivatives are per pixel."""
    texture = offset_address(scene.textures, index, 16 * TEXTURE_ROW_COUNT)
    sampler, image = load_vec4i(texture, 0), load_vec4i(texture, 1)
    wraps, mag_filter, min_filter = wp.vec2i(sampler[0], sampler[1]), sampler[2], sampler[3]
    size, max_level = wp.vec2(float(image[0]), float(image[1])), image[2]
    footprint = wp.max(wp.length_sq(wp.cw_mul(uv_dx, size)), wp.length_sq(wp.cw_mul(uv_dy, size)))
    # In 256ths of a level. A float's bits are its log2, piecewise linearly, as in shading.py.
    lod = wp.clamp((wp.cast(footprint, wp.int32) >> 16) - (127 << 7), 0, max_level << 8)
    is_linear = (wp.where(lod > 0, min_filter, mag_filter) & 1) == 1  # as in glTF's codes
    if min_filter < _NEAREST_MIPMAP_NEAREST:
        lod = 0
    elif min_filter < _NEAREST_MIPMAP_LINEAR:
        lod = lod + 128 & ~255
    wrapped = wp.vec2(_wrap_coordinate(uv[0], wraps[0]), _wrap_coordinate(uv[1], wraps[1]))
    row = LEVEL_ROW + (lod >> 8)
    colour = _sample_level(scene.words, load_vec4i(texture, row), wraps, is_linear, wrapped)
    if (lod & 255) != 0:
        coarse = _sample_level(scene.words, load_vec4i(texture, row + 1), wraps, is_linear, wrapped)
        colour = wp.lerp(colour, coarse, float(lod & 255) * (1.0 / 256.0))
    return colour
