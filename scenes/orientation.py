"""Choose a scene's vertical and length unit, from its format's convention and its geometry.

Each candidate vertical has a score: a prior for the convention, plus evidence that it has a flat
floor, a typical storey height, and furniture at the bottom. A close result is ambiguous.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from scenes.common.errors import UserError
from scenes.free_space import FreeSpace, VerticalEvidence
from scenes.levelling import (
    compute_angle_deg,
    find_plane_axes,
    sample_surface,
)

ORIENTATION_VERSION = 7
AXES = dict(zip(("x", "y", "z", "-x", "-y", "-z"), (*np.eye(3), *(0.0 - np.eye(3)))))

# The storey heights, in metres, for which each unit is accepted. Feet are excluded: a room of
# 9 ft is indistinguishable from a hall of 9 m.
_STOREY_BOUNDS_M = {1.0: (1.8, 6.0), 0.01: (2.0, 6.0), 0.001: (2.0, 6.0), 0.0254: (2.1, 4.0)}
_TYPICAL_STOREY_M, _TYPICAL_STOREY_BOUNDS_M = 2.7, (2.1, 3.3)
_OUTDOOR_WIDTH_BOUNDS_M, _MAX_HALL_HEIGHT_M = (3, 500), 60
_MAX_HALL_CLUTTER = 0.02  # metric furniture is too low to count as clutter in a hall
_MIN_ROOM_ENCLOSURE = 0.45  # a floor and two walls give 0.5
_MAX_FLAG_TILT_DEG = 50
_MAX_CONVENTION_TILT_DEG = 25  # beyond it, the convention's own axis is a separate candidate

# With these, the convention holds until the geometry favours another axis by 1, and is overruled
# from 2.5. Scans made with OpenCV's axes are inverted, so the opposite direction has a prior too.
_CONVENTION_PRIOR, _INVERSION_PRIOR, _CUSTOM_PRIOR = 3.25, 1.6, 1.5
_MIN_MARGIN, _MIN_MARGIN_WITHOUT_CONVENTION = 0.75, 1.0
_FLOOR_WEIGHT, _FLATNESS_WEIGHT, _ALIGNMENT_WEIGHT = 2, 8, 6
_HEIGHT_WEIGHT, _CLUTTER_WEIGHT, _BIAS_WEIGHT = 6, 6, 25
_HEIGHT_ERROR_BOUNDS = -0.3, 1  # log ratios. A low storey may only be a scaled-down model
_BIAS_BOUNDS = 0.01, 0.08  # the sampling noise, and the value of a furnished house


class AmbiguousPlacementError(UserError):
    """The geometry does not determine a flag. `guess` holds its most probable value, by name."""

    def __init__(self, message: str, **guess: Any) -> None:
        super().__init__(message)
        self.guess = guess


def get_axis_name(direction: np.ndarray) -> str:
    """Return the value of `--up` that is nearest to `direction`."""
    return max(AXES, key=lambda name: AXES[name] @ direction)


def format_up_flag(name: str) -> str:
    return f"--up={name}" if name.startswith("-") else f"--up {name}"


class OrientationEstimator:
    """Estimates for (T, 3, 3) `triangles`, which are in metres if `is_in_metres`."""

    def __init__(self, triangles: np.ndarray, scene_name: str, is_in_metres: bool) -> None:
        self._triangles, self._scene_name, self._is_in_metres = triangles, scene_name, is_in_metres
        surface = sample_surface(triangles)
        if surface is None:
            raise UserError(f"{scene_name} has no surface. Export it again.")
        self._surface, self._axes = surface, find_plane_axes(surface.normals)
        self._evidence: dict[bytes, VerticalEvidence] = {}

    @cached_property
    def _free_space(self) -> FreeSpace:
        return FreeSpace(self._triangles, self._surface, self._axes)

    def _get_evidence(self, up: np.ndarray) -> VerticalEvidence:
        if (key := (up + 0.0).tobytes()) not in self._evidence:
            self._evidence |= {e.up.tobytes(): e for e in self._free_space.measure_verticals(up)}
        return self._evidence[key]

    @cached_property
    def _enclosure(self) -> float:
        """The fraction of the six sides of the free space that have a surface."""
        sides = [self._get_evidence(axis) for axis in self._axes[:3]]
        return sum(side.floor_fraction + side.ceiling_fraction for side in sides) / 6

    def refine_up(self, approximate_up: np.ndarray) -> np.ndarray:
        """Return the vertical of the levelled scene, given the file axis `approximate_up`."""
        ups = [*self._axes, *-self._axes]
        ups = [up for up in ups if compute_angle_deg(up, approximate_up) <= _MAX_FLAG_TILT_DEG]
        if len(ups) < 2 or any(np.array_equal(up, approximate_up) for up in ups):
            return max(ups, key=lambda up: up @ approximate_up, default=approximate_up)
        return ups[int(np.argmax(self._score_geometry(ups)))]

    def find_up(self, convention: np.ndarray | None) -> np.ndarray:
        """Return the vertical. `convention` is the one that the file format specifies, if any."""
        ups = [*self._axes, *-self._axes]
        for default in [AXES["y"], AXES["z"]] if convention is None else [convention]:
            if all(compute_angle_deg(up, default) > _MAX_CONVENTION_TILT_DEG for up in ups):
                ups.append(default)
        scores = self._score_geometry(ups) + [_compute_prior(up, convention) for up in ups]
        ranking = np.argsort(-scores, kind="stable")
        margin = _MIN_MARGIN_WITHOUT_CONVENTION if convention is None else _MIN_MARGIN
        names = [get_axis_name(ups[i]) for i in ranking if scores[i] > scores.max() - margin]
        if len(names) > 1:
            flags = " or ".join(map(format_up_flag, dict.fromkeys(names)))
            raise self._create_error("up axis", f"Add {flags}", up=names[0])
        return ups[ranking[0]]

    def _score_geometry(self, ups: Sequence[np.ndarray]) -> np.ndarray:
        candidates = [self._get_evidence(up) for up in ups]
        unit_m = self._guess_unit_m(min(candidate.height for candidate in candidates))
        # Outdoors there is no storey height, and the ground resembles a wall.
        height_weight = _HEIGHT_WEIGHT * float(np.interp(self._enclosure, [0.5, 0.75], [0, 1]))
        scores = np.array([_score_evidence(each, unit_m, height_weight) for each in candidates])
        return scores * np.interp(self._enclosure, [0.3, 0.5], [0.5, 1])

    def _guess_unit_m(self, height: float) -> float:
        """Return the unit in which `height` is nearest to a typical storey's."""
        if self._is_in_metres:
            return 1.0
        unit_m = min(_STOREY_BOUNDS_M, key=lambda u: abs(math.log(height * u / _TYPICAL_STOREY_M)))
        return unit_m if height * unit_m >= 1 else _TYPICAL_STOREY_M / height

    def find_unit_m(self, up: np.ndarray, is_metres_specified: bool) -> float:
        """Return the metres in one unit. `is_metres_specified` is the file format's convention."""
        evidence, is_room = self._get_evidence(up), self._enclosure >= _MIN_ROOM_ENCLOSURE
        height = evidence.height
        for unit_m, (low_m, high_m) in _STOREY_BOUNDS_M.items():
            if low_m <= height * unit_m <= high_m and (is_room or unit_m == 1):
                return unit_m
        min_width_m, max_width_m = _OUTDOOR_WIDTH_BOUNDS_M
        if min_width_m <= evidence.width <= max_width_m and height <= _MAX_HALL_HEIGHT_M:
            is_low = height < _STOREY_BOUNDS_M[1][0]
            is_hall = is_metres_specified and evidence.floor_clutter <= _MAX_HALL_CLUTTER
            if not is_room or (evidence.ceiling_fraction < 0.5 if is_low else is_hall):
                return 1.0
        remedy = (
            f"Its rooms are {height:.3g} units high. Add --scale with the metres in one unit: "
            "1 for metres, 0.3048 for feet, 0.001 for millimetres"
        )
        guess_m = min(max(float(f"{_TYPICAL_STOREY_M / height:.2g}"), 1e-9), 1e6)
        raise self._create_error("unit", remedy, scale=guess_m)

    def _create_error(self, subject: str, remedy: str, **guess: Any) -> UserError:
        extents = np.ptp(np.quantile(self._surface.points, [0.002, 0.998], axis=0), axis=0)
        size = " by ".join(f"{extent:.3g}" for extent in extents)
        return AmbiguousPlacementError(
            f"The {subject} of {self._scene_name} ({size} units) is ambiguous. {remedy}. "
            "python -m harness.inspect_scene shows the result.",
            **guess,
        )


