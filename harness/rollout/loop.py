"""The episode loop, shared by data generation, evaluation and DAgger."""

import functools
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from agents.core.messages import decode_decision
from agents.core.protocol import (
    Agent,
    AgentError,
    AgentSpec,
    Decision,
    GroundTruth,
    Observation,
    RemoteDecision,
    Route,
    find_waypoint_error,
)
from harness.task.episode_state import EpisodeState, RecordedBatch, StepCommand
from harness.task.episodes import Episode, derive_seed
from harness.task.protocols import TaskProtocol
from harness.task.query_latency import LatencyModel
from harness.task.routes import RouteTracker
from harness.task.stress import NO_STRESS, Stress
from scenes.obstacles.figures import stack_figures
from scenes.simulators.base import Simulator

_NO_WAYPOINTS = np.zeros((0, 3))
_MAX_ERROR_LENGTH = 500
_WARM_UP_SLOTS = 8  # at most the idle slots whose goal encodings an agent keeps


@dataclass
class Rollout:
    """One episode of an agent with `spec`, and the record of its queries."""

    simulator: Simulator
    spec: AgentSpec
    episode: Episode
    protocol: TaskProtocol
    seed: int  # of the job
    wants_views: bool = False
    stress: Stress = NO_STRESS
    latency_model: LatencyModel | None = None  # None if time pauses during inference
    wrong_goal: Episode | None = None  # provides the agent's goal in a control
    # One entry per query. Query i is at pose i, unless a long inference latency adds poses.
    decisions: list[Decision] = field(default_factory=list)
    query_pose_indices: list[int] = field(default_factory=list)
    delays_s: list[float] = field(default_factory=list)
    query_durations_s: list[float] = field(default_factory=list)  # wall time of the whole batch
    latency_ms: float | None = None
    error: str | None = None

    def __post_init__(self) -> None:
        simulator, stress = self.simulator, self.stress
        self.episode = episode = stress.perturb_episode(simulator, self.episode)
        wheel_seed = derive_seed(self.seed, episode.episode_id, "wheels")
        wheel_model = stress.create_wheel_model(simulator.robot, wheel_seed)
        obstacles = stress.create_obstacles(simulator.scene, episode, self.seed)
        self.state = EpisodeState(simulator, episode, self.protocol, wheel_model, obstacles)
        self.agent_seed = derive_seed(self.seed, episode.episode_id, "agent")
        self._target = target = stress.perturb_episode(simulator, self.wrong_goal or episode)
        self.goal_image = (
            stress.render_goal_image(simulator, target, obstacles) if self.spec.history else None
        )
        self._tracker = None  # selects the subgoal of a privileged agent
        if target.route and self.spec.privileged:
            self._tracker = RouteTracker(target.route, simulator.scene.navmesh, episode.start)

    def build_observation(
        self, wants_views: bool = False, views: np.ndarray | None = None
    ) -> Observation:
        """Return the current observation. `views` are this episode's from `render_views`."""
        state, spec, age_s, truth = self.state, self.spec, self.stress.latency_s, None
        views = render_views([self])[0] if views is None else views
        if spec.privileged:
            pose = state.get_recent_poses(1, 0.0, age_s)[0].copy()
            truth = GroundTruth(self.simulator.scene.navmesh, pose, np.array(self._target.goal))
            if obstacles := state.obstacles:
                truth = replace(truth, obstacles=obstacles.figures.copy())
            if self._tracker and (path := self._target.route):
                self._tracker.update_position(pose)
                index = self._tracker.subgoal_index
                if obstacles:
                    index = obstacles.select_subgoal(path.node_poses, index, pose)
                truth = replace(truth, goal=path.node_poses[index], subgoal_index=index)
        odometry, step = state.get_odometry(age_s), len(self.decisions)
        text, route = self._target.goal_text, None if step else self._route
        return Observation(views, self.goal_image, odometry, step, wants_views, truth, text, route)

    @functools.cached_property
    def _route(self) -> Route | None:
        if not (self.spec.takes_route and (path := self._target.route)):
            return None
        images = np.zeros((len(path.node_poses), 0, 0, 3), np.uint8)  # for a blind agent
        if self.spec.history:
            images = self.render_route_images(path.node_poses)
        return Route(images, path.spacing_m)

    def render_route_images(self, poses: np.ndarray) -> np.ndarray:
        """Return the images that the demonstration recorded at `poses`."""
        return self.stress.render_route_images(self.simulator, poses, self.state.obstacles)

    def get_last_subgoal(self) -> np.ndarray | None:
        """Return the pose of the route image towards which the agent last drove, if it said."""
        path, index = (
            self._target.route,
            self.decisions[-1].subgoal_index if self.decisions else None,
        )
        if path and index is not None and 0 <= index < len(path.node_poses):
            return path.node_poses[index]
        return None

    def record_decision(self, decision: Decision, delay_s: float, interval_s: float) -> StepCommand:
        """Record `decision`, and return the command that executes it."""
        self.decisions.append(decision)
        self.query_pose_indices.append(len(self.state.poses) - 1)
        self.delays_s.append(delay_s)
        return StepCommand(decision.waypoints, decision.stop, delay_s, interval_s)

    def apply_decision(self, decision: Decision, delay_s: float, interval_s: float) -> None:
        self.state.step(*self.record_decision(decision, delay_s, interval_s))

    def record_error(self, reason: object) -> None:
        """End the episode at the current pose, with the outcome agent_error."""
        line = " ".join(str(reason).split())[:_MAX_ERROR_LENGTH]
        self.error = line.encode(errors="replace").decode()
        self.apply_decision(Decision(_NO_WAYPOINTS), 0.0, 0.0)


