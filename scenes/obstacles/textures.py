"""Generated patterns for figures. A texel weighs a part's two colours, and white."""

import enum

import numpy as np
from PIL import Image, ImageDraw

SIZE_PX, LEVEL_COUNT = 64, 5
_FIRST, _SECOND, _WHITE, _BLACK = (255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0)
_SHADOW = (110, 0, 0)


class Pattern(enum.IntEnum):
    PLAIN, CLOTH, STRIPES, CHECKS, JACKET, BELT, SHOE, FACE = range(8)
    WOOD, DRAWERS, BOOKS, CARTON = range(8, 12)


def build_textures() -> np.ndarray:
    """Return (pattern, level, SIZE_PX, 2 * SIZE_PX) int32 texels, with a byte for each weight.

    A mip level fills the top left of its array: a part's front, then its other sides.
    """
    texels = np.zeros((len(Pattern), LEVEL_COUNT, SIZE_PX, 2 * SIZE_PX, 4), np.uint8)
    for pattern in Pattern:
        image = _draw_pattern(pattern, np.random.default_rng(pattern))
        for level in range(LEVEL_COUNT):
            size_px = SIZE_PX >> level
            reduced = np.asarray(image.reduce(1 << level))
            texels[pattern, level, :size_px, : 2 * size_px, :3] = reduced
    return texels.view(np.int32)[..., 0]


def _draw_pattern(pattern: Pattern, rng: np.random.Generator) -> Image.Image:
    image = Image.new("RGB", (2 * SIZE_PX, SIZE_PX), _FIRST)
    draw = ImageDraw.Draw(image)
    match pattern:
        case Pattern.STRIPES:
            for y in range(4, SIZE_PX, 12):
                draw.rectangle((0, y, 127, y + 4), _SECOND)
        case Pattern.CHECKS:
            for offset in range(2, 2 * SIZE_PX, 13):
                draw.rectangle((0, offset, 127, offset + 3), (128, 128, 0))
                draw.rectangle((offset, 0, offset + 3, 63), (64, 170, 0))
        case Pattern.JACKET:
            draw.polygon([(21, 0), (42, 0), (36, 30), (37, 63), (26, 63), (27, 30)], _SECOND)
            for x in (10, 43):
                draw.rectangle((x, 44, x + 10, 45), _SHADOW)
        case Pattern.BELT:
            draw.rectangle((0, 14, 127, 22), (40, 0, 0))
            draw.rectangle((29, 15, 34, 21), (0, 0, 170))
        case Pattern.SHOE:
            draw.rectangle((0, 48, 127, 63), _SECOND)
        case Pattern.FACE:
            _draw_face(draw)
        case Pattern.DRAWERS:
            for y in range(3, 60, 15):
                draw.rectangle((3, y, 60, y + 13), outline=_SHADOW)
                draw.rectangle((26, y + 6, 37, y + 7), _SECOND)
        case Pattern.BOOKS:
            for y in range(2, 60, 15):
                draw.rectangle((3, y, 60, y + 12), (50, 0, 0))
                for x in range(4, 57, 4):
                    weights = tuple(rng.integers((90, 220, 110)).tolist())
                    draw.rectangle((x, y + int(rng.integers(1, 6)), x + 2, y + 12), weights)
        case Pattern.CARTON:
            for x in (28, 92):
                draw.rectangle((x, 0, x + 7, 22), (180, 0, 0))
            draw.rectangle((8, 36, 26, 54), _WHITE)
            for y in (40, 44, 48):
                draw.line((11, y, 23, y), _BLACK)
    is_grained = pattern in (Pattern.WOOD, Pattern.DRAWERS, Pattern.BOOKS)
    noise = Image.fromarray(rng.uniform(-1, 1, (3, 64) if is_grained else (9, 24)).astype("f4"))
    folds = np.asarray(noise.resize(image.size, Image.Resampling.BICUBIC))
    contrast = 0.02 if pattern in (Pattern.PLAIN, Pattern.FACE) else 0.08
    gains = 1 + contrast * (folds + rng.uniform(-0.5, 0.5, folds.shape) - 1)
    weights = np.asarray(image) * gains[..., None]
    # The compositor's integer arithmetic needs a sum under 256, also after rounding to a mip level.
    weights *= 253 / np.maximum(weights.sum(2, keepdims=True), 253)
    return Image.fromarray(weights.astype(np.uint8))


def _draw_face(draw: ImageDraw.ImageDraw) -> None:
    """Draw a head whose first colour is the skin's and whose second is the hair's."""
    draw.rectangle((0, 0, 63, 32), _SECOND)
    draw.rectangle((64, 0, 127, 50), _SECOND)
    draw.ellipse((5, 13, 58, 70), _FIRST)
    for x in (14, 37):
        draw.rectangle((x, 24, x + 12, 25), _SECOND)
        draw.ellipse((x, 28, x + 12, 33), _WHITE)
        draw.ellipse((x + 3, 28, x + 9, 33), _BLACK)
    draw.polygon([(32, 33), (27, 43), (37, 43)], (205, 0, 0))
    draw.ellipse((23, 48, 41, 52), (140, 0, 0))
