"""Each case builds a glTF file, and returns the expected colours of the view's four quadrants."""

import base64
import json

import numpy as np
import pytest
from PIL import Image

import scenes
from scenes.common.errors import UserError
from scenes.files.scene_file import is_habitat_compatible, read_mesh
from scenes.files.write_glb import write_glb
from tests.support.scene_files import (
    QUAD_INDICES,
    QUAD_POSITIONS,
    QUAD_UVS,
    QUADRANT_COLOURS,
    QUADRANT_PIXELS,
    GltfBuilder,
    encode_image,
    render_scene,
    sample_quadrants,
)

RED, GREEN, BLUE, YELLOW = QUADRANT_COLOURS
MIRRORED_COLOURS = [GREEN, RED, YELLOW, BLUE]
TOP_TRANSPARENT = np.insert(QUADRANT_PIXELS, 3, 255, axis=2)
TOP_TRANSPARENT[:8, :, 3] = 100
CASES = []


def register_case(build):
    CASES.append(build)
    return build


def add_textured_material(gltf, image=QUADRANT_PIXELS, **fields):
    return gltf.add_material(texture=gltf.add_texture(image), **fields)


@register_case
def build_double_sided(gltf):
    gltf.add_quad(add_textured_material(gltf, doubleSided=True), indices=QUAD_INDICES[::-1])
    return QUADRANT_COLOURS


@register_case
def build_single_sided(gltf):
    gltf.add_backdrop()
    gltf.add_quad(add_textured_material(gltf), indices=QUAD_INDICES[::-1])
    return BLUE


@register_case
def build_emission_over_black(gltf):
    texture = gltf.add_texture(QUADRANT_PIXELS)
    material = gltf.add_material([0, 0, 0, 1], emissiveTexture=texture, emissiveFactor=[1, 1, 1])
    gltf.add_quad(material, COLOR_0=np.zeros((4, 3), "f4"))
    return QUADRANT_COLOURS


@register_case
def build_emission_over_default_white(gltf):
    texture = gltf.add_texture(QUADRANT_PIXELS)
    gltf.add_quad(gltf.add_material(emissiveTexture=texture, emissiveFactor=[1, 1, 1]))
    return QUADRANT_COLOURS


@register_case
def build_emission_plus_base_texture(gltf):
    texture = gltf.add_texture(QUADRANT_PIXELS[:, ::-1].repeat(2, 0))
    base = gltf.add_texture(QUADRANT_PIXELS)
    fields = {"emissiveTexture": texture, "emissiveFactor": [0.2] * 3}
    gltf.add_quad(gltf.add_material([0.6, 0.6, 0.6, 1], base, **fields))
    return np.multiply(QUADRANT_COLOURS, 0.6) + np.multiply(MIRRORED_COLOURS, 0.2)


@register_case
def build_emissive_strength(gltf):
    gltf.require_extension(name := "KHR_materials_emissive_strength")
    fields = {"emissiveFactor": [0, 0.2, 0], "extensions": {name: {"emissiveStrength": 3}}}
    gltf.add_quad(gltf.add_material([0.2, 0.2, 0.2, 1], **fields))
    return [51, 204, 51]


@register_case
def build_emissive_texture_with_zero_factor(gltf):
    gltf.add_quad(
        gltf.add_material([1, 0, 0, 1], emissiveTexture=gltf.add_texture(QUADRANT_PIXELS))
    )
    return RED


@register_case
def build_unlit(gltf):
    gltf.require_extension(name := "KHR_materials_unlit")
    gltf.add_quad(gltf.add_material([1, 0, 0, 1], emissiveFactor=[1, 1, 1], extensions={name: {}}))
    return RED


@register_case
def build_specular_glossiness(gltf):
    gltf.require_extension(name := "KHR_materials_pbrSpecularGlossiness")
    extension = {"diffuseTexture": gltf.add_texture(QUADRANT_PIXELS)}
    gltf.add_quad(gltf.add_material([0.2, 0.2, 0.2, 1], extensions={name: extension}))
    return QUADRANT_COLOURS


