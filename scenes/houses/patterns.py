"""Procedural textures: (SIZE_PX, SIZE_PX, 3) floats in [0, 1]. Surface patterns tile."""

import colorsys
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

SIZE_PX = 128
_V, _U = np.mgrid[:SIZE_PX, :SIZE_PX] / SIZE_PX

Pattern = Callable[[Generator, np.ndarray], np.ndarray]  # (rng, base colour) -> texture


def choose_item[Item](rng: Generator, items: Sequence[Item]) -> Item:
    return items[int(rng.integers(len(items)))]


def sample_colour(
    rng: Generator,
    saturation: tuple[float, float] = (0.05, 0.85),
    value: tuple[float, float] = (0.2, 1.0),
    hue: tuple[float, float] = (0, 1),
) -> np.ndarray:
    return np.array(colorsys.hsv_to_rgb(*(rng.uniform(*span) for span in (hue, saturation, value))))


def sample_wood_colour(rng: Generator) -> np.ndarray:
    return sample_colour(rng, (0.2, 0.7), (0.25, 0.9), (0.04, 0.12))


def _sample_accent(rng: Generator, colour: np.ndarray) -> np.ndarray:
    return colour + (sample_colour(rng) - colour) * rng.uniform(0.2, 0.9)


def _sample_noise(rng: Generator, roughness: float, stretch: float = 1.0) -> np.ndarray:
    """Return (SIZE_PX, SIZE_PX, 1) unit-variance noise with spectrum 1 / f**`roughness`."""
    frequency = np.hypot(np.fft.fftfreq(SIZE_PX)[:, None], np.fft.rfftfreq(SIZE_PX) * stretch)
    frequency[0, 0] = np.inf
    spectrum = np.fft.rfft2(rng.standard_normal((SIZE_PX, SIZE_PX)))
    field = np.fft.irfft2(spectrum / frequency**roughness)
    return (field / field.std())[..., None]


def render_flat(rng: Generator, colour: np.ndarray) -> np.ndarray:
    return colour * np.ones((SIZE_PX, SIZE_PX, 1))


def render_plaster(rng: Generator, colour: np.ndarray) -> np.ndarray:
    return colour * (1 + rng.uniform(0.005, 0.05) * _sample_noise(rng, rng.uniform(0.5, 1.5)))


def render_fabric(rng: Generator, colour: np.ndarray) -> np.ndarray:
    return colour * (1 + rng.uniform(0.04, 0.15) * _sample_noise(rng, rng.uniform(0.1, 1.1)))


def render_grain(rng: Generator, colour: np.ndarray) -> np.ndarray:
    return colour * (1 + rng.uniform(0.04, 0.14) * _sample_noise(rng, 1.0, stretch=12))


def add_stains(rng: Generator, image: np.ndarray, strength: float) -> np.ndarray:
    return image * (1 + strength * _sample_noise(rng, rng.uniform(0.8, 2)))


def render_marble(rng: Generator, colour: np.ndarray) -> np.ndarray:
    veins = np.exp(-np.abs(_sample_noise(rng, 1.8)) * rng.uniform(1, 8))
    return colour + (_sample_accent(rng, colour) - colour) * veins


def render_stripes(rng: Generator, colour: np.ndarray) -> np.ndarray:
    bands = [(axis * rng.integers(1, 7)) % 1 < rng.uniform(0.15, 0.6) for axis in (_U, _V)]
    mask = choose_item(rng, [bands[0], bands[0], bands[1], (1.0 * bands[0] + bands[1]) / 2])
    return render_fabric(rng, colour) + (_sample_accent(rng, colour) - colour) * mask[..., None]


def _add_joints(
    rng: Generator, face: np.ndarray, columns: int, rows: int, shifts: np.ndarray
) -> np.ndarray:
    """Return `face` divided into rows of blocks with joints, each block in a random shade."""
    row = (_V * rows).astype(int)
    along = (_U + shifts[row]) % 1 * columns
    shades = rng.normal(1, rng.uniform(0.02, 0.13), (rows, columns, 1))[row, along.astype(int)]
    joint = (along % 1 < columns * 1.2 / SIZE_PX) | (_V * rows % 1 < rows * 1.2 / SIZE_PX)
    return np.where(joint[..., None], face * rng.choice([0.45, 0.65, 1.35]), face * shades)


