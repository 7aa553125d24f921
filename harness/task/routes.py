"""A demonstrated route, and a robot's true progress along it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from agents.core.subgoal_selection import MIN_LOOKAHEAD_M, advance_subgoal
from scenes.navmesh.navmesh import Navmesh, Position, to_point
from scenes.navmesh.roadmap import compute_clearance

TaskName = Literal["goal", "route"]

ROUTE_TIERS = {"short": (10.0, 20.0), "medium": (20.0, 30.0), "long": (30.0, 40.0)}  # metres
DEFAULT_SPACING_M = 0.5  # one image per second at the Diablo's speed
SPACING_RANGE_M = (0.2, 10.0)
SubgoalSpacing = Annotated[float, Field(ge=SPACING_RANGE_M[0], le=SPACING_RANGE_M[1])]
POSE_INTERVAL_M = 0.1

_CORRIDOR_M = 3.0  # the robot must come this close to each part of the route, in order
_ANCHOR_M = 1.0  # the remaining distance is measured through the point this far ahead
# Where a route passes one point twice, these keep the progress on the earlier pass.
_JUMP_COST, _MAX_JUMP_COST_M = 0.3, 1.5
_AT_SUBGOAL_M = 0.4
_OFFSET_BEARING_COUNT, _OFFSET_CLEARANCE_M = 16, 0.1


@dataclass(frozen=True)
class RoutePath:
    poses: tuple[tuple[float, ...], ...]  # world x, y, z, yaw, POSE_INTERVAL_M apart
    spacing_m: float = DEFAULT_SPACING_M  # between images

    @property
    def length_m(self) -> float:
        return (len(self.poses) - 1) * POSE_INTERVAL_M

    @cached_property
    def points(self) -> np.ndarray:
        return np.array(self.poses)[:, :3].copy()

    @cached_property
    def node_indices(self) -> np.ndarray:
        """The index in `poses` of each image. The last is at the end of the route."""
        last = len(self.poses) - 1
        indices = np.arange(0, last - 0.5, self.spacing_m / POSE_INTERVAL_M).round().astype(int)
        return np.append(indices, last)

    @cached_property
    def node_poses(self) -> np.ndarray:
        return np.array(self.poses)[self.node_indices]


class RouteTracker:
    """Follows one robot. A shortcut that leaves the corridor makes no progress."""

    def __init__(self, route: RoutePath, navmesh: Navmesh, start: Position) -> None:
        self._route, self._navmesh = route, navmesh
        self._last_index = len(route.poses) - 1
        self._index = self._frontier_index = 0  # the robot's pose, and the last pose in reach
        self.subgoal_index, self.cross_track_m = 0, 0.0
        self.update_position(start)

    @property
    def progress_m(self) -> float:
        return self._index * POSE_INTERVAL_M

    def update_position(self, position: Position) -> None:
        route, points = self._route, self._route.points
        # Sparse images do not show what lies between them.
        corridor_m = max(_CORRIDOR_M, route.spacing_m / 2 + MIN_LOOKAHEAD_M)
        while self._frontier_index < self._last_index and (
            self._navmesh.geodesic(position, points[self._frontier_index + 1]) < corridor_m
        ):
            self._frontier_index += 1
        distances_m = np.linalg.norm(points[: self._frontier_index + 1] - position[:3], axis=1)
        self.cross_track_m, ahead_m = float(distances_m.min()), distances_m[self._index :]
        jumps_m = np.arange(len(ahead_m)) * POSE_INTERVAL_M
        self._index += int((ahead_m + np.minimum(_JUMP_COST * jumps_m, _MAX_JUMP_COST_M)).argmin())
        target_index = int(route.node_indices[self.subgoal_index])
        if target_index <= self._frontier_index and distances_m[target_index] < _AT_SUBGOAL_M:
            self._index = max(self._index, target_index)  # as after cutting across a loop
        nodes_m = route.node_indices * POSE_INTERVAL_M
        self.subgoal_index = advance_subgoal(nodes_m, self.progress_m, self.subgoal_index)

    def compute_remaining_m(self, position: Position) -> float:
        """Return the distance from `position` to the end, along the rest of the route."""
        anchor_index = min(self._index + round(_ANCHOR_M / POSE_INTERVAL_M), self._frontier_index)
        if self._frontier_index == self._last_index:
            anchor_index = self._last_index
        geodesic_m = self._navmesh.geodesic(position, self._route.points[anchor_index])
        return geodesic_m + (self._last_index - anchor_index) * POSE_INTERVAL_M


def compute_completion(is_success: Any, progress_m: Any, length_m: Any) -> Any:
    """Return the fraction of the route that was followed, which is 1 on success."""
    return np.where(is_success, 1.0, progress_m / length_m)


def compute_time_limit_s(length_m: float) -> float:
    """Return 20 s plus three times the duration of a drive at 0.5 m/s."""
    return 20 + math.ceil(6 * length_m)


def find_offset_start(route: RoutePath, navmesh: Navmesh, offset_m: float) -> tuple[float, ...]:
    """Return the start moved `offset_m` from the route, or as far as free space allows."""
    *start, yaw = route.poses[0]
    best, best_score = np.array(start), -math.inf
    nearby_points = route.points[: round(2 * _CORRIDOR_M / POSE_INTERVAL_M)]
    for index in range(_OFFSET_BEARING_COUNT):
        bearing_rad = 2 * math.pi * index / _OFFSET_BEARING_COUNT
        direction = np.array([-math.sin(yaw + bearing_rad), 0, -math.cos(yaw + bearing_rad)])
        for length_m in np.arange(offset_m, 0, -POSE_INTERVAL_M):
            point = navmesh.try_step(start, start + length_m * direction)
            if compute_clearance(navmesh.walls, to_point(point)) >= _OFFSET_CLEARANCE_M:
                distance_m = np.linalg.norm(nearby_points - point, axis=1).min()
                score = distance_m + 0.2 * offset_m * abs(math.sin(bearing_rad))  # prefer a side
                if score > best_score:
                    best, best_score = point, score
                break
    return (*best.tolist(), yaw)
