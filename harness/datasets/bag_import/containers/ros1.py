"""Read a ROS 1 bag of format 2.0, indexed or not."""

import contextlib
import io
import re
import struct
from pathlib import Path
from typing import BinaryIO

from harness.datasets.bag_import.containers import records
from harness.datasets.bag_import.containers.records import Channel, MessageStream, SerializedMessage
from scenes.common.errors import require

MAGIC = b"#ROSBAG V2.0\n"
_MESSAGE, _CHUNK, _CONNECTION = b"\x02", b"\x05", b"\x07"
_CHUNK_HEADER = re.compile(
    rb"[\x28\x29]\0{3}(.\0{3}(op=\x05|compression=(none|bz2|lz4)|size=.{4})){3}", re.DOTALL
)


def read_ros1_bag(path: Path) -> MessageStream:
    """Yield the messages in file order."""
    channels: dict[bytes, Channel] = {}
    with path.open("rb") as file:
        # The index repeats the connections, whose first definition may be in a corrupt chunk.
        with contextlib.suppress(*records.PARSE_ERRORS):
            file.seek(len(MAGIC))
            header = _parse_fields(_read_block(file))
            require(
                b"Aes" not in header.get(b"encryptor", b""),
                "it is encrypted. Run `rosbag decrypt` on it.",
            )
            if index_offset := struct.unpack("<Q", header[b"index_pos"])[0]:
                file.seek(index_offset)
                while file.peek(1):
                    list(_read_record(file, channels))
        file.seek(len(MAGIC))
        yield from records.read_with_recovery(
            file, lambda: _read_record(file, channels), _CHUNK_HEADER
        )


def _read_record(
    file: BinaryIO, channels: dict[bytes, Channel], is_nested: bool = False
) -> MessageStream:
    header = _parse_fields(_read_block(file))
    if header[b"op"] == _CHUNK and not is_nested:
        size_bytes = _read_size(file)
        # The chunk that was open when a recording was interrupted still has a size of zero.
        is_open = size_bytes == 0 and header[b"compression"] != b"none"
        stored = file.read(records.MAX_RECORD_BYTES if is_open else size_bytes)
        content = records.decompress_data(stored, header[b"compression"].decode())
        stream = io.BytesIO(content)
        while stream.tell() < len(content):
            yield from _read_record(stream, channels, is_nested=True)
        if is_open or (len(content),) != struct.unpack("<I", header[b"size"]):
            raise ValueError("A chunk is truncated")
        return
    data = _read_block(file)
    if header[b"op"] == _MESSAGE:
        seconds, nanoseconds = struct.unpack("<II", header[b"time"])
        channel = channels.get(header[b"conn"])
        yield SerializedMessage(channel, seconds * 10**9 + nanoseconds, data) if channel else None
    elif header[b"op"] == _CONNECTION:
        message_type = _parse_fields(data)[b"type"].decode()
        channels[header[b"conn"]] = Channel(header[b"topic"].decode(), message_type, "ros1")


def _read_size(file: BinaryIO) -> int:
    (size_bytes,) = struct.unpack("<I", file.read(4))
    records.check_record_size(size_bytes)
    return size_bytes


def _read_block(file: BinaryIO) -> bytes:
    """Return the next length-prefixed block."""
    size_bytes = _read_size(file)
    block = file.read(size_bytes)
    if len(block) < size_bytes:
        raise ValueError(f"A block has {len(block)} of {size_bytes} bytes")
    return block


def _parse_fields(block: bytes) -> dict[bytes, bytes]:
    """Return the name=value fields of a record header or a connection header."""
    fields, stream = {}, io.BytesIO(block)
    while stream.tell() < len(block):
        name, value = _read_block(stream).split(b"=", 1)
        fields[name] = value
    return fields
