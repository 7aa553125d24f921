"""The native vector form of NavWAM/ImageNav-v0."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from agents.core.protocol import Route
from harness.task.env import ImageNavEnv
from harness.task.env_batch import Arrays, EnvBatch, check_chunks, split_action
from harness.task.env_settings import EnvSettings, EnvTask
from scenes.common.errors import require

type Infos = dict[str, Any]


class ImageNavVectorEnv(VectorEnv):
    """Steps `num_envs` episodes in one batch. `settings` are the fields of `EnvSettings`."""

    def __init__(
        self,
        num_envs: int = 1,
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        require(num_envs >= 1, f"num_envs is {num_envs}. Use 1 or more.")
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = {**ImageNavEnv.metadata, "autoreset_mode": self.autoreset_mode}
        task = EnvTask(EnvSettings(**settings))
        self.num_envs, self.render_mode = num_envs, render_mode
        self.robot, self.episode_ids = task.robot, task.episode_ids
        self.single_observation_space = task.create_observation_space()
        self.single_action_space = task.create_action_space()
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._batch, self._all_indices = EnvBatch(task, num_envs), np.arange(num_envs)
        self._rngs = [seeding.np_random()[0] for _ in range(num_envs)]

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Arrays, Infos]:
        """Reset all environments, or those in the option `reset_mask`.

        Environment i gets `seed + i`, or `seed[i]`. An option has 1 or `num_envs` values.
        """
        options, count = dict(options or {}), self.num_envs
        mask = np.asarray(options.pop("reset_mask", np.ones(count, bool)))
        require(
            mask.shape == (count,) and mask.dtype == bool,
            f"reset_mask is {mask.dtype} with the shape {mask.shape}. Give {count} booleans.",
        )
        seeds: Any = [None] * count if seed is None else seed
        if isinstance(seed, Integral):
            super().reset(seed=int(seed))
            seeds = range(int(seed), int(seed) + count)
        require(len(seeds) == count, f"seed has {len(seeds)} values. Give 1 or {count}.")
        env_options = _split_options(options, count)
        for index in np.flatnonzero(mask).tolist():
            if seeds[index] is not None:
                self._rngs[index] = seeding.np_random(int(seeds[index]))[0]
            self._batch.start_episode(index, self._rngs[index], seeds[index], env_options[index])
        return self._batch.render_observations(self._all_indices), self._build_infos(mask)

    def step(self, actions: Any) -> tuple[Arrays, np.ndarray, np.ndarray, np.ndarray, Infos]:
        chunks, stops = self._parse_actions(actions)
        had_ended = np.logical_or(*self._batch.get_terminations())
        if self.autoreset_mode == AutoresetMode.DISABLED and had_ended.any():
            raise ValueError(
                f"The environments {np.flatnonzero(had_ended).tolist()} have ended, and autoreset "
                "is disabled. Call reset(options={'reset_mask': mask})."
            )
        rewards = self._batch.step(chunks, stops)
        self._start_episodes(had_ended)  # only with NEXT_STEP can any have ended
        terminated, truncated = self._batch.get_terminations()
        has_ended, final_infos = terminated | truncated, {}
        if self.autoreset_mode == AutoresetMode.SAME_STEP and has_ended.any():
            final_infos = self._build_final_infos(has_ended)
            self._start_episodes(has_ended)
        observations = self._batch.render_observations(self._all_indices)
        infos = self._build_infos(np.ones(self.num_envs, bool)) | final_infos
        return observations, rewards, terminated, truncated, infos

    def _parse_actions(self, actions: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return (N, H, 3) chunks and (N,) stop flags. (N, 3) `actions` are one waypoint each."""
        (chunks, stops), count = split_action(actions), self.num_envs
        stops = np.zeros(count, bool) if stops is None else stops
        if chunks.ndim not in (2, 3) or len(chunks) != count or stops.shape != (count,):
            raise ValueError(
                f"Got waypoints of shape {chunks.shape} and stop flags of shape {stops.shape}. "
                f"With num_envs={count}, give ({count}, H, 3) and ({count},)."
            )
        chunks = chunks[:, None] if chunks.ndim == 2 else chunks
        check_chunks(chunks)
        return chunks, stops

    def _start_episodes(self, mask: np.ndarray) -> None:
        for index in np.flatnonzero(mask).tolist():
            self._batch.start_episode(index, self._rngs[index], None, {})

    def _build_infos(self, mask: np.ndarray) -> Infos:
        """Return each key's array, and under `_key` the `mask` of rows to which it applies."""
        infos = self._batch.build_infos()
        return infos | {f"_{key}": mask.copy() for key in infos}

    def _build_final_infos(self, mask: np.ndarray) -> Infos:
        indices = np.flatnonzero(mask)
        observations = self._batch.render_observations(indices)
        final_observations = np.full(self.num_envs, None, object)
        for row, index in enumerate(indices):
            final_observations[index] = {key: rows[row] for key, rows in observations.items()}
        return {
            "final_obs": final_observations,
            "_final_obs": mask.copy(),
            "final_info": self._build_infos(mask),
            "_final_info": mask.copy(),
        }

    def render_route(self, index: int) -> Route:
        """Return all images of the current route of environment `index`."""
        return self._batch.render_route(range(self.num_envs)[index])

    def render(self) -> Any:
        """Return a tuple with each environment's view and goal image, side by side."""
        return tuple(self._batch.render_frames()) if self.render_mode else None

    def close_extras(self, **_: Any) -> None:
        self._batch.close()


def _split_options(options: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """Return the options of each of `count` environments."""
    env_options: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, value in options.items():
        is_batched = np.array(value, object).ndim > (key in ("start", "goal"))
        values = value if is_batched else [value] * count
        require(len(values) == count, f"'{key}' has {len(values)} values. Give 1 or {count}.")
        for single_options, single_value in zip(env_options, values):
            single_options[key] = single_value
    return env_options
