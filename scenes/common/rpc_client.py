"""The parent's side of subprocess calls: start a worker, call it, and kill it at a timeout."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from scenes.common.errors import UserError
from scenes.common.rpc_messages import read_message, write_message

_LOG_TAIL_BYTES = 2000
_WATCHDOG_INTERVAL_S = 0.05
_EXIT_TIMEOUT_S = 5.0
# Replies get a descriptor of their own before anything is imported, because imports print.
_BOOTSTRAP = """import os, sys
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = sys.argv[2:] + [entry for entry in sys.path if entry]
from scenes.common.rpc_server import serve_requests
serve_requests(sys.argv[1], replies)"""


class WorkerError(UserError):
    """A call failed. The message is the worker's own if it raised an exception."""

    def __init__(self, message: str, is_import_error: bool = False) -> None:
        super().__init__(message)
        self.is_import_error = is_import_error


class WorkerLostError(WorkerError):
    """The worker died or timed out, and has been closed."""


@dataclass(frozen=True)
class Interpreter:
    """How to start a worker's Python. The default is this one, with the same packages."""

    executable: str = sys.executable
    import_paths: Sequence[str] = field(
        default_factory=lambda: list(map(os.path.abspath, sys.path))
    )
    environment: Mapping[str, str] = field(default_factory=dict)  # added to os.environ
    working_directory: Path | None = None
    captures_output: bool = False  # and reports its last line if the worker dies


class WorkerProcess:
    """A subprocess that holds `target(**settings)`, where `target` is `module:factory`."""

    def __init__(
        self,
        name: str,
        interpreter: Interpreter,
        target: str,
        settings: dict[str, Any],
        startup_timeout_s: float,
        shared_descriptors: Sequence[int] = (),
    ) -> None:
        self._name = name
        self._log = tempfile.TemporaryFile() if interpreter.captures_output else None  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [interpreter.executable, "-c", _BOOTSTRAP, target, *interpreter.import_paths],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                cwd=interpreter.working_directory,
                env={**os.environ, **interpreter.environment},
                pass_fds=shared_descriptors,
                start_new_session=True,  # so that a wrapper script's children can be killed too
            )
        except OSError as error:
            raise WorkerError(f"{name} did not start: {error}") from error
        self._watchdog = _Watchdog(self._process)
        self.close = weakref.finalize(self, _release_worker, self._watchdog, self._log, os.getpid())
        try:
            self._send_request(settings, startup_timeout_s)
        except WorkerError:
            self.close()
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *arguments: Any, timeout_s: float = math.inf) -> Any:
        """Return the result of the service's `method`. Tuples arrive as lists."""
        return self._send_request({"method": method, "arguments": arguments}, timeout_s)

    def _send_request(self, request: dict[str, Any], timeout_s: float) -> Any:
        process = self._process
        assert process.stdin and process.stdout
        self._watchdog.countdown_s = [timeout_s]
        try:
            write_message(process.stdin, request)
            reply = read_message(process.stdout)
        except (EOFError, OSError, ValueError) as error:
            raise self._close_lost_worker(timeout_s) from error
        except BaseException:  # interrupted, so its reply would be taken for the next call's
            self.close()
            raise
        finally:
            self._watchdog.countdown_s = [math.inf]
        if "error" in reply:
            raise WorkerError(reply["error"], reply.get("is_import_error", False))
        return reply["result"]

    def _close_lost_worker(self, timeout_s: float) -> WorkerLostError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_S)
        reason = f"died with exit code {self._process.returncode}{self._read_last_line()}"
        if self._watchdog.has_expired:
            reason = f"gave no answer within {timeout_s:g} s"
        self.close()
        return WorkerLostError(f"{self._name} {reason}")

    def _read_last_line(self) -> str:
        if not self._log or self._log.closed:
            return ""
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f", after printing: {lines[-1].strip()}" if lines else ""


class _Watchdog:
    """Kills a process when a countdown ends. Time spent suspended (Ctrl-Z) does not count."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process, self.has_expired = process, False
        self.countdown_s = [math.inf]  # a new list for each call, so that no lock is needed
        self.stopped = threading.Event()
        threading.Thread(target=self._run_countdown, daemon=True).start()

    def _run_countdown(self) -> None:
        while True:
            countdown_s = self.countdown_s
            if self.stopped.wait(_WATCHDOG_INTERVAL_S):
                return
            countdown_s[0] -= _WATCHDOG_INTERVAL_S
            if countdown_s[0] <= 0 and countdown_s is self.countdown_s:
                self.has_expired = True
                _kill_process_group(self.process)
                return


def _kill_process_group(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None and sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def _release_worker(watchdog: _Watchdog, log: IO[bytes] | None, parent_pid: int) -> None:
    if os.getpid() != parent_pid:  # a forked child does not own the worker
        return
    process = watchdog.process
    watchdog.stopped.set()
    _kill_process_group(process)
    process.wait()
    for stream in filter(None, (process.stdin, process.stdout, log)):
        with contextlib.suppress(OSError):
            stream.close()
