"""Drive the training environments with the policy, and store each step in the replay buffer."""

import itertools
from collections import deque
from typing import Any

import numpy as np
import torch

from harness.task.episodes import TIERS
from harness.training.online.environments import (
    GUIDED_TIER,
    TrainingEnvironments,
    randomize_camera,
)
from harness.training.online.primitive_costs import CLEAR, CONTACT
from harness.training.online.scene_rotation import SceneRotation
from policies.mini.network import describe_camera
from policies.mini.primitives import create_first_steps
from policies.mini.training.actor_losses import read_field
from policies.mini.training.learner import OnlineLearner
from policies.mini.training.replay import ReplayBuffer, StepIndices
from policies.navwam.canvas import to_pixels
from policies.scout.perception import GoalFeatures
from scenes.robot.profiles import Robot

_ENVS_PER_CAMERA = 12  # half of the environments have the robot's own camera
_STEP_CAPACITY, _FRAME_CAPACITY = 400_000, 24_000
_OUTCOME_WINDOW = 100  # episodes of each tier
_MAX_TEACHER_RATE = 0.7
_EXPLORATION_REWARD = 1.5  # the success to be expected of a view, which is far less noisy
_PROGRESS_REWARD, _STEP_REWARD, _SUCCESS_REWARD, _CONTACT_REWARD = 0.03, -0.004, 1.0, -1.0


