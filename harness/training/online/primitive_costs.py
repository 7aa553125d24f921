"""The cost of each motion primitive, from the navmesh and a cost-to-go at each roadmap node."""

import math

import numpy as np

from scenes.jit import compile_inline, compile_kernel
from scenes.navmesh.roadmap import MAX_CLEARANCE_M, compute_clearance, compute_cost_rate
from scenes.navmesh.surface import (
    Point,
    Polygons,
    cast_ray,
    get_distance_xz,
    get_point,
    project_to_segment,
    snap_point,
)

# The lengths of a primitive's segments, in steps. After its arc it continues straight.
_SEGMENTS = (0.25, 0.25, 0.25, 0.25, 0.45, 0.45, 0.45, 0.45, 0.45)
_NEAR_SEGMENT = 3  # ends after one step
CLEARANCE_SEGMENTS = (1, 3, 5, 8)
_NODE_RADIUS_M = 0.25  # less than the width of any wall on a navmesh
_BLOCKED_COST, _MAX_FAR_COST, _FAR_WEIGHT = 4.0, 1.2, 0.3
_MARGIN_M = 0.03
CLEAR, CLOSE, CONTACT = range(3)


@compile_inline
def get_reach_m(step_m: float) -> float:
    return 3.25 * step_m + _NODE_RADIUS_M


@compile_kernel
def find_local_nodes(points: np.ndarray, pose: np.ndarray, step_m: float) -> np.ndarray:
    """Return the indices of the `points` that a primitive from `pose` can reach."""
    reach_m, count = get_reach_m(step_m), 0
    nodes = np.empty(len(points), np.int64)
    for node in range(len(points)):
        x, y, z = points[node, 0] - pose[0], points[node, 1] - pose[1], points[node, 2] - pose[2]
        nodes[count] = node
        count += x * x + z * z < reach_m**2 and abs(y) < 1
    return nodes[:count]


@compile_kernel
def compute_primitive_costs(
    mesh: Polygons,
    walls: np.ndarray,
    points: np.ndarray,
    costs_to_go: np.ndarray,
    pose: np.ndarray,
    primitives: np.ndarray,
    step_m: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each primitive's excess cost, its arc's contact level, and its segments' clearances.

    `points` are the local nodes. A clearance is negative beyond a wall.
    """
    first_polygon, start = snap_point(mesh, (pose[0], pose[1], pose[2]))
    reach_m = get_reach_m(step_m) + MAX_CLEARANCE_M
    is_local = np.empty(len(walls), np.bool_)
    for index in range(len(walls)):
        nearest = project_to_segment(get_point(walls[index], 0), get_point(walls[index], 1), start)
        is_local[index] = get_distance_xz(nearest, start) < reach_m
    walls = walls[is_local]
    margin_m = min(_MARGIN_M, compute_clearance(walls, start) - 0.005)

    near, far = np.full((2, len(primitives)), np.inf)
    levels = np.full(len(primitives), CLEAR)
    clearances_m = np.full((len(primitives), len(_SEGMENTS)), -0.1, np.float32)
    for index in range(len(primitives)):
        pivot_rad, arc_m, turn_rad = primitives[index]
        polygon, point, yaw = first_polygon, start, pose[3] + pivot_rad
        cost, driven_m = 0.0, 0.0
        for segment in range(len(_SEGMENTS)):
            length_m = _SEGMENTS[segment] * step_m
            is_arc = driven_m < arc_m - 1e-6
            half_turn_rad = is_arc * turn_rad * length_m / arc_m / 2
            yaw += half_turn_rad
            end = point[0] - length_m * math.sin(yaw), point[1], point[2] - length_m * math.cos(yaw)
            polygon = cast_ray(mesh, polygon, point, end)
            if polygon < 0:
                levels[index] = CONTACT if is_arc else levels[index]
                break
            point, yaw, driven_m = end, yaw + half_turn_rad, driven_m + length_m
            clearance_m = clearances_m[index, segment] = compute_clearance(walls, point)
            levels[index] = CLOSE if is_arc and clearance_m < margin_m else levels[index]
            rate = compute_cost_rate(clearance_m)
            cost += rate * length_m
            if segment == _NEAR_SEGMENT:
                near[index] = cost + _interpolate_cost(points, costs_to_go, point, rate)
            elif segment == len(_SEGMENTS) - 1:
                far[index] = cost + _interpolate_cost(points, costs_to_go, point, rate)
    best = min(near.min(), 1e9)
    costs = np.minimum(near - best, _BLOCKED_COST) + _BLOCKED_COST * (levels == CONTACT)
    return costs + _FAR_WEIGHT * np.minimum(far - best, _MAX_FAR_COST), levels, clearances_m


@compile_inline
def _interpolate_cost(points: np.ndarray, costs: np.ndarray, point: Point, rate: float) -> float:
    best = math.inf
    for node in range(len(points)):
        distance_m2 = (points[node, 0] - point[0]) ** 2 + (points[node, 2] - point[2]) ** 2
        if distance_m2 < _NODE_RADIUS_M**2:
            best = min(best, costs[node] + rate * math.sqrt(distance_m2))
    return best
