import json
import logging
import shutil

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import scenes
from scenes.catalog import list_scenes
from scenes.common.errors import UserError
from scenes.files.placement import PlacementOverrides
from scenes.robot.profiles import Robot
from scenes.scene import Scene

POSES = np.array([[2, 0, 2, 1], [3, 0, 4, -2]], float)
ROTATIONS_DEG = {"z": ("x", 0), "y": ("x", -90), "-z": ("x", 180), "x": ("xz", (-90, -90))}
Y_UP = {"up": [0, 1, 0], "front": [0, 0, -1]}


@pytest.fixture
def export_scene(edit_glb):
    """A writer of a Z-up scene in metres with another axis, unit or origin, and no config."""

    def write_export(source, up="y", unit_m=1.0, offset_m=(0, 0, 0)):
        rotation = Rotation.from_euler(*ROTATIONS_DEG[up], degrees=True).as_quat().tolist()
        transform = {"scale": [1 / unit_m] * 3, "translation": [x / unit_m for x in offset_m]}
        return edit_glb(source, lambda d, _: d["nodes"][0].update(rotation=rotation, **transform))

    return write_export


def get_extent_m(scene):
    return np.ptp(scene.geometry.boxes[0].reshape(2, 3), axis=0)


@pytest.mark.parametrize(
    ("up", "unit_m"),
    [("y", 1), ("z", 1), ("y", 0.001), ("z", 0.01), ("y", 0.0254), ("x", 1), ("-z", 1)],
)
def test_common_up_axes_and_units_are_estimated(house, export_scene, backend, psnr_db, up, unit_m):
    with scenes.open_simulator(house, backend) as simulator:
        expected = simulator.render(POSES)
    with scenes.open_simulator(export_scene(house, up, unit_m), backend) as simulator:
        assert psnr_db(simulator.render(POSES), expected).min() > 40


def test_distant_scene_is_recentred_without_precision_loss(house, export_scene, backend, psnr_db):
    offset_m = np.array([512_345.0, 0, -4_101_234.0])
    with scenes.open_simulator(house, backend) as simulator:
        expected, area_m2 = simulator.render(POSES), simulator.scene.navmesh.areas_m2.sum()
    with scenes.open_simulator(export_scene(house, "y", 0.001, offset_m), backend) as simulator:
        shifted = POSES + np.append(offset_m + simulator.scene.placement.shift_m, 0)
        assert (
            np.abs(shifted).max() < 30 and psnr_db(simulator.render(shifted), expected).min() > 40
        )
        assert simulator.scene.navmesh.areas_m2.sum() == pytest.approx(area_m2, rel=0.02)


def test_ambiguous_placement_error_names_the_required_flag(house, box_room, export_scene):
    height_m = get_extent_m(Scene(house, Robot()))[1]
    for path, flag, overrides, expected_m in [
        (export_scene(box_room(4, 4.2), "z"), "--up z", PlacementOverrides("+Z"), 2.5),
        (export_scene(house, "y", 0.3048), "--scale", PlacementOverrides(scale=0.3048), height_m),
        (export_scene(house, "y", 10), "--scale", PlacementOverrides(scale=10), height_m),
    ]:
        with pytest.raises(UserError, match=flag):
            Scene(path, Robot())
        assert get_extent_m(Scene(path, Robot(), overrides))[1] == pytest.approx(
            expected_m, abs=1e-3
        )
    for invalid in ({"up": "w"}, {"scale": 0}, {"scale": float("nan")}):
        with pytest.raises(UserError, match=f"--{next(iter(invalid))} is"):
            PlacementOverrides(**invalid)


def test_sibling_navmesh_implies_z_up_metres_and_is_validated(box_room, export_scene, caplog):
    cube = box_room(3, 3, height=2.9)
    z_up, y_up = export_scene(cube, "z"), export_scene(cube, "y")
    for path in (z_up, y_up):
        shutil.copy(Scene(cube, Robot()).navmesh_path, path.with_suffix(".navmesh"))
    assert Scene(z_up, Robot()).navmesh_path.parent == z_up.parent
    with pytest.raises(UserError, match=r"No floor .* just under scene\.navmesh.* --up y"):
        Scene(y_up, Robot())
    assert Scene(y_up, Robot(), PlacementOverrides("y")).navmesh_path.parent == y_up.parent
    with caplog.at_level(logging.WARNING):
        assert (
            Scene(z_up, Robot(), PlacementOverrides(scale=0.5)).navmesh_path.parent != z_up.parent
        )
    assert "No floor" in caplog.text


