"""People and moved furniture in episodes and in the Gymnasium environments."""

from dataclasses import replace

import numpy as np
import pytest

import scenes
from agents.core.protocol import AgentSpec, Decision
from agents.core.route_follower import RouteFollower
from agents.oracle import Oracle
from harness.rollout.loop import Rollout, run_episodes
from harness.task.env import ImageNavEnv, InstantMove
from harness.task.episode_state import EpisodeState
from harness.task.episodes import Episode
from harness.task.protocols import PROTOCOLS
from harness.task.routes import POSE_INTERVAL_M, RoutePath
from harness.task.stress import NO_STRESS, Stress, parse_sweep
from harness.task.vector_env import ImageNavVectorEnv
from scenes.common.errors import UserError
from scenes.obstacles import figures as columns
from scenes.obstacles.figures import compute_gaps_m, stack_figures
from scenes.obstacles.models import PERSON_RADIUS_M
from scenes.obstacles.obstacle_set import ObstacleSet, resample_path
from scenes.robot.profiles import TICK_S, Robot

RADIUS_M = Robot().radius_m
PEOPLE, FURNITURE = Stress("people", 5), Stress("moved_furniture", 2)
# Through a 0.9 m doorway at x = 4, z = 4.
EPISODE = Episode("e", "room", "far", (4, 0, 7.4, 0), (4, 0, 0.6, 0), 90)
EPISODES = [replace(EPISODE, episode_id=f"e{index}") for index in range(6)]
TABLE_TOP = (1, 2.5), (0.75, 0.8), (5, 7)  # the robot fits under it


class ConstantAgent:
    def __init__(self, forward_m, history=1):
        self.spec, self.observations = AgentSpec("constant", "", history=history), []
        self._decision = Decision(np.array([[forward_m, 0.0, 0.0]]))

    def reset(self, slot, seed):
        pass

    def act(self, batch):
        self.observations += batch.values()
        return dict.fromkeys(batch, self._decision)


@pytest.fixture(scope="module")
def room(box_room):
    walls = [(span_m, (0, 2.5), (3.9, 4.1)) for span_m in ((0, 3.55), (4.45, 8))]
    return box_room(blocks=[*walls, TABLE_TOP])


@pytest.fixture(scope="module")
def simulator(room):
    return scenes.open_simulator(room, "embedded")


def run_states(simulator, agent, stress, episodes=EPISODES, seed=0):
    rollouts = run_episodes(simulator, agent, episodes, PROTOCOLS["paper"], seed, stress=stress)
    return [rollout.state for rollout in rollouts]


@pytest.fixture(scope="module")
def standing_states(simulator):
    """Episodes of a robot that stands in front of the doorway."""
    episodes = [replace(episode, start=(4, 0, 4.8, 0), time_limit_s=40) for episode in EPISODES]
    return run_states(simulator, ConstantAgent(0, history=0), PEOPLE, episodes)


def test_people_keep_clear_of_a_standing_robot_and_of_each_other(standing_states):
    for state in standing_states:
        figures = np.array(state.tick_figures)
        gaps_m = [compute_gaps_m(tick, state.pose[None], RADIUS_M)[0] for tick in figures]
        assert (state.outcome, state.contacts, figures.shape[1]) == ("timeout", 0, 5)
        assert gaps_m[0] >= 1 and min(gaps_m) >= 0.099
        assert state.obstacles.closest_person_m == pytest.approx(min(gaps_m))
        first, second = np.triu_indices(5, 1)
        distances_m = np.linalg.norm(figures[:, first, :3] - figures[:, second, :3], axis=2)
        assert distances_m.min() >= 2 * PERSON_RADIUS_M
    assert min(state.obstacles.closest_person_m for state in standing_states) < 0.5


def test_people_walk_forwards_on_the_navmesh_and_not_through_a_table(simulator, standing_states):
    figures = np.concatenate([state.tick_figures for state in standing_states], axis=1)
    moves_m, yaws = np.diff(figures[..., :3], axis=0), figures[1:, :, columns.YAW]
    assert np.linalg.norm(moves_m, axis=2).max() <= 1.2 * TICK_S + 1e-9
    forward_m = -moves_m[..., 0] * np.sin(yaws) - moves_m[..., 2] * np.cos(yaws)
    assert (
        forward_m.sum(0).min() > 5 and forward_m.sum() > 0.9 * np.linalg.norm(moves_m, axis=2).sum()
    )
    points, navmesh = figures[::5, :, :3].reshape(-1, 3), simulator.scene.navmesh
    assert np.abs([navmesh.snap_point(point) - point for point in points]).max() < 0.01
    low_m, high_m = np.transpose(TABLE_TOP)[:, ::2]
    assert navmesh.snap_point((1.7, 0, 6))[::2] == pytest.approx((1.7, 6))
    assert not ((points[:, ::2] > low_m) & (points[:, ::2] < high_m)).all(1).any()


