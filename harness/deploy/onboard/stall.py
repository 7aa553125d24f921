"""Detects a base whose odometry does not follow its commands: blocked, frozen or reversed."""

from __future__ import annotations

from collections import deque

import numpy as np

from scenes.robot.frames import PlanarPose, get_relative_pose

# (duration in s, minimum expected metres, minimum expected radians). The long window covers
# commands that are too slow to reach the short one's minimums.
_WINDOWS = ((1.5, 0.05, 0.2), (5.0, 0.1, 0.5))
_MIN_PROGRESS_RATIO = 0.2
_REVERSED_MINIMUM_FACTOR = 3
_AXES = (("travel", "m"), ("rotation", "rad"))


class StallDetector:
    """Compares odometry with a model of the slowest acceptable base, for one drive.

    The model has a dead time and a first-order lag, each of `base_lag_s`.
    """

    def __init__(self, base_lag_s: float, pose: PlanarPose, now_s: float) -> None:
        self._base_lag_s, self._pose = base_lag_s, pose
        # Rows of time, the commanded (m, rad) since the previous row, and the measured totals.
        self._samples = deque([(now_s, 0.0, 0.0, 0.0, 0.0)])

    def add_sample(self, command: tuple[float, float], pose: PlanarPose, now_s: float) -> None:
        previous_s, _, _, travel_m, rotation_rad = self._samples[-1]
        forward_m, _, turn_rad = get_relative_pose(self._pose, pose)
        commanded_m, commanded_rad = (rate * (now_s - previous_s) for rate in command)
        self._samples.append(
            (now_s, commanded_m, commanded_rad, travel_m + forward_m, rotation_rad + turn_rad)
        )
        self._pose = pose
        while self._samples[0][0] < now_s - _WINDOWS[-1][0]:
            self._samples.popleft()

    def find_fault(self) -> str | None:
        samples = np.array(self._samples)
        for duration_s, *minimums in _WINDOWS:
            window = samples[samples[:, 0] >= samples[-1, 0] - duration_s]
            # The model starts at rest: a fast base has already obeyed the earlier commands.
            ages = (window[:, :1] - window[:, 0]) / self._base_lag_s
            window[:, 1:3] = (1 - np.exp(-np.maximum(ages - 1, 0))) @ window[:, 1:3]
            # The range is used because the net motion of an oscillating command is zero.
            ranges, net = np.ptp(window, axis=0), window[-1] - window[0]
            for axis, (name, unit) in enumerate(_AXES):
                expected, measured = ranges[1 + axis], ranges[3 + axis]
                if expected >= minimums[axis] and measured < _MIN_PROGRESS_RATIO * expected:
                    return (
                        f"stall: odometry shows {measured:.2f} {unit} of {name} where "
                        f"{expected:.2f} was commanded. The base is blocked, or its odometry is "
                        "frozen"
                    )
                if (
                    abs(net[1 + axis]) >= _REVERSED_MINIMUM_FACTOR * minimums[axis]
                    and net[3 + axis] / net[1 + axis] < -0.5
                    and abs(net[1 + axis]) > 0.99 * expected
                    and abs(net[3 + axis]) > 0.95 * measured
                ):
                    return f"stall: odometry shows {name} opposite to the command. Check its sign"
        return None
