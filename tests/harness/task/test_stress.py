import math
from dataclasses import replace

import numpy as np
import pytest

import scenes
from agents.core.protocol import AgentSpec, Decision
from harness.rollout.loop import run_episodes
from harness.task.episodes import Episode
from harness.task.protocols import PROTOCOLS
from harness.task.query_latency import LatencyModel, create_latency_models
from harness.task.stress import CONDITIONS, NO_STRESS, Stress, parse_sweep
from scenes.common.errors import UserError
from scenes.robot.frames import integrate_arc, to_body
from scenes.robot.profiles import Robot

FORWARD, LEFT, ZERO_MOTION = [[0.25, 0, 0]], [[0, 0, 0.2]], [[0, 0, 0]]
# From the middle of the room towards its red wall. The episode times out before the goal.
EPISODE = Episode("e", "room", "far", (4, 0, 6, 0), (1, 0, 1, 0), 4)


class ScriptedAgent:
    """Returns `chunks` in order, then repeats the last, and records its observations."""

    def __init__(self, *chunks, **spec):
        self.spec, self.chunks, self.observations = AgentSpec("script", "", **spec), chunks, []

    def reset(self, slot, seed):
        pass

    def act(self, batch):
        self.observations.append(observation := batch[0])
        chunk = self.chunks[min(observation.step, len(self.chunks) - 1)]
        return {
            0: Decision(np.array(ZERO_MOTION), True)
            if chunk == "stop"
            else Decision(np.array(chunk))
        }


@pytest.fixture(scope="module")
def room(box_room):
    return box_room(blocks=[((2, 3), (0, 0.9), (1.5, 2))])


@pytest.fixture
def simulator(room, backend):
    with scenes.open_simulator(room, backend) as opened:
        yield opened


def run_episode(simulator, agent, episode=EPISODE, protocol="paper", seed=0, **options):
    return run_episodes(simulator, agent, [episode], PROTOCOLS[protocol], seed, **options)[0].state


def compute_displacement(state):
    return to_body(state.poses[0], state.pose)


def render_first_observation(simulator, stress=NO_STRESS):
    agent = ScriptedAgent(ZERO_MOTION)
    run_episode(
        simulator, agent, replace(EPISODE, goal=(4, 0, 4, 0), time_limit_s=0.5), stress=stress
    )
    return agent.observations[0].views[0].astype(float), agent.observations[0].goal_image.astype(
        float
    )


def measure_red_wall(view):
    """Return the red wall's first row, end row and column count near the centre of `view`."""
    red = (view[..., 0] > 100) & (view[..., 1] < 50)
    rows = np.flatnonzero(red[:, 150])
    return rows[0], rows[-1] + 1, red[100].sum()


def project_to_row(height_m, distance_m, camera_m, vfov_deg, tilt_deg=0):
    angle = math.atan2(height_m - camera_m, distance_m) - math.radians(tilt_deg)
    return max(112 - 112 * math.tan(angle) / math.tan(math.radians(vfov_deg / 2)), 0)


def test_over_rotation_is_not_measured_by_odometry(simulator):
    state = run_episode(simulator, ScriptedAgent(LEFT), stress=Stress("over_rotation", 50))
    assert state.odometry[2] == pytest.approx(1.6) and compute_displacement(state)[
        2
    ] == pytest.approx(2.4)
    assert compute_displacement(
        run_episode(simulator, ScriptedAgent(FORWARD), stress=Stress("over_rotation", 50))
    ) == pytest.approx([2, 0, 0], abs=1e-4)


def test_wheel_slip_shortens_path_and_perturbs_heading(simulator):
    slip = Stress("wheel_slip", 25)
    states = [
        run_episode(simulator, ScriptedAgent(FORWARD, history=0), seed=seed, stress=slip)
        for seed in range(30)
    ]
    assert np.mean([state.path_m for state in states]) == pytest.approx(1.5, abs=0.04)
    assert np.std([compute_displacement(state)[2] for state in states]) > 0.1
    assert all(state.odometry == pytest.approx([2, 0, 0]) for state in states)
    assert np.array_equal(
        run_episode(simulator, ScriptedAgent(FORWARD), seed=3, stress=slip).poses, states[3].poses
    )


