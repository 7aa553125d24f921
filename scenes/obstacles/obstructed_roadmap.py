"""A roadmap whose routes avoid stationary figures."""

import math

import numpy as np
import scipy
import shapely

from scenes.jit import compile_kernel
from scenes.navmesh.roadmap import MAX_CLEARANCE_M, Roadmap, compute_cost_rate
from scenes.navmesh.surface import get_distance_xz, get_point, lerp_points
from scenes.obstacles.figures import POSE, SHAPE, compute_gaps_m, compute_nearest_distance_m
from scenes.robot.frames import to_world

_MIN_GAP_M, _SAMPLE_SPACING_M = 0.03, 0.05
_RING_SPACING_M = 0.08


class ObstructedRoadmap(Roadmap):
    """`roadmap` for a robot of `radius_m` among `figures`. `walls` includes their outlines."""

    def __init__(self, roadmap: Roadmap, figures: np.ndarray, radius_m: float) -> None:
        vars(self).update(vars(roadmap))
        graph, gaps_m = self._graph, compute_gaps_m(figures, self._points, radius_m)
        links = graph.data.copy(), graph.indices, graph.indptr
        _raise_link_costs(self._points, gaps_m, figures, radius_m, *links)
        self._graph = scipy.sparse.csr_matrix(links, graph.shape)
        outlines = [_create_outlines(figure, radius_m) for figure in figures]
        self.walls = np.concatenate([self.navmesh.walls, *outlines])


def _create_outlines(figure: np.ndarray, robot_radius_m: float) -> np.ndarray:
    """Return (W, 2, 3) concentric rings, so that no point inside `figure` has wall clearance."""
    (half_width_m, half_depth_m, radius_m), pose = figure[SHAPE], figure[POSE]
    signs = (1, 1), (1, -1), (-1, -1), (-1, 1)
    corners = [to_world(pose, (a * half_depth_m, b * half_width_m, 0))[::2] for a, b in signs]
    core, min_offset_m = shapely.MultiPoint(corners).convex_hull, -min(half_width_m, half_depth_m)
    segments = []
    for offset_m in np.arange(radius_m + robot_radius_m, min_offset_m, -_RING_SPACING_M):
        ring = shapely.get_coordinates(core.buffer(offset_m, quad_segs=4))
        points = np.insert(ring, 1, pose[1], axis=1)
        segments.append(np.stack([points[:-1], points[1:]], 1))
    return np.concatenate(segments)


@compile_kernel
def _raise_link_costs(
    points: np.ndarray,
    gaps_m: np.ndarray,
    figures: np.ndarray,
    radius_m: float,
    costs: np.ndarray,
    targets: np.ndarray,
    starts: np.ndarray,
) -> None:
    for node in range(len(points)):
        for link in range(starts[node], starts[node + 1]):
            a, b = get_point(points, node), get_point(points, targets[link])
            length_m, gap_m = get_distance_xz(a, b), MAX_CLEARANCE_M
            if gaps_m[node] - length_m >= gap_m:
                continue
            count = int(length_m / _SAMPLE_SPACING_M) + 1
            for index in range(count + 1):
                point = lerp_points(a, b, index / count)
                gap_m = min(gap_m, compute_nearest_distance_m(figures, point) - radius_m)
            rate = compute_cost_rate(gap_m) if gap_m >= _MIN_GAP_M else math.inf
            costs[link] = max(costs[link], (length_m + 1e-6) * rate)
