"""The oracle's steering: plan a chunk of arcs from a pose and the routes to a goal."""

import math

import numpy as np

from scenes.jit import compile_inline, compile_kernel
from scenes.navmesh.roadmap import MAX_CLEARANCE_M, RouteTree, compute_clearance, compute_cost_rate
from scenes.navmesh.surface import (
    Point,
    Polygons,
    cast_ray,
    get_distance_xz,
    get_point,
    lerp_points,
    project_to_surface,
    snap_point,
)
from scenes.robot.profiles import TICKS_PER_STEP

_ARRIVAL_RADIUS_M = 0.04
_LOOKAHEAD_NODES = 14
_NEAR_TARGET_M = 0.35
_MARGIN_M = 0.1
_FULL_SPEED_RAD, _STANDSTILL_RAD = math.radians(25), math.radians(45)
_State = tuple[int, Point, float]  # the robot's polygon, position and yaw


@compile_kernel
def plan_arcs(
    mesh: Polygons,
    walls: np.ndarray,
    routes: RouteTree,
    pose: np.ndarray,
    goal: np.ndarray,
    limits: tuple[float, float],
    max_right_turn_rad: float,
    horizon: int,
) -> np.ndarray:
    """Return (horizon, 2) arc lengths and turns, one per step, and zeros after reaching `goal`.

    `limits` are a step's maximum length and turn. A route further to the right than
    `max_right_turn_rad` is reached by turning left.
    """
    arcs = np.zeros((horizon, 2))
    polygon, position = snap_point(mesh, (pose[0], pose[1], pose[2]))
    goal_xyz, yaw = (goal[0], goal[1], goal[2]), pose[3]
    for step in range(horizon):
        state = polygon, position, yaw
        is_near = get_distance_xz(position, goal_xyz) < _ARRIVAL_RADIUS_M
        if is_near and abs(position[1] - goal_xyz[1]) < 0.5:
            length_m, turn_rad = 0.0, _clip_value(_wrap_angle(goal[3] - yaw), limits[1])
        else:
            target = _select_target(mesh, walls, routes, polygon, position, goal_xyz)
            heading = math.atan2(position[0] - target[0], position[2] - target[2])
            bearing_rad = _wrap_angle(heading - yaw)
            if bearing_rad < -max_right_turn_rad:
                bearing_rad = math.pi
            length_m, turn_rad = _select_arc(mesh, walls, state, target, bearing_rad, limits)
        arcs[step, 0], arcs[step, 1] = length_m, turn_rad
        # The controller would spend the rest of a short step on the next arc, so end here.
        if length_m < limits[0] and abs(turn_rad) < limits[1]:
            break
        polygon, position, _ = _simulate_arc(mesh, walls, state, length_m, turn_rad)
        yaw += turn_rad
    return arcs


@compile_kernel
def compute_arc_clearance(
    mesh: Polygons, walls: np.ndarray, pose: np.ndarray, length_m: float, turn_rad: float
) -> float:
    """Return the minimum clearance along an arc from `pose`, or -1 if it collides."""
    polygon, position = snap_point(mesh, (pose[0], pose[1], pose[2]))
    return _simulate_arc(mesh, walls, (polygon, position, pose[3]), length_m, turn_rad)[2]


@compile_inline
def _wrap_angle(angle_rad: float) -> float:
    return math.atan2(math.sin(angle_rad), math.cos(angle_rad))


@compile_inline
def _clip_value(value: float, bound: float) -> float:
    return max(-bound, min(bound, value))


@compile_inline
def _compute_point_cost(walls: np.ndarray, point: Point) -> float:
    return compute_cost_rate(compute_clearance(walls, point))


