"""Furniture that stood beside a path when it was recorded, and now obstructs it."""

import functools
import math

import numpy as np
import scipy

from scenes.geometry import intersect_segments
from scenes.navmesh.roadmap import Roadmap
from scenes.obstacles.figures import (
    COLUMN_COUNT,
    HALF_DEPTH,
    HALF_WIDTH,
    MODEL,
    POSE,
    compute_gaps_m,
    get_floor_gap_m,
)
from scenes.obstacles.models import FURNITURE_MODEL_COUNT, PERSON_MODEL_COUNT, get_models
from scenes.obstacles.obstacle_set import PASSAGE_M, ObstacleSet, resample_path
from scenes.robot.frames import to_world
from scenes.scene import Scene

MAX_FURNITURE_COUNT = FURNITURE_MODEL_COUNT
_ATTEMPTS_PER_PIECE, _OLD_POSITION_ATTEMPTS = 150, 30
_MAX_PATH_OFFSET_M = 0.6  # of a piece's new centre
_MIN_MOVE_M, _MAX_MOVE_M = 0.8, 3.0
_DETOUR_RADIUS_M = 2.0
_PATH_SPACING_M = 0.1
_MAX_OBSTRUCTED_M = 2.5  # along the path; a longer section could be a whole loop of a route
_ENDPOINT_GAP_M = 0.6  # at the path's start and goal
_PIECE_GAP_M = 0.6  # from a piece's centre to another's outline
_FLOOR_TOLERANCE_M = 0.1


def place_moved_furniture(scene: Scene, path: np.ndarray, count: int, seed: int) -> ObstacleSet:
    """Return `count` pieces on the (N, 3) `path`, or as many as leave room for a detour."""
    placer, rng = _get_placer(scene), np.random.default_rng(seed)
    nodes = placer.find_path_nodes(path)
    new, old = np.zeros((0, COLUMN_COUNT)), np.zeros((0, COLUMN_COUNT))
    for _ in range(_ATTEMPTS_PER_PIECE * count):
        if len(new) == count:
            break
        model = PERSON_MODEL_COUNT + int(rng.integers(FURNITURE_MODEL_COUNT))
        figure = placer.sample_new_figure(rng, model, nodes, new)
        if figure is not None:
            old_figure = placer.sample_old_figure(rng, figure, nodes, old)
            if old_figure is not None:
                new, old = np.vstack([new, figure]), np.vstack([old, old_figure])
    return ObstacleSet(new, old, scene.robot.radius_m)