@register_case
def build_required_lighting_extension(gltf):
    gltf.require_extension("KHR_materials_iridescence")
    gltf.add_quad(add_textured_material(gltf))
    return QUADRANT_COLOURS


@register_case
def build_alpha_mask(gltf):
    gltf.add_backdrop()
    gltf.add_quad(add_textured_material(gltf, TOP_TRANSPARENT, alphaMode="MASK"))
    return [BLUE, BLUE, BLUE, YELLOW]


@register_case
def build_alpha_above_cutoff(gltf):
    gltf.add_quad(add_textured_material(gltf, TOP_TRANSPARENT, alphaMode="MASK", alphaCutoff=0.3))
    return QUADRANT_COLOURS


@register_case
def build_opaque_mode_with_alpha(gltf):
    texture = gltf.add_texture(TOP_TRANSPARENT)
    gltf.add_quad(gltf.add_material([1, 1, 1, 0], texture), COLOR_0=np.float32([[1, 1, 1, 0]] * 4))
    return QUADRANT_COLOURS


@register_case
def build_vertex_alpha(gltf):
    gltf.add_backdrop()
    colours = np.float32([[1, 0, 0, alpha] for alpha in (1, 0, 0, 1)])
    gltf.add_quad(gltf.add_material(alphaMode="BLEND"), COLOR_0=colours)
    return [RED, BLUE, RED, BLUE]


@register_case
def build_blended_glass(gltf):
    gltf.add_backdrop()
    gltf.add_quad(gltf.add_material([1, 1, 1, 0.1], alphaMode="BLEND"))
    return BLUE


@register_case
def build_transmission(gltf):
    gltf.add_backdrop()
    gltf.require_extension(name := "KHR_materials_transmission")
    extension = {"transmissionFactor": 1, "transmissionTexture": gltf.add_texture(QUADRANT_PIXELS)}
    pbr = {"metallicFactor": 0, "baseColorFactor": [0, 1, 0, 1]}
    gltf.add_quad(gltf.add_material(pbrMetallicRoughness=pbr, extensions={name: extension}))
    return [BLUE, GREEN, GREEN, BLUE]


@register_case
def build_palette_image(gltf):
    gltf.add_quad(add_textured_material(gltf, Image.fromarray(QUADRANT_PIXELS).quantize(4)))
    return QUADRANT_COLOURS


@register_case
def build_palette_transparency(gltf):
    gltf.add_backdrop()
    image = Image.fromarray(QUADRANT_PIXELS).quantize(4)
    data = encode_image(image, transparency=image.getpixel((0, 0)))
    gltf.add_quad(add_textured_material(gltf, data, alphaMode="MASK"))
    return [BLUE, GREEN, BLUE, YELLOW]


@register_case
def build_16_bit_image(gltf):
    gltf.add_quad(add_textured_material(gltf, np.full((4, 4), 0x8000, "u2")))
    return 128


@register_case
def build_greyscale_image(gltf):
    gltf.add_quad(add_textured_material(gltf, np.full((4, 4), 90, "u1")))
    return 90


@register_case
def build_greyscale_alpha_image(gltf):
    gltf.add_quad(add_textured_material(gltf, np.full((4, 4, 2), [90, 200], "u1")))
    return 90


@register_case
def build_cmyk_jpeg(gltf):
    image = Image.new("RGB", (8, 8), (200, 100, 50)).convert("CMYK")
    gltf.add_quad(add_textured_material(gltf, encode_image(image, "JPEG", quality=100)))
    return [200, 100, 50]


@register_case
def build_avif_image(gltf):
    gltf.require_extension(name := "EXT_texture_avif")
    data = encode_image(np.full((8, 8, 3), 90, "u1"), "AVIF", quality=100)
    gltf.add_quad(add_textured_material(gltf, data))
    gltf.document["textures"] = [{"extensions": {name: {"source": 0}}}]
    return 90