def test_odometry_drift_has_configured_rate_and_random_sign(simulator):
    drift = Stress("odometry_drift", 10)
    states = [
        run_episode(simulator, ScriptedAgent(FORWARD, history=0), seed=seed, stress=drift)
        for seed in range(8)
    ]
    rates = [
        math.degrees(state.odometry[2] - compute_displacement(state)[2]) / state.path_m
        for state in states
    ]
    assert np.abs(rates) == pytest.approx([10] * 8, abs=0.01) and min(rates) < 0 < max(rates)


def test_latency_delays_observations(simulator):
    undelayed, delayed = ScriptedAgent(FORWARD), ScriptedAgent(FORWARD)
    run_episode(simulator, undelayed)
    run_episode(simulator, delayed, stress=Stress("latency", 1))
    assert np.array_equal(delayed.observations[5].views, undelayed.observations[3].views)
    assert not np.array_equal(delayed.observations[5].views, undelayed.observations[5].views)
    assert delayed.observations[5].odometry == pytest.approx([0.75, 0, 0], abs=1e-4)


def test_camera_height_and_field_of_view_match_a_pinhole_in_both_images(simulator):
    wide_vfov_deg = 2 * math.degrees(
        math.atan(math.tan(math.radians(32)) * 3**0.5 / math.tan(0.6981))
    )
    for stress, camera_m, vfov_deg in [
        (NO_STRESS, 0.65, 64),
        (Stress("camera_height", 1.4), 1.4, 64),
        (Stress("field_of_view", 120), 0.65, wide_vfov_deg),
    ]:
        for image, distance_m in zip(render_first_observation(simulator, stress), (6, 4)):
            rows = [
                project_to_row(height_m, distance_m, camera_m, vfov_deg) for height_m in (2.5, 0)
            ]
            assert measure_red_wall(image)[:2] == pytest.approx(rows, abs=1.5)
    view, _ = render_first_observation(simulator, Stress("field_of_view", 120))
    assert measure_red_wall(view)[2] == pytest.approx(224 * (4 / 6) / 3**0.5, abs=2)


def test_goal_camera_changes_only_the_goal_image(simulator):
    (view, _), (unchanged, goal) = (
        render_first_observation(simulator),
        render_first_observation(simulator, Stress("goal_camera", 100)),
    )
    vfov_deg = 2 * math.degrees(math.atan(math.tan(math.radians(32.5)) * 0.6249 / 0.8391))
    assert np.array_equal(view, unchanged)
    assert measure_red_wall(goal)[1] == pytest.approx(
        project_to_row(0, 4, 1.4, vfov_deg, -15), abs=1.5
    )


def test_blur_has_configured_sigma_and_excludes_goal_image(simulator):
    (view, goal), (blurred, unchanged) = (
        render_first_observation(simulator),
        render_first_observation(simulator, Stress("blur", 4)),
    )
    top = measure_red_wall(view)[0]
    slope = np.abs(np.diff(blurred[top - 20 : top + 20, 150, 1]))
    assert np.sqrt(np.cov(np.arange(39), aweights=slope, ddof=0)) == pytest.approx(4, abs=0.3)
    assert np.array_equal(goal, unchanged)


def test_exposure_scales_linear_intensity_and_excludes_goal_image(simulator):
    (view, goal), (dark, unchanged) = (
        render_first_observation(simulator),
        render_first_observation(simulator, Stress("exposure", -2)),
    )
    assert (dark**2.2).sum() / (view**2.2).sum() == pytest.approx(0.25, abs=0.01)
    assert np.array_equal(goal, unchanged)
    assert render_first_observation(simulator, Stress("exposure", 3))[0].max() == 255