def _compute_prior(up: np.ndarray, convention: np.ndarray | None) -> float:
    """Return a score that is highest at `convention`, then at +Y and +Z, and falls with tilt."""
    prior = _CUSTOM_PRIOR * max(up[1], up[2], 0) ** 2
    if convention is None:
        return prior
    cosine = up @ convention
    return max(prior, (_CONVENTION_PRIOR if cosine > 0 else _INVERSION_PRIOR) * cosine**2)


def _score_evidence(evidence: VerticalEvidence, unit_m: float, height_weight: float) -> float:
    height_m = evidence.height * unit_m
    height_error = math.log(height_m / np.clip(height_m, *_TYPICAL_STOREY_BOUNDS_M))
    # Furniture has a top as well as sides. Lamps and rails on a ceiling cover almost no area.
    clutter = evidence.floor_clutter if evidence.low_surface_bias > 0 else evidence.ceiling_clutter
    bias = (
        np.clip(min(abs(evidence.low_surface_bias), 2 * clutter), *_BIAS_BOUNDS) - _BIAS_BOUNDS[0]
    )
    return (
        _FLOOR_WEIGHT * math.log(evidence.floor_fraction + 0.02)
        + _FLATNESS_WEIGHT * evidence.flatness
        + _ALIGNMENT_WEIGHT * evidence.alignment
        - height_weight * abs(np.clip(height_error, *_HEIGHT_ERROR_BOUNDS))
        + _CLUTTER_WEIGHT * (evidence.floor_clutter - evidence.ceiling_clutter)
        + _BIAS_WEIGHT * math.copysign(bias, evidence.low_surface_bias)
    )
