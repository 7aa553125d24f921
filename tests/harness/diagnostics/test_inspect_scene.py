import numpy as np
import pytest
from PIL import Image

from harness.diagnostics.scene_inspection.report import write_inspection
from harness.diagnostics.scene_inspection.sections import find_storey_heights_m, slice_triangles
from scenes.common.errors import UserError
from scenes.files.mesh import FILE_TO_WORLD
from scenes.files.placement import NO_OVERRIDES, PlacementOverrides
from scenes.robot.profiles import Robot
from scenes.scene import Scene
from tests.support.meshes import create_box, write_scene


def test_command_prints_the_facts_and_draws_each_island(command, tmp_path):
    rooms = [create_box((0, 0, 0), (6, 2.6, 4), cell_m=0.5), create_box((7, 0, 0), (9, 2.6, 4))]
    write_scene(tmp_path / "flat.glb", np.concatenate(rooms))
    output = command("inspect_scene", "flat.glb", cwd=tmp_path)
    facts = dict(line.split(maxsplit=1) for line in output.splitlines())
    assert facts["Placement"] == "Y up (from glTF's convention), 1 m per unit"
    assert facts["Size"].startswith("9.0 by 4.0 m, and 2.6 m high")
    assert facts["Islands"].startswith("2 of floor (18.")
    assert facts["Camera"] == "0.65 m above the floor"
    assert facts["Tiers"] == "ahead 10/10, turn 10/10 episodes found. None for hidden, far"
    assert facts["Memory"].endswith("A worker is budgeted 1.0 GB")
    pixels = np.asarray(Image.open(tmp_path / facts["Picture"]).convert("RGB"))
    counts = [(pixels == colour).all(2).sum() for colour in ((86, 180, 233), (0, 158, 115))]
    assert max(counts) / min(counts) == pytest.approx(5.46 / 1.46, rel=0.15)


@pytest.mark.parametrize(
    ("size", "to_file", "fact", "problem"),
    [
        ((4, 2.5, 4.2), FILE_TO_WORLD, "UNDETERMINED", "--up z"),
        ((0.8, 0.26, 0.6), np.eye(3), "UNDETERMINED. Shown as if with Y up", "--scale"),
        ((1.1, 2.6, 1.1), np.eye(3), "Navmesh    none", "no floor"),
        ((1.8, 2.6, 1.8), np.eye(3), "none fits", "No episode fits"),
    ],
)
def test_unusable_scene_has_a_picture_and_a_named_problem(tmp_path, size, to_file, fact, problem):
    path = write_scene(tmp_path / "a.glb", create_box((0, 0, 0), size) @ to_file)
    text, problems = write_inspection(path, Robot(), NO_OVERRIDES, tmp_path)
    assert fact in text and len(problems) == 1 and problem in problems[0]
    assert Image.open(tmp_path / "a.png").width > 1000


def test_output_path_cannot_be_the_scene(tmp_path):
    path = write_scene(tmp_path / "a.glb", create_box((0, 0, 0), (4, 2.6, 4)))
    with pytest.raises(UserError, match=r"\.png"):
        write_inspection(path, Robot(), NO_OVERRIDES, path)


def test_each_storey_is_found_and_sliced(tmp_path):
    storeys = np.concatenate([create_box((0, y, 0), (5, y + 2.6, 4)) for y in (0, 3)])
    scene = Scene(write_scene(tmp_path / "a.glb", storeys), Robot(), PlacementOverrides("y", 1))
    assert find_storey_heights_m(scene.navmesh, scene.floor_mask) == pytest.approx([0, 3])
    segments = slice_triangles(storeys, 1, 4)
    assert np.linalg.norm(segments[:, 1] - segments[:, 0], axis=1).sum() == pytest.approx(18)
