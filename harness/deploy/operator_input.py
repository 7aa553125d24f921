"""Line input from the operator of the trial runner, read without delaying the heartbeat."""

import contextlib
import os
import queue
import threading
from collections.abc import Iterator

from harness.deploy.onboard.terminal import Terminal, open_terminal
from harness.deploy.operator_client import OperatorClient
from scenes.common.errors import UserError, require

_END_OF_INPUT, _BACKSPACES = "\x04", "\x7f\b"


class OperatorInput:
    def __init__(self, client: OperatorClient) -> None:
        self._client = client
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()  # None ends the input
        self._partial_line = ""

    def has_input(self) -> bool:
        return not self._lines.empty()

    def read_line(self, prompt: str) -> str:
        while self.has_input():  # a buffered Enter must not start the next drive
            self._pop_line()
        print(prompt, end=" ", flush=True)
        self._client.wait_until(self.has_input)
        return self._pop_line()

    def read_stream(self, descriptor: int) -> None:
        """Queue the lines of `descriptor`, blocking until it ends."""
        try:
            # Unbuffered: Python aborts at exit if a thread holds the lock of sys.stdin.
            with open(descriptor, "rb", buffering=0, closefd=False) as stream:
                for line in stream:
                    self._lines.put(line.decode(errors="replace"))
        finally:
            self._lines.put(None)

    def poll_terminal(self, terminal: Terminal) -> bool:
        """Echo and edit the line, as cbreak mode does not. Return whether `terminal` replied."""
        keys, replied = terminal.poll()
        for key in keys:
            if key in "\r\n":
                terminal.write(b"\n")
                self._lines.put(self._partial_line)
                self._partial_line = ""
            elif key in _BACKSPACES and self._partial_line:
                terminal.write(b"\b \b")
                self._partial_line = self._partial_line[:-1]
            elif key.isprintable():
                terminal.write(key.encode())
                self._partial_line += key
        if terminal.closed or _END_OF_INPUT in keys:
            self._lines.put(None)
        return replied

    def _pop_line(self) -> str:
        if (line := self._lines.get()) is None:
            raise UserError("The input has ended. Run the same command in a terminal to resume.")
        return line.strip().lower()


@contextlib.contextmanager
def open_operator_input(client: OperatorClient, descriptor: int = 0) -> Iterator[OperatorInput]:
    """On a terminal, `client` sends its heartbeat only while that terminal replies."""
    operator = OperatorInput(client)
    if os.isatty(descriptor):
        with open_terminal(descriptor, client.bus.get_time_s) as terminal:
            client.confirm_operator = lambda: operator.poll_terminal(terminal)
            yield operator
    else:
        require(
            "SSH_CONNECTION" not in os.environ,
            "Standard input is not a terminal, so a dropped ssh link would not stop the robot. "
            "Use ssh -t. If a script on this machine gives the input, unset SSH_CONNECTION.",
        )
        threading.Thread(target=operator.read_stream, args=(descriptor,), daemon=True).start()
        yield operator