@compile_kernel
def _select_target(
    mesh: Polygons, walls: np.ndarray, routes: RouteTree, polygon: int, position: Point, goal: Point
) -> Point:
    """Return the furthest route point whose straight-line cost does not exceed its route cost."""
    nearest, nearest_m = -1, math.inf
    for node in range(routes.starts[polygon], routes.starts[polygon + 1]):
        distance_m = get_distance_xz(position, get_point(routes.points, node))
        if distance_m < nearest_m and routes.costs[node] < math.inf:
            nearest, nearest_m = node, distance_m
    if nearest < 0:
        return goal
    # In a narrow passage nodes are far apart, and one that is ahead beats the nearest.
    start_cost = routes.costs[nearest] + (nearest_m + 0.02) * _compute_point_cost(walls, position)
    candidates, node = [(get_point(routes.points, nearest), math.inf)], nearest
    while len(candidates) < _LOOKAHEAD_NODES and node >= 0:
        node = routes.successors[node]
        if node >= 0:
            candidates.append((get_point(routes.points, node), start_cost - routes.costs[node]))
        else:
            last_m = get_distance_xz(candidates[-1][0], goal)
            candidates.append((goal, start_cost + last_m * _compute_point_cost(walls, goal)))
    for index in range(len(candidates) - 1, 0, -1):
        point, max_cost = candidates[index]
        length_m = get_distance_xz(position, point)
        is_other_floor = abs(point[1] - position[1]) > length_m + 0.3
        if is_other_floor or cast_ray(mesh, polygon, position, point) < 0:
            continue
        sample_count, cost = int(length_m / 0.1) + 1, 0.0
        for k in range(sample_count):
            sample = lerp_points(position, point, (k + 0.5) / sample_count)
            cost += _compute_point_cost(walls, sample)
        if cost * length_m / sample_count <= max_cost or length_m < _NEAR_TARGET_M:
            return point
    return candidates[0][0] if nearest_m > 0.01 else candidates[1][0]


@compile_kernel
def _select_arc(
    mesh: Polygons,
    walls: np.ndarray,
    state: _State,
    target: Point,
    bearing_rad: float,
    limits: tuple[float, float],
) -> tuple[float, float]:
    """Return the fastest arc to `target` with nearly the clearance of turning, then driving."""
    (polygon, position, yaw), (step_m, step_rad) = state, limits
    range_m = get_distance_xz(position, target)
    straight_m = min(range_m, step_m)
    turned = polygon, position, yaw + bearing_rad
    clearance_m = _simulate_arc(mesh, walls, turned, straight_m, 0.0)[2]
    margin_m = max(min(_MARGIN_M, 0.7 * clearance_m), 1e-3)
    if range_m >= _NEAR_TARGET_M:
        speed = (_STANDSTILL_RAD - abs(bearing_rad)) / (_STANDSTILL_RAD - _FULL_SPEED_RAD)
        for gain, scale in ((1.2, 1.0), (2.0, 1.0), (3.0, 0.5)):
            length_m = step_m * scale * min(max(speed, 0.0), 1.0)
            turn_rad = _clip_value(gain * bearing_rad, step_rad)
            if _simulate_arc(mesh, walls, state, length_m, turn_rad)[2] >= margin_m:
                return length_m, turn_rad
    elif 2 * abs(bearing_rad) <= step_rad:
        turn_rad = 2 * bearing_rad * straight_m / range_m
        if _simulate_arc(mesh, walls, state, straight_m, turn_rad)[2] >= margin_m:
            return straight_m, turn_rad
    turn_rad = _clip_value(bearing_rad, step_rad)
    return (0.0, turn_rad) if abs(bearing_rad) > 1e-4 else (straight_m, 0.0)


@compile_kernel
def _simulate_arc(
    mesh: Polygons, walls: np.ndarray, state: _State, length_m: float, turn_rad: float
) -> tuple[int, Point, float]:
    """Return the arc's final polygon and point, and its minimum clearance (-1 on collision)."""
    polygon, position, yaw = state
    min_clearance_m, tick_m = MAX_CLEARANCE_M, length_m / TICKS_PER_STEP
    for tick in range(TICKS_PER_STEP if length_m else 0):
        heading = yaw + turn_rad * (tick + 0.5) / TICKS_PER_STEP
        x, y, z = position
        next_point = (x - tick_m * math.sin(heading), y, z - tick_m * math.cos(heading))
        next_polygon = cast_ray(mesh, polygon, position, next_point)
        if next_polygon < 0:
            return polygon, position, -1.0
        polygon, position = next_polygon, project_to_surface(mesh, next_polygon, next_point)
        min_clearance_m = min(min_clearance_m, compute_clearance(walls, position))
    return polygon, position, min_clearance_m
