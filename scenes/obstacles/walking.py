"""The kernels that move people by one tick: steering, giving way and choosing destinations."""

import math
from typing import Any

import numpy as np

from scenes.jit import compile_inline, compile_kernel
from scenes.navmesh.surface import (
    Point,
    get_distance,
    get_distance_xz,
    get_point,
    lerp_points,
    set_point,
)
from scenes.obstacles.figures import (
    GAIT_AMPLITUDE,
    GAIT_PHASE,
    YAW,
    compute_footprint_distance_m,
    compute_nearest_distance_m,
)
from scenes.obstacles.models import PERSON_RADIUS_M
from scenes.obstacles.walk_graph import WalkGraph
from scenes.robot.profiles import TICK_S, TICKS_PER_STEP

_GAIT_CYCLE_M = 1.25
_MAX_TURN_RAD = 0.5  # per tick
_MIN_PAUSE_TICKS, _MAX_PAUSE_TICKS = 5, 25  # at a destination
_BLOCKED_TIMEOUT_TICKS = 8
_ARRIVAL_COST = 0.3
_MIN_GAP_M = 0.1  # a person never steps closer than this to the robot or another person
_ROBOT_MARGIN_M = 0.3  # added for the robot, unless the person has long been blocked
_MARGIN_TIMEOUT_TICKS, _MAX_RECENT_BLOCKED_TICKS = 15, 40
_AVOIDANCE_M = 1.0  # the gap at which a person starts to veer
WALKER_DTYPE = np.dtype(
    [
        ("speed_m_s", "f8"),
        ("random_state", "i8"),
        ("destination", "i8"),  # a row of `WalkGraph.costs`
        ("node", "i8"),  # the person is on the link from `previous_node` to this
        ("previous_node", "i8"),
        ("pause_ticks", "i8"),
        ("blocked_ticks", "i8"),  # consecutive
        ("recent_blocked_ticks", "i8"),  # decreases by 1 in each tick of walking
    ]
)
_RobotState = tuple[Point, Point, float]  # position, displacement per step, and radius


@compile_inline
def draw_integer(walker: Any, end: int) -> int:
    """Return a random integer from 0 to `end` - 1, from the walker's congruential generator."""
    walker.random_state = walker.random_state * 6364136223846793005 + 1442695040888963407
    return (walker.random_state >> 33 & 0x7FFFFFFF) % end


@compile_kernel
def find_point_ahead(graph: WalkGraph, destination: int, node: int) -> Point:
    """Return the point three links further along the minimum-cost route to `destination`."""
    costs = graph.costs[destination]
    for _ in range(3):
        best_node, best_cost = node, math.inf
        for link in range(graph.link_starts[node], graph.link_starts[node + 1]):
            target = graph.link_targets[link]
            if costs[target] < costs[node] and costs[target] + graph.link_costs[link] < best_cost:
                best_node, best_cost = target, costs[target] + graph.link_costs[link]
        node = best_node
    return get_point(graph.points, node)


@compile_kernel
def select_destination(
    graph: WalkGraph, destinations: np.ndarray, walker: Any, blocker: Point
) -> None:
    """Set a random destination whose route starts away from `blocker`, if there is one."""
    distance_m = get_distance(get_point(graph.points, walker.node), blocker)
    offset = draw_integer(walker, len(destinations))
    # The scene's other destinations follow, so that a person who is cornered can retreat.
    for attempt in range(len(destinations) + len(graph.costs)):
        destination = attempt - len(destinations)
        if destination < 0:
            destination = destinations[(offset + attempt) % len(destinations)]
        if _ARRIVAL_COST < graph.costs[destination, walker.node] < math.inf:
            ahead = find_point_ahead(graph, destination, walker.node)
            if get_distance(ahead, blocker) > distance_m:
                walker.destination = destination
                return


@compile_inline
def _compute_gap_m(
    figures: np.ndarray, index: int, other: int, robot: _RobotState, point: Point
) -> float:
    """Return the gap from person `index` at `point` to person `other`, or to the robot if equal.

    The robot's outline extends one step along its velocity, so that it has time to stop.
    """
    if other != index:
        return compute_footprint_distance_m(figures, other, point) - PERSON_RADIUS_M
    position, step_m, radius_m = robot
    distance_m = get_distance(point, position)
    ahead_m = (point[0] - position[0]) * step_m[0] + (point[2] - position[2]) * step_m[2]
    distance_m -= max(ahead_m / distance_m, 0.0)
    return distance_m - radius_m - PERSON_RADIUS_M


@compile_kernel
def _compute_discomfort(figures: np.ndarray, index: int, robot: _RobotState, point: Point) -> float:
    """Return the proximity cost of moving person `index` to `point`; inf if it is too close."""
    cost = 0.0
    for other in range(len(figures)):
        gap_m = _compute_gap_m(figures, index, other, robot, point)
        if gap_m < _MIN_GAP_M:
            position = get_point(figures, index)
            is_nearer = gap_m < _compute_gap_m(figures, index, other, robot, position)
            if other == index:
                is_nearer = get_distance(point, robot[0]) < get_distance(position, robot[0])
            if is_nearer:
                return math.inf
        cost += max(1 - gap_m / _AVOIDANCE_M, 0.0) ** 2
    return cost


