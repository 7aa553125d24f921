"""A Bus for the harness commands. ROS runs in a child process, since Foxy needs Python 3.8."""

import contextlib
import os
import pickle
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from harness.deploy.bundle import copy_code
from harness.deploy.onboard.bus import Message
from harness.deploy.onboard.ros_bridge_server import PICKLE_PROTOCOL
from scenes.common.errors import UserError

ROS_PYTHON = "/usr/bin/python3"  # the interpreter of ROS 2's apt packages

_START_TIMEOUT_S = 120.0
_SERVER_MODULE = "harness.deploy.onboard.ros_bridge_server"


def to_namespace(value: Any) -> Any:
    """Return nested dicts as objects with attributes, like a ROS message."""
    if isinstance(value, dict):
        return SimpleNamespace(**{name: to_namespace(field) for name, field in value.items()})
    return [to_namespace(item) for item in value] if isinstance(value, list) else value


class RosBridgeBus:
    """Create publishers and subscriptions before the first `spin`. Messages are plain data."""

    def __init__(self, name: str, ros_python: str) -> None:
        self._name, self._python = name, ros_python
        self._advertised: dict[str, str] = {}
        self._subscribed: list[tuple[str, str, bool]] = []
        self._callbacks: list[Callable[[Any], None]] = []
        self._subscriber_counts: dict[str, int] = {}
        self._pipe: Connection | None = None
        self._resources = contextlib.ExitStack()
        self.received_s = 0.0  # when ROS delivered the message that is being handled

    def create_publisher(self, topic: str, type_name: str) -> Callable[[Message], None]:
        self._advertised[topic] = type_name
        return lambda fields: self._send_event((topic, fields))

    def subscribe(
        self, topic: str, type_name: str, callback: Callable[[Any], None], best_effort: bool = False
    ) -> None:
        self._subscribed.append((topic, type_name, best_effort))
        self._callbacks.append(callback)

    def count_subscribers(self, topic: str) -> int:
        return self._subscriber_counts.get(topic, 0)

    def spin(self, duration_s: float) -> None:
        pipe = self._pipe or self._start_server()
        end_s = self.get_time_s() + duration_s
        while pipe.poll(max(end_s - self.get_time_s(), 0)):
            self._receive_event(pipe)

    def get_time_s(self) -> float:
        return time.monotonic()

    def close(self) -> None:
        self._resources.close()

    def _start_server(self) -> Connection:
        code_directory = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        copy_code(code_directory)
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            child = subprocess.Popen(
                [self._python, "-m", _SERVER_MODULE, str(child_socket.fileno()), self._name],
                cwd=code_directory,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=[child_socket.fileno()],
                start_new_session=True,  # it outlives Ctrl-C long enough to send the stop
            )
        self._resources.callback(child.wait)
        pipe = self._pipe = self._resources.enter_context(Connection(parent_socket.detach()))
        self._send_event((self._advertised, self._subscribed))
        if not pipe.poll(_START_TIMEOUT_S):
            child.kill()
        self._receive_event(pipe)
        return pipe

    def _send_event(self, event: Any) -> None:
        (self._pipe or self._start_server()).send_bytes(pickle.dumps(event, PICKLE_PROTOCOL))

    def _receive_event(self, pipe: Connection) -> None:
        try:
            event, *payload = pipe.recv()
        except EOFError, ConnectionError:
            event, payload = "error", ["The ROS bridge process has exited: see above."]
        if event == "error":
            raise UserError(f"{payload[0]} --ros-python ({self._python}) must import rclpy.")
        if event == "readers":
            self._subscriber_counts = payload[0]
        else:
            index, self.received_s, fields = payload
            self._callbacks[index](to_namespace(fields))
