"""Domain randomization of the `varied` split, so that a policy relies on no single cue."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.random import Generator

from scenes.files.mesh import Mesh
from scenes.houses import patterns
from scenes.houses.furniture import CLUTTER, FurnitureBuilder
from scenes.houses.layout import Proportions
from scenes.houses.palette import Material, Palette
from scenes.houses.patterns import Pattern

_SUN_DIRECTION = np.array([0.48, 0.8, 0.36])


@dataclass(frozen=True)
class HouseStyle:
    """The defaults are those of `train`, `val` and `dev`."""

    skirting: bool = True
    door_frames: bool = True
    decoration_gap_m: float = 0.55  # the mean gap between pictures, windows and the like
    free_standing_fraction: float = 0.3  # of the furniture, placed away from walls
    clutter_per_m2: float = 0.0  # pillars, steps, bags and the like
    clutter: tuple[FurnitureBuilder, ...] = CLUTTER
    furniture_fraction: float = 1.0  # of the default furniture count
    max_rugs: int = 1  # per room
    proportions: Proportions = field(default_factory=Proportions)
    half_wall_m: float = 0.06
    walkway_m: float = 0.8  # kept free between a room's openings
    lighting: str = "lamps"  # or "sides" (one shade per face orientation), or "none"

    @classmethod
    def sample_varied(cls, rng: Generator) -> HouseStyle:
        skirting, frames, bare, scattered, cluttered = rng.random(5) < [0.6, 0.65, 0.3, 0.3, 0.45]
        return cls(
            skirting,
            frames,
            rng.uniform(0.8, 3) if bare else cls.decoration_gap_m,
            0.7 if scattered else cls.free_standing_fraction,
            rng.uniform(0.03, 0.12) * cluttered,
        )


class VariedPalette(Palette):
    """Swaps wall and floor materials, rescales and stains textures, and lowers their contrast."""

    def __init__(self, rng: Generator) -> None:
        smooth, stained, rescaled, self._mixed = rng.random(4) < [0.12, 0.25, 0.35, 0.3]
        self._contrast = rng.uniform(0, 0.3) if smooth else 1.0
        self._stains, self._scale_spread = rng.uniform(0.03, 0.15) * stained, 0.6 * rescaled
        super().__init__(rng)

    def _add_texture(self, pattern: Pattern, colour: np.ndarray, tile_m: float | None) -> Material:
        def render_degraded(rng: Generator, colour: np.ndarray) -> np.ndarray:
            image = pattern(rng, colour)
            mean = image.mean((0, 1))
            image = mean + (image - mean) * self._contrast
            return patterns.add_stains(rng, image, self._stains) if self._stains else image

        scale = np.exp(self._rng.normal(0, self._scale_spread))
        return super()._add_texture(render_degraded, colour, tile_m and tile_m * scale)

    def make_wall(self) -> Material:
        is_swapped = self._mixed and self._rng.random() < 0.4
        return super().make_floor() if is_swapped else super().make_wall()

    def make_floor(self) -> Material:
        is_swapped = self._mixed and self._rng.random() < 0.6
        return super().make_wall() if is_swapped else super().make_floor()


def add_scan_artifacts(rng: Generator, mesh: Mesh) -> Mesh:
    """Return `mesh`, with wavy surfaces, uneven lighting and black holes each added at random."""
    points, tints = mesh.triangles, mesh.tints
    wavy, patchy, holed, roofless, sunlit = rng.random(5) < [0.25, 0.3, 0.2, 0.06, 0.15]
    if sunlit:
        normals = np.cross(points[:, 1] - points[:, 0], points[:, 2] - points[:, 0])
        diffuse = normals @ _SUN_DIRECTION / np.linalg.norm(normals, axis=1).clip(1e-12)
        tints = tints * (0.8 + 0.35 * diffuse)[:, None, None]
    if patchy:
        tints = tints * (1 + rng.uniform(0.1, 0.3) * sample_waves(rng, points, 1))
    missing = holed & (rng.random(len(points)) < rng.uniform(0.005, 0.03))
    missing &= points[..., 1].max(1) > 0.05  # a black floor would resemble a drop
    missing |= roofless & (points[..., 1].min(1) > 2.25)
    if wavy:
        points = points + sample_waves(rng, points, 3) * [0.012, 0, 0.012]
    return replace(mesh, triangles=points, tints=tints.clip(0, 1) * ~missing[:, None, None])


def sample_waves(rng: Generator, points: np.ndarray, field_count: int) -> np.ndarray:
    """Return random smooth fields of about unit amplitude, so that shared vertices agree."""
    phases = points @ rng.normal(0, 2.5, (3, 4)) + rng.uniform(0, 2 * np.pi, 4)
    return np.sin(phases) @ rng.normal(0, 0.6, (4, field_count))
