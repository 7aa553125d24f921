import io
import json
import pickle
import pickletools
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from harness.export_data import Flags, main
from policies.datasets import export_lerobot, open_dataset, shards, statistics
from scenes.common.errors import UserError
from tests.support.recordings import (
    RELEASED_DATASET,
    make_arc_poses,
    write_gnm,
    write_step_metadata,
)


def test_gnm_export_round_trips_and_resumes(tmp_path):
    flags = Flags(str(RELEASED_DATASET), "gnm", tmp_path, keep_pushes=True)
    main(flags)
    shutil.rmtree(tmp_path / "1")
    main(flags)  # resumes
    copy = open_dataset(f"{tmp_path}@{tmp_path / 'traj_names.txt'}")
    assert (len(copy), copy.step_s, copy.spacing_m) == (2, 0.5, 0.25)
    for original, exported in zip(open_dataset(RELEASED_DATASET).stream([]), copy.stream([])):
        assert np.allclose(original.motion(), exported.motion())
        assert (original.fingerprint, original.training_fingerprint) == (
            exported.fingerprint,
            exported.training_fingerprint,
        )
        assert (
            np.abs(original.view(3, 8).astype(int) - exported.view(3, 8)).mean() < 3
        )  # nothing is cropped

    raw = (tmp_path / "1" / "traj_data.pkl").read_bytes()
    record = pickle.loads(raw)
    assert record["position"].shape == (len(original), 2) and record["yaw"].shape == (
        len(original),
    )
    assert np.array_equal(record["action"], original.labels["action"])
    assert not any(
        "core" in str(argument) for _, argument, _ in pickletools.genops(raw)
    )  # NumPy 1 and 2


def test_a_lerobot_export_indexes_every_frame_across_files(tmp_path, monkeypatch):
    monkeypatch.setattr(export_lerobot, "_FILE_MB", 0)
    main(Flags(str(RELEASED_DATASET), "lerobot", tmp_path, keep_pushes=True))
    info, stats = (
        json.loads((tmp_path / "meta" / f"{n}.json").read_text()) for n in ("info", "stats")
    )
    assert [info[key] for key in ("fps", "total_episodes", "total_frames")] == [2, 2, 41]
    episodes = pd.read_parquet(tmp_path / "meta" / "episodes").to_dict("records")
    actions = []
    for episode, shard in zip(episodes, shards.list_shard_paths(RELEASED_DATASET)):
        location = {key: episode[f"data/{key}"] for key in ("chunk_index", "file_index")}
        rows = pd.read_parquet(tmp_path / info["data_path"].format(**location))
        source = pd.read_parquet(shard)
        assert set(rows) == set(info["features"]) == set(stats)
        assert list(rows["index"]) == [
            *range(episode["dataset_from_index"], episode["dataset_to_index"])
        ]
        assert [cell["bytes"] for cell in rows["observation.images.front"]] == list(source["image"])
        assert rows["observation.images.goal"][0]["bytes"] == source["image"].iloc[-1]
        assert np.array_equal(np.stack(rows["action"]), np.stack(source["action"])[:, :3])
        assert np.allclose(rows["timestamp"], source["time_s"])
        actions += list(rows["action"])
    assert np.allclose(stats["action"]["std"], np.std(actions, 0), atol=1e-6)
    assert np.shape(stats["observation.images.front"]["mean"]) == (3, 1, 1)


@pytest.mark.parametrize("kind", ["gnm", "lerobot"])
def test_corrupt_image_excludes_and_reports_one_trajectory(tmp_path, capsys, kind):
    (write_gnm(tmp_path / "in" / "a", make_arc_poses(3)) / "1.jpg").write_bytes(b"not an image")
    (write_gnm(tmp_path / "in" / "b", make_arc_poses(3)) / "goal.txt").write_text("the lift\n")
    main(Flags(str(write_step_metadata(tmp_path / "in")), kind, tmp_path / "out"))
    assert "1 of 2 trajectories are unreadable:\n  a: " in capsys.readouterr().out
    assert list(json.loads((tmp_path / "out" / "export.json").read_text())["unreadable"]) == ["a"]
    if kind == "gnm":
        assert [t.goal_text for t in open_dataset(tmp_path / "out").stream([])] == ["the lift"]
    else:
        assert list(pd.read_parquet(tmp_path / "out/meta/tasks.parquet").index) == ["the lift"]
        image = pd.read_parquet(tmp_path / "out" / "data")["observation.images.goal"][0]["bytes"]
        assert Image.open(io.BytesIO(image)).size == (224, 224)
    with pytest.raises(UserError, match="already holds other files"):
        main(Flags(str(RELEASED_DATASET), kind, tmp_path / "in"))


