"""Furnish one room of a realistic house, and list its lights."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from scenes.houses import furniture as basic
from scenes.houses import random_furniture
from scenes.houses.labels import create_named_landmark, get_piece_name
from scenes.houses.layout import Room
from scenes.houses.patterns import choose_item
from scenes.houses.randomization import HouseStyle
from scenes.houses.realistic import furniture
from scenes.houses.realistic.buildings import Building
from scenes.houses.realistic.palette import RealisticPalette
from scenes.houses.rooms import RoomBuilder
from scenes.houses.shapes import BOTTOM, FRONT, Shape

type _Builder = Callable[[Generator, RealisticPalette], Shape]

_CLUTTER = (basic.build_bag, basic.build_stool, basic.build_boxes, random_furniture.build_rack)
_EXHIBITS = (furniture.build_plinth, furniture.build_plinth, furniture.build_partition)
_BUILDERS: dict[str, tuple[_Builder, ...]] = {
    "home": (
        *(basic.build_cabinet, basic.build_bookcase, basic.build_lamp, basic.build_steps),
        *(furniture.build_dining_set, furniture.build_plinth, random_furniture.build_screen),
        *_CLUTTER,
    ),
    "office": (
        *(basic.build_table, basic.build_cabinet, basic.build_sofa, basic.build_counter),
        *(furniture.build_dining_set, furniture.build_partition, furniture.build_shelving),
        *_CLUTTER,
    ),
    "gallery": (*_EXHIBITS, *_EXHIBITS, basic.build_coffee_table, random_furniture.build_rack),
    "shop": (*[furniture.build_shelving] * 5, *_EXHIBITS, basic.build_counter, *_CLUTTER),
    "hall": (*_EXHIBITS, furniture.build_dining_set, basic.build_steps, basic.build_counter),
}
_MIN_DECORATION_SIDES_M = {"picture": 0.4, "window": 0.8, "door": 0.8, "curtain": 0.5, "model": 0.6}
# The probability of each of those decorations.
_DECORATION_WEIGHTS = {"gallery": (0.85, 0.05, 0.04, 0.02, 0.04)}
_DEFAULT_DECORATION_WEIGHTS = (0.38, 0.27, 0.15, 0.1, 0.1)


class RealisticRoomBuilder(RoomBuilder):
    _palette: RealisticPalette

    def __init__(
        self,
        rng: Generator,
        palette: RealisticPalette,
        room: Room,
        ceiling_m: float,
        style: HouseStyle,
        building: Building,
    ) -> None:
        super().__init__(rng, palette, room, ceiling_m, style)
        self._building = building
        self.lamp_positions: list[np.ndarray] = []

    def _decorate_wall(self, shape: Shape, start_m: float, end_m: float) -> None:
        rng, palette, top_m = self._rng, self._palette, self._ceiling_m - 0.1
        weights = _DECORATION_WEIGHTS.get(self._building.kind, _DEFAULT_DECORATION_WEIGHTS)
        while True:
            start_m += rng.exponential(self._style.decoration_gap_m)
            kind = list(_MIN_DECORATION_SIDES_M)[rng.choice(len(weights), p=weights)]
            scale = self._building.decoration_scale * (2 if rng.random() < 0.15 else 1)
            width_m, height_m = rng.uniform(_MIN_DECORATION_SIDES_M[kind], 1.4, 2) * scale
            width_m = rng.uniform(0.75, 1.1) if kind == "door" else width_m
            if start_m + width_m > end_m:
                return
            span, start_m = (start_m, start_m + width_m), start_m + width_m + 0.1
            if kind == "picture":
                bottom_m = max(rng.uniform(1.1, 1.7) - height_m / 2, 0.1)
                y = (bottom_m, min(bottom_m + height_m, top_m))
                shape.add_box(span, y, (0, 0.03), palette.trim, palette.make_artwork())
            elif kind == "window":
                y = (choose_item(rng, [0.05, 0.5, 0.9]), min(2.1 * scale, top_m))
                shape.add_face(span, y, (0, 0.02), FRONT, palette.make_window())
            elif kind == "door":
                door = palette.make_front(palette.make_wood())
                shape.add_box(span, (0, 2.05), (0, 0.03), palette.trim, door)
            elif kind == "curtain":
                self._add_curtain(shape, span)
            elif (index := palette.choose_model("wall")) is not None:
                model = furniture.build_model(rng, palette, index, rng.uniform(0.3, 0.6))
                shape.add_shape(model.to_frame(sum(span) / 2, 0, 0, rng.uniform(1.3, 1.6)))

    def _add_curtain(self, shape: Shape, span: tuple[float, float]) -> None:
        cloth, top_m = self._palette.make_cloth(), self._ceiling_m - 0.12
        edges = np.linspace(*span, 2 * round((span[1] - span[0]) / 0.2) + 1)
        depths = np.resize([0.015, 0.06], len(edges))
        for left, right, left_z, right_z in zip(edges, edges[1:], depths, depths[1:]):
            corners = [(left, 0.05, left_z), (right, 0.05, right_z)]
            shape.quads.append(np.array([*corners, (right, top_m, right_z), (left, top_m, left_z)]))
            shade = self._rng.uniform(0.6, 1)
            shape.materials.append(replace(cloth, tint=tuple(shade * np.array(cloth.tint))))

    def add_furniture(self, density: float) -> None:
        rng, kind, is_hallway = self._rng, self._building.kind, self._room.size_m.min() < 2.2
        count = round(self._interior.area * density * rng.uniform(0.7, 1.3))
        if kind != "home" and self._room.size_m.min() > 5:
            if rng.random() < (0.7 if kind == "hall" else 0.3):
                column = furniture.build_column(rng, self._palette, self._ceiling_m)
                self._add_grid(column, rng.uniform(2.5, 5, 2))
            if rng.random() < {"shop": 0.7, "office": 0.5}.get(kind, 0):
                build = furniture.build_shelving if kind == "shop" else furniture.build_dining_set
                piece = build(rng, self._palette)
                spacing_m = np.ptp(piece.get_bounds(), axis=0)[::2] + rng.uniform(1, 2.2, 2)
                self._add_grid(piece, spacing_m)
        if kind == "home" and not is_hallway:
            for builder in choose_item(rng, list(basic.ROOM_KINDS.values())):
                if rng.random() < 0.7:
                    self._place_furniture(
                        builder, builder in basic.FREE_STANDING and rng.random() < 0.3
                    )
                    count -= 1
        model_probability = rng.uniform(0.4, 0.85) if kind == "home" else rng.uniform(0.15, 0.55)
        for _ in range(max(count, 1)):
            is_free = not is_hallway and rng.random() < self._style.free_standing_fraction
            if not (rng.random() < model_probability and self._place_model(is_free)):
                self._place_built_piece(choose_item(rng, _BUILDERS[kind]), is_free)
        self._add_rugs()
        self._add_ceiling_fixtures()

    def _add_grid(self, piece: Shape, spacing_m: np.ndarray) -> None:
        counts = ((self._high - self._low) / spacing_m - 0.4).astype(int)
        for cell in np.ndindex(*counts):
            centre = (self._low + self._high + (2 * np.array(cell) + 1 - counts) * spacing_m) / 2
            self._add_piece(piece, (*centre, 0))

    def _place_built_piece(self, builder: _Builder, is_free: bool) -> None:
        if placed := self._place_piece(builder(self._rng, self._palette), is_free):
            self.landmarks.append(create_named_landmark(get_piece_name(builder), placed))
            if builder is basic.build_lamp:
                low, high = placed.get_bounds()
                self.lamp_positions.append((low + high) / 2 + [0, high[1] / 2 + 0.2, 0])

    def _place_model(self, is_free: bool) -> bool:
        """Attempt to place one of the user's models. Return False if the house has none."""
        rng, palette = self._rng, self._palette
        role = "ornament" if rng.random() < 0.2 else "floor"
        if (index := palette.choose_model(role)) is None:
            return False
        side_m = rng.uniform(0.3, 1.3) if role == "ornament" else None
        piece = furniture.build_model(rng, palette, index, side_m)
        if placed := self._place_piece(piece, is_free):
            self.landmarks.append(create_named_landmark(palette.library.models[index].name, placed))
        return True

    def _add_ceiling_fixtures(self) -> None:
        """Add a grid of light panels or pendants, and sometimes beams or a hanging model."""
        rng, palette, top_m, size_m = self._rng, self._palette, self._ceiling_m, self._room.size_m
        counts = np.ceil(size_m / (rng.uniform(1.1, 1.9) * top_m)).astype(int)
        glow = replace(palette.make_paint(np.ones(3)), is_emissive=True)
        half_m, is_pendant = rng.uniform(0.06, [0.3, 0.6]), rng.random() < 0.35
        bottom_m, shade = max(top_m - rng.uniform(0.4, 1.2), 1.95), palette.make_wood()
        for cell in np.ndindex(*counts):
            x, z = centre = self._room.low + (cell + rng.uniform(0.4, 0.6, 2)) / counts * size_m
            if is_pendant:
                profile = [(half_m[0], bottom_m), (0.01, bottom_m + 0.25), (0.01, top_m)]
                self.shape.add_lathe(x, z, profile, shade)
            else:
                x_span, z_span = zip(centre - half_m, centre + half_m)
                self.shape.add_face(x_span, (top_m - 0.03, top_m), z_span, BOTTOM, glow)
            self.lamp_positions.append(
                np.array([x, bottom_m - 0.15 if is_pendant else top_m - 0.35, z])
            )
        if rng.random() < 0.15:
            for x in np.arange(self._low[0] + 0.5, self._high[0] - 0.3, rng.uniform(1, 3)):
                z_span = (self._low[1], self._high[1])
                self.shape.add_box((x, x + 0.15), (0.93 * top_m, top_m), z_span, shade)
        if rng.random() < 0.2 and (index := palette.choose_model("ceiling")) is not None:
            model = furniture.build_model(rng, palette, index)
            if (bottom_m := top_m - model.get_bounds()[1][1]) > 1.8 and size_m.min() > 3.5:
                x, z = (self._low + self._high) / 2
                self.shape.add_shape(model.to_frame(x, z, rng.uniform(0, math.tau), bottom_m))
