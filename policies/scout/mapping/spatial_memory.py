"""The spatial memory of one episode, summarized as features of each candidate heading.

Its only inputs are the policy's own estimates and odometry. The policy selects the heading.
"""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple, Sequence

import numpy as np

from policies.scout.mapping.occupancy_grid import BLOCK_CELLS, OccupancyGrid
from policies.scout.mapping.perception_output import RINGS_M, PerceptionOutput, compute_range_scale
from policies.scout.mapping.value_map import STRIDE_M, ValueMap
from policies.scout.mapping.yaw_calibration import YawGainEstimator
from scenes.robot.frames import PlanarPose, compose_poses, get_relative_pose
from scenes.robot.profiles import Robot

HEADINGS_RAD = (np.arange(24) / 24 * 2 * math.pi + math.pi) % (2 * math.pi) - math.pi
PROBE_RANGES_M = np.array([0.12, 0.25, 0.5, 0.9])
OBSERVED_RAD = math.radians(35)  # a heading this close to the optical axis counts as observed
HEADING_FEATURES, SCALAR_FEATURES = 5 + 3 * len(PROBE_RANGES_M), 6 + len(RINGS_M)
_LEFT_INDEX = 5
FEATURE_COUNT = len(HEADINGS_RAD) * HEADING_FEATURES + SCALAR_FEATURES

_DIRECTIONS = np.exp(1j * HEADINGS_RAD)[:, None]
_RAY_M = np.arange(1, 13) * STRIDE_M
_ADVANTAGE_INDICES, _MIN_ADVANTAGE_M = [2, 7], -3.0  # indices of _RAY_M
_PROBES = np.append((_DIRECTIONS * PROBE_RANGES_M).T, 0).astype(np.complex64)
_MAX_CLEAR_M, _OCCLUSION_M = 0.4, 1.0
_WALL_M = -0.15  # a heading with less clearance than this is impassable
_SAME_POSITION_M, _SCAN_COUNT = 0.15, 14
_ARRIVED_RINGS, _ARRIVED_PROBABILITY = 2, 0.6


class MemoryFeatures(NamedTuple):
    """Views into a vector of FEATURE_COUNT values, each of about unit magnitude."""

    advantages_m: np.ndarray  # (2, headings) value of first driving 0.3 or 0.8 m, less the best
    clearances_m: np.ndarray  # (PROBE_RANGES_M, headings)
    conservative_m: np.ndarray  # the same, from the low range quantiles observed at this position
    occluded_m: np.ndarray  # the same, from the occluded cells just behind obstacles
    visibility: np.ndarray  # (3, headings): unobserved fraction near and far, and maximum belief
    scalars: np.ndarray  # the current clearance, then the goal's range and probability

    @classmethod
    def from_vector(cls, vector: np.ndarray) -> MemoryFeatures:
        headings = vector[:-SCALAR_FEATURES].reshape(HEADING_FEATURES, -1)
        clearances_m = np.split(headings[2:-3] * _MAX_CLEAR_M, 3)
        return cls._make([headings[:2], *clearances_m, headings[-3:], vector[-SCALAR_FEATURES:]])

    @property
    def clearance_m(self) -> float:
        return float(self.scalars[0]) * _MAX_CLEAR_M


def mirror_features(vectors: np.ndarray) -> np.ndarray:
    """Return (B, FEATURE_COUNT) `vectors` with left and right exchanged."""
    flat = vectors[:, :-SCALAR_FEATURES]
    headings = flat.reshape(len(vectors), HEADING_FEATURES, len(HEADINGS_RAD))
    swapped = np.roll(headings[..., ::-1], 1, 2).reshape(flat.shape)
    signs = np.where(np.arange(SCALAR_FEATURES) == _LEFT_INDEX, -1, 1)
    return np.concatenate([swapped, vectors[:, -SCALAR_FEATURES:] * signs], 1)


