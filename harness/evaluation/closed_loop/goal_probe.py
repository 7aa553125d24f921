"""Test whether an agent's decisions depend on its goal."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from agents.core.protocol import Agent, Decision
from harness.rollout import loop
from harness.task.episodes import Episode
from harness.task.protocols import make_protocol
from scenes.simulators.base import Simulator

_EPISODE_COUNT = 3
_MAX_STEPS = 24  # enough to turn a full circle before driving
_PROTOCOL = make_protocol("habitat", sliding=True)  # so that contact does not end an episode


def is_goal_sensitive(
    simulator: Simulator, agent: Agent, episodes: Sequence[Episode], tolerance: float
) -> bool:
    """Return whether another goal changes a stop, or a waypoint by over `tolerance` (m or rad).

    Both goals get the same seed, so the observations are identical until the decisions differ.
    """
    for step_count in (1, _MAX_STEPS):  # most agents respond at once, and a query can be slow
        for episode in episodes[:_EPISODE_COUNT]:
            text, goal = episode.goal_text, episode.goal[:3]  # prefer another text, then distance
            other = max(episodes, key=lambda e: (e.goal_text != text, math.dist(e.goal[:3], goal)))
            expected = list(_iterate_decisions(simulator, agent, episode, episode, step_count))
            actual = _iterate_decisions(simulator, agent, episode, other, step_count)
            for first, second in zip(expected, actual):
                if (first.stop, first.waypoints.shape) != (second.stop, second.waypoints.shape):
                    return True
                if not np.allclose(first.waypoints, second.waypoints, atol=tolerance):
                    return True
    return False


def _iterate_decisions(
    simulator: Simulator, agent: Agent, episode: Episode, goal_episode: Episode, step_count: int
) -> Iterator[Decision]:
    """Yield up to `step_count` decisions in `episode`, given the goal of `goal_episode`."""
    rollout = loop.Rollout(simulator, agent.spec, episode, _PROTOCOL, 0, wrong_goal=goal_episode)
    agent.reset(0, rollout.agent_seed)
    while len(rollout.decisions) < step_count and not rollout.state.outcome:
        reply = agent.act({0: rollout.build_observation()})[0]
        decision = loop.validate_decision(reply, agent_stops=True)
        rollout.apply_decision(decision, 0.0, agent.spec.waypoint_interval_s)
        yield decision
