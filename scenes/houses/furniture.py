"""Furniture builders. Each shape is centred on x = 0, with its back at z = 0."""

import math
from collections.abc import Callable
from dataclasses import replace

from numpy.random import Generator

from scenes.houses.palette import Material, Palette
from scenes.houses.shapes import Shape, Span

FurnitureBuilder = Callable[[Generator, Palette], Shape]


def build_stand(half_m: float, depth_m: float, y: Span, leg_m: float, wood: Material) -> Shape:
    shape = Shape().add_box((-half_m, half_m), y, (0, depth_m), wood)
    for x in (-half_m + 0.01, half_m - 0.01 - leg_m):
        for z in (0.01, depth_m - 0.01 - leg_m):
            shape.add_box((x, x + leg_m), (0, y[0]), (z, z + leg_m), wood)
    return shape


def _add_ornaments(
    rng: Generator, palette: Palette, shape: Shape, half_m: float, top_m: float, depth_m: float
) -> Shape:
    for _ in range(rng.integers(0, 4)):
        x, size, height_m = rng.uniform([-half_m + 0.12, 0.05, 0.1], [half_m - 0.12, 0.12, 0.45])
        y, z = (top_m, top_m + height_m), depth_m / 2
        if rng.random() < 0.5:
            profile = [(size, y[0]), (size * rng.uniform(0.3, 1), y[1])]
            shape.add_lathe(x, z, profile, palette.make_paint())
        else:
            shape.add_box((x - size, x + size), y, (z - size, z + size), palette.make_cloth())
    return shape


def build_sofa(rng: Generator, palette: Palette) -> Shape:
    half, depth, seat, back = rng.uniform([0.4, 0.7, 0.38, 0.7], [1.15, 0.95, 0.48, 1.0])
    shape, cloth = Shape(), palette.make_cloth()
    shape.add_box((-half + 0.15, half - 0.15), (0, seat), (0.2, depth), cloth)
    shape.add_box((-half, half), (0, back), (0, 0.2), cloth)
    for x in (-half, half - 0.15):
        shape.add_box((x, x + 0.15), (0, seat + 0.17), (0.2, depth - 0.02), cloth)
    for index in range(rng.integers(0, 3)):
        x, z = rng.uniform(-half + 0.35, half - 0.35), (0.2, 0.3 + index / 30)
        shape.add_box((x - 0.18, x + 0.18), (seat, seat + 0.33), z, palette.make_cloth())
    return shape


def build_bed(rng: Generator, palette: Palette) -> Shape:
    half, top, head = rng.uniform([0.45, 0.4, 0.7], [0.9, 0.6, 1.3])
    shape, wood = Shape(), palette.make_wood()
    shape.add_box((-half, half), (0, head), (0, 0.07), wood)
    shape.add_box((-half, half), (0, top - 0.2), (0.07, 2.05), wood)
    shape.add_box((-half + 0.02, half - 0.02), (top - 0.2, top), (0.07, 2.03), palette.make_cloth())
    shape.add_box((-half + 0.12, half - 0.12), (top, top + 0.13), (0.1, 0.5), palette.make_cloth())
    return shape


def _build_case(rng: Generator, palette: Palette, half: float, top: float, depth: float) -> Shape:
    shape, wood = Shape(), palette.make_wood()
    shape.add_box((-half, half), (0, top), (0, depth), wood, palette.make_front(wood))
    return _add_ornaments(rng, palette, shape, half, top, depth) if top < 1.4 else shape


def build_cabinet(rng: Generator, palette: Palette) -> Shape:
    return _build_case(rng, palette, *rng.uniform([0.2, 0.45, 0.3], [0.8, 1.3, 0.55]))


def build_wardrobe(rng: Generator, palette: Palette) -> Shape:
    return _build_case(rng, palette, *rng.uniform([0.3, 1.6, 0.5], [0.9, 2.2, 0.65]))


def build_counter(rng: Generator, palette: Palette) -> Shape:
    half = rng.uniform(0.6, 1.4)
    shape = _build_case(rng, palette, half, 0.88, 0.58)
    return shape.add_box((-half - 0.01, half + 0.01), (0.88, 0.92), (0, 0.61), palette.make_paint())


def build_television(rng: Generator, palette: Palette) -> Shape:
    half, top = rng.uniform([0.45, 0.35], [0.85, 0.6])
    shape = _build_case(rng, palette, half, top, 0.4)
    dark = replace(palette.make_paint(), tint=(0.08, 0.08, 0.1))
    screen = palette.make_artwork() if rng.random() < 0.4 else dark
    shape.add_box((-0.85 * half, 0.85 * half), (top + 0.05, top + half), (0.03, 0.07), dark, screen)
    return shape


def build_bookcase(rng: Generator, palette: Palette) -> Shape:
    half, top, depth = rng.uniform([0.3, 0.8, 0.25], [0.8, 2.1, 0.4])
    wood = palette.make_wood()
    return Shape().add_box((-half, half), (0, top), (0, depth), wood, palette.make_books(wood))


def build_chair(rng: Generator, palette: Palette) -> Shape:
    shape = build_stand(0.22, 0.44, (0.41, 0.46), rng.uniform(0.03, 0.06), palette.make_wood())
    shape.add_box((-0.22, 0.22), (0.46, rng.uniform(0.8, 1.05)), (0, 0.05), palette.make_cloth())
    return shape


