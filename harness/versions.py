"""The software versions that every output records."""

import platform
from importlib import metadata

from scenes.simulators.factory import describe_backend

_PACKAGES = ("navwam-harness", "numpy", "numba", "torch")


def get_versions(simulator: str | None = None) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "not installed"
    return versions | describe_backend(simulator) if simulator else versions
