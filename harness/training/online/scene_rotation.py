"""Select the scene of each training environment, and keep the teacher's maps of the scenes."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import cachetools
import numpy as np

from harness.jobs.errors import attribute_errors_to_scene
from harness.jobs.pool import JobStage, LocalPool, get_default_worker_count
from harness.training.online.teacher import SearchMap
from scenes.catalog import SceneRef
from scenes.common.errors import require
from scenes.robot.profiles import Robot
from scenes.scene import Scene
from scenes.simulators.surfaces import open_surface_store

_SEARCH_MAP_BYTES, _FULL_FRACTION = 2**32, 0.9
_RESIDENT_PROBABILITY = 0.9
_MIN_PARALLEL_SCENES = 16  # fewer take less time than starting the workers


class _SceneUnit(NamedTuple):
    scene: SceneRef
    robot: Robot


class SceneRotation:
    """The usable scenes and their search maps, shared by all environments."""

    def __init__(self, scenes: Sequence[SceneRef]) -> None:
        self.scenes, self._usable_indices = list(scenes), list(range(len(scenes)))
        self._maps: cachetools.LRUCache[int, SearchMap] = cachetools.LRUCache(
            _SEARCH_MAP_BYTES, lambda search_map: search_map.affinities.nbytes * 2
        )

    def prepare_scenes(self, robot: Robot) -> None:
        """Fill the cache on all cores, since the environments open their scenes one at a time."""
        if get_default_worker_count() == 1 or len(self.scenes) < _MIN_PARALLEL_SCENES:
            return
        units = [_SceneUnit(scene, robot) for scene in self.scenes]
        with LocalPool(None) as pool:
            stage = JobStage("Scenes", _prepare_scene, units, is_complete=lambda _: False)
            reasons = pool.run_stage(stage)
        for index, scene in enumerate(self.scenes):
            if scene.name in reasons:
                self.exclude_scene(index, reasons[scene.name])

    def sample_index(self, rng: np.random.Generator) -> int:
        """Return a random scene. If not all search maps fit in memory, prefer the resident ones."""
        is_full = self._maps.currsize > _FULL_FRACTION * self._maps.maxsize
        uses_resident = is_full and rng.random() < _RESIDENT_PROBABILITY
        indices = list(self._maps) if uses_resident else self._usable_indices
        return indices[rng.integers(len(indices))]

    def get_search_map(self, index: int, scene: Scene) -> SearchMap:
        if index not in self._maps:
            self._maps[index] = SearchMap(scene)
        return self._maps[index]

    def exclude_scene(self, index: int, reason: str) -> None:
        """Report the scene `index` and stop sampling it. Raise if no scene is left."""
        message = f"{self.scenes[index].name} cannot be used: {reason}"
        if index in self._usable_indices:
            self._usable_indices.remove(index)
            self._maps.pop(index, None)
            require(self._usable_indices, f"{message}\nThere is no scene left to train in.")
            print(f"{message}\nTraining continues without it.", file=sys.stderr)


def _prepare_scene(unit: _SceneUnit) -> None:
    with attribute_errors_to_scene(unit.scene.name):
        scene = unit.scene.load(unit.robot)
        require(scene.floor_mask.any(), "It has no floor on which the robot fits.")
        open_surface_store(scene)
