"""Detect mirrored turns, which no frame name or motion reveals, by comparing with the images."""

import math

import numpy as np

from harness.deploy.onboard.alignment import ViewAligner
from scenes.robot.frames import wrap_angle
from scenes.robot.images import decode_image
from scenes.robot.profiles import Robot

_MIN_TURN_RAD = math.radians(2)
_MAX_TURN_RATIO = 0.3  # of the field of view
_MAX_STEP_M_PER_RAD = 5.0  # parallax hides a gentler turn
_MAX_RESIDUAL_RATIO = 0.8  # of the better direction's residual to the other's, for a vote
_MIN_CONTRAST = 1.0  # 8-bit levels
_PAIRS_PER_TRAJECTORY, _MAX_PAIRS = 24, 200
_MIN_VOTES, _MIN_MAJORITY = 5, 0.8


class TurnCheck:
    def __init__(self, robot: Robot) -> None:
        self._aligner = ViewAligner(robot)
        self._max_turn_rad = _MAX_TURN_RATIO * math.radians(robot.hfov_deg)
        self._pair_count = 0
        self.agreeing_count = self.mirrored_count = 0

    @property
    def is_mirrored(self) -> bool:
        vote_count = self.agreeing_count + self.mirrored_count
        return self.mirrored_count >= max(_MIN_VOTES, _MIN_MAJORITY * vote_count)

    def add_trajectory(self, poses: np.ndarray, jpegs: list[bytes]) -> None:
        """Vote on a sample of the consecutive frames between which the planar `poses` turn."""
        deltas = np.diff(poses, axis=0)
        turns_rad = wrap_angle(deltas[:, 2])
        min_turns_rad = np.maximum(np.hypot(*deltas[:, :2].T) / _MAX_STEP_M_PER_RAD, _MIN_TURN_RAD)
        is_usable = (np.abs(turns_rad) > min_turns_rad) & (np.abs(turns_rad) < self._max_turn_rad)
        frames = np.flatnonzero(is_usable)
        for frame in frames[:: len(frames) // _PAIRS_PER_TRAJECTORY + 1]:
            if self._pair_count == _MAX_PAIRS:
                return
            earlier, later = (
                self._aligner.create_thumbnail(decode_image(jpeg))
                for jpeg in jpegs[frame : frame + 2]
            )
            if self._aligner.measure_contrast(later, 0) < _MIN_CONTRAST:
                continue
            self._pair_count += 1
            agreeing, mirrored = (
                self._aligner.measure_residual(earlier, later, sign * turns_rad[frame])
                for sign in (1, -1)
            )
            self.agreeing_count += agreeing < _MAX_RESIDUAL_RATIO * mirrored
            self.mirrored_count += mirrored < _MAX_RESIDUAL_RATIO * agreeing
