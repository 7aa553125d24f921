"""The worker process. A crash or timeout inside `guard_scope` becomes an exception on retry."""

import contextlib
import ctypes
import gc
import math
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any


class UnitAbortedError(Exception):
    """An earlier attempt at this unit crashed or timed out in the current scope."""

    def __init__(self, reason: str, was_killed: bool = False) -> None:
        super().__init__(reason)
        self.was_killed = was_killed  # by an external signal, such as the OOM killer's


class WorkerStatus(ctypes.Structure):
    """The current scope, in shared memory so that the parent can read it after a crash."""

    _fields_ = (
        ("entry_count", ctypes.c_uint64),
        ("scope", ctypes.c_char * 200),
        ("step", ctypes.c_int64),
        ("timeout_s", ctypes.c_double),
    )


@dataclass
class RetryState:
    """The state that earlier attempts at a unit pass to the next attempt."""

    saved_values: dict[str, Any] = field(default_factory=dict)
    # For each scope, the first step that fails and its error.
    failures: dict[str, tuple[int, UnitAbortedError]] = field(default_factory=dict)


# Outside a pool there is no pipe, and nothing is enforced or saved.
_context = SimpleNamespace(status=WorkerStatus(), retry_state=RetryState(), pipe=None)


def get_retry_state() -> RetryState:
    return _context.retry_state


def save_for_retry(key: str, value: object) -> None:
    """Store `value` under `key` in the `saved_values` of any later attempt at this unit."""
    if _context.pipe:
        _context.pipe.send(("saved", (key, value)))


@contextlib.contextmanager
def guard_scope(scope: str, step: int = 0, timeout_s: float = math.inf) -> Iterator[None]:
    """Raise UnitAbortedError on retry if the block exceeded `timeout_s` or crashed twice.

    `scope` is a short name that is unique in the unit. `step` counts the blocks of one scope.
    """
    first_step, error = _context.retry_state.failures.get(scope, (math.inf, None))
    if error and step >= first_step:
        raise error
    status = _context.status
    status.entry_count += 1
    status.step, status.timeout_s, status.scope = step, timeout_s, scope.encode()
    try:
        yield
    finally:
        status.scope, status.timeout_s = b"", math.inf


def serve_units(pipe: Any, status: WorkerStatus) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports Ctrl-C, once
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _context.pipe, _context.status = pipe, status
    gc.freeze()  # later collections, including those at exit, then skip the imported libraries
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has exited
        while request := pipe.recv():
            function, unit, _context.retry_state = request
            try:
                pipe.send(("done", function(unit)))
            except Exception as error:
                pipe.send(("raised", (_to_picklable(error), traceback.format_exc())))


def _to_picklable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
