"""The value of each position: the reward of probable goal positions minus the route cost."""

from __future__ import annotations

from collections import deque

import numpy as np

from policies.scout.mapping import value_iteration
from policies.scout.mapping.occupancy_grid import BLOCK_CELLS, CELL_M, OccupancyGrid

STRIDE_M = 0.1
# The cost per metre, as a function of the clearance to the nearest obstacle.
_CLEARANCES_M = (-0.17, -0.07, 0, 0.04, 0.09, 0.14, 0.23, 0.33)
_COSTS = (70, 30, 9, 4, 2.3, 1.7, 1.2, 1)
_OCCUPANCIES, _WEAK_WEIGHT = (0.7, 0.1), 0.15  # a weakly observed wall may contain a door
# After a stall of this length, such walls get full weight for as many steps.
_STALL_STEPS, _STALL_M = 24, 1.0
_UNOBSERVED_COST = 0.3
_DETOUR_M = 3.5  # the detour justified by a factor of e in the goal's odds
_TURN_COST_M = 0.4  # approximates the time spent turning
# These are added to log odds.
_SCAN_PRIOR, _SCAN_M, _SCAN_STEPS = 3.0, 1.5, 16  # for unobserved cells near the start
_RANGE_PRIOR, _MAX_PRIOR_M = -0.18, 15.0  # per metre from the start
_FORWARD_PRIOR = 0.6  # a robot often starts facing its goal
_BORDER_BLOCKS = 5


class ValueMap:
    def __init__(self, grid: OccupancyGrid, radius_m: float) -> None:
        clear_m = np.sqrt(np.arange(value_iteration.MAX_DISTANCE_CELLS**2 + 1)) * CELL_M - radius_m
        self._grid, self._costs = grid, np.interp(clear_m, _CLEARANCES_M, _COSTS).astype(np.float32)
        self._costs[0] = _COSTS[0]
        self._positions: deque[complex] = deque(maxlen=_STALL_STEPS)
        self._steps = self._stalled_until = 0

    def evaluate_points(self, points: np.ndarray) -> tuple[np.ndarray, list[float]]:
        """Return the value in metres of driving to each point, and five features of the peak.

        Call once per step. `points` is (headings, n), STRIDE_M apart on rays from the robot.
        """
        grid, position = self._grid, self._grid.position
        self._detect_stall(position)
        first = np.maximum(grid.extent[0] - _BORDER_BLOCKS, 0)
        ends = np.minimum(grid.extent[1] + _BORDER_BLOCKS + 1, len(grid.beliefs))
        blocks = tuple(map(slice, first.tolist(), ends.tolist()))
        window = tuple(slice(span.start * BLOCK_CELLS, span.stop * BLOCK_CELLS) for span in blocks)
        costs, is_free = self._compute_costs(window)
        centres = grid.get_block_centres(*blocks)
        offsets = grid.to_body(centres)
        beliefs = grid.beliefs[blocks] + self._compute_priors(centres, grid.observed[window])
        beliefs += _TURN_COST_M / _DETOUR_M * offsets.real / (np.abs(offsets) + 1e-6)
        odds = np.exp(beliefs).astype(np.float32).repeat(BLOCK_CELLS, 0).repeat(BLOCK_CELLS, 1)
        rewards = _DETOUR_M * np.log(_blur_grid(odds * is_free) * is_free + np.float32(1e-9))

        cells = (np.append(points, position) - grid.origin) / CELL_M - complex(*first * BLOCK_CELLS)
        start = int(cells[-1].real), int(cells[-1].imag)
        value_grid = value_iteration.iterate_values(rewards, costs * np.float32(CELL_M), start)
        values, rates = _interpolate_grids([value_grid, costs], cells)
        rates = np.column_stack([np.full(len(points), rates[-1]), rates[:-1].reshape(points.shape)])
        ray_costs = ((rates[:, 1:] + rates[:, :-1]) / 2).cumsum(1) * STRIDE_M

        peak = np.unravel_index(rewards.argmax(), rewards.shape)
        offset = offsets[peak[0] // BLOCK_CELLS, peak[1] // BLOCK_CELLS]
        loss_m = rewards[peak] - values[-1]
        features = np.array([rewards[peak] / 3, loss_m, abs(offset), offset.real, offset.imag]) / 5
        return values[:-1].reshape(points.shape) - ray_costs, features.clip(-3, 3).tolist()

    def _detect_stall(self, position: complex) -> None:
        self._steps += 1
        self._positions.append(position)
        travel_m = max(abs(previous - position) for previous in self._positions)
        if self._steps >= _STALL_STEPS and travel_m < _STALL_M:
            self._stalled_until = self._steps + _STALL_STEPS

    def _compute_costs(self, window: tuple[slice, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the cost per metre of each cell, and a mask of those where the robot fits."""
        grid, weight = self._grid, 1.0 if self._steps < self._stalled_until else _WEAK_WEIGHT
        masks = (grid.occupancy[window] > threshold for threshold in _OCCUPANCIES)
        strong, weak = map(self._costs.take, map(value_iteration.compute_squared_distances, masks))
        costs = strong + (weak - strong) * np.float32(weight)
        costs += grid.penalties[window] + ~grid.observed[window] * np.float32(_UNOBSERVED_COST)
        costs[[0, -1]] = costs[:, [0, -1]] = 10 * _COSTS[0]
        return costs, weak < _COSTS[2]

    def _compute_priors(self, centres: np.ndarray, observed: np.ndarray) -> np.ndarray:
        ranges_m = np.abs(centres)
        priors = _RANGE_PRIOR * np.minimum(ranges_m, _MAX_PRIOR_M)
        if self._steps < _SCAN_STEPS:
            unobserved = ~observed[1::BLOCK_CELLS, 1::BLOCK_CELLS]
            priors += _SCAN_PRIOR * (unobserved & (ranges_m < _SCAN_M))
        return priors + _FORWARD_PRIOR * np.maximum(centres.real / (ranges_m + 1e-6), 0) ** 2


def _blur_grid(grid: np.ndarray) -> np.ndarray:
    """Return the mean of each cell and its eight neighbours at a distance of one block."""
    for _ in range(2):
        total = grid.copy()
        total[BLOCK_CELLS:] += grid[:-BLOCK_CELLS]
        total[:-BLOCK_CELLS] += grid[BLOCK_CELLS:]
        grid = total.T
    return grid / 9


def _interpolate_grids(grids: list[np.ndarray], cells: np.ndarray) -> list[np.ndarray]:
    """Return bilinear samples of `grids` at `cells`, which count from the grids' corner."""
    height, width = grids[0].shape
    i, x = np.divmod((cells.real - 0.5).clip(0, height - 1.001), 1)
    j, y = np.divmod((cells.imag - 0.5).clip(0, width - 1.001), 1)
    corners = (i * width + j).astype(int) + np.array([[0], [1], [width], [width + 1]])
    weights = np.array([(1 - x) * (1 - y), (1 - x) * y, x * (1 - y), x * y])
    return [(grid.take(corners) * weights).sum(0) for grid in grids]
