"""Quads, and the solids made of them."""

import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from scenes.houses.palette import Material

Span = tuple[float, float]

# Corners of a box as (x, y, z) indices. Each face starts bottom left and runs anticlockwise.
_BOX_FACES = np.array(
    [
        [[0, 0, 1], [1, 0, 1], [1, 1, 1], [0, 1, 1]],
        [[1, 0, 0], [0, 0, 0], [0, 1, 0], [1, 1, 0]],
        [[1, 0, 1], [1, 0, 0], [1, 1, 0], [1, 1, 1]],
        [[0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 1, 0]],
        [[0, 1, 1], [1, 1, 1], [1, 1, 0], [0, 1, 0]],
        [[0, 0, 0], [1, 0, 0], [1, 0, 1], [0, 0, 1]],
    ]
)
FRONT, BACK, RIGHT, LEFT, TOP, BOTTOM = range(6)
_ROUND_SIDES = 8


class ModelInstance(NamedTuple):
    """A copy of a furniture model, which is an affine image of its bounding box."""

    model_index: int
    corners: np.ndarray  # (2, 2, 2, 3): the box's corners, indexed by x, y and z
    tint: tuple[float, ...]


@dataclass
class Shape:
    """Quads in some frame with y up. Furniture is modelled with its front towards +z."""

    quads: list[np.ndarray] = field(default_factory=list)
    materials: list[Material] = field(default_factory=list)
    models: list[ModelInstance] = field(default_factory=list)

    def get_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the minimum and the maximum x, y and z."""
        parts = [self.quads, [model.corners for model in self.models]]
        vertices = np.concatenate([np.reshape(part, (-1, 3)) for part in parts])
        return vertices.min(0), vertices.max(0)

    def add_face(self, x: Span, y: Span, z: Span, side: int, material: Material) -> None:
        """Add the outward face `side` of the box that spans `x`, `y` and `z`."""
        self.quads.append(np.array([x, y, z])[np.arange(3), _BOX_FACES[side]])
        self.materials.append(material)

    def add_box(
        self, x: Span, y: Span, z: Span, material: Material, front: Material | None = None
    ) -> Shape:
        for side in range(6 if y[0] > 0 else 5):
            self.add_face(x, y, z, side, front if front and side == FRONT else material)
        return self

    def add_lathe(self, x: float, z: float, profile: list[Span], material: Material) -> Shape:
        """Add a solid of revolution. `profile` holds (radius, height) pairs, bottom first."""
        angles = np.linspace(0, 2 * math.pi, _ROUND_SIDES + 1)
        rings = [
            np.stack([x + r * np.sin(angles), np.full_like(angles, y), z + r * np.cos(angles)], 1)
            for r, y in [(0.001, profile[0][1]), *profile, (0.001, profile[-1][1])]
        ]
        for lower, upper in itertools.pairwise(rings):
            self.quads.extend(np.stack([lower[:-1], lower[1:], upper[1:], upper[:-1]], 1))
            self.materials += [material] * _ROUND_SIDES
        return self

    def to_frame(self, x: float, z: float, angle_rad: float, y: float = 0) -> Shape:
        """Return a copy rotated about y, so that its front faces (sin, cos), and translated."""
        cos, sin = math.cos(angle_rad), math.sin(angle_rad)
        rotation = np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])
        quads = np.reshape(self.quads, (-1, 4, 3)) @ rotation + [x, y, z]
        models = [m._replace(corners=m.corners @ rotation + [x, y, z]) for m in self.models]
        return Shape(list(quads), self.materials[:], models)

    def add_shape(self, other: Shape) -> None:
        self.quads += other.quads
        self.materials += other.materials
        self.models += other.models
