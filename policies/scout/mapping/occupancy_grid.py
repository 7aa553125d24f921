"""Occupancy and goal beliefs in the odometry frame. Positions are complex: forward + i left."""

from __future__ import annotations

import cmath
import math
from collections import Counter

import numpy as np

from policies.scout.mapping.perception_output import GOAL_COLUMNS, RINGS_M, find_goal_bin
from scenes.robot.camera import RANGE_COLUMNS, compute_ray_slopes
from scenes.robot.frames import PlanarPose

CELL_M = 0.1
BLOCK_CELLS = 3  # the side of a block, which holds one goal belief
_BLOCKS = 112
_ALL_BLOCKS = slice(0, _BLOCKS), slice(0, _BLOCKS)
_MARGIN_BLOCKS = 24  # the minimum distance from robot to edge, which exceeds the sensing range
_MAX_RANGE_M = 5.5
_RAY_M = np.arange(0.05, _MAX_RANGE_M, 0.09, dtype=np.float32)[:, None]
_THICKNESSES_M = np.arange(0.08, 0.6, 0.08)[:, None]
_OCCUPIED, _MAX_OCCUPANCY = 0.1, 2.0  # the maximum is in units of the largest weight
_PRECISE_M, _MIN_WEIGHT = 0.1, 0.12  # a range this precise has weight 1
# Low obstacles leave the field of view near the robot, so a miss there is weak evidence.
_DECAY_BY_RANGE = ((0.5, 0.6, 0.95, 1.1, 3.0, 5.0), (0.0, 0.15, 0.2, 0.7, 0.7, 0.3))
_FREE_MARGIN_M, _PENALTY = 0.06, 2.0
# The base of a nearer obstacle is out of view, so floor observed earlier overrides its range.
_BLIND_M, _MAX_FLOOR_M, _FLOOR_GAP_M = 1.05, 3.0, 0.03
_CLOSE_BIAS, _CLOSE_WEIGHT = 0.4, 0.2  # bias towards its low quantile, and maximum weight
_BELIEF_RANGE = (-4.0, 9.0)
_FIRST_VIEW, _IN_VIEW = 0.8, 0.45  # errors are correlated, so later views have less weight
_DECAY = 0.2  # of older evidence; otherwise similar rooms would saturate every belief
_OUT_OF_VIEW = 0.15  # evidence about blocks out of view is averaged, not accumulated
_VISIT_M, _VISIT, _MIN_BELIEF = 0.85, 1.5, -8.0
_START_PRIOR, _START_M = 0.7, 0.5  # a goal is often visible from the start
# The prior of a route's next subgoal, in log odds: a peak that decays per metre to a floor.
_NEXT_GOAL_PEAK, _NEXT_GOAL_DECAY, _NEXT_GOAL_FLOOR, _NEXT_GOAL_AHEAD_M = 4.0, 2.0, -1.0, 0.7
# Unlike that peak, this penalty on distant blocks outlasts the views, so the search stays local.
_SEARCH_M, _SEARCH_GROWTH_M, _SEARCH_DECAY, _MAX_EXCESS_M = 1.5, 0.03, 2.5, 6.0  # growth per view


