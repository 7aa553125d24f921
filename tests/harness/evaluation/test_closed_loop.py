import json
import re
import shutil

import pandas as pd
import pytest

from harness import closed_loop
from harness.cli.command import run_command
from reports.run_format import read_traces

AGENTS = ["scout", "oracle", "random", "forward", "Still"]
FLAGS = ["--agent", *AGENTS, "--sim", "embedded", "--split", "dev", "--houses", 2]
FLAGS += ["--episodes", 41, "--tiers", "ahead", "turn"]


@pytest.fixture(scope="module")
def finished_run(command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return directory, command("closed_loop", *FLAGS, "--out", directory)


def test_all_agents_run_the_same_evenly_distributed_episodes(finished_run):
    episodes = pd.read_csv(finished_run[0] / "episodes.csv")
    assert list(episodes.agent.unique()) == AGENTS
    assert episodes.groupby("episode_id").size().tolist() == [5] * 41
    assert (episodes.groupby("episode_id").geodesic_m.nunique() == 1).all()
    assert sorted(episodes.query("agent == 'oracle'").groupby(["scene", "tier"]).size()) == [
        10,
        10,
        10,
        11,
    ]
    is_contact_column = episodes.columns.str.match("obstacle|contact_")
    assert episodes.loc[:, ~is_contact_column].notna().all().all()
    has_contact = episodes.loc[:, is_contact_column].notna().all(axis=1)
    assert has_contact.equals(episodes.outcome == "collision")
    assert (episodes.latency_ms > 0).all()


def test_scout_outperforms_blind_baselines(finished_run):
    success = (
        pd.read_csv(finished_run[0] / "summary.csv")
        .query("tier == 'all'")
        .set_index("agent")
        .success
    )
    assert success["oracle"] == 1 and success["Still"] == 0
    assert success["scout"] > 0.7 and max(success["random"], success["forward"]) < 0.35


def test_command_prints_table_and_writes_report_with_replays(finished_run):
    directory, output = finished_run
    assert "100.0% (41/41)" in output and str(directory / "report.html") in output
    page = (directory / "report.html").read_text()
    assert "100.0% (41/41)" in page and "navwam-nano-scout, trained on" in page
    replayed = read_traces(directory, ["agent", "episode_id", "outcome", "goal_view"]).dropna()
    assert (replayed.groupby("episode_id").size() == len(AGENTS)).sum() >= 2
    assert page.count('>{"goal":"data:image/webp') == len(replayed)
    assert json.loads((directory / "run.json").read_text())["complete"]


PARTIAL_ORACLE = """
from dataclasses import replace
from agents.oracle import Oracle

class PartialOracle(Oracle):
    def act(self, batch):
        decisions = super().act(batch)
        return {n: replace(d, waypoints=d.waypoints * (n < 3)) for n, d in decisions.items()}
"""


def test_failures_are_replayed_when_the_first_episodes_succeed(command, tmp_path):
    (tmp_path / "partial_oracle.py").write_text(PARTIAL_ORACLE)
    flags = ["--sim", "embedded", "--split", "dev", "--houses", 1, "--tiers", "ahead"]
    flags += ["--agent", "partial_oracle.py:PartialOracle", "--episodes", 6, "--out", "run"]
    assert "50.0% (3/6)" in command("closed_loop", *flags, cwd=tmp_path)
    replayed = read_traces(tmp_path / "run", ["outcome", "goal_view"]).dropna()
    assert list(replayed.outcome == "success") == [True, False, False]


def test_resuming_changes_nothing_but_timings(command, finished_run, tmp_path):
    directory = shutil.copytree(finished_run[0], tmp_path / "copy")
    for path in directory.glob("traces/*1.parquet"):
        path.unlink()
    command("closed_loop", *FLAGS, "--workers", 1, "--out", directory, env={"PYTHONHASHSEED": "3"})
    before, after = (
        pd.read_csv(f / "episodes.csv").drop(columns="latency_ms")
        for f in (finished_run[0], directory)
    )
    pd.testing.assert_frame_equal(before, after, check_exact=True)


def test_hm3d_layout(in_process_command, golden, backend, tmp_path):
    scene_flags = ["--scenes", "hm3d", "--hm3d-root", golden / "hm3d", "--sim", backend]
    flags = ["--agent", "scout", "oracle", "forward", "--episodes", 8, "--tiers", "turn"]
    in_process_command("closed_loop", *scene_flags, *flags, "--out", tmp_path)
    episodes = pd.read_csv(tmp_path / "episodes.csv")
    assert list(episodes.scene) == ["SplitLevel1"] * 24
    success_counts = episodes.groupby("agent").success.sum()
    assert success_counts["oracle"] == 8
    assert success_counts["scout"] >= 6 and success_counts["forward"] <= 2
    assert (
        json.loads((tmp_path / "run.json").read_text())["agents"]["scout"]["standing"]
        == "zero-shot"
    )


def test_small_scene_is_reported_with_escaped_name(in_process_command, box_room, tmp_path):
    scene = shutil.copy(box_room(), tmp_path / "=<b>[red]&.glb")
    flags = ["--agent", "oracle", "--scenes", scene, "--protocol", "habitat", "--episodes", 4]
    output = in_process_command(
        "closed_loop", *flags, "--tiers", "turn", "hidden", "--out", tmp_path / "run"
    )
    assert "=<b>[red]& is too small for the tier hidden: 2" in output and "100.0% (2/2)" in output
    assert list(pd.read_csv(tmp_path / "run/episodes.csv").scene) == ["'=<b>[red]&"] * 2
    page = (tmp_path / "run/report.html").read_text()
    assert "=&lt;b&gt;[red]&amp;" in page and "=<b>" not in page


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--agent", "navwan"], "Did you mean navwam?"),
        (["--scenes", "hm3d"], "--hm3d-root"),
        (["--scenes", "cut.glb", "--agent", "oracle"], "cut.glb is damaged"),
        (["--scenes", "nowhere"], "No scene at"),
        (["--checkpoint", "cut.glb"], "not a NavWAM checkpoint"),
        (["--agent", "scout", "--split", "wild"], "--allow-training-scenes"),
        (["--agent", "forward", "--protocol", "habitat"], "never stops"),
        (["--tiers", "near"], "Unknown tier 'near'"),
        (["--stress-episodes", "5"], "needs --stress"),
        (["--stress", "--stress-episodes", "0"], "--stress-episodes is 0"),
        (["--thinking-from", "nowhere"], "is not a run"),
    ],
)
def test_invalid_flags_report_the_cause(house, tmp_path, monkeypatch, flags, message):
    (tmp_path / "cut.glb").write_bytes(house.read_bytes()[:5000])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["closed_loop", "--workers", "1", *flags])
    with pytest.raises(SystemExit, match=re.escape(message)):
        run_command(closed_loop.Flags, closed_loop.main)
