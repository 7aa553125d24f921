"""Ray-cast and shade one part of a figure, eight pixels at a time.

Camera space has X right, Y up and Z forwards. A ray is (x slope, y slope, 1), so its parameter is
the depth.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import float32, int32, uint8

from scenes import simd
from scenes.geometry import cross, dot
from scenes.jit import compile_inline
from scenes.navmesh.surface import Point
from scenes.obstacles.textures import LEVEL_COUNT, SIZE_PX
from scenes.simd import LANE_COUNT, Vector

type Axes = tuple[Point, Point, Point]
type _Vectors = tuple[Vector, Vector, Vector]
_sqrt_lanes = simd._define_unary_function("sqrt")
_NEAR_M = 0.01
_RGB_BYTE_COUNT = 3 * LANE_COUNT
_AMBIENT, _DIFFUSE = 0.72, 0.28  # their sum is at most 1
_BAND_STEP_PX, _MAX_BAND_PX = 22, 3  # a band gains a row per step of a part's height in the image


class Box(NamedTuple):
    """An oriented box in camera space."""

    centre: Point
    axes: Axes
    half_size_m: Point


class Frame(NamedTuple):
    image: np.ndarray
    depths_m: np.ndarray  # 0 where nothing is hit
    pixel_step: tuple[float, float]  # a pixel's size at depth 1
    light: Point


@compile_inline
def project(axes: Axes, vector: Point) -> Point:
    return dot(axes[0], vector), dot(axes[1], vector), dot(axes[2], vector)


@compile_inline
def add_scaled(a: Point, b: Point, scale: float) -> Point:
    return a[0] + b[0] * scale, a[1] + b[1] * scale, a[2] + b[2] * scale


@compile_inline
def add_offset(origin: Point, axes: Axes, offset: Any) -> Point:
    point = add_scaled(add_scaled(origin, axes[0], offset[0]), axes[1], offset[1])
    return add_scaled(point, axes[2], offset[2])


@compile_inline
def compute_pixel_bounds(frame: Frame, box: Box) -> tuple[int, int, int, int, float]:
    """Return the column range, row range and minimum depth of `box`. Ranges exclude their end."""
    size_px, (width_m, height_m, depth_m) = len(frame.image), box.half_size_m
    reach_m = abs(box.axes[0][2]) * width_m + abs(box.axes[1][2]) * height_m
    reach_m += abs(box.axes[2][2]) * depth_m
    near_m = box.centre[2] - reach_m
    if box.centre[2] + reach_m < _NEAR_M:
        return 0, 0, 0, 0, near_m
    left, right, bottom, top = math.inf, -math.inf, math.inf, -math.inf
    for corner in range(8):
        signs = (corner & 1) * 2 - 1, (corner & 2) - 1, (corner & 4) // 2 - 1
        offset = signs[0] * width_m, signs[1] * height_m, signs[2] * depth_m
        x, y, z = add_offset(box.centre, box.axes, offset)
        # An edge crosses the near plane between its corners' values of x and y.
        for scale in (1 / max(z, _NEAR_M), 1 / (z if near_m > _NEAR_M else _NEAR_M)):
            left, right = min(left, x * scale), max(right, x * scale)
            bottom, top = min(bottom, y * scale), max(top, y * scale)
    x_step, y_step = frame.pixel_step
    x_start, x_end = _to_pixel_range(left / x_step, right / x_step, size_px)
    y_start, y_end = _to_pixel_range(-top / y_step, -bottom / y_step, size_px)
    return x_start, x_end, y_start, y_end if x_start < x_end else y_start, near_m


@compile_inline
def _to_pixel_range(low_px: float, high_px: float, size_px: int) -> tuple[int, int]:
    """Return the range of pixel centres between two offsets from the image's centre."""
    centre_px = size_px / 2 - 0.5
    return max(math.ceil(low_px + centre_px), 0), min(math.floor(high_px + centre_px) + 1, size_px)


@compile_inline
def _to_box_space(box: Box, vector: Point) -> Point:
    """Return the camera-space `vector` in the space where `box` spans -1 to 1."""
    (x, y, z), size_m = project(box.axes, vector), box.half_size_m
    return x / size_m[0], y / size_m[1], z / size_m[2]