@pytest.mark.parametrize("stress", [PEOPLE, FURNITURE])
def test_obstacles_depend_on_the_seed_and_episode_but_not_on_the_batch(simulator, stress):
    oracle = Oracle(simulator.robot)
    batch = run_states(simulator, oracle, stress, EPISODES[:3])
    alone, reseeded = (run_states(simulator, oracle, stress, EPISODES[2:3], n)[0] for n in (0, 1))
    assert np.array_equal(alone.tick_figures, batch[2].tick_figures)
    assert np.array_equal(alone.tick_poses, batch[2].tick_poses)
    for other in (reseeded, batch[0]):
        assert not np.array_equal(other.tick_figures[0], alone.tick_figures[0])


@pytest.mark.parametrize(("stress", "kind"), [(PEOPLE, "person"), (FURNITURE, "furniture")])
def test_oracle_avoids_obstacles_that_a_blind_agent_hits(simulator, stress, kind):
    states = run_states(simulator, Oracle(simulator.robot), stress)
    assert {state.outcome for state in states} == {"success"}
    states = run_states(simulator, ConstantAgent(0.25, history=0), stress)
    collisions = [state for state in states if state.outcome == "collision"]
    assert {state.contact_object for state in collisions} == {kind}
    for state in collisions:
        gaps_m = compute_gaps_m(state.tick_figures[-2], state.pose[None], RADIUS_M)
        assert gaps_m == pytest.approx([0], abs=2e-3)


@pytest.mark.parametrize(
    ("person_z", "waypoint", "contact_object"),
    [
        (0.9, (0.25, 0, 0), "furniture"),
        (0.9, (-0.25, 0, 0), None),
        (0.9, (0, 0, 0.4), None),
        (1.9, (0.25, 0, 0), None),
        (1.9, (-0.25, 0, 0), "furniture"),
    ],
)
def test_contact_counts_only_when_moving_towards_the_figure(
    simulator, person_z, waypoint, contact_object
):
    figures = np.zeros((1, columns.COLUMN_COUNT))  # it overlaps the robot by 2 cm
    figures[0, [columns.X, columns.Z, columns.RADIUS]] = 6, person_z, PERSON_RADIUS_M
    episode, obstacles = replace(EPISODE, start=(6, 0, 1.4, 0)), ObstacleSet(figures, figures, 0.27)
    state = EpisodeState(simulator, episode, PROTOCOLS["paper"], obstacles=obstacles)
    state.step(np.array([waypoint]))
    assert (state.contact_object, state.contacts) == (contact_object, bool(contact_object))


def test_wall_contact_is_not_attributed_to_a_person(simulator):
    episode = replace(EPISODE, start=(4, 0, 7.4, np.pi))
    (state,) = run_states(simulator, ConstantAgent(0.25, history=0), PEOPLE, [episode])
    assert (state.outcome, state.contact_object) == ("collision", None)


def test_history_shows_past_people_and_goal_image_shows_none(simulator):
    episode = replace(EPISODE, goal=(4, 0, 5.5, 0), time_limit_s=3)
    agent, plain = ConstantAgent(0, history=2), ConstantAgent(0, history=2)
    run_states(simulator, agent, Stress("people", 15), [episode])
    run_states(simulator, plain, NO_STRESS, [episode])
    previous, last = agent.observations[-2:]
    assert np.array_equal(last.goal_image, plain.observations[0].goal_image)
    assert np.array_equal(last.views[0], previous.views[1])
    assert not np.array_equal(*last.views)


def test_furniture_was_beside_the_path_and_now_obstructs_it(simulator):
    path = resample_path(np.array([EPISODE.start[:3], EPISODE.goal[:3]]), 0.05)
    for episode in EPISODES:
        obstacles = FURNITURE.create_obstacles(simulator.scene, episode, 0)
        new, old = obstacles.figures, obstacles.recorded_figures
        assert len(new) == 2 and np.array_equal(new[:, columns.MODEL], old[:, columns.MODEL])
        assert compute_gaps_m(old, path, RADIUS_M).min() > 0
        assert all(compute_gaps_m(figure[None], path, RADIUS_M).min() < 0.09 for figure in new)
    image = FURNITURE.render_goal_image(simulator, replace(EPISODE, goal=EPISODE.start), obstacles)
    assert np.array_equal(image, simulator.render([EPISODE.start], old[None])[0])
    assert not np.array_equal(image, simulator.render([EPISODE.start], new[None])[0])


