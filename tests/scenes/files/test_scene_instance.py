import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import scenes
from scenes.catalog import list_scenes
from scenes.common.errors import UserError
from scenes.files.scene_file import hash_scene_content, read_mesh
from scenes.robot.profiles import PROFILES
from tests.support.scene_files import GltfBuilder

QUARTER_TURN = [0.5**0.5, 0, 0.5**0.5, 0]  # w first, about +Y
URDF_TEXT = """<robot name="fridge">
  <link name="base"><inertial><origin xyz="0 1 0"/></inertial></link>
  <joint name="hinge" type="revolute">
    <parent link="base"/><child link="door"/><origin xyz="1 0 0"/><axis xyz="0 1 0"/>
  </joint>
  <link name="door"><visual>
    <origin xyz="1 0 0"/><geometry><box size="2 4 0.2"/></geometry>
    <material name="red"><color rgba="1 0 0 1"/></material>
  </visual></link>
  <joint name="mount" type="fixed"><parent link="base"/><child link="body"/></joint>
  <link name="body"><visual>
    <geometry><mesh filename="../../objects/sofa.glb" scale="1 2 1"/></geometry>
  </visual></link>
</robot>"""


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


@pytest.fixture
def config(tmp_path):
    """A dataset with a Z-up floor, a green sofa from (0, 0, 0) to (2, 1, 1), and a fridge."""
    stage, sofa = GltfBuilder(), GltfBuilder()
    stage.add_box([-5, -0.1, -5], [5, 0, 5], [1, 1, 1])
    stage.write(tmp_path / "stages/hall.glb", is_z_up=True)
    sofa.add_box([0, 0, 0], [2, 1, 1], [0, 1, 0])
    for name in ("sofa", "big_sofa", "z_up"):  # habitat-sim caches one frame per file
        sofa.write(tmp_path / f"objects/{name}.glb")
    attributes = {"render_asset": "../../stages/hall.glb", "up": [0, 0, 1], "front": [0, 1, 0]}
    write_json(tmp_path / "configs/stages/hall.stage_config.json", attributes)
    for name, attributes in {
        "sofa": {},
        "big_sofa": {"scale": [2, 1, 1], "COM": [0.5, 0, 0]},
        "z_up": {"up": [0, 0, 1], "front": [0, 1, 0], "scale": [1, 0.5, 2], "units_to_meters": 2},
    }.items():
        attributes = {"render_asset": f"../../../objects/{name}.glb", **attributes}
        write_json(tmp_path / f"configs/objects/a/{name}.object_config.json", attributes)
    (tmp_path / "urdf/fridge").mkdir(parents=True)
    (tmp_path / "urdf/fridge/fridge.urdf").write_text(URDF_TEXT)
    variant = {
        "original_file": "z_up",
        "template_handle": "tiny",
        "attributes": {"scale": [0.5] * 3},
    }
    sections = {
        "stages": {"paths": {".json": ["configs/stages"]}},
        "objects": {"paths": {".json": ["configs/objects/*"]}, "configs": [variant]},
        "articulated_objects": {"paths": {".urdf": ["urdf/*/"]}},
        "scene_instances": {"paths": {".json": ["configs/scenes"]}},
    }
    return write_json(tmp_path / "cad.scene_dataset_config.json", sections)


def write_instance(config, objects, name="flat", **fields):
    document = {"stage_instance": {"template_name": "stages/hall"}, "object_instances": objects}
    path = config.parent / f"configs/scenes/{name}.scene_instance.json"
    return write_json(path, document | fields)


def get_bounds(path, colour):
    mesh = read_mesh(path, np.eye(3))
    points = mesh.triangles[(mesh.tints == colour).all((1, 2))].reshape(-1, 3)
    return np.array([points.min(0), points.max(0)])


@pytest.mark.parametrize(
    ("entry", "origin", "expected"),
    [
        ({}, "asset_local", [[0, 0, 0], [2, 1, 1]]),
        ({}, None, [[-1, -0.5, -0.5], [1, 0.5, 0.5]]),
        ({"translation_origin": "COM"}, "asset_local", [[-1, -0.5, -0.5], [1, 0.5, 0.5]]),
        (
            {"rotation": QUARTER_TURN, "translation": [1, 0, 0]},
            "asset_local",
            [[1, 0, -2], [2, 1, 0]],
        ),
        (
            {"uniform_scale": 2, "non_uniform_scale": [-1, 1, 1]},
            "asset_local",
            [[-4, 0, 0], [0, 2, 2]],
        ),
        ({"template_name": "big_sofa"}, "com", [[-1, 0, 0], [3, 1, 1]]),
        ({"template_name": "tiny"}, "asset_local", [[0, 0, -0.5], [1, 0.5, 0]]),
    ],
)
def test_objects_are_placed_as_configured(config, entry, origin, expected):
    path = write_instance(config, [{"template_name": "sofa", **entry}], translation_origin=origin)
    assert np.allclose(get_bounds(path, [0, 1, 0]), expected, atol=1e-6)


def test_articulated_objects_are_posed(config):
    entry = {"template_name": "fridge", "translation": [0, 3, 0], "uniform_scale": 0.5}
    entry["initial_joint_pose"] = [np.pi / 2]
    path = write_instance(config, [], articulated_object_instances=[entry])
    assert np.allclose(get_bounds(path, [0, 1, 0]), [[0, 2.5, 0], [1, 3.5, 0.5]])
    assert np.allclose(get_bounds(path, [1, 0, 0]), [[0.45, 1.5, -1], [0.55, 3.5, 0]], atol=1e-6)


