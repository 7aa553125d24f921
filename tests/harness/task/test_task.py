import math

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import harness  # noqa: F401
import scenes
from harness.task.episode_state import EpisodeState
from harness.task.episodes import TIERS, Episode, EpisodeSampler
from harness.task.protocols import make_protocol
from scenes.common.errors import UserError
from scenes.goal_text import describe_view
from scenes.landmarks import Landmark, write_landmarks
from scenes.robot.frames import compute_heading, wrap_angle
from scenes.robot.profiles import Robot
from scenes.scene import Scene

FORWARD, ZERO_MOTION = np.array([[0.25, 0, 0]]), np.zeros((1, 3))


@pytest.fixture
def start_episode(box_room, backend):
    """A function that starts an episode in a room with a wall at z = 4, from x = 0 to 6."""
    with scenes.open_simulator(
        box_room(blocks=[((0, 6), (0, 2.5), (3.98, 4.02))]), backend
    ) as simulator:

        def create_state(pose, goal, protocol="paper", **options):
            episode = Episode("e", "room", "ahead", pose, (*goal, 0), 30)
            return EpisodeState(simulator, episode, make_protocol(protocol, **options))

        yield create_state


def run_to_outcome(state, waypoints, stop=False):
    while not state.outcome:
        state.step(waypoints, stop)
    return state


def test_success_is_declared_at_the_first_tick_within_the_radius(start_episode):
    state = run_to_outcome(start_episode((7, 0, 7, 0), (7, 0, 3.87)), FORWARD, stop=True)
    assert state.outcome == "success"
    assert state.path_m == pytest.approx(2.15, abs=1e-4)
    assert state.odometry == pytest.approx([2.15, 0, 0], abs=1e-4)


def test_success_uses_geodesic_distance_and_contact_fails(start_episode):
    state = run_to_outcome(start_episode((2, 0, 6, 0), (2, 0, 3.6)), FORWARD)
    assert math.dist(state.pose[:3], state.goal[:3]) < 1
    assert (state.outcome, state.contacts) == ("collision", 1)


def test_collision_takes_precedence_over_success(start_episode):
    wall_z = run_to_outcome(start_episode((2, 0, 1, 0), (7, 0, 7)), FORWARD).pose[2]
    state = run_to_outcome(
        start_episode((2, 0, wall_z + 0.03, -0.8), (3.01, 0, wall_z + 0.03)), FORWARD
    )
    assert state.distances_m[0] > 1 > state.distances_m[-1]
    assert state.outcome == "collision"


def test_stationary_robot_times_out(start_episode):
    state = run_to_outcome(start_episode((2, 0, 6, 0), (2, 0, 2)), ZERO_MOTION)
    assert (state.outcome, len(state.poses) - 1) == ("timeout", 60)


def test_under_the_habitat_protocol_the_agent_must_stop_and_contact_is_counted(start_episode):
    assert (
        run_to_outcome(
            start_episode((7, 0, 3, 0), (7, 0, 2.5), "habitat"), ZERO_MOTION, True
        ).outcome
        == "success"
    )
    assert (
        run_to_outcome(
            start_episode((7, 0, 6, 0), (7, 0, 2.5), "habitat"), ZERO_MOTION, True
        ).outcome
        == "wrong_stop"
    )
    without_sliding, with_sliding = (
        run_to_outcome(
            start_episode((2, 0, 1, -0.8), (2, 0, 1.2), "habitat", sliding=sliding), FORWARD
        )
        for sliding in (False, True)
    )
    assert without_sliding.outcome == "timeout" and without_sliding.contacts > 50
    assert with_sliding.pose[0] > without_sliding.pose[0] + 0.2


@pytest.mark.parametrize("waypoints", [np.full((1, 3), np.nan), np.zeros((0, 3)), np.zeros(2)])
def test_invalid_waypoints_give_agent_error(start_episode, waypoints):
    assert (
        run_to_outcome(start_episode((2, 0, 6, 0), (2, 0, 2)), waypoints).outcome == "agent_error"
    )


def test_an_unreachable_goal_is_refused(start_episode):
    with pytest.raises(UserError, match="cannot be reached"):
        start_episode((2, 0, 6, 0), (40, 0, 2))


