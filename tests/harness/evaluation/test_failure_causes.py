import io
import math

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import harness
from agents.core.protocol import AgentSpec, Decision
from harness.evaluation.closed_loop import replay_recorder
from harness.evaluation.closed_loop.failure_causes import measure_causes
from harness.rollout.loop import Rollout
from harness.task.episodes import TIERS, Episode
from harness.task.protocols import make_protocol
from harness.task.stress import NO_STRESS, Stress
from reports.causes import describe_future_view
from reports.run_format import STRESS, encode_thumbnail, read_traces
from reports.tiers import TIER_DEFINITIONS
from scenes.robot.profiles import Robot
from scenes.scene import Scene
from scenes.simulators.embedded import EmbeddedSimulator

FORWARD, REVERSE, TURN = [0.25, 0, 0], [-0.25, 0, 0], [0, 0, 0.5]
# (x, y, z) spans in an 8 m room: a low box, a thin pole, and a wall that hides one corner.
BLOCKS = [((5, 6), (0, 0.3), (1, 2)), ((2, 2.04), (0, 2), (2, 2.04)), ((5, 8), (0, 2), (6, 6.1))]


@pytest.fixture(scope="module")
def simulator(box_room):
    return EmbeddedSimulator(Scene(box_room(blocks=BLOCKS), Robot()))


def run_script(
    simulator, start, waypoint, goal=(7, 7), protocol="paper", stress=NO_STRESS, floor_m=0
):
    """Return the rollout that repeats `waypoint` from `start`: x, z and yaw in degrees."""
    pose = (
        *simulator.scene.navmesh.snap_point((start[0], floor_m, start[1])),
        math.radians(start[2]),
    )
    episode = Episode("id", "room", "turn", pose, (goal[0], pose[1], goal[1], 0), 15)
    spec = AgentSpec("scripted", "", history=0)
    rollout = Rollout(simulator, spec, episode, make_protocol(protocol), 0, stress=stress)
    while not rollout.state.outcome:
        rollout.apply_decision(Decision(np.array([waypoint], float)), 0, 0.5)
    return rollout


@pytest.mark.parametrize(
    ("start", "waypoint", "obstacle", "bearing_deg", "axis", "coordinate_m"),
    [
        ((4, 1, 0), FORWARD, "in_view", 0, 2, 0),
        ((4, 1, 30), FORWARD, "in_view", -30, 2, 0),
        ((0.5, 6, 15), FORWARD, "side", 75, 0, 0),
        ((7.5, 5, -15), FORWARD, "side", -75, 0, 8),
        ((4, 7, 10), REVERSE, "behind", 170, 2, 8),
        ((5.5, 3, 0), FORWARD, "blind_spot", 0, 2, 2),
        ((2.02, 3, 0), FORWARD, "in_view", 0, 2, 2.04),
        ((2.28, 3, 0), FORWARD, "side", 55, 0, 2.04),
    ],
)
def test_contact_is_located_on_the_mesh(
    simulator, start, waypoint, obstacle, bearing_deg, axis, coordinate_m
):
    rollout = run_script(simulator, start, waypoint)
    causes = measure_causes(rollout)
    assert (rollout.state.outcome, causes["obstacle"]) == ("collision", obstacle)
    assert causes["contact_bearing_deg"] == pytest.approx(bearing_deg, abs=10)
    assert causes["contact_point"][axis] == pytest.approx(coordinate_m, abs=2e-3)


@pytest.mark.parametrize(
    ("start", "stress"),
    [((0.7, 6, 35), Stress("field_of_view", 120)), ((5.5, 3, 0), Stress("camera_height", 0.3))],
)
def test_obstacle_label_uses_the_stressed_camera(simulator, start, stress):
    assert measure_causes(run_script(simulator, start, FORWARD))["obstacle"] != "in_view"
    causes = measure_causes(run_script(simulator, start, FORWARD, stress=stress))
    assert causes["obstacle"] == "in_view"


def test_timeout_has_an_obstacle_only_if_it_ends_in_contact(simulator):
    pushing = run_script(simulator, (4, 1, 0), FORWARD, protocol="habitat")
    assert (pushing.state.outcome, measure_causes(pushing)["obstacle"]) == ("timeout", "in_view")
    assert "obstacle" not in measure_causes(run_script(simulator, (4, 1, 0), TURN))


def test_end_of_the_floor_is_not_an_obstacle(box_room):
    platform = ((0, 4), (0, 0.5), (0, 8))
    simulator = EmbeddedSimulator(Scene(box_room(blocks=[platform]), Robot()))
    causes = measure_causes(run_script(simulator, (3, 4, -90), FORWARD, (1, 1), floor_m=0.5))
    assert causes["obstacle"] == "edge"
    assert causes["contact_point"] == pytest.approx([4, 0.5, 4], abs=0.08)


