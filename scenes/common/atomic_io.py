"""Atomic file writes, and versioned JSON records."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any, Iterator

from scenes.common.errors import UserError, require


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block completes."""
    temporary_path = path.with_name(f".{path.name}.draft")
    try:
        yield temporary_path
        sync_file(temporary_path)
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def sync_file(path: Path) -> None:
    """Flush `path` to disk. Otherwise a power failure can keep its name but lose its content."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_json(path: Path, record: dict[str, Any]) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


def read_json(path: Path, format_version: int) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        check_version(record["format_version"], format_version, path)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is damaged ({error}). Restore it, or use another directory."
        ) from error
    return record


def check_version(version: int, max_version: int, path: Path) -> None:
    require(
        version <= max_version,
        f"{path} has format version {version}, and this release reads up to {max_version}. "
        "Upgrade navwam-harness.",
    )
