"""Measure a scene's free space along a candidate vertical by ray casting, in file units."""

from dataclasses import dataclass

import numpy as np

from scenes.geometry import build_geometry, intersect_segments
from scenes.levelling import SurfaceSamples, measure_alignment

_POINT_COUNT = 3000
_SLAB_COUNT = 16
_BIAS_PRIOR_COUNT = 50  # shrinks a mean of few samples towards 0
# In a building, a chord that hits nothing is outside the walls. Outdoors, most chords hit nothing.
_CLOSED_CHORD_FRACTIONS, _OPEN_CHORD_WEIGHTS = (0.2, 0.45), (1, 0.05)
_ALIGNMENT_BANDWIDTH_DEG = 15  # wide, so that a rough floor is not penalised
# Fractions of the storey height:
_PLANE_TOLERANCE = 0.03
_CLUTTER_BAND = 0.1, 0.45


@dataclass(frozen=True)
class VerticalEvidence:
    """What the scene looks like if `up` is the vertical. Fractions are of the free space."""

    up: np.ndarray
    height: float  # from the floor to the ceiling, or to the top of the model
    width: float  # of the whole model, across `up`
    floor_fraction: float  # with a surface below it
    ceiling_fraction: float  # with a surface above it
    flatness: float  # whose floor and ceiling are at their modal heights
    alignment: float  # the fraction of the surface that is horizontal or vertical
    floor_clutter: float  # with furniture below it
    ceiling_clutter: float  # with furniture above it
    low_surface_bias: float  # how far walls and furniture sides are below mid-height, per height


class FreeSpace:
    """Samples of the space inside (T, 3, 3) `triangles`, whose planes are normal to `axes`."""

    def __init__(self, triangles: np.ndarray, surface: SurfaceSamples, axes: np.ndarray) -> None:
        self._geometry, rng = build_geometry(triangles), np.random.default_rng(0)
        self._all_normals, self._axes = surface.normals, axes
        self._samples, self._normals = (array[:_POINT_COUNT].copy() for array in surface)
        self._diagonal = float(np.linalg.norm(np.ptp(self._samples, axis=0)))
        self._samples += self._normals * self._diagonal * 1e-5

        # A point along each chord, weighted by its length, samples the free space uniformly.
        chords = self._cast_rays(self._samples, self._normals)
        lengths = np.where(np.isfinite(chords), chords, self._measure_exit_distances())
        self._points = self._samples + self._normals * (lengths * rng.random(len(chords)))[:, None]
        closed_fraction = np.average(np.isfinite(chords), weights=lengths)
        open_weight = np.interp(closed_fraction, _CLOSED_CHORD_FRACTIONS, _OPEN_CHORD_WEIGHTS)
        weights = lengths * np.where(np.isfinite(chords), 1, open_weight)
        self._weights = weights / weights.sum()

    def _cast_rays(self, starts: np.ndarray, directions: np.ndarray) -> np.ndarray:
        ends = starts + directions * self._diagonal
        return intersect_segments(self._geometry, starts, ends) * self._diagonal

    def _get_bounds(self, axis: np.ndarray) -> np.ndarray:
        return np.quantile(self._samples @ axis, [0.002, 0.998])

    def _measure_exit_distances(self) -> np.ndarray:
        """Return the distance along each sample's normal to the model's oriented bounding box."""
        distances = np.full(len(self._samples), self._diagonal)
        for axis in self._axes:
            low, high = self._get_bounds(axis)
            cosines, coordinates = self._normals @ axis, self._samples @ axis
            gaps = np.where(cosines > 0, high - coordinates, coordinates - low)
            exits = gaps / np.maximum(np.abs(cosines), 1e-9)
            distances = np.where(np.abs(cosines) > 0.1, np.minimum(distances, exits), distances)
        return distances.clip(self._diagonal * 1e-4)

    def _find_endpoints(self, points: np.ndarray, up: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (2, N) heights at which rays down and up end, and whether they hit."""
        distances = np.array([self._cast_rays(points, sign * up) for sign in (-1, 1)])
        ends = (points @ up + distances * [[-1], [1]]).clip(*self._get_bounds(up))
        return ends, np.isfinite(distances)

    def measure_verticals(self, axis: np.ndarray) -> list[VerticalEvidence]:
        """Return the evidence for `axis` as the vertical, and for its opposite."""
        ends, is_hit = self._find_endpoints(self._points, axis)
        # This quantile ignores all but tall furniture.
        height = _compute_quantile(ends[1] - ends[0], self._weights, 0.6)
        height = max(height, self._diagonal * 1e-4)
        gaps = self._measure_gaps(ends, self._points @ axis, height)
        is_flat = np.abs(gaps) < _PLANE_TOLERANCE
        clutter = self._weights * ((gaps > _CLUTTER_BAND[0]) & (gaps < _CLUTTER_BAND[1]) & is_hit)
        across = self._samples - np.outer(self._samples @ axis, axis)
        radius = np.quantile(np.linalg.norm(across - np.median(across, 0), axis=1), 0.99)
        alignment = measure_alignment(axis, self._all_normals, _ALIGNMENT_BANDWIDTH_DEG)
        bias = self._measure_low_surface_bias(axis, height)
        return [
            VerticalEvidence(
                up=sign * axis + 0.0,
                height=height,
                width=2 * float(radius),
                floor_fraction=is_hit[floor] @ self._weights,
                ceiling_fraction=is_hit[ceiling] @ self._weights,
                flatness=np.mean(
                    [is_flat[floor] & is_hit[floor], is_flat[ceiling]] @ self._weights
                ),
                alignment=alignment,
                floor_clutter=clutter[floor].sum(),
                ceiling_clutter=clutter[ceiling].sum(),
                low_surface_bias=sign * bias,
            )
            for sign, floor, ceiling in ((1, 0, 1), (-1, 1, 0))
        ]

    def _measure_gaps(self, ends: np.ndarray, levels: np.ndarray, height: float) -> np.ndarray:
        """Return how far each ray ends from its storey's modal floor or ceiling, per `height`."""
        slabs = levels.argsort().argsort() * _SLAB_COUNT // len(levels)
        gaps = np.empty_like(ends)
        for slab in range(_SLAB_COUNT):
            is_member = slabs == slab
            for side, sign in enumerate((1, -1)):
                offsets = (ends[side, is_member] - ends[side, is_member, None]) / height
                mode = ((np.abs(offsets) < _PLANE_TOLERANCE) @ self._weights[is_member]).argmax()
                gaps[side, is_member] = sign * offsets[mode]
        return gaps

    def _measure_low_surface_bias(self, up: np.ndarray, height: float) -> float:
        is_vertical = np.abs(self._normals @ up) < 0.5
        points = (self._samples + self._normals * self._diagonal * 2e-3)[is_vertical]
        (low, high), is_hit = self._find_endpoints(points, up)
        is_inside = is_hit[0] | is_hit[1]
        is_inside &= high - low > 0.5 * height
        positions = (points @ up - low)[is_inside] / (high - low)[is_inside]
        return float((0.5 - positions.clip(0, 1)).sum() / (len(positions) + _BIAS_PRIOR_COUNT))


def _compute_quantile(values: np.ndarray, weights: np.ndarray, quantile: float) -> float:
    order = values.argsort()
    cumulative = weights[order].cumsum()
    return float(values[order[cumulative.searchsorted(quantile * cumulative[-1])]])
