"""A pool that runs units in the calling process, which saves the start-up of a worker."""

from collections.abc import Callable, Iterator

from harness.jobs.errors import SceneError
from harness.jobs.pool import WorkerPool
from harness.jobs.scheduler import UnitScheduler
from harness.jobs.worker_handle import PendingUnit


class InProcessPool(WorkerPool):
    """It enforces no timeouts and survives no crash. `close_caches` frees what units kept open."""

    def __init__(self, close_caches: Callable[[], object]) -> None:
        self._close_caches = close_caches

    def execute_units(self, scheduler: UnitScheduler) -> Iterator[PendingUnit]:
        while pending := scheduler.take_unit(0, is_primary=True):
            try:
                pending.result = pending.function(pending.unit)
            except SceneError as error:
                pending.result = error
            yield pending

    def stop_workers(self) -> None:
        self._close_caches()
