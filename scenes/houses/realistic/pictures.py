"""Textures composed from pictures: framed art, posters, stocked shelves and window views."""

import string
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from scenes.houses import patterns
from scenes.houses.patterns import SIZE_PX, choose_item, sample_colour

type PictureSampler = Callable[[], Image.Image]  # returns SIZE_PX squares

_POSTER_CHARACTERS = list(string.ascii_letters + " " * 9)


def _to_rgb(colour: np.ndarray) -> tuple[int, ...]:
    """Return `colour`, which is from 0 to 255, as Pillow requires it."""
    return tuple(colour.astype(int).tolist())


def augment_painting(rng: Generator, image: Image.Image) -> Image.Image:
    """Return a random crop of the square `image`, recoloured, rotated or mirrored at random."""
    left, top, right, bottom = (
        rng.uniform(0, 0.2, 4) * [1, 1, -1, -1] + [0, 0, 1, 1]
    ) * image.width
    pixels = np.asarray(image.resize((SIZE_PX, SIZE_PX), box=(left, top, right, bottom)))
    if rng.random() < 0.3:
        pixels = np.rot90(pixels[..., rng.permutation(3)], int(rng.integers(4)))
    pixels = 255 * (pixels / 255) ** rng.uniform(0.5, 1)
    return Image.fromarray(pixels[:, :: choose_item(rng, [1, -1])].astype(np.uint8))


def render_framed_picture(rng: Generator, sample_picture: PictureSampler) -> np.ndarray:
    """Return a picture or a poster with text, in an optional mount and frame."""
    image = sample_picture()
    canvas = ImageDraw.Draw(image)
    if rng.random() < 0.25:
        value_ranges = rng.permutation([(0, 0.4), (0.8, 1)])
        paper, ink = (_to_rgb(255 * sample_colour(rng, value=tuple(v))) for v in value_ranges)
        top_px = choose_item(rng, [0, 0, 70])
        canvas.rectangle((0, top_px, SIZE_PX, SIZE_PX), paper)
        text = "\n".join(map("".join, rng.choice(_POSTER_CHARACTERS, (9, 16))))
        canvas.text((8, top_px + 6), text, ink, ImageFont.load_default(int(rng.integers(10, 44))))
    for width_px in (rng.integers(8, 26) * (rng.random() < 0.4), rng.integers(0, 8)):
        shade = 240 if width_px >= 8 else choose_item(rng, [15, 15, 90, 235])
        canvas.rectangle((0, 0, SIZE_PX - 1, SIZE_PX - 1), None, (shade,) * 3, int(width_px))
    return np.asarray(image)


def render_shelves(
    rng: Generator, sample_picture: PictureSampler, tint: tuple[float, ...]
) -> np.ndarray:
    """Return rows of packaged goods, in a case of colour `tint`."""
    case = np.array(tint) * 255
    image = Image.new("RGB", (SIZE_PX, SIZE_PX), _to_rgb(case * rng.uniform(0.2, 0.7)))
    row_px, pictures = SIZE_PX // int(rng.integers(3, 7)), [sample_picture() for _ in range(4)]
    for bottom_px in range(SIZE_PX, 0, -row_px):
        left_px = 0
        while left_px < SIZE_PX:
            width_px, height_px = int(rng.integers(5, 22)), int(row_px * rng.uniform(0.5, 0.9))
            item = choose_item(rng, pictures).resize((width_px, height_px))
            colour = _to_rgb(255 * sample_colour(rng, value=(0.5, 1)))
            item = Image.blend(item, Image.new("RGB", item.size, colour), 0.45)
            for _ in range(rng.integers(1, 5)):
                image.paste(item, (left_px, bottom_px - height_px - 2))
                left_px += width_px + 1
            left_px += int(rng.exponential(4))
        image.paste(_to_rgb(case), (0, bottom_px - 3, SIZE_PX, bottom_px))
    return np.asarray(image)


def render_window(rng: Generator, sample_picture: PictureSampler) -> np.ndarray:
    """Return an overexposed, ordinary or dark view, behind mullions."""
    view = patterns.render_window(rng, np.ones(3)) * 255
    if rng.random() < 0.5:
        view = (view + np.asarray(sample_picture())[::-1]) / 2
    gain, offset = choose_item(rng, [(1, 0), (0.7, 90), (0.3, 190), (0.3, 190), (0.12, 0)])
    pixels, shade = view * gain + offset, choose_item(rng, [20, 60, 200, 235])
    for lines in (pixels, pixels.swapaxes(0, 1)):
        for start in np.linspace(0, SIZE_PX - 4, rng.integers(2, 6)).astype(int):
            lines[start : start + 4] = shade
    return pixels
