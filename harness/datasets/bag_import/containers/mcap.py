"""Read an MCAP file of any profile, with or without chunks, summary or footer."""

import contextlib
import io
import re
import struct
import zlib
from pathlib import Path
from typing import BinaryIO

from harness.datasets.bag_import.containers import records
from harness.datasets.bag_import.containers.records import Channel, MessageStream, SerializedMessage

MAGIC = b"\x89MCAP0\r\n"
_FOOTER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK = 2, 3, 4, 5, 6
_FOOTER_BYTES = 37  # with the closing magic
_CHUNK_HEADER = re.compile(
    rb"\x06.{4}\0{4}.{20}\0{4}.{4}(\x04\0{3}zstd|\x03\0{3}lz4|\0{4})(?!\0{4}).{4}\0{4}", re.DOTALL
)


def read_mcap(path: Path) -> MessageStream:
    """Yield the messages in file order."""
    parser = _McapParser()
    with path.open("rb") as file:
        # The summary repeats the channels, whose first definition may be in a corrupt chunk.
        with contextlib.suppress(*records.PARSE_ERRORS):
            file.seek(-_FOOTER_BYTES, io.SEEK_END)
            opcode, _, summary_offset = struct.unpack("<BQQ", file.read(17))
            if opcode == _FOOTER and 0 < summary_offset < file.tell():
                file.seek(summary_offset)
                while file.peek(1):
                    list(parser.read_record(file))
        file.seek(len(MAGIC))
        yield from records.read_with_recovery(file, lambda: parser.read_record(file), _CHUNK_HEADER)


class _McapParser:
    def __init__(self) -> None:
        self._schema_names: dict[int, str] = {}
        self._channels: dict[int, Channel] = {}

    def read_record(self, file: BinaryIO, is_nested: bool = False) -> MessageStream:
        opcode, size_bytes = struct.unpack("<BQ", file.read(9))
        records.check_record_size(size_bytes)
        body = memoryview(file.read(size_bytes))
        if opcode == _CHUNK and not is_nested:
            yield from self._read_chunk(body, size_bytes)
        elif len(body) < size_bytes or opcode in (0, _CHUNK):
            raise ValueError(f"The record with opcode {opcode} is truncated or invalid")
        elif opcode == _MESSAGE:
            channel_id, _, log_time_ns = struct.unpack_from("<HIQ", body)
            channel = self._channels.get(channel_id)
            yield SerializedMessage(channel, log_time_ns, body[22:]) if channel else None
        elif opcode == _SCHEMA:
            (schema_id,) = struct.unpack_from("<H", body)
            self._schema_names[schema_id] = _read_string(body, 2)[0]
        elif opcode == _CHANNEL:
            channel_id, schema_id = struct.unpack_from("<HH", body)
            topic, offset = _read_string(body, 4)
            schema_name = self._schema_names.get(schema_id, "")
            self._channels[channel_id] = Channel(topic, schema_name, _read_string(body, offset)[0])
        elif opcode == _FOOTER and size_bytes == 20:
            file.read(len(MAGIC))

    def _read_chunk(self, body: memoryview, size_bytes: int) -> MessageStream:
        content_bytes, checksum = struct.unpack_from("<QI", body, 16)
        codec, offset = _read_string(body, 28)
        (stored_bytes,) = struct.unpack_from("<Q", body, offset)
        if offset + 8 + stored_bytes != size_bytes:
            raise ValueError(f"A chunk of {size_bytes} bytes declares {stored_bytes} of content")
        content = records.decompress_data(body[offset + 8 :], codec)
        is_truncated = len(body) < size_bytes
        if checksum and not is_truncated and zlib.crc32(content) != checksum:
            raise ValueError("A chunk's checksum does not match")
        stream = io.BytesIO(content)
        while stream.tell() < content_bytes:
            yield from self.read_record(stream, is_nested=True)


def _read_string(body: memoryview, offset: int) -> tuple[str, int]:
    """Return the string at `offset`, and the offset after it."""
    end = offset + 4 + struct.unpack_from("<I", body, offset)[0]
    return str(body[offset + 4 : end], "utf-8"), end
