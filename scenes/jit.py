"""Numba compilation, with machine code stored in the cache directory."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import config

from scenes.cache import get_cache_root, hash_file, hash_values

_files_by_module: dict[str, set[str]] = {}


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` compiled as an entry point for Python callers."""
    # Numba invalidates its cache when the kernel's file changes, but not when a callee's does.
    key = hash_values([hash_file(Path(file)) for file in _collect_source_files(function)])
    previous_directory = config.CACHE_DIR
    config.CACHE_DIR = str(get_cache_root() / "kernels" / key)
    try:
        return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))
    finally:
        config.CACHE_DIR = previous_directory


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` compiled for inlining into kernels. It must not allocate."""
    _collect_source_files(function)
    # Without reference counting, passing arrays in an inner loop has no overhead.
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(error_model="numpy", forceinline=True, **options)(function))


def _collect_source_files(function: Callable[..., Any]) -> list[str]:
    files = _files_by_module.setdefault(function.__module__, {inspect.getfile(function)})
    for value in function.__globals__.values():
        if numba.extending.is_jitted(value):
            files |= _files_by_module[value.__module__]
        elif inspect.ismodule(value) and value.__name__.startswith("scenes."):
            files.add(inspect.getfile(value))  # its constants and intrinsics are compiled in
    return sorted(files)