@pytest.mark.parametrize(
    ("waypoint", "goal", "expected"),
    [(FORWARD, (7, 5.5), 0), (TURN, (7, 5.5), 1), (TURN, (7, 7), 0)],
    ids=["behind the camera", "visible after turning", "occluded"],
)
def test_goal_seen_needs_field_of_view_and_line_of_sight(simulator, waypoint, goal, expected):
    rollout = run_script(simulator, (7, 3, 0), waypoint, goal)
    assert measure_causes(rollout)["goal_seen"] == expected


def test_replays_go_to_failures_of_every_kind_before_successes():
    outcomes = ["success"] * 4 + ["collision"] * 3 + ["timeout"]
    rows = [{"tier": "far", "outcome": outcome} for outcome in outcomes]
    assert replay_recorder.select_replays(0, 4, rows) == [0, 4, 7, 5, 6, 1]
    assert sorted(replay_recorder.select_replays(5, 0, rows)) == [4, 7]
    assert replay_recorder.select_replays(1000, 0, rows) == []


class PredictingAgent:
    """Drives forward with a 4 m plan, which often ends outside the room."""

    def act(self, observation):
        views = np.full((1, 8, 8, 3), 200, np.uint8) if observation.wants_views else None
        return Decision(np.array([FORWARD] * 16, float), predicted_views=views)


class ReversingAgent:
    history = 0

    def act(self, observation):
        return np.array([REVERSE], float)


def test_run_records_views_and_causes_of_every_failure(simulator, tmp_path, monkeypatch):
    monkeypatch.setattr("reports.figures.draw_figures", lambda *_: [])
    agents = {"predicting": PredictingAgent, "reversing": ReversingAgent}
    flags = {"scenes": str(simulator.scene.path), "sim": "embedded", "tiers": ["turn"]}
    harness.evaluate(agents, **flags, episodes=8, stress=["exposure=-10"], workers=1, out=tmp_path)
    traces = read_traces(tmp_path)
    failures = traces[traces.outcome != "success"]
    assert failures.frames.isna().any() and len(failures) == traces.last_views.count()
    for row in failures.itertuples():
        assert row.last_views[-1]["step"] == len(row.poses) - 1
        for pose, view in (
            (row.goal, row.goal_thumbnail),
            (row.poses[-1], row.last_views[-1]["view"]),
        ):
            expected = np.asarray(Image.fromarray(simulator.render([pose])[0]).reduce(2), float)
            assert np.abs(np.asarray(Image.open(io.BytesIO(view))) - expected).mean() < 4

    for row in read_traces(tmp_path, part=STRESS).query("outcome != 'success'").itertuples():
        last_view, goal = (
            Image.open(io.BytesIO(v)) for v in (row.last_views[-1]["view"], row.goal_thumbnail)
        )
        assert np.max(last_view) < 20 < np.max(goal)  # exposure does not affect the goal image

    episodes = pd.read_csv(tmp_path / "episodes.csv").query("outcome == 'collision'")
    bearings_deg = episodes.contact_bearing_deg.abs().groupby(episodes.agent)
    assert bearings_deg.max()["predicting"] <= 90 <= bearings_deg.min()["reversing"]
    summary = pd.read_csv(tmp_path / "summary.csv").set_index(["agent", "tier"])
    behind_count = (episodes.obstacle == "behind").sum()
    assert summary.obstacle_behind_count["reversing", "all"] == behind_count > 0


def test_future_view_inside_a_wall_is_explained(simulator):
    rollout = run_script(simulator, (4, 2, 0), FORWARD)
    plans = [FORWARD * 2, FORWARD * 12]
    row = {"tier": "turn", "outcome": "success", "poses": rollout.state.poses[:3]}
    row |= {"waypoints": plans, "predictions": dict.fromkeys([0, 1], np.zeros((8, 8, 3), np.uint8))}
    replay_recorder.add_replays(simulator, 0, [rollout.episode], [row])
    clear, blocked, final = map(describe_future_view, row["frames"])
    assert clear == final == "" and "hits an obstacle" in blocked and "no surface" in blocked


def test_last_views_show_moved_furniture(simulator):
    rollout = run_script(simulator, (4, 7, 0), FORWARD, (4, 1), stress=Stress("moved_furniture", 4))
    assert rollout.state.contact_object
    last_view = replay_recorder.render_last_views(rollout)["last_views"][0]
    empty_view = simulator.render([rollout.state.poses[last_view["step"]]])[0]
    assert last_view["view"] != encode_thumbnail(empty_view)


def test_tier_definitions_match_the_sampler():
    for name, tier in TIERS.items():
        distance_m, start, time_limit_s = TIER_DEFINITIONS[name]
        assert (distance_m, time_limit_s) == (tier.distance_m, tier.time_limit_s)
        assert ("line of sight" in start) == tier.has_line_of_sight
        spread_deg = tier.heading_spread_deg
        assert ("any heading" if spread_deg == 180 else f"{spread_deg}°") in start
