import json
import math

import numpy as np
import pytest

import scenes
from scenes.common.errors import UserError
from scenes.navmesh import surface
from scenes.navmesh.builder import build_navmesh
from scenes.navmesh.clearance_map import compute_clearance_map
from scenes.navmesh.floors import find_floor
from scenes.robot.profiles import PROFILES
from scenes.scene import Scene

DIABLO, HABITAT = PROFILES["diablo"], PROFILES["habitat"]


def create_partition(gap_m):
    return [((3.9, 4.1), (0, 2.5), (0, 4 - gap_m / 2)), ((3.9, 4.1), (0, 2.5), (4 + gap_m / 2, 8))]


@pytest.mark.parametrize("name", ["PlainHouse0", "SplitLevel1", "hotel-room", "skokloster-castle"])
def test_queries_match_habitat_recordings(golden, golden_scene, name):
    navmesh = scenes.load_navmesh(golden_scene(name).with_suffix(".navmesh"))
    cases = json.loads((golden / "expected" / name / "cases.json").read_text())
    for case in cases["geodesics"]:
        expected = math.inf if case["metres"] is None else case["metres"]
        assert navmesh.geodesic(case["a"], case["b"]) == pytest.approx(expected, abs=1e-3)
    for sliding, key in ((True, "sliding"), (False, "no_sliding")):
        errors_m = [
            math.dist(navmesh.try_step(c["a"], c["b"], sliding), c[key]) for c in cases["steps"]
        ]
        assert np.mean(np.array(errors_m) < 0.01) >= 0.99


def measure_floor_overlap_m2(navmesh, other, geometry):
    """Return the floor area of `navmesh`, and the part of it that the floor of `other` covers."""
    floor, other_floor = find_floor(navmesh, geometry), find_floor(other, geometry)
    points = navmesh.sample_points(np.random.default_rng(0), 3000, floor)
    snapped = [surface.snap_point(other.polygons, tuple(point)) for point in points]
    offsets_m = np.abs([point for _, point in snapped] - points)
    covered = (offsets_m < [1e-4, 0.1, 1e-4]).all(1) & other_floor[[index for index, _ in snapped]]
    return navmesh.areas_m2[floor].sum() * np.array([1, covered.mean()])


@pytest.mark.parametrize("name", ["PlainHouse0", "SplitLevel1", "hotel-room"])
def test_built_floor_overlaps_habitat_floor(golden, golden_scene, name):
    scene = Scene(golden_scene(name), DIABLO)
    reference = scenes.load_navmesh(golden / "expected" / name / "diablo.navmesh")
    built_m2, overlap_m2 = measure_floor_overlap_m2(scene.navmesh, reference, scene.geometry)
    reference_m2, _ = measure_floor_overlap_m2(reference, scene.navmesh, scene.geometry)
    assert overlap_m2 / (built_m2 + reference_m2 - overlap_m2) > 0.9


def test_noisy_tilted_floor_is_one_island_and_excludes_hole(tmp_path):
    x, z = np.meshgrid(*[np.arange(0, 6.01, 0.1)] * 2, indexing="ij")
    grid = np.stack([x, 0.03 * x + np.random.default_rng(0).normal(0, 0.008, x.shape), z], -1)
    a, b, c, d = grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]
    triangles = np.stack([a, b, c, a, c, d], 2).reshape(-1, 3, 3)
    triangles = triangles[(np.abs(triangles.mean(1)[:, ::2] - 3) > 0.3).any(1)]
    build_navmesh(triangles, DIABLO, tmp_path / "scan.navmesh", "scan")
    navmesh = scenes.load_navmesh(tmp_path / "scan.navmesh")
    assert navmesh.areas_m2.sum() == pytest.approx(5.46**2 - 1.14**2, rel=0.03)
    assert len(set(navmesh.polygons.islands) - {-1}) == 1
    assert 4.1 < navmesh.geodesic([1, 0, 3], [5, 0.15, 3]) < 4.5


def test_stored_navmesh_is_used_only_for_matching_robot(golden_scene):
    path = golden_scene("PlainHouse0")
    assert Scene(path, HABITAT).navmesh_path.parent == path.parent
    assert Scene(path, DIABLO).navmesh.settings.radius_m == pytest.approx(0.27)


def test_floor_ends_one_radius_from_wall(box_room):
    navmesh = Scene(box_room(), DIABLO).navmesh
    assert navmesh.try_step([1, 0, 4], [-0.5, 0, 4]) == pytest.approx([0.285, 0, 4], abs=0.03)
    assert navmesh.try_step([1, 0, 4], [0, 0, 5], sliding=True)[2] == pytest.approx(5, abs=0.01)
    assert navmesh.try_step([1, 0, 4], [0, 0, 5], sliding=False)[2] < 4.75


