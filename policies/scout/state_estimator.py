"""Run the perception network and one spatial memory per episode, for a batch of episodes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from policies.flops import count_flops
from policies.navwam.canvas import to_pixels
from policies.scout.folding import fold_batch_norms
from policies.scout.mapping.perception_output import PerceptionOutput
from policies.scout.mapping.spatial_memory import SpatialMemory
from policies.scout.perception import (
    VIEW_PX,
    GoalFeatures,
    PerceptionNetwork,
)
from scenes.robot.profiles import Robot


class StateEstimator:
    """Goal images and views must be VIEW_PX square."""

    def __init__(
        self, perception: PerceptionNetwork, robot: Robot, camera: Sequence[float]
    ) -> None:
        self._perception, self._robot, self._camera = fold_batch_norms(perception), robot, camera
        self.memories: dict[int, SpatialMemory] = {}
        self._goals: dict[int, GoalFeatures] = {}

    @torch.inference_mode()
    def start_episode(self, slot: int, goal: np.ndarray) -> None:
        self.memories[slot] = SpatialMemory(self._robot, self._camera)
        self._goals[slot] = self._perception.encode_goal(self._to_pixels(goal[None]))

    @torch.inference_mode()
    def change_goal(self, slot: int, goal: np.ndarray) -> None:
        """Continue to `goal`, the next image of a route, with the same obstacle memory."""
        self.memories[slot].grid.expect_next_goal()
        self._goals[slot] = self._perception.encode_goal(self._to_pixels(goal[None]))

    @torch.inference_mode()
    def update_memories(
        self, slots: Sequence[int], views: np.ndarray, odometry: np.ndarray
    ) -> np.ndarray:
        """Add each view to its slot's memory, and return the memories' feature vectors."""
        goals = GoalFeatures(*map(torch.cat, zip(*(self._goals[slot] for slot in slots))))
        batch = self._perception(self._to_pixels(views), goals)
        outputs = [PerceptionOutput(*row) for row in zip(*(part.cpu().numpy() for part in batch))]
        memories = [self.memories[slot] for slot in slots]
        return np.stack(list(map(SpatialMemory.update, memories, outputs, views, odometry)))

    @torch.no_grad()
    def count_flops(self) -> int:
        """Return the perception network's FLOPs for one view."""
        pixels = self._to_pixels(np.zeros((1, VIEW_PX, VIEW_PX, 3), np.uint8))
        goal = self._perception.encode_goal(pixels)
        return count_flops(lambda: self._perception(pixels, goal))

    def _to_pixels(self, images: np.ndarray) -> Tensor:
        return to_pixels(torch.tensor(images, device=self._perception.rows.device))