def test_depths_match_habitat_sim_loading_the_instance_itself(config, habitat, tmp_path):
    rng, objects = np.random.default_rng(0), []
    for index in range(12):
        quaternion = rng.normal(size=4)
        entry = {
            "template_name": ["a/sofa", "big_sofa", "z_up", "tiny"][index % 4],
            "translation": [index % 6 * 2 - 5, 1.5, 5 if index < 6 else -5],
            "rotation": (quaternion / np.linalg.norm(quaternion)).tolist(),
            "non_uniform_scale": rng.uniform(0.5, 1, 3).tolist(),
        }
        objects.append(
            entry | [{}, *({"translation_origin": o} for o in ("COM", "asset_local"))][index % 3]
        )
    stage = {"template_name": "hall", "translation": [0, 0.3, 0], "non_uniform_scale": [1, 1, 0.7]}
    path = write_instance(config, objects, stage_instance=stage)
    script, output = Path(__file__).with_name("render_scene_instance.py"), tmp_path / "depths.npy"
    environment = os.environ | {"PYTHONPATH": str(Path(scenes.__file__).parents[1])}
    subprocess.run([habitat, script, config, path, output], check=True, env=environment)
    with scenes.open_simulator(path, "embedded", "habitat") as simulator:
        depths_m = simulator.render_with_depth([[0, 0, 0, 0], [0, 0, 0, np.pi]])[1]
    assert (depths_m[:, :112] > 0).mean() > 0.05
    assert (np.abs(depths_m - np.load(output)) < 0.002).mean() > 0.999


@pytest.mark.parametrize("is_visible", [True, False])
def test_furniture_is_an_obstacle(config, backend, is_visible):
    entry = {
        "template_name": "sofa",
        "translation": [0, 0.5, -2],
        "is_instance_visible": is_visible,
    }
    with scenes.open_simulator(write_instance(config, [entry]), backend, "habitat") as simulator:
        assert simulator.geodesic([0, 0, 0], [0, 0, -4]) > 4.5
        assert (simulator.render([[0, 0, 0, 0]])[0, 170, 112].tolist() == [0, 255, 0]) == is_visible


def test_a_dataset_lists_its_instances_and_not_their_meshes(config):
    write_instance(config, [], "empty")
    assert [scene.name for scene in list_scenes(config, "val", 1)] == ["hall"]
    write_instance(config, [{"template_name": "sofa"}])
    for source in (config, config.parent, config.parent / "configs"):
        scene_refs = list_scenes(source, "val", 1)
        assert [scene.name for scene in scene_refs] == ["empty", "flat"]
        assert len(scene_refs[1].load(PROFILES["habitat"]).mesh.triangles) == 24


def test_the_hash_covers_poses_templates_and_meshes(config):
    path = write_instance(config, [{"template_name": "sofa"}])
    hashes = [hash_scene_content(path)]
    write_instance(config, [{"template_name": "sofa", "translation": [1, 0, 0]}])
    hashes.append(hash_scene_content(path))
    template = config.parent / "configs/objects/a/sofa.object_config.json"
    write_json(template, json.loads(template.read_text()) | {"scale": [1, 2, 1]})
    hashes.append(hash_scene_content(path))
    (config.parent / "objects/sofa.glb").write_bytes(
        (config.parent / "stages/hall.glb").read_bytes()
    )
    assert len({*hashes, hash_scene_content(path)}) == 4


def test_missing_templates_assets_and_configs_are_named(config):
    with pytest.raises(UserError, match="lists no 'piano' under 'objects'"):
        read_mesh(write_instance(config, [{"template_name": "piano"}]))
    path = write_instance(config, [{"template_name": "sofa"}])
    moved = config.rename(config.with_name("moved.json"))
    with pytest.raises(UserError, match="--scene-config"):
        read_mesh(path)
    assert len(read_mesh(path, config=moved).triangles) == 24
    (config.parent / "objects/sofa.glb").unlink()
    with pytest.raises(UserError, match=r"needs .*sofa\.glb"):
        read_mesh(path, config=moved)


def test_objects_count_towards_the_triangle_limit(config, monkeypatch):
    monkeypatch.setattr("scenes.files.limits.MAX_TRIANGLES", 100)
    with pytest.raises(UserError, match=r"flat\.scene_instance\.json is over the limit of 100"):
        read_mesh(write_instance(config, [{"template_name": "sofa"}] * 8))


def test_mutated_datasets_load_or_raise_a_user_error(config, mutate_json):
    entry = {"template_name": "tiny", "rotation": QUARTER_TURN, "translation": [1, 2, 3]}
    fridge = {"template_name": "fridge", "initial_joint_pose": [1], "uniform_scale": 2}
    path = write_instance(config, [entry], articulated_object_instances=[fridge])
    rng, error_count = np.random.default_rng(0), 0
    template, urdf = (next(config.parent.rglob(name)) for name in ("z_up.*.json", "*.urdf"))
    for target in [path, config, template, urdf] * 50:
        text = target.read_text()
        if target == urdf:
            start = rng.integers(len(text))
            target.write_text(text[:start] + text[start + 1 :])
        else:
            mutate_json(document := json.loads(text), rng)
            write_json(target, document)
        try:
            list_scenes(config, "val", 1)
            hash_scene_content(path)
            assert np.isfinite(read_mesh(path).triangles).all()
        except UserError as error:
            assert str(config.parent) in str(error)
            error_count += 1
        target.write_text(text)
    assert error_count > 50
