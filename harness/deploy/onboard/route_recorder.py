"""Records a route while an operator drives the robot. It has no publisher."""

from __future__ import annotations

import functools
from pathlib import Path

from harness.deploy.onboard.bases import open_base
from harness.deploy.onboard.bus import Bus
from harness.deploy.onboard.camera_buffer import CameraBuffer
from harness.deploy.onboard.route_directory import DEFAULT_SPACING_M, RouteWriter
from harness.deploy.onboard.settings import NodeSettings
from harness.deploy.onboard.supervisor import SignalHandler
from scenes.common.errors import UserError, require
from scenes.robot.profiles import Robot

PERIOD_S = 0.05


class RouteRecorder:
    def __init__(self, bus: Bus, target: str, settings: NodeSettings, robot: Robot) -> None:
        require(settings.record, "The parameter record is empty. Launch with record:=DIRECTORY.")
        self._directory = Path(settings.record).expanduser()
        self._writer = RouteWriter(self._directory, settings.route_spacing_m or DEFAULT_SPACING_M)
        self._bus, self._settings, self._base = bus, settings, open_base(bus, target, settings)
        self._camera = CameraBuffer(bus, settings, robot, self._base, 0.0)
        self._capture_s, self._status = self._camera.capture_s, ""

    def tick(self) -> None:
        self._camera.reset_clock_offset()  # its driver may restart during a recording
        fault = self._find_fault()
        capture_s, self._capture_s = self._capture_s, self._camera.capture_s
        if not fault and self._capture_s != capture_s:
            (message,) = self._camera.get_messages(1, 0)
            read_view = functools.partial(self._camera.decode_view, message)
            self._writer.add_frame(self._camera.pose[:2], read_view)
        status = f"Waiting: {fault}" if fault else f"Recording: {self._writer.image_count} images"
        if status != self._status:
            print(status, flush=True)
            self._status = status

    def finish_route(self) -> None:
        print(f"{self._writer.finish_route()} to {self._directory}", flush=True)

    def _find_fault(self) -> str | None:
        if fault := self._base.find_fault() or self._camera.find_fault():
            return fault
        if self._bus.get_time_s() - self._camera.capture_s > self._settings.image_timeout_s:
            return f"stale image on {self._settings.image_topic}"
        return None


def run_recorder(bus: Bus, target: str, settings: NodeSettings, robot: Robot) -> None:
    """Record until a termination signal. After an error the images saved so far remain valid."""
    signals = SignalHandler()
    try:
        recorder = RouteRecorder(bus, target, settings, robot)
        print("Drive the route, then press Ctrl-C.", flush=True)
        while not signals.caught:
            bus.spin(PERIOD_S)
            recorder.tick()
        recorder.finish_route()
    except OSError as error:
        raise UserError(f"The route cannot be written to {settings.record}: {error}") from error
