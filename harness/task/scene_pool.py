"""The scenes that an environment keeps open."""

from collections.abc import Container

from harness.task.episodes import EpisodeSampler
from scenes.catalog import SceneRef
from scenes.robot.profiles import Robot
from scenes.simulators.base import Simulator
from scenes.simulators.factory import create_simulator


class ScenePool:
    """A least-recently-used cache of `capacity` scenes. It grows if all of them are in use.

    An open scene keeps its index in `simulators` and `samplers`.
    """

    def __init__(self, backend: str, robot: Robot, capacity: int) -> None:
        self._backend, self._robot, self._capacity = backend, robot, capacity
        self._indices: dict[SceneRef, int] = {}  # least recently used first
        self.simulators: list[Simulator] = []
        self.samplers: list[EpisodeSampler] = []
        self.open_count = 0  # increases whenever `simulators` changes

    def open_scene(self, scene: SceneRef, indices_in_use: Container[int]) -> int:
        """Return the index of `scene`. Scenes at `indices_in_use` are never closed to make room."""
        if scene in self._indices:
            self._indices[scene] = self._indices.pop(scene)
            return self._indices[scene]
        simulator = create_simulator(scene.load(self._robot), self._backend)
        index = len(self.simulators)
        idle_scenes = [key for key, i in self._indices.items() if i not in indices_in_use]
        if index >= self._capacity and idle_scenes:
            index = self._indices.pop(idle_scenes[0])
            self.simulators[index].close()
        self.simulators[index : index + 1] = [simulator]
        self.samplers[index : index + 1] = [EpisodeSampler(simulator.scene, scene.name)]
        self._indices[scene] = index
        self.open_count += 1
        return index

    def close(self) -> None:
        for simulator in self.simulators:
            simulator.close()
        self._indices, self.simulators, self.samplers = {}, [], []
