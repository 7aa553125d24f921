"""The watchdog and supervisor loops. Each process stops the robot if the other one fails."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
from typing import Sequence

from harness.deploy.onboard.bases import Motors
from harness.deploy.onboard.bus import Bus
from harness.deploy.onboard.watchdog import PERIOD_S, Watchdog

SOCKET_VARIABLE, FAULT_VARIABLE = "NAVWAM_SUPERVISOR_FD", "NAVWAM_FAULT"

_HEARTBEAT_TIMEOUT_S = 0.3
_START_TIMEOUT_S = 60.0
_SHUTDOWN_S = 1.0  # zeros are repeated before exit, since the driver may discard some
_RESTART_S = 1.0


class SignalHandler:
    """Records a termination signal, so that the main loop can stop the robot before it exits."""

    def __init__(self) -> None:
        self.caught = ""
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGTSTP"):
            signal.signal(getattr(signal, name), self._on_signal)

    def _on_signal(self, signal_number: int, _: object) -> None:
        self.caught = signal.Signals(signal_number).name


class HeartbeatChannel:
    """Two-way heartbeats over a socket pair, which also closes as soon as a process dies."""

    def __init__(self, endpoint: socket.socket, bus: Bus, timeout_s: float) -> None:
        endpoint.setblocking(False)
        self._socket, self._bus, self._expiry_s = endpoint, bus, bus.get_time_s() + timeout_s
        self.connected = False

    def poll_failure(self) -> str | None:
        try:
            with contextlib.suppress(BlockingIOError):
                self._socket.send(b".")
            with contextlib.suppress(BlockingIOError):
                if not self._socket.recv(4096):
                    return "died"
                self.connected, self._expiry_s = True, self._bus.get_time_s() + _HEARTBEAT_TIMEOUT_S
        except OSError:
            return "died"
        return "froze" if self._bus.get_time_s() > self._expiry_s else None


def run_watchdog(bus: Bus, watchdog: Watchdog, endpoint: socket.socket) -> None:
    signals, printed = SignalHandler(), None
    channel = HeartbeatChannel(endpoint, bus, _HEARTBEAT_TIMEOUT_S)
    try:
        while True:
            failure = channel.poll_failure()
            if signals.caught or failure:
                watchdog.halt(
                    f"signal {signals.caught}" if signals.caught else f"the supervisor {failure}"
                )
            watchdog.tick()
            # After the command is out: a terminal that blocks must not delay a stop.
            if printed != (printed := (watchdog.state, watchdog.reason)):
                _print_status(": ".join(filter(None, printed)))
            if signals.caught or failure == "died":
                return
            bus.spin(PERIOD_S)
    finally:
        publish_zeros(bus, watchdog.motors, _SHUTDOWN_S)


def run_supervisor(bus: Bus, motors: Motors, command: Sequence[str]) -> None:
    """Keep a watchdog running as `command`, and publish zero whenever there is none."""
    signals, fault = SignalHandler(), ""
    while not signals.caught:
        parent_socket, child_socket = socket.socketpair()
        with parent_socket:
            with child_socket:
                variables = {SOCKET_VARIABLE: str(child_socket.fileno()), FAULT_VARIABLE: fault}
                child = subprocess.Popen(
                    command,
                    env={**os.environ, **variables},
                    pass_fds=[child_socket.fileno()],
                    start_new_session=True,  # so that no process-group signal reaches both
                )
            try:
                channel = HeartbeatChannel(parent_socket, bus, _START_TIMEOUT_S)
                while not (signals.caught or (failure := channel.poll_failure())):
                    if not channel.connected:
                        motors.stop()
                    bus.spin(PERIOD_S)
            finally:
                child.kill()  # first, so that a suspended watchdog cannot resume and publish
                publish_zeros(bus, motors, _RESTART_S)
                child.wait()
        if not signals.caught:
            fault = f"the watchdog {failure}"
            _print_status(f"fault: {fault}. The robot is stopped. A new watchdog starts disarmed.")


def publish_zeros(bus: Bus, motors: Motors, duration_s: float) -> None:
    for _ in range(round(duration_s / PERIOD_S)):
        motors.stop()
        with contextlib.suppress(Exception):  # a failing callback may be the cause of the exit
            bus.spin(PERIOD_S)


def _print_status(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have closed with the ssh session
        print(text, flush=True)