def test_basis_file_uses_the_habitat_default_placement(golden_scene):
    assert Scene(golden_scene("cracker-box"), Robot()).placement.is_habitat_default


def test_unconverted_hotel_room_renders_and_evaluates(
    golden, golden_scene, backend, in_process_command, psnr_db, tmp_path
):
    published = golden.parent / "hotel-room-as-published.glb"
    poses = json.loads((golden / "expected/hotel-room/cases.json").read_text())["poses"]
    paths = published, golden_scene("hotel-room")
    views = [scenes.open_simulator(path, backend).render(poses) for path in paths]
    if backend == "embedded":
        assert psnr_db(*views).min() > 40
    else:  # rounding in the driver decides which pixels of an outline show on its wall
        assert (np.abs(views[0] - views[1].astype(int)).max(3) > 8).mean((1, 2)).max() < 0.02
    flags = ["--agent", "oracle", "--episodes", 6, "--tiers", "ahead", "turn", "--out", tmp_path]
    assert "6/6" in in_process_command(
        "closed_loop", "--scenes", published, "--sim", backend, *flags
    )


@pytest.mark.parametrize(
    "stages",
    [
        {"default_attributes": Y_UP, "paths": {".glb": ["edit*/*.glb"]}},
        {"default_attributes": Y_UP, "paths": {".glb": ["edit0"]}},
        {"default_attributes": {"up": [0, 0, 1]}, "paths": {".json": ["configs"]}},
        {"default_attributes": Y_UP},
        {"configs": [{"attributes": {"render_asset": "edit0/scene.glb", **Y_UP}}]},
    ],
)
def test_dataset_config_is_found_and_applied(box_room, export_scene, tmp_path, stages):
    path, config = (
        export_scene(box_room(3, 3.1, height=2.9)),
        tmp_path / "a.scene_dataset_config.json",
    )
    config.write_text(json.dumps({"stages": stages}), encoding="utf-8-sig")
    (tmp_path / "configs").mkdir()
    stage = {"render_asset": "../edit0/scene.glb", **Y_UP}
    (tmp_path / "configs/room.stage_config.json").write_text(json.dumps(stage))
    (scene_ref,) = list_scenes(config, "val", 0)
    for scene in (Scene(path, Robot()), scene_ref.load(Robot())):
        assert get_extent_m(scene) == pytest.approx([3, 2.9, 3.1])


def test_a_config_for_other_scenes_is_ignored(house, export_scene, tmp_path):
    stages = {"default_attributes": {"up": [0, 0, 1]}, "paths": {".glb": ["train/*.glb"]}}
    (tmp_path / "hm3d.scene_dataset_config.json").write_text(json.dumps({"stages": stages}))
    assert get_extent_m(Scene(export_scene(house), Robot())) == pytest.approx(
        get_extent_m(Scene(house, Robot()))
    )


def test_conflicting_or_invalid_configs_are_rejected(box_room, export_scene, tmp_path):
    path = export_scene(box_room(3, 3, height=2.9), "y", 0.01)

    def write_config(name, **attributes):
        config = tmp_path / f"{name}.scene_dataset_config.json"
        config.write_text(json.dumps({"stages": {"default_attributes": attributes}}))
        return config

    valid_config = write_config("a", units_to_meters=0.01, **Y_UP)
    invalid_config = write_config("b", up=[0, 1, 0], front=[0, 1, 0])
    with pytest.raises(UserError, match="--scene-config"):
        Scene(path, Robot())
    with pytest.raises(UserError, match="perpendicular"):
        Scene(path, Robot(), PlacementOverrides(config=invalid_config))
    assert get_extent_m(Scene(path, Robot(), PlacementOverrides(config=valid_config)))[
        1
    ] == pytest.approx(2.9)
