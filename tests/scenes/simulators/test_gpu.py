"""The Warp ray caster. Without a GPU, the same kernels run on Warp's CPU back end."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import warp as wp
from scipy.spatial.transform import Rotation

import scenes
from harness.jobs.errors import MachineMemoryError, attribute_errors_to_scene
from scenes.common.errors import UserError
from scenes.files.mesh import Mesh
from scenes.files.scene_file import read_mesh
from scenes.files.write_glb import write_glb
from scenes.robot.profiles import Robot
from scenes.simulators.base import CameraPose
from scenes.simulators.gpu import bvh, device, line_kernel, pixel_kernel, renderer
from scenes.simulators.gpu.scene_pool import DeviceMemoryError
from scenes.simulators.gpu.simulator import WarpSimulator
from scenes.simulators.surfaces import open_surface_store
from scenes.simulators.texture_blocks import BC1, LUMA_4X4, LUMA_8X4

pytestmark = pytest.mark.usefixtures("warp_device")
ROBOT = Robot(image_px=60)  # not a whole number of tiles
POSES = np.array([[2, 0, 2, yaw] for yaw in range(6)], float)


def open_scene(path, backend="embedded-gpu", robot=ROBOT):
    return scenes.open_simulator(path, backend, robot, up="z", scale=1)


def render_on_both_backends(path, render, robot=ROBOT):
    with open_scene(path, robot=robot) as actual, open_scene(path, "embedded", robot) as expected:
        return render(actual), render(expected)


def draw_scenes(simulators, scene_indices):
    count = len(scene_indices)
    views, depths_m = np.empty((count, 60, 60, 3), np.uint8), np.empty((count, 60, 60), np.float32)
    cameras = simulators[0]._to_cameras(POSES[:count])
    WarpSimulator.draw_scenes(
        simulators, np.array(scene_indices), cameras, ROBOT.half_view, views, depths_m
    )
    return views, depths_m


@pytest.fixture
def pool(monkeypatch):
    """The scene pool of a new renderer, which holds no other test's scenes."""
    instance = renderer.BatchRenderer(device.select_device())
    monkeypatch.setattr(renderer, "get_renderer", lambda: instance)
    return instance.pool


@pytest.fixture
def lined_room(box_room, tmp_path):
    """A room with vertex colours, and with lines that cross its walls and lie on its floor."""
    mesh, rng = read_mesh(box_room(4.0, 4.0)), np.random.default_rng(0)
    lines = np.concatenate([rng.uniform(-1, 5, (40, 2, 3)), rng.random((40, 2, 3))], 2)
    lines[:8, :, 1], lines[:8, :, ::2][..., :2] = 0, rng.uniform(0, 4, (8, 2, 2))
    mesh = replace(mesh, tints=rng.random(mesh.tints.shape), lines=lines.astype(np.float32))
    write_glb(mesh, tmp_path / "lined.glb")
    return tmp_path / "lined.glb"


def test_a_generated_house_matches_the_cpu_rasteriser(house, psnr_db):
    with scenes.open_simulator(house, "embedded") as simulator:
        scene, rng = simulator.scene, np.random.default_rng(1)
        points = scene.navmesh.sample_points(rng, 12, scene.floor_mask)
    poses = np.column_stack([points, rng.uniform(-3, 3, 12)])
    (views, depths_m), (expected, expected_m) = render_on_both_backends(
        house, lambda simulator: simulator.render_with_depth(poses), Robot()
    )
    assert np.median(psnr_db(views, expected)) > 50
    # Coplanar faces overlap in a few pixels, where the rasteriser's rounding selects one.
    assert np.mean(np.abs(views.astype(int) - expected).max(3) <= 4) > 0.998
    assert np.mean(np.abs(depths_m - expected_m) < 1e-3) > 0.999 and depths_m.all()


def test_tilted_cameras_match_the_cpu_rasteriser(house, psnr_db):
    rotations = Rotation.random(8, rng=np.random.default_rng(0)).as_quat()
    cameras = [CameraPose((2, 1, 2), tuple(rotation), 100, 50) for rotation in rotations]
    views = render_on_both_backends(house, lambda sim: list(map(sim.render_camera, cameras)))
    assert psnr_db(*views).min() > 40


