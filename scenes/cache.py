"""A size-limited cache of derived files, keyed by content and built once under a lock."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import platformdirs
from filelock import FileLock

from scenes.cache_eviction import enforce_size_limit, lease_entry
from scenes.common.atomic_io import sync_file
from scenes.common.errors import UserError

_DEFAULT_LIMIT_GB = 20.0


def get_cache_root() -> Path:
    return Path(os.environ.get("NAVWAM_CACHE") or platformdirs.user_cache_dir("navwam-harness"))


def read_cache_limit_bytes() -> float:
    """Return the limit in $NAVWAM_CACHE_GB: gigabytes, with or without the suffix GB."""
    text = os.environ.get("NAVWAM_CACHE_GB", "").strip()
    with contextlib.suppress(ValueError):
        limit_gb = float(text.upper().removesuffix("GB")) if text else _DEFAULT_LIMIT_GB
        if limit_gb >= 0:
            return limit_gb * 1e9
    raise UserError(f"$NAVWAM_CACHE_GB is '{text}'. Give a number of gigabytes, such as 20 or 0.5.")


def hash_values(*values: object) -> str:
    """Return a 20-digit hexadecimal hash of JSON-like `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:20]


def hash_file(path: Path) -> str:
    status = path.stat()
    return _hash_file_version(os.path.realpath(path), status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=4096)
def _hash_file_version(path: str, _size: int, _modified_ns: int) -> str:
    """`path` is a string, because a memoised path would hold its cache entry's lease."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]


def get_cached_directory(kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """Return the entry for `key`. On a cache miss, `build` populates a directory first.

    No process evicts the entry while the returned path, or one derived from it, is referenced.
    """
    root = get_cache_root()
    entry = lease_entry(root, f"{kind}-{hash_values(key)}")
    if not entry.is_dir():
        limit_bytes = read_cache_limit_bytes()
        with FileLock(root / "locks" / kind / entry.name[-2:]):  # at most 256 lock files per kind
            if not entry.is_dir():
                temporary_path = entry.with_suffix(".draft")
                shutil.rmtree(temporary_path, ignore_errors=True)
                temporary_path.mkdir(parents=True)
                build(temporary_path)
                for file in filter(Path.is_file, temporary_path.rglob("*")):
                    sync_file(file)
                temporary_path.rename(entry)
                enforce_size_limit(root, entry, limit_bytes)
    os.utime(entry)
    return entry


def get_cached_arrays(
    kind: str, key: object, build: Callable[[], Mapping[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """Return the arrays for `key`, as `load_arrays` does."""
    return load_arrays(get_cached_directory(kind, key, lambda draft: save_arrays(draft, build())))


def save_arrays(directory: Path, arrays: Mapping[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        np.save(directory / f"{name}.npy", np.ascontiguousarray(array))


def load_arrays(entry: Path) -> dict[str, np.ndarray]:
    """Return the arrays in `entry`, memory-mapped read-only so that processes share them."""
    arrays = {}
    for file in entry.glob("*.npy"):
        mapping = np.load(file, mmap_mode="r")
        mapping.entry = entry  # holds the lease for as long as any view of the array exists
        arrays[file.stem] = np.asarray(mapping)
    return arrays
