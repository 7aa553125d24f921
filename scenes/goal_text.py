"""Generate a text goal from the landmarks near a goal pose."""

import math
from collections.abc import Sequence

import numpy as np

from scenes.geometry import Geometry, intersect_segments
from scenes.jit import compile_kernel
from scenes.navmesh.surface import Point, get_distance, get_point, set_point
from scenes.scene import Scene

_MAX_VISIBLE_M = 4.0
_MAX_ADJACENT_M = 2.0


def describe_view(scene: Scene, pose: Sequence[float]) -> str | None:
    """Return an instruction naming the two nearest landmarks in view of `pose`, or one near it."""
    if not scene.landmarks:
        return None
    names, positions, radii_m = zip(*scene.landmarks)
    x, y, z, yaw = map(float, pose)
    camera, half_width = (x, y + scene.robot.camera_height_m, z), scene.robot.half_view[0]
    arrays = scene.geometry, np.array(positions, float), np.array(radii_m, float)
    unoccluded = sorted(_find_unoccluded_landmarks(*arrays, camera, yaw, half_width))
    if visible := [names[index] for _, index, is_in_view in unoccluded if is_in_view]:
        return f"go to the {' by the '.join(list(dict.fromkeys(visible))[:2])}"
    if unoccluded and unoccluded[0][0] < _MAX_ADJACENT_M:
        return f"go beside the {names[unoccluded[0][1]]}"
    return "go to the open floor"


@compile_kernel
def _find_unoccluded_landmarks(
    geometry: Geometry,
    positions: np.ndarray,
    radii_m: np.ndarray,
    camera: Point,
    yaw: float,
    half_width: float,
) -> list[tuple[float, int, bool]]:
    """Return the distance and index of each near, unoccluded landmark, and if it is in view."""
    landmarks = []
    starts, cos, sin = np.empty((1, 3)), math.cos(yaw), math.sin(yaw)
    set_point(starts, 0, camera)
    for index in range(len(positions)):
        range_m = get_distance(get_point(positions, index), camera)
        distance_m = range_m - radii_m[index]
        if distance_m >= _MAX_VISIBLE_M:
            continue
        if intersect_segments(geometry, starts, positions[index:])[0] * range_m >= distance_m:
            dx, dz = positions[index, 0] - camera[0], positions[index, 2] - camera[2]
            forward_m, left_m = -sin * dx - cos * dz, sin * dz - cos * dx
            landmarks.append((distance_m, index, abs(left_m) < forward_m * half_width))
    return landmarks
