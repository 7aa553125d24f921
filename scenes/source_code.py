"""This project's source files and their fingerprints."""

import functools
from pathlib import Path

from scenes.cache import hash_file, hash_values

PACKAGE_ROOT = Path(__file__).parents[1]
PACKAGES = ("agents", "harness", "policies", "reports", "scenes")


def list_source_files(*source_paths: str) -> list[Path]:
    """Return the Python files at or below `source_paths`, such as "scenes/robot"."""
    paths = [PACKAGE_ROOT / path for path in source_paths]
    if missing := [path for path in paths if not path.exists()]:
        raise FileNotFoundError(f"source_paths names {missing[0]}, which does not exist")
    return sorted({file for p in paths for file in (p.rglob("*.py") if p.is_dir() else [p])})


@functools.cache
def fingerprint_source(*source_paths: str) -> str:
    """Return a hash of the names and contents of the files at or below `source_paths`."""
    files = list_source_files(*source_paths)
    return hash_values({f.relative_to(PACKAGE_ROOT).as_posix(): hash_file(f) for f in files})
