"""The perception network's output for one view, and the polar bins of its goal estimate."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import numpy as np

from scenes.robot.profiles import Robot

GOAL_COLUMNS, GOAL_SECTORS = 12, 8  # bearings inside the view, then outside it
RINGS_M = np.array([0.35, 0.7, 1.1, 1.5, 2.0, 2.5, 3.0, 3.6, 4.3, 5.2, 6.5])  # outer edges
GOAL_BINS = (GOAL_COLUMNS + GOAL_SECTORS) * len(RINGS_M)


class PerceptionOutput(NamedTuple):
    """Arrays or tensors, with or without a batch axis."""

    ranges_m: Any  # (3, RANGE_COLUMNS) to the first obstacle: low, median and high quantiles
    depths_m: Any  # (rows, columns) of the whole view
    evidence: Any  # (GOAL_BINS,) log likelihood ratio of the goal being in a bin to being far away
    chances: Any  # (GOAL_BINS,) probability of the goal being in a bin, from this view alone


def compute_range_scale(robot: Robot, camera: Sequence[float]) -> float:
    """Return the metres per predicted metre, for a network that was trained with `camera`."""
    # The network infers range from an obstacle's offset below the horizon.
    return robot.camera_height_m / camera[0] * camera[2] / robot.half_view[1]


def find_goal_bin(forward_m: np.ndarray, left_m: np.ndarray, half_width: float) -> np.ndarray:
    """Return each offset's bin, or GOAL_BINS beyond the last ring. Bearings run clockwise."""
    bearing_rad, edge_rad = np.arctan2(left_m, forward_m), math.atan(half_width)
    column = (1 - np.tan(bearing_rad) / half_width) * GOAL_COLUMNS / 2
    sector = (-bearing_rad - edge_rad) % (2 * math.pi) / (math.pi - edge_rad) * GOAL_SECTORS / 2
    bearing_bin = np.where(np.abs(bearing_rad) < edge_rad, column, GOAL_COLUMNS + sector)
    bearing_bin = np.minimum(bearing_bin.astype(int), GOAL_COLUMNS + GOAL_SECTORS - 1)
    ring = np.searchsorted(RINGS_M, np.hypot(forward_m, left_m))
    return np.where(ring < len(RINGS_M), bearing_bin * len(RINGS_M) + ring, GOAL_BINS)
