"""Detects wheel slip: odometry reports motion that the camera's views do not show."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from harness.deploy.onboard.alignment import ViewAligner
from scenes.robot.frames import PlanarPose, get_relative_pose
from scenes.robot.profiles import Robot

_FRAME_INTERVAL_S = 0.12
_HISTORY_S = 10.0
_BASELINE_S = 0.75  # between compared frames; longer if the robot has moved too little
_MIN_DISTANCE_M, _MIN_TURN_RAD = 0.04, math.radians(15)
_MAX_TURN_RAD = math.radians(35)  # beyond this, two views overlap too little

_NOISE_RESIDUAL, _LOW_LIGHT_NOISE_RESIDUAL = 0.45, 1.5  # upper bounds of sensor noise
_MAX_NOISE_RATIO = 1.25
_MAX_UNTURNED_RESIDUAL_RATIO = 0.3
# Two views from one position have a residual below these ratios to its prediction and the contrast.
_MAX_RESIDUAL_RATIO, _MAX_CONTRAST_RATIO = 0.7, 0.3
_CONFIRMATION_S = 0.25
# A featureless view is unchanged whether or not the robot moves, so it gets a longer timeout.
_FEATURELESS_CONFIRMATION_S = 0.75


class _Frame(NamedTuple):
    time_s: float
    pose: PlanarPose
    thumbnail: np.ndarray


class SlipDetector:
    """Holds the frames of one drive."""

    def __init__(self, robot: Robot, has_range_sensor: bool) -> None:
        """With a range sensor, a featureless view is no fault: that sensor sees a plain wall."""
        self._aligner, self._has_range_sensor = ViewAligner(robot), has_range_sensor
        self._frames: deque[_Frame] = deque(maxlen=round(_HISTORY_S / _FRAME_INTERVAL_S))
        self._stationary_since_s = self._unchanged_since_s = math.inf

    def is_frame_due(self, time_s: float) -> bool:
        return not self._frames or time_s - self._frames[-1].time_s >= _FRAME_INTERVAL_S

    def find_fault(self, view: np.ndarray, pose: PlanarPose, time_s: float) -> str | None:
        """Add `view`, captured at `time_s` and odometry `pose`, and return any stall reason."""
        frame = _Frame(time_s, pose, self._aligner.create_thumbnail(view))
        reference = self._find_reference(frame)
        self._frames.append(frame)
        stationary, unchanged = self._check_pair(reference, frame) if reference else (False, False)
        self._stationary_since_s = min(self._stationary_since_s, time_s) if stationary else math.inf
        self._unchanged_since_s = min(self._unchanged_since_s, time_s) if unchanged else math.inf
        if time_s - self._stationary_since_s >= _CONFIRMATION_S:
            return "stall: odometry shows motion and the camera shows none. The wheels are slipping"
        if time_s - self._unchanged_since_s >= _FEATURELESS_CONFIRMATION_S:
            return (
                "stall: odometry shows travel and the view does not change. The robot is facing "
                "a featureless wall, or the camera is covered"
            )
        return None

    def _find_reference(self, frame: _Frame) -> _Frame | None:
        """Return an earlier frame that overlaps `frame` and is far enough away by odometry."""
        reference = None
        for candidate in reversed(self._frames):
            distance_m, turn_rad = _measure_motion(candidate, frame)
            if abs(turn_rad) > _MAX_TURN_RAD:
                return reference
            if distance_m >= _MIN_DISTANCE_M or abs(turn_rad) >= _MIN_TURN_RAD:
                reference = candidate
                if frame.time_s - candidate.time_s >= _BASELINE_S:
                    return reference
        return None

    def _check_pair(self, reference: _Frame, frame: _Frame) -> tuple[bool, bool]:
        """Return whether the views contradict odometry, and whether they differ only by noise."""
        distance_m, turn_rad = _measure_motion(reference, frame)
        aligner, thumbnails = self._aligner, (reference.thumbnail, frame.thumbnail)
        residual = aligner.measure_residual(*thumbnails, turn_rad)
        if abs(turn_rad) >= _MIN_TURN_RAD and residual > _LOW_LIGHT_NOISE_RESIDUAL:
            residual_without_turn = aligner.measure_residual(*thumbnails, 0.0)
            if residual_without_turn < _MAX_UNTURNED_RESIDUAL_RATIO * residual:
                return True, False
        if distance_m < _MIN_DISTANCE_M:
            return False, False
        stationary = False
        if residual < _MAX_CONTRAST_RATIO * aligner.measure_contrast(frame.thumbnail, turn_rad):
            expected = aligner.predict_residual(frame.thumbnail, turn_rad, distance_m)
            stationary = expected > _NOISE_RESIDUAL and residual < _MAX_RESIDUAL_RATIO * expected
        return stationary, not self._has_range_sensor and self._is_noise(residual)

    def _is_noise(self, residual: float) -> bool:
        """Noise, unlike motion, leaves the same residual between the last two frames."""
        if _NOISE_RESIDUAL <= residual < _LOW_LIGHT_NOISE_RESIDUAL:
            previous, frame = self._frames[-2], self._frames[-1]
            turn_rad = _measure_motion(previous, frame)[1]
            noise = self._aligner.measure_residual(previous.thumbnail, frame.thumbnail, turn_rad)
            return residual < _MAX_NOISE_RATIO * noise
        return residual < _NOISE_RESIDUAL


def _measure_motion(earlier: _Frame, later: _Frame) -> tuple[float, float]:
    """Return the distance in metres and the left turn in radians, by odometry."""
    forward_m, left_m, turn_rad = get_relative_pose(earlier.pose, later.pose)
    return math.hypot(forward_m, left_m), turn_rad
