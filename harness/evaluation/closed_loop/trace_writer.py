"""Run an evaluation unit in a worker, and commit one trace file per agent condition."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from agents.core.protocol import AgentError
from harness.evaluation.closed_loop import replay_recorder
from harness.evaluation.closed_loop.failure_causes import measure_causes
from harness.evaluation.closed_loop.obstacle_columns import build_obstacle_columns
from harness.evaluation.closed_loop.route_columns import build_route_columns
from harness.evaluation.closed_loop.work_units import AgentCondition, EvaluationUnit
from harness.jobs.errors import attribute_errors_to_scene
from harness.jobs.placements import record_placement
from harness.jobs.renderers import record_renderer
from harness.rollout.failure_policy import raise_if_all_failed, run_batch_or_singly
from harness.rollout.guarded_agent import GuardedAgent, load_cached_agent
from harness.rollout.loop import Rollout, measure_latency_ms, run_rollouts
from harness.task.episode_plan import sample_episodes
from harness.task.episode_state import EpisodeState
from harness.task.episodes import Episode, EpisodeSampler, derive_seed
from harness.task.simulator_cache import open_cached_scene
from reports import run_format
from scenes.common.atomic_io import write_atomically
from scenes.robot.profiles import TICK_S, TICKS_PER_STEP
from scenes.simulators.base import Simulator

_WRONG_GOAL_RADII = 3  # success radii from the true goal, so that the success regions are disjoint
_EXTRA_GOAL_SAMPLES = 20


def run_evaluation_unit(unit: EvaluationUnit) -> None:
    protocol = unit.config.protocol
    with attribute_errors_to_scene(unit.scene.name):
        simulator, sampler = open_cached_scene(unit.config, unit.scene)
        episodes = sample_episodes(sampler, unit.entries)
        for episode in episodes:
            EpisodeState(simulator, episode, protocol)  # raises if the goal is unreachable
        blank_ids = {episode.episode_id for episode in filter(sampler.has_blank_goal, episodes)}
        polygons = simulator.scene.navmesh.polygons.corners[simulator.scene.floor_mask]
    if unit.floor_path and not unit.floor_path.exists():
        with write_atomically(unit.floor_path) as temporary_path:
            floor = {"scene": unit.scene.name, "polygons": polygons.round(3).tolist()}
            temporary_path.write_text(json.dumps(floor))
    for condition in unit.conditions:
        if not unit.get_trace_path(condition).exists():
            goals, radius_m = episodes, protocol.radius_m
            if condition.control == run_format.WRONG_GOAL:
                goals = list(_select_wrong_goals(simulator, sampler, episodes, radius_m))
            rows = _ConditionRunner(simulator, unit, condition, episodes, goals).run_episodes()
            rows = [row | {"blank_goal": int(row["episode_id"] in blank_ids)} for row in rows]
            if condition.subdirectory == run_format.TRACES:
                replay_recorder.add_replays(simulator, unit.batch_index, episodes, rows)
            record_renderer(unit.output_directory, simulator)
            record_placement(unit.output_directory, unit.scene.name, simulator.scene)
            with write_atomically(unit.get_trace_path(condition)) as temporary_path:
                run_format.write_traces(temporary_path, rows)


def _select_wrong_goals(
    simulator: Simulator, sampler: EpisodeSampler, episodes: Sequence[Episode], radius_m: float
) -> Iterator[Episode]:
    """Yield for each episode the next one whose goal is far enough away, else the farthest."""
    for index, episode in enumerate(episodes):
        extras = _iterate_extra_goals(sampler, episode)
        best, best_m = episode, 0.0
        for other in filter(None, itertools.chain(episodes[index + 1 :], episodes[:index], extras)):
            distance_m = episode.compute_distance_m(simulator, other.goal[:3])
            if best_m < distance_m < np.inf:
                best, best_m = other, distance_m
            if best_m >= _WRONG_GOAL_RADII * radius_m:
                break
        yield best


def _iterate_extra_goals(sampler: EpisodeSampler, episode: Episode) -> Iterator[Episode | None]:
    seed = derive_seed(episode.episode_id, "decoy")
    for index in range(_EXTRA_GOAL_SAMPLES):
        if episode.route:
            yield sampler.sample("short", seed, -1 - index, False, episode.route.spacing_m)
        else:
            yield sampler.sample("turn", seed, index)


@dataclass
class _ConditionRunner:
    simulator: Simulator
    unit: EvaluationUnit
    condition: AgentCondition
    episodes: Sequence[Episode]
    goal_episodes: Sequence[Episode]

    def __post_init__(self) -> None:
        self._spec = load_cached_agent(self.condition.agent_config).spec
        self._is_main = self.condition.subdirectory == run_format.TRACES
        preview_count = replay_recorder.count_preview_episodes(self.unit.batch_index, self.episodes)
        self._preview_count = preview_count * self._is_main
        latency_model = self.condition.latency_model
        self._uses_wall_time = latency_model is not None and latency_model.kind != "declared"
        self._rows: list[dict[str, Any]] = []

    def run_episodes(self) -> list[dict[str, Any]]:
        """Return one trace row per episode."""
        scope = f"{self.condition.subdirectory}/{self.condition.file_stem}"
        run_batch = self._run_batch if self._spec.batched and not self._uses_wall_time else None
        for row in run_batch_or_singly(scope, len(self.episodes), run_batch, self._run_single):
            self._rows.append(row)
        self._check_first_episodes()
        return self._rows

    def _run_batch(self, scope: str) -> Iterator[dict[str, Any]]:
        agent = GuardedAgent(self.condition.agent_config, scope, self.unit.keep_going)
        rollouts = [self._create_rollout(index) for index in range(len(self.episodes))]
        run_rollouts(agent, rollouts, self._is_main)
        return map(self._build_row, rollouts)

    def _run_single(self, index: int, scope: str) -> dict[str, Any]:
        self._check_first_episodes()
        agent = GuardedAgent(self.condition.agent_config, scope, self.unit.keep_going)
        rollout = self._create_rollout(index)
        try:
            # A first query includes initialization, which must not count as inference latency.
            run_rollouts(agent, [rollout], measure_latency=self._uses_wall_time and index == 0)
        except AgentError as error:
            rollout.record_error(error)
        if self._is_main and rollout.query_durations_s:
            # After the episode, so that a failure of these extra queries cannot change its outcome.
            with contextlib.suppress(AgentError):
                rollout.latency_ms = measure_latency_ms(agent, 0, self._create_rollout(index))
        return self._build_row(rollout)

    def _create_rollout(self, index: int) -> Rollout:
        condition, config = self.condition, self.unit.config
        # Predicting views takes time that the agent would not spend on a robot.
        wants_views = index < self._preview_count and not self._uses_wall_time
        task = self.simulator, self._spec, self.episodes[index], config.protocol, config.seed
        goal_episode = self.goal_episodes[index]
        return Rollout(*task, wants_views, condition.stress, condition.latency_model, goal_episode)

    def _check_first_episodes(self) -> None:
        if self._is_main and self.unit.batch_index == 0 and not self.unit.keep_going:
            errors = [row["error"] for row in self._rows]
            raise_if_all_failed(self.condition.agent_config.name, errors, is_partial=True)

    def _build_row(self, rollout: Rollout) -> dict[str, Any]:
        condition, state, episode = self.condition, rollout.state, rollout.episode

        def align_to_poses(values: Sequence[Any], default: object) -> list[Any]:
            values_by_pose = dict(zip(rollout.query_pose_indices, values))
            return [values_by_pose.get(pose, default) for pose in range(len(state.poses) - 1)]

        ticks = state.step_tick_indices
        is_regular = all(tick == step * TICKS_PER_STEP for step, tick in enumerate(ticks[:-1]))
        times_s = [round(tick * TICK_S, 3) for tick in ticks]
        shortest_path = self.simulator.scene.navmesh.find_path(episode.start, episode.goal)
        chunks = [decision.waypoints.ravel().tolist() for decision in rollout.decisions]
        has_last_views = state.outcome != "success" and not condition.control
        return {
            "agent": condition.agent_config.name,
            "episode_id": episode.episode_id,
            "scene": episode.scene,
            "tier": episode.tier,
            "outcome": state.outcome,
            "error": rollout.error,
            "control": condition.control,
            "stress": condition.stress.key,
            "severity": condition.stress.severity,
            "path_m": state.path_m,
            "latency_ms": rollout.latency_ms if self._is_main else None,
            "time_limit_s": episode.time_limit_s,
            "contacts": state.contacts,
            "goal": episode.goal,
            "shortest_path": shortest_path.tolist(),
            "poses": np.array(state.poses).tolist(),
            "distances_m": state.distances_m,
            "times_s": None if is_regular and not condition.latency_model else times_s,
            "waypoints": align_to_poses(chunks, []),
            "values": align_to_poses([decision.value for decision in rollout.decisions], None),
            "delays_s": align_to_poses(rollout.delays_s, 0.0) if condition.latency_model else None,
            "predictions": replay_recorder.collect_predictions(rollout),  # not stored
            **measure_causes(rollout),
            **build_route_columns(rollout),
            **(replay_recorder.render_last_views(rollout) if has_last_views else {}),
            **build_obstacle_columns(state),
        }
