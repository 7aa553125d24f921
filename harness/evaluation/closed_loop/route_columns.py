"""The trace columns of the route task."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from agents.core.subgoal_selection import MAX_LOOKAHEAD_M
from harness.rollout.loop import Rollout
from harness.task.routes import POSE_INTERVAL_M, RoutePath, compute_completion

_DEPARTURE_M = 2.0  # further from its progress, a robot may have driven back along the route


def build_route_columns(rollout: Rollout) -> dict[str, Any]:
    """Return the route columns of the finished `rollout`, or none if it has no route."""
    state, route = rollout.state, rollout.episode.route
    if not route:
        return {}
    progress_m, cross_track_m = state.progress_m or [0.0], state.cross_track_m or [0.0]
    steps_m = np.linalg.norm(np.diff(np.array(state.poses)[:, :3], axis=0), axis=1)
    weights = np.append(0, steps_m) + 1e-9  # per metre, so that waiting does not count
    indices = _list_subgoal_indices(rollout, route)
    is_success, collisions = state.outcome == "success", state.collision_count
    return {
        "route": route.node_poses.tolist(),
        "route_m": route.length_m,
        "completion": float(compute_completion(is_success, progress_m[-1], route.length_m)),
        "cross_track_m": float(np.average(cross_track_m, weights=weights)),
        "collisions": collisions,
        "distance_per_collision_m": state.path_m / collisions if collisions else math.inf,
        "progress_m": progress_m,
        "subgoal_indices": indices,
        "subgoal_errors_m": [
            None if index is None else _compute_subgoal_error_m(route, index, pose, position_m)
            for index, pose, position_m in zip(indices, state.poses, progress_m)
        ],
    }


def _list_subgoal_indices(rollout: Rollout, route: RoutePath) -> list[int | None]:
    """Return each step's subgoal. None where the agent reported no image of `route`."""
    indices: list[int | None] = [None] * (len(rollout.state.poses) - 1)
    if rollout.wrong_goal and rollout.wrong_goal.episode_id != rollout.episode.episode_id:
        return indices
    starts = rollout.query_pose_indices
    for start, end, decision in zip(starts, [*starts[1:], len(indices)], rollout.decisions):
        if decision.subgoal_index in range(len(route.node_indices)):
            indices[start:end] = [decision.subgoal_index] * (end - start)
    return indices


def _compute_subgoal_error_m(
    route: RoutePath, index: int, pose: Sequence[float] | np.ndarray, progress_m: float
) -> float:
    """Return the route distance by which image `index` is behind (negative) or too far ahead."""
    passed = route.points[: round(progress_m / POSE_INTERVAL_M) + 1]
    distances_m, rear_m = np.linalg.norm(passed - pose[:3], axis=1), progress_m
    if distances_m[-1] > _DEPARTURE_M:
        rear_m = float(distances_m.argmin()) * POSE_INTERVAL_M
    subgoal_m = float(route.node_indices[index]) * POSE_INTERVAL_M
    front_m = progress_m + route.spacing_m + MAX_LOOKAHEAD_M
    return min(subgoal_m - rear_m, 0) + max(subgoal_m - front_m, 0)
