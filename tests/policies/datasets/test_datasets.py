import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from policies.datasets import gnm, open_dataset, shards, sit, waypoint_units
from policies.datasets.index_files import read_index, read_names
from scenes.common.errors import UserError
from tests.support.recordings import (
    RELEASED_DATASET,
    decode_frame_index,
    make_arc_poses,
    write_gnm,
    write_sit,
    write_step_metadata,
)


def read_trajectories(source, **options):
    unreadable = []
    return list(open_dataset(source, **options).stream(unreadable)), dict(unreadable)


def make_object_array(cells):
    array = np.empty(len(cells), object)
    for index, cell in enumerate(cells):
        array[index] = cell
    return array


YAW_LAYOUTS = {
    "flat": lambda yaw: yaw,
    "column": lambda yaw: yaw[:, None],
    "nested": lambda yaw: make_object_array([np.array([angle]) for angle in yaw]),
    "mixed": lambda yaw: make_object_array(
        [np.array([a]) if n % 2 else a for n, a in enumerate(yaw)]
    ),
    "object column": lambda yaw: yaw[:, None].astype(object),
    "list of scalars": list,
    "big-endian": lambda yaw: yaw.astype(">f8"),
}


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("layout", YAW_LAYOUTS)
def test_every_yaw_layout_gives_the_same_poses(tmp_path, layout, protocol):
    poses = make_arc_poses(5)
    position = np.asfortranarray(poses[:, :2]).astype(object if layout == "nested" else float)
    write_gnm(
        tmp_path / "a", poses, protocol, yaw=YAW_LAYOUTS[layout](poses[:, 2]), position=position
    )
    world_poses = gnm.read_pose_file(tmp_path / "a" / gnm.POSES_FILE)[0]
    assert world_poses.dtype == np.float64
    assert np.array_equal(world_poses[:, [2, 0, 3]] * [-1, -1, 1], poses)


@pytest.mark.parametrize("write", [write_gnm, write_sit])
def test_left_turn_has_positive_forward_and_yaw_increments(tmp_path, write):
    write(tmp_path / "a", make_arc_poses(12, 0.2, 0.1))
    (trajectory,), _ = read_trajectories(tmp_path)
    assert np.allclose(trajectory.motion()[:-1], [0.2, 0, 0.1])
    assert [decode_frame_index(trajectory.view(frame)) for frame in range(12)] == list(range(12))
    chord_m = 0.2 * np.sin(11 * 0.05) / np.sin(0.05)  # Euclidean, not along the path
    assert trajectory.compute_distance_m(0, 11) == pytest.approx(chord_m)


def test_published_pose_files_match_their_raw_bytes(golden):
    files = sorted((golden.parent / "gnm").glob(f"*/{gnm.POSES_FILE}"))
    poses = [gnm.read_pose_file(file)[0] for file in files]
    assert [len(item) for item in poses] == [1, 82, 72]
    raw = files[1].read_bytes()
    assert poses[1][:, 3].tobytes() in raw and (-poses[1][:, [2, 0]]).tobytes() in raw


class MkdirOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_each_unreadable_trajectory_is_reported_with_its_cause(tmp_path):
    data, poses = tmp_path / "data", make_arc_poses(6)
    write_gnm(data / "sound", poses)
    write_gnm(data / "code", poses, yaw=MkdirOnUnpickle(tmp_path / "ran"))
    write_gnm(data / "quaternions", poses, yaw=np.zeros((6, 4)))
    write_gnm(data / "words", poses, yaw=["1"] * 6)
    write_gnm(data / "uneven", poses, yaw=poses[:5, 2])
    write_gnm(data / "nan", poses, yaw=np.array([0, 0, np.nan, 0, 0, 0]))
    write_gnm(data / "empty", poses[:0])
    (write_gnm(data / "gap", poses) / "3.jpg").unlink()
    (write_gnm(data / "no poses", poses) / gnm.POSES_FILE).unlink()
    truncated_path = write_gnm(data / "cut", poses) / gnm.POSES_FILE
    truncated_path.write_bytes(truncated_path.read_bytes()[:100])
    (data / "notes").mkdir()
    trajectories, unreadable = read_trajectories(data)
    assert [trajectory.name for trajectory in trajectories] == ["sound"]
    assert len(unreadable) == len(open_dataset(data)) - 1 == 9
    assert not (tmp_path / "ran").exists() and "mkdir" in unreadable["code"]
    for name in ("quaternions", "words", "uneven", "empty", "cut", "no poses"):
        assert str(data / name / gnm.POSES_FILE) in unreadable[name]
    assert "frame 2" in unreadable["nan"] and "frame 3" in unreadable["gap"]


