"""Keep a researcher's `agents/`, `policies/`, `reports/` or `scenes/` from shadowing ours.

This module is imported before those packages, so it uses the standard library alone.
"""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

COMMAND_VARIABLE = "NAVWAM_IS_COMMAND"  # set for workers that do not inherit sys.path
_PACKAGES = ("agents", "harness", "policies", "reports", "scenes")
_PACKAGE_ROOT = Path(__file__).resolve().parents[1]


def is_command_process() -> bool:
    """Return whether this process is ours, and not a user's program that imports `harness`."""
    if sys.argv[:1] == ["-m"]:  # Python is still importing the module that -m names
        module = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
        return module.partition(".")[0] == "harness"
    return COMMAND_VARIABLE in os.environ


def demote_shadowing_paths() -> None:
    """Move to the end of `sys.path` each other directory that has a package named as ours."""
    sys.path.sort(key=_has_conflicting_package)


def _has_conflicting_package(entry: str) -> bool:
    specs = (PathFinder.find_spec(name, [entry]) for name in _PACKAGES)
    return Path(entry).resolve() != _PACKAGE_ROOT and any(spec and spec.origin for spec in specs)