def test_gap_is_passable_only_for_narrow_robot(box_room):
    path, a, b = box_room(blocks=create_partition(0.45)), [2, 0, 4], [6, 0, 4]
    assert Scene(path, HABITAT).navmesh.geodesic(a, b) == pytest.approx(4, abs=0.01)
    assert Scene(path, DIABLO).navmesh.geodesic(a, b) == math.inf


def test_low_beam_is_passable_only_for_short_robot(box_room):
    path, a, b = box_room(blocks=[((3, 5), (1.0, 2.5), (0, 8))]), [2, 0, 4], [6, 0, 4]
    assert Scene(path, DIABLO).navmesh.geodesic(a, b) == pytest.approx(4, abs=0.01)
    assert Scene(path, HABITAT).navmesh.geodesic(a, b) == math.inf


def test_stairs_connect_storeys_only_within_max_climb(box_room):
    stairs = [((1 + 0.3 * i, 1.3 + 0.3 * i), (0, 0.17 * (i + 1)), (0, 1.5)) for i in range(12)]
    path = box_room(blocks=[*stairs, ((4.6, 8), (1.94, 2.04), (0, 8))], height=4.5)
    below, above = [6, 0, 6], [6, 2.04, 6]
    navmesh = Scene(path, HABITAT).navmesh
    assert 12 < navmesh.geodesic(below, above) < 18
    assert 12 < navmesh.geodesic(above, below) < 18
    assert navmesh.snap_point([2.65, 1, 0.7])[1] == pytest.approx(6 * 0.17, abs=0.02)
    assert Scene(path, DIABLO).navmesh.geodesic(below, above) == math.inf


def test_furniture_and_roofs_are_not_floor(box_room):
    bed, roof = ((2, 5), (0, 0.5), (2, 5)), ((0, 8), (2.6, 2.7), (0, 8))
    scene = Scene(box_room(blocks=[bed, roof]), DIABLO)
    heights_m = scene.navmesh.polygons.bounds[:, 4].round(1)
    assert set(heights_m) == {0, 0.5, 2.7}
    assert set(heights_m[scene.floor_mask]) == {0}


def test_points_off_the_mesh_are_unreachable_and_do_not_move(box_room):
    navmesh = Scene(box_room(), DIABLO).navmesh
    for far in ([50, 0, 4], [4, 9, 4], [math.nan, 0, 4]):
        assert navmesh.geodesic([4, 0, 4], far) == math.inf
        assert navmesh.try_step([4, 0, 4], far).tolist() == [4, 0, 4]
    assert navmesh.geodesic([4, 0, 4], [4, 0, 4]) == 0


def test_clearance_map_is_signed_and_in_body_frame(box_room):
    navmesh = Scene(box_room(), DIABLO).navmesh
    facing_minus_z, offsets = np.array([0.585, 0, 4, 0]), np.array([-0.5, 0, 0.5, 1.0])
    clearances_m = compute_clearance_map(
        navmesh.polygons, navmesh.walls, facing_minus_z, np.zeros(1), offsets
    )
    assert clearances_m[0] == pytest.approx([0.45, 0.3, -0.2, -0.45], abs=0.03)


def test_scene_without_walkable_floor_raises_user_error(box_room):
    with pytest.raises(UserError, match="no floor"):
        _ = Scene(box_room(0.5, 0.5), DIABLO).navmesh


def test_truncated_navmesh_is_reported_as_damaged(box_room, tmp_path):
    data = Scene(box_room(), DIABLO).navmesh_path.read_bytes()
    for length in range(0, len(data), 13):
        (tmp_path / "cut.navmesh").write_bytes(data[:length])
        with pytest.raises(UserError, match=r"cut\.navmesh is damaged"):
            scenes.load_navmesh(tmp_path / "cut.navmesh")


def test_corrupt_navmesh_loads_safely_or_raises_user_error(box_room, tmp_path):
    path = Scene(box_room(blocks=create_partition(1)), DIABLO).navmesh_path
    data, rng, rejected_count = np.fromfile(path, np.uint8), np.random.default_rng(0), 0
    for _ in range(1500):
        corrupted = data.copy()
        corrupted[rng.integers(len(data), size=3)] = rng.choice([0, 1, 2, 3, 7, 127, 128, 255], 3)
        corrupted.tofile(tmp_path / "broken.navmesh")
        try:
            navmesh = scenes.load_navmesh(tmp_path / "broken.navmesh")
        except UserError as error:
            rejected_count += "broken.navmesh" in str(error)
            continue
        a, b = rng.uniform(0, 8, (2, 3)) * [1, 0, 1]
        assert navmesh.geodesic(a, b) >= 0
        assert np.isfinite([navmesh.try_step(a, b, sliding) for sliding in (False, True)]).all()
    assert rejected_count > 300
