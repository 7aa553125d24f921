"""A local map of signed clearance, in the robot's body frame."""

import math

import numpy as np

from scenes.jit import compile_kernel
from scenes.navmesh import surface
from scenes.navmesh.roadmap import MAX_CLEARANCE_M, STOREY_M
from scenes.navmesh.surface import Polygons, get_distance_xz, get_point, snap_point


@compile_kernel
def compute_clearance_map(
    mesh: Polygons, walls: np.ndarray, pose: np.ndarray, forward_m: np.ndarray, left_m: np.ndarray
) -> np.ndarray:
    """Return the clearance at each offset: negative in obstacles, clipped to MAX_CLEARANCE_M."""
    origin, cos, sin = (pose[0], pose[1], pose[2]), math.cos(pose[3]), math.sin(pose[3])
    reach_m = math.hypot(np.abs(forward_m).max(), np.abs(left_m).max()) + MAX_CLEARANCE_M
    local_walls = []
    for index in range(len(walls)):
        a, b = get_point(walls[index], 0), get_point(walls[index], 1)
        nearest = surface.project_to_segment(a, b, origin)
        if get_distance_xz(nearest, origin) < reach_m and abs(nearest[1] - origin[1]) < STOREY_M:
            local_walls.append((a, b, max(get_distance_xz(a, b), 1e-9)))
    clearances_m = np.empty((len(forward_m), len(left_m)))
    for i, forward in enumerate(forward_m):
        for j, left in enumerate(left_m):
            x, z = origin[0] - sin * forward - cos * left, origin[2] - cos * forward + sin * left
            point, min_m, side_m = (x, origin[1], z), MAX_CLEARANCE_M, 0.0
            for a, b, length_m in local_walls:
                gap_m = get_distance_xz(surface.project_to_segment(a, b, point), point)
                if gap_m < min_m + 1e-9:
                    # Two walls tie at a corner; the one facing the point gives the sign.
                    offset_m = surface.cross_xz(a, b, point) / length_m
                    if gap_m < min_m - 1e-9 or abs(offset_m) > abs(side_m):
                        min_m, side_m = gap_m, offset_m
            if min_m == MAX_CLEARANCE_M:
                side_m = 1.0 if get_distance_xz(snap_point(mesh, point)[1], point) < 1e-6 else -1.0
            clearances_m[i, j] = math.copysign(min_m, side_m)
    return clearances_m