@register_case
def build_second_uv_set(gltf):
    texture = gltf.add_texture(QUADRANT_PIXELS) | {"texCoord": 1}
    gltf.add_quad(gltf.add_material(texture=texture), TEXCOORD_1=QUAD_UVS[[1, 0, 3, 2]])
    return MIRRORED_COLOURS


@register_case
def build_texture_transform(gltf):
    gltf.require_extension(name := "KHR_texture_transform")
    transform = {"rotation": np.pi / 2, "offset": [0, 1]}  # (u, v) becomes (v, 1 - u)
    texture = gltf.add_texture(QUADRANT_PIXELS) | {"extensions": {name: transform}}
    gltf.add_quad(gltf.add_material(texture=texture))
    return [BLUE, RED, YELLOW, GREEN]


@register_case
def build_texture_transform_uv_set(gltf):
    gltf.require_extension(name := "KHR_texture_transform")
    texture = gltf.add_texture(QUADRANT_PIXELS) | {"extensions": {name: {"texCoord": 1}}}
    gltf.add_quad(gltf.add_material(texture=texture), TEXCOORD_1=QUAD_UVS[[1, 0, 3, 2]])
    return MIRRORED_COLOURS


@register_case
def build_quantised_attributes(gltf):
    gltf.require_extension("KHR_mesh_quantization")
    arrays = {
        "COLOR_0": np.full((4, 4), 0x8000, "u2"),
        "TEXCOORD_0": QUAD_UVS.astype("u2") * 0xFFFF,
    }
    mesh = gltf.add_mesh(add_textured_material(gltf), (QUAD_POSITIONS * 4).astype("i2"), **arrays)
    for name in arrays:
        index = gltf.document["meshes"][mesh]["primitives"][0]["attributes"][name]
        gltf.document["accessors"][index]["normalized"] = True
    gltf.add_node(mesh, scale=[0.25] * 3)
    return np.divide(QUADRANT_COLOURS, 2)


@register_case
def build_negative_scale(gltf):
    gltf.add_node(gltf.add_mesh(add_textured_material(gltf)), scale=[-1, 1, 1])
    return MIRRORED_COLOURS


@register_case
def build_triangle_strip(gltf):
    gltf.add_quad(add_textured_material(gltf), indices=[0, 1, 3, 2], mode=5)
    return QUADRANT_COLOURS


@register_case
def build_triangle_fan(gltf):
    gltf.add_quad(add_textured_material(gltf), indices=[0, 1, 2, 3], mode=6)
    return QUADRANT_COLOURS


@register_case
def build_morph_weights(gltf):
    target = {"POSITION": gltf.add_accessor([[-20, 0, 0]] * 4)}
    positions = QUAD_POSITIONS + np.float32([10, 0, 0])
    mesh = gltf.add_mesh(add_textured_material(gltf), positions, targets=[target])
    gltf.document["meshes"][mesh]["weights"] = [0.5]
    gltf.add_node(mesh)
    gltf.add_node(mesh, weights=[0], translation=[0, 0, 0.5])  # would occlude at the mesh's weight
    return QUADRANT_COLOURS


@register_case
def build_skin(gltf):
    joints = [gltf.add_node(translation=[x, 0, 0]) for x in (8, 4)]
    inverse_bind = np.eye(4, dtype="f4")
    inverse_bind[3, 0] = 4  # column-major
    skin = {"joints": joints, "inverseBindMatrices": gltf.add_accessor([inverse_bind] * 2)}
    arrays = {"JOINTS_0": np.uint8([[0, 1, 0, 0]] * 4), "WEIGHTS_0": [[0.5, 0.5, 0, 0]] * 4}
    positions = QUAD_POSITIONS - np.float32([10, 0, 0])
    mesh = gltf.add_mesh(add_textured_material(gltf), positions, **arrays)
    gltf.add_node(mesh, skin=gltf.add_entry("skins", skin), translation=[50, 0, 0])
    return QUADRANT_COLOURS