@compile_inline
def _multiply(a: Any, b: Any) -> Any:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@compile_inline
def draw_part(frame: Frame, part: Any, textures: np.ndarray, box: Box, has_sides: bool) -> None:
    """Draw `part`. Unless it `has_sides`, `box` cuts only its ends, which are shaded as curved."""
    x_start, x_end, y_start, y_end, _ = compute_pixel_bounds(frame, box)
    size_px, (x_step, y_step), size_m = len(frame.image), frame.pixel_step, box.half_size_m
    origin = _to_box_space(box, add_scaled(box.centre, box.centre, -2.0))
    centre_ray, centre_px = _to_box_space(box, (0.0, 0.0, 1.0)), size_px / 2 - 0.5
    column_step = _to_box_space(box, (x_step, 0.0, 0.0))
    row_step = _to_box_space(box, (0.0, -y_step, 0.0))
    scales = 1 / part.radii[0], 1 / part.radii[1], 1 / part.radii[2]
    sphere_origin = _multiply((origin[0], origin[1] - part.taper, origin[2]), scales)
    texel_m = 2 * math.sqrt(size_m[0] * size_m[1]) / SIZE_PX
    level = min(int(math.log2(max(box.centre[2] * x_step / texel_m, 1.0)) + 0.5), LEVEL_COUNT - 1)
    texture, light = textures[part.pattern, level], project(box.axes, frame.light)
    curved_light = _compute_curved_light(light, scales, size_m)
    ambient = _AMBIENT - part.taper * curved_light[1]
    first, second = _pack_colour(part.colour), _pack_colour(part.second_colour)
    # A near, upright limb varies slowly down the image, so each ray serves a band of rows.
    height_px = 2 * size_m[1] * abs(box.axes[1][1]) / y_step / max(box.centre[2], _NEAR_M)
    band_px = 1 if has_sides else min(int(height_px / _BAND_STEP_PX) + 1, _MAX_BAND_PX)
    for y in range(y_start, y_end, band_px):
        band_end = min(y + band_px, size_px)
        row_ray = add_scaled(centre_ray, row_step, (y + band_end - 1) / 2 - centre_px)
        sphere_rays = _multiply(row_ray, scales), _multiply(column_step, scales)
        span = _compute_row_span(sphere_origin, sphere_rays[0], sphere_rays[1], size_px)
        for column in range(max(x_start, span[0]), min(x_end, span[1]), LANE_COUNT):
            x = min(column, size_px - LANE_COUNT)
            offsets_px = simd.enumerate_lanes(float32, LANE_COUNT) + x - centre_px
            ray = add_scaled(row_ray, column_step, offsets_px)
            depth_m, is_hit, faces = _intersect_part(origin, ray, sphere_origin, scales, has_sides)
            depth_m = simd.select_lanes(is_hit & (depth_m > _NEAR_M), depth_m, math.inf)
            visible_lanes = 0
            for row in range(y, band_end):
                visible_lanes |= simd.pack_mask(_test_depths(frame, row, x, depth_m)[0])
            if not visible_lanes:
                continue
            point = add_scaled(origin, ray, depth_m)
            gain = ambient + dot(point, curved_light)
            gain = simd.select_lanes(faces[0], _AMBIENT + _DIFFUSE * light[0] * point[0], gain)
            gain = simd.select_lanes(faces[1], _AMBIENT + _DIFFUSE * light[1] * point[1], gain)
            gain = simd.select_lanes(faces[2], _AMBIENT + _DIFFUSE * light[2] * point[2], gain)
            texels = _sample_texture(texture, SIZE_PX >> level, point, faces)
            colours = _pack_rgb(_mix_colours(texels, first, second, simd.min_lanes(gain, 1)))
            for row in range(y, band_end):
                _store_pixels(frame, row, x, colours, depth_m)


@compile_inline
def _compute_curved_light(light: Point, scales: Point, half_size_m: Point) -> Point:
    """Return the diffuse term's gradient in box space. It takes the normal as of unit length."""
    inverse_radii = (
        scales[0] / half_size_m[0],
        scales[1] / half_size_m[1],
        scales[2] / half_size_m[2],
    )
    gradient = _multiply(_multiply(light, scales), inverse_radii)
    return add_scaled((0.0, 0.0, 0.0), gradient, _DIFFUSE / max(inverse_radii))


@compile_inline
def _test_depths(frame: Frame, y: int, x: int, depth_m: Vector) -> tuple[Vector, Vector]:
    """Return the mask of the lanes of `depth_m` that are nearer than the frame's, and those."""
    old_m = simd.load_vector(frame.depths_m, (y, x), LANE_COUNT)
    return depth_m < simd.select_lanes(old_m > 0, old_m, math.inf), old_m


@compile_inline
def _compute_row_span(
    start: Point, centre_ray: Point, column_step: Point, size_px: int
) -> tuple[int, int]:
    """Return a column range that covers the unit sphere, for rays from `start` along one row."""
    moment, moment_step = cross(start, centre_ray), cross(start, column_step)
    # A ray hits if its direction is longer than its moment, which is quadratic in the column.
    a = dot(moment_step, moment_step) - dot(column_step, column_step)
    b = dot(moment_step, moment) - dot(column_step, centre_ray)
    discriminant = b * b - a * (dot(moment, moment) - dot(centre_ray, centre_ray))
    if not a > 1e-9:
        return 0, size_px
    if discriminant < 0:
        return 0, 0
    root, inverse = math.sqrt(discriminant), 1 / a
    return _to_pixel_range((-b - root) * inverse, (root - b) * inverse, size_px)


