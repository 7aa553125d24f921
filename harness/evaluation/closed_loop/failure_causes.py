"""Measure the causes that reports/causes.py defines, from a finished episode's geometry."""

import math
from typing import Any, NamedTuple

import numpy as np

from harness.evaluation.closed_loop.contact_geometry import find_contact
from harness.evaluation.closed_loop.obstacle_columns import measure_obstacle_contact
from harness.rollout.loop import Rollout
from reports.causes import BEHIND_DEG
from scenes.geometry import intersect_segments
from scenes.robot.frames import compute_heading, to_body, wrap_angle
from scenes.robot.profiles import TICK_S


class _Camera(NamedTuple):
    height_m: float
    half_view: tuple[float, float]  # as Robot.half_view


def measure_causes(rollout: Rollout) -> dict[str, Any]:
    """Return the trace column `goal_seen`, and the contact columns of a failure in contact."""
    state, camera = rollout.state, _get_camera(rollout)
    columns = {"goal_seen": int(_was_goal_seen(rollout, camera))}
    if state.outcome == "success" or not state.batch:
        return columns
    is_in_contact = state.batch.states["has_tick_contact"][state.batch_index]
    return columns | _measure_contact(rollout, camera) if is_in_contact else columns


def _get_camera(rollout: Rollout) -> _Camera:
    """Return the camera of the agent's observations, which a stress condition may change."""
    robot, key, severity = rollout.simulator.robot, rollout.stress.key, rollout.stress.severity
    height_m, (width, height) = robot.camera_height_m, robot.half_view
    if severity and key == "field_of_view":
        scale = math.tan(math.radians(severity) / 2) / width
        width, height = scale * width, scale * height
    return _Camera(severity if severity and key == "camera_height" else height_m, (width, height))


def _was_goal_seen(rollout: Rollout, camera: _Camera) -> bool:
    state, episode = rollout.state, rollout.episode
    age_ticks = round(rollout.stress.latency_s / TICK_S)
    ticks = [state.step_tick_indices[index] - age_ticks for index in rollout.query_pose_indices]
    poses = np.array([state.tick_poses[max(tick, 0)] for tick in ticks]).reshape(-1, 4)
    lift = np.array([0, camera.height_m, 0])
    goals, subgoal = episode.goal_positions or [episode.goal[:3]], rollout.get_last_subgoal()
    for goal in np.array(goals if subgoal is None else [subgoal[:3]]):
        forward_m, left_m, _ = to_body(poses, np.append(goal, 0)).T
        offsets_m = np.abs([left_m, goal[1] - poses[:, 1]]).T
        starts = poses[(offsets_m <= np.outer(forward_m, camera.half_view)).all(1), :3] + lift
        ends = np.tile(goal + lift, (len(starts), 1))
        if (intersect_segments(rollout.simulator.scene.geometry, starts, ends) > 1).any():
            return True
    return False


def _measure_contact(rollout: Rollout, camera: _Camera) -> dict[str, Any]:
    if rollout.state.contact_object:
        return measure_obstacle_contact(rollout.state)
    scene, pose = rollout.simulator.scene, rollout.state.pose
    if rollout.state.contact_object:  # a person or moved furniture, which the mesh lacks
        return {}
    if (contact := find_contact(scene, pose, camera.height_m, camera.half_view[1])) is None:
        return {}
    bearing_rad = wrap_angle(compute_heading(pose, contact.point) - float(pose[3]))
    if not contact.has_obstacle:
        obstacle = "edge"
    elif abs(bearing_rad) > math.radians(BEHIND_DEG):
        obstacle = "behind"
    elif abs(bearing_rad) > math.atan(camera.half_view[0]):
        obstacle = "side"
    else:
        obstacle = "in_view" if contact.is_in_vertical_view else "blind_spot"
    return {
        "obstacle": obstacle,
        "contact_bearing_deg": round(math.degrees(bearing_rad), 1),
        "contact_point": contact.point.round(3).tolist(),
    }
