import json

import pytest

import scenes
from harness.task.episode_file import read_episode_file
from scenes.catalog import list_scenes
from scenes.common.errors import UserError

PLY_HEADER = (
    "ply\nformat ascii 1.0\nelement vertex 3\nproperty float x\nelement face {}\nend_header\n"
)


def list_file_names(directory):
    return [scene.get_path().name for scene in list_scenes(directory, "val", 1)]


def test_a_directory_lists_one_mesh_per_scene(tmp_path, caplog):
    for name in ("a.glb", "a.obj", "a.fbx", "b.gltf", "b.bin", "c.OBJ", "c.mtl", "._c.obj"):
        (tmp_path / name).touch()
    for name, face_count in {"d": 1, "a_semantic": 1, "d.labels": 1, "c": 0}.items():
        (tmp_path / f"{name}.ply").write_text(PLY_HEADER.format(face_count))
    assert list_file_names(tmp_path) == ["a.glb", "b.gltf", "c.OBJ", "d.ply"]
    assert not caplog.text
    (tmp_path / "e.ply").write_text(PLY_HEADER.format(0))
    assert len(list_file_names(tmp_path)) == 4
    assert "e.ply is a point cloud" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("room.FBX", "an FBX model.*Blender"),
        ("room.usdz", "a USD model.*Blender"),
        ("room.e57", "a point cloud.*reconstruct"),
        ("room.spz", "a Gaussian splat.*mesh"),
    ],
)
def test_unsupported_formats_are_named_with_a_remedy(tmp_path, name, message):
    (tmp_path / name).write_bytes(bytes(100))
    with pytest.raises(UserError, match=f"{name} is {message}"):
        scenes.open_simulator(tmp_path / name, "embedded")
    with pytest.raises(UserError, match=f"{name} is {message}"):
        list_file_names(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("room.glb", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("room.gltf", '{"asset": {"version": "1.0"}}', "Export it as glTF 2.0"),
        ("room.zip", "PK", "an archive"),
        ("room.txt", "", r"not a \.glb, \.gltf, \.obj"),
    ],
)
def test_other_files_are_not_called_damaged(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        scenes.open_simulator(tmp_path / name, "embedded")


def test_rearrangement_episodes_are_named(tmp_path):
    episode = {"episode_id": "0", "scene_id": "flat", "rigid_objs": [], "targets": {}}
    (path := tmp_path / "episodes.json").write_text(json.dumps({"episodes": [episode]}))
    with pytest.raises(UserError, match="rearrangement episodes, which are unsupported"):
        read_episode_file(path)
