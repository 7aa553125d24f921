"""Generated models of people and furniture.

A model faces -Z and stands on y = 0. Each part is the intersection of a box and an ellipsoid, and
rotates about the X axis of a joint.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from scenes.navmesh.surface import Point
from scenes.obstacles.textures import Pattern, build_textures

PERSON_MODEL_COUNT, FURNITURE_MODEL_COUNT = 48, 16  # indexed in this order
PERSON_RADIUS_M, MAX_PERSON_HEIGHT_M = 0.25, 1.85
_REFERENCE_HEIGHT_M, _MIN_PERSON_HEIGHT_M = 1.75, 1.55
_PERSON_EXTENTS_M = 0.32, 1.9, 0.8  # at full stride

_ORIGIN = (0.0, 0.0, 0.0)
_BOX, _CUSHION, _ELLIPSOID, _LIMB = (2, 2, 2), (1.4, 1.4, 1.4), (1, 1, 1), (1, 1.9, 1)
_SKIN = [(247, 208, 180), (228, 178, 140), (198, 140, 100), (150, 100, 68), (98, 64, 46)]
_HAIR = [(28, 24, 22), (70, 46, 30), (120, 78, 42), (196, 160, 96), (160, 160, 160)]
_TROUSERS = [(52, 74, 112), (36, 38, 44), (170, 150, 112), (96, 98, 104), (70, 82, 58)]
_WOODS = [(196, 156, 108), (132, 88, 54), (88, 58, 40), (228, 224, 214)]


class _Part(NamedTuple):
    centre_m: Point  # relative to the joint
    size_m: Point
    radii: Point  # of the ellipsoid, in half sizes
    pattern: ArrayLike
    colour: ArrayLike
    second_colour: ArrayLike = _ORIGIN
    taper: float = 0.0  # the height of the ellipsoid's centre, in half sizes
    is_chained: bool = False  # its joint is on the previous part, not on the model
    joint_m: Point = _ORIGIN
    swing_rad: Point = _ORIGIN  # the joint angle's mean, amplitude and phase; positive is forwards


_SCALAR_TYPES = {"pattern": "i8", "taper": "f8", "is_chained": "?"}
_PART_DTYPE = np.dtype([(name, _SCALAR_TYPES.get(name, "3f8")) for name in _Part._fields], True)


class Models(NamedTuple):
    parts: np.ndarray  # records with the fields of `_Part`, grouped by model
    part_starts: np.ndarray  # (M + 1,)
    extents_m: np.ndarray  # (M, 3) bounds on the half width, height and half depth
    textures: np.ndarray


@functools.cache
def get_models() -> Models:
    rng = np.random.default_rng(0)
    people = [_build_person(rng) for _ in range(PERSON_MODEL_COUNT)]
    furniture = [
        np.array(list(_generate_furniture_parts(index % 4, rng)), _PART_DTYPE)
        for index in range(FURNITURE_MODEL_COUNT)
    ]
    extents_m = [(abs(parts["centre_m"]) + parts["size_m"] / 2).max(0) for parts in furniture]
    return Models(
        np.concatenate(people + furniture, dtype=_PART_DTYPE),
        np.cumsum([0, *map(len, people + furniture)]),
        np.array([_PERSON_EXTENTS_M] * len(people) + extents_m),
        build_textures(),
    )


def _build_person(rng: np.random.Generator) -> np.ndarray:
    parts = np.array(list(_generate_person_parts(rng)), _PART_DTYPE)
    scale = rng.uniform(_MIN_PERSON_HEIGHT_M, MAX_PERSON_HEIGHT_M) / _REFERENCE_HEIGHT_M
    girth = rng.uniform(0.9, 1.05)
    for field in ("centre_m", "size_m", "joint_m"):
        parts[field] *= scale * np.array([girth, 1, girth])
    return parts


def _generate_person_parts(rng: np.random.Generator) -> Iterator[_Part]:
    skin, hair, trousers = (rng.choice(colours) for colours in (_SKIN, _HAIR, _TROUSERS))
    shirt, trim, shoes = rng.uniform(30, 225, 3), rng.uniform(150, 240, 3), rng.choice(_HAIR)
    pattern = rng.choice([Pattern.CLOTH, Pattern.STRIPES, Pattern.CHECKS, Pattern.JACKET])
    top = pattern, shirt, trim
    sleeve = Pattern.CLOTH if pattern == Pattern.JACKET else pattern, shirt, trim
    bare, leg = (Pattern.PLAIN, skin, skin), (Pattern.CLOTH, trousers, trousers)
    forearm: tuple[ArrayLike, ArrayLike, ArrayLike] = sleeve if rng.random() < 0.6 else bare
    yield _Part((0, 1.23, 0), (0.36, 0.46, 0.24), (1, 2, 1), *top, 0.2)
    yield _Part((0, 1.42, 0.01), (0.46, 0.17, 0.2), _ELLIPSOID, Pattern.CLOTH, shirt)
    yield _Part((0, 0.93, 0), (0.35, 0.24, 0.23), (1, 1.6, 1), Pattern.BELT, trousers)
    yield _Part((0, 1.52, 0.01), (0.1, 0.12, 0.1), _LIMB, *bare)
    yield _Part((0, 1.635, -0.01), (0.17, 0.23, 0.2), _ELLIPSOID, Pattern.FACE, skin, hair)
    if rng.random() < 0.4:
        yield _Part((0, 1.57, 0.05), (0.2, 0.34, 0.17), _ELLIPSOID, Pattern.WOOD, hair)
    for side, phase_rad in ((-1, 0.0), (1, math.pi)):
        hip = False, (0.088 * side, 0.92, 0), (0.07, 0.32, phase_rad)
        knee = True, (0, -0.43, 0), (-0.36, 0.34, phase_rad - 1.3)
        ankle = True, (0, -0.42, 0), (0.15, 0.1, phase_rad)
        shoulder = False, (0.205 * side, 1.42, 0.01), (-0.05, -0.33, phase_rad)
        elbow = True, (0, -0.28, 0), (0.35, -0.15, phase_rad)
        shoe = Pattern.SHOE, shoes, (215, 215, 210)
        yield _Part((0, -0.22, 0), (0.175, 0.48, 0.19), (1, 2, 1), *leg, 0.45, *hip)
        yield _Part((0, -0.19, 0), (0.13, 0.46, 0.14), (1, 2.1, 1), *leg, 0.4, *knee)
        yield _Part((0, -0.025, -0.05), (0.1, 0.09, 0.27), (1.1, 1.7, 1), *shoe, -0.6, *ankle)
        yield _Part((0, -0.14, 0), (0.1, 0.33, 0.11), (1, 1.6, 1), *sleeve, 0.1, *shoulder)
        yield _Part((0, -0.11, 0), (0.08, 0.28, 0.085), _LIMB, *forearm, 0.4, *elbow)
        yield _Part((0, -0.3, 0), (0.05, 0.16, 0.09), _ELLIPSOID, *bare, 0, True)


def _generate_furniture_parts(kind: int, rng: np.random.Generator) -> Iterator[_Part]:
    """Yield a chest of drawers, a bookcase, an armchair or stacked cartons, for `kind` 0 to 3."""
    wood, accent, width_m = rng.choice(_WOODS), rng.uniform(50, 190, 3), rng.uniform(0.65, 0.8)
    match kind:
        case 0:
            yield _Part((0, 0.43, 0), (width_m - 0.03, 0.86, 0.42), _BOX, Pattern.DRAWERS, wood)
            yield _Part((0, 0.875, 0), (width_m, 0.03, 0.45), _BOX, Pattern.WOOD, wood)
        case 1:
            yield _Part((0, 0.7, 0), (width_m, 1.4, 0.34), _BOX, Pattern.BOOKS, wood, accent)
        case 2:
            cloth = Pattern.CLOTH, accent
            yield _Part((0, 0.15, 0), (width_m - 0.02, 0.3, 0.66), (1.6, 3, 1.6), *cloth)
            yield _Part((0, 0.37, -0.06), (width_m - 0.24, 0.16, 0.56), _CUSHION, *cloth)
            yield _Part((0, 0.58, 0.25), (width_m - 0.08, 0.66, 0.18), _CUSHION, *cloth)
            for x_m in (0.07 - width_m / 2, width_m / 2 - 0.07):
                yield _Part((x_m, 0.42, 0), (0.14, 0.36, 0.66), _CUSHION, *cloth)
        case _:
            carton = Pattern.CARTON, rng.uniform(0.85, 1.1) * np.array([190, 150, 102])
            yield _Part((0, 0.25, 0), (width_m - 0.1, 0.5, 0.5), _BOX, *carton)
            yield _Part((0.03, 0.7, 0.02), (width_m - 0.22, 0.4, 0.4), _BOX, *carton)
