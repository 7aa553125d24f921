from dataclasses import replace

import numpy as np
import pytest

from harness.task.episodes import EpisodeSampler
from harness.training.online.environments import TrainingEnvironments
from harness.training.online.primitive_costs import CONTACT
from harness.training.online.scene_rotation import SceneRotation
from harness.training.online.subgoals import SubgoalSequence
from harness.training.online.teacher import SearchMap, SearchTeacher
from policies.mini.primitives import PIVOT_COUNT, PRIMITIVE_COUNT, create_first_steps
from scenes.catalog import list_scenes
from scenes.navmesh.roadmap import Roadmap
from scenes.robot.frames import to_world
from scenes.robot.profiles import Robot

FIRST_STEPS = create_first_steps(*Robot().step_limits).astype(float)
ENV_COUNT = 6


@pytest.fixture
def environments():
    rotation = SceneRotation(list_scenes("houses", "dev", 1))
    batch, rng = (
        TrainingEnvironments(rotation, Robot(), "embedded", ENV_COUNT),
        np.random.default_rng(0),
    )
    for index in range(ENV_COUNT):
        batch.restart_episode(index, rng)
    yield batch
    batch.close()


def test_the_teacher_finds_goals_without_contact(environments):
    previous = [None] * ENV_COUNT
    while environments.is_running.any():
        previous = [labels.costs.argmin() for labels in environments.observe_steps(previous)[2]]
        environments.step(FIRST_STEPS[previous, None], np.zeros(ENV_COUNT, bool))
    assert not environments.has_collided.any()
    assert environments.is_success.sum() >= ENV_COUNT - 1


def test_contact_labels_predict_the_collisions_of_the_environment(environments):
    rng, is_predicted = np.random.default_rng(0), np.zeros(ENV_COUNT, bool)
    for _ in range(50):
        labels = environments.observe_steps([None] * ENV_COUNT)[2]
        arcs = rng.integers(PIVOT_COUNT, PRIMITIVE_COUNT, ENV_COUNT)
        is_contact = [label.levels[arc] == CONTACT for label, arc in zip(labels, arcs)]
        is_predicted |= environments.is_running & is_contact
        environments.step(FIRST_STEPS[arcs, None], np.zeros(ENV_COUNT, bool))
        assert (environments.has_collided == is_predicted).all()
    assert is_predicted.sum() >= 3


def test_labels_depend_on_the_goal_only_once_it_is_seen():
    scene = list_scenes("houses", "dev", 1)[0].load(Robot())
    search_map, sampler = SearchMap(scene), EpisodeSampler(scene, "house")
    episode, other = sampler.sample("ahead", 0, 0), sampler.sample("far", 0, 0)
    pose = np.array([*episode.start[:3], episode.goal[3]])

    def compute_cost_difference(depth_m):
        episodes = episode, replace(episode, goal=other.goal)
        teachers = [SearchTeacher(scene, search_map, variant) for variant in episodes]
        first, second = (t.label_step(pose, np.full(8, depth_m), None).costs for t in teachers)
        return np.abs(first - second).max()

    assert compute_cost_difference(0.3) < 0.02 and compute_cost_difference(9.0) > 0.1


def test_subgoals_lead_along_the_route_to_the_goal():
    scene = list_scenes("houses", "dev", 1)[0].load(Robot())
    episode = EpisodeSampler(scene, "house").sample("far", 0, 0)
    position, goal = np.array(episode.start[:3]), np.array(episode.goal)
    routes = Roadmap(scene.navmesh).compute_routes(goal)
    subgoals, count = SubgoalSequence(routes, goal, np.random.default_rng(0)), 0
    while subgoals.advance(position) and subgoals.pose is not goal:
        assert scene.navmesh.geodesic(position, subgoals.pose) < 2.8
        ahead = to_world(subgoals.pose, (0.1, 0, 0))
        assert scene.navmesh.geodesic(ahead, goal) < scene.navmesh.geodesic(subgoals.pose, goal)
        position, count = subgoals.pose[:3], count + 1
    assert count >= 3 and subgoals.pose is goal
