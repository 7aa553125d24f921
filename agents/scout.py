"""The scout, a modular baseline: learned perception, a hand-written planner and a denoiser."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from agents.core.protocol import Decision, GoalEstimates, GoalQuery, round_waypoints
from agents.goal_matching import GoalMatcher
from agents.navwam import NavwamAgent, ObservationBatch
from agents.options import NavwamOptions
from policies.scout.network import ScoutNetwork
from policies.scout.perception import VIEW_PX
from policies.scout.state_estimator import StateEstimator
from scenes.robot.images import resize_image
from scenes.robot.profiles import Robot


class ScoutAgent(NavwamAgent):
    """Stops when its spatial memory locates the robot at the goal. It predicts no views."""

    def __init__(self, options: NavwamOptions, robot: Robot) -> None:
        super().__init__(options)
        assert isinstance(self.network, ScoutNetwork) and self.spec.flops is not None
        self._estimator = StateEstimator(self.network.senses, robot, self.config.camera)
        self._matcher = GoalMatcher(self.network.senses, robot, self.config.camera)
        perception_flops = self._get_cached_flops("perception", self._estimator.count_flops)
        self.spec = replace(
            self.spec,
            can_stop=True,
            needs_odometry=True,
            can_estimate_goals=True,
            can_change_goal=True,
            preprocessing=f"resized to {VIEW_PX} px; the goal as image",
            flops=self.spec.flops + perception_flops,
        )

    def reset(self, slot: int, seed: int) -> None:
        super().reset(slot, seed)
        self._matcher.reset(slot)

    def estimate_goals(self, batch: Mapping[int, GoalQuery]) -> Mapping[int, GoalEstimates]:
        return self._matcher.estimate_goals(batch)

    def act(self, batch: ObservationBatch) -> Mapping[int, Decision]:
        return self._compute_decisions(batch, *self._update_memories(batch))

    def _update_memories(self, batch: ObservationBatch) -> tuple[np.ndarray, np.ndarray]:
        """Integrate each view, and return the (goal, view) thumbnails and the memory features."""
        for slot, observation in batch.items():
            if slot not in self._goals or observation.is_new_goal:
                assert observation.goal_image is not None
                goal = resize_image(observation.goal_image, VIEW_PX)
                if slot in self._goals:
                    self._estimator.change_goal(slot, goal)
                else:
                    self._estimator.start_episode(slot, goal)
                self._goals[slot] = resize_image(goal, self.config.view_px)
        views = [resize_image(observation.views[-1], VIEW_PX) for observation in batch.values()]
        odometry = np.stack([observation.odometry for observation in batch.values()])
        memories = self._estimator.update_memories(list(batch), np.stack(views), odometry)
        thumbnails = [resize_image(view, self.config.view_px) for view in views]
        return np.array(list(zip(map(self._goals.get, batch), thumbnails))), memories

    def _compute_decisions(
        self, batch: ObservationBatch, thumbnails: np.ndarray, memories: np.ndarray
    ) -> dict[int, Decision]:
        outputs = self._run_policy(batch, thumbnails, with_views=False, memories=memories)
        return {
            slot: Decision(
                round_waypoints(outputs.actions[row].numpy()),
                self._estimator.memories[slot].has_arrived,
                outputs.value[row].item() if "value" in self.config.targets else None,
            )
            for row, slot in enumerate(batch)
        }
