import gymnasium
import numpy as np
import pytest

import harness  # noqa: F401  (registers the environment)
from agents.core.protocol import AgentSpec
from agents.core.route_follower import RouteFollower
from agents.oracle import Oracle
from harness.rollout.loop import Rollout, run_episodes
from harness.task.episodes import Episode, EpisodeSampler
from harness.task.protocols import PROTOCOLS
from harness.task.routes import POSE_INTERVAL_M, ROUTE_TIERS, RoutePath, RouteTracker
from harness.task.stress import NO_STRESS, Stress, parse_sweep
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot
from scenes.scene import Scene
from scenes.simulators.embedded import EmbeddedSimulator

ROBOT = Robot(image_px=32)
ROUTE_SPEC = AgentSpec("whole", "", takes_route=True)


@pytest.fixture(scope="module")
def simulator(house):
    return EmbeddedSimulator(Scene(house, ROBOT))


@pytest.fixture(scope="module")
def episodes(simulator):
    sampler = EpisodeSampler(simulator.scene, "house")
    return [sampler.sample(tier, 0, 0) for tier in ROUTE_TIERS]


@pytest.fixture(scope="module")
def hall(box_room):
    return EmbeddedSimulator(Scene(box_room(10, 10), ROBOT))


def create_episode(simulator, corners):
    """Return an episode whose route joins the (x, z) `corners` with straight lines."""
    arcs_m = np.append(0, np.linalg.norm(np.diff(corners, axis=0), axis=1).cumsum())
    samples_m = np.arange(0, arcs_m[-1] + 1e-6, POSE_INTERVAL_M)
    x, z = (np.interp(samples_m, arcs_m, axis) for axis in np.transpose(corners))
    y = simulator.scene.navmesh.snap_point((x[0], 0, z[0]))[1]
    yaws = np.arctan2(-np.gradient(x), -np.gradient(z))
    poses = tuple(zip(x, [y] * len(x), z, yaws))
    return Episode("id", "hall", "short", poses[0], poses[-1], 60, route=RoutePath(poses))


def get_route(simulator, episode, stress=NO_STRESS):
    rollout = Rollout(simulator, ROUTE_SPEC, episode, PROTOCOLS["paper"], 0, stress=stress)
    return rollout.build_observation().route


def test_routes_fit_their_tiers_and_repeat(simulator, episodes):
    navmesh = simulator.scene.navmesh
    for episode, (low_m, high_m) in zip(episodes, ROUTE_TIERS.values()):
        points = episode.route.points
        assert low_m <= np.linalg.norm(np.diff(points, axis=0), axis=1).sum() + 0.05 <= high_m
        reached = [navmesh.try_step(a, b) for a, b in zip(points[::3], points[1::3])]
        assert np.allclose(reached, points[1::3], atol=1e-3)
    assert EpisodeSampler(simulator.scene, "house").sample("medium", 0, 0) == episodes[1]


def test_single_room_has_no_route(hall):
    assert EpisodeSampler(hall.scene, "hall").sample("short", 0, 0) is None


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_oracle_follows_routes(simulator, episodes, protocol):
    agent = RouteFollower(Oracle(ROBOT))
    for rollout in run_episodes(simulator, agent, episodes, PROTOCOLS[protocol], 0):
        state, length_m = rollout.state, rollout.episode.route.length_m
        assert state.outcome == "success" and max(state.cross_track_m) < 1
        assert state.distances_m[0] == pytest.approx(length_m, abs=0.2)
        assert state.path_m > 0.8 * length_m and len(state.progress_m) == len(state.poses)


def test_oracle_follows_sparse_subgoals_across_loops(simulator, episodes):
    stress, agent = Stress("subgoal_spacing", 3), RouteFollower(Oracle(ROBOT))
    rollouts = run_episodes(simulator, agent, episodes, PROTOCOLS["paper"], 0, stress=stress)
    assert [rollout.state.outcome for rollout in rollouts] == ["success"] * len(episodes)


def test_shortcut_to_the_end_is_not_a_success(hall):
    episode = create_episode(hall, [(1, 1), (9, 1), (9, 5), (1, 5)])
    state = Rollout(hall, ROUTE_SPEC, episode, PROTOCOLS["paper"], 0).state
    for waypoint in [(0, 0, -np.pi / 6)] * 3 + [(0.25, 0, 0)] * 16:
        state.step(np.array([waypoint]))
    assert hall.geodesic(state.pose, episode.goal) < 0.3
    assert state.outcome is None and state.progress_m[-1] < 1 and state.distances_m[-1] > 20


