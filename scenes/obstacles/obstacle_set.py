"""The obstacles of one episode, and the robot's contacts with them."""

import math

import numpy as np

from scenes.navmesh.navmesh import Position, to_point
from scenes.obstacles.figures import compute_gaps_m, find_contact_fraction

PASSAGE_M = 0.15  # a detour round furniture is at least this much wider than the robot
_REACHED_M = 0.6


def resample_path(path: np.ndarray, spacing_m: float) -> np.ndarray:
    """Return evenly spaced points along the (N, 3) `path`, at most `spacing_m` apart."""
    lengths_m = np.linalg.norm(np.diff(path, axis=0, prepend=path[:1]), axis=1).cumsum()
    samples_m = np.linspace(0, lengths_m[-1], int(lengths_m[-1] / spacing_m) + 2)
    return np.column_stack([np.interp(samples_m, lengths_m, values) for values in path.T])


class ObstacleSet:
    """Stationary `figures`. Goal and route images show `recorded_figures` instead."""

    kind = "furniture"

    def __init__(
        self, figures: np.ndarray, recorded_figures: np.ndarray, robot_radius_m: float
    ) -> None:
        self.figures, self.recorded_figures = figures, recorded_figures
        self._robot_radius_m = float(robot_radius_m)
        self.closest_person_m = math.inf  # the minimum gap between the outlines so far
        self._subgoal_index = 0

    def advance_ticks(self, robot_pose: np.ndarray, tick_count: int) -> None:
        """Advance time. If figures move, `figures` becomes a new array, so callers may keep it."""

    def select_subgoal(self, nodes: np.ndarray, first_index: int, position: np.ndarray) -> int:
        """Return the first of a route's `nodes` from `first_index` that no furniture obstructs.

        A detour may skip a loop of the route, which leaves `first_index` behind. The result
        therefore also advances when the robot's `position` reaches it.
        """
        is_reached = math.dist(position[:3], nodes[self._subgoal_index, :3]) < _REACHED_M
        index = max(first_index, min(self._subgoal_index + is_reached, len(nodes) - 1))
        is_free = compute_gaps_m(self.figures, nodes, self._robot_radius_m) >= PASSAGE_M
        self._subgoal_index = index + int(is_free[index:].argmax())
        return self._subgoal_index

    def find_contact_point(self, start: Position, end: Position) -> np.ndarray | None:
        """Return where a robot that moves from `start` to `end` drives into a figure, or None."""
        points = to_point(start), to_point(end)
        fraction = find_contact_fraction(self.figures, *points, self._robot_radius_m)
        return start + fraction * np.subtract(end, start) if fraction <= 1 else None
