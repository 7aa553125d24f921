"""Read the pickles of robot datasets without executing code that they reference."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from policies.datasets.trajectory import UnreadableError

_MAX_FILE_BYTES = 256 << 20


class _SafeDtype:
    """Replaces np.dtype while unpickling, because NumPy's classes trust their pickled state."""

    def __init__(self, code: str, *_flags: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufOU":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _SafeArray:
    def __init__(self, *_placeholders: object) -> None:
        self.values: Any = []

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        self.values = _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(data: Any, dtype: _SafeDtype, shape: tuple[int, ...], order: Any = "C") -> Any:
    if dtype.dtype.kind == "O":
        cells = np.empty(len(data), object)
        for index, cell in enumerate(data):
            cells[index] = _to_builtin(cell)
        return cells.reshape(shape).tolist()
    data = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order).tolist()


def _to_builtin(value: Any) -> Any:
    if isinstance(value, _SafeArray):
        return value.values
    if isinstance(value, dict):
        return {key: _to_builtin(entry) for key, entry in value.items()}
    return [_to_builtin(entry) for entry in value] if isinstance(value, (list, tuple)) else value


_ALLOWED_GLOBALS = {
    ("numpy", "_reconstruct"): _SafeArray,
    ("numpy", "ndarray"): _SafeArray,
    ("numpy", "dtype"): _SafeDtype,
    ("numpy", "_frombuffer"): _from_buffer,
    ("numpy", "scalar"): lambda dtype, data: _from_buffer(data, dtype, ()),
    ("numpy", "array"): lambda values, _dtype=None: values,
    ("_codecs", "encode"): lambda text, _codec: text,  # protocol 2's encoding of bytes
    ("__builtin__", "bytes"): lambda: b"",
    ("collections", "OrderedDict"): dict,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (key := (module.partition(".")[0], name)) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name} is not a plain value or a NumPy array")
        return _ALLOWED_GLOBALS[key]


def read_pickle(path: Path) -> Any:
    """Return the dicts, lists, strings and numbers in `path`. Arrays and tuples become lists."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is over {_MAX_FILE_BYTES >> 20} MB")
        unpickler = _RestrictedUnpickler(io.BytesIO(path.read_bytes()), encoding="latin1")
        return _to_builtin(unpickler.load())
    except Exception as error:  # a damaged pickle can raise anything
        raise UnreadableError(f"{path} cannot be read ({error})") from error