@compile_inline
def _store_pixels(frame: Frame, y: int, x: int, colours: Vector, depth_m: Vector) -> None:
    """Store the RGB bytes `colours`, and `depth_m`, in the pixels that pass the depth test."""
    is_nearer, old_m = _test_depths(frame, y, x, depth_m)
    simd.store_vector(frame.depths_m, (y, x), simd.select_lanes(is_nearer, depth_m, old_m))
    mask = _pack_rgb(simd.select_lanes(is_nearer, simd.broadcast_scalar(int32(-1), LANE_COUNT), 0))
    old = simd.load_vector(frame.image, (y, x, 0), _RGB_BYTE_COUNT)
    simd.store_vector(frame.image, (y, x, 0), simd.select_lanes(mask > 127, colours, old))


@compile_inline
def _pack_rgb(colours: Vector) -> Vector:
    data = simd.view_lanes(colours, uint8)
    lanes = 0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 16, 17, 18, 20, 21, 22, 24, 25, 26, 28, 29, 30
    return simd.shuffle_lanes(data, data, lanes)


@compile_inline
def _intersect_slab(origin: float, direction: Vector) -> tuple[Vector, Vector]:
    inverse = 1 / (direction + 1e-20)
    middle, half = inverse * -origin, simd.abs_lanes(inverse)
    return middle - half, middle + half


@compile_inline
def _intersect_part(
    origin: Point, ray: _Vectors, start: Point, scales: Point, has_sides: bool
) -> tuple[Vector, Vector, _Vectors]:
    """Return the entry depths, the mask of hits, and for each axis the mask of hits on a face.

    `scales` maps the ellipsoid to the unit sphere, in whose space `origin` is `start`.
    """
    direction = _multiply(ray, scales)
    inverse = 1 / dot(direction, direction)
    middle = 0 - dot(start, direction) * inverse
    closest = add_scaled(start, direction, middle)
    margin = 1 - dot(closest, closest)
    half = _sqrt_lanes(simd.max_lanes(margin, 0) * inverse)
    y_enter, y_exit = _intersect_slab(origin[1], ray[1])
    enter, leave = simd.max_lanes(y_enter, middle - half), simd.min_lanes(y_exit, middle + half)
    if not has_sides:
        no_lanes = simd.enumerate_lanes(int32, LANE_COUNT) < 0
        return enter, enter < leave, (no_lanes, no_lanes, no_lanes)
    x_enter, x_exit = _intersect_slab(origin[0], ray[0])
    z_enter, z_exit = _intersect_slab(origin[2], ray[2])
    enter = simd.max_lanes(simd.max_lanes(x_enter, z_enter), enter)
    leave = simd.min_lanes(simd.min_lanes(x_exit, z_exit), leave)
    return enter, enter < leave, (enter == x_enter, enter == y_enter, enter == z_enter)


@compile_inline
def _to_texel_index(coordinate: Vector, size_px: int) -> Vector:
    offset_px = simd.max_lanes((1 - coordinate) * (size_px / 2), 0)  # also maps NaN to 0
    return simd.convert_lanes(simd.min_lanes(offset_px, size_px - 1), int32)


@compile_inline
def _sample_texture(texture: np.ndarray, size_px: int, point: _Vectors, faces: _Vectors) -> Vector:
    columns = _to_texel_index(simd.select_lanes(faces[0], point[2], point[0]), size_px)
    rows = _to_texel_index(simd.select_lanes(faces[1], point[2], point[1]), size_px)
    columns = simd.select_lanes(faces[0] | faces[1] | (point[2] > 0), columns + size_px, columns)
    return simd.gather_vector(texture, (0, 0), rows * (2 * SIZE_PX) + columns, int32)


@compile_inline
def _pack_colour(colour: np.ndarray) -> tuple[Any, Any]:
    """Return red and blue as two 16-bit fields, which are multiplied together, and green."""
    return int32(int(colour[0]) | int(colour[2]) << 16), int32(colour[1])


@compile_inline
def _mix_colours(
    texels: Vector, first: tuple[int, int], second: tuple[int, int], gain: Vector
) -> Vector:
    """Return RGB in each lane's low three bytes. A texel's weights add up to 256 at most."""
    a, b, white = texels & 255, texels >> 8 & 255, texels >> 16
    red_blue = (a * first[0] + b * second[0] + (white << 8 | white << 24)) >> 8 & 0xFF00FF
    green = (a * first[1] + b * second[1] >> 8) + white
    level = simd.convert_lanes(gain * 256, int32)
    return red_blue * level >> 8 & 0xFF00FF | green * level & 0xFF00
