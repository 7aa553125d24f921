import shutil

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from scenes.common.errors import UserError
from scenes.files.dataset_config import declare_z_up
from scenes.files.mesh import FILE_TO_WORLD
from scenes.files.placement import NO_OVERRIDES, PlacementOverrides, find_placement
from scenes.levelling import compute_angle_deg
from scenes.navmesh.builder import build_navmesh
from scenes.orientation import AXES, OrientationEstimator
from scenes.robot.profiles import PROFILES, Robot
from scenes.scene import Scene
from tests.support.meshes import create_box, create_furnished_room, write_scene

OUTDOORS = ["+y", "+x", "-x", "+z"]


def create_tilt(tilt_deg, seed):
    """Return a rotation matrix with a random yaw and `tilt_deg` in a random direction."""
    angles_deg = np.random.default_rng(seed).uniform(0, 360, 2)
    return Rotation.from_euler("yxy", [angles_deg[0], tilt_deg, angles_deg[1]], True).as_matrix()


@pytest.mark.parametrize(
    ("size", "omitted"),
    [
        ((3, 2.9, 3), []),
        ((20, 2.8, 2.4), []),
        ((20, 3.7, 1.5), []),
        ((30, 9, 30), []),
        ((27, 3.2, 2.5), OUTDOORS),
        ((20, 12, 2.6), OUTDOORS),
        ((20, 8, 2.6), OUTDOORS[:3]),
        ((20, 1, 20), [*OUTDOORS, "-z"]),
    ],
)
def test_gltf_convention_holds_unless_contradicted(tmp_path, size, omitted):
    path = write_scene(tmp_path / "a.glb", create_box((0, 0, 0), size, omitted))
    for overrides in (NO_OVERRIDES, PlacementOverrides(scale=1)):
        placement = find_placement(path, overrides)
        assert np.array_equal(placement.to_world, np.eye(3)) and placement.source == "format"


@pytest.mark.parametrize("omitted", [[], ["+y"], [*OUTDOORS, "-z"]])
def test_geometry_overrules_the_convention(tmp_path, omitted):
    path = write_scene(tmp_path / "a.glb", create_furnished_room(omitted=omitted) @ FILE_TO_WORLD)
    placement = find_placement(path, NO_OVERRIDES)
    assert placement.is_habitat_default and placement.source == "geometry"


def test_ceiling_fixtures_do_not_invert_an_empty_room():
    rails = [create_box((0.5, 2.3, z), (7.5, 2.8, z + 0.01))[:, ::-1] for z in (1, 2.5, 4)]
    room = np.concatenate([create_box((0, 0, 0), (8, 2.8, 5)), *rails])
    assert np.array_equal(OrientationEstimator(room, "room", False).find_up(AXES["y"]), AXES["y"])


def test_format_without_a_convention_needs_evidence():
    for name, to_file in {"y": np.eye(3), "z": FILE_TO_WORLD}.items():
        room = OrientationEstimator(create_furnished_room() @ to_file, "room", False)
        assert np.array_equal(room.find_up(None), AXES[name])
    corner = OrientationEstimator(create_box((0, 0, 0), (20, 3, 3), OUTDOORS), "corner", False)
    with pytest.raises(UserError, match=r"--up [yz] or --up [yz]"):
        corner.find_up(None)


@pytest.mark.parametrize("tilt_deg", [3, 12, 37, 45, 61, 118])
@pytest.mark.parametrize("noise_m", [0, 0.015])
def test_vertical_of_a_tilted_room_is_recovered(tilt_deg, noise_m):
    room, rotation = create_furnished_room(cell_m=0.15), create_tilt(tilt_deg, tilt_deg)
    room += noise_m * np.sin(room @ np.random.default_rng(0).normal(0, 300, (3, 3)))
    double_sided = np.concatenate([room, room[:, ::-1]]) @ rotation.T
    up = OrientationEstimator(double_sided, "room", False).find_up(AXES["y"])
    assert compute_angle_deg(up, rotation[:, 1]) < 0.5


