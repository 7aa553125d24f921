"""Build and furnish one room."""

import math
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.random import Generator

from scenes.houses.furniture import EXTRAS, FREE_STANDING, ROOM_KINDS, FurnitureBuilder
from scenes.houses.labels import create_landmark
from scenes.houses.layout import Opening, Room
from scenes.houses.palette import Material, Palette
from scenes.houses.patterns import choose_item
from scenes.houses.randomization import HouseStyle
from scenes.houses.shapes import BOTTOM, FRONT, TOP, Shape, Span
from scenes.landmarks import Landmark

_OVERLAP_M = 0.003  # adjacent surfaces overlap, so that no seam renders black
_MAX_PLACEMENT_ATTEMPTS = 8


@dataclass(frozen=True)
class _Wall:
    """In a wall's frame x runs along it from 0 and z points into the room."""

    frame: tuple[float, float, float]  # for Shape.to_frame
    length_m: float
    gaps: list[tuple[Span, float]]  # the span and height of each opening, in order

    def get_solid_spans(self) -> list[Span]:
        ends = [0.0, *(x for span, _ in self.gaps for x in span), self.length_m]
        return list(zip(ends[::2], ends[1::2]))


class RoomBuilder:
    def __init__(
        self, rng: Generator, palette: Palette, room: Room, ceiling_m: float, style: HouseStyle
    ) -> None:
        self.shape, self._style = Shape(), style
        self.footprints: list[shapely.Polygon] = []
        self.landmarks: list[Landmark] = []
        self._rng, self._palette, self._room, self._ceiling_m = rng, palette, room, ceiling_m
        self._low, self._high = room.low + style.half_wall_m, room.high - style.half_wall_m
        self._interior = shapely.box(*self._low, *self._high)
        self._walls = [self._create_wall(axis, far) for axis in (0, 1) for far in (False, True)]
        self._entry_points = [self._get_entry_point(opening) for opening in room.openings]
        self._walkable = self._interior.buffer(-style.walkway_m / 2)

    def _create_wall(self, axis: int, far: bool) -> _Wall:
        backwards = (axis == 0) != far
        origin = (self._high if far else self._low).copy()
        origin[1 - axis] = (self._high if backwards else self._low)[1 - axis]
        position_m = (self._room.high if far else self._room.low)[axis]
        gaps = []
        for opening in self._room.openings:
            if (opening.axis, opening.position_m) == (axis, position_m):
                start_m, end_m = sorted(abs(x - origin[1 - axis]) for x in opening.span_m)
                gaps.append(((start_m, end_m), opening.height_m))
        angle_rad = (math.pi / 2 if axis == 0 else 0) + math.pi * far
        length_m = (self._high - self._low)[1 - axis]
        return _Wall((origin[0], origin[1], angle_rad), length_m, sorted(gaps))

    def _get_entry_point(self, opening: Opening) -> shapely.Point:
        """Return the walkable point just inside `opening`."""
        point = np.full(2, np.mean(opening.span_m))
        point[opening.axis] = opening.position_m
        margin_m = self._style.walkway_m / 2 + 0.02
        return shapely.Point(point.clip(self._low + margin_m, self._high - margin_m))

    def build_shell(self, wall: Material, floor: Material, ceiling: Material) -> None:
        rng, palette, style = self._rng, self._palette, self._style
        x, z = zip(self._room.low - _OVERLAP_M, self._room.high + _OVERLAP_M)
        self.shape.add_face(x, (0, 0), z, TOP, floor)
        self.shape.add_face(x, (self._ceiling_m, self._ceiling_m), z, BOTTOM, ceiling)
        skirting, skirting_m = palette.trim, rng.uniform(0.06, 0.16)
        if rng.random() < 0.2:
            skirting, skirting_m = palette.make_wall(), rng.uniform(0.5, 1.2)
        for side in self._walls:
            shape, surface = Shape(), palette.make_wall() if rng.random() < 0.2 else wall
            top_m = self._ceiling_m + _OVERLAP_M
            for start_m, end_m in side.get_solid_spans():
                span = (start_m - _OVERLAP_M, end_m + _OVERLAP_M)
                shape.add_face(span, (-_OVERLAP_M, top_m), (0, 0), FRONT, surface)
                if style.skirting:
                    shape.add_face(span, (0, skirting_m), (0, 0.01), FRONT, skirting)
                self._decorate_wall(shape, start_m + 0.1, end_m - 0.1)
            for (start_m, end_m), height_m in side.gaps:
                shape.add_face((start_m, end_m), (height_m, top_m), (0, 0), FRONT, surface)
                frame, relief_m = (palette.trim, 0.02) if style.door_frames else (surface, 1e-3)
                depth = (-style.half_wall_m - _OVERLAP_M, relief_m)
                y = (height_m - 0.01, height_m + 0.06)
                shape.add_box((start_m - 0.06, end_m + 0.06), y, depth, frame)
                for left_m in (start_m - 0.06, end_m - 0.01):
                    shape.add_box((left_m, left_m + 0.07), (0, y[0]), depth, frame)
            self.shape.add_shape(shape.to_frame(*side.frame))

    def _decorate_wall(self, shape: Shape, start_m: float, end_m: float) -> None:
        """Add pictures, windows, closed doors, curtains and radiators to a span of wall."""
        rng, palette = self._rng, self._palette
        while True:
            start_m += rng.exponential(self._style.decoration_gap_m)
            width_m, kind = rng.uniform(0.45, 1.4), rng.random()
            if start_m + width_m > end_m:
                return
            span, sill_m = (start_m, start_m + width_m), rng.uniform(0.5, 1.3)
            y = (sill_m, min(sill_m + rng.uniform(0.45, 1.2), self._ceiling_m - 0.1))
            if kind < 0.45:
                face = palette.make_artwork()
            elif kind < 0.65:
                face, y = palette.make_window(), (float(rng.choice([0.1, 0.6, 0.9])), 2.1)
            elif kind < 0.77:
                face, y = palette.make_front(palette.make_wood()), (0, 2.05)
            elif kind < 0.89:
                face, y = palette.make_cloth(), (0.05, self._ceiling_m - 0.15)
            else:
                face, y = palette.make_front(palette.trim), (0.15, 0.75)
            shape.add_box(span, y, (0, 0.03), palette.trim, face)
            start_m += width_m + 0.1

    def add_furniture(self, density: float) -> None:
        """Attempt to place `density` pieces per square metre, skipping those that do not fit."""
        rng, style, area_m2 = self._rng, self._style, self._interior.area
        hallway = self._room.size_m.min() < 2.2
        builders = [] if hallway else list(choose_item(rng, list(ROOM_KINDS.values())))
        extra_count = max(round(area_m2 * density) - len(builders), 1)
        builders += [EXTRAS[i] for i in rng.integers(len(EXTRAS), size=extra_count)]
        for builder in builders[: math.ceil(len(builders) * style.furniture_fraction)]:
            movable = builder in FREE_STANDING and not hallway
            self._place_furniture(builder, movable and rng.random() < style.free_standing_fraction)
        for _ in range(round(area_m2 * style.clutter_per_m2)):
            self._place_furniture(choose_item(rng, style.clutter), free=rng.random() < 0.6)
        self._add_rugs()

    def _add_rugs(self) -> None:
        rng = self._rng
        for layer in range(self._style.max_rugs):
            if rng.random() >= 0.55:
                continue
            half_m = (self._high - self._low) * rng.uniform(0.15, 0.35, 2)
            centre = rng.uniform(self._low + half_m, self._high - half_m)
            x, z = zip(centre - half_m, centre + half_m)
            self.shape.add_face(x, (0, 0.008 * (layer + 1)), z, TOP, self._palette.make_rug())

    def _place_furniture(self, builder: FurnitureBuilder, free: bool) -> None:
        piece = builder(self._rng, self._palette)
        if placed := self._place_piece(piece, free):
            self.landmarks.append(create_landmark(builder, placed))

    def _place_piece(self, piece: Shape, free: bool) -> Shape | None:
        """Add `piece` at a random pose, against a wall unless `free`. Return it if it fits."""
        rng, (x, _, z) = self._rng, zip(*piece.get_bounds())
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            if free:
                skew_rad = rng.uniform(-0.8, 0.8) * (rng.random() < 0.4)
                position = rng.uniform(self._low, self._high)
                pose = (*position, rng.integers(4) * math.pi / 2 + skew_rad)
            else:
                wall = choose_item(rng, self._walls)
                along_m = rng.uniform(0, wall.length_m)
                along_m = np.clip(along_m, 0.04 - x[0], wall.length_m - x[1] - 0.04)
                origin_x, origin_z, angle_rad = wall.frame
                offset = complex(along_m, 0.04 - z[0]) * np.exp(-1j * angle_rad)
                pose = (origin_x + offset.real, origin_z + offset.imag, angle_rad)
            if placed := self._add_piece(piece, pose):
                return placed
        return None

    def _add_piece(self, piece: Shape, pose: tuple[float, ...]) -> Shape | None:
        """Add `piece` at `pose` (x, z, angle) and return it, if its footprint can be reserved."""
        outline, (x, _, z) = Shape(), zip(*piece.get_bounds())
        outline.add_face(x, (0, 0), z, TOP, self._palette.trim)
        if not self._reserve_footprint(shapely.Polygon(outline.to_frame(*pose).quads[0][:, ::2])):
            return None
        self.shape.add_shape(placed := piece.to_frame(*pose))
        return placed

    def _reserve_footprint(self, footprint: shapely.Polygon) -> bool:
        """Reserve `footprint` and return True if it is free and all openings stay connected."""
        overlaps = any(map(footprint.intersects, self.footprints))
        if overlaps or not self._interior.contains(footprint):
            return False
        walkable = self._walkable.difference(footprint.buffer(self._style.walkway_m / 2, 3))
        for part in shapely.get_parts(walkable):
            is_large = part.area > 0.15 * self._interior.area
            if is_large and shapely.contains(part, self._entry_points).all():
                self._walkable = part
                self.footprints.append(footprint)
                return True
        return False
