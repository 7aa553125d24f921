"""Reduce the perception network's polar bins to one position per goal."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from policies.scout.mapping.perception_output import (
    GOAL_COLUMNS,
    GOAL_SECTORS,
    RINGS_M,
    compute_range_scale,
)
from scenes.robot.profiles import Robot

_MODE_RADIUS_M = 0.8


class GoalLocator:
    def __init__(self, robot: Robot, camera: Sequence[float]) -> None:
        """`camera` is the height and half view that the perception network was trained with."""
        half_width = robot.half_view[0]
        edge_rad = math.atan(half_width)
        columns_rad = np.arctan((1 - (2 * np.arange(GOAL_COLUMNS) + 1) / GOAL_COLUMNS) * half_width)
        sector_rad = 2 * (math.pi - edge_rad) / GOAL_SECTORS
        sectors_rad = -edge_rad - (np.arange(GOAL_SECTORS) + 0.5) * sector_rad
        ranges_m = RINGS_M - np.diff(RINGS_M, prepend=0) / 2
        centres = np.outer(np.exp(1j * np.append(columns_rad, sectors_rad)), ranges_m).ravel()
        self._is_neighbour = np.abs(centres - centres[:, None]) < _MODE_RADIUS_M
        self._centres = centres * compute_range_scale(robot, camera)

    def locate_goals(self, chances: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the distance, probability and planar pose of the mode of each row of `chances`.

        The yaw is 0, because the network recognises only goals with nearly the robot's heading.
        """
        weights = chances * self._is_neighbour[(chances @ self._is_neighbour).argmax(1)]
        probabilities = weights.sum(1)
        modes = weights @ self._centres / (probabilities + 1e-12)
        poses = np.column_stack([modes.real, modes.imag, np.zeros(len(modes))])
        return np.abs(modes), probabilities, poses
