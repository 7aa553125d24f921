"""Read rosbag2's SQLite storage, of any schema version."""

import contextlib
import sqlite3
from pathlib import Path

from harness.datasets.bag_import.containers.records import (
    MAX_FILE_MESSAGES,
    Channel,
    ChannelFilter,
    MessageStream,
    SerializedMessage,
)

MAGIC = b"SQLite format 3\0"


def get_journal_path(path: Path) -> Path | None:
    """Return the write-ahead log that an interrupted recording left beside `path`, if any."""
    journal_path = path.with_name(f"{path.name}-wal")
    return journal_path if journal_path.exists() and journal_path.stat().st_size else None


def read_sqlite(path: Path, is_selected: ChannelFilter) -> MessageStream:
    """Yield the selected channels' messages in insertion order."""
    uri = path.resolve().as_uri() + ("" if get_journal_path(path) else "?immutable=1")
    with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
        try:
            database.execute("PRAGMA writable_schema = ON")  # accepts a truncated file
            topics = database.execute("SELECT id, name, type, serialization_format FROM topics")
            channels = {row[0]: Channel(*map(str, row[1:])) for row in topics}
        except sqlite3.DatabaseError, UnicodeDecodeError:
            yield None
            return
        selected = {key: channel for key, channel in channels.items() if is_selected(channel)}
        yield from _read_rows(database, selected)


def _read_rows(database: sqlite3.Connection, channels: dict[int, Channel]) -> MessageStream:
    """Yield the messages of `channels`, skipping corrupt pages with exponential backoff."""
    query = (
        "SELECT id, topic_id, timestamp, data FROM messages WHERE id >= ? "
        f"AND topic_id IN ({', '.join('?' * len(channels))}) ORDER BY id"
    )
    next_id, skip_count = 0, 0
    while next_id < MAX_FILE_MESSAGES:
        try:
            for row_id, topic_id, time_ns, data in database.execute(query, [next_id, *channels]):
                is_ordered = next_id <= row_id < MAX_FILE_MESSAGES
                if is_ordered and isinstance(time_ns, int) and isinstance(data, bytes):
                    next_id, skip_count = row_id + 1, 0
                    yield SerializedMessage(channels[topic_id], time_ns, data, row_id)
                else:
                    yield None
            return
        except sqlite3.DatabaseError, UnicodeDecodeError:
            if not skip_count:
                yield None
            skip_count += 1 + skip_count // 4
            next_id += skip_count
