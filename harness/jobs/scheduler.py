"""Assign units to idle workers. A worker stays in its scene, because opening one is slow."""

import itertools
from collections import deque
from collections.abc import Hashable, Iterable

from harness.jobs.worker_handle import PendingUnit


class UnitScheduler:
    def __init__(self, pinned: Iterable[PendingUnit], shared: Iterable[PendingUnit]) -> None:
        self._pinned, self._shared = _SceneQueue(pinned), _SceneQueue(shared)

    def __bool__(self) -> bool:
        return bool(self._pinned or self._shared)

    def take_unit(self, worker: Hashable, is_primary: bool) -> PendingUnit | None:
        """Return the next unit for `worker`. Only primary workers receive pinned units."""
        return (self._pinned if is_primary and self._pinned else self._shared).take_unit(worker)

    def requeue_unit(self, pending: PendingUnit, is_primary: bool) -> None:
        (self._pinned if is_primary else self._shared).waiting.appendleft(deque([pending]))


class _SceneQueue:
    def __init__(self, units: Iterable[PendingUnit]) -> None:
        by_scene = itertools.groupby(units, lambda each: getattr(each.unit, "scene", id(each)))
        self.waiting = deque(deque(group) for _, group in by_scene)
        self._started: dict[Hashable, deque[PendingUnit]] = {}

    def __bool__(self) -> bool:
        return bool(self.waiting) or any(self._started.values())

    def take_unit(self, worker: Hashable) -> PendingUnit | None:
        if not self._started.get(worker):
            if not self:
                return None
            longest = max(self._started.values(), key=len, default=deque())
            self._started[worker] = self.waiting.popleft() if self.waiting else longest
        return self._started[worker].popleft()