@pytest.mark.parametrize(
    ("size", "crop_box"), [((160, 90), (20, 0, 140, 90)), ((80, 80), (0, 10, 80, 70))]
)
def test_camera_image_is_centre_cropped_to_four_by_three(tmp_path, size, crop_box):
    directory, image = write_gnm(tmp_path / "a", make_arc_poses(1)), Image.new("L", size)
    image.paste(255, crop_box)
    (directory / "0.jpg").unlink()
    image.save(directory / "000.PNG")
    (trajectory,), _ = read_trajectories(tmp_path)
    assert trajectory.view(0).shape == (224, 224, 3) and trajectory.view(0).min() == 255
    assert trajectory.decode_frame(0).size == (crop_box[2] - crop_box[0], crop_box[3] - crop_box[1])


def test_metadata_precedence_is_caller_then_file_then_directory_name(tmp_path):
    for name, expected_domain in (("Go-Stanford2", "go_stanford"), ("reconstruction", "other")):
        write_gnm(tmp_path / name / "a", make_arc_poses(2))
        assert open_dataset(tmp_path / name).domain == expected_domain
    directory = tmp_path / "reconstruction"
    (directory / "dataset.yaml").write_text(
        "\ufeffName: RECON\r\nstep_s: 0.2\r\n", encoding="utf-8"
    )
    assert (open_dataset(directory).step_s, open_dataset(directory).spacing_m) == (0.2, 0.25)
    assert open_dataset(directory, step_s=1.0).step_s == 1.0
    for text, cause in (("fps: 4", "unknown field 'fps'"), ("step_s: 0,2", "plain number")):
        (directory / "dataset.yaml").write_text(text)
        with pytest.raises(UserError, match=cause):
            open_dataset(directory)


@pytest.mark.parametrize("name", ["lab", "site_recon_10hz", "scand-slow"])
def test_unknown_frame_rate_raises_on_use(tmp_path, name):
    write_gnm(tmp_path / name / "a", make_arc_poses(2))
    dataset = open_dataset(tmp_path / name)
    with pytest.raises(UserError, match=r"frame rate .* is unknown.*dataset\.yaml"):
        _ = dataset.step_s
    assert (dataset.spacing_m, dataset.domain) == (None, "other")
    assert len(list(dataset.stream([]))) == 1  # reading needs no rate
    assert open_dataset(write_step_metadata(tmp_path / name, 0.1)).step_s == 0.1


