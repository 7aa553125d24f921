from dataclasses import replace

import numpy as np
import pytest

import scenes
from agents import load_agent
from harness.rollout.loop import run_episodes
from harness.task.episodes import EpisodeSampler
from harness.task.protocols import PROTOCOLS
from scenes.common.errors import UserError


@pytest.fixture(scope="module")
def agent():
    return load_agent("navwam")


def test_the_default_finds_goals_and_stops_at_them(agent, house):
    simulator = scenes.open_simulator(house, "embedded")
    sampler = EpisodeSampler(simulator.scene, "house")
    episodes = [sampler.sample(tier, 0, i) for tier in ("turn", "hidden") for i in range(4)]
    rollouts = run_episodes(simulator, agent, episodes, PROTOCOLS["habitat"], 0)
    assert sum(rollout.state.outcome == "success" for rollout in rollouts) >= 5


def test_earlier_views_change_the_decision_until_a_reset(agent, make_observation):
    observation = make_observation()
    turned = replace(observation, views=255 - observation.views, odometry=np.array([0, 0, 0.6]))
    agent.reset(0, 0)
    expected = agent.act({0: observation})[0]
    agent.reset(0, 0)
    agent.act({0: turned})
    assert agent.act({0: observation})[0].value != expected.value
    agent.reset(0, 0)
    assert np.array_equal(agent.act({0: observation})[0].waypoints, expected.waypoints)


def test_views_are_decoded_on_request_without_changing_the_waypoints(agent, make_observation):
    decisions = []
    for wants_views in (False, True):
        agent.reset(0, 0)
        decisions.append(agent.act({0: replace(make_observation(), wants_views=wants_views)})[0])
    assert decisions[0].predicted_views is None
    assert decisions[1].predicted_views.shape == (2, 64, 64, 3)
    assert np.array_equal(decisions[0].waypoints, decisions[1].waypoints)


def test_best_of_is_rejected():
    with pytest.raises(UserError, match="--best-of would change nothing"):
        load_agent("navwam", best_of=2, sampler_steps=4)
