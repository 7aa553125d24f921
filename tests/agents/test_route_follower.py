from dataclasses import replace

import numpy as np
import pytest

from agents import plugins
from agents.core.client import RemoteAgent
from agents.core.protocol import (
    AgentError,
    AgentSpec,
    Decision,
    GoalEstimates,
    GroundTruth,
    Observation,
    Route,
)
from agents.core.route_follower import RouteFollower
from agents.core.subgoal_selection import create_selector
from scenes.common.errors import UserError

SPACING_M, STEP_M, NODE_COUNT = 0.5, 0.25, 25
LENGTH_M = SPACING_M * (NODE_COUNT - 1)
ROUTE = Route(np.arange(NODE_COUNT, dtype=np.uint8).repeat(3).reshape(-1, 1, 1, 3), SPACING_M)


def encode_position(position_m):
    return np.full((1, 1, 1, 3), round(position_m / STEP_M), np.uint8)


class RecordingAgent:
    """Stores its observations, and reports the goal image that it had at its last reset."""

    def reset(self):
        self.observations = []

    def act(self, observation):
        self.observations.append(observation)
        return [[float(self.observations[0].goal_image[0, 0, 0]), 0, 0]]


class CorridorAgent(RecordingAgent):
    """Decodes its position from the view. `alias_steps` report the last candidate as nearest."""

    alias_steps = ()

    def estimate_goals(self, query):
        position_m = query.observation.views[-1, 0, 0, 0] * STEP_M
        nodes_m = np.array([image[0, 0, 0] * SPACING_M for image in query.candidates.values()])
        if round(position_m / STEP_M) in self.alias_steps:
            position_m = nodes_m[-1]
        return np.abs(nodes_m - position_m)


def drive_corridor(follower, route=ROUTE, render_view=encode_position):
    """Return the positions and decisions of a drive along the whole route."""
    positions_m = np.arange(0, LENGTH_M + STEP_M / 2, STEP_M)
    follower.reset(0, 7)
    decisions = []
    for step, position_m in enumerate(positions_m):
        observation = Observation(
            render_view(position_m), route.images[-1], np.array([position_m, 0, 0]), step
        )
        decisions.append(follower.act({0: replace(observation, route=None if step else route)})[0])
    return positions_m, decisions


def assert_subgoals_ahead(positions_m, decisions):
    subgoals_m = np.array([decision.subgoal_index for decision in decisions]) * SPACING_M
    assert (subgoals_m >= np.minimum(positions_m + 0.4, LENGTH_M)).all()
    assert (subgoals_m <= positions_m + 3).all()
    stops = np.array([decision.stop for decision in decisions])
    assert stops[-1] and not stops[positions_m < LENGTH_M - 1].any()


def test_filter_selects_subgoals_ahead_despite_aliased_views():
    agent = CorridorAgent()
    agent.alias_steps = (10, 20, 21)
    follower = RouteFollower(plugins.adapt_agent(agent))
    assert follower.spec.subgoal_selection == "filter" and not follower.spec.privileged
    assert_subgoals_ahead(*drive_corridor(follower))


def test_agent_that_caches_its_goal_starts_an_episode_for_each_subgoal():
    agent = CorridorAgent()
    _, decisions = drive_corridor(RouteFollower(plugins.adapt_agent(agent)))
    assert [d.waypoints[0, 0] for d in decisions] == [d.subgoal_index for d in decisions]
    assert [o.step for o in agent.observations] == list(range(len(agent.observations)))
    assert agent.observations[1].odometry == pytest.approx([STEP_M, 0, 0])
    assert not any(o.is_new_goal or o.route or o.truth for o in agent.observations)


def test_agent_with_a_memory_is_told_of_each_new_goal_and_never_reset():
    agent = CorridorAgent()
    agent.can_change_goal = True
    positions_m, decisions = drive_corridor(RouteFollower(plugins.adapt_agent(agent)))
    has_changed = np.diff([decision.subgoal_index for decision in decisions]) != 0
    assert [o.is_new_goal for o in agent.observations] == [False, *has_changed]
    assert [o.odometry[0] for o in agent.observations] == list(positions_m)


