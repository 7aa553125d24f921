"""The history of a running episode, and the batch that records it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, override

import numpy as np

from agents.core.protocol import find_waypoint_error
from harness.task.episode_batch import EpisodeBatch, compute_start_distance_m
from harness.task.episode_kernels import OUTCOMES
from harness.task.episodes import Episode
from harness.task.protocols import TaskProtocol
from harness.task.stress import WheelErrorModel
from scenes.obstacles.obstacle_set import ObstacleSet
from scenes.robot import frames
from scenes.robot.profiles import STEP_S, TICK_S
from scenes.simulators.base import Simulator


class StepCommand(NamedTuple):
    """A decision that arrives after `delay_s`, with `waypoints` that are `interval_s` apart.

    The next query is one step later, or sooner if `waypoints` end before then.
    """

    waypoints: np.ndarray
    stop: bool
    delay_s: float
    interval_s: float


class EpisodeState:
    def __init__(
        self,
        simulator: Simulator,
        episode: Episode,
        protocol: TaskProtocol,
        wheel_model: WheelErrorModel | None = None,
        obstacles: ObstacleSet | None = None,
    ) -> None:
        self.episode, self.simulator, self.protocol = episode, simulator, protocol
        self.goal, self.wheel_model = np.array(episode.goal), wheel_model
        self.tick_poses = [np.array(episode.start)]  # one per controller tick
        self.wheel_poses: list[frames.PlanarPose] = [(0.0, 0.0, 0.0)]  # with a wheel model
        self.obstacles = obstacles
        self.tick_figures = [obstacles.figures] if obstacles else []
        self.contact_object: str | None = None  # the obstacles' kind, if they had the last contact
        self.poses = [self.pose]  # this and distances_m have one entry per step
        self.distances_m = [compute_start_distance_m(simulator, episode)]
        self.progress_m: list[float] = []  # on a route, this and cross_track_m are like `poses`
        self.cross_track_m: list[float] = []
        self.step_tick_indices = [0]  # of each of `poses` in `tick_poses`
        self.path_m, self.contacts = 0.0, 0
        self.collision_count = 0  # consecutive steps with a contact count as one collision
        self.is_in_contact = False  # in the last step
        self.outcome: str | None = None
        self.batch: RecordedBatch | None = None
        self.batch_index = 0

    @property
    def pose(self) -> np.ndarray:
        return self.tick_poses[-1]

    @property
    def odometry(self) -> np.ndarray:
        return self.get_odometry(0.0)

    def get_odometry(self, age_s: float) -> np.ndarray:
        tick = self._get_tick_index(age_s)
        if self.wheel_model:
            return np.array(frames.get_relative_pose(self.wheel_poses[0], self.wheel_poses[tick]))
        return frames.to_body(self.tick_poses[0], self.tick_poses[tick])

    def get_recent_poses(
        self, count: int, interval_s: float, age_s: float = 0.0
    ) -> list[np.ndarray]:
        """Return `count` poses `interval_s` apart, oldest first, padded with the start pose."""
        return [self.tick_poses[tick] for tick in self.get_recent_ticks(count, interval_s, age_s)]

    def get_recent_ticks(self, count: int, interval_s: float, age_s: float = 0.0) -> list[int]:
        """Return the indices of `get_recent_poses` in `tick_poses` and `tick_figures`."""
        return [self._get_tick_index(age_s + n * interval_s) for n in reversed(range(count))]

    def _get_tick_index(self, age_s: float) -> int:
        return max(len(self.tick_poses) - 1 - round(age_s / TICK_S), 0)

    def step(
        self,
        waypoints: np.ndarray,
        stop: bool = False,
        delay_s: float = 0.0,
        interval_s: float = STEP_S,
    ) -> None:
        """Apply one `StepCommand` to this episode alone. Invalid `waypoints` are an agent error."""
        if find_waypoint_error(np.asarray(waypoints)):
            waypoints = np.zeros((0, 3))
        batch = self.batch or RecordedBatch([self])
        batch.apply_commands({self.batch_index: StepCommand(waypoints, stop, delay_s, interval_s)})


class RecordedBatch(EpisodeBatch):
    """Runs the episodes of `histories` from their starts. They share a simulator and a protocol."""

    def __init__(self, histories: Sequence[EpisodeState]) -> None:
        simulator, protocol = histories[0].simulator, histories[0].protocol
        super().__init__(len(histories), simulator.robot, protocol)
        self.set_simulators([simulator])
        self._histories = histories
        for index, history in enumerate(histories):
            assert (history.simulator, history.protocol) == (simulator, protocol)
            assert history.batch is None, "the episode has already started"
            history.batch, history.batch_index = self, index
            distance_m = history.distances_m[0]
            self.start_episode(index, history.episode, 0, distance_m, history.wheel_model)
            if history.obstacles:
                self.obstacles[index] = history.obstacles
            self._record_progress(index)

    def _record_progress(self, index: int) -> None:
        if tracker := self.route_trackers.get(index):
            self._histories[index].progress_m.append(tracker.progress_m)
            self._histories[index].cross_track_m.append(tracker.cross_track_m)

    def apply_commands(self, commands: Mapping[int, StepCommand]) -> None:
        """Step the episodes that index `commands`, whose waypoints are valid or empty."""
        if not commands:
            return
        waypoints, stops, delays_s, intervals_s = zip(*commands.values())
        lengths = np.array(list(map(len, waypoints)))
        chunks = np.zeros((len(commands), lengths.max(), 3))
        for chunk, rows in zip(chunks, waypoints):
            chunk[: len(rows)] = rows
        durations_s = np.minimum(lengths * intervals_s, STEP_S)
        duration_ticks = np.maximum((durations_s / TICK_S + 1e-6).astype(np.int64), 1)
        delay_ticks = np.array([round(delay_s / TICK_S) for delay_s in delays_s])
        indices = np.array(list(commands))
        self.step(indices, chunks, lengths, np.array(stops, bool), duration_ticks, delay_ticks)

    @override
    def _end_ticks(self, indices: np.ndarray, tick_count: int) -> np.ndarray:
        for index, pose in zip(indices.tolist(), self.states["pose"][indices]):
            history = self._histories[index]
            history.tick_poses += [pose] * tick_count
            if history.wheel_model:
                history.wheel_poses.append(tuple(self.states["wheel_pose"][index].tolist()))
        driving = super()._end_ticks(indices, tick_count)
        for index in indices.tolist() if self.obstacles else ():
            history = self._histories[index]
            if obstacles := history.obstacles:
                history.tick_figures += [obstacles.figures] * tick_count
                was_hit = self.states["was_obstacle_contact"][index]
                history.contact_object = obstacles.kind if was_hit else None
        return driving

    @override
    def _end_steps(self, indices: np.ndarray) -> None:
        super()._end_steps(indices)
        fields = "distance_m", "path_m", "contact_count", "outcome"
        rows = zip(indices.tolist(), *(self.states[name][indices].tolist() for name in fields))
        for index, distance_m, path_m, contact_count, outcome in rows:
            history = self._histories[index]
            history.poses.append(history.pose)
            history.step_tick_indices.append(len(history.tick_poses) - 1)
            history.distances_m.append(distance_m)
            has_contact = contact_count > history.contacts
            history.collision_count += has_contact and not history.is_in_contact
            history.is_in_contact = has_contact
            history.path_m, history.contacts = path_m, contact_count
            history.outcome = OUTCOMES[outcome]
            self._record_progress(index)
