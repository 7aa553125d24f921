"""Scene files, navmeshes, procedural houses and simulators."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scenes.navmesh.navmesh import load_navmesh
    from scenes.simulators.factory import open_simulator

__all__ = ["load_navmesh", "open_simulator"]

_MODULES = {"load_navmesh": "scenes.navmesh.navmesh", "open_simulator": "scenes.simulators.factory"}


def __getattr__(name: str) -> Any:
    # Imported lazily, so that importing scenes.robot does not import numba.
    if name not in _MODULES:
        raise AttributeError(f"module 'scenes' has no attribute '{name}'")
    return getattr(importlib.import_module(_MODULES[name]), name)
