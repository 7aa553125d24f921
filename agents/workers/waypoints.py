"""Convert a model's path, in waypoint units in the robot frame, to pose increments."""

from __future__ import annotations

import math

import numpy as np

from scenes.robot.frames import get_relative_pose, wrap_angle

_MIN_MOTION_M = 0.01


def to_increments(path: np.ndarray, spacing_m: float) -> np.ndarray:
    """Return (H, 3) increments in m and rad for an (H, 2) or (H, 4) x, y, cos, sin `path`."""
    points = np.asarray(path[:, :2], np.float64) * spacing_m
    yaws = np.arctan2(path[:, 3], path[:, 2]) if path.shape[1] == 4 else _compute_headings(points)
    poses = [(0.0, 0.0, 0.0)] + [(x, y, float(yaw)) for (x, y), yaw in zip(points, yaws)]
    return np.array(list(map(get_relative_pose, poses, poses[1:])))


def _compute_headings(points: np.ndarray) -> np.ndarray:
    """Return the heading along `points`. Standing still or reversing does not flip it."""
    yaws, yaw = [], 0.0
    for dx, dy in np.gradient(np.vstack([(0.0, 0.0), points]), axis=0)[1:]:
        if math.hypot(dx, dy) >= _MIN_MOTION_M:
            yaw += wrap_angle(2 * (math.atan2(dy, dx) - yaw)) / 2
        yaws.append(yaw)
    return np.array(yaws)
