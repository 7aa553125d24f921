import itertools
import json
import math
from dataclasses import replace

import numpy as np
import psutil
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

import scenes
from scenes.common.errors import UserError
from scenes.files.mesh import CLAMP, MIRROR, REPEAT
from scenes.files.scene_file import read_mesh
from scenes.files.write_glb import write_glb
from scenes.robot.profiles import Robot
from scenes.simulators.base import CameraPose


def sample_poses(scene, count):
    rng = np.random.default_rng(0)
    return np.column_stack(
        [scene.navmesh.sample_points(rng, count, scene.floor_mask), rng.uniform(-3, 3, count)]
    )


@pytest.mark.parametrize("name", ["PlainHouse0", "SplitLevel1", "cracker-box", "hotel-room"])
def test_frames_match_recorded_habitat_frames(golden, golden_scene, renderer, psnr_db, name):
    directory = golden / "expected" / name
    poses = json.loads((directory / "cases.json").read_text())["poses"]
    with scenes.open_simulator(golden_scene(name), renderer, "habitat") as simulator:
        views, depths_m = simulator.render_with_depth(poses)
    expected = [Image.open(directory / f"{i:02d}.png").convert("RGB") for i in range(len(poses))]
    expected_mm = [Image.open(directory / f"{i:02d}.depth_mm.png") for i in range(len(poses))]
    if (renderer, name) == ("habitat", "hotel-room"):
        # Its doubleSided materials need a converted copy, whose z-fighting is not the recorded one.
        with scenes.open_simulator(golden_scene(name), "embedded", "habitat") as simulator:
            expected = simulator.render(poses)
    # Rounding decides where the hotel's outlines show on its walls; docs/parity.md has more.
    assert psnr_db(views, np.array(expected)).min() > (24 if name == "hotel-room" else 45)
    assert np.mean(np.abs(depths_m * 1000 - np.array(expected_mm)) < 2) > 0.995


@pytest.mark.parametrize("size_px", [224, 100])
def test_camera_has_the_robot_height_and_field_of_view(box_room, renderer, size_px):
    with scenes.open_simulator(box_room(), renderer, Robot(image_px=size_px)) as simulator:
        views, depths_m = simulator.render_with_depth([[1, 0, 3, 0], [1, 0, 3, math.pi / 2]])
    centre = size_px // 2
    assert views[:, centre, centre].tolist() == [[255, 0, 0], [0, 255, 0]]
    assert depths_m[:, centre, centre] == pytest.approx([3, 1], abs=1e-3)
    red = (views[0] == [255, 0, 0]).all(2)
    corner_column = centre * (1 - 1 / 3 / math.tan(math.radians(40)))
    floor_row = centre * (1 + 0.65 / 3 / math.tan(math.radians(32)))
    assert np.flatnonzero(red[centre])[0] == pytest.approx(corner_column, abs=1)
    assert np.flatnonzero(red[:, centre])[-1] + 1 == pytest.approx(floor_row, abs=1)


def test_back_faces_are_culled_and_the_background_is_black(box_room, renderer):
    with scenes.open_simulator(box_room(), renderer) as simulator:
        views, depths_m = simulator.render_with_depth([[4, 0, 10, 0], [4, 0, 10, math.pi]])
    assert depths_m[0, 112, 112] == pytest.approx(10, abs=1e-2)
    assert not views[1].any() and not depths_m[1].any()


def test_a_house_has_no_cracks_and_a_view_does_not_depend_on_its_batch(house):
    with scenes.open_simulator(house, "embedded") as simulator:
        poses = sample_poses(simulator.scene, 60)
        views, depths_m = simulator.render_with_depth(poses)
        assert np.mean(depths_m == 0) < 1e-5
        assert np.array_equal(simulator.render(poses[::-1])[::-1], views)


@pytest.mark.usefixtures("habitat")
def test_both_simulators_agree_on_a_generated_house(house, psnr_db):
    with (
        scenes.open_simulator(house, "embedded") as embedded,
        scenes.open_simulator(house) as reference,
    ):
        assert type(reference) is not type(embedded)
        poses = sample_poses(embedded.scene, 30)
        assert psnr_db(embedded.render(poses), reference.render(poses)).min() > 38
        for a, b in itertools.pairwise(poses):
            assert embedded.geodesic(a, b) == pytest.approx(reference.geodesic(a, b), abs=1e-3)
            for sliding in (True, False):
                reached = reference.try_step(a, a + 0.4, sliding)
                assert embedded.try_step(a, a + 0.4, sliding) == pytest.approx(reached, abs=1e-3)


