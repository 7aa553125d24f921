"""Open the storage files of a bag, whose formats are detected from their contents."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from compression import zstd
from pathlib import Path

from harness.datasets.bag_import.containers import mcap, ros1, sqlite
from harness.datasets.bag_import.containers.records import (
    MAX_FILE_MESSAGES,
    ZSTD_MAGIC,
    ChannelFilter,
    MessageStream,
)
from scenes.common.errors import UserError


@contextlib.contextmanager
def stage_files(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield `paths`, with temporary copies of those that need decompression or recovery."""
    with tempfile.TemporaryDirectory(prefix="navwam-bag-") as directory:
        yield [_stage_file(path, Path(directory, str(index))) for index, path in enumerate(paths)]


def read_messages(paths: Sequence[Path], is_selected: ChannelFilter) -> MessageStream:
    """Yield the messages of the selected channels in file order, and None for corrupt regions."""
    is_selected = functools.cache(is_selected)
    for file_index, path in enumerate(paths):
        for index, message in enumerate(_read_file(path, is_selected)):
            if not message:
                yield None
            elif is_selected(message.channel):
                # SQLite omits other channels, so it supplies its row ID.
                sequence = file_index * MAX_FILE_MESSAGES + (message.sequence or index)
                yield message._replace(sequence=sequence)


def _read_file(path: Path, is_selected: ChannelFilter) -> MessageStream:
    magic = _read_magic(path)
    if magic.startswith(mcap.MAGIC):
        return mcap.read_mcap(path)
    if magic.startswith(ros1.MAGIC):
        return ros1.read_ros1_bag(path)
    if magic.startswith(sqlite.MAGIC):
        return sqlite.read_sqlite(path, is_selected)
    if magic.startswith(b"#ROS") and b" V1." in magic:
        raise UserError("it has bag format 1. Convert it to format 2.0 with `rosbag fix`.")
    return iter([None])


def _read_magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)


def _stage_file(path: Path, copy_path: Path) -> Path:
    if _read_magic(path).startswith(ZSTD_MAGIC):
        # The storage readers detect that the decodable prefix of a corrupt file is truncated.
        with (
            zstd.open(path) as source,
            copy_path.open("wb") as target,
            contextlib.suppress(EOFError, zstd.ZstdError),
        ):
            while block := source.read1(2**20):
                target.write(block)
        return copy_path
    if journal_path := sqlite.get_journal_path(path):  # SQLite writes to a file to recover it
        shutil.copyfile(journal_path, f"{copy_path}-wal")
        return shutil.copyfile(path, copy_path)
    return path
