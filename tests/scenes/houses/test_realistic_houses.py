import json
import shutil

import numpy as np
import pytest
import shapely
import trimesh
from PIL import Image

from harness.task.episodes import EpisodeSampler
from scenes.catalog import SceneRef, find_realistic_house, list_scenes
from scenes.common.errors import UserError
from scenes.files.mesh import FILE_TO_WORLD, Mesh
from scenes.houses.layout import Room
from scenes.houses.realistic import assets
from scenes.houses.realistic.decimation import decimate_model
from scenes.houses.realistic.illumination import Illumination
from scenes.houses.realistic.model_placement import classify_model
from scenes.houses.realistic.scan_faults import ScanFaults, degrade_geometry, degrade_texture
from scenes.robot.images import decode_image
from scenes.robot.profiles import Robot
from scenes.simulators.factory import create_simulator
from tests.support.meshes import create_box, write_scene

CABINET = create_box((-0.4, 0, -0.25), (0.4, 1.2, 0.25))[:, ::-1]
MAGENTA, GREEN = (220, 20, 220), (20, 220, 20)


def create_mesh(triangles, tints=1.0):
    count = len(triangles)
    tints = np.broadcast_to(tints, (count, 3, 3))
    return Mesh(triangles, np.zeros((count, 3, 2)), tints, np.full(count, -1), [])


def open_library(specification):
    house = list_scenes(specification, "train", 1)[0].source
    return assets.open_library(house.sources, house.asset_hash)


@pytest.fixture
def specification(tmp_path):
    root = tmp_path / "assets"
    for name in ("models", "surfaces", "paintings"):
        (root / name).mkdir(parents=True)
    write_scene(root / "models/Tall_Cabinet_01.glb", CABINET)
    Image.new("RGB", (40, 30), MAGENTA).save(root / "surfaces/Floor.JPG")
    Image.new("RGB", (30, 40), GREEN).save(root / "paintings/field.png")
    (root / "houses.yaml").write_text("furniture: models\nsurfaces: surfaces\npaintings: paintings")
    return root / "houses.yaml"


def test_house_is_deterministic_navigable_and_shows_the_assets(specification):
    (reference,) = find_realistic_house(specification, "realistic-train-00001")
    (mesh, landmarks), (repeat, _) = (reference.source.generate_mesh() for _ in range(2))
    assert np.array_equal(mesh.triangles, repeat.triangles) and mesh.textures == repeat.textures
    assert "tall cabinet" in {landmark.name for landmark in landmarks}
    colours = [decode_image(texture.data).mean((0, 1)) for texture in mesh.textures]
    assert any(green > 3 * max(red, blue) for red, green, blue in colours)

    scene = reference.load(Robot(image_px=32))
    assert EpisodeSampler(scene, reference.name).sample("hidden", 0, 0)
    points = scene.navmesh.sample_points(np.random.default_rng(0), 40, scene.floor_mask)
    with create_simulator(scene, "embedded") as simulator:
        red, green, blue = simulator.render(np.c_[points, np.arange(40)]).T
    assert (np.minimum(red, blue) > 1.5 * green).mean() > 0.1


def test_fingerprint_covers_asset_content_and_settings_but_not_location(specification, tmp_path):
    def get_fingerprint(path, split="train"):
        return list_scenes(path, split, 1)[0].get_fingerprint()

    original = get_fingerprint(specification)
    copy = shutil.copytree(specification.parent, tmp_path / "copy") / specification.name
    assert get_fingerprint(copy) == original
    fingerprints = {original, get_fingerprint(copy, "val")}
    Image.new("RGB", (30, 40), "blue").save(copy.parent / "paintings/field.png")
    fingerprints.add(get_fingerprint(copy))
    write_scene(copy.parent / "models/Tall_Cabinet_01.glb", CABINET * 0.9, is_textured=False)
    fingerprints.add(get_fingerprint(copy))
    copy.write_text(copy.read_text() + "\nscan_fault_fraction: 0")
    assert len(fingerprints | {get_fingerprint(copy)}) == 5


def test_recorded_house_round_trips_and_rejects_changed_assets(specification):
    (reference,) = list_scenes(specification, "dev", 1)
    fields = json.loads(json.dumps(reference.to_json()))
    assert SceneRef.from_json(reference.name, fields) == reference
    fields["source"]["asset_hash"] = "of other assets"
    with pytest.raises(UserError, match="have changed"):
        SceneRef.from_json(reference.name, fields).get_path()


