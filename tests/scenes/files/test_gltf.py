import base64
import io
import struct
import zlib
from dataclasses import replace

import DracoPy
import numpy as np
import pytest
from PIL import Image

import scenes
from scenes.common.errors import UserError
from scenes.files.mesh import Mesh, Texture
from scenes.files.write_glb import write_glb

CHECKERBOARD = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]], np.uint8)


def encode_image(pixels, image_format="PNG"):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), image_format, lossless=True)
    return buffer.getvalue()


@pytest.fixture
def write_quad(tmp_path):
    """A writer of a quad that exactly fills the view of the habitat robot at the origin."""

    def write_file(texture=None, **changes):
        uvs = np.array([[0, 1], [1, 1], [1, 0], [0, 0]], float)[[[0, 1, 2], [0, 2, 3]]]
        triangles = np.insert(uvs * [2, -2] + [-1, 2.25], 2, -1, axis=2)
        textures = [texture or Texture(encode_image(CHECKERBOARD))]
        mesh = Mesh(triangles, uvs, np.ones((2, 3, 3)), np.zeros(2, int), textures)
        write_glb(replace(mesh, **changes), tmp_path / "quad.glb")
        return tmp_path / "quad.glb"

    return write_file


def render_view(path, backend="embedded"):
    with scenes.open_simulator(path, backend, "habitat", up="z", scale=1) as simulator:
        return simulator.render([[0, 0, 0, 0]])[0]


def add_view(document, binary, data):
    document["bufferViews"].append(
        {"buffer": 0, "byteOffset": len(binary), "byteLength": len(data)}
    )
    binary += data + bytes(-len(data) % 4)
    return len(document["bufferViews"]) - 1


def convert_to_draco(document, binary):
    primitive = document["meshes"][0]["primitives"][0]

    def pop_array(index, dtype, width):
        view = document["bufferViews"][document["accessors"][index].pop("bufferView")]
        data = bytes(binary[view["byteOffset"] :][: view["byteLength"]])
        return np.frombuffer(data, dtype).reshape(-1, width).copy()

    del primitive["attributes"]["COLOR_0"]
    data = DracoPy.encode(
        pop_array(primitive["attributes"]["POSITION"], "f4", 3),
        pop_array(primitive["indices"], "u2", 3),
        quantization_bits=20,
        tex_coord=pop_array(primitive["attributes"]["TEXCOORD_0"], "f4", 2).astype(float),
    )
    ids = {a["attribute_type"]: a["unique_id"] for a in DracoPy.decode(data).attributes}
    attributes = {"POSITION": ids[0], "TEXCOORD_0": ids[3]}
    extension = {"bufferView": add_view(document, binary, data), "attributes": attributes}
    primitive["extensions"] = {"KHR_draco_mesh_compression": extension}
    document["extensionsRequired"] = ["KHR_draco_mesh_compression"]


def convert_to_meshopt(document, binary):
    meshopt = pytest.importorskip("meshopt")
    view = document["bufferViews"][document["accessors"][0]["bufferView"]]
    rows = np.frombuffer(bytes(binary[view["byteOffset"] :][:48]), "f4").reshape(4, 3)
    view_index = add_view(document, binary, meshopt.encode_gltf_buffer(rows, "ATTRIBUTES"))
    extension = {
        **document["bufferViews"][view_index],
        "count": 4,
        "byteStride": 12,
        "mode": "ATTRIBUTES",
    }
    view.update(buffer=1, extensions={"EXT_meshopt_compression": extension})
    document["buffers"].append({"byteLength": 48})
    document["extensionsRequired"] = ["EXT_meshopt_compression"]


def convert_to_sparse(document, binary):
    accessor, indices_view = document["accessors"][0], add_view(document, binary, bytes(range(4)))
    values = {"bufferView": accessor.pop("bufferView")}
    accessor["sparse"] = {
        "count": 4,
        "indices": {"bufferView": indices_view, "componentType": 5121},
    }
    accessor["sparse"]["values"] = values


def convert_to_data_uri(document, _):
    document["images"][0] = {
        "uri": f"data:image/png;base64,{base64.b64encode(encode_image(CHECKERBOARD)).decode()}"
    }


def convert_to_webp(document, binary):
    document["images"][0] = {
        "bufferView": add_view(document, binary, encode_image(CHECKERBOARD, "WEBP"))
    }
    document["textures"][0]["extensions"] = {"EXT_texture_webp": {"source": 0}}
    document["extensionsUsed"].append("EXT_texture_webp")


