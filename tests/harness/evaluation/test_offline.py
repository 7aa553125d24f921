import json
import pickle
import re
import shutil

import numpy as np
import pandas as pd
import pytest

from agents import AgentSpec, Decision
from agents.registry import AgentConfig
from harness import offline
from harness.evaluation.closed_loop.caller_pool import create_in_process_pool
from harness.evaluation.offline import work_units
from harness.evaluation.offline.prediction import (
    ChainedPrediction,
    PredictionConfig,
    run_predictions,
)
from harness.evaluation.offline.sampling import sample_offline_episodes
from harness.jobs.execution_config import ExecutionConfig
from policies.datasets import open_dataset, sit
from reports.offline import figures
from scenes.common.constraints import check_constraints
from scenes.common.errors import UserError
from tests.support.recordings import (
    RELEASED_DATASET,
    decode_frame_index,
    make_arc_poses,
    write_gnm,
    write_sit,
    write_step_metadata,
)


class ScriptedAgent:
    """Repeats `step`, predicts frame 30 as its last view, and records its observations."""

    def __init__(self, step=(0.2, 0, 0.1), predicts_views=True, failing_frame=None, **spec):
        self.spec = AgentSpec(
            "scripted", "0", **{"horizon": 4, "waypoint_interval_s": 0.25, **spec}
        )
        self.step, self.predicts_views, self.failing_frame, self.observations = (
            step,
            predicts_views,
            failing_frame,
            [],
        )

    def reset(self, slot, seed):
        pass

    def act(self, batch):
        self.observations += batch.values()
        if any(
            decode_frame_index(observation.views[-1]) == self.failing_frame
            for observation in batch.values()
        ):
            raise ZeroDivisionError("scripted")
        views = np.full((1, 6, 6, 3), 240, np.uint8) if self.predicts_views else None
        waypoints = np.tile(self.step, (self.spec.horizon, 1))
        return dict.fromkeys(batch, Decision(waypoints, predicted_views=views))


@pytest.fixture
def run_offline(tmp_path, monkeypatch, in_process_pool):
    """A function that runs the command in this process. `create_agent` replaces the registry's."""
    monkeypatch.setattr(figures, "plot_paths", lambda *_: "")  # most of a small job's time
    monkeypatch.setattr(figures, "plot_error_growth", lambda *_: "")
    default_factory = AgentConfig.create_agent

    def run_command(data, *agents, create_agent=None, out="out", **options):
        monkeypatch.setattr(AgentConfig, "create_agent", create_agent or default_factory)
        options = {"features": "none", "out": tmp_path / out, **options}
        flags = offline.Flags(agent=agents or ("navwam",), data=str(data), **options)
        check_constraints(flags)
        offline.main(flags)
        path = tmp_path / out / "offline.csv"
        return pd.read_csv(path).set_index(["agent", "horizon"]) if path.exists() else None

    return run_command


@pytest.fixture
def data(tmp_path):
    for index in range(3):
        write_gnm(
            tmp_path / "data" / f"t{index}", make_arc_poses(14 + index, start=(index, 0, index))
        )
    return write_step_metadata(tmp_path / "data")


def encode_frame_angles(views):
    """Return unit vectors in which frames n and m are (n - m) / 50 radians apart."""
    angles = np.array([decode_frame_index(view) for view in views]) / 50
    return np.column_stack([np.cos(angles), np.sin(angles)])


def predict_first_episode(data, agent, chain="imagined", horizon=8):
    dataset = open_dataset(data, ["t2"])
    episode = sample_offline_episodes(dataset, 99, 8, 0).episodes[0]
    config = PredictionConfig(horizon, horizon, 0.25, chain, 0)
    trajectory = dataset.read(0).trajectories[0]
    prediction = ChainedPrediction(episode, trajectory, agent.spec, config)
    run_predictions(agent, [prediction])
    return prediction


@pytest.mark.parametrize(
    ("chain", "predicts_views", "expected_frames", "expected_mode"),
    [
        ("imagined", True, [3, 30], "imagined"),
        ("imagined", False, [3, 3], "same view"),
        ("recorded", True, [5, 7], "recorded"),
    ],
)
def test_short_chunk_is_chained_with_configured_views(
    data, chain, predicts_views, expected_frames, expected_mode
):
    agent = ScriptedAgent(predicts_views=predicts_views, history=2, history_interval_s=0.5)
    prediction = predict_first_episode(data, agent, chain)
    first, second = agent.observations
    assert [decode_frame_index(view) for view in first.views] == [1, 3]
    assert [decode_frame_index(view) for view in second.views] == expected_frames
    assert prediction.get_chain_mode() == expected_mode
    assert decode_frame_index(first.goal_image) == decode_frame_index(second.goal_image) == 11
    assert np.allclose(second.odometry, prediction.episode.path[3]) and second.truth is None
    assert np.allclose(prediction.interpolate_path(), prediction.episode.path)
    assert not predicts_views or prediction.select_scored_view()[0] == 8


