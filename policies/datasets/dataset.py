"""The dataset interface: metadata, and trajectories read one partition at a time."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from policies.datasets.trajectory import Trajectory, UnreadableError, UnreadableTrajectory

type NameFilter = Container[str] | None
type SkipList = list[UnreadableTrajectory]
type Progress = Callable[[int], None]  # receives counts of processed trajectories


class Partition(NamedTuple):
    trajectories: list[Trajectory]
    unreadable: SkipList


class Dataset(ABC):
    """Cheap to open and to pickle. Partitions can be read in any order, thread or process."""

    kind: str  # parquet, gnm or sit
    name: str  # of the public dataset if it is recognised, and otherwise of the directory
    domain: str = "other"  # or houses, hm3d, or a public dataset's name
    directory: Path
    spacing_m: float | None = None  # the length of NWM's waypoint unit, where it is known
    manifest: dict[str, Any] | None = None  # of simulated data, which alone has `labels`
    piece_count: int

    @property
    @abstractmethod
    def step_s(self) -> float:
        """Seconds between frames. Raises UserError if that is unknown."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the trajectory count, including unreadable trajectories."""

    @abstractmethod
    def read(self, piece: int, images: bool = True, only: NameFilter = None) -> Partition:
        """Return partition `piece` (a few dozen trajectories), restricted to the names in `only`.

        With `images=False`, images and large labels are not read.
        """

    @abstractmethod
    def _iterate_identity(self) -> Iterable[object]:
        """Yield JSON-serializable values that change when the data does."""

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the dataset's contents, independent of its location."""
        state = hashlib.sha256(repr(self.step_s).encode())
        for part in self._iterate_identity():
            state.update(json.dumps(part, sort_keys=True).encode())
        return state.hexdigest()[:20]

    def stream(self, unreadable: SkipList, images: bool = True) -> Iterator[Trajectory]:
        """Yield readable trajectories a partition at a time; append the rest to `unreadable`."""
        for index in range(self.piece_count):
            partition = self.read(index, images)
            unreadable.extend(partition.unreadable)
            yield from partition.trajectories

    def map_trajectories[T](
        self, convert: Callable[[Trajectory], T], skipped: SkipList, advance: Progress, threads: int
    ) -> Iterator[tuple[Trajectory, T]]:
        """Yield (trajectory, result of `convert`) in order; add unreadable ones to `skipped`."""

        def try_convert(trajectory: Trajectory) -> tuple[Trajectory, T] | UnreadableTrajectory:
            try:
                return trajectory, convert(trajectory)
            except UnreadableError as error:
                return UnreadableTrajectory(trajectory.name, str(error))

        unreadable: SkipList = []  # separate, so that the order does not depend on `threads`
        with ThreadPoolExecutor(threads) as pool:
            for result in pool.map(try_convert, self.stream(unreadable), buffersize=2 * threads):
                if isinstance(result, UnreadableTrajectory):
                    skipped.append(result)
                else:
                    yield result
                advance(1)
        advance(len(unreadable))
        skipped[:0] = unreadable


def describe_unreadable(unreadable: SkipList, total: int, max_names: int = 10) -> str:
    """Return a message that counts `unreadable` and lists the first `max_names`."""
    lines = [f"  {name}: {reason}" for name, reason in unreadable[:max_names]]
    if len(unreadable) > max_names:
        lines.append(f"  and {len(unreadable) - max_names:,} more")
    return "\n".join([f"{len(unreadable):,} of {total:,} trajectories are unreadable:", *lines])
