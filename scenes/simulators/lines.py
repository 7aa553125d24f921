"""The last pass of the embedded renderer: lines one pixel wide, by OpenGL's diamond-exit rule."""

import numpy as np

from scenes.jit import compile_inline
from scenes.navmesh.surface import Point
from scenes.simulators.frame_buffers import FrameBuffers
from scenes.simulators.projection import (
    NEAR_M,
    Projection,
    project_point,
)

# Habitat's depth buffer cannot order inverse depths (1/m) closer than this. Rounding then shows
# about half of the pixels of a line on a wall, so we blend such a line with alpha 0.5.
DEPTH_EPSILON = 6e-6
_Interval = tuple[float, float]


@compile_inline
def draw_lines(
    lines: np.ndarray, projection: Projection, frame: FrameBuffers, image: np.ndarray
) -> None:
    size = frame.size_px
    for line in lines:
        a = project_point(projection, line[0, 0], line[0, 1], line[0, 2])
        b = project_point(projection, line[1, 0], line[1, 1], line[1, 2])
        t_enter, t_exit = 0.0, 1.0
        for margin_a, margin_b in zip(_get_clip_margins(a, size), _get_clip_margins(b, size)):
            if margin_a < 0:
                t_enter = max(t_enter, margin_a / (margin_a - margin_b) if margin_b >= 0 else 2.0)
            elif margin_b < 0:
                t_exit = min(t_exit, margin_a / (margin_a - margin_b))
        if t_enter < t_exit:
            start, end = _interpolate_on_screen(a, b, t_enter), _interpolate_on_screen(a, b, t_exit)
            _draw_line(line, start, end, (t_enter, t_exit), frame, image)


@compile_inline
def _get_clip_margins(point: Point, size_px: int) -> tuple[float, float, float, float, float]:
    """Return the signed distances of the projected `point` inside the five clip planes."""
    x, y, w = point
    edge = (size_px - 0.5) * w
    return w - NEAR_M, x + 0.5 * w, edge - x, y + 0.5 * w, edge - y


@compile_inline
def _interpolate_on_screen(a: Point, b: Point, t: float) -> Point:
    inverse_depth = 1 / (a[2] + (b[2] - a[2]) * t)
    x, y = a[0] + (b[0] - a[0]) * t, a[1] + (b[1] - a[1]) * t
    return x * inverse_depth, y * inverse_depth, inverse_depth


@compile_inline
def _is_in_diamond(point: Point) -> bool:
    return abs(point[0] - np.rint(point[0])) + abs(point[1] - np.rint(point[1])) < 0.5


@compile_inline
def _draw_line(
    line: np.ndarray, a: Point, b: Point, clip: _Interval, frame: FrameBuffers, image: np.ndarray
) -> None:
    t_enter, t_exit = clip
    major = int(abs(b[1] - a[1]) > abs(b[0] - a[0]))
    length_px, last_px = b[major] - a[major], frame.size_px - 1
    if not length_px:
        return
    sign = 1 if length_px > 0 else -1
    first = np.rint(sign * a[major]) if _is_in_diamond(a) else np.ceil(sign * a[major])
    end = np.rint(sign * b[major]) if _is_in_diamond(b) else np.ceil(sign * b[major])
    for step in range(int(first), int(end)):
        major_px, t = sign * step, (sign * step - a[major]) / length_px
        minor_px = int(np.rint(a[1 - major] + (b[1 - major] - a[1 - major]) * t))
        y, x = (major_px, minor_px) if major else (minor_px, major_px)
        if min(x, y) < 0 or max(x, y) > last_px:
            continue
        inverse_depth = a[2] + (b[2] - a[2]) * t
        if inverse_depth <= frame.inverse_depth[y, x] - DEPTH_EPSILON:
            continue
        alpha = 1.0 if inverse_depth > frame.inverse_depth[y, x] + DEPTH_EPSILON else 0.5
        frame.inverse_depth[y, x] = inverse_depth + DEPTH_EPSILON * 1.1  # skips duplicate lines
        weight = min(max(t_enter + (t_exit - t_enter) * t * b[2] / inverse_depth, 0.0), 1.0)
        for k in range(3):
            colour = 255 * (line[0, 3 + k] * (1 - weight) + line[1, 3 + k] * weight)
            image[y, x, k] = int(image[y, x, k] + (colour - image[y, x, k]) * alpha + 0.5)