@compile_kernel
def _select_next_node(
    graph: WalkGraph, walker: Any, figures: np.ndarray, index: int, robot: _RobotState
) -> int:
    """Return the neighbour nearer to the destination with the least extra cost per metre, or -1."""
    costs, node = graph.costs[walker.destination], walker.node
    position, yaw = get_point(figures, index), figures[index, YAW]
    base_cost = costs[node] + _compute_discomfort(figures, index, robot, position)
    best_node, best_rate, sin, cos = -1, math.inf, math.sin(yaw), math.cos(yaw)
    for link in range(graph.link_starts[node], graph.link_starts[node + 1]):
        target = graph.link_targets[link]
        if costs[target] < costs[node]:
            point = get_point(graph.points, target)
            cost = costs[target] + graph.link_costs[link] - base_cost
            cost += _compute_discomfort(figures, index, robot, point)
            ahead_m = (position[0] - point[0]) * sin + (position[2] - point[2]) * cos
            rate = (cost - 0.3 * ahead_m) / max(get_distance_xz(position, point), 0.05)
            if rate < best_rate:
                best_node, best_rate = target, rate
    return best_node


@compile_kernel
def _walk_one_tick(
    graph: WalkGraph, walker: Any, figures: np.ndarray, index: int, robot: _RobotState
) -> float:
    """Turn and move person `index`. Return the distance walked, or -1 if the person is blocked."""
    walked_m, stride_m, has_turned = 0.0, walker.speed_m_s * TICK_S, False
    while walked_m < stride_m - 1e-9:
        position = get_point(figures, index)
        if position == get_point(graph.points, walker.node):
            node = _select_next_node(graph, walker, figures, index, robot)
            if node < 0:
                return walked_m if walked_m else -1.0
            walker.previous_node, walker.node = walker.node, node
        point = get_point(graph.points, walker.node)
        length_m = get_distance(position, point)
        if not has_turned and length_m > 0.02:
            turn_rad = math.atan2(position[0] - point[0], position[2] - point[2])
            turn_rad = (turn_rad - figures[index, YAW] + math.pi) % (2 * math.pi) - math.pi
            figures[index, YAW] += max(-_MAX_TURN_RAD, min(turn_rad / 2, _MAX_TURN_RAD))
            stride_m, has_turned = max(stride_m * math.cos(turn_rad), walked_m), True
        if length_m > stride_m - walked_m:
            point = lerp_points(position, point, (stride_m - walked_m) / length_m)
        if _compute_discomfort(figures, index, robot, point) == math.inf:
            return walked_m if walked_m else -1.0
        walked_m += get_distance(position, point)
        set_point(figures, index, point)
    return walked_m


@compile_inline
def _find_blocker(figures: np.ndarray, index: int, robot: _RobotState) -> Point:
    """Return the position of the robot or person that is nearest to person `index`."""
    blocker, min_gap_m = robot[0], math.inf
    for other in range(len(figures)):
        gap_m = _compute_gap_m(figures, index, other, robot, get_point(figures, index))
        if gap_m < min_gap_m:
            blocker, min_gap_m = robot[0] if other == index else get_point(figures, other), gap_m
    return blocker


@compile_kernel
def advance_people(
    graph: WalkGraph,
    destinations: np.ndarray,
    walkers: np.ndarray,
    figures: np.ndarray,
    robot_pose: np.ndarray,
    last_position: np.ndarray,
    robot_radius_m: float,
    tick_count: int,
) -> float:
    """Advance by `tick_count` ticks. Return the minimum gap to the robot during them.

    `last_position` is the robot's at the previous call, and is updated.
    """
    position = robot_pose[0], robot_pose[1], robot_pose[2]
    scale = TICKS_PER_STEP / max(tick_count, 1)
    x_m, z_m = position[0] - last_position[0], position[2] - last_position[2]
    step_m = x_m * scale, 0.0, z_m * scale
    last_position[0], last_position[1], last_position[2] = position
    nearest_m = compute_nearest_distance_m(figures, position)
    for _ in range(tick_count):
        for index in range(len(figures)):
            walker, walked_m = walkers[index], 0.0
            has_margin = walker.recent_blocked_ticks < _MARGIN_TIMEOUT_TICKS
            robot = position, step_m, robot_radius_m + _ROBOT_MARGIN_M * has_margin
            if walker.pause_ticks:
                walker.pause_ticks -= 1
            elif graph.costs[walker.destination, walker.node] <= _ARRIVAL_COST:
                spread = _MAX_PAUSE_TICKS - _MIN_PAUSE_TICKS + 1
                walker.pause_ticks = _MIN_PAUSE_TICKS + draw_integer(walker, spread)
                point = get_point(graph.points, walker.node)
                select_destination(graph, destinations, walker, point)
            else:
                walked_m = _walk_one_tick(graph, walker, figures, index, robot)
                walker.blocked_ticks = walker.blocked_ticks + 1 if walked_m < 0 else 0
                recent_ticks = walker.recent_blocked_ticks + int(np.sign(-walked_m))
                walker.recent_blocked_ticks = min(max(recent_ticks, 0), _MAX_RECENT_BLOCKED_TICKS)
            if walker.blocked_ticks > _BLOCKED_TIMEOUT_TICKS:
                if get_point(figures, index) != get_point(graph.points, walker.node):
                    walker.node, walker.previous_node = walker.previous_node, walker.node
                blocker, walker.blocked_ticks = _find_blocker(figures, index, robot), 0
                select_destination(graph, destinations, walker, blocker)
            walked_m = max(walked_m, 0.0)
            amplitude = min(walked_m / (walker.speed_m_s * TICK_S), 1.0)
            figures[index, GAIT_AMPLITUDE] += (amplitude - figures[index, GAIT_AMPLITUDE]) / 2
            figures[index, GAIT_PHASE] += 2 * math.pi * walked_m / _GAIT_CYCLE_M
        nearest_m = min(nearest_m, compute_nearest_distance_m(figures, position))
    return nearest_m - robot_radius_m