def render_views(rollouts: Sequence[Rollout]) -> list[np.ndarray]:
    """Return the view history of each of `rollouts`, rendered in one call."""
    simulator, spec, stress = rollouts[0].simulator, rollouts[0].spec, rollouts[0].stress
    history = spec.history, spec.history_interval_s, stress.latency_s
    poses = np.array([rollout.state.get_recent_poses(*history) for rollout in rollouts])
    states = [rollout.state for rollout in rollouts if rollout.state.obstacles]
    frames = [state.tick_figures[t] for state in states for t in state.get_recent_ticks(*history)]
    views = stress.render_views(
        simulator, poses.reshape(-1, 4), stack_figures(frames) if frames else None
    )
    return list(views.reshape(len(rollouts), spec.history, *views.shape[1:]))


def run_episodes(
    simulator: Simulator,
    agent: Agent,
    episodes: Sequence[Episode],
    protocol: TaskProtocol,
    seed: int,
    *,
    predicted_view_episodes: int = 0,
    measure_latency: bool = False,
    stress: Stress = NO_STRESS,
    latency_model: LatencyModel | None = None,
) -> list[Rollout]:
    """Run `episodes` of one scene as a batch, and return their rollouts.

    The first `predicted_view_episodes` request predicted views. An invalid decision ends only its
    episode. The agent's exceptions propagate.
    """
    create_rollout = functools.partial(Rollout, simulator, agent.spec, latency_model=latency_model)
    rollouts = [
        create_rollout(episode, protocol, seed, slot < predicted_view_episodes, stress)
        for slot, episode in enumerate(episodes)
    ]
    run_rollouts(agent, rollouts, measure_latency)
    return rollouts