def test_lines_and_vertex_colours_match_the_cpu_rasteriser(lined_room, psnr_db):
    (views, depths_m), (expected, expected_m) = render_on_both_backends(
        lined_room, lambda simulator: simulator.render_with_depth(POSES), Robot()
    )
    assert (np.abs(np.diff(expected_m, axis=2)) > 0.3).mean() > 0.01  # the lines are visible
    assert np.median(psnr_db(views, expected)) > 45
    assert np.mean(np.abs(depths_m - expected_m) < 2e-3) > 0.9995


@pytest.mark.parametrize("level_format", [BC1, LUMA_4X4, LUMA_8X4])
def test_random_texture_blocks_match_the_cpu_rasteriser(house, pool, psnr_db, level_format):
    with open_scene(house, "embedded") as simulator:
        store = open_surface_store(simulator.scene)  # both back ends read this store
        levels = store.surfaces.levels.copy()
        levels[1:, :, 3] = level_format
        levels.flags.writeable = False  # as in the cache, so that numba compiles nothing new
        words = np.random.default_rng(0).integers(2**32, size=len(store.surfaces.words) + 16)
        words = words.astype(np.uint32)
        words[:9], is_loaded = 0xFFFFFFFF, np.ones(len(levels), bool)
        with pytest.MonkeyPatch.context() as patch:
            surfaces = store.surfaces._replace(levels=levels, words=words, is_loaded=is_loaded)
            patch.setattr(store, "surfaces", surfaces)
            views = render_on_both_backends(house, lambda simulator: simulator.render(POSES))
    assert np.median(psnr_db(*views)) > 45


def test_the_first_of_two_coplanar_faces_is_visible(tmp_path):
    large, small = ([[-s, -s, -3 + s / 7], [s, -s, -3 - s / 7], [0, s, -3]] for s in (9, 2))
    tints = np.eye(3)[:2, None].repeat(3, 1)
    for name, triangles in (("a.glb", [large, small]), ("b.glb", [small, large])):
        mesh = Mesh(np.array(triangles), np.zeros((2, 3, 2)), tints, np.full(2, -1), [])
        write_glb(mesh, tmp_path / name)
        with open_scene(tmp_path / name) as simulator:
            assert (simulator.render([[0, 0, 0, 0]])[0, 30:45, 25:35] == [255, 0, 0]).all()


@pytest.mark.parametrize("max_threads", [renderer.MAX_LAUNCH_THREADS, 10_000])
def test_a_batch_of_scenes_equals_separate_renders(house, lined_room, monkeypatch, max_threads):
    monkeypatch.setattr(renderer, "MAX_LAUNCH_THREADS", max_threads)
    with open_scene(house) as first, open_scene(lined_room) as second:
        simulators, indices = [first, second, first], [1, 0, 2, 0, 1]
        views, depths_m = draw_scenes(simulators, indices)
        for row, index in enumerate(indices):
            expected, expected_m = simulators[index].render_with_depth(POSES[[row]])
            assert np.array_equal(views[row], expected[0])
            assert np.array_equal(depths_m[row], expected_m[0])


def test_tensors_equal_arrays(lined_room, warp_device):
    with open_scene(lined_room) as simulator:
        for tensor, array in zip(
            simulator.render_tensors(POSES, with_depth=True), simulator.render_with_depth(POSES)
        ):
            assert str(tensor.device) == warp_device and np.array_equal(tensor.cpu(), array)
        assert simulator.render_tensors(POSES)[1].shape == (0, 60, 60)
        assert simulator.render_tensors(POSES[:0])[0].shape == (0, 60, 60, 3)