def test_history_is_spaced_by_requested_interval(start_episode):
    state = start_episode((7, 0, 7, 0), (7, 0, 1))
    state.step(FORWARD)
    assert [pose[2] for pose in state.get_recent_poses(4, 0.2)] == pytest.approx(
        [7, 6.95, 6.85, 6.75]
    )


@pytest.mark.parametrize("name", TIERS)
def test_sampled_episodes_satisfy_tier_constraints(house, name):
    scene, tier = Scene(house, Robot()), TIERS[name]
    sampler = EpisodeSampler(scene, "house")
    episodes = [sampler.sample(name, 0, index) for index in range(30)]
    lengths_m = [scene.navmesh.geodesic(episode.start, episode.goal) for episode in episodes]
    assert (
        tier.distance_m[0] - 1e-6 <= min(lengths_m) <= max(lengths_m) <= tier.distance_m[1] + 1e-6
    )
    assert {scene.has_line_of_sight(episode.start, episode.goal) for episode in episodes} == {
        tier.has_line_of_sight
    }
    assert EpisodeSampler(scene, "house").sample(name, 0, 7) == episodes[7]
    assert sampler.sample(name, 1, 7) != episodes[7]


def test_empty_room_has_tier_headings_and_no_hidden_goals(box_room):
    sampler = EpisodeSampler(Scene(box_room(), Robot()), "room")
    assert sampler.sample("hidden", 0, 0) is None
    for name, low_deg, high_deg in (("ahead", 35, 45), ("turn", 150, 180)):
        episodes = [sampler.sample(name, 0, index) for index in range(60)]
        offsets = np.array(
            [(e.start[3], e.goal[3]) - np.array(compute_heading(e.start, e.goal)) for e in episodes]
        )
        start_deg, goal_deg = np.degrees(np.abs(wrap_angle(offsets)).max(0))
        assert low_deg < start_deg <= high_deg and goal_deg < 1e-3


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")  # actions are in real units
@pytest.mark.parametrize("protocol", ["paper", "habitat"])
def test_the_environment_passes_gymnasiums_checker(backend, protocol):
    env = gymnasium.make(
        "NavWAM/ImageNav-v0", scenes="houses", houses=2, sim=backend, protocol=protocol
    )
    check_env(env.unwrapped)
    env.close()


def test_rewards_add_up_to_progress_and_time_limits_truncate(box_room):
    env = gymnasium.make("NavWAM/ImageNav-v0", scenes=box_room(), sim="embedded")
    _, first = env.reset(seed=0, options={"tier": "ahead"})
    steps = [env.step(FORWARD), *(env.step(ZERO_MOTION) for _ in range(59))]
    assert [(step[2], step[3]) for step in steps] == [(False, False)] * 59 + [(False, True)]
    progress_m = first["distance_m"] - steps[-1][4]["distance_m"]
    assert progress_m > 0.1 and sum(step[1] for step in steps) == pytest.approx(progress_m)
    with pytest.raises(UserError, match="too small"):
        env.reset(options={"tier": "hidden"})


def test_goal_text_names_only_visible_landmarks(box_room):
    path = box_room(blocks=[((0, 3), (0, 2.5), (3, 3.2))])
    positions = {"sofa": (5, 0.5, 2), "lamp": (5.5, 1, 1), "bed": (1, 0.5, 2), "plant": (5, 0.5, 6)}
    write_landmarks(path, [Landmark(name, position) for name, position in positions.items()])
    scene = Scene(path, Robot())
    assert describe_view(scene, (5, 0, 4.5, 0)) == "go to the sofa by the lamp"
    assert describe_view(scene, (5, 0, 4.5, math.pi / 2)) == "go beside the plant"
    assert describe_view(scene, (1, 0, 4, 0)) == "go to the open floor"
    assert describe_view(Scene(box_room(), Robot()), (1, 0, 4, 0)) is None


def test_unknown_reset_options_and_action_keys_are_refused(box_room):
    with gymnasium.make("NavWAM/ImageNav-v0", scenes=box_room(), sim="embedded") as env:
        for options in ({"teir": "far"}, {"episode_id": "room/ahead/0"}):
            with pytest.raises(UserError, match="use tier, scene, start, goal"):
                env.reset(options=options)
        env.reset(options={"tier": "ahead"})
        with pytest.raises(ValueError, match="'Stop'"):
            env.step({"waypoints": FORWARD, "Stop": 1})
