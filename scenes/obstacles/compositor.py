"""Ray-cast figures over any simulator's colour and depth, with a depth test."""

import math

import numpy as np

from scenes import simd
from scenes.common.errors import UserError
from scenes.geometry import cross
from scenes.jit import compile_inline, compile_kernel
from scenes.navmesh.surface import Point, get_point
from scenes.obstacles.figures import COLUMN_COUNT, GAIT_AMPLITUDE, GAIT_PHASE, MODEL, YAW, X, Y, Z
from scenes.obstacles.models import FURNITURE_MODEL_COUNT, PERSON_MODEL_COUNT
from scenes.obstacles.part_renderer import (
    Axes,
    Box,
    Frame,
    add_offset,
    add_scaled,
    compute_pixel_bounds,
    draw_part,
    project,
)
from scenes.simd import LANE_COUNT

_LIGHT = (0.42, 0.8, 0.43)  # the world direction towards it
_HIP_DROP_M = 0.035  # at full stride


def check_figures(figures: np.ndarray, frame_count: int) -> None:
    """Raise UserError unless `draw_figures`, which checks no index, can draw `figures`."""
    if not (
        figures.shape[::2] == (frame_count, COLUMN_COUNT)
        and figures.ndim == 3
        and np.isfinite(figures).all()
        and figures[..., MODEL].max() < PERSON_MODEL_COUNT + FURNITURE_MODEL_COUNT
    ):
        raise UserError(
            f"figures has the shape {figures.shape}. Give finite rows with valid model indices, "
            f"of shape ({frame_count}, F, {COLUMN_COUNT})."
        )


@compile_kernel
def draw_figures(
    parts: np.ndarray,
    part_starts: np.ndarray,
    extents_m: np.ndarray,
    textures: np.ndarray,
    figures: np.ndarray,
    floor_gap_m: float,
    cameras: np.ndarray,
    half_view: tuple[float, float],
    views: np.ndarray,
    depths_m: np.ndarray,
) -> None:
    """Draw `figures[i]`, lowered by `floor_gap_m`, into `views[i]` and `depths_m[i]`.

    The first four arguments are the fields of `Models`.
    """
    pixel_step = 2 * half_view[0] / views.shape[1], 2 * half_view[1] / views.shape[1]
    for index in range(len(cameras)):
        x, y, z, w = cameras[index, 3], cameras[index, 4], cameras[index, 5], cameras[index, 6]
        right = 1 - 2 * (y * y + z * z), 2 * (x * y + z * w), 2 * (x * z - y * w)
        up = 2 * (x * y - z * w), 1 - 2 * (x * x + z * z), 2 * (y * z + x * w)
        camera_axes = right, up, cross(up, right)
        frame = Frame(views[index], depths_m[index], pixel_step, project(camera_axes, _LIGHT))
        for figure in figures[index]:
            model = int(figure[MODEL])
            if model < 0:
                continue
            position = figure[X], figure[Y] - floor_gap_m, figure[Z]
            origin = project(camera_axes, add_scaled(position, get_point(cameras, index), -1.0))
            cos, sin = math.cos(figure[YAW]), math.sin(figure[YAW])
            axes = (
                project(camera_axes, (cos, 0.0, -sin)),
                project(camera_axes, (0.0, 1.0, 0.0)),
                project(camera_axes, (sin, 0.0, cos)),
            )
            half_size_m = extents_m[model, 0], extents_m[model, 1] / 2, extents_m[model, 2]
            bounds = Box(add_scaled(origin, axes[1], half_size_m[1]), axes, half_size_m)
            if _is_box_visible(frame, bounds):
                model_parts = parts[part_starts[model] : part_starts[model + 1]]
                _draw_model(frame, model_parts, textures, figure, origin, axes)


@compile_inline
def _is_box_visible(frame: Frame, box: Box) -> bool:
    """Return False if `box` is outside the view, or behind the scene at every pixel."""
    x_start, x_end, y_start, y_end, near_m = compute_pixel_bounds(frame, box)
    last_x = len(frame.image) - LANE_COUNT
    for y in range(y_start, y_end):
        for x in range(x_start, x_end, LANE_COUNT):
            depths_m = simd.load_vector(frame.depths_m, (y, min(x, last_x)), LANE_COUNT)
            if simd.pack_mask((depths_m > near_m) | (depths_m == 0)):
                return True
    return False


@compile_inline
def _draw_model(
    frame: Frame,
    parts: np.ndarray,
    textures: np.ndarray,
    figure: np.ndarray,
    origin: Point,
    model_axes: Axes,
) -> None:
    phase_rad, amplitude = figure[GAIT_PHASE], figure[GAIT_AMPLITUDE]
    drop_m = _HIP_DROP_M * (amplitude * math.sin(phase_rad)) ** 2
    origin = add_scaled(origin, model_axes[1], -drop_m)
    joint, axes = origin, model_axes
    for index in range(len(parts)):
        part = parts[index]
        if not part.is_chained:
            joint, axes = origin, model_axes
        joint, swing_rad = add_offset(joint, axes, part.joint_m), part.swing_rad
        angle_rad = amplitude * (swing_rad[0] + swing_rad[1] * math.sin(phase_rad + swing_rad[2]))
        cos, sin, zero = math.cos(angle_rad), math.sin(angle_rad), (0.0, 0.0, 0.0)
        up = add_offset(zero, axes, (0.0, cos, sin))
        axes = axes[0], up, add_offset(zero, axes, (0.0, -sin, cos))
        half_size_m = part.size_m[0] / 2, part.size_m[1] / 2, part.size_m[2] / 2
        box = Box(add_offset(joint, axes, part.centre_m), axes, half_size_m)
        if max(part.radii[0], part.radii[2]) <= 1:  # a constant lets LLVM specialise each call
            draw_part(frame, part, textures, box, False)
        else:
            draw_part(frame, part, textures, box, True)
