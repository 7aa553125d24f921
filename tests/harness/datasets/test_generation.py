import itertools
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock

import scenes
from policies.datasets import open_dataset
from scenes.houses.house import get_house_file
from scenes.robot.frames import to_body
from scenes.robot.images import decode_image

POSE = ["x", "y", "z", "yaw"]


def read_frames(directory):
    return pd.concat(map(pd.read_parquet, sorted(directory.glob("*.parquet"))), ignore_index=True)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


def test_every_trajectory_ends_at_its_goal_and_is_labelled(dataset):
    frames, manifest = read_frames(dataset), json.loads((dataset / "manifest.json").read_text())
    assert frames.trajectory_id.nunique() == manifest["kept"] == 12
    assert (len(frames), manifest["simulator"]) == (manifest["frames"], "embedded")
    assert np.allclose(frames.value, np.clip(1 - frames.geodesic_m / manifest["d_max"], 0, 1))
    for _, rows in frames.groupby("trajectory_id"):
        assert list(rows.step) == list(range(len(rows))) == list(rows.time_s * 2)
        assert rows.geodesic_m.iloc[0] >= 2 and rows.geodesic_m.iloc[-1] < 0.1


def test_images_and_distances_match_recorded_poses(dataset):
    rows = read_frames(dataset).query("trajectory_id == 0")
    poses = rows[POSE].to_numpy()
    with scenes.open_simulator(get_house_file("train", 0), "embedded") as simulator:
        stored = np.array([decode_image(data) for data in rows.image], float)
        assert np.abs(stored - simulator.render(poses)).mean() < 4
        assert [simulator.geodesic(p, poses[-1]) for p in poses] == pytest.approx(
            rows.geodesic_m, abs=0.1
        )
        for a, b in itertools.pairwise(poses):
            assert simulator.geodesic(a, b) <= 0.2501


def test_action_label_is_the_experts_at_perturbed_steps(dataset):
    frames = read_frames(dataset)
    poses, has_next = frames[POSE].to_numpy(), (frames.step.shift(-1) > 0)[:-1]
    errors = np.abs(to_body(poses[:-1], poses[1:]) - np.stack(frames.action)[:-1, :3]).max(1)
    is_perturbed = frames.perturbed[:-1]
    assert errors[has_next & ~is_perturbed].max() < 0.005
    assert is_perturbed.sum() > 20 and np.median(errors[is_perturbed]) > 0.1


def test_resuming_with_other_workers_gives_the_same_bytes(
    command, dataset, dataset_flags, tmp_path
):
    directory = shutil.copytree(dataset, tmp_path / "copy")
    kept, deleted = sorted(directory.glob("*.parquet"))
    deleted.unlink()
    write_time_ns = kept.stat().st_mtime_ns
    command(
        "generate", *dataset_flags, "--workers", 1, "--out", directory, env={"PYTHONHASHSEED": "7"}
    )
    assert read_files(directory) == read_files(dataset)
    assert kept.stat().st_mtime_ns == write_time_ns


def test_output_directory_is_never_shared_or_overwritten(
    in_process_command, dataset, dataset_flags, tmp_path
):
    def get_error_output(directory, *flags):
        return in_process_command(
            "generate", *dataset_flags, *flags, "--out", directory, fails=True
        )

    before = read_files(dataset)
    assert "other settings (seed)" in get_error_output(dataset, "--seed", 1)
    with FileLock(dataset / ".lock"):
        assert "Another process" in get_error_output(dataset)
    (tmp_path / "thesis.tex").touch()
    assert "other files" in get_error_output(tmp_path)
    assert read_files(dataset) == before


@pytest.mark.parametrize(("split", "scene"), [("train", "PlainHouse0"), ("val", "SplitLevel1")])
def test_hm3d_layout(in_process_command, golden, backend, split, scene, tmp_path):
    scene_flags = ["--scenes", "hm3d", "--hm3d-root", golden / "hm3d", "--sim", backend]
    in_process_command(
        "generate", *scene_flags, "--split", split, "--trajectories", 3, cwd=tmp_path
    )
    (directory,) = (tmp_path / "data").iterdir()
    assert read_frames(directory).groupby("trajectory_id").scene.first().tolist() == [scene] * 3
    assert json.loads((directory / "manifest.json").read_text())["simulator"] == backend
    assert open_dataset(directory).domain == "hm3d"


def test_failed_scene_is_reported_and_other_scenes_are_kept(command, box_room, tmp_path):
    scenes = shutil.copytree(box_room().parent, tmp_path / "scenes")
    (scenes / "cut.glb").write_bytes((scenes / "room.glb").read_bytes()[:500])
    flags = ["--scenes", scenes, "--trajectories", 4, "--tiers", "ahead", "--workers", 1]
    output = command("generate", *flags, "--out", tmp_path / "data")
    assert "cut.glb is damaged" in output and "Kept 2 " in output
    assert list(json.loads((tmp_path / "data/manifest.json").read_text())["failed_scenes"]) == [
        "cut"
    ]
    unreadable = []
    names = [each.name for each in open_dataset(tmp_path / "data", ["3"]).stream(unreadable)]
    assert names == ["3"] and not unreadable
