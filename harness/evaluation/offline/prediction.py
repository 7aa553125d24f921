"""Predict a path from a recorded frame, chaining agent queries until it reaches the horizon."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from agents.core.protocol import Agent, AgentSpec, Decision, Observation
from harness.evaluation.offline.sampling import OfflineEpisode
from harness.rollout.loop import validate_decision
from harness.task.episodes import derive_seed
from policies.datasets import Trajectory
from scenes.robot.frames import PlanarPose, compose_poses, get_relative_pose, to_body, wrap_angle
from scenes.robot.images import resize_image


@dataclass(frozen=True)
class PredictionConfig:
    """The prediction task of every episode. `horizon` and `goal_offset` are in recorded frames."""

    horizon: int
    goal_offset: int
    step_s: float
    chain: str  # the source of views for later queries: imagined or recorded
    seed: int


def interval_to_frames(interval_s: float, spec: AgentSpec, step_s: float) -> float:
    """Return `interval_s` in frames of `step_s`, rounded to an integer or its reciprocal.

    Training resamples by the same rule. A `spec` in waypoint units takes one step per frame.
    """
    if spec.waypoint_spacing_m is not None:
        return 1.0
    ratio = round(interval_s / step_s, 6)
    return float(round(ratio)) if ratio >= 1 else 1 / round(1 / ratio)


@dataclass
class ChainedPrediction:
    """One episode's predictions. The constructor decodes every recorded view a query can need."""

    episode: OfflineEpisode
    trajectory: Trajectory
    spec: AgentSpec
    config: PredictionConfig

    def __post_init__(self) -> None:
        self.reset()
        self._recorded_views: dict[int, np.ndarray] = {}
        self._goal = self.get_recorded_view(self.config.goal_offset)
        self.get_recorded_view(self.config.horizon)
        history_frames = math.ceil(max(self.spec.history - 1, 0) * self._get_history_stride())
        last_frame = self.config.horizon if self.config.chain == "recorded" else 0
        for time in range(-history_frames, last_frame + 1):
            self.get_recorded_view(time)

    def reset(self) -> None:
        self.times, self.query_count = [0.0], 0
        self.poses: list[PlanarPose] = [(0.0, 0.0, 0.0)]
        self.predicted_views: dict[float, np.ndarray] = {}

    def get_recorded_view(self, time: float) -> np.ndarray:
        """Return the view `time` frames after the start, clamped to the trajectory."""
        frame = min(max(self.episode.frame + round(time), 0), len(self.trajectory) - 1)
        if frame not in self._recorded_views:
            self._recorded_views[frame] = self.trajectory.view(frame)
        return self._recorded_views[frame]

    @property
    def done(self) -> bool:
        return self.times[-1] > self.config.horizon - 1e-6

    def build_observation(self, wants_views: bool = True) -> Observation:
        spec, now, poses = self.spec, self.times[-1], self.trajectory.poses
        stride = self._get_history_stride()
        views = [self._get_view(now - age * stride) for age in reversed(range(spec.history))]
        forward_m, left_m, yaw = self.poses[-1]
        odometry = np.array([forward_m, left_m, wrap_angle(yaw)])
        if self.config.chain == "recorded":
            odometry = to_body(poses[self.episode.frame], poses[self.episode.frame + round(now)])
        return Observation(
            np.array(views, np.uint8).reshape(-1, *self._goal.shape),
            self._goal if spec.history else None,
            odometry,
            self.query_count,
            wants_views,
            goal_text=self.trajectory.goal_text,
        )

    def add_decision(self, decision: Decision) -> None:
        self.query_count += 1
        views = decision.predicted_views
        stride = interval_to_frames(self.spec.waypoint_interval_s, self.spec, self.config.step_s)
        for increment in decision.waypoints.tolist():
            self.times.append(len(self.times) * stride)
            self.poses.append(compose_poses(self.poses[-1], increment))
        if views is not None:
            end_times = self.times[: -len(decision.waypoints) - 1 : -1]
            self.predicted_views.update(zip(end_times, views[::-1]))

    def interpolate_path(self) -> np.ndarray:
        """Return (horizon, 3) poses, one per recorded frame, linear between waypoints."""
        frames = np.arange(1, self.config.horizon + 1)
        return np.column_stack([np.interp(frames, self.times, row) for row in zip(*self.poses)])

    def select_scored_view(self) -> tuple[int, np.ndarray] | None:
        """Return the frame offset and predicted view nearest the horizon that has ground truth."""
        remaining_frames = len(self.trajectory) - self.episode.frame
        times = [
            t
            for t in self.predicted_views
            if t < remaining_frames - 0.5 and math.isclose(t, round(t))
        ]
        time = min(times, key=lambda time: abs(time - self.config.horizon), default=None)
        return None if time is None else (round(time), self.predicted_views[time])

    def get_chain_mode(self) -> str:
        if self.query_count < 2 or not self.spec.history:
            return "no"
        repeats_view = self.config.chain == "imagined" and not self.predicted_views
        return "same view" if repeats_view else self.config.chain

    def _get_history_stride(self) -> float:
        return interval_to_frames(self.spec.history_interval_s, self.spec, self.config.step_s)

    def _get_view(self, time: float) -> np.ndarray:
        if time <= 0 or self.config.chain == "recorded":
            return self.get_recorded_view(time)
        nearest = min([0.0, *self.predicted_views], key=lambda view_time: abs(view_time - time))
        view = self.predicted_views[nearest] if nearest else self.get_recorded_view(0)
        return resize_image(view, len(self._goal)) if nearest else view


class GroundTruthAgent:
    """The offline oracle. Recordings have no map, so it replays the recorded motion."""

    def __init__(self, step_s: float) -> None:
        self.episodes: Sequence[OfflineEpisode] = ()  # by slot
        self.spec = AgentSpec(
            "the recorded path",
            "recording",
            history=0,
            privileged=True,
            training_domains=(),
            waypoint_interval_s=step_s,
        )

    def reset(self, slot: int, seed: int) -> None:
        pass

    def act(self, batch: Mapping[int, Observation]) -> Mapping[int, Decision]:
        paths = {slot: [(0.0, 0.0, 0.0), *self.episodes[slot].path] for slot in batch}
        return {
            slot: Decision(np.array([*map(get_relative_pose, path, path[1:])]))
            for slot, path in paths.items()
        }


def run_predictions(agent: Agent, predictions: list[ChainedPrediction]) -> None:
    """Reset `predictions`, and query `agent` in batches until each reaches its horizon."""
    if isinstance(agent, GroundTruthAgent):
        agent.episodes = [prediction.episode for prediction in predictions]
    for slot, prediction in enumerate(predictions):
        seed = derive_seed(prediction.config.seed, prediction.episode.episode_id, "agent")
        prediction.reset()
        agent.reset(slot, seed)
    while active := {slot: p for slot, p in enumerate(predictions) if not p.done}:
        decisions = agent.act({slot: p.build_observation() for slot, p in active.items()})
        for slot, prediction in active.items():
            prediction.add_decision(validate_decision(decisions[slot], agent_stops=False))
