"""An output directory belongs to one job, and each shard to one process at a time."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from harness.jobs.sharding import UNSHARDED, Shard
from scenes.common.atomic_io import read_json, write_json
from scenes.common.errors import UserError, require


def create_metadata_lock(directory: Path) -> FileLock:
    """Return the lock that serializes shards' writes to shared files in `directory`."""
    return FileLock(directory / ".turn")


@contextlib.contextmanager
def claim_output_directory(
    record_path: Path, record: dict[str, Any], shard: Shard = UNSHARDED
) -> Iterator[None]:
    """Lock `shard`, and write `record` to `record_path` or check that its settings match."""
    directory = record_path.parent
    directory.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        with create_metadata_lock(directory):
            try:
                for lock_path in directory.glob(".lock*"):  # other shard counts overlap this shard
                    if not lock_path.name.endswith(f"-of-{shard.count}"):
                        with FileLock(lock_path, timeout=0):
                            pass
                stack.enter_context(FileLock(directory / f".lock{shard.suffix}", timeout=0))
            except Timeout:
                message = f"Another process is writing {directory}. Wait, or change --out."
                raise UserError(message) from None
            _write_or_check_record(record_path, record)
        yield


def describe_changed_settings(stored: dict[str, Any], settings: dict[str, Any]) -> str:
    """Return the comma-separated keys whose values differ between `stored` and `settings`."""
    current = json.loads(json.dumps(settings))
    return ", ".join(key for key in {**current, **stored} if stored.get(key) != current.get(key))


def _write_or_check_record(record_path: Path, record: dict[str, Any]) -> None:
    directory = record_path.parent
    if record_path.exists():
        stored = read_json(record_path, record["format_version"]).get("settings", {})
        changed = describe_changed_settings(stored, record["settings"])
        require(not changed, f"{directory} has other settings ({changed}). Change --out.")
    elif any(not child.name.startswith(".") for child in directory.iterdir()):
        raise UserError(f"{directory} already holds other files. Give --out an empty directory.")
    else:
        write_json(record_path, record)
