"""Pieces made of the user's models, and the fixtures of galleries, shops and halls."""

import math

import numpy as np
from numpy.random import Generator

from scenes.houses import furniture
from scenes.houses.patterns import choose_item, sample_colour
from scenes.houses.realistic.palette import RealisticPalette
from scenes.houses.shapes import BACK, FRONT, ModelInstance, Shape

_BOX_CORNERS = np.indices((2, 2, 2)).transpose(1, 2, 3, 0) - [0.5, 0, 0]


def build_model(
    rng: Generator, palette: RealisticPalette, index: int, longest_side_m: float | None = None
) -> Shape:
    """Return model `index`, slightly stretched and tinted, with its back at z = 0."""
    size_m = np.array(palette.library.models[index].size_m) * np.exp(rng.normal(0, 0.08, 3))
    size_m *= longest_side_m / size_m.max() if longest_side_m else rng.uniform(0.85, 1.15)
    tint = palette.mute_colour(sample_colour(rng, (0, 0.35), (0.8, 1)))
    return Shape(models=[ModelInstance(index, _BOX_CORNERS * size_m, tuple(tint))])


def add_ornaments(
    rng: Generator, palette: RealisticPalette, shape: Shape, count: int, max_side_m: float = 0.45
) -> Shape:
    """Add up to `count` small models on the top face of the bounding box of `shape`."""
    low, high = shape.get_bounds()
    for slot in range(count):
        if (index := palette.choose_model("ornament")) is not None:
            ornament = build_model(rng, palette, index, max_side_m * rng.uniform(0.5, 1))
            x = low[0] + (high[0] - low[0]) * (slot + 0.5) / count
            z = (low[2] + high[2] - ornament.get_bounds()[1][2]) / 2
            shape.add_shape(ornament.to_frame(x, z, 0, high[1]))
    return shape


def build_plinth(rng: Generator, palette: RealisticPalette) -> Shape:
    """Return a pedestal, a display table or a low platform, with exhibits."""
    half, top, depth = rng.uniform([0.18, 0.15, 0.36], [choose_item(rng, [0.3, 0.9]), 1.15, 0.8])
    material = palette.make_wall() if rng.random() < 0.5 else palette.make_wood()
    shape = Shape().add_box((-half, half), (0, top), (0, depth), material)
    count = max(round(2 * half / depth), 1)
    return add_ornaments(rng, palette, shape, count, min(1.5 * depth, 1.9 - top))


def build_partition(rng: Generator, palette: RealisticPalette) -> Shape:
    """Return a free-standing wall or a banner, with a picture on each side."""
    half, top, depth = rng.uniform([0.35, 1.3, 0.04], [1.6, 2.3, 0.3])
    shape = Shape().add_box((-half, half), (0, top), (0, depth), palette.make_wall())
    for side in (FRONT, BACK):
        width, bottom = rng.uniform([0.4, 0.05], [0.95, 0.55]) * [half, top]
        z = (-0.015, depth + 0.015)
        shape.add_face((-width, width), (bottom, 0.93 * top), z, side, palette.make_artwork())
    return shape


def build_shelving(rng: Generator, palette: RealisticPalette) -> Shape:
    """Return a run of shop or library shelves, stocked on both sides."""
    bay_m, top, depth = rng.uniform([0.8, 0.9, 0.35], [1.3, 2.2, 0.8])
    bay_count, case = int(rng.integers(1, 4)), palette.make_wood()
    half = bay_count * bay_m / 2
    shape = Shape().add_box((-half, half), (0, top), (0.01, depth - 0.01), case)
    for left in -half + bay_m * np.arange(bay_count):
        for side in (FRONT, BACK):
            x, y = (left + 0.03, left + bay_m - 0.03), (0.08, top - 0.04)
            shape.add_face(x, y, (0, depth), side, palette.make_books(case))
    return shape


def build_column(rng: Generator, palette: RealisticPalette, top_m: float) -> Shape:
    radius, material = rng.uniform(0.04, 0.09) * top_m, palette.make_wall()
    if rng.random() < 0.5:
        return Shape().add_box((-radius, radius), (0, top_m), (0, 2 * radius), material)
    profile = [(1.3 * radius, 0), (1.3 * radius, 0.25), (radius, 0.35), (radius, top_m)]
    return Shape().add_lathe(0, 1.3 * radius, profile, material)


def build_dining_set(rng: Generator, palette: RealisticPalette) -> Shape:
    """Return a table with identical seats on both long sides."""
    half, depth, top, leg = rng.uniform([0.45, 0.7, 0.7, 0.03], [1.2, 1.0, 0.78, 0.09])
    shape = furniture.build_stand(half, depth, (top - 0.05, top), leg, palette.make_wood())
    add_ornaments(rng, palette, shape, int(rng.integers(3)))
    index, seat = palette.choose_model("floor"), furniture.build_chair(rng, palette)
    for _ in range(6):
        if index is not None and _is_chair_sized(palette.library.models[index].size_m):
            seat = build_model(rng, palette, index, rng.uniform(0.8, 1.0))
            break
        index = palette.choose_model("floor")
    count = max(int(half / 0.36), 1)
    for x in (np.arange(count) + 0.5) * 2 * half / count - half:
        for z, angle_rad in ((-0.35, 0), (depth + 0.35, math.pi)):
            if rng.random() < 0.8:
                shape.add_shape(seat.to_frame(x, z, angle_rad + rng.normal(0, 0.15)))
    return shape


def _is_chair_sized(size_m: tuple[float, float, float]) -> bool:
    return max(size_m[::2]) < 0.8 and 0.75 < size_m[1] < 1.3
