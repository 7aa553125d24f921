"""The `wild` split: extreme proportions and materials, down to one colour and no lighting."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from scenes.houses import patterns
from scenes.houses.layout import Proportions
from scenes.houses.palette import Material
from scenes.houses.patterns import Pattern, choose_item, sample_colour
from scenes.houses.random_furniture import RANDOM_FURNITURE
from scenes.houses.randomization import HouseStyle, VariedPalette

SMALL_ROOMS = Proportions((6, 5), (11, 9), (7, 22), 1.7, (1.0, 1.4), (0.76, 0.95), 0.12)
_NARROW_DOORS = Proportions(door_m=(0.78, 1.0))
_OPEN_PLAN = Proportions((11, 9), (19, 15), (45, 110), 3.0)


def sample_wild_style(rng: Generator) -> HouseStyle:
    skirting, frames, bare, empty = rng.random(4) < [0.3, 0.4, 0.55, 0.3]
    return HouseStyle(
        skirting,
        frames,
        decoration_gap_m=np.exp(rng.uniform(0, 3.5)) if bare else HouseStyle.decoration_gap_m,
        free_standing_fraction=rng.uniform(0.2, 0.8),
        clutter_per_m2=rng.uniform(0.03, 0.25),
        clutter=RANDOM_FURNITURE,
        furniture_fraction=rng.uniform(0, 0.4) if empty else rng.uniform(0.5, 1),
        max_rugs=int(rng.choice([0, 0, 1, 3])),
        proportions=[SMALL_ROOMS, _NARROW_DOORS, _OPEN_PLAN][rng.choice(3, p=[0.4, 0.4, 0.2])],
        half_wall_m=rng.uniform(0.025, 0.12),
        walkway_m=0.72,
        lighting=str(rng.choice(["lamps", "sides", "none"], p=[0.4, 0.25, 0.35])),
    )


class WildPalette(VariedPalette):
    """Applies any pattern to any surface. Few materials make the rooms look alike."""

    def __init__(self, rng: Generator) -> None:
        flat, abstract, few = rng.random(3) < [0.2, 0.55, 0.6]
        self._flat_rate = 1.0 if flat else rng.uniform(0, 0.35)
        self._abstract_rate = rng.uniform(0.4, 1) if abstract else 0.0
        self._pool_size = int(rng.choice([1, 1, 2, 3, 5])) if few else np.inf
        super().__init__(rng)

    def _add_texture(self, pattern: Pattern, colour: np.ndarray, tile_m: float | None) -> Material:
        if tile_m and self._rng.random() < self._flat_rate:
            pattern = patterns.render_flat
        elif tile_m and self._rng.random() < self._abstract_rate:
            pattern = choose_item(self._rng, patterns.WILD)
            tile_m = np.exp(self._rng.uniform(-0.9, 1.4))
        return super()._add_texture(pattern, colour, tile_m)

    def make_wall(self) -> Material:
        def make_material() -> Material:
            dark = self._rng.random() < 0.25
            shade = sample_colour(self._rng, (0, 0.6), (0.15, 0.7)) if dark else np.ones(3)
            return replace(VariedPalette.make_wall(self), tint=tuple(shade))

        return self._sample_pool("wall", make_material, self._pool_size)

    def make_floor(self) -> Material:
        return self._sample_pool("floor", super().make_floor, self._pool_size)

    def make_wood(self) -> Material:
        return self._sample_pool("wood", super().make_wood, self._pool_size + 2)

    def make_cloth(self) -> Material:
        return self._sample_pool("cloth", super().make_cloth, self._pool_size + 2)

    def make_artwork(self) -> Material:
        return self._sample_pool("artwork", super().make_artwork, self._pool_size + 4)

    def make_window(self) -> Material:
        return self._sample_pool("window", super().make_window, self._pool_size)

    def make_ceiling(self) -> Material:
        factories = [super().make_ceiling, self.make_wall, self.make_paint]
        return factories[self._rng.choice(3, p=[0.6, 0.25, 0.15])]()
