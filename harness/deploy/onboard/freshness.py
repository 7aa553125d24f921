"""Estimates a sensor message's capture time, and rejects the repeats of a frozen driver."""

from __future__ import annotations

import math
import zlib
from collections import deque
from typing import Any

from harness.deploy.onboard.bases import OdometryBase
from harness.deploy.onboard.bus import Bus, get_stamp_s
from scenes.robot.frames import get_relative_pose

_CHECKSUM_COUNT = 32  # a frozen driver may cycle through several buffers
_MIN_DISTANCE_M, _MIN_TURN_RAD = 0.01, math.radians(1)


class FreshnessTracker:
    def __init__(self, bus: Bus, base: OdometryBase) -> None:
        self._bus, self._base = bus, base
        self._checksums: deque[int] = deque(maxlen=_CHECKSUM_COUNT)
        self._change_pose = base.pose
        self._last_stamp_s, self._min_lag_s = 0.0, math.inf

    def reset_clock_offset(self) -> None:
        """Call between drives, when the sensor's clock may be set or its driver restarted."""
        self._min_lag_s = math.inf

    def get_capture_time_s(self, message: Any, payload: Any) -> float | None:
        """Return the capture time on the bus's clock, or None if `message` is a repeat.

        `payload` is the buffer of measurements, or None if they may be constant during motion.
        """
        now_s, message_stamp_s = self._bus.get_time_s(), get_stamp_s(message)
        if message_stamp_s and message_stamp_s == self._last_stamp_s:
            return None
        self._last_stamp_s = message_stamp_s
        if self._is_frozen(payload):
            return None
        # The clocks need not agree: a message's delay is its lag minus the minimum lag.
        lag_s = now_s - message_stamp_s if message_stamp_s else 0.0
        self._min_lag_s = min(self._min_lag_s, lag_s)
        return max(now_s - (lag_s - self._min_lag_s), 0.0)

    def _is_frozen(self, payload: Any) -> bool:
        """A repeat counts only after motion, since a noise-free simulator repeats at rest."""
        if payload is not None:
            checksum = zlib.crc32(payload)
            if checksum in self._checksums:
                forward_m, left_m, turn_rad = get_relative_pose(self._change_pose, self._base.pose)
                distance_m = math.hypot(forward_m, left_m)
                return distance_m > _MIN_DISTANCE_M or abs(turn_rad) > _MIN_TURN_RAD
            self._checksums.append(checksum)
        self._change_pose = self._base.pose
        return False
