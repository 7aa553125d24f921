"""The real habitat-sim, which runs in a worker process in its own Python environment."""

import contextlib
import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from scenes.common.errors import UserError
from scenes.common.rpc_client import WorkerError, WorkerLostError, WorkerProcess
from scenes.files.gltf import create_damaged_file_error
from scenes.navmesh.navmesh import Position, to_point
from scenes.scene import Scene
from scenes.simulators.base import HalfView, Simulator
from scenes.simulators.habitat_client import LOAD_TIMEOUT_S, HabitatClient, get_habitat_client
from scenes.simulators.habitat_worker.frame_buffer import map_frames

_CALL_TIMEOUT_S = 300.0
_scene_ids = itertools.count()


class HabitatSimulator(Simulator):
    """Calls are idempotent, so a call that loses the worker is retried in a new worker."""

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._scene_id = next(_scene_ids)
        self._client, self._pid = get_habitat_client(), os.getpid()
        self._worker: WorkerProcess | None = None  # the one in which the scene is open
        self._has_navmesh = False
        self._call_worker(None)

    @staticmethod
    def describe_renderer() -> dict[str, str]:
        return get_habitat_client().describe_renderer()

    def _draw_frames(
        self, cameras: np.ndarray, half_view: HalfView, views: np.ndarray, depths: np.ndarray
    ) -> None:
        scaling = np.divide(half_view, self.robot.half_view[0]).tolist()
        client = self._get_client()
        shared_views, shared_depths = map_frames(client.buffer, self.robot.image_px)
        for start in range(0, len(cameras), len(shared_views)):
            batch = cameras[start : start + len(shared_views)].tolist()
            count = len(batch)
            with client.lock:
                self._call_worker("render", batch, scaling, len(depths) > 0)
                views[start : start + count] = shared_views[:count, ::-1]
                if len(depths):
                    depths[start : start + count] = shared_depths[:count, ::-1]

    def geodesic(self, a: Position, b: Position) -> float:
        return self._call_worker("compute_geodesic", to_point(a), to_point(b), needs_navmesh=True)

    def try_step(self, a: Position, b: Position, sliding: bool = False) -> np.ndarray:
        arguments = to_point(a), to_point(b), sliding
        return np.array(self._call_worker("try_step", *arguments, needs_navmesh=True))

    def compute_geodesics(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        arguments = starts.tolist(), ends.tolist()
        return np.array(self._call_worker("compute_geodesics", *arguments, needs_navmesh=True))

    def try_steps(self, starts: np.ndarray, ends: np.ndarray, sliding: bool) -> np.ndarray:
        arguments = starts.tolist(), ends.tolist(), sliding
        points = self._call_worker("try_steps", *arguments, needs_navmesh=True)
        return np.reshape(points, (-1, 3))

    def close(self) -> None:
        with self._get_client().lock:
            worker, self._worker = self._worker, None
            if worker and worker.is_running:
                with contextlib.suppress(WorkerLostError):
                    worker.call("close_scene", self._scene_id, timeout_s=_CALL_TIMEOUT_S)

    def _get_client(self) -> HabitatClient:
        if self._pid != os.getpid():  # a forked child must not use its parent's worker
            self._client, self._pid, self._worker = get_habitat_client(), os.getpid(), None
        return self._client

    def _call_worker(self, method: str | None, *arguments: Any, needs_navmesh: bool = False) -> Any:
        """Return the result of `method` for this scene. With None, only open the scene."""
        with self._get_client().lock:
            with contextlib.suppress(WorkerLostError):
                return self._call_once(method, arguments, needs_navmesh)
            try:
                return self._call_once(method, arguments, needs_navmesh)
            except WorkerLostError as error:
                raise UserError(
                    f"The worker was lost twice in {self.scene.path}: {error}. Check the memory "
                    "and the graphics driver, or use --sim embedded."
                ) from error

    def _call_once(self, method: str | None, arguments: Sequence[Any], needs_navmesh: bool) -> Any:
        worker = self._client.get_worker()
        if worker is not self._worker:
            self._open_scene(worker)
        if needs_navmesh and not self._has_navmesh:
            path = str(self.scene.navmesh_path.absolute())
            worker.call("load_navmesh", self._scene_id, path, timeout_s=LOAD_TIMEOUT_S)
            self._has_navmesh = True
        return method and worker.call(method, self._scene_id, *arguments, timeout_s=_CALL_TIMEOUT_S)

    def _open_scene(self, worker: WorkerProcess) -> None:
        settings = str(self.scene.habitat_path.absolute()), self.robot.image_px, self.robot.hfov_deg
        try:
            worker.call("open_scene", self._scene_id, *settings, timeout_s=LOAD_TIMEOUT_S)
        except WorkerLostError:
            raise
        except WorkerError as error:
            raise create_damaged_file_error(self.scene.path, error) from error
        self._worker, self._has_navmesh = worker, False
