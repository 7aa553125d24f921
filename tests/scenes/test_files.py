import json
import math
import shutil

import numpy as np
import pytest

from harness.jobs.errors import SceneError, attribute_errors_to_scene
from scenes import cache
from scenes.catalog import list_scenes
from scenes.common.errors import UserError
from scenes.files.scene_file import read_mesh
from scenes.houses import benchmark_files
from scenes.houses.house import generate_house, get_house_file
from scenes.robot.profiles import Robot
from scenes.scene import Scene


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_generated_house_round_trips_through_glb(house):
    generated, loaded = generate_house("dev", 0)[0], read_mesh(house)
    order = np.argsort(generated.texture_ids, kind="stable")
    assert np.allclose(generated.triangles[order], loaded.triangles, atol=1e-5)
    assert np.allclose(generated.uvs[order], loaded.uvs, atol=1e-5)
    assert np.allclose(generated.tints[order], loaded.tints, atol=0.003)
    assert set(loaded.textures) <= set(generated.textures)


def test_splits_share_no_layout_or_texture():
    train, val = generate_house("train", 0)[0], generate_house("val", 0)[0]
    assert not np.allclose(train.triangles.max((0, 1)), val.triangles.max((0, 1)))
    assert not set(train.textures) & set(val.textures)


@pytest.mark.parametrize("index", range(6))
def test_largest_island_covers_most_of_the_house_floor(index):
    scene = Scene(get_house_file("dev", index), Robot())
    islands, areas_m2 = (
        scene.navmesh.polygons.islands[scene.floor_mask],
        scene.navmesh.areas_m2[scene.floor_mask],
    )
    assert np.bincount(islands, areas_m2).max() > max(0.85 * areas_m2.sum(), 20)


def test_benchmark_files_match_their_hash_and_size_limit(tmp_path, monkeypatch):
    assert benchmark_files.hash_directory(benchmark_files.DIRECTORY) == "78690154afce87b1de62"
    assert sum(path.stat().st_size for path in benchmark_files.DIRECTORY.rglob("*")) < 10e6
    assert get_house_file("val", 19).parent == benchmark_files.DIRECTORY
    copy = shutil.copytree(benchmark_files.DIRECTORY, tmp_path / "v1")
    (copy / "textures" / "007.jpg").write_bytes(b"")
    monkeypatch.setattr(benchmark_files, "DIRECTORY", copy)
    with pytest.raises(UserError, match="have changed"):
        benchmark_files.get_verified_directory.__wrapped__()


def test_hm3d_lists_each_scene_once(tmp_path, monkeypatch):
    create_files(tmp_path / "val/00800-a", "a.basis.glb", "a.glb", "a.semantic.glb", "._a.glb")
    create_files(tmp_path, "val/00801-b/b.glb", "train/00000-c/c.basis.glb")
    monkeypatch.setenv("HM3D_ROOT", str(tmp_path))
    scene_refs = list_scenes("hm3d", "val", 0)
    assert [(s.name, s.get_path().name) for s in scene_refs] == [
        ("a", "a.basis.glb"),
        ("b", "b.glb"),
    ]
    with pytest.raises(UserError, match="subdirectories: train, val"):
        list_scenes("hm3d", "minival", 0)


def test_scenes_with_one_file_name_get_different_names(tmp_path):
    create_files(tmp_path, "a/scene.glb", "b/scene.glb")
    assert [scene.name for scene in list_scenes(tmp_path, "val", 0)] == [
        "a/scene.glb",
        "b/scene.glb",
    ]


@pytest.mark.parametrize("limit", ["500MB", "1,5", "-1", "nan"])
def test_invalid_cache_limit_is_not_attributed_to_a_scene(tmp_path, monkeypatch, limit):
    monkeypatch.setenv("NAVWAM_CACHE", str(tmp_path))
    monkeypatch.setenv("NAVWAM_CACHE_GB", limit)
    for _ in range(2):
        with (
            pytest.raises(UserError, match="NAVWAM_CACHE_GB is") as raised,
            attribute_errors_to_scene("room"),
        ):
            cache.get_cached_directory("test", 0, lambda directory: None)
        assert not isinstance(raised.value, SceneError)


def test_dangling_config_links_do_not_make_scenes_unusable(tmp_path, box_room):
    directory = shutil.copytree(box_room().parent, tmp_path / "hm3d/val/00800-room")
    expected = Scene(directory / "room.glb", Robot()).navmesh.areas_m2.sum()
    (tmp_path / "hm3d/hm3d_basis.scene_dataset_config.json").symlink_to(tmp_path / "moved.json")
    config = {"stages": {"paths": {".json": ["*"]}}}
    (tmp_path / "hm3d/val/val.scene_dataset_config.json").write_text(json.dumps(config))
    (directory / "other.stage_config.json").symlink_to(tmp_path / "moved.json")
    (scene,) = list_scenes("hm3d", "val", 0, tmp_path / "hm3d")
    assert scene.load(Robot()).navmesh.areas_m2.sum() == expected > 50


def test_stored_navmesh_is_ignored_when_max_climb_differs(box_room):
    path = box_room(blocks=[((4, 8), (0, 0.15), (0, 8))])
    climbing_robot = Robot(max_climb_m=0.2)
    shutil.copyfile(Scene(path, climbing_robot).navmesh_path, path.with_suffix(".navmesh"))
    assert Scene(path, climbing_robot).navmesh_path == path.with_suffix(".navmesh")
    lengths_m = [
        Scene(path, r).navmesh.geodesic((2, 0, 4), (6, 0.15, 4)) for r in (climbing_robot, Robot())
    ]
    assert lengths_m == [pytest.approx(4, abs=0.1), math.inf]
