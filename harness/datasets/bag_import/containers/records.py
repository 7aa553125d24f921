"""The types and the error recovery that the storage formats share."""

import bz2
import mmap
import re
import struct
from collections.abc import Callable, Iterator
from compression import zstd
from typing import BinaryIO, NamedTuple

MAX_RECORD_BYTES = 2**30  # of a chunk or a message, decompressed
MAX_FILE_MESSAGES = 2**36
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
# lz4 raises RuntimeError, and bz2 raises OSError.
PARSE_ERRORS = (ValueError, KeyError, struct.error, zstd.ZstdError, RuntimeError, OSError)


class Channel(NamedTuple):
    topic: str
    message_type: str  # such as sensor_msgs/Image or sensor_msgs/msg/Image
    encoding: str  # such as ros1, cdr or protobuf


class SerializedMessage(NamedTuple):
    channel: Channel
    recording_time_ns: int
    data: bytes | memoryview
    sequence: int = 0  # increases through a bag, and is the same on every read


type ChannelFilter = Callable[[Channel], bool]
type MessageStream = Iterator[SerializedMessage | None]  # None marks a corrupt region


def decompress_data(data: bytes | memoryview, codec: str) -> memoryview:
    """Return `data` decompressed, or the decodable prefix if it is truncated."""
    import lz4.frame

    if codec in ("", "none"):
        return memoryview(data)
    decompressor = {
        "bz2": bz2.BZ2Decompressor,
        "lz4": lz4.frame.LZ4FrameDecompressor,
        "zstd": zstd.ZstdDecompressor,
    }[codec]()
    blocks, size_bytes, pending = [], 0, bytes(data)
    while not decompressor.eof and (block := decompressor.decompress(pending, 2**22)):
        blocks.append(block)
        size_bytes, pending = size_bytes + len(block), b""
        check_record_size(size_bytes)
    return memoryview(b"".join(blocks))


def check_record_size(size_bytes: int) -> None:
    if size_bytes > MAX_RECORD_BYTES:
        raise ValueError(f"A record of {size_bytes:,} bytes exceeds {MAX_RECORD_BYTES:,}")


def read_with_recovery(
    file: BinaryIO, read_record: Callable[[], MessageStream], chunk_header: re.Pattern[bytes]
) -> MessageStream:
    """Yield the messages of each remaining record. After an error, seek the next `chunk_header`."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        while (offset := file.tell()) < len(contents):
            try:
                yield from read_record()
            except PARSE_ERRORS:
                yield None
                match = chunk_header.search(contents, offset + 1)
                file.seek(match.start() if match else len(contents))
