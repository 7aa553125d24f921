import math

import numpy as np
import pandas as pd
import pytest

import harness
import reports
from agents import Decision
from harness import route_sweeps
from harness.api import UserError
from reports.intervals import compute_exposure_interval
from reports.run_format import read_run_metadata, read_traces
from scenes.robot.profiles import Robot

ROBOT = Robot(image_px=32)


class Spinner:
    def act(self, observation):
        return [[0, 0, 0.5]]


class LostAgent:
    """Takes the whole route, and believes that it is at the end."""

    takes_route = True

    def act(self, observation):
        if observation.step == 0:
            self.last_index = len(observation.route.images) - 1
        assert observation.step == 0 or observation.route is None
        return Decision(np.array([[0, 0, 0.5]]), subgoal_index=self.last_index)


@pytest.fixture(scope="module")
def settings(house):
    flags = {"scenes": str(house), "sim": "embedded", "robot": ROBOT, "workers": 1}
    return flags | {"task": "route", "tiers": ["short"], "episodes": 1}


def test_route_run_has_metrics_controls_and_the_lost_outcome(settings, tmp_path):
    agents = {"lost": LostAgent, "spinner": Spinner}
    table = harness.evaluate(agents, controls=True, subgoal_spacing=1, out=tmp_path, **settings)
    assert table["outcome"].tolist() == ["lost", "spinning"]
    assert (table["completion"] == 0).all() and table["route_m"].between(10, 20).all()
    controls = reports.load(tmp_path, part="controls").groupby("control")
    oracle, forward = controls.get_group("oracle"), controls.get_group("forward")
    assert (oracle["completion"] == 1).all() and oracle["cross_track_m"].between(0, 0.3).all()
    assert forward["distance_per_collision_m"].tolist() == forward["path_m"].tolist()
    summary = pd.read_csv(tmp_path / "controls_summary.csv").set_index("control")
    assert summary["distance_per_collision_m"]["forward"] == pytest.approx(
        forward["path_m"].mean(), abs=0.01
    )
    assert summary["distance_per_collision_m"]["oracle"] == math.inf
    trace = read_traces(tmp_path, ["route", "route_m", "frames"]).iloc[0]
    assert len(trace["route"]) == math.ceil(trace["route_m"] - 1e-6) + 1
    assert trace["frames"][0]["subgoal"]


def test_oracle_subgoals_are_marked_in_every_output(settings, tmp_path):
    name = "spinner@privileged-subgoals"
    table = harness.evaluate(
        {"spinner": Spinner}, subgoal_selection="oracle", out=tmp_path, **settings
    )
    assert set(table["agent"]) == {name}
    assert read_run_metadata(tmp_path)["agents"][name]["privileged"]
    for file_name in ("episodes.csv", "summary.csv", "tables.md", "tables.tex", "report.html"):
        assert "privileged-subgoals" in (tmp_path / file_name).read_text()


@pytest.mark.parametrize(
    ("agent", "flags", "message"),
    [
        (Spinner, {"task": "goal", "subgoal_spacing": 1, "tiers": None}, "needs --task route"),
        (Spinner, {"subgoal_selection": "filter"}, "has no estimate_goals"),
        (LostAgent, {"subgoal_selection": "oracle"}, "takes the whole route"),
        (LostAgent, {"task": "goal", "tiers": None}, "Add --task route"),
    ],
)
def test_contradictory_flags_are_rejected(settings, tmp_path, agent, flags, message):
    with pytest.raises(UserError, match=message):
        harness.evaluate({"mine": agent}, out=tmp_path, **settings | flags)


def test_scene_without_routes_is_reported(settings, box_room, tmp_path):
    with pytest.raises(UserError, match="too small for the tiers short"):
        harness.evaluate({"mine": Spinner}, out=tmp_path, **settings | {"scenes": str(box_room())})


def test_sweeps_run_each_agent_in_its_own_directory_and_plot(house, in_process_pool, tmp_path):
    flags = route_sweeps.Flags(
        agent=("oracle",),
        scenes=str(house),
        sim="embedded",
        episodes=1,
        tiers=("short",),
        stress=("subgoal_spacing=2",),
        workers=1,
        out=tmp_path,
    )
    figure = route_sweeps.run_sweeps(flags).read_text()
    assert all(text in figure for text in ("Route length", "Subgoal spacing", "Oracle"))
    assert reports.load(tmp_path / "oracle")["success"].all()


def test_distance_per_collision_has_the_exact_poisson_interval():
    values = [[10, 1]] * 10
    assert compute_exposure_interval(values, range(10)) == pytest.approx(
        (10, 100 / 18.390, 100 / 4.795), rel=1e-3
    )
    clustered = compute_exposure_interval([[10, 10]] + [[10, 0]] * 9, range(10))
    assert clustered.estimate == 10 and clustered.low < 3 and clustered.high > 100
    no_collisions = compute_exposure_interval([[30, 0], [7, 0]], [0, 1])
    assert no_collisions == pytest.approx((math.inf, 10.03, math.inf), rel=1e-3)
