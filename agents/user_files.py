"""Find the files that determine a user's agent: its code, and the files that it reads on load."""

import ast
import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from agents.user_packages import find_user_spec, is_user_file
from scenes.cache import get_cache_root
from scenes.source_code import PACKAGES

_SYSTEM_DIRECTORIES = ("/dev", "/etc", "/proc", "/run", "/sys", "/usr")
_open_logs: list[list[tuple[str, bool]]] = []  # the path, and whether it was opened to write


@contextlib.contextmanager
def record_user_files() -> Iterator[set[Path]]:
    """Yield a set that receives the user's files that the block imports, or opens only to read."""
    _install_audit_hook()
    files: set[Path] = set()
    previous_modules = set(sys.modules)
    log: list[tuple[str, bool]] = []
    _open_logs.append(log)
    try:
        yield files
    finally:
        _open_logs.pop()
    written = {path for path, is_write in log if is_write}
    files.update(Path(path) for path, _ in log if path not in written and _is_data_file(Path(path)))
    for name in sys.modules.keys() - previous_modules:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if isinstance(file, str) and os.path.isfile(file) and _is_project_file(Path(file)):
            files.add(Path(file))


def find_imported_files(spec: ModuleSpec | None, files: Iterable[Path]) -> set[Path]:
    """Return `files`, the source of the top-level `spec`, and all user packages that they import.

    The source is parsed, so an import in a function that has not run yet is found too.
    """
    found: set[Path] = set()
    pending, visited_names = [*files, *_list_source_files(spec)], set(sys.stdlib_module_names)
    while pending:
        if (file := pending.pop().resolve()) not in found:
            found.add(file)
            for name in _parse_imported_names(file) - visited_names:
                visited_names.add(name)
                pending += _list_source_files(_find_user_module(name))
    return found


@functools.cache
def _install_audit_hook() -> None:
    def log_open(event: str, arguments: tuple[Any, ...]) -> None:
        if _open_logs and event == "open" and not isinstance(arguments[0], int):
            is_write = bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
            _open_logs[-1].append((os.path.abspath(os.fsdecode(arguments[0])), is_write))

    sys.addaudithook(log_open)


def _is_data_file(path: Path) -> bool:
    return path.suffix != ".pyc" and os.path.isfile(path) and _is_project_file(path)


def _is_project_file(path: Path) -> bool:
    """Libraries also read the system's files and their own caches, which change by themselves."""
    if not is_user_file(path) or path.is_relative_to(get_cache_root().absolute()):
        return False
    parts = Path(os.path.relpath(path)).parts
    is_hidden = any(part.startswith(".") and part != ".." for part in parts[:-1])
    is_system = parts[0] == ".." and any(map(path.is_relative_to, _SYSTEM_DIRECTORIES))
    return not (is_hidden or is_system)


def _find_user_module(name: str) -> ModuleSpec | None:
    if name in PACKAGES:
        return find_user_spec(name)
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # a module that was created without a spec, such as __main__
        return None
    if not spec:
        return None
    locations = spec.submodule_search_locations or _list_source_files(spec)
    is_outside = any(map(is_user_file, locations))
    return spec if is_outside or name in _list_locally_installed_names() else None


@functools.cache
def _list_locally_installed_names() -> set[str]:
    """Return the top-level names that pip installed from a directory or a repository, whose code
    can change while their version does not."""
    return {
        file.parts[0].removesuffix(".py")
        for distribution in importlib.metadata.distributions()
        if (origin := distribution.origin)
        and (hasattr(origin, "dir_info") or hasattr(origin, "vcs_info"))
        and distribution.read_text("INSTALLER") not in ("conda", "conda\n")
        for file in distribution.files or ()
    }


def _list_source_files(spec: ModuleSpec | None) -> list[Path]:
    if spec and spec.submodule_search_locations:
        return [
            file
            for location in spec.submodule_search_locations
            for file in Path(location).rglob("*.py")
        ]
    return [Path(spec.origin)] if spec and spec.origin and spec.has_location else []


def _parse_imported_names(file: Path) -> set[str]:
    """Return the top-level names in `file`'s absolute imports and `import_module` literals."""
    if file.suffix != ".py":
        return set()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
    except SyntaxError, ValueError, OSError:  # it cannot be imported either
        return set()
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(module=str(name), level=0):
                names.append(name)
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__")
                | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                names.append(name)
    return {name.partition(".")[0] for name in names} - {""}
