"""Select a simulator backend and open a scene in it."""

import os
from pathlib import Path

from scenes.common.errors import require
from scenes.files.placement import PlacementOverrides
from scenes.robot.profiles import Robot
from scenes.robot_file import load_robot
from scenes.scene import Scene
from scenes.simulators.base import Simulator
from scenes.simulators.embedded import EmbeddedSimulator
from scenes.simulators.gpu.simulator import WarpSimulator
from scenes.simulators.habitat import HabitatSimulator
from scenes.simulators.habitat_environment import find_habitat_python

_BACKENDS: dict[str, type[Simulator]] = {
    "embedded": EmbeddedSimulator,
    "embedded-gpu": WarpSimulator,
    "habitat": HabitatSimulator,
}


def select_backend(backend: str | None) -> str:
    """Return the name of a simulator. With None, habitat-sim if its environment is found."""
    require(
        backend in (None, *_BACKENDS), f"Unknown simulator '{backend}'. Use {', '.join(_BACKENDS)}."
    )
    return backend or ("habitat" if find_habitat_python() else "embedded")


def describe_backend(backend: str) -> dict[str, str]:
    """Return the `renderer` that `backend` uses here, and its versions. Raise if it has none."""
    return _BACKENDS[backend].describe_renderer()


def open_simulator(
    path: str | os.PathLike[str],
    backend: str | None = None,
    robot: str | os.PathLike[str] | Robot = "diablo",
    *,
    up: str | None = None,
    scale: float | None = None,
) -> Simulator:
    """Open a scene file for a robot, given as a profile's name, a YAML file or a `Robot`.

    `up` (such as "y") and `scale` (metres per file unit) are needed only where ambiguous.
    """
    scene = Scene(Path(path), load_robot(robot), PlacementOverrides(up, scale))
    return create_simulator(scene, backend)


def create_simulator(scene: Scene, backend: str | None) -> Simulator:
    return _BACKENDS[select_backend(backend)](scene)
