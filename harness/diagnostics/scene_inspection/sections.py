"""Planar sections and height maps of a scene, in the world frame."""

import numpy as np

from scenes.geometry import Geometry, intersect_segments
from scenes.navmesh.navmesh import Navmesh

_HEIGHT_MAP_PX = 400
_MAX_STOREY_COUNT = 4
_MIN_STOREY_SEPARATION_M = 1.8
_MIN_STOREY_FRACTION = 0.05  # of the floor area
_HEIGHT_BIN_M = 0.25


def slice_triangles(triangles: np.ndarray, axis: int, coordinate_m: float) -> np.ndarray:
    """Return the (N, 2, 3) segments in which `triangles` cross a plane normal to `axis`."""
    is_above = triangles[..., axis] > coordinate_m
    is_edge_cut = is_above != np.roll(is_above, -1, 1)
    rows, corners = np.nonzero(is_edge_cut)  # two edges of each triangle that is cut
    starts, ends = triangles[rows, corners], triangles[rows, (corners + 1) % 3]
    fractions = (coordinate_m - starts[:, axis]) / (ends - starts)[:, axis]
    return (starts + fractions[:, None] * (ends - starts)).reshape(-1, 2, 3)


def measure_surface_heights_m(geometry: Geometry, bounds_m: np.ndarray, top_m: float) -> np.ndarray:
    """Return a (z, x) grid of the height of the first surface below `top_m`, or NaN."""
    (low_m, high_m), centres = bounds_m, (np.arange(_HEIGHT_MAP_PX) + 0.5) / _HEIGHT_MAP_PX
    x, z = np.meshgrid(*(low_m[axis] + centres * (high_m - low_m)[axis] for axis in (0, 2)))
    starts = np.column_stack([x.ravel(), np.full(x.size, top_m), z.ravel()])
    drop_m = top_m - low_m[1] + 1
    fractions = intersect_segments(geometry, starts, starts - [0, drop_m, 0])
    return np.where(fractions < 1, top_m - fractions * drop_m, np.nan).reshape(x.shape)


def find_storey_heights_m(navmesh: Navmesh, floor_mask: np.ndarray) -> list[float]:
    """Return the ascending heights of the largest storeys among the polygons in `floor_mask`."""
    heights_m = navmesh.polygons.corners[floor_mask, :, 1].mean(1)
    areas_m2, storeys_m = navmesh.areas_m2[floor_mask].copy(), list[float]()
    min_area_m2 = _MIN_STOREY_FRACTION * areas_m2.sum()
    bins = ((heights_m - heights_m.min()) / _HEIGHT_BIN_M).astype(int)
    while areas_m2.sum() > min_area_m2 and len(storeys_m) < _MAX_STOREY_COUNT:
        weights = areas_m2 * (bins == np.bincount(bins, areas_m2).argmax())
        storeys_m.append(float(np.average(heights_m, weights=weights)))
        areas_m2[np.abs(heights_m - storeys_m[-1]) < _MIN_STOREY_SEPARATION_M] = 0
    return sorted(storeys_m)
