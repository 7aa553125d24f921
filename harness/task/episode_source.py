"""The episode that each reset starts: sampled, read from a file, or given in `options`."""

import functools
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import numpy as np

from harness.task.env_settings import EnvTask
from harness.task.episodes import TIERS, Episode, check_tiers
from harness.task.scene_pool import ScenePool
from scenes.catalog import SceneRef
from scenes.common.errors import UserError, require
from scenes.goal_text import describe_view
from scenes.robot.frames import wrap_angle
from scenes.scene import Scene
from scenes.simulators.threads import submit_task

_MAX_SAMPLING_ATTEMPTS = 50
_EPISODES_PER_SCENE = 20  # opening a scene costs as much as many episodes
_OPEN_SCENE_COUNT = 32
_MAX_SNAP_HORIZONTAL_M, _MAX_SNAP_VERTICAL_M = 0.1, 0.5


class _SamplingRequest(NamedTuple):
    scene: SceneRef
    tier: str
    episode_index: int


class EpisodeSource:
    """Selects episodes for `env_count` environments, which share their open scenes."""

    def __init__(self, task: EnvTask, env_count: int) -> None:
        self._task, self._env_count = task, env_count
        # habitat-sim holds a private copy of each scene; the others map theirs from the cache.
        capacity = 1 if task.backend == "habitat" else _OPEN_SCENE_COUNT
        self.pool = ScenePool(task.backend, task.robot, capacity)
        self._scenes = [task.scenes[0]] * env_count
        self._scene_indices = [-1] * env_count  # in `pool`
        self._scene_use_counts = [0] * env_count
        self._next_episode_indices = list(range(env_count))
        self._prefetches: dict[int, tuple[_SamplingRequest, Future[Episode | None]]] = {}

    def select_episode(
        self, env_index: int, rng: np.random.Generator, seed: int | None, options: Mapping[str, Any]
    ) -> tuple[int, Episode]:
        """Return the next episode of an environment, after the index of its scene in `pool`."""
        has_fixed_episodes = bool(self._task.fixed_episodes)
        keys = ["episode_id"] if has_fixed_episodes else ["tier", "scene", "start", "goal"]
        if self._task.subgoal_spacing_m:
            keys = keys[:2]  # two poses do not define a route
        if not options.keys() <= set(keys):
            raise UserError(
                f"reset got the options {list(options)}. With "
                f"{'fixed' if has_fixed_episodes else 'sampled'} episodes, use {', '.join(keys)}."
            )
        if has_fixed_episodes:
            episode = self._select_fixed_episode(env_index, seed, options.get("episode_id"))
        elif "start" in options or "goal" in options:
            episode = self._create_episode(env_index, options)
        else:
            episode = self._sample_episode(env_index, rng, seed is not None, options)
        return self._scene_indices[env_index], episode

    def _open_scene(self, env_index: int, scene: SceneRef) -> int:
        self._scenes[env_index], self._scene_indices[env_index] = scene, -1
        self._scene_indices[env_index] = self.pool.open_scene(scene, self._scene_indices)
        return self._scene_indices[env_index]

    def _find_scenes(self, options: Mapping[str, Any]) -> list[SceneRef]:
        """Return the scene that `options` names, or all scenes."""
        if "scene" not in options:
            return self._task.scenes
        scenes = [scene for scene in self._task.scenes if scene.name == options["scene"]]
        example = self._task.scenes[0].name
        require(scenes, f"There is no scene {options['scene']!r}. Give a name such as '{example}'.")
        return scenes

    def _select_fixed_episode(self, env_index: int, seed: int | None, name: str | None) -> Episode:
        """Return the next episode, unless `seed` or the episode id `name` sets the index."""
        episode_ids = self._task.episode_ids
        index = self._next_episode_indices[env_index] if seed is None else seed
        if name is not None:
            require(name in episode_ids, f"There is no episode {name}. See episode_ids.")
            index = episode_ids.index(name)
        self._next_episode_indices[env_index] = index + self._env_count
        scene, episode = self._task.fixed_episodes[index % len(episode_ids)]
        self._open_scene(env_index, scene)
        return episode

    def _sample_episode(
        self, env_index: int, rng: np.random.Generator, is_seeded: bool, options: Mapping[str, Any]
    ) -> Episode:
        tiers = self._task.tiers
        if "tier" in options:
            tiers = check_tiers([options["tier"]], bool(self._task.subgoal_spacing_m))
        scenes, use_counts = self._find_scenes(options), self._scene_use_counts
        for retry_count in range(_MAX_SAMPLING_ATTEMPTS):
            if is_seeded or retry_count or "scene" in options:
                use_counts[env_index] = 0
            request = self._draw_request(env_index, rng, scenes, tiers)
            scene_index = self._open_scene(env_index, request.scene)
            prefetched_request, future = self._prefetches.pop(env_index, (None, None))
            if future and not future.cancel() and prefetched_request == request:
                episode = future.result()
            else:
                episode = self._bind_sampler(scene_index, request)()
            if episode:
                use_counts[env_index] += 1
                self._prefetch_episode(env_index, rng)
                return episode
        raise UserError(f"The scenes are too small for the tiers {tiers}. Use shorter tiers.")

    def _draw_request(
        self,
        env_index: int,
        rng: np.random.Generator,
        scenes: list[SceneRef],
        tiers: tuple[str, ...],
    ) -> _SamplingRequest:
        is_expired = self._scene_use_counts[env_index] % _EPISODES_PER_SCENE == 0
        scene = scenes[rng.integers(len(scenes))] if is_expired else self._scenes[env_index]
        return _SamplingRequest(scene, tiers[rng.integers(len(tiers))], int(rng.integers(2**31)))

    def _bind_sampler(
        self, scene_index: int, request: _SamplingRequest
    ) -> Callable[[], Episode | None]:
        sample, random_yaw = (
            self.pool.samplers[scene_index].sample,
            self._task.settings.random_goal_yaw,
        )
        if spacing_m := self._task.subgoal_spacing_m:
            sample = functools.partial(sample, subgoal_spacing_m=spacing_m)
        return functools.partial(sample, request.tier, 0, request.episode_index, random_yaw)

    def _prefetch_episode(self, env_index: int, rng: np.random.Generator) -> None:
        """Sample in the background the episode that an autoreset would draw from `rng` next."""
        if self._env_count == 1:  # a single environment uses one core, and may be forked
            return
        rng_state = rng.bit_generator.state
        request = self._draw_request(env_index, rng, self._task.scenes, self._task.tiers)
        rng.bit_generator.state = rng_state
        if request.scene == self._scenes[env_index]:
            future = submit_task(self._bind_sampler(self._scene_indices[env_index], request))
            self._prefetches[env_index] = request, future

    def close(self) -> None:
        wait([future for _, future in self._prefetches.values() if not future.cancel()])
        self._prefetches.clear()
        self.pool.close()

    def _create_episode(self, env_index: int, options: Mapping[str, Any]) -> Episode:
        require("start" in options and "goal" in options, "Give reset both 'start' and 'goal'.")
        scenes, (tier,) = self._find_scenes(options), check_tiers([options.get("tier", "far")])
        name = scenes[0].name
        require(len(scenes) == 1, f"'start' and 'goal' need the option 'scene', such as '{name}'.")
        scene_index = self._open_scene(env_index, scenes[0])
        scene = self.pool.simulators[scene_index].scene
        start, goal = (_snap_pose(scene, key, options[key]) for key in ("start", "goal"))
        time_limit_s, text = TIERS[tier].time_limit_s, describe_view(scene, goal)
        return Episode(f"{name}/custom", name, tier, start, goal, time_limit_s, text)


def _snap_pose(scene: Scene, key: str, value: Any) -> tuple[float, ...]:
    """Return the world pose `value` on the navmesh. Raise if it is invalid or not navigable."""
    message = f"The option '{key}' is {value!r}. Give four finite numbers: x, y, z and yaw."
    try:
        pose = np.array(value, np.float64)
    except TypeError, ValueError:
        raise UserError(message) from None
    require(pose.shape == (4,) and np.isfinite(pose).all(), message)
    point = scene.navmesh.snap_point(pose)
    x_m, y_m, z_m = point - pose[:3]
    advice = f"The nearest navigable point is {point.round(2).tolist()}."
    require(
        math.hypot(x_m, z_m) <= _MAX_SNAP_HORIZONTAL_M and abs(y_m) <= _MAX_SNAP_VERTICAL_M,
        f"The option '{key}' is {pose.tolist()}, which is off the navmesh of {scene.name}. "
        + (advice if np.isfinite(point).all() else "Positions are in metres, with +Y up."),
    )
    return (*point.tolist(), wrap_angle(float(pose[3])))
