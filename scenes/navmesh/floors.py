"""Classify a navmesh by the scene geometry below and above it."""

import numpy as np

from scenes.geometry import Geometry, intersect_segments
from scenes.navmesh.navmesh import Navmesh

_MIN_FLOOR_M2, _MIN_INDOOR_M2 = 1.0, 10.0
_PROBE_COUNT, _GAP_PROBE_COUNT = 16, 128
_GAP_PROBE_SPAN_M = 0.1, -0.6  # above the navmesh
_FURNITURE_HEIGHT_M = 1.8


def _has_hit(geometry: Geometry, points: np.ndarray, start_m: float, end_m: float) -> np.ndarray:
    return intersect_segments(geometry, points + [0, start_m, 0], points + [0, end_m, 0]) < 1


def is_supported_by(navmesh: Navmesh, geometry: Geometry) -> bool:
    """Return whether `geometry` underlies most of `navmesh`. Habitat's float up to 0.3 m up."""
    centres = navmesh.polygons.corners.mean(1)
    return bool(
        navmesh.areas_m2 @ _has_hit(geometry, centres, 0.3, -0.6) > navmesh.areas_m2.sum() * 0.7
    )


def measure_floor_gap_m(navmesh: Navmesh, geometry: Geometry, polygon_mask: np.ndarray) -> float:
    """Return the median height of the masked polygons above the surface, or 0 if there is none."""
    if not polygon_mask.any():
        return 0.0
    points = navmesh.sample_points(np.random.default_rng(0), _GAP_PROBE_COUNT, polygon_mask)
    top_m, bottom_m = _GAP_PROBE_SPAN_M
    fractions = intersect_segments(geometry, points + [0, top_m, 0], points + [0, bottom_m, 0])
    gaps_m = fractions[fractions < 1] * (top_m - bottom_m) - top_m
    return float(np.median(gaps_m)) if len(gaps_m) else 0.0


def find_floor(navmesh: Navmesh, geometry: Geometry) -> np.ndarray:
    """Return a mask of the polygons that are floor, not roof or furniture."""
    rng, islands, bounds = (
        np.random.default_rng(0),
        navmesh.polygons.islands,
        navmesh.polygons.bounds,
    )
    areas_m2 = np.bincount(islands + 1, navmesh.areas_m2)[1:]
    floors: list[int] = []
    covered: list[int] = []
    for island in np.argsort(-areas_m2)[: (areas_m2 >= _MIN_FLOOR_M2).sum()]:
        points = navmesh.sample_points(rng, _PROBE_COUNT, islands == island)
        has_ceiling = _has_hit(geometry, points, 0.3, 50).mean() >= 0.5
        # An island is furniture if it lies slightly above a larger floor nearby.
        larger = bounds[np.isin(islands, floors)][:, None]
        gaps = np.maximum(larger[..., :3] - points, points - larger[..., 3:])
        rise_m = points[:, 1] - larger[..., 4]
        is_raised = (gaps[..., ::2].max(2) < 2) & (rise_m > 0.25) & (rise_m < _FURNITURE_HEIGHT_M)
        if not is_raised.any(0).all():
            floors.append(island)
            covered += [island] if has_ceiling else []
    if not covered:  # in a model with no ceilings, nothing is a roof
        return np.isin(islands, floors)
    is_covered = np.isin(islands, covered)
    if areas_m2[covered].sum() >= _MIN_INDOOR_M2:
        return is_covered
    # A shed or the space under a canopy must not exclude the open ground around it.
    roofs = islands[bounds[:, 1] > bounds[is_covered, 4].max() + _FURNITURE_HEIGHT_M]
    return is_covered | np.isin(islands, np.setdiff1d(floors, roofs))
