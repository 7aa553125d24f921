"""People who walk between seeded destinations, and give way to the robot and to each other.

Their motion depends only on the scene, the seed and the robot's poses.
"""

import math
from typing import override

import numpy as np

from scenes.jit import compile_kernel
from scenes.navmesh.navmesh import Position, to_point
from scenes.navmesh.surface import (
    Point,
    get_point,
    set_point,
    snap_point,
)
from scenes.obstacles.figures import (
    COLUMN_COUNT,
    GAIT_AMPLITUDE,
    GAIT_PHASE,
    MODEL,
    RADIUS,
    YAW,
    compute_footprint_distance_m,
    compute_nearest_distance_m,
)
from scenes.obstacles.models import PERSON_MODEL_COUNT, PERSON_RADIUS_M
from scenes.obstacles.obstacle_set import ObstacleSet, resample_path
from scenes.obstacles.walk_graph import STOREY_WEIGHTS, WalkGraph, get_walk_graph
from scenes.obstacles.walking import (
    WALKER_DTYPE,
    advance_people,
    draw_integer,
    find_point_ahead,
    select_destination,
)
from scenes.scene import Scene

MAX_PERSON_COUNT = 40
_MIN_SPEED_M_S, _MAX_SPEED_M_S = 0.6, 1.2
_NEAR_PATH_M, _MIN_DESTINATIONS = 3.0, 8
_SPAWN_ROBOT_GAP_M, _SPAWN_PERSON_GAP_M, _SPAWN_COST = 1.0, 0.2, 4.0
_SPAWN_ATTEMPTS = 20_000


class Crowd(ObstacleSet):
    """`count` people near the robot's (N, 3) `path`, or as many as the scene has room for."""

    kind = "person"

    def __init__(self, scene: Scene, path: np.ndarray, count: int, seed: int) -> None:
        graph, robot, start = get_walk_graph(scene), scene.robot, to_point(path[0])
        island = scene.navmesh.polygons.islands[snap_point(scene.navmesh.polygons, start)[0]]
        self._graph, self._robot_position = graph, np.array(start)
        self._destinations = _find_near_destinations(graph, island, path, count)
        rng, figures = np.random.default_rng(seed), np.zeros((count, COLUMN_COUNT))
        figures[:, RADIUS] = PERSON_RADIUS_M
        figures[:, MODEL] = rng.permutation(PERSON_MODEL_COUNT)[:count]
        self._walkers = np.zeros(count, WALKER_DTYPE)
        self._walkers["random_state"] = rng.integers(2**63, size=count)
        arguments = self._destinations, self._walkers, figures, start, float(robot.radius_m)
        super().__init__(figures[: _spawn_people(graph, *arguments)], figures[:0], robot.radius_m)
        self.advance_ticks(self._robot_position, 0)

    @override
    def advance_ticks(self, robot_pose: np.ndarray, tick_count: int) -> None:
        self.figures = self.figures.copy()
        people = self._destinations, self._walkers, self.figures
        robot = robot_pose, self._robot_position, self._robot_radius_m
        self._gap_m = advance_people(self._graph, *people, *robot, tick_count)
        self.closest_person_m = min(self.closest_person_m, max(self._gap_m, 0.0))

    @override
    def select_subgoal(self, nodes: np.ndarray, first_index: int, position: np.ndarray) -> int:
        return first_index

    @override
    def find_contact_point(self, start: Position, end: Position) -> np.ndarray | None:
        if math.dist(start, end) < self._gap_m:  # most ticks then need no kernel call
            return None
        point = super().find_contact_point(start, end)
        if point is not None:
            self.closest_person_m = 0.0
        return point


def _find_near_destinations(
    graph: WalkGraph, island: int, path: np.ndarray, person_count: int
) -> np.ndarray:
    """Return the destinations near `path`, so that a large scene has as many encounters."""
    candidates = np.flatnonzero(graph.destination_islands == island)
    offsets_m = graph.points[graph.destination_nodes[candidates], None] - resample_path(path, 1.0)
    distances_m = np.linalg.norm(offsets_m * STOREY_WEIGHTS, axis=2).min(1)
    count = max((distances_m < _NEAR_PATH_M).sum(), _MIN_DESTINATIONS, 2 * person_count)
    return candidates[distances_m.argsort(kind="stable")[:count]]


@compile_kernel
def _spawn_people(
    graph: WalkGraph,
    destinations: np.ndarray,
    walkers: np.ndarray,
    figures: np.ndarray,
    robot_position: Point,
    robot_radius_m: float,
) -> int:
    """Initialise `walkers` and `figures` in mid-stride. Return the number that found room."""
    for index in range(len(walkers)):
        walker = walkers[index]
        for _ in range(_SPAWN_ATTEMPTS if len(destinations) else 0):
            walker.destination = destinations[draw_integer(walker, len(destinations))]
            walker.node = walker.previous_node = draw_integer(walker, len(graph.points))
            if graph.costs[walker.destination, walker.node] > _SPAWN_COST:
                continue
            point = get_point(graph.points, walker.node)
            set_point(figures, index, point)
            robot_m = compute_footprint_distance_m(figures, index, robot_position) - robot_radius_m
            person_m = compute_nearest_distance_m(figures[:index], point) - PERSON_RADIUS_M
            if robot_m >= _SPAWN_ROBOT_GAP_M and person_m >= _SPAWN_PERSON_GAP_M:
                break
        else:
            return index
        fraction = draw_integer(walker, 1001) / 1000
        walker.speed_m_s = _MIN_SPEED_M_S + fraction * (_MAX_SPEED_M_S - _MIN_SPEED_M_S)
        select_destination(graph, destinations, walker, point)
        ahead = find_point_ahead(graph, walker.destination, walker.node)
        figures[index, YAW] = math.atan2(point[0] - ahead[0], point[2] - ahead[2])
        figures[index, GAIT_PHASE] = draw_integer(walker, 628) / 100
        figures[index, GAIT_AMPLITUDE] = 1.0
    return len(walkers)
