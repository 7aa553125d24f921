"""Batched navmesh queries. Row i of each batch is in the scene `scene_indices[i]`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import typed

from scenes.jit import compile_kernel
from scenes.navmesh.search import find_path
from scenes.navmesh.surface import Polygons, get_point, set_point, try_step
from scenes.simulators.base import Simulator
from scenes.simulators.habitat import HabitatSimulator

type NavmeshQueries = CompiledQueries | SimulatorQueries


def create_navmesh_queries(simulators: Sequence[Simulator]) -> NavmeshQueries:
    """Return queries whose results equal each simulator's `geodesic` and `try_step`."""
    is_habitat = isinstance(simulators[0], HabitatSimulator)
    return SimulatorQueries(simulators) if is_habitat else CompiledQueries(simulators)


class CompiledQueries:
    """Runs one kernel for all scenes."""

    def __init__(self, simulators: Sequence[Simulator]) -> None:
        first, *others = (simulator.scene.navmesh.polygons for simulator in simulators)
        self._meshes = _create_mesh_list(first)
        for mesh in others:
            _append_mesh(self._meshes, mesh)

    def compute_geodesics(
        self, scene_indices: np.ndarray, starts: np.ndarray, ends: np.ndarray
    ) -> np.ndarray:
        return _compute_geodesics(self._meshes, scene_indices, starts, ends)

    def try_steps(
        self, scene_indices: np.ndarray, starts: np.ndarray, ends: np.ndarray, sliding: bool
    ) -> np.ndarray:
        return _try_steps(self._meshes, scene_indices, starts, ends, bool(sliding))


class SimulatorQueries:
    """Makes one call per scene, for simulators that have their own pathfinder."""

    def __init__(self, simulators: Sequence[Simulator]) -> None:
        self._simulators = simulators

    def compute_geodesics(
        self, scene_indices: np.ndarray, starts: np.ndarray, ends: np.ndarray
    ) -> np.ndarray:
        lengths_m = np.empty(len(starts))
        for index in np.unique(scene_indices):
            rows = scene_indices == index
            lengths_m[rows] = self._simulators[index].compute_geodesics(starts[rows], ends[rows])
        return lengths_m

    def try_steps(
        self, scene_indices: np.ndarray, starts: np.ndarray, ends: np.ndarray, sliding: bool
    ) -> np.ndarray:
        reached = np.empty_like(starts)
        for index in np.unique(scene_indices):
            rows = scene_indices == index
            reached[rows] = self._simulators[index].try_steps(starts[rows], ends[rows], sliding)
        return reached


# A typed list's Python methods are compiled in every process, but these kernels are cached.
@compile_kernel
def _create_mesh_list(mesh: Polygons) -> Any:
    meshes = typed.List()
    meshes.append(mesh)
    return meshes


@compile_kernel
def _append_mesh(meshes: Any, mesh: Polygons) -> None:
    meshes.append(mesh)


@compile_kernel
def _compute_geodesics(
    meshes: Any, scene_indices: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    lengths_m = np.empty(len(starts))
    for row in range(len(starts)):
        mesh = meshes[scene_indices[row]]
        lengths_m[row] = find_path(mesh, get_point(starts, row), get_point(ends, row))[0]
    return lengths_m


@compile_kernel
def _try_steps(
    meshes: Any, scene_indices: np.ndarray, starts: np.ndarray, ends: np.ndarray, sliding: bool
) -> np.ndarray:
    reached = np.empty((len(starts), 3))
    for row in range(len(starts)):
        mesh = meshes[scene_indices[row]]
        point = try_step(mesh, get_point(starts, row), get_point(ends, row), sliding)
        set_point(reached, row, point)
    return reached