class SpatialMemory:
    def __init__(self, robot: Robot, camera: Sequence[float]) -> None:
        """`camera` is the height and half view that the perception network was trained with."""
        self._scale = compute_range_scale(robot, camera)
        self._radius_m, self._yaw_gain = robot.radius_m, YawGainEstimator(robot.half_view[0])
        self.grid = OccupancyGrid(robot.half_view[0], robot.radius_m, self._scale)
        self._value_map = ValueMap(self.grid, robot.radius_m)
        self._scans: deque[tuple[complex, complex, np.ndarray]] = deque(maxlen=_SCAN_COUNT)
        self._odometry: PlanarPose | None = None
        self.pose: PlanarPose = (0.0, 0.0, 0.0)
        self.has_arrived = False

    def update(
        self, output: PerceptionOutput, view: np.ndarray, odometry: np.ndarray
    ) -> np.ndarray:
        """Add one observation, and return the vector that `MemoryFeatures` describes."""
        forward_m, left_m, yaw = map(float, odometry)
        current = forward_m, left_m, yaw
        increment, self._odometry = get_relative_pose(self._odometry or current, current), current
        increment = self._yaw_gain.correct_increment(increment, view, output.depths_m * self._scale)
        self.pose = compose_poses(self.pose, increment)
        grid, ranges_m = self.grid, output.ranges_m * self._scale
        grid.add_observation(ranges_m, output.evidence, self.pose)
        rings = output.chances.reshape(-1, len(RINGS_M)).sum(0).cumsum()
        self.has_arrived = bool(rings[_ARRIVED_RINGS - 1] > _ARRIVED_PROBABILITY)

        points = grid.position + grid.direction * _DIRECTIONS * _RAY_M
        values_m, peak_features = self._value_map.evaluate_points(points)
        advantages_m = values_m[:, _ADVANTAGE_INDICES].T
        advantages_m = np.maximum(advantages_m - advantages_m[0].max(), _MIN_ADVANTAGE_M)
        clearances_m, clearance_m = self._get_clearances(grid.get_obstacles())
        scan_points, observed = self._add_scan(ranges_m[0])
        conservative_m, _ = self._get_clearances(scan_points)
        occluded_m, _ = self._get_clearances(grid.find_occluded_points(_OCCLUSION_M))
        occluded_m[:, ~observed] = _MAX_CLEAR_M  # turning to that heading will reveal more

        # A blocked route accumulates penalties until another route has a higher value.
        best = advantages_m[0].argmax()
        if observed[best] and clearances_m[:2, best].min() < min(clearance_m, 0):
            grid.add_penalty(points[best, 3], 1)
        if clearances_m[2, best] < _WALL_M:
            grid.add_penalty(points[best, 5], 3)

        cells = grid.to_cell_indices(points)
        rows, columns = np.divmod(cells, len(grid.observed))
        unknown = ~grid.observed.take(cells)
        headings = [
            *advantages_m,
            *np.concatenate([clearances_m, conservative_m, occluded_m]) / _MAX_CLEAR_M,
            unknown[:, 3:5].mean(1) * ~observed,
            unknown[:, 5:].mean(1),
            grid.beliefs[rows // BLOCK_CELLS, columns // BLOCK_CELLS].max(1) / 5,
        ]
        scalars = [clearance_m / _MAX_CLEAR_M, *peak_features]
        return np.concatenate([*headings, scalars, rings]).astype(np.float32)

    def _add_scan(self, near_m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Store `near_m`. Return the points of all scans from here, and the observed headings.

        If a heading scored better while out of view, the robot would oscillate indefinitely.
        """
        position, direction = self.grid.position, self.grid.direction
        self._scans.append((position, direction, position + direction * self.grid.rays * near_m))
        scans = [scan for scan in self._scans if abs(scan[0] - position) < _SAME_POSITION_M]
        _, directions, points = map(np.array, zip(*scans))
        observed = (_DIRECTIONS * direction / directions).real.max(1) > math.cos(OBSERVED_RAD)
        return points.ravel(), observed

    def _get_clearances(self, points: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the clearance along each heading and at the robot, from obstacle `points`."""
        max_m = PROBE_RANGES_M[-1] + _MAX_CLEAR_M + self._radius_m
        points = self.grid.to_body(points)
        points = np.append(points[np.abs(points) < max_m], 2 * max_m).astype(np.complex64)
        distances_m = np.abs(_PROBES - points[:, None]).min(0)
        clear_m = np.minimum(distances_m - self._radius_m, _MAX_CLEAR_M)
        return clear_m[:-1].reshape(len(PROBE_RANGES_M), -1), float(clear_m[-1])
