"""The Gymnasium environment NavWAM/ImageNav-v0."""

import os
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from agents.core.protocol import Route
from harness.task.env_batch import Arrays, EnvBatch, check_chunks, split_action
from harness.task.env_settings import EnvSettings, EnvTask
from scenes.robot.profiles import STEP_S

Transition = tuple[Arrays, float, bool, bool, dict[str, Any]]


class InstantMove(NamedTuple):
    """An action that is applied instantly, without the controller or its speed limits."""

    length_m: float
    turn_rad: float


class ImageNavEnv(gymnasium.Env):
    """The image-goal navigation task. `settings` are the fields of `EnvSettings`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": round(1 / STEP_S)}  # noqa: RUF012

    def __init__(
        self,
        scenes: str | os.PathLike[str] | None = None,
        *,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        task = EnvTask(EnvSettings(scenes=scenes, **settings))
        self.render_mode, self.robot, self.episode_ids = render_mode, task.robot, task.episode_ids
        self.observation_space = task.create_observation_space()
        self.action_space = task.create_action_space()
        self._batch = EnvBatch(task, 1)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, dict[str, Any]]:
        super().reset(seed=seed)
        self._batch.start_episode(0, self.np_random, seed, options or {})
        return self._build_observation()

    def step(self, action: Any) -> Transition:
        """Apply `action`. After the end of an episode, steps do nothing."""
        if isinstance(action, InstantMove):
            rewards = self._batch.step_instantly(np.array([action], np.float64))
        else:
            waypoints, stop = split_action(action)
            check_chunks(chunks := np.atleast_2d(waypoints)[None])
            rewards = self._batch.step(chunks, np.array([bool(stop)]))
        observation, info = self._build_observation()
        terminated, truncated = self._batch.get_terminations()
        return observation, rewards.item(), terminated.item(), truncated.item(), info

    def _build_observation(self) -> tuple[Arrays, dict[str, Any]]:
        observations, infos = (
            self._batch.render_observations(np.arange(1)),
            self._batch.build_infos(),
        )
        observation = {key: rows[0] for key, rows in observations.items()}
        return observation, {
            key: rows[0] if rows.ndim > 1 else rows.item() for key, rows in infos.items()
        }

    def render_route(self) -> Route:
        """Return all images of the current route, for a policy that selects its own subgoals."""
        return self._batch.render_route(0)

    def render(self) -> Any:
        """Return the current view and the goal image, side by side."""
        return self._batch.render_frames()[0] if self.render_mode else None

    def close(self) -> None:
        self._batch.close()
