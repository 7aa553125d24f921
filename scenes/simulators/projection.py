"""The embedded renderer's pinhole projection.

A projected point is (x * w, y * w, w): x and y in pixels, integral at pixel centres; w is depth.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, float64

from scenes import simd
from scenes.geometry import cross, dot
from scenes.jit import compile_inline
from scenes.navmesh.surface import Point
from scenes.simd import Vector

NEAR_M = 0.01
SNAP_PX = 1 / 512  # OpenGL rounds vertices to 1/256 pixel
Vectors = tuple[Vector, Vector, Vector]  # a point or an edge function in each lane


class Projection(NamedTuple):
    """A camera position, and the matrix rows that map an offset from it to a projected point."""

    x: float
    y: float
    z: float
    x_row: Point
    y_row: Point
    w_row: Point
    centre_px: float
    is_level: bool


@compile_inline
def create_projection(
    camera: np.ndarray, half_view: tuple[float, float], size_px: int
) -> Projection:
    """Return the projection of `camera`, a position followed by a unit quaternion."""
    x, y, z, w = camera[3], camera[4], camera[5], camera[6]
    right = 1 - 2 * (y * y + z * z), 2 * (x * y + z * w), 2 * (x * z - y * w)
    up = 2 * (x * y - z * w), 1 - 2 * (x * x + z * z), 2 * (y * z + x * w)
    forward, centre = cross(up, right), size_px / 2 - 0.5
    return Projection(
        float32(camera[0]),
        float32(camera[1]),
        float32(camera[2]),
        _combine_vectors(right, size_px / 2 / half_view[0], forward, centre),
        _combine_vectors(up, -size_px / 2 / half_view[1], forward, centre),
        _combine_vectors(up, 0.0, forward, 1.0),
        float32(centre),
        x == 0 and z == 0,
    )


@compile_inline
def _combine_vectors(a: Point, s: float, b: Point, t: float) -> Point:
    """Return `s` * `a` + `t` * `b` in float32."""
    return float32(a[0] * s + b[0] * t), float32(a[1] * s + b[1] * t), float32(a[2] * s + b[2] * t)


@compile_inline
def project_point(projection: Projection, x: float, y: float, z: float) -> Point:
    offset = x - projection.x, y - projection.y, z - projection.z
    depth = dot(projection.w_row, offset)
    return dot(projection.x_row, offset), dot(projection.y_row, offset), depth


@compile_inline
def to_pixel_span(low: float, high: float, last_px: float) -> tuple[float, float]:
    """Return the first and last pixel centres in [`low`, `high`], with a rounding tolerance."""
    tolerance = float32(2 * SNAP_PX)
    return max(np.ceil(low - tolerance), float32(0)), min(np.floor(high + tolerance), last_px)


@compile_inline
def to_float64(point: Vectors) -> Vectors:
    x, y = simd.convert_lanes(point[0], float64), simd.convert_lanes(point[1], float64)
    return x, y, simd.convert_lanes(point[2], float64)
