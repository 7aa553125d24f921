"""The PLY container: its header, and its elements as arrays, which trimesh decodes."""

import io
import re
import struct
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scenes.files.limits import check_file_size

type Columns = dict[str, np.ndarray]  # by property name, each of shape (rows, values)

_MAX_HEADER_BYTES = 1_000_000
_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPE_NAMES = {
    "b": "char int8",
    "B": "uchar uint8",
    "h": "short int16",
    "H": "ushort uint16",
    "i": "int int32",
    "I": "uint uint32",
    "q": "int64",
    "Q": "uint64",
    "f": "float float32",
    "d": "double float64",
}
_TYPE_CODES = {name: code for code, names in _TYPE_NAMES.items() for name in names.split()}


class Element(NamedTuple):
    row_count: int
    properties: dict[str, list[str]]  # by name: [type], or [length type, item type] for a list


class PlyFile:
    """Use within `translate_parse_errors`. The constructor reads only the header."""

    def __init__(self, path: Path) -> None:
        check_file_size(path)
        with path.open("rb") as file:
            start = file.read(_MAX_HEADER_BYTES)
        header = re.match(rb"(?:\xef\xbb\xbf)?ply\s(.*?)\nend_header[ \t]*\r?\n", start, re.DOTALL)
        if not header:
            raise ValueError("it has no PLY header")
        self.path, self._body_offset = path, header.end()
        self.elements: dict[str, Element] = {}
        self.texture_names: list[str] = []
        self._format, properties = "", dict[str, list[str]]()
        for line in header[1].decode(errors="surrogateescape").splitlines():
            match line.split():
                case ["format", name, *_]:
                    self._format = name
                case ["element", name, count]:
                    self.elements[name] = Element(int(count), properties := {})
                case ["property", "list", length_type, item_type, name]:
                    properties[name] = [length_type, item_type]
                case ["property", value_type, name]:
                    properties[name] = [value_type]
                case ["comment", keyword, _, *_] if keyword.lower() == "texturefile":
                    self.texture_names.append(line.split(None, 2)[2].strip())
        if self._format not in _BYTE_ORDERS or any(e.row_count < 0 for e in self.elements.values()):
            raise ValueError("its header has an unknown format or a negative element count")

    def get_row_count(self, name: str) -> int:
        return self.elements[name].row_count if name in self.elements else 0

    def read_elements(self, *names: str) -> dict[str, list[Columns]]:
        """Return the rows of each element in `names`, grouped by the lengths of their lists.

        trimesh cannot decode a binary element whose lists vary in length, so it gets one group at
        a time.
        """
        body = memoryview(self.path.read_bytes())[self._body_offset :]
        is_ascii = self._format == "ascii"
        lines = list(filter(bytes.strip, bytes(body).splitlines())) if is_ascii else []
        decoded, offset = dict[str, list[Columns]](), 0
        for name, element in self.elements.items():
            if len(decoded) == len(names) or not element.row_count:
                continue
            if is_ascii:
                groups = _group_text_rows(lines[offset : offset + element.row_count], element)
                offset += element.row_count
            else:
                groups = _group_binary_rows(body[offset:], element, _BYTE_ORDERS[self._format])
                offset += sum(len(data) for _, data in groups)
            if offset > len(lines if is_ascii else body):
                raise ValueError(f"it ends within the {element.row_count:,} rows of '{name}'")
            if name in names:
                decoded[name] = [self._decode_rows(element, *group) for group in groups]
        return decoded

    def _decode_rows(self, element: Element, row_count: int, data: bytes) -> Columns:
        from trimesh.exchange.ply import load_ply

        # trimesh returns an element uninterpreted if its name is neither `vertex` nor `face`.
        header = ["ply", f"format {self._format} 1.0", f"element rows {row_count}"]
        for index, types in enumerate(element.properties.values()):
            header.append(f"property {'list ' * (len(types) - 1)}{' '.join(types)} p{index}")
        file = io.BytesIO("\n".join([*header, "end_header\n"]).encode() + data)
        rows = load_ply(file, skip_materials=True)["metadata"]["_ply_raw"]["rows"]["data"]
        columns = {}
        for index, (name, types) in enumerate(element.properties.items()):
            values = rows[f"p{index}"]
            values = values["f1"] if values.dtype.names else values
            columns[name] = values.reshape(row_count, -1).astype(_TYPE_CODES[types[-1]])
        return columns


def _group_text_rows(lines: list[bytes], element: Element) -> list[tuple[int, bytes]]:
    """Return the row count and the text of each group of `lines` with equally many values."""
    groups = defaultdict(list)
    for line in lines:
        groups[len(line.split())].append(line)
    for rows in groups.values():  # trimesh accepts rows with missing values
        values, count = rows[-1].split(), 0
        for types in element.properties.values():
            count += 1 + (int(values[count]) if len(types) > 1 and count < len(values) else 0)
        if count > len(values):
            raise ValueError(f"a row has {len(values)} of its {count} values")
    return [(len(rows), b"\n".join(rows)) for rows in groups.values()]


def _group_binary_rows(data: memoryview, element: Element, order: str) -> list[tuple[int, bytes]]:
    """Return the row count and the bytes of each group of rows with equal list lengths."""
    layouts = [
        [struct.Struct(order + _TYPE_CODES[name]) for name in types]
        for types in element.properties.values()
    ]

    def measure_row(start: int) -> tuple[int, tuple[tuple[int, str, int], ...]]:
        """Return the row's size, and the offset, format and value of each of its list lengths."""
        size, lengths = 0, []
        for first, *item in layouts:
            if item:
                length = first.unpack_from(data, start + size)[0]
                if length < 0:
                    raise ValueError("a list has a negative length")
                lengths.append((size, first.format, length))
                size += length * item[0].size
            size += first.size
        return size, tuple(lengths)

    truncated = ValueError(f"it ends within an element of {element.row_count:,} rows")
    row_bytes, lengths = measure_row(0)
    if row_bytes * element.row_count <= len(data) and all(
        (np.ndarray(element.row_count, code, data, offset, (row_bytes,)) == length).all()
        for offset, code, length in lengths
    ):
        return [(element.row_count, bytes(data[: row_bytes * element.row_count]))]
    if not lengths:
        raise truncated
    groups, start = defaultdict[tuple, bytearray](bytearray), 0
    for _ in range(element.row_count):
        if start >= len(data):
            raise truncated
        layout = measure_row(start)
        groups[layout] += data[start : start + layout[0]]
        start += layout[0]
    if start > len(data):
        raise truncated
    return [(len(rows) // layout[0], bytes(rows)) for layout, rows in groups.items()]