@pytest.mark.parametrize(
    ("spec", "per_frame_m", "query_count"),
    [
        ({"waypoint_interval_s": 0.5}, 0.1, 1),
        ({"waypoint_interval_s": 0.125}, 0.4, 4),
        ({"waypoint_interval_s": 0.5, "waypoint_spacing_m": 0.2}, 0.2, 2),
    ],
)
def test_horizon_counts_recorded_frames_at_any_agent_rate(data, spec, per_frame_m, query_count):
    prediction = predict_first_episode(data, ScriptedAgent((0.2, 0, 0), **spec))
    assert (
        np.allclose(prediction.interpolate_path()[:, 0], per_frame_m * np.arange(1, 9))
        and prediction.query_count == query_count
    )


def test_sampling_is_seeded_and_balanced_over_trajectories(data):
    def sample_ids(source, count, seed=0):
        return [
            e.episode_id
            for e in sample_offline_episodes(open_dataset(source), count, 8, seed).episodes
        ]

    assert sorted(name[:2] for name in sample_ids(data, 6)) == ["t0", "t0", "t1", "t1", "t2", "t2"]
    assert (
        sample_ids(data, 6)
        == sample_ids(shutil.copytree(data, data.with_name("copy")), 6)
        != sample_ids(data, 6, 1)
    )
    assert (
        set(sample_ids(data, 4)) < set(sample_ids(data, 7))
        and len(set(sample_ids(data, 99))) == 3 + 4 + 5
    )


def test_episodes_exclude_perturbations():
    dataset = open_dataset(RELEASED_DATASET)
    perturbed = {
        trajectory.name: trajectory.labels["perturbed"] for trajectory in dataset.stream([])
    }
    episodes = sample_offline_episodes(dataset, 99, 4, 0).episodes
    assert perturbed["1"].any() and {episode.trajectory for episode in episodes} == {"0", "1"}
    assert not any(perturbed[e.trajectory][e.frame : e.frame + 4].any() for e in episodes)


def test_scores_and_controls_match_analytic_values(run_offline, tmp_path):
    write_gnm(tmp_path / "recon" / "a", make_arc_poses(14, 0.2, 0))
    table = run_offline(tmp_path / "recon", "forward", "oracle")
    assert list(table.index) == [("forward", 4), ("forward", 8), ("oracle", 4), ("oracle", 8)]
    lag_m = 0.2 - 0.25 * 0.5  # in each frame, for a robot at 0.5 m/s
    row = table.loc["forward", 8]
    assert row["ate_m"] == pytest.approx(lag_m * np.sqrt(np.mean(np.arange(1, 9) ** 2)), 1e-5)
    assert (row["rpe_m"], row["rpe_units"], row["success"]) == pytest.approx((lag_m, lag_m * 4, 1))
    assert (
        row["latency_ms"] > 0 and row["peak_memory_mb"] > 10 and pd.isna(row["subject_consistency"])
    )
    assert table.loc["oracle", "ate_m"].tolist() == [0, 0]
    controls = pd.read_csv(tmp_path / "out" / "controls.csv").set_index(["agent", "horizon"])
    assert controls.loc["standing still", "success"].tolist() == [1, 0]
    assert controls.loc["going straight", "ate_m"].max() < 1e-9


def test_left_turn_has_positive_sign_and_beats_controls(run_offline, data, tmp_path):
    yaw_steps = {"navwam": 0.1, "navwam@mirror": -0.1}
    table = run_offline(
        data, *yaw_steps, create_agent=lambda c: ScriptedAgent((0.2, 0, yaw_steps[c.name]))
    )
    assert (
        table.loc["navwam", "ate_m"].max() < 1e-6
        and table.loc[("navwam@mirror", 8), "success"] == 0
    )
    assert table["ate_units"].isna().all()  # the spacing is unknown
    steps = pd.read_csv(tmp_path / "out" / "waypoints.csv").query("agent == 'navwam' and step > 1")
    assert (steps[["left_m", "yaw_rad", "recorded_left_m"]] > 0).all(axis=None)
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert re.search(r"At 8 frames, navwam has the lowest.*better than going straight", page)


