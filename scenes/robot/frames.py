"""Poses, and the one conversion between the world frame and the body frame.

World pose: (x, y, z, yaw). +Y is up, yaw 0 faces -Z, positive yaw turns left.
Planar pose: (forward, left, yaw), relative to some other pose. Agents see only these.
"""

from __future__ import annotations

import math
from typing import Sequence, Tuple, TypeVar

import numpy as np

PlanarPose = Tuple[float, float, float]
Angle = TypeVar("Angle", float, np.ndarray)


def wrap_angle(angle_rad: Angle) -> Angle:
    """Return the equivalent angle in [-pi, pi)."""
    return (angle_rad + math.pi) % (2 * math.pi) - math.pi


def compose_poses(base: PlanarPose, increment: PlanarPose) -> PlanarPose:
    """Return the pose reached by applying `increment` to `base`. Yaw is not wrapped."""
    cos, sin = math.cos(base[2]), math.sin(base[2])
    forward, left, yaw = increment
    return base[0] + cos * forward - sin * left, base[1] + sin * forward + cos * left, base[2] + yaw


def get_relative_pose(base: PlanarPose, other: PlanarPose) -> PlanarPose:
    """Return the increment that takes `base` to `other`."""
    cos, sin = math.cos(base[2]), math.sin(base[2])
    dx, dy = other[0] - base[0], other[1] - base[1]
    return cos * dx + sin * dy, cos * dy - sin * dx, wrap_angle(other[2] - base[2])


def compute_chord_ratio(turn_rad: float) -> float:
    """Return the chord length of an arc divided by its arc length."""
    return math.sin(turn_rad / 2) / (turn_rad / 2) if abs(turn_rad) > 1e-9 else 1.0


def integrate_arc(length_m: float, turn_rad: float) -> PlanarPose:
    """Return the increment driven at a constant speed and turn rate."""
    half, chord_m = turn_rad / 2, length_m * compute_chord_ratio(turn_rad)
    return chord_m * math.cos(half), chord_m * math.sin(half), turn_rad


def to_body(origin: np.ndarray, pose: np.ndarray) -> np.ndarray:
    """Return world poses (..., 4) as planar poses (..., 3) relative to world poses `origin`."""
    cos, sin = np.cos(origin[..., 3]), np.sin(origin[..., 3])
    offset = pose - origin
    dx, dz = offset[..., 0], offset[..., 2]
    return np.stack([-sin * dx - cos * dz, sin * dz - cos * dx, wrap_angle(offset[..., 3])], -1)


def to_planar(pose: np.ndarray) -> PlanarPose:
    """Return the world `pose` as a planar pose relative to the world's origin."""
    return -float(pose[2]), -float(pose[0]), float(pose[3])


def to_world(origin: np.ndarray, increment: PlanarPose) -> np.ndarray:
    """Return the world pose reached by applying `increment` to `origin`, at the same height."""
    forward, left, yaw = compose_poses(to_planar(origin), increment)
    return np.array([-left, origin[1], -forward, wrap_angle(yaw)])


def quaternion_to_yaw(rotation: Sequence[float]) -> float:
    """Return the world yaw of the forward axis after `rotation`, an (x, y, z, w) quaternion."""
    x, y, z, w = rotation
    return math.atan2(2 * (x * z + y * w), w * w + z * z - x * x - y * y)


def compute_heading(start: np.ndarray, end: np.ndarray) -> float:
    """Return the world yaw that points from position `start` to position `end`."""
    return math.atan2(start[0] - end[0], start[2] - end[2])