@pytest.mark.parametrize(
    ("to_file", "settings", "expected_warning"),
    [
        (np.eye(3) * 100, "", "in centimetres"),
        (np.eye(3) * 1000, "", "in millimetres"),
        (FILE_TO_WORLD * 100, "", "with Z up"),
        (FILE_TO_WORLD / 0.0254, "\nfurniture_up: Z\nfurniture_scale: 0.0254", None),
    ],
)
def test_models_convert_to_y_up_metres(
    specification, caplog, monkeypatch, tmp_path, to_file, settings, expected_warning
):
    monkeypatch.setenv("NAVWAM_CACHE", str(tmp_path / "cache"))  # only a cache miss warns
    write_scene(specification.parent / "models/Tall_Cabinet_01.glb", CABINET @ to_file)
    specification.write_text(f"furniture: models\n{settings}")
    (model,) = open_library(specification).models
    assert model.role == "floor" and np.allclose(model.size_m, (0.8, 1.2, 0.5))
    assert expected_warning in caplog.text if expected_warning else not caplog.text


def test_models_in_one_directory_may_differ_in_unit_and_up_axis(specification):
    write_scene(specification.parent / "models/b.glb", CABINET)
    write_scene(specification.parent / "models/c.glb", CABINET @ FILE_TO_WORLD * 100)
    sizes_m = [model.size_m for model in open_library(specification).models]
    assert np.allclose(sizes_m, [(0.8, 1.2, 0.5)] * 3)


@pytest.mark.parametrize(
    ("low_m", "high_m", "expected_role"),
    [
        ((-0.5, -0.4, -0.5), (0.5, 0, 0.5), "ceiling"),
        ((-0.2, -0.2, 0), (0.2, 0.2, 0.05), "wall"),
        ((-0.3, 0, 0), (0.3, 1.1, 0.3), "floor"),
        ((-0.1, -0.1, -0.1), (0.1, 0.1, 0.1), "ornament"),
    ],
)
def test_origin_and_size_determine_the_role(low_m, high_m, expected_role):
    assert classify_model(np.array(low_m), np.array(high_m)) == expected_role


def test_photos_are_upright_and_opaque_and_other_material_maps_are_ignored(specification):
    image, exif = Image.new("RGBA", (16, 16)), Image.Exif()
    image.paste((0, 0, 0, 255), (0, 0, 16, 8))
    exif[0x0112] = 3  # the orientation: rotated by 180 degrees
    image.save(specification.parent / "paintings/field.png", exif=exif)
    image.save(specification.parent / "surfaces/Floor_1K_NormalGL.png")
    library = open_library(specification)
    assert library.photo_names["surfaces"] == ["floor.jpg"]
    pixels = np.asarray(library.read_photo("paintings", 0))
    assert pixels[:6].min() > 245 and pixels[10:].max() < 10


@pytest.mark.parametrize(
    ("relative_path", "content", "expected_error"),
    [
        ("models/Tall_Cabinet_01.glb", None, "furniture directory .*models has no .glb"),
        ("surfaces/Floor.JPG", None, "surfaces directory .*surfaces has no colour images"),
        ("models/sofa.glb", b"glTF\2\0\0\0", "sofa.glb"),
        ("models/line.obj", b"v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3", "line.obj.*no area"),
        ("models/wall.obj", b"v 0 0 0\nv 9 0 0\nv 0 2 1\nf 1 2 3", "wall.obj is 9 m long"),
        ("paintings/empty.png", b"", "empty.png is not a readable image"),
        ("paintings/cut.jpg", b"\xff\xd8\xff\xe0\0", "cut.jpg is not a readable image"),
        ("surfaces/huge.bmp", b"P5 20000 20000 255\n", "huge.bmp is over the limit"),
        ("houses.yaml", None, "no house specification at"),
        ("houses.yaml", b"furnitur: models", "line 1: unknown field 'furnitur'"),
        ("houses.yaml", b"furniture:", "line 1: furniture is empty"),
        ("houses.yaml", b"surfaces: absent", "absent, which is not a directory"),
        ("houses.yaml", b"furniture_up: x", "furniture_up is 'x'"),
        ("houses.yaml", b"furniture_scale: 1 cm", "furniture_scale is '1 cm'"),
        ("houses.yaml", b"scan_fault_fraction: 60", "from 0 to 1"),
        ("houses.yaml", b"furniture: models\nfurniture_scale: 0.001", "0.0012 m long"),
    ],
)
def test_bad_input_is_named(specification, relative_path, content, expected_error):
    path = specification.parent / relative_path
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(UserError, match=expected_error):
        list_scenes(specification, "train", 1)


