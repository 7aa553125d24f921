"""The parent's handle to a worker, which enforces timeouts and restarts it after a crash."""

import contextlib
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from harness.jobs.errors import WORKER_DIED_MESSAGE, SceneError
from harness.jobs.memory import measure_private_bytes
from harness.jobs.worker import RetryState, UnitAbortedError, WorkerStatus, serve_units
from scenes.common.errors import UserError

SHUTDOWN_TIMEOUT_S = 10
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)
# glibc otherwise returns a batch's temporary arrays to the system, and every step faults them in.
_MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**27)}
_MAX_UNATTRIBUTED_CRASHES = 3  # of one unit, before the job is aborted
_EXTERNAL_SIGNALS = ("SIGKILL", "SIGTERM", "SIGHUP", "SIGINT")


@dataclass
class PendingUnit:
    function: Callable[[Any], Any]
    unit: Any
    result: Any = None
    retry_state: RetryState = field(default_factory=RetryState)
    crash_steps: dict[str, int] = field(default_factory=dict)  # of each scope's last crash
    unattributed: list[str] = field(default_factory=list)  # the scope of each such crash

    def record_crash(self, scope: str, step: int, error: UnitAbortedError) -> None:
        """Attribute the second crash in `scope` to that scope, since one may be a coincidence.

        An external kill can arrive at any time, so it must also recur at the same `step`.
        """
        last_step = self.crash_steps.get(scope)
        if scope and last_step is not None and (not error.was_killed or last_step == step):
            self.retry_state.failures[scope] = step, error
            self.unattributed = [other for other in self.unattributed if other != scope]
            return
        self.crash_steps[scope] = step
        self.unattributed += [scope] * (error.was_killed or not scope)
        if len(self.unattributed) >= _MAX_UNATTRIBUTED_CRASHES:
            raise UserError(WORKER_DIED_MESSAGE.format(f"it {error}"))


class WorkerHandle:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.pending: PendingUnit | None = None
        # One thread, so that results do not depend on the core count.
        self._environment = {**SINGLE_THREAD_ENVIRONMENT, **_MALLOC_ENVIRONMENT, **environment}
        self._process: Any = None
        self._is_sent, self._entry_count, self._waited_s = False, 0, 0.0

    def assign_unit(self, pending: PendingUnit) -> None:
        self.pending, self._is_sent = pending, False
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self.pipe, worker_pipe = context.Pipe()
            self._status: Any = context.RawValue(WorkerStatus, 0, b"", 0, math.inf)
            process = context.Process(target=serve_units, args=(worker_pipe, self._status))
            with worker_pipe, _set_inherited_state(self._environment):
                process.start()
            self._process = process

    def send_unit(self) -> None:
        if self.pending and not self._is_sent:
            self._is_sent = True
            with contextlib.suppress(ConnectionError):  # `poll_result` detects the exit
                self.pipe.send((self.pending.function, self.pending.unit, self.pending.retry_state))

    def poll_result(self, waited_s: float) -> PendingUnit | None:
        """Return the pending unit if it has finished, `waited_s` after the previous poll."""
        pending, status, is_alive = self.pending, self._status, self._process.is_alive()
        assert pending
        while self.pipe.poll():
            try:
                kind, content = self.pipe.recv()
            except EOFError, OSError:
                is_alive = False
                break
            if kind == "saved":
                pending.retry_state.saved_values[content[0]] = content[1]
                continue
            pending.result, self.pending = content if kind == "done" else content[0], None
            if kind == "done" or isinstance(pending.result, SceneError):
                return pending
            raise pending.result from RuntimeError(f"in a worker:\n{content[1]}")

        entry_count = status.entry_count
        scope, step, timeout_s = status.scope.decode(), status.step, status.timeout_s
        self._waited_s = self._waited_s + waited_s if entry_count == self._entry_count else 0.0
        self._entry_count = entry_count
        if not is_alive:
            exit_code = self.stop_process(SHUTDOWN_TIMEOUT_S)
            pending.record_crash(scope, step, _create_exit_error(exit_code))
        elif self._waited_s > timeout_s and entry_count == status.entry_count:
            self.stop_process(0)
            error = UnitAbortedError(f"gave no answer within {timeout_s:g} s")
            pending.retry_state.failures[scope] = step, error
        else:
            return None
        self.assign_unit(pending)
        return None

    def measure_memory_bytes(self) -> int:
        return measure_private_bytes(self._process.pid) if self._process else 0

    def request_shutdown(self) -> None:
        if self.pending:
            self.stop_process(0)
        elif self._process:
            with contextlib.suppress(OSError):
                self.pipe.send(None)

    def stop_process(self, timeout_s: float) -> int:
        """Wait up to `timeout_s` for the process to exit, kill it, and return its exit code."""
        process, self._process = self._process, None
        if not process:
            return 0
        process.join(timeout_s)
        process.kill()
        process.join()
        self.pipe.close()
        return process.exitcode


def _create_exit_error(exit_code: int) -> UnitAbortedError:
    if exit_code >= 0:
        return UnitAbortedError(f"exited with code {exit_code}")
    name = next((s.name for s in signal.Signals if s == -exit_code), f"signal {-exit_code}")
    return UnitAbortedError(f"was ended by {name}", was_killed=name in _EXTERNAL_SIGNALS)


@contextlib.contextmanager
def _set_inherited_state(environment: Mapping[str, str]) -> Iterator[None]:
    """Apply `environment`, and ignore SIGINT so that Ctrl-C prints no traceback in a new child."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.environ.update, dict(os.environ))
        stack.callback(os.environ.clear)
        os.environ.update(environment)
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
            stack.callback(signal.signal, signal.SIGINT, previous_handler)
        yield
