"""Detect common errors in an agent: shapes, units, axes, leaked state and an unused goal."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import scenes
from agents.core.protocol import Agent, AgentSpec, Decision, GroundTruth, Observation, close_agent
from agents.names import format_agent_label
from agents.plugins import adapt_agent, describe_exception
from agents.registry import AgentConfig
from harness.evaluation.closed_loop.goal_probe import is_goal_sensitive
from harness.task.episodes import Episode, EpisodeSampler
from scenes.common.errors import UserError, require
from scenes.houses.house import get_house_file
from scenes.robot.frames import compose_poses, compute_heading, to_body, to_world
from scenes.robot.profiles import Robot
from scenes.robot_file import load_robot
from scenes.simulators.base import Simulator

_PAIR_COUNT = 20
_GOAL_BEARING_RAD = math.radians(25)
_SIGNIFICANCE_LEVEL = 0.002  # the probability of reporting a random agent as mirrored
_MAX_SPEED_RATIO = 3.0  # times the robot's speed
_TOLERANCE = 2e-3  # metres or radians; batching changes floating-point results slightly
_MIN_MOTION_M, _MIN_TURN_RAD = 0.02, 0.02


class AgentCheckError(UserError):
    """The agent violates the protocol. The message lists each violation and its remedy."""


def check_agent(agent: Any, robot: Robot | str = "diablo") -> str:
    """Return a one-line summary of how `agent` steered, or raise AgentCheckError.

    `agent` is any value of --agent, an AgentConfig, a class, or an instance.
    """
    robot = load_robot(robot) if isinstance(robot, str) else robot
    agent = AgentConfig(agent, robot) if isinstance(agent, str) else agent
    instance = agent.create_agent() if isinstance(agent, AgentConfig) else adapt_agent(agent)
    name = agent.name if isinstance(agent, AgentConfig) else instance.spec.name
    label = format_agent_label(name, instance.spec.name)
    try:
        with scenes.open_simulator(get_house_file("dev", 0), "embedded", robot) as simulator:
            return _run_checks(instance, label, simulator)
    finally:
        if isinstance(agent, (AgentConfig, type)):
            close_agent(instance)


def _run_checks(agent: Agent, label: str, simulator: Simulator) -> str:
    require(
        not agent.spec.takes_route,
        f"{label} takes a whole route, and these checks give one goal image. "
        "Run python -m harness.closed_loop --task route --episodes 3 instead.",
    )
    robot, sampler = simulator.robot, EpisodeSampler(simulator.scene, "check")
    samples = (sampler.sample("ahead", 0, index) for index in range(_PAIR_COUNT))
    episodes = list(filter(None, samples))
    require(len(episodes) >= 2, "This robot does not fit the checker's house. Drop --robot.")
    pairs, sequences = _render_probes(agent.spec, simulator, episodes)
    try:
        probes = itertools.chain.from_iterable(pairs)
        chunks = [_replay_sequences(agent, [[probe]])[0][0] for probe in probes]
        problems = list(_find_state_leaks(agent, sequences))
        uses_goal = is_goal_sensitive(simulator, agent, episodes, _TOLERANCE)
    except AgentCheckError:
        raise
    except Exception as error:
        raise AgentCheckError(f"{label} failed. {describe_exception(error)}") from error
    problems += [*_find_unit_errors(chunks, agent.spec, robot), *_find_axis_errors(chunks)]
    offsets = np.array(list(map(_measure_left_offset, chunks)))
    differences = offsets[::2] - offsets[1::2]  # with the goal on the left, minus on the right
    towards, away = int((differences > 1e-4).sum()), int((differences < -1e-4).sum())
    if _is_significant(away, towards):
        problems.append(
            f"It is mirrored: it steered away from the goal in {away} of {len(pairs)} pairs of "
            "views. dy and dyaw are positive to the left."
        )
    is_blind = not (agent.spec.history or agent.spec.privileged)
    if not (uses_goal or is_blind):
        problems.append(
            "It ignores its goal: given the same views with another goal, it returned the same "
            "waypoints at every step. Use observation.goal_image or goal_text."
        )
    if problems:
        raise AgentCheckError("\n- ".join([f"{label} breaks the contract:", *problems]))
    if not uses_goal:
        return f"{label} ignores its goal: it declares history = 0, so it is blind."
    steering = f"it steered towards the goal in {towards} of {len(pairs)} pairs of views"
    caveat = "" if _is_significant(towards, away) else ", too few to rule out mirrored axes"
    return f"{label} passed: {steering}{caveat}."


def _render_probes(
    spec: AgentSpec, simulator: Simulator, episodes: Sequence[Episode]
) -> tuple[list[Any], list[Any]]:
    """Return observation pairs with the goal on the left and right, and two short sequences."""

    def render_observation(start: np.ndarray, episode: Episode, step: int = 0) -> Observation:
        pose, goal = to_world(start, (0.1 * step, 0, 0)), np.array(episode.goal)
        view, goal_image = simulator.render([pose, goal])
        truth = GroundTruth(simulator.scene.navmesh, pose, goal) if spec.privileged else None
        views = np.repeat(view[None], spec.history, 0)
        goal_input = goal_image if spec.history else None
        odometry = to_body(start, pose)
        return Observation(views, goal_input, odometry, step, step == 1, truth, episode.goal_text)

    pairs: list[list[Observation]] = []
    sequences: list[list[Observation]] = []
    for episode in episodes:
        goal_yaw = compute_heading(np.array(episode.start), np.array(episode.goal))
        starts = [np.array([*episode.start[:3], goal_yaw + k * _GOAL_BEARING_RAD]) for k in (-1, 1)]
        pairs.append([render_observation(start, episode) for start in starts])
        if len(sequences) < 2:
            start = starts[len(sequences)]
            sequences.append([render_observation(start, episode, step) for step in range(3)])
    return pairs, sequences


def _replay_sequences(agent: Agent, sequences: list[list[Observation]]) -> list[list[np.ndarray]]:
    """Return the chunks for `sequences`, run as one batch. Inputs are copied against mutation."""
    for slot in range(len(sequences)):
        agent.reset(slot, 7)
    chunks: list[list[np.ndarray]] = [[] for _ in sequences]
    for step in zip(*sequences):
        decisions = agent.act(dict(enumerate(map(_copy_observation, step))))
        for slot, slot_chunks in enumerate(chunks):
            if problem := _find_decision_error(decisions[slot], agent.spec):
                raise AgentCheckError(f"{agent.spec.name} returned {problem}.")
            slot_chunks.append(np.array(decisions[slot].waypoints, np.float64))
    return chunks


def _find_decision_error(decision: Decision, spec: AgentSpec) -> str | None:
    chunk, views = np.array(decision.waypoints, np.float64), decision.predicted_views
    if chunk.ndim != 2 or chunk.shape[1] != 3 or not len(chunk):
        return f"waypoints of shape {chunk.shape}. Give (H, 3) rows of dx m, dy m and dyaw rad"
    if not np.isfinite([*chunk.flat, decision.value or 0]).all():
        return "NaN or infinity"
    if decision.stop and not spec.can_stop:
        return "stop. Declare can_stop = True"
    if views is None or (np.shape(views)[3:] == (3,) and getattr(views, "dtype", 0) == np.uint8):
        return None
    return "invalid predicted_views. Give them as (K, h, w, 3) uint8"


def _copy_observation(observation: Observation) -> Observation:
    goal = None if observation.goal_image is None else observation.goal_image.copy()
    return replace(observation, views=observation.views.copy(), goal_image=goal)


def _find_state_leaks(agent: Agent, sequences: list[Any]) -> Iterator[str]:
    def is_equal(expected: list[np.ndarray], actual: list[np.ndarray]) -> bool:
        pairs = zip(expected, actual)
        return all(a.shape == b.shape and np.allclose(a, b, atol=_TOLERANCE) for a, b in pairs)

    replay = functools.partial(_replay_sequences, agent)
    first, other, repeated = (replay([sequences[index]])[0] for index in (0, 1, 0))
    if not is_equal(first, repeated):
        yield (
            "It acted differently on the same episode and seed after another episode. Clear all "
            "state in reset, and sample all noise from the seed that reset is given."
        )
    elif agent.spec.batched and not all(map(is_equal, replay(sequences), (first, other))):
        yield "It acted differently in a batch with another episode. Keep all state by slot."


def _find_unit_errors(chunks: list[np.ndarray], spec: AgentSpec, robot: Robot) -> Iterator[str]:
    rows = np.concatenate(chunks)
    lengths = [np.hypot(chunk[:, 0], chunk[:, 1]) for chunk in chunks]
    growing = [(np.diff(row) > 0.5 * row[0]).all() for row in lengths if len(row) > 2]
    typical_m = np.percentile(np.concatenate(lengths), 75)
    if growing and np.mean(growing) > 0.8:
        yield "Each waypoint is longer than the last, as positions are. Give increments."
    elif typical_m > _MAX_SPEED_RATIO * robot.max_speed_m_s * spec.waypoint_interval_s:
        yield (
            f"Its waypoints are {typical_m:.3g} m apart, and the robot covers "
            f"{robot.max_speed_m_s * spec.waypoint_interval_s:.3g} m between two. Give metres, not "
            "waypoint units or centimetres, or declare a longer waypoint_interval_s."
        )
    if np.abs(rows[:, 2]).max() > math.pi + _TOLERANCE:
        yield f"It turned by {np.abs(rows[:, 2]).max():.3g} in one waypoint. Give radians."


def _find_axis_errors(chunks: list[np.ndarray]) -> Iterator[str]:
    rows = np.concatenate(chunks)
    dx, dy, dyaw = rows[np.hypot(rows[:, 0], rows[:, 1]) > _MIN_MOTION_M].T
    if len(dx) < _PAIR_COUNT:
        return
    curving = (dx > 0) & (np.abs(dyaw) > _MIN_TURN_RAD) & (np.abs(dy) > 1e-4)
    if np.mean(np.abs(dy) > np.abs(dx)) > 0.8:
        yield "It moves sideways. The first column is forward, and the second is to the left."
    elif np.mean(dx < 0) > 0.8:
        yield "It drives backwards. dx is positive forward."
    elif curving.sum() >= _PAIR_COUNT and np.mean(dy[curving] * dyaw[curving] < 0) > 0.8:
        yield "It moves one way as it turns the other. dy and dyaw are positive to the left."


def _measure_left_offset(chunk: np.ndarray) -> float:
    """Return the leftward offset in metres plus the yaw in radians at the end of `chunk`."""
    _, left_m, yaw_rad = functools.reduce(compose_poses, chunk.tolist(), (0.0, 0.0, 0.0))
    return left_m + yaw_rad


def _is_significant(count: int, opposite_count: int) -> bool:
    total = count + opposite_count
    p_value = sum(math.comb(total, k) for k in range(count, total + 1)) / 2**total
    return p_value < _SIGNIFICANCE_LEVEL
