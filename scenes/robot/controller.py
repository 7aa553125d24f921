"""The waypoint-tracking controller: converts a chunk to (speed, turn rate) at every tick.

The robot interprets these functions and the simulator compiles them, so they must stay within the
subset of Python that numba supports.
"""

from __future__ import annotations

import math
from typing import Tuple

import numpy as np

from scenes.robot import frames
from scenes.robot.frames import PlanarPose
from scenes.robot.profiles import TICK_S, Robot

SpeedLimits = Tuple[float, float]  # m/s and rad/s

# A lateral error of this size is corrected at 45 degrees.
_STEERING_LENGTH_M = 0.1


class Controller:
    """Tracks a reference pose that moves along the chunk as fast as the robot's limits allow.

    Progress is therefore independent of waypoint spacing. The robot stops at the last waypoint.
    """

    def __init__(self, waypoints: np.ndarray, robot: Robot) -> None:
        self._waypoints, self._limits = np.array(waypoints, np.float64), get_speed_limits(robot)

    def compute_velocity(self, pose: PlanarPose, elapsed_s: float) -> tuple[float, float]:
        """Return (m/s, rad/s) for the next tick. Both arguments count from the chunk's start."""
        return compute_velocity(self._waypoints, self._limits, pose, elapsed_s)


def get_speed_limits(robot: Robot) -> SpeedLimits:
    return float(robot.max_speed_m_s), robot.max_turn_rad_s


def compute_velocity(
    waypoints: np.ndarray, limits: SpeedLimits, pose: PlanarPose, elapsed_s: float
) -> tuple[float, float]:
    """Return (m/s, rad/s) for the next tick. `pose` and `elapsed_s` are chunk-relative."""
    reference = _compute_reference_pose(waypoints, limits, elapsed_s + TICK_S)
    forward_m, left_m, turn_rad = frames.get_relative_pose(pose, reference)
    # An arc's chord points along half its turn; only the offset from that line is an error.
    cos, sin = math.cos(turn_rad / 2), math.sin(turn_rad / 2)
    along_m, across_m = cos * forward_m + sin * left_m, cos * left_m - sin * forward_m
    along_m /= frames.compute_chord_ratio(turn_rad)
    correction_rad = math.atan2(across_m, _STEERING_LENGTH_M)
    turn_rad += correction_rad if along_m > -abs(across_m) else -correction_rad
    return (
        _clamp_magnitude(along_m / TICK_S, limits[0]),
        _clamp_magnitude(turn_rad / TICK_S, limits[1]),
    )


def _compute_reference_pose(
    waypoints: np.ndarray, limits: SpeedLimits, time_s: float
) -> PlanarPose:
    pose = (0.0, 0.0, 0.0)
    for index in range(len(waypoints)):
        forward_m, left_m = float(waypoints[index, 0]), float(waypoints[index, 1])
        turn_rad = float(waypoints[index, 2])
        if abs(turn_rad) > math.pi:
            turn_rad = frames.wrap_angle(turn_rad)
        length_m = math.hypot(forward_m, left_m) / frames.compute_chord_ratio(turn_rad)
        duration_s = max(length_m / limits[0], abs(turn_rad) / limits[1])
        if time_s < duration_s:
            # A constant twist, which is an arc whenever the robot can track the segment.
            fraction = time_s / duration_s
            partial = frames.integrate_arc(fraction, fraction * turn_rad)
            full = frames.integrate_arc(1.0, turn_rad)
            offset = complex(forward_m, left_m) * complex(partial[0], partial[1])
            offset /= complex(full[0], full[1])
            return frames.compose_poses(pose, (offset.real, offset.imag, fraction * turn_rad))
        time_s -= duration_s
        pose = frames.compose_poses(pose, (forward_m, left_m, turn_rad))
    return pose


def _clamp_magnitude(value: float, bound: float) -> float:
    return max(-bound, min(bound, value))
