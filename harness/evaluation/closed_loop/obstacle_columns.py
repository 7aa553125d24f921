"""The trace columns of an episode that has people or moved furniture."""

import math
from typing import Any

import numpy as np

from harness.task.episode_state import EpisodeState
from scenes.obstacles.figures import POSE, SHAPE, compute_gaps_m
from scenes.robot.frames import to_world

_BEARINGS_DEG = np.arange(-180, 180)


def build_obstacle_columns(state: EpisodeState) -> dict[str, Any]:
    """Return the obstacles' tracks and metrics, or nothing if the episode has no obstacles."""
    if not (obstacles := state.obstacles):
        return {}
    ticks = state.step_tick_indices if obstacles.kind == "person" else [0]
    closest_m = obstacles.closest_person_m
    return {
        "obstacle_count": len(obstacles.figures),
        "closest_person_m": closest_m if math.isfinite(closest_m) else None,
        "obstacle_poses": [state.tick_figures[tick][:, POSE].ravel().tolist() for tick in ticks],
        "obstacle_shapes": obstacles.figures[:, SHAPE].tolist(),
    }


def measure_obstacle_contact(state: EpisodeState) -> dict[str, Any]:
    """Return the contact columns of an episode whose last tick drove into an obstacle."""
    robot, bearings_rad = state.simulator.robot, np.radians(_BEARINGS_DEG)
    offsets_m = robot.radius_m * np.column_stack([np.cos(bearings_rad), np.sin(bearings_rad)])
    rim = np.array([to_world(state.pose, (ahead, left, 0))[:3] for ahead, left in offsets_m])
    index = compute_gaps_m(state.tick_figures[-2], rim, 0.0).argmin()  # people move after the robot
    return {
        "obstacle": state.contact_object,
        "contact_bearing_deg": float(_BEARINGS_DEG[index]),
        "contact_point": (rim[index] + [0, robot.height_m / 2, 0]).round(3).tolist(),
    }
