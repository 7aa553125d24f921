"""The task's rules for a batch of episodes: motion, contacts and outcomes."""

import math
from collections.abc import Sequence

import numpy as np

from harness.task import episode_kernels as kernels
from harness.task.episodes import Episode
from harness.task.protocols import TaskProtocol
from harness.task.routes import RouteTracker
from harness.task.stress import WheelErrorModel
from scenes.common.errors import require
from scenes.obstacles.obstacle_set import ObstacleSet
from scenes.robot import frames
from scenes.robot.controller import get_speed_limits
from scenes.robot.profiles import STEP_S, TICKS_PER_STEP, Robot
from scenes.simulators.base import Simulator
from scenes.simulators.navmesh_queries import create_navmesh_queries

_HABITAT_CONTACT_M2 = 1e-5  # habitat-sim's contact test compares squared lengths


def compute_start_distance_m(simulator: Simulator, episode: Episode) -> float:
    """Return the geodesic, or the route's length, to the goal. Raise if there is no path."""
    if episode.route:
        tracker = RouteTracker(episode.route, simulator.scene.navmesh, episode.start)
        return tracker.compute_remaining_m(episode.start)
    distance_m = episode.compute_distance_m(simulator, episode.start)
    require(
        math.isfinite(distance_m),
        f"The goal of episode {episode.episode_id} cannot be reached from its start. "
        "Use the scene and robot that the episode was made for.",
    )
    return distance_m