def test_left_turn_is_plotted_leftwards():
    path = make_arc_poses(9, start=(0, 0, 0))[1:]
    rows = pd.DataFrame({"agent": ["a"], "recorded": [path], "predicted": [path]})
    svg = figures.plot_paths(rows, figures.assign_styles(["a"]))
    line = re.search(r'<path d="([^"]*)"[^>]*stroke: #0072b2', svg)[1]
    x_px, y_px = np.array(re.findall(r"[\d.]+", line), float).reshape(-1, 2).T
    assert x_px[-1] < x_px[0] and y_px[-1] < y_px[0] and "left (m)" in svg


def test_unreadable_trajectories_are_excluded_for_all_agents(run_offline, data, tmp_path, capsys):
    (data / "t0" / "traj_data.pkl").write_bytes(b"")
    (data / "t1" / "1.jpg").write_bytes(b"")  # only the agent with a history reads this frame
    write_gnm(data / "short", make_arc_poses(8))
    table = run_offline(
        data, "navwam@1", "navwam@4", create_agent=lambda c: ScriptedAgent(history=int(c.name[-1]))
    )
    assert set(table["episodes"]) == {5} and set(table["unreadable_trajectories"]) == {2}
    metadata = json.loads((tmp_path / "out" / "offline.json").read_text())
    assert list(metadata["unreadable"]) == ["t0", "t1"] and metadata["too_short"] == ["short"]
    for text in (capsys.readouterr().out, (tmp_path / "out/report.html").read_text("utf-8")):
        assert "2 of 4 trajectories are unreadable" in text and "1.jpg cannot be decoded" in text


def test_agent_error_fails_one_episode_and_keeps_means_finite(run_offline, data, tmp_path):
    agents = {"navwam": ScriptedAgent(failing_frame=7), "navwam@nan": ScriptedAgent((np.nan, 0, 0))}
    flags = {"create_agent": lambda config: agents[config.name], "horizons": (4,), "goal_offset": 8}
    with pytest.raises(UserError, match="navwam@nan failed in 12 episodes in a row"):
        run_offline(data, *agents, **flags)
    assert not list((tmp_path / "out" / "parts").glob("agent1*"))
    table = run_offline(data, *agents, **flags, keep_going=True)
    assert table["agent_errors"].tolist() == [1, 12] and table["success"].iloc[1] == 0
    stationary_score = pd.read_csv(tmp_path / "out" / "controls.csv")["ate_m"][0]
    assert table["ate_m"].tolist() == pytest.approx([stationary_score / 12, stationary_score], 1e-4)
    failed = pd.read_csv(tmp_path / "out" / "episodes.csv").dropna(subset="error").iloc[0]
    assert failed["episode_id"] == "t2/7" and "ZeroDivisionError: scripted" in failed["error"]


def test_training_data_is_rejected_after_renaming(run_offline, data, capsys):
    fingerprints = frozenset(
        [open_dataset(data, ["t1"]).read(0).trajectories[0].training_fingerprint]
    )
    (data / "t1").rename(data / "renamed")
    with pytest.raises(UserError, match=r"trained on 1 of these trajectories \(renamed\)"):
        run_offline(data, create_agent=lambda _: ScriptedAgent(training_scenes=fingerprints))
    run_offline(
        data,
        create_agent=lambda _: ScriptedAgent(training_scenes=fingerprints),
        allow_training_data=True,
    )
    assert "say nothing about new data" in capsys.readouterr().out
    scene = frozenset(["5752c1559330778359db"])
    with pytest.raises(UserError, match=r"the scenes of 1 .*--split val"):
        run_offline(RELEASED_DATASET, create_agent=lambda _: ScriptedAgent(training_scenes=scene))
    from_export = shutil.copytree(RELEASED_DATASET, data.parent / "from-export")
    manifest = from_export / "manifest.json"
    manifest.write_text(manifest.read_text().replace(*scene, "the exported file's"))
    with pytest.raises(UserError, match="the scenes of 1 "):
        run_offline(from_export, create_agent=lambda _: ScriptedAgent(training_scenes=scene))


