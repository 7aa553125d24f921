"""The recent camera images, with the capture time and pose of the newest."""

from __future__ import annotations

import math
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from harness.deploy.onboard import image_decoding as images
from harness.deploy.onboard.bases import OdometryBase
from harness.deploy.onboard.bus import CAMERA_INFO, Bus
from harness.deploy.onboard.camera_model import (
    CameraModel,
    crop_to_view,
    get_image_sizes,
    read_camera_model,
)
from harness.deploy.onboard.freshness import FreshnessTracker
from harness.deploy.onboard.settings import NodeSettings
from scenes.common.errors import UserError, require
from scenes.robot.frames import PlanarPose
from scenes.robot.images import resize_image
from scenes.robot.profiles import TICK_S, Robot

_MAX_PHOTO_BYTES = 50_000_000


class CameraBuffer:
    def __init__(
        self, bus: Bus, settings: NodeSettings, robot: Robot, base: OdometryBase, span_s: float
    ) -> None:
        self._bus, self._settings, self._robot, self._base = bus, settings, robot, base
        self._info: Any = None
        self._newest: Any = None
        self._history: deque[tuple[float, Any]] = deque(maxlen=math.ceil(2 * span_s / TICK_S) + 1)
        self._freshness = FreshnessTracker(bus, base)
        self.capture_s = 0.0  # on the bus's clock
        self.pose: PlanarPose = base.pose  # at the arrival of the newest image
        bus.subscribe(settings.image_topic, settings.image_type, self._on_image, best_effort=True)
        if settings.camera_info_topic:
            bus.subscribe(settings.camera_info_topic, CAMERA_INFO, self._on_info, best_effort=True)

    def reset_clock_offset(self) -> None:
        self._freshness.reset_clock_offset()

    def find_fault(self) -> str | None:
        """Return why no view can be decoded yet, or None."""
        if not self._newest:
            return f"No image received on {self._settings.image_topic}."
        if self._settings.camera_info_topic and not self._info:
            return (
                f"No message on {self._settings.camera_info_topic}. Correct camera_info_topic, "
                'or set it to "" if the camera has none.'
            )
        return None

    def get_messages(self, count: int, interval_s: float) -> list[Any]:
        """Return `count` undecoded images that are `interval_s` apart, oldest first."""
        if fault := self.find_fault():
            raise UserError(fault)
        entries = [*self._history, (self.capture_s, self._newest)]
        times_s = [self.capture_s - age * interval_s for age in reversed(range(count))]
        return [min(reversed(entries), key=lambda e: abs(e[0] - time_s))[1] for time_s in times_s]

    def decode_view(self, message: Any) -> np.ndarray:
        return crop_to_view(images.decode_colour(message), self._read_model(), self._robot)

    def decode_newest_view(self) -> np.ndarray:
        return self.decode_view(self.get_messages(1, 0)[0])

    def crop_goal(self, image: np.ndarray) -> np.ndarray:
        """Return `image` as a view. It is only resized if square and not of the camera's size."""
        height, width = image.shape[:2]
        same_camera = self._info and (width, height) in get_image_sizes(self._info)
        if height == width and not same_camera:
            return resize_image(image, self._robot.image_px)
        return crop_to_view(image, self._read_model() if same_camera else None, self._robot)

    def _read_model(self) -> CameraModel | None:
        return self._info and read_camera_model(self._info, self._settings.image_topic)

    def _on_info(self, message: Any) -> None:
        self._info = message

    def _on_image(self, message: Any) -> None:
        capture_s = self._freshness.get_capture_time_s(message, message.data)
        if capture_s is None:
            return
        now_s = self._bus.get_time_s()
        self._newest, self.capture_s, self.pose = message, capture_s, self._base.pose
        if not self._history or now_s - self._history[-1][0] >= TICK_S / 2:
            self._history.append((now_s, message))


def read_photo(path: Path) -> np.ndarray:
    require(path.is_file(), f"The photo {path} does not exist. Correct the path.")
    require(path.stat().st_size <= _MAX_PHOTO_BYTES, f"{path} is over 50 MB. Save it smaller.")
    try:
        return images.decode_photo(path.read_bytes())
    except (OSError, UserError) as error:
        raise UserError(f"{path}: {error}") from error