class _FurniturePlacer(Roadmap):
    """Tests positions against the scene's geometry, and detours against its roadmap."""

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene.navmesh)
        self._scene, self._radius_m = scene, float(scene.robot.radius_m)
        self._tree = scipy.spatial.cKDTree(self._points)

    def find_path_nodes(self, path: np.ndarray) -> np.ndarray:
        return self._tree.query(resample_path(path, _PATH_SPACING_M))[1]

    def sample_new_figure(
        self, rng: np.random.Generator, model: int, path_nodes: np.ndarray, others: np.ndarray
    ) -> np.ndarray | None:
        """Return a figure that a robot on the path would hit, or None if this sample is invalid."""
        path = self._points[path_nodes]
        figure = self._sample_figure(rng, model, rng.choice(path), _MAX_PATH_OFFSET_M)
        gaps_m = compute_gaps_m(figure[None], path, self._radius_m)
        is_valid = (
            gaps_m.min() < 0
            and min(gaps_m[0], gaps_m[-1]) >= _ENDPOINT_GAP_M
            and self._has_room(figure, others)
            and self._has_detours(np.vstack([others, figure]), path_nodes)
        )
        return figure if is_valid else None

    def sample_old_figure(
        self, rng: np.random.Generator, new: np.ndarray, path_nodes: np.ndarray, others: np.ndarray
    ) -> np.ndarray | None:
        """Return the figure `new` at a position in sight of it and clear of the path, or None."""
        for _ in range(_OLD_POSITION_ATTEMPTS):
            figure = self._sample_figure(rng, int(new[MODEL]), new[:3], _MAX_MOVE_M)
            if (
                math.dist(figure[:3], new[:3]) >= _MIN_MOVE_M
                and compute_gaps_m(figure[None], self._points[path_nodes], self._radius_m).min()
                > 0.1
                and self._scene.has_line_of_sight(figure, new)
                and self._has_room(figure, others)
            ):
                return figure
        return None

    def _sample_figure(
        self, rng: np.random.Generator, model: int, centre: np.ndarray, radius_m: float
    ) -> np.ndarray:
        figure = np.zeros(COLUMN_COUNT)
        node = rng.choice(self._tree.query_ball_point(centre, radius_m, return_sorted=True))
        figure[POSE], figure[MODEL] = (*self._points[node], rng.uniform(-math.pi, math.pi)), model
        figure[HALF_WIDTH], _, figure[HALF_DEPTH] = get_models().extents_m[model]
        return figure

    def _has_room(self, figure: np.ndarray, others: np.ndarray) -> bool:
        """Return whether `figure` stands on level floor, clear of the scene and of `others`."""
        if compute_gaps_m(others, figure[None], 0.0)[0] < _PIECE_GAP_M:
            return False
        signs, geometry = [(1, 1), (1, -1), (-1, -1), (-1, 1)], self._scene.geometry
        offsets_m = np.multiply(signs, (figure[HALF_DEPTH], figure[HALF_WIDTH])).tolist()
        corners = np.array([to_world(figure[POSE], (a, b, 0))[:3] for a, b in offsets_m])
        corners[:, 1] -= get_floor_gap_m(self._scene)
        margin = np.array([0, _FLOOR_TOLERANCE_M, 0])
        if np.isinf(intersect_segments(geometry, corners + margin, corners - margin)).any():
            return False
        # Segments between all pairs of these points cover the sides and the interior.
        heights_m = np.linspace(
            _FLOOR_TOLERANCE_M, get_models().extents_m[int(figure[MODEL]), 1], 3
        )
        points = (corners + np.outer(heights_m, [0, 1, 0])[:, None]).reshape(-1, 3)
        starts, ends = np.triu_indices(len(points), 1)
        return bool(np.isinf(intersect_segments(geometry, points[starts], points[ends])).all())

    def _has_detours(self, figures: np.ndarray, path_nodes: np.ndarray) -> bool:
        """Return whether a robot can bypass, nearby, each section that `figures` obstruct."""
        gaps_m = compute_gaps_m(figures, self._points[path_nodes], self._radius_m)
        free_indices = np.flatnonzero(gaps_m >= PASSAGE_M)
        if np.diff(free_indices).max() * _PATH_SPACING_M > _MAX_OBSTRUCTED_M:
            return False
        for index in np.flatnonzero(np.diff(free_indices) > 1):
            ends = path_nodes[free_indices[index : index + 2]]
            a, b = self._points[ends]
            radius_m = max(_DETOUR_RADIUS_M, math.dist(a, b))
            nodes = np.array(self._tree.query_ball_point((a + b) / 2, radius_m, return_sorted=True))
            nodes = nodes[compute_gaps_m(figures, self._points[nodes], self._radius_m) >= PASSAGE_M]
            links, points = self._graph[nodes][:, nodes].tocoo(), self._points[nodes]
            lengths_m = np.linalg.norm(points[links.row] - points[links.col], axis=1)
            links.data *= lengths_m <= 2 * PASSAGE_M  # a longer link could cross a figure
            links.eliminate_zeros()
            labels = scipy.sparse.csgraph.connected_components(links)[1]
            if np.ptp(labels[np.searchsorted(nodes, ends)]):
                return False
        return True


_get_placer = functools.lru_cache(1)(_FurniturePlacer)  # a worker stays in one scene for many units