def test_spacing_is_required_only_for_waypoint_unit_agents(run_offline, data, capsys):
    def create_unit_agent(config):
        return ScriptedAgent(
            (config.waypoint_spacing, 0, 0.1), waypoint_spacing_m=config.waypoint_spacing
        )

    with pytest.raises(UserError, match=r"vint works in waypoint units.*--spacing-m"):
        run_offline(data, "vint", create_agent=create_unit_agent)
    assert (
        run_offline(data, "vint", create_agent=create_unit_agent, spacing_m=0.2)["ate_units"].max()
        < 1e-6
    )
    assert "median recorded step" not in capsys.readouterr().out
    run_offline(data, "still", spacing_m=20.0, out="centimetres")
    assert "spacing is 20 m, but the median recorded step is 0.2 m" in capsys.readouterr().out


def test_index_reports_missing_trajectories_before_loading_agents(run_offline, data, tmp_path):
    rows = [("t0", 1, 8, 8), ("t1", 13, 8, 8), *((f"gone{n}", 4, 8, 8) for n in range(15))]
    (index := tmp_path / "navigation_eval.pkl").write_bytes(pickle.dumps(rows))
    with pytest.raises(UserError, match="--allow-missing") as error_info:
        run_offline(data, index=index, create_agent=lambda _: pytest.fail("an agent was loaded"))
    assert all(f"gone{n}:" in str(error_info.value) for n in range(15)) and "t1/13" in str(
        error_info.value
    )
    run_offline(data, "still", index=index, allow_missing=True)
    assert set(pd.read_csv(tmp_path / "out" / "episodes.csv")["episode_id"]) == {"t0/1"}


def test_presets_sample_test_split_regardless_of_seed(run_offline, tmp_path):
    for index in range(3):
        write_gnm(tmp_path / "gs" / f"t{index}", make_arc_poses(45, 0.12))
    tables = []
    for seed in (0, 1):
        table = run_offline(
            tmp_path / "gs", "still", preset="go_stanford", seed=seed, out=str(seed)
        )
        tables.append(pd.read_csv(tmp_path / str(seed) / "episodes.csv", dtype=str))
    assert tables[0].equals(tables[1]) and set(table["episodes"]) == {30}
    assert not set(tables[0]["trajectory"]) & set(open_dataset(f"{tmp_path / 'gs'}@train").names)
    assert np.allclose(table["ate_m"], table["ate_units"] * 0.12)
    with pytest.raises(UserError, match="which is recon"):
        run_offline((tmp_path / "gs").rename(tmp_path / "recon"), "still", preset="go_stanford")

    for scene in (*sit.TEST_SCENES[:2], "Lobby/Lobby_2"):
        write_sit(tmp_path / "sit" / scene, make_arc_poses(12))
    with pytest.raises(UserError, match="12 of 14 trajectories are unreadable"):
        run_offline(tmp_path / "sit", "still", preset="sit")
    run_offline(tmp_path / "sit", "still", preset="sit", allow_missing=True)
    assert set(pd.read_csv(tmp_path / "out/episodes.csv")["trajectory"]) == {*sit.TEST_SCENES[:2]}


def test_cem_sweep_runs_each_count_with_plans_ending_at_goal(run_offline, data, tmp_path):
    created = set()

    def create_planner(config):
        created.add((config.cem_candidates, config.cem_horizon))
        return ScriptedAgent(waypoint_interval_s=0.5)

    table = run_offline(
        data, "cosmos_cem", "navwam", create_agent=create_planner, cem_sweep=(32, 8), episodes=2
    )
    assert list(table.index.unique("agent")) == ["cosmos_cem@8", "cosmos_cem@32", "navwam"]
    assert {(8, 2), (8, 4), (32, 2), (32, 4)} < created and table["candidates"].iloc[2] == 32
    assert (tmp_path / "out" / "figures" / "sweep.pdf").is_file()


def test_resumed_job_adds_consistency_without_repeating_queries(
    run_offline, data, tmp_path, monkeypatch
):
    agent = ScriptedAgent()
    first = run_offline(data, create_agent=lambda _: agent, horizons=(4,), goal_offset=8)
    (tmp_path / "out" / "parts" / "agent0-h4-0000008.parquet").unlink()
    agent.observations.clear()

    monkeypatch.setattr(work_units, "_load_feature_model", lambda _: encode_frame_angles)
    flags = {"horizons": (4,), "goal_offset": 8, "features": "angles"}
    second = run_offline(data, create_agent=lambda _: agent, **flags)
    assert len(agent.observations) == 4 and first["ate_m"].equals(second["ate_m"])
    rows = pd.read_csv(tmp_path / "out" / "episodes.csv")
    assert np.allclose(rows["subject_consistency"], np.cos((30 - rows["frame"] - 4) / 50))
    stationary_score = pd.read_csv(tmp_path / "out" / "controls.csv")["subject_consistency"][0]
    assert stationary_score == pytest.approx(np.cos(4 / 50))
    with pytest.raises(UserError, match=r"other settings \(questions\)"):
        run_offline(data, create_agent=lambda _: agent, **flags, chain="recorded")