class OccupancyGrid:
    def __init__(self, half_width: float, radius_m: float, scale: float) -> None:
        """`scale` converts the perception network's ranges to metres."""
        self._half_width, self._radius_m, self._scale = half_width, radius_m, scale
        self.rays = (1 + 1j * compute_ray_slopes(RANGE_COLUMNS, half_width)).astype(np.complex64)
        side = _BLOCKS * BLOCK_CELLS
        self.origin = -side * CELL_M / 2 * (1 + 1j)
        self.occupancy = np.zeros((side, side), np.float32)
        self.centroids = np.zeros((side, side), np.complex64)  # of each cell's obstacle points
        self.penalties = np.zeros((side, side), np.float32)
        self.observed, self._floor, self._occluded = np.zeros((3, side, side), bool)
        # Goal log odds per block: from views that show it, from other views, and in total.
        self._direct, self._indirect, self.beliefs = np.zeros((3, _BLOCKS, _BLOCKS), np.float32)
        self._start_view = np.zeros((_BLOCKS, _BLOCKS), bool)
        self._search_area: tuple[complex, float] | None = None  # a subgoal's centre and radius
        self.extent = np.array([[_BLOCKS // 2] * 2] * 2)  # first and last block observed
        self._obstacles = np.zeros(0, int)  # the cells with non-zero occupancy
        self._viewpoints: Counter[tuple[int, int, int]] = Counter()
        self.position, self.direction = 0j, 1 + 0j  # the robot's pose at the last observation

    def to_body(self, points: np.ndarray) -> np.ndarray:
        return (points - self.position) / self.direction

    def get_obstacles(self) -> np.ndarray:
        is_occupied = self.occupancy.take(self._obstacles) > _OCCUPIED
        return self.centroids.take(self._obstacles[is_occupied])

    def add_penalty(self, position: complex, reach_cells: int) -> None:
        offsets = np.arange(-reach_cells, reach_cells + 1) * CELL_M
        cells = self.to_cell_indices(position + np.add.outer(offsets, 1j * offsets))
        self.penalties.ravel()[cells] += _PENALTY

    def expect_next_goal(self) -> None:
        """Replace the goal beliefs by a prior around the previous goal, which precedes the next."""
        centres = self.get_block_centres(*_ALL_BLOCKS)
        offsets = self.to_body(centres)
        scores = self.beliefs - _NEXT_GOAL_DECAY * np.abs(offsets - _NEXT_GOAL_AHEAD_M)
        previous = centres.flat[scores.argmax()]
        expected = previous + _NEXT_GOAL_AHEAD_M * np.exp(1j * np.angle(previous - self.position))
        distances_m = np.abs(centres - expected)
        self._search_area = expected, _SEARCH_M
        self._direct[:] = (_NEXT_GOAL_PEAK - _NEXT_GOAL_DECAY * distances_m).clip(_NEXT_GOAL_FLOOR)
        self._indirect[:], self._start_view[:] = 0, False
        self._viewpoints.clear()

    def find_occluded_points(self, reach_m: float) -> np.ndarray:
        """Return unobserved points just behind obstacles, into which those may extend."""
        first = (self.position - self.origin - reach_m * (1 + 1j)) / CELL_M
        x, y, side = int(first.real), int(first.imag), int(2 * reach_m / CELL_M) + 1
        window = slice(x, x + side), slice(y, y + side)
        rows, columns = np.nonzero(self._occluded[window] & ~self.observed[window])
        return self.origin + (rows + x + 0.5 + 1j * (columns + y + 0.5)) * CELL_M

    def to_cell_indices(self, points: np.ndarray) -> np.ndarray:
        offsets, side = (points - self.origin) / CELL_M, len(self.observed)
        x, y = (
            np.minimum(np.maximum(v, 0), side - 1).astype(int) for v in (offsets.real, offsets.imag)
        )
        return x * side + y

    def get_block_centres(self, rows: slice, columns: slice) -> np.ndarray:
        x, y = (np.arange(span.start, span.stop) + 0.5 for span in (rows, columns))
        return self.origin + (x[:, None] + 1j * y) * (BLOCK_CELLS * CELL_M)

    def add_observation(self, ranges_m: np.ndarray, evidence: np.ndarray, pose: PlanarPose) -> None:
        """Add the `PerceptionOutput` fields of a view from `pose`, with `ranges_m` scaled."""
        x, y, yaw = pose
        self.position, self.direction = complex(x, y), cmath.exp(1j * yaw)
        self._recentre_grid()
        # Repeated views from one pose are not independent evidence.
        key = round(x / 0.25), round(y / 0.25), round(yaw / (math.pi / 6)) % 12
        self._viewpoints[key] += 1
        self._decay_obstacles(ranges_m[0])
        self._add_obstacles(ranges_m)
        self._mark_observed(ranges_m)
        self._update_beliefs(evidence, self._viewpoints[key] ** -2, ranges_m[2])
        if self._search_area:
            centre, radius_m = self._search_area
            distances_m = np.abs(self.get_block_centres(*_ALL_BLOCKS) - centre)
            penalties = _SEARCH_DECAY * (distances_m - radius_m).clip(0, _MAX_EXCESS_M)
            self.beliefs[:] = self._direct + self._indirect - penalties
            self._search_area = centre, radius_m + _SEARCH_GROWTH_M

    def _recentre_grid(self) -> None:
        """Shift the grid when the robot nears its edge, discarding the cells that leave it."""
        offset = (self.position - self.origin) / (BLOCK_CELLS * CELL_M) - _BLOCKS / 2 * (1 + 1j)
        shift = np.array([int(offset.real), int(offset.imag)])
        if np.abs(shift).max() < _BLOCKS // 2 - _MARGIN_BLOCKS:
            return
        odds = self._direct, self._indirect, self.beliefs
        masks = self.observed, self._floor, self._occluded, self._start_view
        for grid in (self.occupancy, self.centroids, self.penalties, *masks, *odds):
            x, y = np.clip(shift, -_BLOCKS, _BLOCKS) * (len(grid) // _BLOCKS) + len(grid)
            grid[:] = np.pad(grid, len(grid))[x : x + len(grid), y : y + len(grid)]
        self.origin += complex(*shift) * BLOCK_CELLS * CELL_M
        self.extent = (self.extent - shift).clip(0, _BLOCKS - 1)
        self._obstacles = np.flatnonzero(self.occupancy)

    def _decay_obstacles(self, near_m: np.ndarray) -> None:
        """Lower the occupancy of cells now observed as free, and clear those under the robot."""
        points = self.to_body(self.centroids.take(self._obstacles))
        ahead_m = np.maximum(points.real, 1e-3)
        columns = (1 - points.imag / ahead_m / self._half_width) * (RANGE_COLUMNS / 2)
        clear_m = _erode_ranges(near_m)[columns.clip(0, RANGE_COLUMNS - 1).astype(int)]
        is_free = ahead_m < clear_m - _FREE_MARGIN_M
        decays = is_free * np.interp(ahead_m / self._scale, *_DECAY_BY_RANGE)
        is_outside = np.abs(points) > self._radius_m
        remaining = (self.occupancy.take(self._obstacles) - decays) * is_outside
        self.occupancy.put(self._obstacles, np.maximum(remaining, 0))
        self._obstacles = self._obstacles[remaining > 0]

    def _add_obstacles(self, ranges_m: np.ndarray) -> None:
        near_m, median_m, far_m = ranges_m
        close = median_m < _BLIND_M * self._scale
        ahead_m = median_m.clip(0, _MAX_RANGE_M) + (near_m - median_m) * close * _CLOSE_BIAS
        points = self.position + self.rays * ahead_m * self.direction
        cells = self.to_cell_indices(points)
        kept = (median_m < _MAX_RANGE_M) & ~(close & self._floor.take(cells))
        weights = 2 * _PRECISE_M / (far_m - near_m + 1e-6)
        weights = weights.clip(_MIN_WEIGHT, np.where(close, _CLOSE_WEIGHT, 1))
        cells, points, weights = cells[kept], points[kept], weights[kept]
        old, centroids = self.occupancy.take(cells), self.centroids.take(cells)
        total = old + weights
        self.centroids.put(cells, (centroids * old + points * weights) / total)
        self.occupancy.put(cells, np.maximum(old, np.minimum(total, _MAX_OCCUPANCY * weights)))
        self._floor.put(cells, False)
        self._obstacles = np.concatenate([self._obstacles, np.unique(cells[old == 0])])

    def _mark_observed(self, ranges_m: np.ndarray) -> None:
        position, direction = self.position, self.direction
        fan = np.minimum(_RAY_M, ranges_m[1]) * (self.rays * direction)
        # At long range the rays are more than a cell apart, so add rays between them.
        cells = self.to_cell_indices(position + np.concatenate([fan, fan[20:] * cmath.exp(0.012j)]))
        self.observed.put(cells, True)
        occluded = (self.rays * (ranges_m[1] + _THICKNESSES_M))[:, ranges_m[1] < _MAX_FLOOR_M]
        self._occluded.put(self.to_cell_indices(position + occluded * direction), True)
        limits_m = np.minimum(_erode_ranges(ranges_m[0]) - _FLOOR_GAP_M, _MAX_FLOOR_M)
        floor = (limits_m > _RAY_M) & (_BLIND_M * self._scale < _RAY_M)
        self._floor.put(cells[: len(fan)][floor], True)
        end_cells = np.append(cells[-1], cells[0, 0])
        ends = np.array(np.divmod(end_cells, len(self.observed))) // BLOCK_CELLS
        self.extent[0] = np.minimum(self.extent[0], ends.min(1))
        self.extent[1] = np.maximum(self.extent[1], ends.max(1))

    def _update_beliefs(self, evidence: np.ndarray, weight: float, far_m: np.ndarray) -> None:
        reach, block = _MARGIN_BLOCKS - 2, (self.position - self.origin) / (BLOCK_CELLS * CELL_M)
        window = tuple(slice(int(x) - reach, int(x) + reach + 1) for x in (block.real, block.imag))
        offsets = self.to_body(self.get_block_centres(*window))
        unscaled = offsets / self._scale
        bins = find_goal_bin(unscaled.real, unscaled.imag, self._half_width)
        # Each column is visible as far as its longest range.
        open_m = np.zeros(len(evidence) // len(RINGS_M) + 1)
        open_m[:GOAL_COLUMNS] = far_m.reshape(GOAL_COLUMNS, -1).max(1)
        column = bins // len(RINGS_M)
        in_view = (column < GOAL_COLUMNS) & (offsets.real < open_m[column] + 0.3)
        logits, out_of_view = np.append(evidence, 0)[bins], ~in_view & (bins < len(evidence))
        direct, indirect = self._direct[window], self._indirect[window]
        indirect += (logits - indirect) * out_of_view * (weight * _OUT_OF_VIEW)
        change = logits * np.where(direct, _IN_VIEW, _FIRST_VIEW) - _DECAY * direct
        low, high = _BELIEF_RANGE
        new = (direct + change * in_view * weight).clip(np.minimum(direct, low), high)
        direct[:] = np.maximum(new - _VISIT * (np.abs(offsets) < _VISIT_M), _MIN_BELIEF)
        self._start_view[window] |= in_view & (abs(self.position) < _START_M)
        self.beliefs[window] = direct + indirect + _START_PRIOR * self._start_view[window]


def _erode_ranges(ranges_m: np.ndarray) -> np.ndarray:
    """Return the minimum over each three adjacent columns; 0 at the edges of the view."""
    padded_m = np.concatenate([[0], ranges_m, [0]])
    return np.minimum(np.minimum(padded_m[:-2], padded_m[2:]), ranges_m)