class Collector:
    """Where the policy's choice would collide, the teacher's is executed and the episode fails."""

    def __init__(
        self,
        learner: OnlineLearner,
        rotation: SceneRotation,
        robot: Robot,
        simulator: str,
        env_count: int,
        rng: np.random.Generator,
    ) -> None:
        self._learner, self._network, self._rng = learner, learner.network, rng
        rotation.prepare_scenes(robot)
        random_count = env_count // 2 // _ENVS_PER_CAMERA
        sizes = [env_count - random_count * _ENVS_PER_CAMERA, *[_ENVS_PER_CAMERA] * random_count]
        robots = [robot, *(randomize_camera(robot, rng) for _ in range(random_count))]
        self._groups = [
            TrainingEnvironments(rotation, variant, simulator, size)
            for variant, size in zip(robots, sizes)
        ]
        self._slices = list(itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *sizes]))))
        self._members = [(group, i) for group, n in zip(self._groups, sizes) for i in range(n)]
        reference = self._network.config.camera
        cameras = [describe_camera(group.robot, reference) for group, _ in self._members]
        self.replay = ReplayBuffer(
            np.array(cameras, np.float32), _STEP_CAPACITY, _FRAME_CAPACITY, self._network.device
        )
        self._first_steps = create_first_steps(*robot.step_limits).astype(np.float64)
        self._steps, self._is_finished = np.zeros(env_count, int), np.ones(env_count, bool)
        self._previous: list[int | None] = [None] * env_count
        self._has_contact, self._tiers = np.zeros(env_count, bool), [""] * env_count
        self._goals: dict[int, GoalFeatures] = {}
        self._goal_ages = np.zeros(env_count, int)
        self._outcomes = {
            tier: deque[tuple[bool, bool]](maxlen=_OUTCOME_WINDOW) for tier in (*TIERS, GUIDED_TIER)
        }

    def compute_statistics(self) -> dict[str, float]:
        """Return the rates of success and of contact in recent episodes.

        Short episodes end first, so the overall rates start at 0 and rise as episodes are counted.
        """
        statistics, totals, count = {}, np.zeros(2), 0
        for tier, outcomes in self._outcomes.items():
            sums = np.sum([(0, 0), *outcomes], 0)
            statistics[f"success_{tier}"] = float(sums[0] / max(len(outcomes), 1))
            totals, count = totals + sums, count + len(outcomes)
        success, collision = (totals / max(count, len(self._members))).tolist()
        return {**statistics, "success": success, "collision": collision}

    @torch.no_grad()
    def collect_tick(self) -> None:
        """Observe every environment once, and step those whose episode continues."""
        self._learner.eval()
        self._update_goals(self._restart_episodes(np.flatnonzero(self._is_finished).tolist()))
        steps, levels = self._observe_environments()
        self._select_primitives(steps, levels)
        self._step_environments(steps)
        self.replay.update_advantages()
        self._learner.train()

    def close(self) -> None:
        for group in self._groups:
            group.close()

    def _restart_episodes(self, envs: list[int]) -> dict[int, np.ndarray]:
        """Return the goal image of each of `envs`."""
        images = {}
        for env in envs:
            group, index = self._members[env]
            self._tiers[env], goal = group.restart_episode(index, self._rng)
            self.replay.add_goal(env, group.episode_counts[index], goal)
            self._steps[env], self._has_contact[env], self._previous[env] = 0, False, None
            images[env] = goal["image"]
        return images

    def _update_goals(self, images: dict[int, np.ndarray]) -> None:
        """Encode the new goal `images` and any new subgoals, which replace them."""
        for group, members in zip(self._groups, self._slices):
            images |= {members.start + i: image for i, image in group.advance_subgoals().items()}
        self._goal_ages += 1
        if images:
            pixels = to_pixels(self._to_tensor(np.array(list(images.values()))))
            goals = self._network.senses.encode_goal(pixels)
            self._goals.update(zip(images, map(GoalFeatures._make, zip(*goals))))
            self._goal_ages[list(images)] = 0

    def _observe_environments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the new step records with their labels, and each primitive's contact level."""
        parts = [g.observe_steps(self._previous[s]) for g, s in zip(self._groups, self._slices)]
        frames, odometry = (np.concatenate([part[index] for part in parts]) for index in (0, 1))
        labels = [row for part in parts for row in part[2]]
        costs, levels, clearances_m, explored_weights = map(np.array, zip(*labels))
        self.replay.add_rewards(_EXPLORATION_REWARD * explored_weights * (self._steps > 0))
        goals = GoalFeatures(*map(torch.stack, zip(*map(self._goals.get, range(len(frames))))))
        views = to_pixels(self._to_tensor(frames["image"].copy()))
        inputs = map(self._to_tensor, (odometry.astype(np.float32), self.replay.cameras))
        steps = self.replay.add_tick(frames, *self._network.observe_views(views, goals, *inputs))
        steps["step"], steps["odometry"], steps["costs"] = self._steps, odometry, costs
        steps["is_close"], steps["clearances_m"] = levels != CLEAR, clearances_m
        steps["episode"], steps["scene"], steps["distance_m"] = map(
            self._concatenate_groups, ("episode_counts", "scene_indices", "distances_m")
        )
        steps["subgoal_offset_m"] = self._concatenate_groups("subgoal_offsets_m")
        steps["goal_age"] = self._goal_ages
        return steps, levels

    def _select_primitives(self, steps: np.ndarray, levels: np.ndarray) -> None:
        envs, rng = np.arange(len(steps)), self._rng
        indices = StepIndices(np.full(len(envs), self.replay.tick_count - 1), envs)
        output = self._network.actor(self.replay.get_memory_keys(indices))
        distances_m = read_field(steps, "distance_m", self._network.device)
        steps["baseline"] = self._learner.critic(output.features, distances_m).cpu().numpy()
        log_probabilities = output.logits.log_softmax(1).cpu().numpy()
        choices = (log_probabilities + rng.gumbel(size=log_probabilities.shape)).argmax(1)
        # The teacher drives less as the measured success rises, not as time passes.
        teacher_rate = _MAX_TEACHER_RATE * max(1 - self.compute_statistics()["success"] / 0.5, 0)
        is_on_policy = rng.random(len(envs)) >= teacher_rate
        would_collide = is_on_policy & (levels[envs, choices] == CONTACT)
        uses_choice = is_on_policy & ~would_collide
        steps["choice"], steps["log_probability"] = choices, log_probabilities[envs, choices]
        steps["primitive"] = np.where(uses_choice, choices, steps["costs"].argmin(1))
        steps["is_on_policy"], steps["is_terminal"] = is_on_policy, would_collide

    def _step_environments(self, steps: np.ndarray) -> None:
        self._is_finished = ~self._concatenate_groups("is_running")  # at their last observation
        chunks = self._first_steps[steps["primitive"], None]
        for group, members in zip(self._groups, self._slices):
            group.step(chunks[members], np.zeros(len(chunks[members]), bool))
        is_success = self._concatenate_groups("is_success")
        would_collide = steps["is_terminal"] | self._concatenate_groups("has_collided")
        progress_m = steps["distance_m"] - self._concatenate_groups("distances_m")
        rewards = _PROGRESS_REWARD * progress_m + _STEP_REWARD + _SUCCESS_REWARD * is_success
        steps["reward"] = np.where(would_collide, _CONTACT_REWARD, rewards)
        steps["is_terminal"] = would_collide | is_success
        steps["is_on_policy"] &= ~self._is_finished
        for env in np.flatnonzero(self._is_finished):
            has_contact = self._has_contact[env]
            self._outcomes[self._tiers[env]].append(
                (is_success[env] and not has_contact, has_contact)
            )
        self._has_contact |= would_collide
        self._previous, self._steps = steps["primitive"].tolist(), self._steps + 1

    def _concatenate_groups(self, attribute: str) -> np.ndarray:
        return np.concatenate([getattr(group, attribute) for group in self._groups])

    def _to_tensor(self, array: Any) -> torch.Tensor:
        return torch.from_numpy(array).to(self._network.device)