def test_scenes_are_evicted_and_reloaded_within_the_memory_limit(box_room, pool, monkeypatch):
    paths = [box_room(width) for width in (3.0, 4.0, 5.0)]
    simulators = [open_scene(paths[0])]
    limit_bytes = 2.5 * pool.size_bytes
    monkeypatch.setenv("NAVWAM_GPU_MEMORY_GB", str(limit_bytes / 1e9))
    expected = simulators[0].render(POSES)
    simulators += map(open_scene, paths[1:])
    assert pool.size_bytes < limit_bytes
    assert np.array_equal(draw_scenes(simulators, [0, 0, 0, 0, 0, 2])[0][:5], expected[:5])
    with pytest.raises(DeviceMemoryError, match=r"2 other scenes.*NAVWAM_GPU_MEMORY_GB"):
        draw_scenes(simulators, [0, 1, 2])
    assert np.array_equal(simulators[0].render(POSES), expected) and pool.size_bytes < limit_bytes
    for simulator in simulators:
        simulator.close()
    assert not pool.size_bytes


def test_simulators_of_one_scene_share_its_memory(house, pool):
    with open_scene(house):
        size_bytes = pool.size_bytes
        with open_scene(house):
            assert pool.size_bytes == size_bytes
        assert pool.size_bytes == size_bytes


def test_a_failed_allocation_evicts_scenes_and_then_raises(house, box_room, pool, monkeypatch):
    def fail_allocation(*arguments, **options):
        raise RuntimeError("Failed to allocate 64 bytes")

    with open_scene(house), monkeypatch.context() as patch:
        patch.setattr(wp, "empty", fail_allocation)
        with (
            pytest.raises(MachineMemoryError, match=r"out of memory.*--sim embedded"),
            attribute_errors_to_scene("room"),
        ):
            open_scene(box_room())
        assert not pool.size_bytes


@pytest.mark.parametrize(
    ("variable", "value"),
    [("NAVWAM_WARP_DEVICE", value) for value in ("gpu", "cuda:99", "cuda:")]
    + [("NAVWAM_GPU_MEMORY_GB", value) for value in ("0", "nan", "1,5")],
)
def test_invalid_settings_are_rejected(house, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(UserError, match=variable):
        open_scene(house)


def test_a_missing_gpu_is_an_error(command, tmp_path):
    flags = ["--sim", "embedded-gpu", "--trajectories", 1, "--out", tmp_path / "data"]
    environment = {"NAVWAM_WARP_DEVICE": "", "CUDA_VISIBLE_DEVICES": ""}
    assert "needs CUDA device 0" in command("generate", *flags, fails=True, env=environment)


def test_only_the_gpu_simulator_loads_warp_and_only_tensors_load_torch(box_room):
    script = f"""
import sys, scenes.simulators.factory
assert "warp" not in sys.modules
assert scenes.open_simulator({str(box_room())!r}, "embedded-gpu").render([[1, 0, 1, 0]]).any()
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("distribution", ["uniform", "identical", "exponential"])
def test_the_hierarchy_bounds_each_triangle_once_within_the_stack_depth(distribution):
    triangles = np.random.default_rng(0).random((3000, 3, 3), np.float32)
    if distribution == "identical":
        triangles[:] = triangles[0]
    if distribution == "exponential":
        triangles *= np.geomspace(1e-17, 1e17, 3000, dtype=np.float32)[:, None, None]
    nodes, order = bvh.build_bvh(triangles)

    def collect_triangles(node, depth):
        assert depth < bvh.MAX_DEPTH
        indices = []
        for box, reference in zip(node[:12].reshape(2, 2, 3), node.view(np.int32)[12:14].tolist()):
            start, count = divmod(~reference, 1 << bvh.LEAF_COUNT_BITS)
            is_leaf = reference < 0
            below = (
                list(order[start : start + count])
                if is_leaf
                else collect_triangles(nodes[reference], depth + 1)
            )
            assert (np.abs(triangles[below] - box[0]) <= box[1]).all()
            indices += below
        return indices

    assert sorted(collect_triangles(nodes[0], 0)) == list(range(3000))


@pytest.mark.parametrize("module", [pixel_kernel, line_kernel])
def test_kernels_compile_for_an_h100_without_double_precision(module, tmp_path):
    device.initialise_warp()
    (path,) = wp.compile_aot_module(module, arch=90, module_dir=tmp_path, use_ptx=True)
    header, body = path.read_text().split(".entry", 1)
    assert ".target sm_90" in header and "ld.global.nc.v4.f32" in body
    assert not re.search(r"\.f64\b", body)