def test_shards_reproduce_unsharded_scores(run_offline, data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(work_units, "_load_feature_model", lambda _: encode_frame_angles)
    agents = {
        "navwam": ScriptedAgent(failing_frame=7),
        "navwam@straight": ScriptedAgent((0.2, 0, 0)),
    }
    flags = {"create_agent": lambda config: agents[config.name], "features": "angles"}
    expected = run_offline(data, *agents, **flags)
    unit_count = len(list(tmp_path.glob("out/parts/*.parquet")))
    for shard in ("2/3", "0/3"):
        assert run_offline(data, *agents, **flags, out="sharded", shard=shard) is None
        assert "This shard is done" in capsys.readouterr().out
        assert 0 < len(list(tmp_path.glob("sharded/parts/*.parquet"))) < unit_count
    actual = run_offline(data, *agents, **flags, out="sharded", shard="1/3")

    timings = ["latency_ms", "peak_memory_mb"]
    pd.testing.assert_frame_equal(actual.drop(columns=timings), expected.drop(columns=timings))
    assert actual[[*timings, "subject_consistency"]].notna().all(axis=None)
    for name in ("episodes.csv", "waypoints.csv", "controls.csv"):
        assert (tmp_path / "sharded" / name).read_bytes() == (tmp_path / "out" / name).read_bytes()
    assert json.loads((tmp_path / "sharded" / "offline.json").read_text())["complete"]


@pytest.mark.parametrize(("device", "expected"), [((), True), (("cuda:1",), False)])
def test_gpus_are_assigned_unless_device_has_index(
    run_offline, data, monkeypatch, device, expected
):
    requests = []

    def create_pool(_, assign_gpus):
        requests.append(assign_gpus)
        return create_in_process_pool()

    monkeypatch.setattr(ExecutionConfig, "create_pool", create_pool)
    run_offline(data, create_agent=lambda _: ScriptedAgent(), episodes=2, device=device)
    assert requests == [expected]


def test_dino_loads_from_directory_or_is_skipped_with_note(run_offline, data, tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    (directory := tmp_path / "dino").mkdir()
    flags = {"create_agent": lambda _: ScriptedAgent(), "features": str(directory), "episodes": 2}
    assert run_offline(data, **flags)["subject_consistency"].isna().all()
    assert "Subject consistency is left blank" in capsys.readouterr().out
    tiny = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(tiny).save_pretrained(directory)
    assert run_offline(data, **flags)["subject_consistency"].between(-1, 0.9999).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"horizons": (1,)}, "--horizons is 1"),
        ({"horizons": (30,)}, "gives no episode.*\n3 are too short"),
        ({"episodes": 0}, "--episodes is 0"),
        ({"episodes": 5, "preset": "sit"}, "Keep one"),
        ({"preset": "sit"}, "for sit data"),
        ({"goal_offset": 4}, "--goal-offset is 4"),
        ({"cem_sweep": (8,)}, "an agent that plans"),
        ({"spacing_m": float("nan")}, "--spacing-m is nan"),
    ],
)
def test_invalid_flags_raise_specific_errors(run_offline, data, flags, message):
    with pytest.raises(UserError, match=message):
        run_offline(data, "still", **flags)


def test_command_scores_shipped_policy_and_escapes_names(command, tmp_path):
    write_step_metadata(write_gnm(tmp_path / "data" / "=1+1&lt", make_arc_poses(12)).parent)
    flags = ["--data", tmp_path / "data", "--out", tmp_path / "out", "--features", "none"]
    flags += ["--agent", "navwam@<b>", "--checkpoint", "navwam-nano", "--workers", 1]
    assert "navwam@<b>" in command("offline", *flags)
    table = pd.read_csv(tmp_path / "out" / "offline.csv")
    assert table["horizon"].tolist() == [4, 8] and (table["flops"] > 1e6).all()
    assert table["ate_m"].between(0.001, 3).all() and table["agent_errors"].sum() == 0
    assert pd.read_csv(tmp_path / "out" / "episodes.csv")["trajectory"][0] == "'=1+1&lt"
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "<b>" not in page and "=1+1&amp;lt/3" in page and "predicts +8" in page
