"""Classify views as blank or informative, from low-resolution colour and depth.

The probe always uses the embedded renderer, so its results are the same for every simulator.
"""

import copy
import enum
import math
from dataclasses import replace

import numpy as np
from numba import int64
from numpy.typing import ArrayLike

from scenes.jit import compile_inline, compile_kernel
from scenes.scene import Scene
from scenes.simulators.base import CameraPose
from scenes.simulators.embedded import EmbeddedSimulator

_PROBE_PX = 32
_MAX_VOID_FRACTION = 0.45  # under a half by more than the probe's sampling error
_NEAR_DEPTH_M = 0.5
_MAX_NEAR_FRACTION = 0.9
_MIN_EDGE_CONTRAST = 8  # of 255, across two pixels in any channel
_MIN_CROSS_EDGE_FRACTION = 0.02  # a crossing edge a third of the view long


class ViewQuality(enum.IntEnum):
    """In ascending order. Every value but INFORMATIVE is a blank view."""

    VOID = 0  # too many pixels have no surface
    OCCLUDED = 1  # nearly every pixel is a surface next to the camera
    TEXTURELESS = 2
    INFORMATIVE = 3


@compile_kernel
def classify_view(view: np.ndarray, depth_m: np.ndarray) -> int:
    """Return the `ViewQuality` value of a probe's (H, W, 3) uint8 `view` and (H, W) `depth_m`."""
    surface_count = near_count = 0
    for pixel_m in depth_m.ravel():
        surface_count += pixel_m > 0
        near_count += pixel_m < _NEAR_DEPTH_M
    if 1 - surface_count / depth_m.size > _MAX_VOID_FRACTION:
        return ViewQuality.VOID.value
    if near_count / depth_m.size > _MAX_NEAR_FRACTION:
        return ViewQuality.OCCLUDED.value
    has_texture = _has_crossing_edges(view, depth_m)
    return ViewQuality.INFORMATIVE.value if has_texture else ViewQuality.TEXTURELESS.value


@compile_inline
def _has_crossing_edges(view: np.ndarray, depth_m: np.ndarray) -> bool:
    """Return whether enough pixels are on edges that cross the view's dominant edge direction.

    Their number is the smaller eigenvalue of the structure tensor of normalised Sobel gradients.
    Parallel edges, such as a skirting board's, do not determine a position along them, and give
    about 0. The eigenvalue never decreases as rows are added.
    """
    height, width = depth_m.shape
    xx = xy = yy = 0.0
    for top in range(height - 2):
        for left in range(width - 2):
            dx, dy = _compute_gradient(view, top, left)
            squared = dx * dx + dy * dy
            if squared >= (4 * _MIN_EDGE_CONTRAST) ** 2 and _is_surface(depth_m, top, left):
                xx, xy, yy = xx + dx * dx / squared, xy + dx * dy / squared, yy + dy * dy / squared
        edge_count = (xx + yy) / 2 - math.hypot((xx - yy) / 2, xy)
        if edge_count / depth_m.size >= _MIN_CROSS_EDGE_FRACTION:
            return True
    return False


@compile_inline
def _compute_gradient(view: np.ndarray, top: int, left: int) -> tuple[int, int]:
    """Return the largest Sobel gradient of any channel in the 3 by 3 window at `top`, `left`."""
    best_x = best_y = 0
    for channel in range(3):
        dx = dy = 0
        for k in range(3):
            weight, y, x = 1 + k % 2, top + k, left + k
            dx += weight * (int64(view[y, left + 2, channel]) - int64(view[y, left, channel]))
            dy += weight * (int64(view[top + 2, x, channel]) - int64(view[top, x, channel]))
        if dx * dx + dy * dy > best_x * best_x + best_y * best_y:
            best_x, best_y = dx, dy
    return best_x, best_y


@compile_inline
def _is_surface(depth_m: np.ndarray, top: int, left: int) -> bool:
    """Return whether every pixel of the 3 by 3 window at `top`, `left` has a depth."""
    is_surface = True
    for y in range(top, top + 3):
        for x in range(left, left + 3):
            is_surface &= depth_m[y, x] > 0
    return is_surface


class ViewProbe(EmbeddedSimulator):
    def __init__(self, scene: Scene) -> None:
        probe_scene = copy.copy(scene)
        probe_scene.robot = replace(scene.robot, image_px=_PROBE_PX)
        super().__init__(probe_scene)

    def classify_pose(self, pose: ArrayLike) -> ViewQuality:
        """Return the quality of the robot's view at `pose`: x, y, z, yaw of its base."""
        views, depths_m = self.render_with_depth(np.array([pose]))
        return ViewQuality(classify_view(views[0], depths_m[0]))

    def classify_camera(self, camera: CameraPose) -> ViewQuality:
        rotation = np.divide(camera.rotation, np.linalg.norm(camera.rotation))
        width, height = (math.tan(math.radians(a) / 2) for a in (camera.hfov_deg, camera.vfov_deg))
        cameras = np.array([[*camera.position, *rotation]])
        views, depths_m = self._render_cameras(cameras, (width, height), with_depth=True)
        return ViewQuality(classify_view(views[0], depths_m[0]))
