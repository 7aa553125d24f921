"""Reduce a material's base colour and emission to one texture and a tint."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageStat

from scenes.files.images import decode_image, encode_png
from scenes.files.primitives import BLACK, WHITE, Colour, Material, TextureMap

_BLACK_LEVEL = 8  # JPEG noise stays below it
_MAX_SATURATED_FRACTION = 1 / 3
_SAMPLE_SIZE = (64, 64)


class UnlitColour(NamedTuple):
    """A pixel is its texel times (`factor` times its vertex colour, plus `offset`)."""

    texture_map: TextureMap | None
    factor: Colour
    offset: Colour = BLACK


def resolve_emission(material: Material) -> UnlitColour:
    """Return base colour plus emission. Images are decoded only if the two terms differ in them."""
    base = UnlitColour(material.base_map, material.base_colour)
    emissive_colour = tuple(np.clip(material.emissive_colour, 0, 1).tolist())
    emission = UnlitColour(material.emissive_map, BLACK, emissive_colour)
    if not any(emissive_colour):
        return base
    if not any(material.base_colour):
        return emission
    if material.base_map == material.emissive_map:
        return base._replace(offset=emissive_colour)

    base_image = _render_term(material.base_map, material.base_colour)
    if _is_black(base_image):
        return emission
    emissive_image = _render_term(material.emissive_map, emissive_colour)
    if material.emissive_map and _is_black(emissive_image):
        return base
    if material.emissive_map and _is_baked_lighting(base_image, emissive_image):
        return emission
    return _bake_sum([(material.base_map, base_image), (material.emissive_map, emissive_image)])


def _render_term(texture_map: TextureMap | None, colour: Colour) -> Image.Image:
    """Return the texture of `texture_map`, or one white texel, multiplied by `colour`."""
    image = decode_image(texture_map.texture.data) if texture_map else Image.new("L", (1, 1), 255)
    table = np.outer(colour, np.arange(256)).round().clip(0, 255).astype(int)
    return image.convert("RGB").point(table.ravel().tolist())


def _is_black(image: Image.Image) -> bool:
    return max(high for _, high in ImageStat.Stat(image).extrema) < _BLACK_LEVEL


def _is_baked_lighting(base_image: Image.Image, emissive_image: Image.Image) -> bool:
    """Return whether adding the base colour would saturate much of the emissive image."""
    base, emission = (
        np.asarray(image.resize(_SAMPLE_SIZE, Image.Resampling.NEAREST), int)
        for image in (base_image, emissive_image)
    )
    is_saturated = ((emission >= _BLACK_LEVEL) & (base + emission > 255)).any(2)
    return bool(is_saturated.mean() > _MAX_SATURATED_FRACTION)


def _bake_sum(terms: list[tuple[TextureMap | None, Image.Image]]) -> UnlitColour:
    """Return the sum of two terms as a new texture, in the coordinates of the brighter one."""
    textured = [(texture_map, image) for texture_map, image in terms if texture_map]
    target_map = max(textured, key=lambda term: sum(ImageStat.Stat(term[1]).mean))[0]
    images = []
    for texture_map, image in terms:
        is_aligned = texture_map and replace(texture_map, texture=target_map.texture) == target_map
        images.append(image if is_aligned else image.resize((1, 1), Image.Resampling.BOX))
    size = max(image.width for image in images), max(image.height for image in images)
    first, second = (image.resize(size, Image.Resampling.BILINEAR) for image in images)
    texture = replace(target_map.texture, data=encode_png(ImageChops.add(first, second)))
    return UnlitColour(replace(target_map, texture=texture), WHITE)
