"""A sequence of subgoals along the route to a goal, as a route follower would give them."""

import numpy as np

from scenes.navmesh.roadmap import RouteTree
from scenes.robot.frames import compute_heading

_LOOKAHEAD_RANGE_M, _SWITCH_RANGE_M = (1.0, 2.4), (0.5, 1.2)
_TANGENT_NODES = 2  # on each side of a subgoal, which give its heading
_MAX_STEPS = 16  # after which a subgoal is replaced even if it was not reached


class SubgoalSequence:
    """`pose` is the current subgoal, or `goal` once that is near."""

    def __init__(self, routes: RouteTree, goal: np.ndarray, rng: np.random.Generator) -> None:
        self._routes, self._goal, self._rng = routes, goal, rng
        self.pose, self._switch_m, self._step_count = goal, np.inf, _MAX_STEPS

    def advance(self, position: np.ndarray) -> bool:
        """Count one step at `position`, and return whether `pose` has changed."""
        self._step_count += 1
        is_near = np.linalg.norm(self.pose[:3] - position) < self._switch_m
        if self._step_count <= _MAX_STEPS and not is_near:
            return False
        previous, self.pose = self.pose, self._select_subgoal(position)
        self._switch_m, self._step_count = self._rng.uniform(*_SWITCH_RANGE_M), 0
        return self.pose is not previous

    def _select_subgoal(self, position: np.ndarray) -> np.ndarray:
        points, successors = self._routes.points, self._routes.successors
        nodes = [int(np.square(points - position).sum(1).argmin())]
        remaining_m, trailing_count = self._rng.uniform(*_LOOKAHEAD_RANGE_M), 0
        while trailing_count < _TANGENT_NODES:
            if successors[nodes[-1]] < 0:
                return self._goal
            trailing_count += remaining_m <= 0
            nodes.append(successors[nodes[-1]])
            remaining_m -= float(np.linalg.norm(points[nodes[-1]] - points[nodes[-2]]))
        tangent = points[nodes[-2 * _TANGENT_NODES - 1 :]]
        return np.append(tangent[-_TANGENT_NODES - 1], compute_heading(tangent[0], tangent[-1]))