@register_case
def build_gpu_instancing(gltf):
    gltf.add_backdrop()
    gltf.require_extension(name := "EXT_mesh_gpu_instancing")
    attributes = {
        "TRANSLATION": gltf.add_accessor([[-0.5, 0.5, 0], [0.5, -0.5, 0]]),
        "ROTATION": gltf.add_accessor([[0, 0, 0, 127], [0, 0, 127, 0]], "i1", normalized=True),
        "SCALE": gltf.add_accessor([[0.5, 0.5, 1], [-0.5, 0.5, 1]]),
    }
    positions = QUAD_POSITIONS - np.float32([0, 1.25, 0])
    mesh = gltf.add_mesh(gltf.add_material([1, 0, 0, 1]), positions)
    gltf.add_node(mesh, translation=[0, 1.25, 0], extensions={name: {"attributes": attributes}})
    return [RED, BLUE, BLUE, RED]


@register_case
def build_node_visibility(gltf):
    gltf.add_backdrop()
    child = gltf.add_quad(gltf.add_material())
    gltf.add_node(children=[child], extensions={"KHR_node_visibility": {"visible": False}})
    return BLUE


@register_case
def build_default_scene(gltf):
    nodes = [gltf.add_quad(gltf.add_material(colour)) for colour in ([0, 1, 0, 1], [1, 0, 0, 1])]
    gltf.document |= {"scenes": [{"nodes": [node]} for node in nodes], "scene": 1}
    return RED


@pytest.mark.parametrize("build", CASES)
def test_feature_renders_as_specified(tmp_path, backend, build):
    expected = build(gltf := GltfBuilder())
    # Z-up, so that habitat-sim receives the original file whenever it is deemed compatible.
    view = render_scene(gltf.write(tmp_path / "scene.glb", is_z_up=True), backend, "z")[0]
    assert np.abs(sample_quadrants(view) - expected).max() <= 2


def test_plain_file_needs_no_conversion(tmp_path):
    gltf = GltfBuilder()
    gltf.add_quad(add_textured_material(gltf, alphaMode="BLEND"))  # its image has no alpha
    assert is_habitat_compatible(gltf.write(tmp_path / "scene.glb"))
    assert not is_habitat_compatible(gltf.write(tmp_path / "scene.gltf"))


@pytest.mark.parametrize("build", [build_double_sided, build_emission_over_black])
def test_common_materials_keep_their_encoded_texture(tmp_path, build):
    build(gltf := GltfBuilder())
    (texture,) = read_mesh(gltf.write(tmp_path / "scene.glb")).textures
    assert texture.data == encode_image(QUADRANT_PIXELS)


@pytest.mark.parametrize("wrap", [10497, 33071, 33648])
def test_cutout_matches_a_per_pixel_alpha_test(tmp_path, wrap):
    rows, columns = np.mgrid[:256, :256]
    alpha = np.where((np.hypot(rows - 90, columns - 150) < 70) | (columns < 30), 0, 255)
    views = []
    for image, mode in (
        ([alpha] * 3, "OPAQUE"),
        ([np.full_like(alpha, 255)] * 3 + [alpha], "MASK"),
    ):
        gltf = GltfBuilder()
        texture = gltf.add_texture(np.dstack(image).astype("u1"), wrapS=wrap, wrapT=wrap)
        material = gltf.add_material(texture=texture, alphaMode=mode)
        gltf.add_quad(material, TEXCOORD_0=QUAD_UVS * 2.5 - 0.7)
        views.append(render_scene(gltf.write(tmp_path / f"{mode}.glb"))[0][..., 0] > 127)
    assert 0.3 < views[0].mean() < 0.9
    assert (views[0] != views[1]).mean() < 0.005


def test_cutout_triangles_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("scenes.files.mesh_builder._CUTOUT_TRIANGLES_PER_SCENE", 5000)
    gltf, noise = GltfBuilder(), np.random.default_rng(0).integers(256, size=(512, 512, 4))
    mesh = gltf.add_mesh(add_textured_material(gltf, noise.astype("u1"), alphaMode="MASK"))
    for index in range(10):
        gltf.add_node(mesh, translation=[index, 0, 0])
    assert 1000 < len(read_mesh(gltf.write(tmp_path / "scene.glb")).triangles) <= 5020


