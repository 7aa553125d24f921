"""Make any image-goal agent follow a route, by giving it one of the route's images at a time."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Mapping

import numpy as np

from agents.core import messages
from agents.core.protocol import (
    Agent,
    AgentError,
    Decision,
    GoalQuery,
    Observation,
    Route,
    close_agent,
    find_waypoint_error,
)
from agents.core.subgoal_selection import SELECTIONS, SubgoalSelector, create_selector
from scenes.common.errors import require
from scenes.robot.frames import PlanarPose, get_relative_pose

_ESTIMATE_SELECTIONS = ("filter", "vint", "nomad")


@dataclass
class _RouteEpisode:
    route: Route
    selector: SubgoalSelector
    subgoal_index: int | None = None
    # The step and odometry of the agent's last reset, from which its observations count.
    first_step: int = 0
    origin: PlanarPose | None = None


class RouteFollower:
    """An Agent that takes a route. `agent` drives, and sees each subgoal as its goal image."""

    def __init__(self, agent: Agent, selection: str = "auto") -> None:
        """`selection` is one of SELECTIONS. `auto` is the best that `agent` supports."""
        spec = agent.spec
        if selection == "auto":
            default = "filter" if spec.can_estimate_goals else "features"
            selection = "oracle" if spec.privileged else spec.subgoal_selection or default
        require(
            selection in SELECTIONS,
            f"Unknown subgoal selection '{selection}'. Use any of: {' '.join(SELECTIONS)}.",
        )
        require(
            spec.can_estimate_goals or selection not in _ESTIMATE_SELECTIONS,
            f"{spec.name} has no estimate_goals, which --subgoal-selection {selection} needs. "
            "Use auto or features.",
        )
        self.agent = agent
        self.spec = replace(
            spec,
            fingerprint=f"{spec.fingerprint}-{selection}",
            can_stop=True,
            privileged=spec.privileged or selection == "oracle",
            needs_odometry=spec.needs_odometry or selection in ("filter", "features"),
            can_estimate_goals=False,
            can_change_goal=False,
            takes_route=True,
            subgoal_selection=selection,
        )
        self._seeds: dict[int, int] = {}
        self._episodes: dict[int, _RouteEpisode] = {}

    def reset(self, slot: int, seed: int) -> None:
        self._seeds[slot] = seed
        self._episodes.pop(slot, None)
        self.agent.reset(slot, seed)

    def act(self, batch: Mapping[int, Observation]) -> Mapping[int, Decision]:
        for slot in batch.keys() - self._episodes.keys():
            self._start_episode(slot, batch[slot].route)
        estimates = {}
        if self.spec.subgoal_selection in _ESTIMATE_SELECTIONS:
            queries = {slot: self._build_query(slot, batch[slot]) for slot in batch}
            estimates = messages.request_goal_estimates(self.agent, queries)
        observations = {}
        for slot, observation in batch.items():
            index = self._episodes[slot].selector.select_subgoal(observation, estimates.get(slot))
            observations[slot] = self._set_subgoal(slot, observation, index)
        replies = self.agent.act(observations)
        if not (isinstance(replies, Mapping) and batch.keys() <= replies.keys()):
            raise AgentError(f"act returned {replies!r:.80}, not a decision for each slot")
        return {slot: self._convert_decision(slot, replies[slot]) for slot in batch}

    def close(self) -> None:
        close_agent(self.agent)

    def _start_episode(self, slot: int, route: Route | None) -> None:
        if route is None or not len(route.images):
            raise AgentError("the first observation after a reset has no route images")
        selector = create_selector(self.spec.subgoal_selection, route, self.agent.spec)
        self._episodes[slot] = _RouteEpisode(route, selector)

    def _build_query(self, slot: int, observation: Observation) -> GoalQuery:
        episode = self._episodes[slot]
        candidates = {i: episode.route.images[i] for i in episode.selector.get_candidates()}
        return GoalQuery(self._convert_observation(episode, observation), candidates)

    def _set_subgoal(self, slot: int, observation: Observation, index: int) -> Observation:
        """Return the agent's observation, with the route's image `index` as its goal."""
        episode = self._episodes[slot]
        is_new_goal = episode.subgoal_index not in (None, index)
        episode.subgoal_index = index
        if is_new_goal and not self.agent.spec.can_change_goal:
            # It may have cached its goal, so each subgoal is a new episode to it.
            self.agent.reset(slot, self._seeds[slot] + observation.step)
            episode.first_step, is_new_goal = observation.step, False
            episode.origin = tuple(observation.odometry.tolist())
        return replace(self._convert_observation(episode, observation), is_new_goal=is_new_goal)

    def _convert_observation(self, episode: _RouteEpisode, observation: Observation) -> Observation:
        spec, odometry = self.agent.spec, observation.odometry
        if episode.origin:
            odometry = np.array(get_relative_pose(episode.origin, tuple(odometry.tolist())))
        return replace(
            observation,
            goal_image=episode.route.images[episode.subgoal_index or 0] if spec.history else None,
            goal_text=None,
            odometry=odometry,
            step=observation.step - episode.first_step,
            truth=observation.truth if spec.privileged else None,
            route=None,
        )

    def _convert_decision(self, slot: int, reply: object) -> Decision:
        """Return `reply` with its subgoal. It stops only at the end of the route."""
        episode = self._episodes[slot]
        decision = reply if isinstance(reply, Decision) else messages.decode_decision(reply)
        waypoints, stop = decision.waypoints, episode.selector.should_stop(bool(decision.stop))
        if decision.stop and find_waypoint_error(messages.decode_decision(decision).waypoints):
            waypoints = np.zeros((1, 3))  # an agent that stops need not return any
        return replace(
            decision, waypoints=waypoints, stop=stop, subgoal_index=episode.subgoal_index
        )