@pytest.mark.parametrize("overrides", [NO_OVERRIDES, PlacementOverrides("y", 0.01)])
def test_tilted_scan_is_levelled_with_the_camera_at_its_stated_height(tmp_path, overrides):
    path = write_scene(tmp_path / "a.glb", 100 * create_furnished_room() @ create_tilt(37, 0).T)
    scene = Scene(path, Robot(), overrides)
    fields = scene.placement.to_json()
    assert (fields["up"], fields["scale"]) == ("y", 0.01)
    assert fields["tilt_deg"] == pytest.approx(37, abs=0.1)
    assert np.ptp(scene.mesh.triangles[..., 1]) == pytest.approx(2.6, abs=0.01)
    assert scene.camera_height_m == pytest.approx(Robot().camera_height_m, abs=0.005)


def test_sloping_floor_between_vertical_walls_is_not_levelled(tmp_path):
    room = create_box((0, 0, 0), (8, 2.6, 6), ["+y"])
    room[..., 1] += 0.1 * room[..., 0]
    placement = find_placement(write_scene(tmp_path / "a.glb", room), NO_OVERRIDES)
    assert np.array_equal(placement.to_world, np.eye(3))


def test_scene_with_a_navmesh_or_config_is_not_levelled(tmp_path):
    room = create_furnished_room() @ create_tilt(8, 0).T
    path = write_scene(tmp_path / "a.glb", room @ FILE_TO_WORLD)
    assert find_placement(path, NO_OVERRIDES).to_json()["tilt_deg"] == pytest.approx(8, abs=0.1)
    (tmp_path / "declared").mkdir()
    declare_z_up(declared := shutil.copyfile(path, tmp_path / "declared/a.glb"))
    assert find_placement(declared, NO_OVERRIDES).is_habitat_default
    build_navmesh(room, Robot(), path.with_suffix(".navmesh"), "room")
    for overrides in (NO_OVERRIDES, PlacementOverrides("z")):
        assert Scene(path, Robot(), overrides).placement.is_habitat_default


@pytest.mark.parametrize(("profile", "expected_m"), [("diablo", 0.65), ("habitat", 1.45)])
def test_raised_navmesh_is_kept_only_for_habitat_robots(tmp_path, profile, expected_m):
    room, robot = create_box((0, 0, 0), (6, 2.6, 5)), PROFILES[profile]
    path = write_scene(tmp_path / "a.glb", room @ FILE_TO_WORLD)
    build_navmesh(room + [0, 0.2, 0], robot, path.with_suffix(".navmesh"), "room")
    assert Scene(path, robot).camera_height_m == pytest.approx(expected_m, abs=1e-3)


def test_floor_that_faces_down_is_named_in_the_error(tmp_path):
    room = create_box((0, 0, 0), (6, 2.6, 5))
    is_floor = room[..., 1].max(1) == 0
    room[is_floor] = room[is_floor, ::-1]
    with pytest.raises(UserError, match="wound to face down"):
        _ = Scene(write_scene(tmp_path / "a.glb", room), Robot()).navmesh


def test_small_covered_island_excludes_its_roof_but_not_the_open_ground(tmp_path):
    ground, shed = create_box((0, 0, 0), (12, 1, 12), OUTDOORS), create_box((2, 0, 2), (5, 2.4, 5))
    path = write_scene(tmp_path / "a.glb", np.concatenate([ground, shed, shed[:, ::-1]]))
    scene = Scene(path, Robot(), PlacementOverrides("y", 1))
    assert scene.navmesh.polygons.corners[..., 1].max() == pytest.approx(2.4)
    assert scene.navmesh.polygons.corners[scene.floor_mask, :, 1].max() == pytest.approx(0)
    assert scene.navmesh.areas_m2[scene.floor_mask].sum() > 100