def render_planks(rng: Generator, colour: np.ndarray) -> np.ndarray:
    rows, face = int(rng.integers(4, 11)), render_grain(rng, colour)
    image = _add_joints(rng, face, int(rng.integers(1, 3)), rows, rng.random(rows))
    return image if rng.random() < 0.5 else image.transpose(1, 0, 2)


def render_bricks(rng: Generator, colour: np.ndarray) -> np.ndarray:
    columns = int(rng.integers(2, 6))
    shifts = np.arange(2 * columns) % 2 / (2 * columns)
    return _add_joints(rng, render_fabric(rng, colour), columns, 2 * columns, shifts)


def render_tiles(rng: Generator, colour: np.ndarray) -> np.ndarray:
    count = 2 * int(rng.integers(1, 4))
    face = (render_marble if rng.random() < 0.3 else render_plaster)(rng, colour)
    if rng.random() < 0.3:
        odd = ((_U * count).astype(int) + (_V * count).astype(int)) % 2
        face = face + (_sample_accent(rng, colour) - colour) * odd[..., None]
    return _add_joints(rng, face, count, count, np.zeros(count))


def render_motif(rng: Generator, colour: np.ndarray) -> np.ndarray:
    """Return a wallpaper or rug pattern: a thresholded sum of symmetric waves."""
    waves = rng.integers(0, 4, (4, 2)) * rng.integers(1, 3) * 2 * np.pi
    field = sum(rng.normal() * np.cos(a * _U) * np.cos(b * _V) for a, b in waves)
    colours = np.stack([_sample_accent(rng, colour), colour, _sample_accent(rng, colour)])
    return render_fabric(rng, colours[np.digitize(field, np.quantile(field, [0.25, 0.8]))])


def render_noise(rng: Generator, colour: np.ndarray) -> np.ndarray:
    """Return noise of random roughness and amplitude, in shade and in hue."""
    roughness, stretch = rng.uniform(0, 1.8), float(rng.choice([1, 1, 0.15, 6]))
    shade, hue = (_sample_noise(rng, roughness, stretch) for _ in range(2))
    hue_shift = (_sample_accent(rng, colour) - colour) * rng.uniform(0, 0.5)
    return colour * (1 + rng.uniform(0.04, 0.3) * shade) + hue_shift * hue


def render_dead_leaves(rng: Generator, colour: np.ndarray) -> np.ndarray:
    """Return overlapping discs and squares of many sizes, which mimic a photograph's edges."""
    image = render_noise(rng, colour)
    max_radius, spread = rng.uniform(0.04, 0.3), rng.uniform(0.2, 1)
    for _ in range(rng.integers(5, 60)):
        u, v = (np.abs((axis - rng.random()) % 1 - 0.5) for axis in (_U, _V))
        distances = np.hypot(u, v) if rng.random() < 0.5 else np.maximum(u, v)
        fill = colour + (_sample_accent(rng, colour) - colour) * spread
        image[distances < max_radius * rng.uniform(0.15, 1)] = fill
    return image


def render_voronoi(rng: Generator, colour: np.ndarray) -> np.ndarray:
    seeds = rng.random((2, rng.integers(6, 40), 1, 1))
    u, v = ((axis - seed + 0.5) % 1 - 0.5 for axis, seed in zip((_U, _V), seeds))
    shades = rng.normal(1, rng.uniform(0.05, 0.3), (len(u), rng.choice([1, 3])))
    return render_plaster(rng, colour) * shades[(u**2 + v**2).argmin(0)]


def render_chequers(rng: Generator, colour: np.ndarray) -> np.ndarray:
    count = 2 * rng.integers(1, 5)
    u, v = (_U + _V, _U - _V + 1) if rng.random() < 0.3 else (_U, _V)
    odd = ((u * count).astype(int) + (v * count).astype(int)) % 2
    other = colour * rng.uniform(0.2, 0.85) if rng.random() < 0.5 else _sample_accent(rng, colour)
    return render_plaster(rng, np.where(odd[..., None], other, colour))