def test_gnm_export_contains_only_unperturbed_motion(tmp_path):
    main(Flags(str(RELEASED_DATASET), "gnm", tmp_path))
    source = pd.concat(map(pd.read_parquet, shards.list_shard_paths(RELEASED_DATASET)))
    segments, exported_motion_count = list(open_dataset(tmp_path).stream([])), 0
    for segment in segments:
        record = pickle.loads((tmp_path / segment.name / "traj_data.pkl").read_bytes())
        assert np.abs(segment.motion() - record["action"][:, 0])[:-1].max() < 0.02
        exported_motion_count += len(segment) - 1
    assert source["perturbed"].any()
    assert exported_motion_count == (~source["perturbed"]).sum() - 2  # less the last frames
    expected_fingerprints = {
        trajectory.training_fingerprint for trajectory in open_dataset(RELEASED_DATASET).stream([])
    }
    assert {segment.training_fingerprint for segment in segments} == expected_fingerprints


def test_an_export_keeps_its_domain_and_the_users_dataset_yaml(tmp_path):
    main(Flags(str(RELEASED_DATASET), "gnm", tmp_path))
    assert open_dataset(tmp_path).domain == "houses"
    main(Flags(str(RELEASED_DATASET), "gnm", write_step_metadata(tmp_path, 0.4)))
    assert open_dataset(tmp_path).step_s == 0.4


def test_lerobot_episode_ends_at_perturbation_and_keeps_goal(tmp_path, capsys):
    main(Flags(str(RELEASED_DATASET), "lerobot", tmp_path))
    rows = pd.read_parquet(tmp_path / "data")
    source = pd.concat(map(pd.read_parquet, shards.list_shard_paths(RELEASED_DATASET)))
    assert np.array_equal(np.stack(rows["action"]), np.stack(source["action"])[:, :3])
    is_last_frame = ~rows["episode_index"].duplicated(keep="last")
    assert rows["perturbed"].any() and not rows["perturbed"][~is_last_frame].any()
    expected_goals = source.groupby("trajectory_id")["image"].transform("last").tolist()
    assert [cell["bytes"] for cell in rows["observation.images.goal"]] == expected_goals

    (tmp_path / "meta/info.json").write_text("edited")
    main(Flags(str(RELEASED_DATASET), "lerobot", tmp_path))
    assert (tmp_path / "meta/info.json").read_text() == "edited"
    assert "already complete" in capsys.readouterr().out


def test_a_damaged_image_removes_every_segment_of_its_trajectory(tmp_path):
    perturbed = np.arange(6) == 2
    write_gnm(tmp_path / "in" / "a", make_arc_poses(6), perturbed=perturbed)
    (
        write_gnm(tmp_path / "in" / "b", make_arc_poses(6), perturbed=perturbed) / "5.jpg"
    ).write_bytes(b"")
    main(Flags(str(write_step_metadata(tmp_path / "in")), "gnm", tmp_path / "out"))
    assert open_dataset(tmp_path / "out").names == ["a-0", "a-3"]


def test_quantiles_are_unbiased_after_subsampling(monkeypatch):
    monkeypatch.setattr(statistics, "_SAMPLE_ROWS", 2000)
    running = statistics.RunningStatistics()
    for rows in np.linspace(0, 1, 50_000).reshape(100, -1, 1):  # early rows differ from late ones
        running.add_rows(rows, len(rows))
    summary = running.compute_summary()
    assert np.allclose([summary[q][0] for q in ("q10", "q50", "q90")], [0.1, 0.5, 0.9], atol=0.03)
    assert (summary["min"], summary["max"], summary["count"]) == ([0], [1], [50_000])
