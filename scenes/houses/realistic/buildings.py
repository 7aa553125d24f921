"""The kinds of building, from small flats to halls."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from scenes.houses.layout import Proportions
from scenes.houses.randomization import HouseStyle
from scenes.houses.wild_split import SMALL_ROOMS

_HOME = Proportions(door_m=(0.8, 1.3))
_STUDIO = Proportions((7, 5), (11, 8), (16, 36), 2.0, (1.1, 1.5), (0.8, 1.2), 0.12, 2)
_OPEN_PLAN = Proportions((10, 7), (18, 13), (40, 110), 3.0, (1.5, 2.6), (0.9, 2), min_room_count=2)
_HALL = Proportions((16, 9), (28, 17), (110, 260), 4.0, (2, 3.5), (1.2, 3), min_room_count=2)


@dataclass(frozen=True)
class Building:
    """Pairs are the ranges of uniform distributions."""

    kind: str  # selects the furniture
    weight: float  # its share of the houses
    proportions: Proportions
    ceiling_m: tuple[float, float]
    pieces_per_m2: tuple[float, float]
    free_standing_fraction: tuple[float, float]
    plain_wall_probability: tuple[float, float]
    decoration_scale: float = 1.0  # of pictures and windows


BUILDINGS = (
    Building("home", 0.27, _HOME, (2.3, 3.1), (0.2, 0.65), (0.15, 0.5), (0.5, 1)),
    Building("home", 0.11, SMALL_ROOMS, (2.3, 2.9), (0.25, 0.7), (0.1, 0.4), (0.5, 1)),
    Building("home", 0.12, _STUDIO, (2.3, 3.3), (0.25, 0.7), (0.15, 0.5), (0.5, 1)),
    Building("home", 0.08, _OPEN_PLAN, (2.5, 3.6), (0.15, 0.4), (0.4, 0.7), (0.5, 1), 1.3),
    Building("office", 0.1, _OPEN_PLAN, (2.5, 3.4), (0.08, 0.3), (0.3, 0.7), (0.6, 1), 1.3),
    Building("gallery", 0.07, _HOME, (2.6, 3.8), (0.05, 0.25), (0.4, 0.8), (0.8, 1)),
    Building("gallery", 0.07, _OPEN_PLAN, (2.8, 4.5), (0.03, 0.18), (0.5, 0.9), (0.8, 1), 1.4),
    Building("shop", 0.1, _OPEN_PLAN, (2.6, 4.2), (0.12, 0.35), (0.3, 0.6), (0.4, 1), 1.3),
    Building("hall", 0.08, _HALL, (3.5, 8), (0.02, 0.12), (0.5, 0.9), (0.1, 0.9), 2.0),
)


def sample_building(rng: Generator) -> tuple[Building, HouseStyle]:
    building = BUILDINGS[rng.choice(len(BUILDINGS), p=[entry.weight for entry in BUILDINGS])]
    skirting, frames, bare = rng.random(3) < [0.55, 0.5, 0.25]
    style = HouseStyle(
        skirting,
        frames,
        decoration_gap_m=np.exp(rng.uniform(0.7, 2.3) if bare else rng.uniform(-1, 0.5)),
        free_standing_fraction=rng.uniform(*building.free_standing_fraction),
        max_rugs=int(building.kind == "home" or rng.random() < 0.25),
        half_wall_m=rng.uniform(0.04, 0.14),
        walkway_m=0.76,
    )
    return building, replace(style, proportions=building.proportions)