@pytest.mark.parametrize(
    "convert",
    [convert_to_draco, convert_to_meshopt, convert_to_sparse, convert_to_data_uri, convert_to_webp],
)
def test_every_encoding_renders_the_same_image(write_quad, edit_glb, backend, psnr_db, convert):
    assert (
        psnr_db(render_view(edit_glb(write_quad(), convert), backend), render_view(write_quad()))
        > 45
    )


@pytest.mark.parametrize("name", ["rgb.basis", "rgb-noflip.basis", "rgb.ktx2"])
def test_basis_and_ktx2_textures_match_their_source_image(
    golden, write_quad, edit_glb, backend, psnr_db, name
):
    samples = golden.parent / "basis"
    expected = render_view(write_quad(Texture((samples / "rgb-63x27.png").read_bytes())))
    data = (samples / name).read_bytes()  # reinserted below, because write_glb clears the sRGB flag
    path = edit_glb(
        write_quad(Texture(data)),
        lambda d, b: d["images"][0].update(bufferView=add_view(d, b, data)),
    )
    view = render_view(path, backend)
    assert psnr_db(view, expected) > 18 > psnr_db(view, expected[::-1])
    assert view.mean() == pytest.approx(expected.mean(), abs=4)


def test_nearest_filter_does_not_interpolate(write_quad, backend):
    view = render_view(
        write_quad(Texture(encode_image(CHECKERBOARD), filters=(9728, 9728))), backend
    )
    assert np.array_equal(view, CHECKERBOARD.repeat(112, 0).repeat(112, 1))


def test_vertex_colours_render_without_a_material(write_quad, edit_glb, backend):
    path = write_quad(tints=np.full((2, 3, 3), [1, 0.2, 0]))
    path = edit_glb(path, lambda d, _: d["meshes"][0]["primitives"][0].pop("material"))
    assert render_view(path, backend)[100, 50].tolist() == [255, 51, 0]


def test_lines_are_one_pixel_wide_and_depth_tested(write_quad, backend):
    endpoints = [[[x, y, z, 0, 0, 0] for x in (-9, 9)] for y, z in ((1.3, -0.5), (1, -2))]
    black = ~render_view(write_quad(lines=np.array(endpoints)), backend).any(2)
    assert np.flatnonzero(black.any(1)).tolist() == [100] and black[100].sum() >= 223


def test_external_images_must_be_in_the_scene_directory_and_affect_the_cache_key(
    write_quad, edit_glb
):
    def write_with_image_uri(uri):
        return edit_glb(write_quad(), lambda d, _: d.update(images=[{"uri": uri}]))

    path = write_with_image_uri("my%20wall.png")
    with pytest.raises(UserError, match=r"needs .*my wall\.png"):
        render_view(path)
    for colour in (50, 200):
        (path.parent / "my wall.png").write_bytes(
            encode_image(np.full((colour, 2, 3), colour, "u1"))
        )
        assert (render_view(path) == colour).all()
    for uri in ("../edit0/my wall.png", str(path.parent / "my wall.png")):
        with pytest.raises(UserError, match="outside its directory"):
            render_view(write_with_image_uri(uri))


def test_size_limits_are_checked_from_headers(write_quad, edit_glb, tmp_path):
    with (tmp_path / "huge.glb").open("wb") as file:
        file.truncate(2_000_000_001)
    many_triangles = edit_glb(
        write_quad(), lambda d, _: d["accessors"][-1].update(count=61_000_000)
    )
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 2, 0, 0, 0)
    png = encode_image(CHECKERBOARD)
    large_texture = write_quad(
        Texture(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    )
    for path, limit in (
        (tmp_path / "huge.glb", "2 GB"),
        (many_triangles, "20,000,000"),
        (large_texture, "16,384"),
    ):
        with pytest.raises(UserError, match=f"limit of {limit}"):
            render_view(path)


@pytest.mark.parametrize("convert", [convert_to_sparse, convert_to_draco, convert_to_meshopt])
def test_corrupted_scenes_render_or_raise_an_error_naming_the_file(
    write_quad, edit_glb, mutate_json, convert
):
    source, rng, error_count = edit_glb(write_quad(), convert), np.random.default_rng(0), 0
    data = np.fromfile(source, np.uint8)
    for iteration in range(200):
        path = edit_glb(source, lambda document, _: mutate_json(document, rng))
        if (
            iteration % 2
        ):  # corrupt bytes instead, mostly in the binary chunk, and sometimes truncate
            corrupted = data.copy()
            corrupted[-1 - rng.integers(rng.choice([400, len(data)]), size=2)] = rng.integers(256)
            corrupted[: rng.integers(len(data)) if iteration % 5 == 0 else None].tofile(path)
        try:
            assert render_view(path).shape == (224, 224, 3)
        except UserError as error:
            assert "scene.glb" in str(error)
            error_count += 1
    assert error_count > 50