def test_model_over_the_triangle_limit_is_rejected(specification, monkeypatch):
    monkeypatch.setattr(assets, "_MAX_MODEL_TRIANGLES", 20)
    write_scene(specification.parent / "models/dense.glb", np.concatenate([CABINET, CABINET + 1]))
    with pytest.raises(UserError, match=r"dense\.glb is over the limit of 20 triangles"):
        list_scenes(specification, "train", 1)


def test_decimation_keeps_shape_and_colours():
    sphere = trimesh.creation.icosphere(4, 0.5).triangles
    is_upper = sphere[..., 1:2] > 0
    model = decimate_model(create_mesh(sphere, np.where(is_upper, [1, 0, 0], [0, 0, 1])))
    assert len(model.triangles) < len(sphere) / 5
    assert np.allclose(np.linalg.norm(model.triangles, axis=2), 0.5, atol=0.02)
    x, y = (model.uvs.mean(1) * model.atlas.shape[1::-1]).astype(int).T
    heights_m, colours = model.triangles[..., 1].mean(1), model.atlas[y, x]
    assert (colours[heights_m > 0.1, 0] > 250).all() and (colours[heights_m < -0.1, 2] > 250).all()


def test_furniture_occludes_ambient_light_and_casts_shadows():
    room, lamp = create_box((0, 0, 0), (6, 2.6, 6)), np.array([3, 2.3, 3])
    table = create_box((1.3, 0.45, 2.3), (2.5, 0.5, 3.7))[:, ::-1]
    points = np.array([[1.9, 0, 3], [4.1, 0, 3], [3, 0, 3], [3, 0, 5.2]])

    def compute_brightness(lamps):
        rooms, windows = [Room(np.zeros(2), np.full(2, 6.0))], np.zeros((0, 4, 3))
        rng, triangles = np.random.default_rng(0), np.concatenate([room, table])
        illumination = Illumination(rng, triangles, rooms, [lamps], windows)
        return illumination.compute_light(points, np.tile([0.0, 1, 0], (4, 1))).mean(1)

    ambient = compute_brightness([])
    assert ambient[0] < 0.8 * ambient[1]
    under_table, beside_lamp, under_lamp, distant = compute_brightness([lamp]) - ambient
    assert under_table < 0.4 * beside_lamp and distant < beside_lamp < under_lamp


def test_each_geometry_fault_changes_only_its_surfaces():
    room = create_box((0, 0, 0), (4, 2.6, 4), cell_m=0.5)
    leg = create_box((1, 0, 1), (1.04, 0.7, 1.04), ["-y", "+y"])[:, ::-1]
    mesh = create_mesh(np.concatenate([room, leg]))
    is_furniture = np.arange(len(mesh.triangles)) >= len(room)

    def degrade(**faults):
        arguments = mesh, is_furniture, [shapely.box(1, 1, 2, 2)], ScanFaults(**faults)
        return degrade_geometry(np.random.default_rng(0), *arguments).triangles

    def find_missing(**faults):
        kept = {triangle.tobytes() for triangle in degrade(**faults)}
        return mesh.triangles[[triangle.tobytes() not in kept for triangle in mesh.triangles]]

    assert np.array_equal(degrade(), mesh.triangles)
    assert np.array_equal(find_missing(missing_leg_fraction=1), leg)
    assert degrade(max_height_m=2.5)[..., 1].min(1).max() < 2.5
    floor_hole = find_missing(floor_hole_fraction=1)
    assert len(floor_hole) == 8 and not floor_hole[..., 1].any()
    holes = [t for t in find_missing(hole_fraction=0.2) if np.ptp(t[:, ::2], axis=0).max() > 0.1]
    assert np.min(holes, (0, 1))[1] > 1.6
    assert np.ptp(find_missing(has_open_side=True), axis=(0, 1))[::2].tolist() in ([0, 4], [4, 0])
    assert len(degrade(floater_count=5)) == len(mesh.triangles) + 40
    offsets_m = np.abs(degrade(waviness_m=0.02) - mesh.triangles).max((0, 1))
    assert 0.01 < offsets_m[0] < 0.031 and offsets_m[1] == 0


def test_texture_faults_add_black_regions_seams_and_blur():
    noise = np.random.default_rng(0).integers(100, 200, (100, 100, 3), np.uint8)

    def degrade(**faults):
        rng, image = np.random.default_rng(0), Image.fromarray(noise)
        return np.asarray(degrade_texture(rng, image, 0.04, ScanFaults(**faults)))

    assert np.array_equal(degrade(), noise)
    assert 0 < (degrade(black_regions_per_m2=0.3) == 0).mean() < 0.5
    assert 0 < (degrade(seams_per_m2=0.3) != noise).mean() < 0.9
    assert degrade(blur_m=0.04).std() < noise.std() / 2
