"""The worker pool interface, and a pool of processes on this machine."""

import os
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from harness.jobs.errors import SceneError
from harness.jobs.memory import (
    WORKER_MEMORY_BYTES,
    estimate_worker_bytes,
    read_available_bytes,
    select_largest_scenes,
)
from harness.jobs.progress import report_already_done, show_progress
from harness.jobs.scheduler import UnitScheduler
from harness.jobs.worker import RetryState
from harness.jobs.worker_handle import SHUTDOWN_TIMEOUT_S, PendingUnit, WorkerHandle
from scenes.common.errors import require
from scenes.simulators.devices import VISIBLE_GPUS

_POLL_INTERVAL_S = 0.2
_MEMORY_CHECK_INTERVAL_S = 2.0


def get_default_worker_count() -> int:
    memory_limit = read_available_bytes() // WORKER_MEMORY_BYTES
    return max(min(os.process_cpu_count() or 1, memory_limit), 1)


def check_worker_count(workers: int | None) -> None:
    require(workers is None or workers > 0, f"--workers is {workers}. It must be 1 or more.")


@dataclass(frozen=True)
class JobStage[Unit = Any]:
    """Independent units, and the `function` that commits the output of one in a worker."""

    title: str
    function: Callable[[Unit], object]
    units: Sequence[Unit]
    get_size: Callable[[Unit], int] = lambda unit: 1  # for the progress bar
    is_complete: Callable[[Any], bool] = lambda unit: unit.path.exists()
    is_pinned: Callable[[Unit], bool] = lambda unit: False  # runs on one worker per GPU
    on_complete: Callable[[Unit], object] = lambda unit: None  # called in the parent
    is_barrier: bool = False  # no shard continues until all shards' units have run

    def list_pending_units(self) -> list[Unit]:
        return [unit for unit in self.units if not self.is_complete(unit)]


class WorkerPool(AbstractContextManager["WorkerPool"]):
    """Workers start on demand, and keep their caches until they are stopped."""

    @abstractmethod
    def execute_units(self, scheduler: UnitScheduler) -> Iterator[PendingUnit]:
        """Run the units of `scheduler`, and yield each when it finishes."""

    @abstractmethod
    def stop_workers(self) -> None:
        """Free the workers' memory. Later units start new workers."""

    def request_shutdown(self) -> None:
        """Let the workers exit while the caller continues. The pool must run no more units."""
        self.stop_workers()

    def __exit__(self, *_: object) -> None:
        self.stop_workers()

    def run_stage(self, stage: JobStage) -> dict[str, str]:
        """Run the pending units of `stage`, and return the reason for each scene that failed."""
        failed_scenes: dict[str, str] = {}
        total, units = sum(map(stage.get_size, stage.units)), stage.list_pending_units()
        if not units:
            report_already_done(stage.title, total)
            return failed_scenes
        pinned = [PendingUnit(stage.function, u) for u in units if stage.is_pinned(u)]
        shared = [PendingUnit(stage.function, u) for u in units if not stage.is_pinned(u)]
        with show_progress(stage.title, total, total - sum(map(stage.get_size, units))) as advance:
            for pending in self.execute_units(UnitScheduler(pinned, shared)):
                if isinstance(pending.result, SceneError):
                    failed_scenes[pending.result.scene] = pending.result.reason
                else:
                    stage.on_complete(pending.unit)
                pending.result, pending.retry_state = None, RetryState()
                advance(stage.get_size(pending.unit))
        return dict(sorted(failed_scenes.items()))

    def map[Unit, Result](
        self, function: Callable[[Unit], Result], units: Sequence[Unit]
    ) -> list[Result]:
        """Return the results of `function` on `units`, in order, computed by primary workers."""
        pending_units = [PendingUnit(function, unit) for unit in units]
        for pending in self.execute_units(UnitScheduler(pending_units, [])):
            if isinstance(pending.result, SceneError):
                raise pending.result
        return [pending.result for pending in pending_units]


class LocalPool(WorkerPool):
    def __init__(
        self, workers: int | None, gpus: Sequence[str] = (), shares_cores: bool = False
    ) -> None:
        check_worker_count(workers)
        count, self._workers = workers or get_default_worker_count(), []
        for index in range(count):
            # Set through the environment, so that the parent loads no GPU driver.
            environment = {VISIBLE_GPUS: gpus[index % len(gpus)]} if gpus else {}
            if shares_cores or count > 1:  # Mesa's threads would compete with the other workers
                environment["LP_NUM_THREADS"] = os.environ.get("LP_NUM_THREADS", "0")
            self._workers.append(WorkerHandle(environment))
        self._primary_count = max(len(gpus), 1)  # the first worker on each GPU
        self._adapts_to_memory = not workers and count > self._primary_count
        self._worker_bytes, self._active_count = WORKER_MEMORY_BYTES, count

    def run_stage(self, stage: JobStage) -> dict[str, str]:
        if self._adapts_to_memory:
            scenes = select_largest_scenes(stage.list_pending_units())
            self._worker_bytes = max([self._worker_bytes, *self.map(estimate_worker_bytes, scenes)])
        return super().run_stage(stage)

    def _update_active_count(self) -> None:
        """Limit the workers to those that fit in memory, by the estimate or their measured use."""
        used_bytes = [worker.measure_memory_bytes() for worker in self._workers]
        primary, others = used_bytes[: self._primary_count], used_bytes[self._primary_count :]
        # A primary worker may hold a large model, which the others never load.
        self._worker_bytes = max(self._worker_bytes, *others)
        reserved_bytes = sum(max(self._worker_bytes - used, 0) for used in primary)
        free_bytes = max(read_available_bytes() + sum(others) - reserved_bytes, 0)
        self._active_count = self._primary_count + free_bytes // self._worker_bytes

    def request_shutdown(self) -> None:
        for worker in self._workers:
            worker.request_shutdown()

    def stop_workers(self) -> None:
        self.request_shutdown()
        for worker in self._workers:
            worker.stop_process(SHUTDOWN_TIMEOUT_S)

    def execute_units(self, scheduler: UnitScheduler) -> Iterator[PendingUnit]:
        next_check_s = time.monotonic()
        while scheduler or any(worker.pending for worker in self._workers):
            if self._adapts_to_memory and time.monotonic() >= next_check_s:
                self._update_active_count()
                next_check_s = time.monotonic() + _MEMORY_CHECK_INTERVAL_S
            for index, worker in enumerate(self._workers):
                is_primary = index < self._primary_count
                if worker.pending:
                    continue
                if index >= self._active_count:
                    worker.request_shutdown()
                    worker.stop_process(SHUTDOWN_TIMEOUT_S)
                elif pending := scheduler.take_unit(index, is_primary):
                    worker.assign_unit(pending)
            busy = [worker for worker in self._workers if worker.pending]
            # Sending blocks until a worker has started, so all workers are started first.
            for worker in busy:
                worker.send_unit()
            start_s = time.monotonic()
            wait([worker.pipe for worker in busy], _POLL_INTERVAL_S)
            # Capped, so that time spent suspended (Ctrl-Z) counts towards no timeout.
            waited_s = min(time.monotonic() - start_s, 2 * _POLL_INTERVAL_S)
            yield from filter(None, [worker.poll_result(waited_s) for worker in busy])