def run_rollouts(agent: Agent, rollouts: Sequence[Rollout], measure_latency: bool = False) -> None:
    """Run `rollouts`, which differ only in their episodes and goals, from start to end."""
    if not rollouts:
        return
    episode_batch = RecordedBatch([rollout.state for rollout in rollouts])
    if measure_latency:
        # Slot 0 is alone, so that the agent has run at batch size 1 before any timed query.
        others = itertools.batched(range(1, len(rollouts)), _WARM_UP_SLOTS, strict=False)
        for slots in [(0,), *others]:
            group = {slot: rollouts[slot] for slot in slots}
            for slot, latency_ms in zip(slots, _measure_latencies_ms(agent, group)):
                rollouts[slot].latency_ms = latency_ms
    for slot, rollout in enumerate(rollouts):
        agent.reset(slot, rollout.agent_seed)
    while active := {slot: r for slot, r in enumerate(rollouts) if not r.state.outcome}:
        views = dict(zip(active, render_views(list(active.values()))))
        batch = {
            slot: r.build_observation(r.wants_views, views[slot]) for slot, r in active.items()
        }
        replies, query_s = _run_timed_query(agent, batch)
        commands, interval_s = {}, agent.spec.waypoint_interval_s
        for slot, rollout in active.items():
            rollout.query_durations_s.append(query_s)
            try:
                decision = validate_decision(replies[slot], rollout.protocol.agent_stops)
            except AgentError as error:
                rollout.record_error(error)
                continue
            episode, step, delay_s = rollout.episode, len(rollout.decisions), 0.0
            if model := rollout.latency_model:
                delay_s = model.get_delay_s(episode.scene, episode.episode_id, step, query_s)
            commands[slot] = rollout.record_decision(decision, delay_s, interval_s)
        episode_batch.apply_commands(commands)


def measure_latency_ms(agent: Agent, slot: int, rollout: Rollout) -> float:
    """Return the duration of a query at batch size 1, as on a robot, after one warm-up query."""
    return _measure_latencies_ms(agent, {slot: rollout})[0]


def _measure_latencies_ms(agent: Agent, rollouts: Mapping[int, Rollout]) -> list[float]:
    """Return `measure_latency_ms` for each slot of `rollouts`, which share the warm-up query."""
    batch = {slot: rollout.build_observation() for slot, rollout in rollouts.items()}
    for slot, rollout in rollouts.items():
        agent.reset(slot, rollout.agent_seed)
    agent.act(batch)
    return [_run_timed_query(agent, {slot: batch[slot]})[1] * 1000 for slot in batch]


def _run_timed_query(
    agent: Agent, batch: Mapping[int, Observation]
) -> tuple[Mapping[int, Decision], float]:
    """Return the replies and the wall time in seconds, excluding time in a server's queue."""
    start_s = time.perf_counter()
    replies = agent.act(batch)
    elapsed_s = time.perf_counter() - start_s
    queue_s = sum(reply.queue_s for reply in replies.values() if isinstance(reply, RemoteDecision))
    return replies, max(elapsed_s - queue_s, 0.0)


def validate_decision(reply: object, agent_stops: bool) -> Decision:
    """Return a copy of `reply` that is safe to execute and store, or raise AgentError."""
    try:
        decision = decode_decision(reply)
    except AgentError:
        raise
    except Exception as error:  # such as a list of tensors that need gradients
        raise AgentError(f"its decision is not numeric ({error})") from error
    waypoints = decision.waypoints
    if problem := find_waypoint_error(waypoints):
        if not (decision.stop and agent_stops):
            raise AgentError(f"its waypoints {problem}")
        waypoints = _NO_WAYPOINTS  # a robot that stops needs none
    if decision.value is not None and not math.isfinite(decision.value):
        raise AgentError(f"its value is {decision.value}")
    views = _copy_valid_views(decision.predicted_views)
    if type(reply) is Decision or not isinstance(reply, Decision):
        return Decision(waypoints, decision.stop, decision.value, views, decision.subgoal_index)
    fields = {**vars(decision), "waypoints": waypoints, "predicted_views": views}
    return replace(reply, **fields)  # a subclass, such as the expert's, keeps its extra fields


def _copy_valid_views(views: object) -> np.ndarray | None:
    """Return None for invalid `views`: few episodes request them, so they must not fail one."""
    if isinstance(views, np.ndarray) and views.dtype == np.uint8 and views.shape[3:] == (3,):
        return views.copy() if views.size else None
    return None
