"""The service in which a workload is timed, on either side of a comparison.

A workload is a generator function. Given the set-up, it yields a function that takes an amount of
work, does it, and returns the number of frames, steps or paths that it produced.
"""

from __future__ import annotations

import contextlib
import os
import pkgutil
import time
from collections.abc import Callable, Iterator
from typing import Any

Workload = Iterator[Callable[[int], int]]


class TimingService:
    def __init__(self, workload: str, setup: dict[str, Any]) -> None:
        if setup["one_core"] and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        self._stack = contextlib.ExitStack()
        context = contextlib.contextmanager(pkgutil.resolve_name(workload))(setup)
        self._run = self._stack.enter_context(context)

    def measure_rate(self, amount: int) -> float:
        started_s = time.perf_counter()
        return self._run(amount) / (time.perf_counter() - started_s)

    def close(self) -> None:
        self._stack.close()
