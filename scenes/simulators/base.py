"""The simulator interface."""

import abc
import functools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
from numpy.typing import ArrayLike

from scenes.common.errors import UserError
from scenes.jit import compile_kernel
from scenes.navmesh.navmesh import Position
from scenes.obstacles.compositor import check_figures, draw_figures
from scenes.obstacles.figures import get_floor_gap_m
from scenes.obstacles.models import get_models
from scenes.scene import Scene
from scenes.simulators.threads import get_thread_count, map_in_threads

HalfView = tuple[float, float]  # tangents of half the horizontal and vertical fields of view

_TASKS_PER_THREAD = 8  # balances the load, because frames differ in cost
_COMPOSITE_PIXELS = 2**19  # per call, so that the depth buffer stays in the CPU's cache


class CameraPose(NamedTuple):
    """The pose and field of view of a pinhole camera in the world frame."""

    position: tuple[float, ...]
    rotation: tuple[float, ...]  # a quaternion: x, y, z, w
    hfov_deg: float
    vfov_deg: float


class Simulator(abc.ABC):
    """Renders one scene for one robot. It stores no pose, so episodes can share it."""

    torch_device: str | None = None  # where `draw_scenes` can write torch tensors, if anywhere

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.robot = scene.robot

    @staticmethod
    @abc.abstractmethod
    def describe_renderer() -> dict[str, str]:
        """Return the name of this process's `renderer`, and any versions that outputs record."""

    def render(self, poses: ArrayLike, figures: np.ndarray | None = None) -> np.ndarray:
        """Return (N, H, W, 3) uint8 views for (N, 4) `poses`: x, y, z, yaw of the robot's base.

        `figures` are the people or furniture in each view, from `stack_figures`.
        """
        return self._render_cameras(self._to_cameras(poses), self.robot.half_view, figures=figures)[
            0
        ]

    def render_with_depth(
        self, poses: ArrayLike, figures: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return views, and (N, H, W) float32 metres along the optical axis; 0 for no hit."""
        return self._render_cameras(self._to_cameras(poses), self.robot.half_view, True, figures)

    def render_camera(self, camera: CameraPose, figures: np.ndarray | None = None) -> np.ndarray:
        """Return the image that `camera` captures of one view's `figures`, at the robot's size."""
        rotation = scipy.spatial.transform.Rotation.from_quat(camera.rotation)
        cameras = np.array([[*camera.position, *rotation.as_quat()]])
        width, height = (math.tan(math.radians(a) / 2) for a in (camera.hfov_deg, camera.vfov_deg))
        figures = None if figures is None else figures[None]
        return self._render_cameras(cameras, (width, height), figures=figures)[0][0]

    def _to_cameras(self, poses: ArrayLike) -> np.ndarray:
        rows = np.array(poses, np.float64, order="C")
        cameras = np.zeros((len(rows) if rows.ndim else 0, 7))
        has_shape = rows.ndim == 2 and rows.shape[1] == 4
        if not (has_shape and _fill_cameras(rows, float(self.robot.camera_height_m), cameras)):
            raise UserError(
                f"Poses must be finite rows of x, y, z, yaw, of shape (N, 4); got {rows.shape}."
            )
        return cameras

    def _render_cameras(
        self,
        cameras: np.ndarray,
        half_view: HalfView,
        with_depth: bool = False,
        figures: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        size = (self.robot.image_px, self.robot.image_px)
        views = np.empty((len(cameras), *size, 3), np.uint8)
        depths = np.empty((len(cameras) * with_depth, *size), np.float32)
        if figures is not None and figures.size:
            self._draw_frames_with_figures(cameras, half_view, views, depths, figures)
        elif len(cameras):  # agents that use no images then never compile the rasteriser
            self._draw_frames(cameras, half_view, views, depths)
        return views, depths

    def _draw_frames_with_figures(
        self,
        cameras: np.ndarray,
        half_view: HalfView,
        views: np.ndarray,
        depths: np.ndarray,
        figures: np.ndarray,
    ) -> None:
        check_figures(figures, len(cameras))
        scratch = _get_scratch_depths(self.robot.image_px, threading.get_ident())
        floor_gap_m = get_floor_gap_m(self.scene)
        for start in range(0, len(cameras), len(scratch)):
            rows = slice(start, start + len(scratch))
            batch_depths = depths[rows] if len(depths) else scratch[: len(views[rows])]
            frames = cameras[rows], half_view, views[rows], batch_depths
            self._draw_frames(*frames)
            draw_figures(*get_models(), np.ascontiguousarray(figures[rows]), floor_gap_m, *frames)

    @abc.abstractmethod
    def _draw_frames(
        self, cameras: np.ndarray, half_view: HalfView, views: np.ndarray, depths: np.ndarray
    ) -> None:
        """Fill `views`, and `depths` unless it is empty. A camera is a position and quaternion."""

    @classmethod
    def draw_scenes(
        cls,
        simulators: Sequence[Self],
        scene_indices: np.ndarray,
        cameras: np.ndarray,
        half_view: HalfView,
        views: Any,
        depths: Any,
        figures: np.ndarray | None = None,
    ) -> None:
        """Fill `views`, and `depths` unless it is empty, on all cores.

        Camera i is in the scene of `simulators[scene_indices[i]]`. The outputs are NumPy arrays, or
        tensors on `torch_device` if there are no `figures`.
        """
        thread_count = get_thread_count()
        task_size = max(len(cameras) // (thread_count * _TASKS_PER_THREAD), 2)
        rows_by_scene: dict[int, list[int]] = {}
        for row, scene_index in enumerate(scene_indices.tolist()):
            rows_by_scene.setdefault(scene_index, []).append(row)
        tasks = [
            (simulators[scene_index], rows[start : start + task_size])
            for scene_index, rows in rows_by_scene.items()
            for start in range(0, len(rows), task_size)
        ]

        def draw_rows(task: tuple[Self, list[int]]) -> None:
            simulator, rows = task
            task_figures = None if figures is None else figures.take(rows, 0)
            frames = simulator._render_cameras(
                cameras.take(rows, 0), half_view, len(depths) > 0, task_figures
            )
            for outputs, images in zip((views, depths), frames):
                for row, image in zip(rows, images):
                    outputs[row] = image

        map_in_threads(draw_rows, sorted(tasks, key=lambda task: -len(task[1])), thread_count)

    def geodesic(self, a: Position, b: Position) -> float:
        """Return the geodesic distance from `a` to `b` in metres; inf if unreachable."""
        return self.scene.navmesh.geodesic(a, b)

    def try_step(self, a: Position, b: Position, sliding: bool = False) -> np.ndarray:
        """Return the position reached by moving from `a` towards `b` on the navmesh."""
        return self.scene.navmesh.try_step(a, b, sliding)

    def compute_geodesics(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return `geodesic` for each row of (N, 3) `starts` and `ends`."""
        return np.array([self.geodesic(a, b) for a, b in zip(starts, ends)])

    def try_steps(self, starts: np.ndarray, ends: np.ndarray, sliding: bool) -> np.ndarray:
        """Return `try_step` for each row of (N, 3) `starts` and `ends`."""
        return np.array([self.try_step(a, b, sliding) for a, b in zip(starts, ends)])

    def close(self) -> None:  # noqa: B027 (only some simulators hold resources)
        """Release the renderer. This method is idempotent."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@functools.lru_cache(256)
def _get_scratch_depths(size_px: int, _thread_id: int) -> np.ndarray:
    """Return a batch of depth images for one thread. A new array would page-fault on each call."""
    return np.empty((max(_COMPOSITE_PIXELS // size_px**2, 1), size_px, size_px), np.float32)


@compile_kernel
def _fill_cameras(poses: np.ndarray, height_m: float, cameras: np.ndarray) -> bool:
    """Write each pose's camera position and quaternion. Return False if a pose is not finite."""
    for row in range(len(poses)):
        for column in range(4):
            if not abs(poses[row, column]) < 1e9:
                return False
        cameras[row, 0], cameras[row, 2] = poses[row, 0], poses[row, 2]
        cameras[row, 1], half_yaw = poses[row, 1] + height_m, poses[row, 3] / 2
        cameras[row, 4], cameras[row, 6] = math.sin(half_yaw), math.cos(half_yaw)
    return True
