"""Random shapes for `wild` houses, which approximate the furniture that is not modelled."""

import math

import numpy as np
from numpy.random import Generator

from scenes.houses import furniture
from scenes.houses.furniture import FurnitureBuilder
from scenes.houses.palette import Material, Palette
from scenes.houses.patterns import choose_item
from scenes.houses.shapes import Shape


def _sample_material(rng: Generator, palette: Palette) -> Material:
    finishes = (palette.make_paint, palette.make_cloth, palette.make_wood)
    return choose_item(rng, [*finishes, palette.make_wall, palette.make_rug])()


def build_block(rng: Generator, palette: Palette) -> Shape:
    half, top, depth = np.exp(rng.uniform(np.log([0.12, 0.2, 0.2]), np.log([1.0, 2.0, 1.4])))
    return Shape().add_box((-half, half), (0, top), (0, depth), _sample_material(rng, palette))


def build_sculpture(rng: Generator, palette: Palette) -> Shape:
    """Return boxes at random heights, some of them unsupported."""
    half, top, depth = rng.uniform([0.2, 0.4, 0.3], [0.8, 1.8, 0.9])
    shape, materials = Shape(), [_sample_material(rng, palette) for _ in range(2)]
    for _ in range(rng.integers(2, 7)):
        low, high = np.sort(rng.uniform([-half, -0.3 * top, 0], [half, top, depth], (2, 3)), 0)
        x, y, z = zip(low.clip([-half, 0, 0]), high.clip([-half, 0.1, 0]) + 0.03)
        shape.add_box(x, y, z, choose_item(rng, materials))
    return shape


def build_urn(rng: Generator, palette: Palette) -> Shape:
    max_radius, top = rng.uniform([0.12, 0.25], [0.45, 1.3])
    radii = max_radius * rng.uniform(0.2, 1, rng.integers(2, 6))
    profile = list(zip(radii, np.linspace(0, top, len(radii))))
    return Shape().add_lathe(0, max_radius, profile, _sample_material(rng, palette))


def build_round_table(rng: Generator, palette: Palette) -> Shape:
    radius, top, stem, foot = rng.uniform([0.18, 0.4, 0.02, 0.4], [0.55, 0.8, 0.06, 0.8])
    profile = [(foot * radius, 0), (stem, 0.08), (stem, top - 0.05), (radius, top - 0.04)]
    return Shape().add_lathe(0, radius, [*profile, (radius, top)], palette.make_wood())


def build_rack(rng: Generator, palette: Palette) -> Shape:
    """Return an open frame of posts and boards, like shelves, a railing or a chair back."""
    half, top, depth, post = rng.uniform([0.2, 0.5, 0.06, 0.02], [0.8, 1.9, 0.5, 0.06])
    shape, wood = Shape(), palette.make_wood()
    for x in np.linspace(-half, half - post, rng.choice([2, 2, 3, 6])):
        for z in (0, depth - post):
            shape.add_box((x, x + post), (0, top), (z, z + post), wood)
    for y in np.linspace(top, rng.uniform(0.1, 0.5), rng.integers(1, 5)):
        shape.add_box((-half, half), (y - 0.03, y + 0.002), (-0.002, depth + 0.002), wood)
    return shape


def build_screen(rng: Generator, palette: Palette) -> Shape:
    """Return a short wall or an open door that protrudes into the room."""
    length, half = rng.uniform([0.4, 0.015], [1.8, 0.1])
    top, is_wall = float(rng.choice([0.9, 2.05, 3.2, 3.2])), rng.random() < 0.6
    material = palette.make_wall() if is_wall else palette.make_front(palette.make_wood())
    return Shape().add_box((-half, half), (0, top), (0, length), material)


def build_table_and_seats(rng: Generator, palette: Palette) -> Shape:
    """Return a round table with one to four identical seats."""
    shape = build_round_table(rng, palette)
    radius = float(np.reshape(shape.quads, (-1, 3))[:, 0].max())
    seat = (furniture.build_chair if rng.random() < 0.6 else furniture.build_stool)(rng, palette)
    for angle in rng.uniform(0, math.pi) + rng.permutation(4)[: rng.integers(1, 5)] * math.pi / 2:
        x, z = (radius + 0.35) * math.sin(angle), (radius + 0.35) * math.cos(angle)
        shape.add_shape(seat.to_frame(-x, radius - z, angle))
    return shape


RANDOM_FURNITURE: tuple[FurnitureBuilder, ...] = (
    *(build_block, build_block, build_block, build_sculpture, build_sculpture, build_urn),
    *(build_round_table, build_rack, build_screen, build_screen, build_table_and_seats),
    *furniture.CLUTTER,
)
