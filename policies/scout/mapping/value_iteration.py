"""Distance transform and value iteration on a grid, in NumPy because the robot has no SciPy."""

from __future__ import annotations

import math

import numpy as np

MAX_DISTANCE_CELLS = 6
_UNIT_M, _MAX_M = 0.005, 80.0  # so that twice the maximum fits in 16 bits
_DOUBLINGS, _MAX_SWEEPS, _TOLERANCE_M = 5, 12, 0.05


def compute_squared_distances(occupied: np.ndarray) -> np.ndarray:
    """Return squared distances in cells to `occupied`, up to MAX_DISTANCE_CELLS squared."""
    squared = ~occupied * np.uint8(MAX_DISTANCE_CELLS**2)
    for _ in range(2):
        previous, squared = squared, squared.copy()
        for shift in range(1, MAX_DISTANCE_CELLS):
            shifted = previous + np.uint8(shift**2)
            np.minimum(squared[shift:], shifted[:-shift], out=squared[shift:])
            np.minimum(squared[:-shift], shifted[shift:], out=squared[:-shift])
        squared = squared.T.copy()
    return squared


def iterate_values(
    rewards_m: np.ndarray, costs_m: np.ndarray, start: tuple[int, int]
) -> np.ndarray:
    """Return each cell's maximum, over all target cells, of reward minus route cost.

    Values propagate 1, 2, 4 ... cells in eight directions until the value at `start` converges.
    Rows wrap around, so the border needs a high cost. Using int16 makes it three times as fast.
    """
    width = rewards_m.shape[1]
    values = (rewards_m.ravel().clip(-_MAX_M, _MAX_M) / _UNIT_M).astype(np.int16)
    half_costs, updates = costs_m.ravel().clip(0, _MAX_M / 2) / (2 * _UNIT_M), []
    # NumPy vectorises an integer minimum of two arrays, but not of an array and a scalar.
    max_costs = np.full(len(values), _MAX_M / _UNIT_M, np.int16)
    for step, length in ((width, 1), (width + 1, math.sqrt(2)), (1, 1), (width - 1, math.sqrt(2))):
        costs = ((half_costs[step:] + half_costs[:-step]) * length + 0.5).astype(np.int16)
        updates.append((values[step:], values[:-step], costs))
        for doubling in range(1, _DOUBLINGS):
            stride = step << doubling
            costs = costs[stride // 2 :] + costs[: -stride // 2]
            np.minimum(costs, max_costs[: len(costs)], out=costs)
            updates.append((values[stride:], values[:-stride], costs))
    grid = values.reshape(-1, width)
    for _ in range(_MAX_SWEEPS):
        previous = grid[start]
        for later, earlier, costs in updates:
            np.maximum(later, earlier - costs, out=later)
            np.maximum(earlier, later - costs, out=earlier)
        if grid[start] - previous < _TOLERANCE_M / _UNIT_M:
            break
    return grid * np.float32(_UNIT_M)