@pytest.mark.parametrize(("mode", "is_obstacle"), [("BLEND", True), ("MASK", False)])
def test_glass_is_an_obstacle_in_the_original_and_in_a_converted_copy(tmp_path, mode, is_obstacle):
    gltf = GltfBuilder()
    gltf.add_box([-3, -0.1, -3], [3, 0, 3], [1, 1, 1])
    gltf.add_quad(gltf.add_material([1, 1, 1, 0.1], alphaMode=mode))
    path = gltf.write(tmp_path / "scene.glb", is_z_up=True)
    write_glb(read_mesh(path), copy := tmp_path / "copy.glb")
    for source in (path, copy):
        with scenes.open_simulator(source, "embedded", "habitat", up="z", scale=1) as simulator:
            assert (simulator.geodesic([0, 0, 0], [0, 0, -2]) > 2.8) == is_obstacle
            assert not simulator.render([[0, 0, 0, 0]])[0, :112].any()


def test_gltf_reads_external_and_data_uri_buffers(tmp_path, backend):
    gltf = GltfBuilder()
    gltf.add_quad(add_textured_material(gltf))
    path = gltf.write(tmp_path / "my room.gltf")
    assert sample_quadrants(render_scene(path, backend)[0]).tolist() == QUADRANT_COLOURS
    path.with_suffix(".bin").unlink()
    with pytest.raises(UserError, match=r"needs .*my room\.bin"):
        render_scene(path, backend)
    document, payload = json.loads(path.read_text()), base64.b64encode(gltf.binary).decode()
    document["buffers"][0]["uri"] = f"data:application/octet-stream;base64,{payload}"
    del document["scenes"]  # optional in the specification
    path.write_text(json.dumps(document), encoding="utf-8-sig")
    assert sample_quadrants(render_scene(path, backend)[0]).tolist() == QUADRANT_COLOURS


@pytest.mark.parametrize(
    ("extension", "mode", "message"),
    [
        ("VENDOR_teleport", 4, "unsupported glTF extension VENDOR_teleport"),
        ("KHR_gaussian_splatting", 0, "a Gaussian splat"),
        ("KHR_materials_unlit", 0, "a point cloud"),
    ],
)
def test_unsupported_content_is_named(tmp_path, extension, mode, message):
    gltf = GltfBuilder()
    gltf.require_extension(extension)
    gltf.add_quad(gltf.add_material(), mode=mode)
    with pytest.raises(UserError, match=message):
        render_scene(gltf.write(tmp_path / "scene.glb"))


def test_instances_count_towards_the_triangle_limit(tmp_path):
    build_gpu_instancing(gltf := GltfBuilder())
    for index in gltf.document["nodes"][1]["extensions"]["EXT_mesh_gpu_instancing"][
        "attributes"
    ].values():
        gltf.document["accessors"][index]["count"] = 10_000_001
    with pytest.raises(UserError, match="limit of 20,000,000 triangles"):
        read_mesh(gltf.write(tmp_path / "scene.glb"))


def test_mutated_documents_load_or_raise_an_error_naming_the_file(
    tmp_path, mutate_json, monkeypatch
):
    monkeypatch.setattr("scenes.files.mesh_builder._CUTOUT_TRIANGLES_PER_INSTANCE", 10)
    rng, error_count = np.random.default_rng(0), 0
    for build in CASES:
        build(gltf := GltfBuilder())
        path = gltf.write(tmp_path / "scene.gltf")
        text = path.read_text()
        for _ in range(15):
            mutate_json(document := json.loads(text), rng)
            path.write_text(json.dumps(document))
            try:
                mesh = read_mesh(path)
                assert all(np.isfinite(a).all() for a in (mesh.triangles, mesh.uvs, mesh.tints))
                assert mesh.uvs.shape == (len(mesh.triangles), 3, 2)
            except UserError as error:
                assert "scene.gltf" in str(error)
                error_count += 1
    assert error_count > 100