def render_artwork(rng: Generator, colour: np.ndarray) -> np.ndarray:
    shift = (sample_colour(rng) - colour) * (_sample_noise(rng, 1.8) * 0.3 + _V[..., None])
    image = Image.fromarray(((colour + shift).clip(0, 1) * 255).astype(np.uint8))
    canvas = ImageDraw.Draw(image)
    for _ in range(rng.integers(2, 12)):
        fill = tuple((sample_colour(rng) * 255).astype(int).tolist())
        points = rng.uniform(-10, SIZE_PX + 10, (4, 2))
        if rng.random() < 0.4:
            canvas.polygon(points.ravel().tolist(), fill)
        else:
            shape = canvas.ellipse if rng.random() < 0.5 else canvas.rectangle
            shape(np.sort(points[:2], 0).ravel().tolist(), fill)
    return _add_frame(np.asarray(image) / 255, sample_colour(rng, (0, 0.5)), rng.uniform(0, 0.08))


def render_window(rng: Generator, colour: np.ndarray) -> np.ndarray:
    skyline = _V[..., None] + 0.15 * _sample_noise(rng, 1.6) > rng.uniform(0.4, 1.0)
    sky = sample_colour(rng, (0, 0.4), (0.85, 1), (0.52, 0.65))
    ground = render_fabric(rng, sample_colour(rng, value=(0.4, 0.8), hue=(0.1, 0.4)))
    bars = (_U * rng.integers(1, 4) % 1 < 0.05) | (_V * rng.integers(1, 4) % 1 < 0.04)
    return _add_frame(
        np.where(bars[..., None], colour, np.where(skyline, ground, sky)), colour, 0.05
    )


def render_books(rng: Generator, colour: np.ndarray) -> np.ndarray:
    rows, spines = int(rng.integers(2, 6)), int(rng.integers(6, 22))
    row, spine = (_V * rows).astype(int), (_U * spines).astype(int)
    covers = rng.random((rows, spines, 3)) * 0.6 + rng.random((rows, spines, 1)) * 0.3
    tops = rng.uniform(0.1, 0.5, (rows, spines)) + (rng.random((rows, spines)) < 0.25)
    within = (_V * rows % 1)[..., None]
    image = np.where(within > tops[row, spine, None], covers[row, spine], colour * 0.35)
    return _add_frame(np.where(within > 0.9, colour, image), colour, 0.04)


def render_panels(rng: Generator, colour: np.ndarray) -> np.ndarray:
    """Return doors and drawers with handles."""
    u, v = _U * rng.integers(1, 4) % 1, _V * rng.integers(1, 5) % 1
    groove = np.minimum(np.minimum(u, 1 - u), np.minimum(v, 1 - v)) < 0.035
    handle = (np.abs(u - rng.choice([0.5, 0.85])) < 0.08) & (np.abs(v - 0.4) < 0.04)
    image = render_grain(rng, colour) * (1 - 0.45 * groove[..., None])
    return np.where(handle[..., None], sample_colour(rng, (0, 0.3)), image)


def _add_frame(image: np.ndarray, colour: np.ndarray, width: float) -> np.ndarray:
    inside = np.maximum(np.abs(_U - 0.5), np.abs(_V - 0.5)) <= 0.5 - width
    return np.where(inside[..., None], image, colour)


# The patterns of each surface. Repeated entries are sampled more often.
CLOTH = (render_fabric, render_fabric, render_stripes, render_motif)
WALL = (render_stripes, render_motif, render_bricks, render_tiles, render_planks, render_marble)
FLOOR = (render_tiles, render_tiles, render_fabric, render_marble, render_motif)
RUG = (render_motif, render_stripes, render_fabric, render_artwork)
WILD = (
    *(render_noise, render_noise, render_dead_leaves, render_dead_leaves, render_voronoi),
    *(render_chequers, render_stripes, render_tiles, render_bricks, render_planks),
    *(render_motif, render_marble, render_fabric, render_plaster),
)
