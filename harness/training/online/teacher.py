"""The teacher of search. It knows the map, but favours the goal only after the camera shows it.

It weights hypothetical goals by whether they have been seen, and descends a soft minimum of the
costs to them. Its labels therefore depend mostly on what the policy could know.
"""

import math
from typing import NamedTuple

import numpy as np

from harness.task.episodes import Episode
from harness.training.online import primitive_costs
from policies.mini.primitives import PIVOT_COUNT, create_primitives
from scenes.geometry import intersect_segments
from scenes.jit import compile_kernel
from scenes.navmesh.roadmap import STOREY_M, Roadmap, RouteTree
from scenes.scene import Scene

_AREA_PER_HYPOTHESIS_M2, _HYPOTHESIS_RANGE = 0.7, (16, 192)
_DETOUR_COST = 3.5  # justified by a factor of e in a hypothesis's weight
_PRIOR_BY_COST = ((9.0, 13.0, 24.0, 30.0), (1.0, 0.35, 0.25, 0.05))  # of the route from the start
_IN_SIGHT_RANGE_M = (1.5, 5.5)
_IN_SIGHT_PRIOR = 2.0
_IN_SIGHT_WEIGHT = 1.0  # of the unseen hypotheses in sight of the start, relative to all
_DECAY_BY_RANGE = ((1.0, 3.0, 6.0), (0.1, 0.45, 0.9))  # for each view of a hypothesis
_RECOVERY = 2e-4  # of a hypothesis's prior, in each step
_HIDDEN_WEIGHT, _SEEN_WEIGHT, _SEEN_DECAY = 0.002, 30.0, 0.9  # of the true goal
_RECOGNITION_M, _RECOGNITION_RAD = 5.5, math.radians(70)
_PIVOT_COST, _PIVOT_STEP_COST, _REVERSAL_COST, _SLOW_COST = 0.02, 0.045, 0.6, 0.03


class Labels(NamedTuple):
    costs: np.ndarray  # (PRIMITIVE_COUNT,)
    levels: np.ndarray  # (PRIMITIVE_COUNT,) CLEAR, CLOSE or CONTACT
    clearances_m: np.ndarray  # (PRIMITIVE_COUNT, CLEARANCE_SEGMENTS)
    explored_weight: float  # of the hypotheses that this view rules out; they start with 1


class SearchMap:
    """A scene's hypothetical goals, and the cost to each from every roadmap node."""

    def __init__(self, scene: Scene) -> None:
        self.roadmap = Roadmap(scene.navmesh)
        area_m2 = scene.navmesh.areas_m2[scene.floor_mask].sum()
        count = int(np.clip(area_m2 / _AREA_PER_HYPOTHESIS_M2, *_HYPOTHESIS_RANGE))
        rng = np.random.default_rng(0)
        self.hypotheses = scene.navmesh.sample_points(rng, count, scene.floor_mask)
        self.points = self.roadmap.compute_routes(self.hypotheses[0]).points
        trees = map(self.roadmap.compute_routes, self.hypotheses)
        self.affinities = np.stack(list(map(_compute_affinities, trees)), 1)


def _compute_affinities(routes: RouteTree) -> np.ndarray:
    return np.exp(-routes.costs / _DETOUR_COST).astype(np.float32)


