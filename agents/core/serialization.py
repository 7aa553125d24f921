"""The openpi protocol's encoding: msgpack, with arrays as maps whose keys are bytes."""

from __future__ import annotations

import inspect
from typing import Any, Callable

import msgpack
import numpy as np

PROTOCOL = "navwam-harness"
PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 64_000_000


def filter_supported_options(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """Return the `options` that `function` accepts. Python 3.8 is limited to websockets 13."""
    parameters = inspect.signature(function).parameters
    return {key: value for key, value in options.items() if key in parameters}


def pack_message(message: dict[str, Any]) -> bytes:
    return msgpack.packb(message, default=_encode_array)


def unpack_message(data: bytes) -> dict[str, Any]:
    try:
        message = msgpack.unpackb(data, object_hook=_decode_array)
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError) as error:
        raise ValueError(f"The message is not openpi's msgpack ({error!r:.200}).") from error
    if not isinstance(message, dict):
        raise ValueError("The message is not a msgpack map.")
    return message


def _check_dtype(name: Any) -> np.dtype:
    dtype = np.dtype(name)
    if dtype.kind in "OVc":  # an object array read from bytes would be raw pointers
        raise ValueError(f"arrays of {dtype} cannot be sent")
    return dtype


def _encode_array(value: Any) -> dict[bytes, Any]:
    if isinstance(value, np.ndarray):
        fields = {b"__ndarray__": True, b"data": value.tobytes(), b"shape": value.shape}
    elif isinstance(value, np.generic):
        fields = {b"__npgeneric__": True, b"data": value.item()}
    else:
        raise TypeError(f"a {type(value).__name__} cannot be sent")
    return {**fields, b"dtype": _check_dtype(value.dtype).str}


def _decode_array(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" in fields:
        array = np.frombuffer(fields[b"data"], _check_dtype(fields[b"dtype"]))
        return array.reshape(fields[b"shape"]).copy()
    if b"__npgeneric__" in fields:
        return np.array(fields[b"data"], _check_dtype(fields[b"dtype"]).type)[()]
    return fields