def test_sweep_parser_normalizes_case_separators_and_duplicates():
    goal_keys = {key for key, condition in CONDITIONS.items() if condition.task != "route"}
    assert {level.key for level in parse_sweep([], Robot())} == goal_keys
    assert parse_sweep(["Camera-Height=0.65, 1,", "exposure=-1,+1", "exposure=1"], Robot()) == [
        Stress("camera_height", 1),
        Stress("exposure", -1),
        Stress("exposure", 1),
    ]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("fog", "Unknown stress 'fog'"),
        ("blur=", "plain numbers"),
        ("blur=2px", "plain numbers"),
        ("blur=nan", "from 0 to 100"),
        ("blur=0", "unstressed"),
        ("latency=0.03", "multiples"),
    ],
)
def test_invalid_sweep_raises_user_error(entry, message):
    with pytest.raises(UserError, match=message):
        parse_sweep([entry], Robot())


def test_dense_waypoints_are_tracked_and_short_chunk_triggers_early_query(simulator):
    long = ScriptedAgent([[0.125, 0, 0]] * 5, waypoint_interval_s=0.25)
    short = ScriptedAgent([[0.125, 0, 0]], waypoint_interval_s=0.25)
    assert [run_episode(simulator, agent).path_m for agent in (long, short)] == pytest.approx(
        [2, 2], abs=1e-3
    )
    assert (len(long.observations), len(short.observations)) == (8, 20)


def test_zero_latency_matches_paused_time(simulator):
    curve = [integrate_arc(0.2, 0.3)] * 4
    paused, real = (
        run_episode(simulator, ScriptedAgent(curve), latency_model=t)
        for t in (None, LatencyModel(0.0))
    )
    assert np.array_equal(paused.tick_poses, real.tick_poses)


@pytest.mark.parametrize("seconds", [0.2, 0.5, 1.3])
def test_robot_waits_for_first_query_and_drives_during_later_queries(simulator, seconds):
    agent = ScriptedAgent(FORWARD * 12)
    state = run_episode(simulator, agent, latency_model=LatencyModel(seconds))
    speeds = -np.diff(np.array(state.tick_poses)[:, 2]) * 10
    delay_ticks = round(seconds * 10)
    assert speeds == pytest.approx([0] * delay_ticks + [0.5] * (40 - delay_ticks), abs=1e-3)
    assert len(agent.observations) == math.ceil(4 / max(seconds, 0.5))
    assert max(np.diff(state.step_tick_indices)) == 5


def test_robot_stops_at_chunk_end_when_latency_exceeds_chunk_duration(simulator):
    state = run_episode(simulator, ScriptedAgent(FORWARD * 2), latency_model=LatencyModel(2.0))
    assert state.path_m == pytest.approx(0.5, abs=1e-3) and state.outcome == "timeout"


def test_delayed_braking_causes_collision(simulator):
    episode = replace(EPISODE, start=(6, 0, 0.8, 0))
    outcomes = [
        run_episode(
            simulator, ScriptedAgent(FORWARD * 8, ZERO_MOTION), episode, latency_model=latency
        ).outcome
        for latency in (LatencyModel(0.1), LatencyModel(1.5))
    ]
    assert outcomes == ["timeout", "collision"]


def test_delayed_stop_is_evaluated_at_the_pose_where_it_arrives(simulator):
    episode = replace(EPISODE, goal=(4, 0, 4.6, 0))
    outcomes = [
        run_episode(
            simulator, ScriptedAgent(FORWARD * 4, "stop"), episode, "habitat", latency_model=latency
        ).outcome
        for latency in (None, LatencyModel(1.0))
    ]
    assert outcomes == ["wrong_stop", "success"]


def test_latency_is_declared_per_agent_or_as_default():
    models = create_latency_models(
        ["A", "b", "ws://h:1/?x=y"], ["a=3", "0.25", "ws://h:1/?x=y=0"], None
    )
    assert [model.declared_s for model in models.values()] == [3, 0.25, 0]
    assert create_latency_models(["a", "b"], ["a=3"], None)["b"].kind == "measured"
    for entries in (["c=1"], ["-1"], ["1s"], ["1", "2"]):
        with pytest.raises(UserError, match="--thinking"):
            create_latency_models(["a"], entries, None)
