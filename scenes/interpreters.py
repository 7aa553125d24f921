"""Other Python environments, in which this package is not installed."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from scenes.cache import get_cached_directory
from scenes.common.rpc_client import Interpreter
from scenes.source_code import PACKAGE_ROOT, fingerprint_source, list_source_files

_RPC_SOURCE = ("scenes/common", "scenes/robot")  # workers may import these Python 3.8 packages
_EXECUTABLES = ("bin/python", "Scripts/python.exe", "python.exe")
_leased_copies: set[Path] = set()  # the cache does not evict a referenced path


def find_python(location: str | os.PathLike[str]) -> str | None:
    """Return the interpreter at `location`: an executable, an environment or a name on the PATH."""
    path = Path(location).expanduser()
    candidates = [*(path / executable for executable in _EXECUTABLES), path]
    found = next(filter(Path.is_file, candidates), None) or shutil.which(location)
    return found and os.path.abspath(found)  # not resolved: a venv's python is a symbolic link


def prepare_interpreter(
    executable: str,
    source_paths: Sequence[str],
    environment: Mapping[str, str] | None = None,
) -> Interpreter:
    """Return an interpreter that can import `source_paths`, our files or directories.

    They are copied, because their parent may be a site-packages that holds our torch and NumPy.
    """
    source_paths = (*_RPC_SOURCE, *source_paths)

    def copy_source(directory: Path) -> None:
        for file in list_source_files(*source_paths):
            relative_path = file.relative_to(PACKAGE_ROOT)
            (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, directory / relative_path)
            for package in relative_path.parents[:-1]:
                (directory / package / "__init__.py").touch()

    copy = get_cached_directory("worker-code", fingerprint_source(*source_paths), copy_source)
    _leased_copies.add(copy)
    return Interpreter(executable, [str(copy.absolute())], environment or {}, captures_output=True)