class SearchTeacher:
    """Labels the steps of one episode, in order."""

    def __init__(self, scene: Scene, search_map: SearchMap, episode: Episode) -> None:
        self._map, self._robot = search_map, scene.robot
        start, goal, hypotheses = np.array(episode.start), episode.goal, search_map.hypotheses
        self._positions, self._goal_yaw = np.vstack([hypotheses, goal[:3]]), goal[3]
        self.routes = search_map.roadmap.compute_routes(goal)
        self._goal_affinities = _compute_affinities(self.routes)
        self.is_guided = False  # whether subgoals show the policy the route to the goal
        ranges_m = np.linalg.norm(hypotheses - start[:3], axis=1)
        eye = np.array([0, self._robot.camera_height_m, 0])
        eyes = np.tile(start[:3] + eye, (len(hypotheses), 1))
        in_sight = intersect_segments(scene.geometry, eyes, hypotheses + eye) > 1
        in_sight &= (ranges_m > _IN_SIGHT_RANGE_M[0]) & (ranges_m < _IN_SIGHT_RANGE_M[1])
        self._scan_weights = _IN_SIGHT_WEIGHT * in_sight / max(int(in_sight.sum()), 4)
        start_node = np.square(search_map.points - start[:3]).sum(1).argmin()
        start_costs = -_DETOUR_COST * np.log(search_map.affinities[start_node] + 1e-36)
        self._priors = np.interp(start_costs, *_PRIOR_BY_COST) * np.where(
            in_sight, _IN_SIGHT_PRIOR, 1
        )
        self._priors /= self._priors.sum()
        self._weights, self._seen_weight = self._priors.copy(), 0.0

        step_m, step_rad = self._robot.step_limits
        self._primitives = create_primitives(step_m, step_rad)
        pivots_rad, lengths_m = self._primitives[:, 0], self._primitives[:, 1]
        self._time_costs = _PIVOT_STEP_COST * np.abs(pivots_rad) / step_rad
        self._time_costs[:PIVOT_COUNT] += _PIVOT_COST
        self._time_costs += _SLOW_COST * (lengths_m < step_m)

    def label_step(self, pose: np.ndarray, horizon_m: np.ndarray, previous: int | None) -> Labels:
        """`horizon_m` is the view's middle row of depths, and `previous` the last primitive."""
        previous_weight = self._weights.sum()
        weights, goal_weight = self._update_weights(pose, horizon_m)
        search_map, step_m = self._map, self._robot.step_limits[0]
        nodes = primitive_costs.find_local_nodes(search_map.points, pose, step_m)
        affinities = search_map.affinities.take(nodes, 0) @ weights.astype(np.float32)
        affinities += goal_weight * self._goal_affinities.take(nodes) + 1e-36
        navmesh, costs_to_go = search_map.roadmap.navmesh, -_DETOUR_COST * np.log(affinities)
        local = navmesh.polygons, navmesh.walls, search_map.points.take(nodes, 0), costs_to_go
        costs, levels, clearances_m = primitive_costs.compute_primitive_costs(
            *local, pose, self._primitives, step_m
        )
        costs += self._time_costs
        if previous is not None:
            costs += _REVERSAL_COST * (self._primitives[:, 0] * self._primitives[previous, 0] < 0)
        clearances_m = clearances_m[:, primitive_costs.CLEARANCE_SEGMENTS]
        return Labels(costs, levels, clearances_m, previous_weight - self._weights.sum())

    def _update_weights(self, pose: np.ndarray, horizon_m: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the weights of the hypotheses and of the goal, after the view from `pose`."""
        if self.is_guided:
            return 0 * self._weights, 1.0
        half_width = self._robot.half_view[0]
        ranges_m = _measure_visible_ranges(self._positions, pose, horizon_m, half_width)
        self._weights *= np.interp(ranges_m[:-1], *_DECAY_BY_RANGE, right=1)
        self._weights += _RECOVERY * self._priors
        self._scan_weights *= np.isinf(ranges_m[:-1])
        self._seen_weight *= _SEEN_DECAY
        is_aligned = math.cos(pose[3] - self._goal_yaw) > math.cos(_RECOGNITION_RAD)
        if ranges_m[-1] < _RECOGNITION_M and is_aligned:
            self._seen_weight = _SEEN_WEIGHT
        weights = self._weights + self._scan_weights
        return weights, _HIDDEN_WEIGHT + self._seen_weight * float(weights.sum())


@compile_kernel
def _measure_visible_ranges(
    positions: np.ndarray, pose: np.ndarray, horizon_m: np.ndarray, half_width: float
) -> np.ndarray:
    """Return the range to each position that is in view or beside the robot, and otherwise inf."""
    ranges_m, cos, sin = np.full(len(positions), np.inf), math.cos(pose[3]), math.sin(pose[3])
    for index in range(len(positions)):
        x, y, z = positions[index] - pose[:3]
        forward_m, left_m, range_m = -sin * x - cos * z, sin * z - cos * x, math.hypot(x, z)
        is_visible = range_m < 0.6
        if abs(left_m) < half_width * forward_m:
            depth_m = horizon_m[int((1 - left_m / forward_m / half_width) / 2 * len(horizon_m))]
            is_visible |= depth_m == 0 or depth_m > forward_m
        if is_visible and abs(y) < STOREY_M:
            ranges_m[index] = range_m
    return ranges_m
