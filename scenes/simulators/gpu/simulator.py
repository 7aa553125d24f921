"""`--sim embedded-gpu`. Importing this module loads neither Warp nor torch."""

import importlib.util
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from scenes.cache import hash_values
from scenes.common.errors import require
from scenes.scene import Scene
from scenes.simulators.base import HalfView, Simulator

if TYPE_CHECKING:
    import torch

    from scenes.simulators.gpu.renderer import BatchRenderer


def _get_renderer() -> BatchRenderer:
    require(
        importlib.util.find_spec("warp"),
        "embedded-gpu needs NVIDIA Warp. In the project directory, run: pip install '.[gpu]'",
    )
    from scenes.simulators.gpu.renderer import get_renderer

    return get_renderer()


class WarpSimulator(Simulator):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._renderer, self._key = _get_renderer(), hash_values(scene.mesh_key)
        self.torch_device = self._renderer.device.alias
        pool = self._renderer.pool
        pool.add_reference(self._key)
        self._release = weakref.finalize(self, pool.remove_reference, self._key)
        self._renderer.load_scene(self._key, scene)

    @staticmethod
    def describe_renderer() -> dict[str, str]:
        device = _get_renderer().device
        return {"renderer": f"Warp ray caster ({'CPU' if device.is_cpu else device.name})"}

    def render_tensors(
        self, poses: ArrayLike, with_depth: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `render_with_depth`'s views and depths as tensors on `torch_device`.

        The depths are empty unless `with_depth`. This method does not wait for the GPU.
        """
        import torch

        cameras, size = self._to_cameras(poses), (self.robot.image_px, self.robot.image_px)
        count, device = len(cameras), self.torch_device
        views = torch.empty((count, *size, 3), dtype=torch.uint8, device=device)
        depths = torch.empty((count * with_depth, *size), dtype=torch.float32, device=device)
        self._draw_frames(cameras, self.robot.half_view, views, depths)
        return views, depths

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
        """Render camera i in `simulators[scene_indices[i]]`, all in one launch.

        `views` and `depths` are NumPy arrays, or tensors on `torch_device`. `depths` may be empty.
        `figures` are drawn on the CPU, so they need NumPy arrays and a launch per scene.
        """
        if figures is not None:
            super().draw_scenes(
                simulators, scene_indices, cameras, half_view, views, depths, figures
            )
            return
        scenes = [(simulator._key, simulator.scene) for simulator in simulators]
        renderer = simulators[0]._renderer
        renderer.draw_frames(scenes, scene_indices, cameras, half_view, views, depths)

    def _draw_frames(
        self, cameras: np.ndarray, half_view: HalfView, views: Any, depths: Any
    ) -> None:
        self.draw_scenes([self], np.zeros(len(cameras), int), cameras, half_view, views, depths)

    def close(self) -> None:
        self._release()
