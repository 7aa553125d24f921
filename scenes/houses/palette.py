"""The materials of one house."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from scenes.files.mesh import Texture
from scenes.houses import patterns
from scenes.houses.patterns import Pattern, choose_item, sample_colour, sample_wood_colour
from scenes.robot.images import encode_jpeg


@dataclass(frozen=True)
class Material:
    texture_id: int
    tile_m: float | None  # None stretches the texture over each face
    tint: tuple[float, ...] = (1.0, 1.0, 1.0)
    is_emissive: bool = False


class Palette:
    """Creates materials on demand, with a saturation that is sampled once per house."""

    def __init__(self, rng: Generator) -> None:
        self.textures: list[Texture] = []
        self._rng, self._pools = rng, dict[str, list[Material]]()
        self._saturation = rng.uniform(0.15, 0.8)
        self._plain_probability = rng.uniform(0.2, 0.9)
        white = np.full(3, 0.92)
        self._paint = self._add_texture(patterns.render_plaster, white, 1.0)
        self._cloths = [self._add_texture(pattern, white, 0.6) for pattern in patterns.CLOTH]
        self._grain = self._add_texture(patterns.render_grain, white, 0.8)
        self._fronts = [self._add_texture(patterns.render_panels, white, None) for _ in range(4)]
        self.trim = self.make_paint(white) if rng.random() < 0.6 else self.make_wood()

    def _add_texture(self, pattern: Pattern, colour: np.ndarray, tile_m: float | None) -> Material:
        pixels = (pattern(self._rng, colour).clip(0, 1) * 255).astype(np.uint8)
        self.textures.append(Texture(encode_jpeg(pixels)))
        return Material(len(self.textures) - 1, tile_m and tile_m * self._rng.uniform(0.7, 1.5))

    def _sample_pool(self, kind: str, factory: Callable[[], Material], size: float) -> Material:
        """Return a new material from `factory`, or an earlier one once `kind` has `size`."""
        pool = self._pools.setdefault(kind, [])
        if len(pool) >= size:
            return choose_item(self._rng, pool)
        pool.append(factory())
        return pool[-1]

    def make_wall(self) -> Material:
        colour = sample_colour(self._rng, (0, self._saturation), (1 - 0.7 * self._saturation, 1))
        if self._rng.random() < self._plain_probability:
            return self._add_texture(patterns.render_plaster, colour, 2.0)
        return self._add_texture(choose_item(self._rng, patterns.WALL), colour, 1.2)

    def make_floor(self) -> Material:
        if self._rng.random() < 0.4:
            return self._add_texture(patterns.render_planks, sample_wood_colour(self._rng), 1.4)
        colour = sample_colour(self._rng, (0, self._saturation), (0.25, 0.95))
        return self._add_texture(choose_item(self._rng, patterns.FLOOR), colour, 1.4)

    def make_ceiling(self) -> Material:
        return self.make_paint(sample_colour(self._rng, (0, 0.12), (0.8, 1)))

    def make_rug(self) -> Material:
        return self._add_texture(
            choose_item(self._rng, patterns.RUG), sample_colour(self._rng), None
        )

    def make_artwork(self) -> Material:
        return self._add_texture(patterns.render_artwork, sample_colour(self._rng), None)

    def make_window(self) -> Material:
        material = self._add_texture(patterns.render_window, np.array(self.trim.tint), None)
        return replace(material, is_emissive=True)

    def make_books(self, case: Material) -> Material:
        return self._add_texture(patterns.render_books, np.array(case.tint), None)

    def make_paint(self, colour: np.ndarray | None = None) -> Material:
        tint = sample_colour(self._rng) if colour is None else colour
        return replace(self._paint, tint=tuple(tint))

    def make_cloth(self) -> Material:
        return replace(self._cloths[self._rng.integers(4)], tint=tuple(sample_colour(self._rng)))

    def make_wood(self) -> Material:
        if self._rng.random() < 0.45:  # painted
            return replace(self._grain, tint=tuple(sample_colour(self._rng, (0, self._saturation))))
        return replace(self._grain, tint=tuple(sample_wood_colour(self._rng)))

    def make_front(self, case: Material) -> Material:
        return replace(self._fronts[self._rng.integers(4)], tint=case.tint)

    def make_leaves(self) -> Material:
        green = sample_colour(self._rng, (0.4, 0.9), (0.25, 0.7), (0.2, 0.42))
        return replace(self._cloths[3], tint=tuple(green))
