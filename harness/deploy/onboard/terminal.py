"""Keyboard input, and a round-trip check that the operator's terminal is still connected.

A program that runs over ssh outlives a dropped link, so being alive is no evidence of an operator.
It sends the ANSI device status request, which the terminal at the far end of the link answers.
"""

from __future__ import annotations

import contextlib
import math
import os
import select
from pathlib import Path
from typing import Callable, Iterator

from scenes.common.errors import require

STATUS_REQUEST, STATUS_REPLY = b"\x1b[5n", b"\x1b[0n"

_RETRY_S = 2.0
_FIRST_REPLY_TIMEOUT_S = 5.0
_LAST_REPLY_TIMEOUT_S = 0.5
# These answer the request themselves, whether or not a terminal is attached.
_MULTIPLEXERS = ("tmux", "screen", "zellij", "mosh-server")


class Terminal:
    """One request is outstanding at a time, so a slow link also lowers the rate of replies."""

    def __init__(self, descriptor: int, get_time_s: Callable[[], float]) -> None:
        self._descriptor, self._get_time_s = descriptor, get_time_s
        self._request_time_s, self._partial_reply = -math.inf, b""
        self.closed = False

    def poll(self) -> tuple[str, bool]:
        """Return the keys typed since the last call, and whether the terminal has replied."""
        received = self._read_bytes(0.0)
        data, self._partial_reply = self._partial_reply + received, b""
        start = data.rfind(STATUS_REPLY[:1])
        if received and start >= 0 and STATUS_REPLY[:-1].startswith(data[start:]):
            # Either a split reply or the Escape key, which the next call then returns.
            data, self._partial_reply = data[:start], data[start:]
        replied, data = STATUS_REPLY in data, data.replace(STATUS_REPLY, b"")
        if replied or self._get_time_s() - self._request_time_s > _RETRY_S:
            self._request_time_s = self._get_time_s()
            self.write(STATUS_REQUEST)
        return data.decode(errors="replace"), replied

    def write(self, data: bytes) -> None:
        try:
            os.write(self._descriptor, data)
        except OSError:
            self.closed = True

    def wait_for_reply(self, timeout_s: float) -> bool:
        """Discard the input up to the reply, and return whether one arrived."""
        data = b""
        while STATUS_REPLY not in data and (received := self._read_bytes(timeout_s)):
            data += received
        return STATUS_REPLY in data

    def _read_bytes(self, timeout_s: float) -> bytes:
        if not select.select([self._descriptor], [], [], timeout_s)[0]:
            return b""
        data = b""
        with contextlib.suppress(OSError):
            data = os.read(self._descriptor, 4096)
        self.closed = self.closed or not data
        return data


@contextlib.contextmanager
def open_terminal(descriptor: int, get_time_s: Callable[[], float]) -> Iterator[Terminal]:
    """Put the terminal in cbreak mode, after checking that its replies come from the operator."""
    import termios
    import tty

    require(os.isatty(descriptor), "Standard input is not a terminal. Over ssh, use ssh -t.")
    multiplexer = find_multiplexer(os.getppid())
    require(
        not multiplexer,
        f"This program runs under {multiplexer}, which would keep the operator's heartbeat going "
        "after a disconnection. Run it in a plain terminal, or directly over ssh -t.",
    )
    terminal, attributes = Terminal(descriptor, get_time_s), termios.tcgetattr(descriptor)
    try:
        tty.setcbreak(descriptor)
        terminal.write(STATUS_REQUEST)
        require(
            terminal.wait_for_reply(_FIRST_REPLY_TIMEOUT_S),
            "The terminal does not answer the ANSI status request (ESC [ 5 n), which the "
            "operator's heartbeat depends on. Use an xterm-compatible terminal.",
        )
        try:
            yield terminal
        finally:
            terminal.wait_for_reply(_LAST_REPLY_TIMEOUT_S)  # the shell would read it as input
    finally:
        with contextlib.suppress(termios.error):  # the terminal may have hung up
            termios.tcsetattr(descriptor, termios.TCSADRAIN, attributes)


def find_multiplexer(process_id: int) -> str | None:
    """Return the name of a terminal multiplexer among `process_id` and its ancestors, on Linux."""
    while process_id:
        try:
            stat = Path(f"/proc/{process_id}/stat").read_text(errors="replace")
        except OSError:
            return None
        name, _, fields = stat.partition("(")[2].rpartition(")")
        program = name.partition(":")[0].lower()  # tmux names its process "tmux: server"
        if program in _MULTIPLEXERS:
            return program
        process_id = int(fields.split()[1])
    return None