def test_features_localise_in_darker_views():
    texture = np.random.default_rng(0).integers(0, 256, (8, 200, 3), np.uint8).repeat(4, 1)

    def render_view(position_m):  # a camera that faces a textured wall
        column = round(position_m * 56)
        return texture[None, :, column : column + 40]

    images = np.concatenate([render_view(index * SPACING_M) for index in range(NODE_COUNT)])
    follower = RouteFollower(plugins.adapt_agent(RecordingAgent))
    assert follower.spec.subgoal_selection == "features"
    route = Route(images, SPACING_M)
    assert_subgoals_ahead(*drive_corridor(follower, route, lambda m: render_view(m) // 2))


def test_subgoal_does_not_advance_while_the_robot_drives_away_unrecognised():
    selector = create_selector("filter", ROUTE, AgentSpec("", ""))
    poses = [(0, 0, 0), (0, 0, 3.1), *((-STEP_M * step, 0, 3.1) for step in range(1, 40))]
    subgoals = []
    for step, pose in enumerate(poses):
        distances_m = np.array(selector.get_candidates()) * SPACING_M
        estimates = GoalEstimates(distances_m, np.full(len(distances_m), float(step == 0)))
        observation = Observation(ROUTE.images[:1], None, np.array(pose, float), step)
        subgoals.append(selector.select_subgoal(observation, estimates))
    assert set(subgoals) == {subgoals[0]}


def test_served_agent_gives_the_same_subgoals_on_either_side_of_the_connection(start_server):
    expected = drive_corridor(RouteFollower(plugins.adapt_agent(CorridorAgent)))[1]
    for agent in (
        RouteFollower(RemoteAgent(start_server(plugins.adapt_agent(CorridorAgent)), 5)),
        RemoteAgent(start_server(RouteFollower(plugins.adapt_agent(CorridorAgent))), 5),
    ):
        actual = drive_corridor(agent)[1]
        agent.close()
        assert [d.subgoal_index for d in actual] == [d.subgoal_index for d in expected]


@pytest.mark.parametrize(
    ("selection", "distance_units", "subgoal", "next_candidates"),
    [
        ("vint", 3.1, 5, range(1, 11)),
        ("vint", 3, 5, range(2, 12)),  # its successor is outside this step's window
        ("nomad", 2.9, 5, range(1, 11)),
    ],
)
def test_upstream_rules_move_their_windows(selection, distance_units, subgoal, next_candidates):
    selector = create_selector(selection, ROUTE, AgentSpec("", "", waypoint_spacing_m=1))
    assert selector.get_candidates() == range(6)
    estimates = GoalEstimates(np.array([9, 9, 9, 9, 9, distance_units]))
    assert selector.select_subgoal(None, estimates) == subgoal
    assert selector.get_candidates() == next_candidates


def test_oracle_selection_is_privileged_and_hides_the_truth_from_the_agent():
    class StoppingAgent(RecordingAgent):
        can_stop = True

        def act(self, observation):
            super().act(observation)
            return Decision(np.zeros(0), stop=True)

    agent = StoppingAgent()
    follower = RouteFollower(plugins.adapt_agent(agent), "oracle")
    follower.reset(0, 0)
    observation = Observation(encode_position(0), None, np.zeros(3), 0, route=ROUTE)
    for index in (3, NODE_COUNT - 1):
        truth = GroundTruth(None, np.zeros(4), np.zeros(4), subgoal_index=index)
        decision = follower.act({0: replace(observation, truth=truth)})[0]
        assert (decision.subgoal_index, decision.stop) == (index, index == NODE_COUNT - 1)
        assert decision.waypoints.shape == (1, 3)
    assert follower.spec.privileged and agent.observations[-1].truth is None


def test_invalid_selections_and_estimates_are_named():
    with pytest.raises(UserError, match="RecordingAgent has no estimate_goals"):
        RouteFollower(plugins.adapt_agent(RecordingAgent), "filter")
    agent = CorridorAgent()
    agent.estimate_goals = lambda query: [np.nan] * len(query.candidates)
    with pytest.raises(AgentError, match="distances_m must be finite"):
        drive_corridor(RouteFollower(plugins.adapt_agent(agent)))
