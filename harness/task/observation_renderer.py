"""Render poses in many scenes with one call, to NumPy arrays or torch tensors."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from scenes.common.errors import UserError
from scenes.simulators.base import Simulator


class ObservationRenderer:
    """Returns torch tensors on `device`, or NumPy arrays if it is None."""

    def __init__(self, device: Any = None) -> None:
        self._device = None
        if device is not None:
            import torch

            try:
                self._device = torch.empty(0, device=device).device
            except (AssertionError, RuntimeError, TypeError) as error:
                raise UserError(
                    f"torch cannot use device={device!r} ({error}). Omit device for NumPy arrays."
                ) from error

    @property
    def _library(self) -> Any:
        """The array module. It is not an attribute, because modules cannot be pickled."""
        return sys.modules["torch"] if self._device else np

    def convert_array(self, array: Any) -> Any:
        """Return `array` in this renderer's array type and on its device, copying if necessary."""
        return self._library.asarray(array, device=self._device)

    def create_array(self, shape: Sequence[int], dtype: str) -> Any:
        return self._library.empty(shape, dtype=getattr(self._library, dtype), device=self._device)

    def render_poses(
        self,
        simulators: Sequence[Simulator],
        scene_indices: np.ndarray,
        poses: np.ndarray,
        with_depth: bool = False,
        figures: np.ndarray | None = None,
    ) -> tuple[Any, Any]:
        """Return the views and depths of `poses`, where pose i is in scene `scene_indices[i]`.

        The `simulators` share a backend and a robot. Depths have no rows unless `with_depth`.
        """
        first, size_px = simulators[0], simulators[0].robot.image_px
        library: Any = np
        device = None
        # Frames then never enter host memory, where `figures` are drawn.
        if self._device and first.torch_device and figures is None:
            library, device = self._library, first.torch_device
        shape = len(poses), size_px, size_px
        views = library.empty((*shape, 3), dtype=library.uint8, device=device)
        depths = library.empty(
            (len(poses) * with_depth, *shape[1:]), dtype=library.float32, device=device
        )
        cameras, half_view = first._to_cameras(poses), first.robot.half_view
        first.draw_scenes(simulators, scene_indices, cameras, half_view, views, depths, figures)
        return self.convert_array(views), self.convert_array(depths)
