"""Hold the cache to its size limit, without deleting an entry that any process has leased.

A lease is a shared POSIX lock on one byte of a lock file. It therefore needs no file descriptor
of its own, works over NFS, and ends when its process dies.
"""

import contextlib
import functools
import os
import shutil
import sys
import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

from filelock import FileLock

if sys.platform != "win32":
    import fcntl

_LOW_WATERMARK = 0.9  # of the limit, so that a full cache is not scanned on every miss
_SCAN_INTERVAL = 100  # new entries; a scan also counts drafts and entries of other releases


class _LeaseTable:
    """The leases of this process in one cache. A process's own POSIX locks never conflict."""

    def __init__(self, lock_path: Path) -> None:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o666)
        self._counts: Counter[int] = Counter()
        self._mutex = threading.RLock()  # garbage collection can call `release_lock` at any point

    def _set_lock(self, offset: int, mode: Literal["shared", "exclusive", "unlocked"]) -> None:
        if sys.platform != "win32":  # Windows does not rename a directory that has open files
            try_exclusive = fcntl.LOCK_EX | fcntl.LOCK_NB
            flags = {"shared": fcntl.LOCK_SH, "exclusive": try_exclusive, "unlocked": fcntl.LOCK_UN}
            fcntl.lockf(self._descriptor, flags[mode], 1, offset)

    def acquire_lock(self, offset: int) -> None:
        with self._mutex:
            self._counts[offset] += 1
            self._set_lock(offset, "shared")

    def release_lock(self, offset: int) -> None:
        with self._mutex:
            self._counts[offset] -= 1
            if not self._counts[offset]:
                del self._counts[offset]
                self._set_lock(offset, "unlocked")

    @contextlib.contextmanager
    def lock_exclusively(self, offset: int) -> Iterator[None]:
        """Raise OSError if any process has a lease at `offset`."""
        with self._mutex:
            if self._counts[offset]:
                raise BlockingIOError
            self._set_lock(offset, "exclusive")
            try:
                yield
            finally:
                self._set_lock(offset, "unlocked")


@functools.cache
def _open_lease_table(real_root: str) -> _LeaseTable:
    """Return the one table of a cache: closing a second descriptor would release every lock."""
    return _LeaseTable(Path(real_root, "locks", "leases"))


class _Lease:
    def __init__(self, table: _LeaseTable, offset: int) -> None:
        table.acquire_lock(offset)
        weakref.finalize(self, table.release_lock, offset)


class _LeasedPath(Path):
    """A path that holds a lease, as do the paths derived from it. It pickles as a plain path."""

    lease: _Lease | None = None

    def with_segments(self, *segments: str | os.PathLike[str]) -> Self:
        path = type(self)(*segments)
        path.lease = self.lease
        return path

    def __reduce__(self) -> tuple[Any, ...]:
        return Path, (str(self),)


def lease_entry(root: Path, name: str) -> Path:
    """Return the path of entry `name`, which is leased until that path is garbage-collected."""
    entry = _LeasedPath(root, "entries", name)
    entry.lease = _Lease(_open_lease_table(os.path.realpath(root)), _get_lock_offset(entry))
    return entry


def _get_lock_offset(entry: Path) -> int:
    """Return the byte for `entry` and its draft. A hash collision only delays an eviction."""
    return zlib.crc32(entry.stem.encode()) >> 1


def enforce_size_limit(root: Path, new_entry: Path, limit_bytes: float) -> None:
    """Add `new_entry` to the cache's recorded size, and evict if that exceeds `limit_bytes`."""
    record = root / "size"
    with FileLock(root / "locks" / "size"):
        try:
            size_bytes, added_count = map(int, record.read_text().split())
        except FileNotFoundError, ValueError:
            size_bytes, added_count = 0, _SCAN_INTERVAL
        size_bytes, added_count = size_bytes + _measure_bytes(new_entry), added_count + 1
        if size_bytes > limit_bytes or added_count > _SCAN_INTERVAL:
            size_bytes, added_count = _evict_entries(root, limit_bytes), 0
        record.write_text(f"{size_bytes} {added_count}")


def _measure_bytes(entry: Path) -> int:
    return sum(
        (parent / name).stat().st_size for parent, _, names in entry.walk() for name in names
    )


def _evict_entries(root: Path, limit_bytes: float) -> int:
    """Delete the least recently used entries that have no lease. Return the remaining bytes."""
    entries, table = [], _open_lease_table(os.path.realpath(root))
    for entry in (root / "entries").iterdir():
        with contextlib.suppress(FileNotFoundError):  # a draft that has just been renamed
            entries.append((entry.stat().st_mtime, _measure_bytes(entry), entry))
    total_bytes = sum(size_bytes for _, size_bytes, _ in entries)
    target_bytes = limit_bytes * _LOW_WATERMARK if total_bytes > limit_bytes else limit_bytes
    for _, size_bytes, entry in sorted(entries):
        if total_bytes <= target_bytes:
            break
        with contextlib.suppress(OSError):  # it is leased, or another user owns it
            with table.lock_exclusively(_get_lock_offset(entry)):
                # Renamed first, so that a partially deleted entry is never read.
                dropped = entry.rename(entry.with_suffix(".dropped"))
            shutil.rmtree(dropped)
            total_bytes -= size_bytes
    return total_bytes
