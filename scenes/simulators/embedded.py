"""The CPU simulator, which needs no graphics driver."""

import functools
import threading

import numpy as np

from scenes.geometry import Geometry
from scenes.jit import compile_kernel
from scenes.scene import Scene
from scenes.simulators.base import HalfView, Simulator
from scenes.simulators.frame_buffers import FrameBuffers, create_frame_buffers
from scenes.simulators.lines import draw_lines
from scenes.simulators.projection import create_projection
from scenes.simulators.shading import ScanlineBuffers, create_scanline_buffers, shade_pixels
from scenes.simulators.surfaces import Surfaces, open_surface_store
from scenes.simulators.visibility import rasterise_geometry


class _ThreadBuffers(threading.local):
    """Scratch memory is per thread, so that threads can render one scene concurrently."""

    def __init__(self) -> None:
        self.get_buffers = functools.lru_cache(4)(_create_buffers)


def _create_buffers(size_px: int) -> tuple[FrameBuffers, ScanlineBuffers]:
    return create_frame_buffers(size_px), create_scanline_buffers(size_px)


_THREAD_BUFFERS = _ThreadBuffers()


class EmbeddedSimulator(Simulator):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._store = open_surface_store(scene)

    @staticmethod
    def describe_renderer() -> dict[str, str]:
        return {"renderer": "embedded rasteriser (CPU)"}

    def _draw_frames(
        self, cameras: np.ndarray, half_view: HalfView, views: np.ndarray, depths: np.ndarray
    ) -> None:
        buffers = _THREAD_BUFFERS.get_buffers(self.robot.image_px)
        arrays = self.scene.geometry, self._store.surfaces, *buffers
        index = 0
        while (index := _render_views(*arrays, cameras, index, half_view, views, depths)) >= 0:
            self._store.load_requested_textures()


@compile_kernel
def _render_views(
    geometry: Geometry,
    surfaces: Surfaces,
    frame: FrameBuffers,
    scanline: ScanlineBuffers,
    cameras: np.ndarray,
    first_index: int,
    half_view: HalfView,
    views: np.ndarray,
    depths: np.ndarray,
) -> int:
    """Render from `first_index` on. Return the index of a view that lacks a texture, or -1."""
    for index in range(first_index, len(cameras)):
        projection = create_projection(cameras[index], half_view, frame.size_px)
        rasterise_geometry(geometry, projection, frame)
        if not shade_pixels(geometry, surfaces, projection, frame, scanline, views[index]):
            return index
        draw_lines(surfaces.lines, projection, frame, views[index])
        if len(depths):
            for y in range(frame.size_px):
                for x in range(frame.size_px):
                    inverse_depth = frame.inverse_depth[y, x]
                    depths[index, y, x] = np.float32(1) / inverse_depth if inverse_depth > 0 else 0
    return -1
