"""The identity of a job's task, and the simulator that a worker keeps open."""

import atexit
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from harness.task.episodes import EpisodeSampler
from scenes.cache import hash_values
from scenes.catalog import SceneRef
from scenes.navmesh.builder import BUILDER_VERSION
from scenes.robot.profiles import Robot
from scenes.simulators.base import Simulator
from scenes.simulators.factory import create_simulator, describe_backend
from scenes.source_code import fingerprint_source


class SimulatorKey(NamedTuple):
    backend: str
    robot: Robot
    scene: SceneRef


def get_task_identity(
    scenes: Sequence[SceneRef], backend: str | None = None, *source_paths: str
) -> dict[str, Any]:
    """Return the job settings that change with `scenes`, the task's rules or `source_paths`."""
    release = describe_backend(backend).get("habitat-sim") if backend else None
    return {
        **({"habitat_sim": release} if release else {}),  # wall sliding differs between releases
        "task": fingerprint_source("harness/task", "harness/rollout", "scenes", *source_paths),
        "navmeshes": hash_values(BUILDER_VERSION, [scene.hash_settings() for scene in scenes]),
        "scenes": {scene.name: scene.get_fingerprint() for scene in scenes},
    }


class SimulatorCache:
    """Keeps the last scene open, because consecutive units often share a scene."""

    def __init__(self) -> None:
        self._entry: tuple[SimulatorKey, Simulator, EpisodeSampler] | None = None

    def open_scene(self, key: SimulatorKey) -> tuple[Simulator, EpisodeSampler]:
        if self._entry is None or self._entry[0] != key:
            self.close()
            simulator = create_simulator(key.scene.load(key.robot), key.backend)
            self._entry = key, simulator, EpisodeSampler(simulator.scene, key.scene.name)
        return self._entry[1:]

    def close(self) -> None:
        if self._entry is not None:
            self._entry[1].close()
            self._entry = None


@functools.cache
def get_simulator_cache() -> SimulatorCache:
    cache = SimulatorCache()
    atexit.register(cache.close)
    return cache


def open_cached_scene(config: Any, scene: SceneRef) -> tuple[Simulator, EpisodeSampler]:
    """Return this process's simulator and sampler for `scene`, with a job `config`'s robot."""
    return get_simulator_cache().open_scene(SimulatorKey(config.simulator, config.robot, scene))