def test_closing_twice_and_reopening_works(house, renderer):
    views = []
    for _ in range(2):
        with scenes.open_simulator(house, renderer) as simulator:
            views.append(simulator.render([[2, 0, 2, 1]]))
            simulator.close()
    assert views[0].any() and np.array_equal(*views)


def test_simulators_can_be_open_together_and_close_in_any_order(house, box_room, renderer):
    first = scenes.open_simulator(box_room(), renderer)
    with scenes.open_simulator(house, renderer) as second:
        before = second.render([[2, 0, 2, 1]])
        assert first.render([[1, 0, 3, 0]])[0, 112, 112].tolist() == [255, 0, 0]
        first.close()
        assert before.any() and np.array_equal(second.render([[2, 0, 2, 1]]), before)


def test_render_camera_supports_any_pitch_and_field_of_view(box_room, renderer):
    with scenes.open_simulator(box_room(), renderer) as simulator:
        level = simulator.render_camera(CameraPose((1, 0.65, 3), (0, 0, 0, 1), 80, 64))
        assert np.array_equal(level, simulator.render([[1, 0, 3, 0]])[0])
        pitch_down = Rotation.from_euler("x", -30, degrees=True).as_quat()
        tilted = simulator.render_camera(CameraPose((4, 2, 3), tuple(pitch_down), 20, 40))
    below_axis_rad = math.atan(2 / 3) - math.radians(30)
    floor_row = 112 * (1 + math.tan(below_axis_rad) / math.tan(math.radians(20)))
    assert (tilted[:, 112] == [255, 0, 0]).all(1).sum() == pytest.approx(floor_row, abs=1)


def test_alternating_between_scenes_does_not_leak_memory(house, box_room, renderer):
    paths, used_bytes = [house, box_room()], []
    for iteration in range(100):
        with scenes.open_simulator(paths[iteration % 2], renderer) as simulator:
            simulator.render([[2, 0, 2, 0]])
        processes = [psutil.Process(), *psutil.Process().children()]
        used_bytes.append(sum(process.memory_info().rss for process in processes))
    assert min(used_bytes[-10:]) - max(used_bytes[10:20]) < 30e6


@pytest.mark.usefixtures("habitat")
def test_missing_graphics_driver_error_gives_the_remedy(command):
    no_driver = {"__EGL_VENDOR_LIBRARY_FILENAMES": "none.json", "NAVWAM_HABITAT_DEVICE": ""}
    assert "--sim embedded" in command("closed_loop", "--agent", "still", fails=True, env=no_driver)
    assert "habitat-sim" in command("doctor", fails=True, env=no_driver)


@pytest.mark.parametrize("poses", [[1, 0, 3, 0], [[1, 0, 3]], [[1, 0, math.nan, 0]]])
def test_invalid_poses_are_rejected(house, poses):
    with (
        scenes.open_simulator(house, "embedded") as simulator,
        pytest.raises(UserError, match="Poses"),
    ):
        simulator.render(poses)


def test_damaged_texture_error_names_the_file(house, renderer, tmp_path):
    mesh = read_mesh(house)
    textures = [replace(texture, data=b"not an image") for texture in mesh.textures]
    write_glb(replace(mesh, textures=textures), tmp_path / "bad.glb")
    with pytest.raises(UserError, match=r"bad\.glb is damaged .*texture"):
        scenes.open_simulator(tmp_path / "bad.glb", renderer, up="z", scale=1)


@pytest.mark.parametrize("wrap", [(REPEAT, MIRROR), (MIRROR, CLAMP)])
@pytest.mark.parametrize("filters", [(9728, 9984), (9729, 9985), (9729, 9729), (9729, 9987)])
def test_renderers_agree_on_wrap_and_filter_modes(
    house, renderer, psnr_db, tmp_path, wrap, filters
):
    if renderer == "embedded":
        pytest.skip("the others are compared with it")
    mesh, poses = read_mesh(house), [[2, 0, 2, yaw] for yaw in range(6)]
    textures = [replace(texture, wrap=wrap, filters=filters) for texture in mesh.textures]
    write_glb(replace(mesh, textures=textures), tmp_path / "a.glb")
    views = []
    for name in ("embedded", renderer):
        with scenes.open_simulator(tmp_path / "a.glb", name, up="z", scale=1) as simulator:
            views.append(simulator.render(poses))
    assert psnr_db(*views).min() > 36
