"""The wire format of subprocess calls: one line of JSON, then the bytes of its arrays.

It is not msgpack, so that the worker's environment needs nothing installed but NumPy.
"""

from __future__ import annotations

import json
from typing import IO, Any

import numpy as np


def write_message(stream: IO[bytes], message: dict[str, Any]) -> None:
    """Write `message`. Write nothing if it holds more than JSON values and numeric arrays."""
    arrays = []

    def encode_array(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays.append(np.asarray(value))
        if arrays[-1].dtype.kind not in "biuf":
            raise TypeError(f"a {type(value).__name__} of {arrays[-1].dtype} cannot be sent")
        return {"__array__": [arrays[-1].dtype.str, arrays[-1].shape]}

    stream.write(json.dumps(message, default=encode_array).encode() + b"\n")
    for array in arrays:
        stream.write(array.tobytes())
    stream.flush()


def read_message(stream: IO[bytes]) -> dict[str, Any]:
    """Return the next message. Raise EOFError if `stream` ends before it is complete."""

    def decode_array(fields: dict[str, Any]) -> Any:
        if "__array__" not in fields:
            return fields
        dtype, shape = fields["__array__"]
        size_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        data = stream.read(size_bytes)
        if len(data) < size_bytes:
            raise EOFError
        return np.frombuffer(data, dtype).reshape(shape).copy()

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line, object_hook=decode_array)
