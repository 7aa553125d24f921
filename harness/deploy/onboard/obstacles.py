"""Speed limits from the obstacle distances that a depth camera or a laser scanner measures."""

from __future__ import annotations

import math
from typing import Any, Callable, Optional, Tuple

import numpy as np

from harness.deploy.onboard.bases import OdometryBase
from harness.deploy.onboard.bus import CAMERA_INFO, IMAGE, Bus
from harness.deploy.onboard.freshness import FreshnessTracker
from harness.deploy.onboard.image_decoding import decode_depth, get_intrinsics
from harness.deploy.onboard.settings import NodeSettings
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot

_PADDING_M = 0.03
_FLOOR_M = 0.12  # lower points may be the floor, since a balancing robot pitches
_STOP_TIME_S = 1.0  # covers the sensor's timeout and the braking
_DEPTH_COLUMNS = 160
_OUTLIER_COUNT = 3  # depth pixels that may be noise
_MIN_VALID_RATIO = 0.3  # a depth camera reads 0 below its min range, so invalid means blocked

# The front and rear clearances in metres, and the finite ranges that they were computed from.
_Reading = Tuple[float, Optional[float], np.ndarray]


class ObstacleMonitor:
    def __init__(self, bus: Bus, settings: NodeSettings, robot: Robot, base: OdometryBase) -> None:
        self._bus, self._settings, self._robot, self._base = bus, settings, robot, base
        self._trackers: list[FreshnessTracker] = []
        self._intrinsics: Any = None
        # For each topic: the capture time, and the front and rear clearances from the centre.
        self._readings: dict[str, tuple[float, float, float | None]] = {}
        self._errors: dict[str, str] = {}
        if settings.depth_topic:
            bus.subscribe(settings.depth_info_topic, CAMERA_INFO, self._on_info, best_effort=True)
            self._add_sensor(settings.depth_topic, IMAGE, self._read_depth)
        if settings.scan_topic:
            self._add_sensor(settings.scan_topic, "sensor_msgs/LaserScan", self._read_scan)

    def find_fault(self) -> str | None:
        for topic, (capture_s, _, _) in self._readings.items():
            if self._bus.get_time_s() - capture_s > self._settings.obstacle_timeout_s:
                return f"stale obstacle sensor {topic}. {self._errors.get(topic, '')}".strip(". ")
        return None

    def reset_clock_offsets(self) -> None:
        for tracker in self._trackers:
            tracker.reset_clock_offset()

    def get_speed_range(self) -> tuple[float, float]:
        """Return the min and max m/s. With sensors, reversing needs one that covers the rear."""
        if not self._readings:
            return -math.inf, math.inf
        _, ahead, behind = zip(*self._readings.values())
        behind_m = min((range_m for range_m in behind if range_m is not None), default=0.0)
        return -self._get_max_speed(behind_m), self._get_max_speed(min(ahead))

    def _get_max_speed(self, clearance_m: float) -> float:
        gap_m = clearance_m - self._robot.radius_m - self._settings.obstacle_margin_m
        return gap_m / _STOP_TIME_S if gap_m > 0.02 else 0.0

    def _add_sensor(self, topic: str, type_name: str, parse: Callable[[Any], _Reading]) -> None:
        tracker = FreshnessTracker(self._bus, self._base)
        self._trackers.append(tracker)

        def on_message(message: Any) -> None:
            try:
                ahead_m, behind_m, ranges_m = parse(message)
                # A sensor with no returns repeats its message while the robot moves.
                capture_s = tracker.get_capture_time_s(message, ranges_m.tobytes() or None)
                if capture_s is None:
                    raise UserError("Its stamp or its ranges are frozen")
                self._readings[topic] = (capture_s, ahead_m, behind_m)
                self._errors.pop(topic, None)
            except UserError as error:
                self._errors[topic] = str(error)

        self._readings[topic] = (-math.inf, 0.0, None)
        self._bus.subscribe(topic, type_name, on_message, best_effort=True)

    def _on_info(self, message: Any) -> None:
        self._intrinsics = get_intrinsics(message)

    def _read_depth(self, message: Any) -> _Reading:
        if not self._intrinsics:
            raise UserError(f"{self._settings.depth_info_topic} has published no intrinsics")
        fx, fy, cx, cy = self._intrinsics
        stride = max(message.width // _DEPTH_COLUMNS, 1)
        depth_m = decode_depth(message, stride)
        valid = depth_m > 0  # REP 118: -inf is too near, +inf is clear and NaN is unknown
        rows, columns = depth_m.shape
        if valid[rows // 4 : -rows // 4, columns // 4 : -columns // 4].mean() < _MIN_VALID_RATIO:
            return 0.0, None, np.empty(0)
        row, column = np.nonzero(valid & np.isfinite(depth_m))
        forward_m = depth_m[row, column]
        left_m = forward_m * (cx - (column * stride + 0.5) / message.width) / fx
        up_m = forward_m * (cy - (row * stride + 0.5) / message.height) / fy
        up_m += self._robot.camera_height_m
        is_obstacle = (up_m > _FLOOR_M) & (up_m < self._robot.height_m + _PADDING_M)
        ahead_m = self._find_nearest(forward_m[is_obstacle], left_m[is_obstacle], _OUTLIER_COUNT)
        return ahead_m, None, forward_m

    def _read_scan(self, message: Any) -> _Reading:
        ranges_m = np.array(message.ranges, float)
        angles = message.angle_min + message.angle_increment * np.arange(len(ranges_m))
        angles += math.radians(self._settings.scan_yaw_deg)
        ranges_m[ranges_m == -np.inf] = max(message.range_min, 1e-3)  # REP 117: too near to measure
        valid = (ranges_m >= message.range_min) & (ranges_m > 0)
        if not (valid & (np.cos(angles) > 0.9)).any():
            raise UserError("It has no valid range straight ahead: check scan_yaw_deg")
        hit = valid & np.isfinite(ranges_m)
        forward_m = ranges_m[hit] * np.cos(angles[hit]) + self._settings.scan_forward_m
        left_m = ranges_m[hit] * np.sin(angles[hit])
        covers_rear = (valid & (np.cos(angles) < -0.98)).any()
        behind_m = self._find_nearest(-forward_m, left_m) if covers_rear else None
        return self._find_nearest(forward_m, left_m), behind_m, ranges_m[hit]

    def _find_nearest(self, forward_m: np.ndarray, left_m: np.ndarray, rank: int = 0) -> float:
        in_path = forward_m[(forward_m > 0) & (np.abs(left_m) < self._robot.radius_m + _PADDING_M)]
        return float(np.partition(in_path, rank)[rank]) if len(in_path) > rank else math.inf