def test_progress_stays_on_the_earlier_pass_of_a_corridor(hall):
    route = create_episode(hall, [(1, 5), (8, 5), (8, 5.4), (1, 5.4)]).route
    tracker = RouteTracker(route, hall.scene.navmesh, route.points[0])
    for x in np.arange(1, 7.1, 0.25):
        tracker.update_position(np.array([x, route.points[0, 1], 5.4]))  # on the later pass
    assert tracker.progress_m == pytest.approx(6, abs=0.3)
    for x in np.arange(7, 2.9, -0.25):  # it turns 1 m early
        tracker.update_position(np.array([x, route.points[0, 1], 5.4]))
    assert tracker.progress_m == pytest.approx(12.4, abs=0.3)


def test_stress_changes_the_route_images_and_the_start(hall):
    episode = create_episode(hall, [(5, 9), (5, 1)])
    clean = get_route(hall, episode)
    assert (len(clean.images), clean.spacing_m) == (17, 0.5)
    sparse = get_route(hall, episode, Stress("subgoal_spacing", 3))
    assert np.array_equal(sparse.images, clean.images[[0, 6, 12, 16]]) and sparse.spacing_m == 3
    dark = get_route(hall, episode, Stress("route_light", -2)).images
    gains = dark.mean((0, 1, 2)) / clean.images.mean((0, 1, 2))
    assert gains[2] < gains[0] < 0.7
    assert (get_route(hall, episode, Stress("route_camera", 100)).images != clean.images).any()
    assert np.array_equal(get_route(hall, episode, Stress("exposure", -2)).images, clean.images)
    start = Stress("start_offset", 1.5).perturb_episode(hall, episode).start
    assert (abs(start[0] - 5), start[2]) == pytest.approx((1.5, 9), abs=0.01)


def test_route_conditions_need_the_route_task():
    with pytest.raises(UserError, match="start_offset needs --task route"):
        parse_sweep(["start_offset"], ROBOT)
    assert parse_sweep(["subgoal_spacing=1,2"], ROBOT, 1.0) == [Stress("subgoal_spacing", 2)]


@pytest.mark.parametrize("selection", ["features", "oracle"])
def test_environment_shows_the_subgoal_and_rewards_progress(house, selection):
    settings = {"scenes": house, "sim": "embedded", "image_px": 64, "task": "route"}
    settings |= {"tiers": ["short"], "subgoal_selection": selection, "subgoal_spacing_m": 1}
    env = gymnasium.make("NavWAM/ImageNav-v0", **settings).unwrapped
    envs = gymnasium.make_vec("NavWAM/ImageNav-v0", 2, **settings).unwrapped
    observation, info = env.reset(seed=1)
    observations, infos = envs.reset(seed=0)
    route, first_index = env.render_route(), info["subgoal_index"]
    assert np.array_equal(route.images, envs.render_route(1).images)
    assert np.array_equal(route.images[0], observation["view"])
    assert info["privileged_subgoals"] == (selection == "oracle")
    total_reward = 0
    for _ in range(6):
        observation, reward, _, _, info = env.step([[0.25, 0, 0]])
        observations, _, _, _, infos = envs.step(np.array([[0, 0, 0], [0.25, 0, 0]]))
        assert np.array_equal(observation["goal"], route.images[info["subgoal_index"]])
        assert np.array_equal(observation["goal"], observations["goal"][1])
        total_reward += reward
    assert info["subgoal_index"] > first_index and infos["completion"][0] == 0
    assert total_reward == pytest.approx(info["completion"] * info["route_m"], abs=0.4)
    env.close()
    envs.close()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "routes"}, "Give 'goal' or 'route'"),
        ({"subgoal_spacing_m": 1}, "need task='route'"),
        ({"task": "route", "subgoal_spacing_m": 0}, "from 0.2 to 10"),
        ({"task": "route", "scenes": "houses-v1"}, "holds no routes"),
        ({"task": "route", "tiers": ["far"]}, "short medium long"),
    ],
)
def test_environment_rejects_contradictory_settings(settings, message):
    with pytest.raises(UserError, match=message):
        gymnasium.make("NavWAM/ImageNav-v0", sim="embedded", **settings)
