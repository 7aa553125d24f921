from dataclasses import replace

import numpy as np
import pytest

from agents.core.protocol import GoalQuery, Observation
from agents.core.route_follower import RouteFollower
from agents.registry import AgentConfig
from harness.rollout.loop import run_episodes
from harness.task.episodes import EpisodeSampler
from harness.task.protocols import PROTOCOLS
from policies.scout.mapping.occupancy_grid import OccupancyGrid
from policies.scout.mapping.perception_output import GOAL_BINS
from scenes.robot.camera import RANGE_COLUMNS
from scenes.robot.profiles import Robot
from scenes.scene import Scene
from scenes.simulators.embedded import EmbeddedSimulator


@pytest.fixture(scope="module")
def simulator(house):
    return EmbeddedSimulator(Scene(house, Robot()))


@pytest.fixture(scope="module")
def episode(simulator):
    return EpisodeSampler(simulator.scene, "house-dev-00000").sample("short", 0, 0)


@pytest.fixture(scope="module")
def scout():
    return AgentConfig("scout", Robot()).create_agent()


def test_scout_follows_a_route(simulator, episode, scout):
    (rollout,) = run_episodes(simulator, RouteFollower(scout), [episode], PROTOCOLS["paper"], 0)
    assert rollout.state.outcome == "success"  # which requires passing all of the route in order


def test_the_default_stays_close_to_a_route(simulator, episode):
    follower = RouteFollower(AgentConfig("navwam", Robot()).create_agent())
    (rollout,) = run_episodes(simulator, follower, [episode], PROTOCOLS["paper"], 0)
    assert rollout.state.outcome == "success" and max(rollout.state.cross_track_m) < 1


def test_estimates_locate_the_images_and_do_not_change_the_decision(simulator, episode, scout):
    images = simulator.render(episode.route.node_poses[:4])
    observation = Observation(images[1:2], images[3], np.zeros(3), 0)
    for slot in (0, 1):
        scout.reset(slot, 0)
    estimates = scout.estimate_goals({0: GoalQuery(observation, dict(enumerate(images)))})[0]
    assert estimates.poses[:3, 0] == pytest.approx([-0.5, 0, 0.5], abs=0.3)
    for step in range(2):
        first, second = (scout.act({s: replace(observation, step=step)})[s] for s in (0, 1))
        assert np.array_equal(first.waypoints, second.waypoints)


def test_navwam_estimates_distances_from_its_value(simulator, episode):
    agent = AgentConfig("navwam", Robot(), "navwam-nano").create_agent()
    agent.reset(0, 0)
    images = simulator.render(episode.route.node_poses[[0, 2, 6]])
    query = GoalQuery(Observation(images[:1], images[0], np.zeros(3), 0), dict(enumerate(images)))
    here_m, near_m, far_m = agent.estimate_goals({0: query})[0].distances_m
    assert agent.spec.can_estimate_goals and here_m < 0.5 < near_m < far_m


def test_next_goal_keeps_obstacles_and_clears_the_penalty_on_visited_blocks():
    grid = OccupancyGrid(0.84, 0.27, 1.0)
    view = np.full((3, RANGE_COLUMNS), 2.0), np.zeros(GOAL_BINS), (0.0, 0.0, 0.0)
    for _ in range(4):
        grid.add_observation(*view)
    obstacles, visited = grid.get_obstacles(), grid.beliefs < -4
    previous_beliefs = grid.beliefs[visited]
    grid.expect_next_goal()
    grid.add_observation(*view)
    assert len(obstacles) and len(grid.get_obstacles()) == len(obstacles)
    assert grid.beliefs[visited].mean() > previous_beliefs.mean() + 2
    assert grid.beliefs[0, 0] < grid.beliefs[visited].min()