class EpisodeBatch:
    """`size` episodes, in any scenes. `states` has one `STATE_DTYPE` record for each."""

    def __init__(self, size: int, robot: Robot, protocol: TaskProtocol) -> None:
        self.states = np.zeros(size, kernels.STATE_DTYPE)
        self._protocol, self._limits = protocol, get_speed_limits(robot)
        self._chunks = np.zeros((size, 1, 3))
        self._episodes: dict[int, Episode] = {}
        self._wheel_models: dict[int, WheelErrorModel] = {}
        self.obstacles: dict[int, ObstacleSet] = {}  # by index; set after `start_episode`
        self.route_trackers: dict[int, RouteTracker] = {}  # of all episodes, or none

    def set_simulators(self, simulators: Sequence[Simulator]) -> None:
        """Set the scenes to which each episode's `scene_index` refers."""
        self._simulators, self._queries = simulators, create_navmesh_queries(simulators)

    def start_episode(
        self,
        index: int,
        episode: Episode,
        scene_index: int,
        distance_m: float,
        wheel_model: WheelErrorModel | None = None,
    ) -> None:
        self._episodes[index], self.states[index] = episode, 0
        self._wheel_models.pop(index, None)
        self.obstacles.pop(index, None)
        state = self.states[index]
        state["pose"] = state["start"] = episode.start
        state["goal"], state["has_many_goals"] = episode.goal[:3], bool(episode.goal_positions)
        state["scene_index"] = scene_index
        state["distance_m"] = state["start_distance_m"] = distance_m
        state["time_limit_s"] = np.ceil((episode.time_limit_s - 1e-6) / STEP_S) * STEP_S
        if episode.route:
            navmesh = self._simulators[scene_index].scene.navmesh
            self.route_trackers[index] = RouteTracker(episode.route, navmesh, episode.start)
        if wheel_model:
            self._wheel_models[index], state["has_wheel_model"] = wheel_model, True

    def step(
        self,
        indices: np.ndarray,
        chunks: np.ndarray,
        chunk_lengths: np.ndarray,
        stops: np.ndarray,
        duration_ticks: np.ndarray,
        delay_ticks: np.ndarray,
    ) -> None:
        """Advance the episodes `indices` to their next query. Each array has a row per index.

        A robot tracks its previous chunk for `delay_ticks`, and then the first `chunk_lengths` rows
        of `chunks` for the rest of `duration_ticks`. A length of 0 is an agent error.
        """
        states, outcomes = self.states, self.states["outcome"]
        origins = kernels.get_estimated_poses(states, indices)
        if has_delay := bool(delay_ticks.any()):
            self._drive_ticks(indices, delay_ticks, has_delay)
        if self._protocol.agent_stops and stops.any():
            stopped = indices[stops & (outcomes[indices] == kernels.RUNNING)]
            is_at_goal = self._compute_last_distances_m(stopped) < self._protocol.radius_m
            outcomes[stopped] = np.where(is_at_goal, kernels.SUCCESS, kernels.WRONG_STOP)
        if not chunk_lengths.all():
            is_invalid = (chunk_lengths == 0) & (outcomes[indices] == kernels.RUNNING)
            outcomes[indices[is_invalid]] = kernels.AGENT_ERROR
        if (missing_rows := chunks.shape[1] - self._chunks.shape[1]) > 0:
            self._chunks = np.pad(self._chunks, ((0, 0), (0, missing_rows), (0, 0)))
        self._chunks[indices, : chunks.shape[1]] = chunks
        states["chunk_origin"][indices], states["chunk_length"][indices] = origins, chunk_lengths
        states["chunk_tick"][indices] = 0
        if has_delay:
            kernels.seek_chunks(states, indices, self._chunks, self._limits, delay_ticks)
        self._drive_ticks(indices, duration_ticks - delay_ticks, has_delay)
        self._end_steps(indices)

    def step_instantly(self, indices: np.ndarray, motions: np.ndarray) -> None:
        """Apply (length, turn) `motions` as habitat-lab does: with no controller or speed limit."""
        starts = self.states["pose"][indices, :3]
        self._apply_motions(indices, motions)
        moved_m2 = np.square(self.states["pose"][indices, :3] - starts).sum(1)
        has_contact = moved_m2 + _HABITAT_CONTACT_M2 < motions[:, 0] ** 2
        self.states["has_tick_contact"][indices] = has_contact
        self._end_ticks(indices, TICKS_PER_STEP)
        self._end_steps(indices)

    def _drive_ticks(self, indices: np.ndarray, tick_counts: np.ndarray, has_delay: bool) -> None:
        states = self.states
        states["pending_ticks"][indices] = tick_counts
        indices = kernels.advance_clocks(states, indices, 0)
        while len(indices):
            if has_delay:  # a long delay spans several steps
                step_ticks = states["tick"][indices] - states["step_tick"][indices]
                self._end_steps(indices[step_ticks == TICKS_PER_STEP])
            motions = kernels.compute_motions(states, indices, self._chunks, self._limits)
            if self._wheel_models:
                self._apply_wheel_motions(indices, motions)
            else:
                self._apply_motions(indices, motions)
            indices = self._end_ticks(indices, 1)

    def _apply_motions(self, indices: np.ndarray, motions: np.ndarray) -> None:
        moving, scene_indices, starts, ends = kernels.begin_motions(self.states, indices, motions)
        reached = self._queries.try_steps(scene_indices, starts, ends, self._protocol.sliding)
        blocked = self._stop_at_obstacles(moving, starts, reached) if self.obstacles else []
        kernels.finish_motions(self.states, moving, starts, reached)
        for index in blocked:
            state = self.states[index]
            state["has_tick_contact"] = state["was_obstacle_contact"] = True

    def _stop_at_obstacles(
        self, indices: np.ndarray, starts: np.ndarray, ends: np.ndarray
    ) -> list[int]:
        """Move each of `ends` back to its first contact. Return the `indices` that have one."""
        blocked = []
        for index, start, end in zip(indices.tolist(), starts.tolist(), ends):
            obstacles = self.obstacles.get(index)
            if obstacles and (point := obstacles.find_contact_point(start, end)) is not None:
                end[:] = point
                blocked.append(index)
        return blocked

    def _apply_wheel_motions(self, indices: np.ndarray, commands: np.ndarray) -> None:
        """Apply `commands` with actuation errors, and integrate the odometry that they cause."""
        models = [self._wheel_models.get(index) for index in indices.tolist()]
        rows = list(zip(models, commands.tolist(), indices, self.states["pose"][indices]))
        motions = [model.sample_true_motion(*row) if model else row for model, row, _, _ in rows]
        self._apply_motions(indices, np.array(motions))
        for model, (length_m, turn_rad), index, start in rows:
            if not model:
                continue
            state = self.states[index]
            delta = frames.integrate_arc(length_m, model.compute_odometry_turn(length_m, turn_rad))
            if state["has_tick_contact"]:  # wheels stall against a wall
                poses = frames.to_planar(start), frames.to_planar(state["pose"])
                delta = (*frames.get_relative_pose(*poses)[:2], turn_rad)
            state["wheel_pose"] = frames.compose_poses(state["wheel_pose"].tolist(), delta)

    def _end_ticks(self, indices: np.ndarray, tick_count: int) -> np.ndarray:
        """Apply the contact, success and time rules. Return the episodes with ticks pending."""
        states, protocol = self.states, self._protocol
        radius_m = float(protocol.radius_m)
        for index in indices.tolist() if self.obstacles else ():
            if obstacles := self.obstacles.get(index):
                obstacles.advance_ticks(states["pose"][index], tick_count)
        near = kernels.apply_contacts(states, indices, protocol.contact_fails, radius_m)
        if len(near) and not protocol.agent_stops:
            is_at_goal = self._compute_distances_m(near, radius_m) < radius_m
            states["outcome"][near[is_at_goal]] = kernels.SUCCESS
        return kernels.advance_clocks(states, indices, tick_count)

    def _end_steps(self, indices: np.ndarray) -> None:
        states = self.states
        for index in indices.tolist() if self.route_trackers else ():
            self.route_trackers[index].update_position(states["pose"][index])
        states["distance_m"][indices] = self._compute_last_distances_m(indices)
        states["step_tick"][indices] = states["tick"][indices]
        states["contact_count"][indices] += states["has_contact"][indices]
        states["has_contact"][indices] = False

    def _compute_last_distances_m(self, indices: np.ndarray) -> np.ndarray:
        # Habitat's path search fails on very long corridors; the last finite distance is kept.
        distances_m = self._compute_distances_m(indices)
        return np.where(np.isfinite(distances_m), distances_m, self.states["distance_m"][indices])

    def _compute_distances_m(self, indices: np.ndarray, within_m: float = math.inf) -> np.ndarray:
        """Return the geodesics to the nearest goals. One of `within_m` or more may be infinite."""
        states = self.states
        scene_indices, positions = states["scene_index"][indices], states["pose"][indices, :3]
        if trackers := self.route_trackers:
            rows = zip(indices.tolist(), positions)
            return np.array([trackers[index].compute_remaining_m(point) for index, point in rows])
        if not states["has_many_goals"][indices].any():
            return self._queries.compute_geodesics(
                scene_indices, positions, states["goal"][indices]
            )
        return np.array(
            [
                self._episodes[index].compute_distance_m(self._simulators[scene], point, within_m)
                for index, scene, point in zip(indices.tolist(), scene_indices, positions)
            ]
        )
