"""Observations, rewards and infos for a batch of episodes, shared by both environments."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from agents.core.protocol import Route, find_waypoint_error
from harness.task import episode_kernels as kernels
from harness.task.env_routes import EnvRoutes
from harness.task.env_settings import EnvTask
from harness.task.episode_batch import EpisodeBatch, compute_start_distance_m
from harness.task.episode_source import EpisodeSource
from harness.task.episodes import Episode
from harness.task.observation_renderer import ObservationRenderer
from harness.task.stress import Stress
from reports.metrics import compute_soft_spl, compute_spl
from scenes.common.errors import require
from scenes.obstacles.figures import COLUMN_COUNT, stack_figures
from scenes.robot import frames
from scenes.robot.profiles import TICKS_PER_STEP

type Arrays = dict[str, Any]  # NumPy arrays, or torch tensors with `device`

_OUTCOME_NAMES = np.array([name or "" for name in kernels.OUTCOMES], object)
_LABEL_KEYS = ("episode_id", "scene", "tier", "goal_text")


class EnvBatch:
    def __init__(self, task: EnvTask, size: int) -> None:
        self._task, self._renderer = task, ObservationRenderer(task.settings.device)
        self._source = EpisodeSource(task, size)
        self._batch = EpisodeBatch(size, task.robot, task.protocol)
        self._states, self._open_count = self._batch.states, 0
        self._is_started = np.zeros(size, bool)
        self._labels = np.full((size, len(_LABEL_KEYS)), "", object)
        size_px = task.robot.image_px
        self._goal_images = self._renderer.create_array((size, size_px, size_px, 3), "uint8")
        self._unrendered_goals: dict[int, Episode] = {}
        self._routes = EnvRoutes(self._batch, task.subgoal_selection)

    def start_episode(
        self, index: int, rng: np.random.Generator, seed: int | None, options: Mapping[str, Any]
    ) -> None:
        self._is_started[index], pool = False, self._source.pool
        scene_index, episode = self._source.select_episode(index, rng, seed, options)
        distance_m = compute_start_distance_m(pool.simulators[scene_index], episode)
        if episode.route:
            self._update_simulators()
            self._routes.start_episode(index, pool.simulators[scene_index], episode.route)
        else:
            self._unrendered_goals[index] = episode
        self._batch.start_episode(index, episode, scene_index, distance_m)
        if people := self._task.settings.people:
            scene = pool.simulators[scene_index].scene
            # Episodes with a given start share one id, which would give them all the same people.
            people_seed = int(rng.integers(2**31)) if "start" in options else 0
            crowd = Stress("people", people).create_obstacles(scene, episode, people_seed)
            assert crowd
            self._batch.obstacles[index] = crowd
        self._labels[index] = [getattr(episode, key) or "" for key in _LABEL_KEYS]
        self._is_started[index] = True

    def render_route(self, index: int) -> Route:
        self.check_started()
        require(self._task.subgoal_spacing_m, "This environment has no route. Give task='route'.")
        return self._routes.render_route(index)

    def _update_simulators(self) -> None:
        if self._open_count != self._source.pool.open_count:
            self._batch.set_simulators(self._source.pool.simulators)
            self._open_count = self._source.pool.open_count

    def check_started(self) -> None:
        if not self._is_started.all():
            raise gymnasium.error.ResetNeeded("Call reset() first.")

    def step(self, chunks: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Apply (N, H, 3) `chunks`, and return the rewards. An ended episode stays unchanged."""
        indices, previous = self._begin_step()
        lengths, ticks = (np.full(len(indices), n) for n in (chunks.shape[1], TICKS_PER_STEP))
        self._batch.step(indices, chunks[indices], lengths, stops[indices], ticks, 0 * ticks)
        return self._compute_rewards(previous)

    def step_instantly(self, motions: np.ndarray) -> np.ndarray:
        """Apply (N, 2) lengths and turns with no controller, and return the rewards."""
        indices, previous = self._begin_step()
        self._batch.step_instantly(indices, motions[indices])
        return self._compute_rewards(previous)

    def _begin_step(self) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Return the running episodes' indices, and the fields that rewards compare against."""
        self.check_started()
        self._update_simulators()
        states = self._states
        is_running = states["outcome"] == kernels.RUNNING
        previous = is_running, states["distance_m"].copy(), states["contact_count"].copy()
        return np.flatnonzero(is_running), previous

    def _compute_rewards(self, previous: tuple[np.ndarray, ...]) -> np.ndarray:
        (was_running, distances_m, contact_counts), states = previous, self._states
        weights = self._task.reward_weights
        rewards = (
            weights.progress * (distances_m - states["distance_m"])
            + weights.success * (states["outcome"] == kernels.SUCCESS)
            + weights.collision * (states["contact_count"] - contact_counts)
            + weights.step
        )
        return np.where(was_running, rewards, 0.0)

    def get_terminations(self) -> tuple[np.ndarray, np.ndarray]:
        """Return Gymnasium's `terminated` and `truncated` for each episode."""
        is_truncated = self._states["outcome"] == kernels.TIMEOUT
        return (self._states["outcome"] != kernels.RUNNING) & ~is_truncated, is_truncated

    def render_observations(self, indices: np.ndarray) -> Arrays:
        """Return newly allocated observations of the episodes `indices`."""
        self.check_started()
        states, simulators = self._states, self._source.pool.simulators
        new_goals = {}  # their poses, which are rendered in the same call as the views
        for index, episode in self._unrendered_goals.items():
            if episode.goal_photo:
                image = episode.render_goal_image(simulators[states["scene_index"][index]])
                self._goal_images[index] = self._renderer.convert_array(image)
            else:
                new_goals[index] = episode.goal
        poses, with_depth = states["pose"][indices], self._task.settings.depth
        figures = None
        if crowds := self._batch.obstacles:
            rows = [crowds[index].figures for index in indices.tolist()]
            figures = stack_figures(rows + [np.empty((0, COLUMN_COUNT))] * len(new_goals))
        views, depths = self._renderer.render_poses(
            simulators,
            states["scene_index"][[*indices.tolist(), *new_goals]],
            np.vstack([poses, *new_goals.values()]),
            with_depth,
            figures,
        )
        if new_goals:
            self._goal_images[list(new_goals)] = views[len(indices) :]
        self._unrendered_goals.clear()
        odometry = frames.to_body(states["start"][indices], poses).astype(np.float32)
        if self._task.subgoal_spacing_m:
            self._render_subgoals(self._routes.select_subgoals(indices, to_numpy(views), odometry))
        return {
            "view": views[: len(indices)],
            "goal": self._goal_images[indices],
            "odometry": self._renderer.convert_array(odometry),
            **({"depth": depths[: len(indices), ..., None]} if with_depth else {}),
        }

    def _render_subgoals(self, poses: Mapping[int, np.ndarray]) -> None:
        if indices := list(poses):
            scene_indices = self._states["scene_index"][indices]
            self._goal_images[indices] = self._renderer.render_poses(
                self._source.pool.simulators, scene_indices, np.array([*poses.values()])
            )[0]

    def render_frames(self) -> np.ndarray:
        """Return each episode's view and goal image, side by side."""
        observations = self.render_observations(np.arange(len(self._states)))
        return np.concatenate([to_numpy(observations[key]) for key in ("view", "goal")], axis=2)

    def build_infos(self) -> dict[str, np.ndarray]:
        """Return a newly allocated array, with a row per episode, for each key of `info`."""
        states = self._states
        is_success, path_m = states["outcome"] == kernels.SUCCESS, states["path_m"].copy()
        start_distances_m, distances_m = states["start_distance_m"], states["distance_m"].copy()
        return {
            **dict(zip(_LABEL_KEYS, self._labels.T.copy())),
            "outcome": _OUTCOME_NAMES[states["outcome"]],
            "success": is_success,
            "is_success": is_success.copy(),  # the key that stable-baselines3 logs
            "spl": compute_spl(is_success, start_distances_m, path_m),
            "soft_spl": compute_soft_spl(start_distances_m, distances_m, path_m),
            "pose": states["pose"].copy(),
            "distance_m": distances_m,
            "path_m": path_m,
            "contacts": states["contact_count"].copy(),
            **(self._build_people_infos() if self._task.settings.people else {}),
            **(self._routes.build_infos(is_success) if self._task.subgoal_spacing_m else {}),
        }

    def _build_people_infos(self) -> dict[str, np.ndarray]:
        crowds = [self._batch.obstacles[index] for index in range(len(self._states))]
        return {
            "person_count": np.array([len(crowd.figures) for crowd in crowds]),
            "closest_person_m": np.array([crowd.closest_person_m for crowd in crowds]),
            "hit_person": self._states["was_obstacle_contact"].copy(),
        }

    def close(self) -> None:
        self._is_started[:] = False
        self._source.close()


def to_numpy(values: Any) -> np.ndarray:
    """Return `values`, which may be a torch tensor on any device, as a NumPy array."""
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def split_action(action: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the waypoints of `action`, and its stop flags if it has any."""
    fields = action if isinstance(action, Mapping) else {"waypoints": action}
    if fields.keys() - {"stop"} != {"waypoints"}:
        raise ValueError(f"An action's keys are waypoints and optionally stop; got {list(fields)}.")
    stops = to_numpy(fields["stop"]).astype(bool) if "stop" in fields else None
    return to_numpy(fields["waypoints"]).astype(np.float64), stops


def check_chunks(chunks: np.ndarray) -> None:
    """Raise ValueError unless each of `chunks` is a valid array of waypoints."""
    magnitudes = np.abs(chunks).max(0)  # has the shape of one chunk, and propagates NaN
    if problem := find_waypoint_error(magnitudes):
        raise ValueError(f"An action is finite rows of (dx m, dy m, dyaw rad); these {problem}.")