@pytest.mark.parametrize("stress", [PEOPLE, FURNITURE])
def test_oracle_follows_a_route_whose_images_show_only_the_old_furniture(simulator, stress):
    route = RoutePath(tuple((4, 0, z_m, 0) for z_m in np.arange(7.4, 0.55, -POSE_INTERVAL_M)))
    episodes = [replace(episode, route=route) for episode in EPISODES[:3]]
    states = run_states(simulator, RouteFollower(Oracle(simulator.robot), "auto"), stress, episodes)
    assert {state.outcome for state in states} == {"success"}
    spec = AgentSpec("whole", "", takes_route=True)
    rollout = Rollout(simulator, spec, episodes[0], PROTOCOLS["paper"], 0, stress=stress)
    images, poses = rollout.build_observation().route.images, route.node_poses
    old = stack_figures([rollout.state.obstacles.recorded_figures] * len(poses))
    assert np.array_equal(images, simulator.render(poses, old))
    assert np.array_equal(images, simulator.render(poses)) == (stress == PEOPLE)


def test_subgoal_skips_furniture_and_advances_when_reached():
    figures = np.zeros((1, columns.COLUMN_COUNT))
    figures[0, [columns.X, columns.HALF_WIDTH, columns.HALF_DEPTH]] = 2, 0.4, 0.3
    obstacles, nodes = ObstacleSet(figures, figures, RADIUS_M), np.outer(range(6), [1.0, 0, 0, 0])
    indices = [obstacles.select_subgoal(nodes, 2, nodes[index]) for index in (1, 1, 3, 3, 4, 5)]
    assert indices == [3, 3, 4, 4, 5, 5]


def test_narrow_corridor_gets_no_furniture_and_fewer_people(box_room):
    scene = scenes.open_simulator(box_room(width=1.1, depth=6), "embedded").scene
    episode = replace(EPISODE, start=(0.55, 0, 5.5, 0), goal=(0.55, 0, 0.5, 0))
    assert len(FURNITURE.create_obstacles(scene, episode, 0).figures) == 0
    assert 3 <= len(Stress("people", 40).create_obstacles(scene, episode, 0).figures) < 15


@pytest.mark.parametrize("entry", ["people=2.5", "people=-1", "people=41", "moved_furniture=0.5"])
def test_invalid_count_raises_user_error(entry):
    with pytest.raises(UserError, match=entry.partition("=")[0]):
        parse_sweep([entry], Robot())


@pytest.mark.parametrize("people", [2.5, -1, 41, "5"])
def test_invalid_people_keyword_raises_user_error(room, people):
    with pytest.raises(UserError, match="people is"):
        ImageNavEnv(room, sim="embedded", people=people)


@pytest.mark.parametrize("sim", ["embedded", "embedded-gpu"])
def test_environments_show_the_same_people_in_views_and_depths_only(room, sim, warp_device):
    settings = {"scenes": room, "sim": sim, "depth": True, "image_px": 32, "protocol": "habitat"}
    plain, single = ImageNavEnv(**settings), ImageNavEnv(people=15, **settings)
    vector = ImageNavVectorEnv(2, people=15, **settings)
    plain.reset(seed=1), single.reset(seed=1), vector.reset(seed=0)
    action, nearer_count = np.array([[0.05, 0, 0.4]]), 0
    for _ in range(8):
        plain_observation, *_, plain_info = plain.step(action)
        observation, *_, info = single.step(action)
        observations, *_, infos = vector.step(np.stack([action] * 2))
        assert all(np.array_equal(observations[key][1], observation[key]) for key in observation)
        assert np.array_equal(observation["goal"], plain_observation["goal"])
        nearer_count += (observation["depth"] < plain_observation["depth"]).sum()
    assert nearer_count > 50 and "closest_person_m" not in plain_info
    assert info["person_count"] == 15 and 0 <= info["closest_person_m"] < 2
    assert infos["closest_person_m"][1] == info["closest_person_m"]


def test_instant_move_stops_at_a_person(room):
    env = ImageNavEnv(room, sim="embedded", people=20, image_px=16)
    options, infos = {"start": (7.5, 0, 2, np.pi / 2), "goal": (7, 0, 7, 0)}, []
    for seed in range(4):
        env.reset(seed=seed, options=options)
        infos.append(env.step(InstantMove(6.5, 0))[-1])
    hits = [info for info in infos if info["hit_person"]]
    assert {(info["outcome"], info["closest_person_m"]) for info in hits} == {("collision", 0)}
    assert len({info["path_m"] for info in hits}) > 1