def build_table(rng: Generator, palette: Palette) -> Shape:
    """Return a desk or dining table with zero to two chairs."""
    half, depth, top, leg = rng.uniform([0.45, 0.55, 0.68, 0.04], [0.9, 0.95, 0.76, 0.1])
    shape = build_stand(half, depth, (top - 0.09, top), leg, palette.make_wood())
    seat = build_chair(rng, palette)
    for x in [[], [0.0], [-half / 2, half / 2]][rng.integers(3)]:
        z, angle_rad = depth + rng.uniform(0.1, 0.3), math.pi + rng.normal(0, 0.15)
        shape.add_shape(seat.to_frame(x, z, angle_rad))
    return _add_ornaments(rng, palette, shape, half, top, depth)


def build_coffee_table(rng: Generator, palette: Palette) -> Shape:
    half, depth, top = rng.uniform([0.22, 0.4, 0.35], [0.6, 0.65, 0.55])
    shape = build_stand(half, depth, (top - 0.06, top), 0.06, palette.make_wood())
    return _add_ornaments(rng, palette, shape, half, top, depth)


def build_plant(rng: Generator, palette: Palette) -> Shape:
    pot, rim, crown, top = rng.uniform([0.12, 0.25, 0.2, 0.75], [0.2, 0.45, 0.33, 1.7])
    shape = Shape().add_lathe(0, crown, [(0.75 * pot, 0), (pot, rim)], palette.make_paint())
    foliage = [(0.03, rim), (crown, (rim + top) / 2), (0.06, top)]
    return shape.add_lathe(0, crown, foliage, palette.make_leaves())


def build_lamp(rng: Generator, palette: Palette) -> Shape:
    top = rng.uniform(1.2, 1.8)
    stem = [(0.16, 0), (0.14, 0.08), (0.03, 0.12), (0.03, top - 0.3)]
    shape = Shape().add_lathe(0, 0.2, stem, palette.make_wood())
    shade = replace(palette.make_paint(), is_emissive=True)
    return shape.add_lathe(0, 0.2, [(0.2, top - 0.3), (0.12, top)], shade)


def build_pouffe(rng: Generator, palette: Palette) -> Shape:
    radius, top, taper = rng.uniform([0.14, 0.3, 0.7], [0.3, 0.7, 1])
    return Shape().add_lathe(0, radius, [(radius * taper, 0), (radius, top)], palette.make_cloth())


def build_boxes(rng: Generator, palette: Palette) -> Shape:
    shape, half, bottom = Shape(), rng.uniform(0.2, 0.35), 0.0
    for _ in range(rng.integers(1, 4)):
        top = bottom + rng.uniform(0.25, 0.5)
        label = palette.make_artwork() if rng.random() < 0.3 else None
        shape.add_box((-half, half), (bottom, top), (0, 1.6 * half), palette.make_wood(), label)
        half, bottom = half * rng.uniform(0.7, 0.95), top
    return shape


def build_pillar(rng: Generator, palette: Palette) -> Shape:
    half = rng.uniform(0.05, 0.25)
    return Shape().add_box((-half, half), (0, 3.2), (0, 2 * half), palette.make_wall())


def build_steps(rng: Generator, palette: Palette) -> Shape:
    half, shape = rng.uniform(0.35, 0.6), Shape()
    surface = palette.make_floor() if rng.random() < 0.5 else palette.make_wood()
    count = rng.integers(1, 6)
    for index in range(count):
        y, z = (0.17 * index, 0.17 * (index + 1)), (0, 0.27 * (count - index))
        shape.add_box((-half, half), y, z, surface)
    return shape


def build_bag(rng: Generator, palette: Palette) -> Shape:
    half, top, depth = rng.uniform([0.08, 0.15, 0.12], [0.3, 0.35, 0.45])
    return Shape().add_box((-half, half), (0, top), (0, depth), palette.make_cloth())


def build_stool(rng: Generator, palette: Palette) -> Shape:
    half, top = rng.uniform([0.15, 0.4], [0.25, 0.8])
    return build_stand(half, 2 * half, (top - 0.04, top), 0.025, palette.make_wood())


# The furniture specific to each room type, then the furniture allowed in any room.
ROOM_KINDS: dict[str, list[FurnitureBuilder]] = {
    "lounge": [build_sofa, build_television, build_sofa, build_coffee_table, build_bookcase],
    "bedroom": [build_bed, build_wardrobe, build_cabinet, build_cabinet],
    "kitchen": [build_counter, build_counter, build_wardrobe, build_table],
    "office": [build_table, build_bookcase, build_table, build_cabinet],
    "dining": [build_table, build_cabinet, build_bookcase],
    "store": [build_bookcase, build_boxes, build_wardrobe, build_boxes, build_bookcase],
}
_STORAGE = (build_cabinet, build_cabinet, build_bookcase)
EXTRAS = (build_plant, build_lamp, build_pouffe, build_boxes, build_chair, *_STORAGE)
CLUTTER = (build_pillar, build_steps, build_bag, build_stool, build_table, build_plant)
_SEATS = (build_sofa, build_chair, build_pouffe)
FREE_STANDING = (build_table, build_coffee_table, build_counter, build_boxes, *_SEATS)
