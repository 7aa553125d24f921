"""Rasterise line primitives by the rules of lines.py, one thread per line and camera.

A line fragment is an int64: the bits of its inverse depth above its RGB colour. The maximum at a
pixel is therefore the nearest line, in any thread order, and 0 means no line.
"""

import warp as wp

from scenes.simulators.gpu.layout import Camera, get_camera_axes
from scenes.simulators.gpu.memory_access import get_xyz, load_vec4
from scenes.simulators.gpu.texture_filtering import unpack_rgb
from scenes.simulators.lines import DEPTH_EPSILON
from scenes.simulators.projection import NEAR_M

wp.set_module_options({"enable_backward": False, "fast_math": True, "default_grid_stride": False})


@wp.func
def _clip_interval(
    interval: wp.vec2, normal: wp.vec3, a: wp.vec3, b: wp.vec3, offset: float
) -> wp.vec2:
    """Return the part of `interval`, from `a` to `b`, where dot(`normal`, point) >= `offset`."""
    margin_a, margin_b = wp.dot(normal, a) - offset, wp.dot(normal, b) - offset
    start, end = interval[0], interval[1]
    if margin_a < 0.0:
        start = wp.max(start, wp.where(margin_b >= 0.0, margin_a / (margin_a - margin_b), 2.0))
    elif margin_b < 0.0:
        end = wp.min(end, margin_a / (margin_a - margin_b))
    return wp.vec2(start, end)


@wp.func
def _project_to_screen(point: wp.vec3, pixel_step: wp.vec2, size_px: int) -> wp.vec3:
    """Return the column, row and inverse depth of a `point` in camera space."""
    inverse_depth, centre_px = 1.0 / point[2], 0.5 * float(size_px - 1)
    x, y = point[0] * inverse_depth / pixel_step[0], point[1] * inverse_depth / pixel_step[1]
    return wp.vec3(centre_px + x, centre_px - y, inverse_depth)


@wp.func
def _get_first_step(point: wp.vec3, coordinate: float) -> int:
    is_in_diamond = (
        wp.abs(point[0] - wp.rint(point[0])) + wp.abs(point[1] - wp.rint(point[1])) < 0.5
    )
    return int(wp.where(is_in_diamond, wp.rint(coordinate), wp.ceil(coordinate)))


@wp.kernel
def rasterise_lines(
    cameras: wp.array[Camera], pixel_step: wp.vec2, fragments: wp.array3d[wp.int64]
) -> None:
    view, line = wp.tid()
    camera, size_px = cameras[view], fragments.shape[1]
    if line >= camera.scene.line_count:
        return
    right, up, forward = get_camera_axes(camera.rotation)
    to_camera = wp.matrix_from_rows(right, up, forward)
    a = to_camera * (get_xyz(load_vec4(camera.scene.lines, 4 * line)) - camera.position)
    b = to_camera * (get_xyz(load_vec4(camera.scene.lines, 4 * line + 1)) - camera.position)
    half_view = pixel_step * (0.5 * float(size_px))
    clip = _clip_interval(wp.vec2(0.0, 1.0), wp.vec3(0.0, 0.0, 1.0), a, b, NEAR_M)
    clip = _clip_interval(clip, wp.vec3(1.0, 0.0, half_view[0]), a, b, 0.0)
    clip = _clip_interval(clip, wp.vec3(-1.0, 0.0, half_view[0]), a, b, 0.0)
    clip = _clip_interval(clip, wp.vec3(0.0, 1.0, half_view[1]), a, b, 0.0)
    clip = _clip_interval(clip, wp.vec3(0.0, -1.0, half_view[1]), a, b, 0.0)
    if not clip[0] < clip[1]:
        return
    start = _project_to_screen(wp.lerp(a, b, clip[0]), pixel_step, size_px)
    end = _project_to_screen(wp.lerp(a, b, clip[1]), pixel_step, size_px)
    is_steep = wp.abs(end[1] - start[1]) > wp.abs(end[0] - start[0])
    start_px, end_px = wp.where(is_steep, start[1], start[0]), wp.where(is_steep, end[1], end[0])
    if start_px == end_px:
        return
    sign = wp.sign(end_px - start_px)
    start_colour = get_xyz(load_vec4(camera.scene.lines, 4 * line + 2))
    end_colour = get_xyz(load_vec4(camera.scene.lines, 4 * line + 3))
    first_step = wp.max(_get_first_step(start, sign * start_px), -size_px)
    for step in range(first_step, wp.min(_get_first_step(end, sign * end_px), size_px)):
        t = (sign * float(step) - start_px) / (end_px - start_px)
        point = wp.lerp(start, end, t)
        x, y = int(wp.rint(point[0])), int(wp.rint(point[1]))
        if wp.min(x, y) >= 0 and wp.max(x, y) < size_px and point[2] > 0.0:
            weight = wp.clamp(wp.lerp(clip[0], clip[1], t * end[2] / point[2]), 0.0, 1.0)
            colour = wp.lerp(start_colour, end_colour, weight) * 255.0 + wp.vec3(0.5)
            rgb = int(colour[0]) | int(colour[1]) << 8 | int(colour[2]) << 16
            depth_bits = wp.int64(wp.cast(point[2], wp.int32))
            wp.atomic_max(fragments, view, y, x, depth_bits << wp.int64(32) | wp.int64(rgb))


@wp.func
def blend_line(fragment: wp.int64, colour: wp.vec3, depth_m: float) -> tuple[wp.vec3, float]:
    """Return a pixel's colour and depth after the line `fragment` is drawn over its surface."""
    inverse_depth, rgb = wp.cast(int(fragment >> wp.int64(32)), wp.float32), int(fragment)
    margin = inverse_depth - wp.where(depth_m > 0.0, 1.0 / depth_m, 0.0)
    if margin <= -DEPTH_EPSILON:
        return colour, depth_m
    alpha = wp.where(margin > DEPTH_EPSILON, 1.0, 0.5)
    return wp.lerp(colour, unpack_rgb(rgb), alpha), 1.0 / inverse_depth
