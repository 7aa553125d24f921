"""Launch the ray caster for a batch of cameras in any number of scenes."""

import functools
import math
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import warp as wp

from scenes.common.errors import require
from scenes.scene import Scene
from scenes.simulators.base import HalfView
from scenes.simulators.gpu.device import DEVICE_VARIABLE, select_device
from scenes.simulators.gpu.layout import Camera, get_numpy_dtype
from scenes.simulators.gpu.line_kernel import rasterise_lines
from scenes.simulators.gpu.pixel_kernel import (
    BLOCK_SIZE,
    TILE_HEIGHT_PX,
    TILE_WIDTH_PX,
    render_pixels,
)
from scenes.simulators.gpu.scene_pool import ScenePool, read_memory_limit_bytes

# Bounds the scratch memory (15 bytes a pixel at most), and keeps thread indices within 32 bits.
MAX_LAUNCH_THREADS = 2**25
_CAMERA_DTYPE = get_numpy_dtype(Camera)


class BatchRenderer:
    """The scenes and the scratch memory of one device. Threads may share it."""

    def __init__(self, device: Any) -> None:
        self.device, self.pool = device, ScenePool(device)
        self._lock = threading.Lock()
        self._scratch: dict[str, Any] = {}
        self._torch_streams: dict[int, Any] = {}

    def load_scene(self, key: Hashable, scene: Scene) -> None:
        with self._lock:
            self.pool.load_scenes({key: scene})

    def draw_frames(
        self,
        scenes: Sequence[tuple[Hashable, Scene]],
        scene_indices: np.ndarray,
        cameras: np.ndarray,
        half_view: HalfView,
        views: Any,
        depths: Any,
    ) -> None:
        """Fill `views`, and `depths` unless it is empty. Camera i shows scene `scene_indices[i]`.

        The outputs are NumPy arrays, or torch tensors on this device. Tensors are written
        asynchronously, on torch's current stream.
        """
        used_indices, rows = np.unique(scene_indices, return_inverse=True)
        used = [scenes[index] for index in used_indices.tolist()]
        batch_scenes, size_px = dict(used), views.shape[1]
        pixel_step = wp.vec2(*(2 * tangent / size_px for tangent in half_view))
        records = np.zeros(len(cameras), _CAMERA_DTYPE)
        records["position"], records["rotation"] = cameras[:, :3], cameras[:, 3:]
        with self._lock:
            addresses = self.pool.load_scenes(batch_scenes)
            table = np.empty(len(used), _CAMERA_DTYPE["scene"])
            for row, (key, _) in enumerate(used):
                table[row] = addresses[key]
            records["scene"] = table[rows]
            line_count = int(table["line_count"].max(initial=0))
            step = max(MAX_LAUNCH_THREADS // max(_count_threads(size_px), line_count), 1)
            # Warp's own stream waits for torch's, so that no memory is freed while it is in use.
            with wp.ScopedStream(self._get_stream(views), sync_exit=True):
                for start in range(0, len(records), step):
                    chunk = slice(start, start + step)
                    outputs = views[chunk], depths[chunk]
                    self._draw_chunk(records[chunk], pixel_step, *outputs, batch_scenes)

    def _get_stream(self, views: Any) -> Any:
        """Return torch's current stream if `views` is a CUDA tensor, else None."""
        if isinstance(views, np.ndarray):
            return None
        import torch

        require(
            str(views.device) == self.device.alias,
            f"The frames are on {views.device}, but embedded-gpu renders on {self.device.alias}. "
            f"Use that device, or set {DEVICE_VARIABLE}={views.device}.",
        )
        if self.device.is_cpu:
            return None
        stream = torch.cuda.current_stream(views.device)
        if stream.cuda_stream not in self._torch_streams:
            self._torch_streams[stream.cuda_stream] = wp.stream_from_torch(stream)
        return self._torch_streams[stream.cuda_stream]

    def _draw_chunk(
        self,
        records: np.ndarray,
        pixel_step: Any,
        views: Any,
        depths: Any,
        scenes: Mapping[Hashable, Scene],
    ) -> None:
        count, size_px = len(records), views.shape[1]
        cameras = self._get_scratch("cameras", (count,), Camera, scenes)
        wp.copy(cameras, wp.array(ptr=records.ctypes.data, dtype=Camera, shape=count, device="cpu"))
        fragments = None
        if line_count := int(records["scene"]["line_count"].max()):
            fragments = self._get_scratch("lines", (count, size_px, size_px), wp.int64, scenes)
            fragments.zero_()
            arguments = cameras, pixel_step, fragments
            wp.launch(rasterise_lines, (count, line_count), arguments, device=self.device)
        view_target = self._get_target("views", views, wp.uint8, scenes)
        depth_target = self._get_target("depths", depths, wp.float32, scenes)
        wp.launch(
            render_pixels,
            count * _count_threads(size_px),
            (cameras, pixel_step, fragments, view_target, depth_target),
            device=self.device,
            block_dim=BLOCK_SIZE,
        )
        if isinstance(views, np.ndarray):
            for output, target in ((views, view_target), (depths, depth_target)):
                if target is not None:
                    wp.copy(wp.array(output, target.dtype, device="cpu", copy=False), target)
            wp.synchronize_device(self.device)

    def _get_target(
        self, name: str, output: Any, dtype: Any, scenes: Mapping[Hashable, Scene]
    ) -> Any:
        """Return the device array that the kernel fills for `output`; None if that is empty."""
        if not len(output):
            return None
        if isinstance(output, np.ndarray):
            return self._get_scratch(name, output.shape, dtype, scenes)
        return wp.from_torch(output, dtype, return_ctype=True)

    def _get_scratch(
        self, name: str, shape: tuple[int, ...], dtype: Any, scenes: Mapping[Hashable, Scene]
    ) -> Any:
        """Return an array of `shape` in the buffer `name`, which later launches reuse."""
        size = math.prod(shape)
        if name not in self._scratch or self._scratch[name].size < size:
            self._scratch.pop(name, None)
            self._scratch[name] = self.pool.allocate_array((size,), dtype, scenes)
        return wp.array(ptr=self._scratch[name].ptr, dtype=dtype, shape=shape, device=self.device)


def _count_threads(size_px: int) -> int:
    """Return the thread count of one view, which is padded to whole tiles."""
    return -(-size_px // TILE_WIDTH_PX) * -(-size_px // TILE_HEIGHT_PX) * BLOCK_SIZE


@functools.cache
def _create_renderer(device_alias: str) -> BatchRenderer:
    return BatchRenderer(wp.get_device(device_alias))


def get_renderer() -> BatchRenderer:
    """Return this process's renderer on the selected device. Raise if that device is absent."""
    read_memory_limit_bytes()  # an invalid value must not be attributed to a scene
    return _create_renderer(select_device().alias)
