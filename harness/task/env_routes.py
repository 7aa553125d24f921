"""The route task in the Gymnasium environments: the observation `goal` is the current subgoal."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from agents.core.protocol import AgentSpec, Observation, Route
from agents.core.subgoal_selection import SubgoalSelector, create_selector
from harness.task.episode_batch import EpisodeBatch
from harness.task.routes import RoutePath, compute_completion
from scenes.simulators.base import Simulator

ENV_SELECTIONS = ("features", "oracle")  # the others need an agent's estimates


@dataclass
class _RouteState:
    simulator: Simulator
    path: RoutePath
    selector: SubgoalSelector | None = None  # None if the subgoal is the oracle's
    subgoal_index: int = -1
    tick: int = -1  # of the last selection, which a repeated render must not advance


class EnvRoutes:
    def __init__(self, batch: EpisodeBatch, selection: str) -> None:
        self._batch, self._selection = batch, selection
        self._states: dict[int, _RouteState] = {}

    def start_episode(self, index: int, simulator: Simulator, path: RoutePath) -> None:
        self._states[index] = state = _RouteState(simulator, path)
        if self._selection != "oracle":
            route = self.render_route(index)
            state.selector = create_selector(self._selection, route, AgentSpec("", ""))

    def render_route(self, index: int) -> Route:
        state = self._states[index]
        return Route(state.simulator.render(state.path.node_poses), state.path.spacing_m)

    def select_subgoals(
        self, indices: np.ndarray, views: np.ndarray, odometry: np.ndarray
    ) -> dict[int, np.ndarray]:
        """Return the pose of the subgoal of each episode of `indices` whose subgoal changed."""
        poses = {}
        for row, index in enumerate(indices.tolist()):
            state, tick = self._states[index], int(self._batch.states["tick"][index])
            if tick == state.tick:
                continue
            subgoal_index = self._batch.route_trackers[index].subgoal_index
            if state.selector:
                observation = Observation(views[row][None], None, odometry[row], tick)
                subgoal_index = state.selector.select_subgoal(observation, None)
            if subgoal_index != state.subgoal_index:
                poses[index] = state.path.node_poses[subgoal_index]
            state.subgoal_index, state.tick = subgoal_index, tick
        return poses

    def build_infos(self, is_success: np.ndarray) -> dict[str, Any]:
        states = [self._states[index] for index in range(len(is_success))]
        trackers = [self._batch.route_trackers[index] for index in range(len(states))]
        lengths_m = np.array([state.path.length_m for state in states])
        progress_m = np.array([tracker.progress_m for tracker in trackers])
        return {
            "route_m": lengths_m,
            "completion": compute_completion(is_success, progress_m, lengths_m),
            "cross_track_m": np.array([tracker.cross_track_m for tracker in trackers]),
            "subgoal_index": np.array([state.subgoal_index for state in states]),
            "privileged_subgoals": np.full(len(states), self._selection == "oracle"),
        }
