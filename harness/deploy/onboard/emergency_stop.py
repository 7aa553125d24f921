"""The emergency stop, stored in a file so that it outlives every process and a reboot."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from pathlib import Path
from typing import Any, Callable

from harness.deploy.onboard import bus as topics
from harness.deploy.onboard.bus import Bus
from scenes.common.errors import UserError


def get_domain_id() -> int:
    text = os.environ.get("ROS_DOMAIN_ID", "").strip() or "0"
    if not text.isdecimal():
        raise UserError(f"ROS_DOMAIN_ID is '{text}'. Set it to an integer from 0 to 232.")
    return int(text)


def get_latch_path() -> Path:
    """Return one path per ROS domain, so that a rehearsal cannot release the real robot's stop."""
    ros_home = Path(os.environ.get("ROS_HOME") or "~/.ros").expanduser()
    return ros_home / "navwam" / f"emergency-stop-domain-{get_domain_id()}"


class EmergencyStop:
    """The supervisor has one too, which records requests while no watchdog is running."""

    def __init__(self, bus: Bus, latch_path: Path, on_engage: Callable[[], None]) -> None:
        self._latch_path, self._on_engage, self._requested = latch_path, on_engage, False
        try:
            latch_path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=latch_path.parent):
                pass
        except OSError as error:
            raise UserError(
                f"The emergency stop cannot be stored in {latch_path.parent} ({error.strerror}). "
                "Set ROS_HOME to a writable directory."
            ) from error
        bus.subscribe(topics.ESTOP, topics.BOOL, self._on_request)

    @property
    def engaged(self) -> bool:
        return self._requested or self._latch_path.exists()

    def _on_request(self, message: Any) -> None:
        self._requested = message.data
        if message.data:
            self._on_engage()  # before any disk access
        # After a write error, a replacement process fails the check in __init__ and cannot arm.
        with contextlib.suppress(OSError):
            if message.data:
                self._latch_path.touch(exist_ok=False)
                threading.Thread(target=self._sync_directory).start()  # fsync can take seconds
            else:
                self._latch_path.unlink()

    def _sync_directory(self) -> None:
        with contextlib.suppress(OSError):
            descriptor = os.open(self._latch_path.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
