"""Read the depths of a colour frame. habitat-sim's depth sensor would draw the scene again."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from scenes.simulators.habitat_worker.configuration import load_opengl

_GL_DEPTH_COMPONENT, _GL_FLOAT = 0x1902, 0x1406


def read_depths(camera: Any, depths_m: np.ndarray) -> None:
    """Fill (H, W) float32 `depths_m` from the framebuffer that was read last; 0 for no hit.

    The arithmetic is that of the depth sensor's shader, so the values are the same.
    """
    address = ctypes.c_void_p(depths_m.ctypes.data)
    load_opengl().glReadPixels(0, 0, *depths_m.shape[::-1], _GL_DEPTH_COMPONENT, _GL_FLOAT, address)
    is_background, projection = depths_m == 1, camera.projection_matrix
    depths_m += np.float32(projection[2][2] - 1) / np.float32(2)
    np.divide(np.float32(projection[3][2] / 2), depths_m, out=depths_m, where=~is_background)
    depths_m[is_background] = 0