@pytest.mark.parametrize("file_name", ["dataset.yml", "Dataset.YAML", "dataset.yaml.txt"])
def test_dataset_yaml_name_variants_are_read(tmp_path, file_name):
    directory = write_gnm(tmp_path / "recon" / "a", make_arc_poses(2)).parent
    (directory / file_name).write_text("step_s: 1/10")
    assert open_dataset(directory).step_s == 0.1
    (directory / "dataset.YML.txt").write_text("step_s: 0.5")
    with pytest.raises(UserError, match="Keep one"):
        open_dataset(directory)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step_s: 0.1\nstep_s: 0.5", "line 2: step_s is given twice"),
        ("step_s: 0.1\nStep_S: 0.5", "line 2: step_s is given twice"),
        ("step_s: 1:00", "step_s is '1:00'"),
        ("camera: 4.5", "whole number"),
    ],
)
def test_ambiguous_dataset_yaml_is_rejected(tmp_path, text, message):
    write_gnm(tmp_path / "a", make_arc_poses(2))
    (tmp_path / "dataset.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path)


def write_dataset_with_gaps(directory, failed_scenes, first_ids):
    """Write 34 trajectories for each of the scenes a, b and c as release 0.4.0 did; return ids."""
    rows = pd.read_parquet(shards.list_shard_paths(RELEASED_DATASET)[0])[:1].to_dict("list")
    all_ids = []
    for first_id in first_ids:
        ids = range(first_id, first_id + (2 if first_id % 34 else 32))
        trajectories = [{**rows, "trajectory_id": [id_]} for id_ in ids]
        shards.write_shard(directory / f"shard-{first_id:08d}.parquet", trajectories, {})
        all_ids += map(str, ids)
    manifest = shards.read_manifest(RELEASED_DATASET)
    manifest["settings"].update(trajectories=102, scenes=dict.fromkeys("abc", "fingerprint"))
    manifest.update(kept=len(all_ids), failed_scenes=dict.fromkeys(failed_scenes, "damaged"))
    (directory / shards.MANIFEST_FILE).write_text(json.dumps(manifest))
    return all_ids


@pytest.mark.parametrize(
    ("failed_scenes", "first_ids", "unused_id"),
    [("a", [34, 66, 68, 100], "0"), ("b", [0, 32, 68, 100], "67"), ("bc", [0, 32, 66], "101")],
)
def test_the_ids_of_failed_scenes_are_not_trajectories(
    tmp_path, failed_scenes, first_ids, unused_id
):
    expected_ids = write_dataset_with_gaps(tmp_path, failed_scenes, first_ids)
    trajectories, unreadable = read_trajectories(tmp_path)
    assert [item.name for item in trajectories] == expected_ids and not unreadable
    assert len(open_dataset(tmp_path)) == len(expected_ids)
    (last,), _ = read_trajectories(tmp_path, names=expected_ids[-1:])
    assert last.name == expected_ids[-1]
    with pytest.raises(UserError, match=f"no trajectory {unused_id}"):
        open_dataset(tmp_path, [unused_id])

    shards.list_shard_paths(tmp_path)[-1].unlink()
    if failed_scenes == "bc":  # the lost shard is of a scene that failed in part
        with pytest.raises(UserError, match="lacks the shards of 2 trajectories"):
            open_dataset(tmp_path)
    else:
        assert list(read_trajectories(tmp_path)[1]) == ["100", "101"]


def test_fingerprint_depends_on_content_and_not_on_path(tmp_path):
    write_step_metadata(write_gnm(tmp_path / "one" / "a", make_arc_poses(5)).parent)
    shutil.copytree(tmp_path / "one", tmp_path / "copy")
    assert open_dataset(tmp_path / "one").fingerprint == open_dataset(tmp_path / "copy").fingerprint
    write_gnm(tmp_path / "copy" / "b", make_arc_poses(5).astype(np.float32))
    write_gnm(tmp_path / "copy" / "c", make_arc_poses(5, turn_rad=0.11))
    assert open_dataset(tmp_path / "one").fingerprint != open_dataset(tmp_path / "copy").fingerprint
    a, b, c = (
        trajectory.training_fingerprint for trajectory in read_trajectories(tmp_path / "copy")[0]
    )
    assert a == b != c


def test_name_lists_and_splits_select_trajectories(tmp_path):
    data = tmp_path / "me@lab"
    for index in range(70):
        write_gnm(data / f"t{index}", make_arc_poses(1))
    assert [len(open_dataset(data).read(n).trajectories) for n in range(3)] == [32, 32, 6]
    train, test = (set(open_dataset(f"{data}@{split}").names) for split in ("train", "TEST"))
    assert len(train) + len(test) == len(train | test) == 70 and 0 < len(test) < 10
    (data / "names.txt").write_bytes(b"\xef\xbb\xbft3\r\n\r\n t1/ \r\nt3\r\ngone\r\n")
    trajectories, unreadable = read_trajectories(f"{data}@{data / 'names.txt'}")
    assert [item.name for item in trajectories] == ["t3", "t1"] and "is missing" in unreadable[
        "gone"
    ]
    (data / "names.txt").write_text("../t1")
    with pytest.raises(UserError, match="inside the dataset"):
        read_names(data / "names.txt")


def test_sit_uses_official_test_split_and_selected_camera(tmp_path):
    write_sit(tmp_path / "Lobby" / "Lobby_1", make_arc_poses(3), camera=5)
    write_sit(tmp_path / "Lobby" / "Lobby_2", make_arc_poses(3))
    assert open_dataset(f"{tmp_path}@train").names == ["Lobby/Lobby_2"]
    trajectories, unreadable = read_trajectories(f"{tmp_path}@test", camera=5)
    assert [item.name for item in trajectories] == ["Lobby/Lobby_1"]
    assert len(unreadable) == len(sit.TEST_SCENES) - 1 == 13
    (tmp_path / "val.txt").write_text("Lobby*Lobby_2*0\nLobby*Lobby_2*1\n")
    assert read_names(tmp_path / "val.txt") == ["Lobby/Lobby_2"]


def test_nwm_index_files_are_read_and_other_pickles_are_rejected(tmp_path):
    path, rows = tmp_path / "index.pkl", [("a", 3, 8, 8), ("b", np.int64(5), -4, 64)]
    for stored in (rows, (rows, [("a", 0)])):
        path.write_bytes(pickle.dumps(stored))
        assert read_index(path) == rows and read_names(path) == ["a", "b"]
    path.write_bytes(pickle.dumps({"yaw": [0]}))
    with pytest.raises(UserError, match="not an NWM index"):
        read_index(path)


def test_waypoint_encoding_round_trips_and_offsets_zero_motion():
    metres = np.random.default_rng(0).normal(size=(5, 2))
    for spacing_m in waypoint_units.SPACING_M.values():
        encoded = waypoint_units.encode_translation(metres, spacing_m)
        assert np.allclose(waypoint_units.decode_translation(encoded, spacing_m), metres)
        assert np.allclose(waypoint_units.encode_translation(np.zeros(2), spacing_m), [-1 / 3, 0])
    assert np.allclose(waypoint_units.encode_translation(np.array([1.25, -1.0]), 0.25), [1, -1])


def test_dataset_from_first_release_is_read_completely():
    table = pd.concat(map(pd.read_parquet, shards.list_shard_paths(RELEASED_DATASET)))
    trajectories, unreadable = read_trajectories(RELEASED_DATASET)
    assert not unreadable and [item.name for item in trajectories] == ["0", "1"]
    assert np.array_equal(
        np.concatenate([t.poses for t in trajectories]), table[["x", "y", "z", "yaw"]]
    )
    assert [image for item in trajectories for image in item.images] == table["image"].tolist()
    assert np.array_equal(trajectories[1].labels["action"][-2].ravel(), table["action"].iloc[-2])
    assert trajectories[0].goal_text is None and open_dataset(RELEASED_DATASET).domain == "houses"
    assert (
        trajectories[0].training_fingerprint
        == shards.read_manifest(RELEASED_DATASET)["settings"]["scenes"][trajectories[0].scene]
    )


def test_goal_text_is_optional_and_row_groups_are_read_selectively(tmp_path):
    shard_rows = [
        pd.read_parquet(path).to_dict("list") for path in shards.list_shard_paths(RELEASED_DATASET)
    ]
    shard_rows[1]["goal_text"] = ["the red sofa"] * len(shard_rows[1]["step"])
    shards.write_shard(tmp_path / "shard-00000000.parquet", shard_rows, {})
    shutil.copy(RELEASED_DATASET / shards.MANIFEST_FILE, tmp_path)
    assert [item.goal_text for item in read_trajectories(tmp_path)[0]] == [None, "the red sofa"]
    rows = shards.read_shard(tmp_path / "shard-00000000.parquet", only={"1"})
    assert set(rows["trajectory_id"]) == {1}
    assert open_dataset(tmp_path).read(0, only={"7"}) == ([], [])


@pytest.mark.parametrize("corrupt", [Path.unlink, lambda path: path.write_bytes(b"PAR1")])
@pytest.mark.parametrize("shard", [0, 1])
def test_trajectories_of_missing_or_corrupt_shard_are_reported(tmp_path, corrupt, shard):
    directory = shutil.copytree(RELEASED_DATASET, tmp_path / "data")
    corrupt(shards.list_shard_paths(directory)[shard])
    trajectories, unreadable = read_trajectories(directory)
    assert [item.name for item in trajectories] == [str(1 - shard)] and list(unreadable) == [
        str(shard)
    ]


def test_parent_or_child_of_dataset_directory_raises_with_remedy(tmp_path):
    write_gnm(tmp_path / "recon" / "a", make_arc_poses(2))
    for directory, message in (
        (".", "Choose from: .*recon"),
        ("recon/a", "parent directory"),
        ("no", "no dataset"),
    ):
        with pytest.raises(UserError, match=message):
            open_dataset(tmp_path / directory)
