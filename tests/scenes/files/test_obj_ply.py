import struct

import numpy as np
import pytest
import shapely

from scenes.common.errors import UserError
from scenes.files.scene_file import estimate_centre, hash_scene_content, read_mesh
from tests.support.scene_files import (
    QUAD_POSITIONS,
    QUADRANT_COLOURS,
    QUADRANT_PIXELS,
    encode_image,
    render_scene,
    sample_quadrants,
)

RED, GREEN, BLUE, YELLOW = QUADRANT_COLOURS
BOTTOM_UP_UVS = [[0, 0], [1, 0], [1, 1], [0, 1]]
OBJ_POSITIONS = "".join(f"v {x} {y} {z}\n" for x, y, z in QUAD_POSITIONS)
OBJ_VERTICES = OBJ_POSITIONS + "".join(f"vt {u} {v}\n" for u, v in BOTTOM_UP_UVS)
OBJ_TEXT = f"mtllib scan.mtl\n{OBJ_VERTICES}vn 0 0 1\nusemtl wall\nf 1/1/1 2/2/1 3/3/1 4/4/1\n"
MTL_TEXT = "newmtl wall\nKd 1 1 1\nmap_Kd wall.png\n"
PLY_FORMATS = ["ascii", "binary_little_endian", "binary_big_endian"]
PLY_CODES = {"uchar": "B", "ushort": "H", "int": "i", "float": "f", "double": "d"}
XYZ = ["float x", "float y", "float z"]
RGB = ["uchar red", "uchar green", "uchar blue"]
INDICES = "list uchar int vertex_indices"


def write_obj(directory, text=OBJ_TEXT, library=MTL_TEXT):
    (directory / "scan.obj").write_bytes(text.encode())
    (directory / "scan.mtl").write_bytes(library.encode())
    (directory / "wall.png").write_bytes(encode_image(QUADRANT_PIXELS))
    return directory / "scan.obj"


def write_ply(directory, file_format, comments=(), **elements):
    """Each element is (property declarations, rows)."""
    header = ["ply", f"format {file_format} 1.0", *(f"comment {text}" for text in comments)]
    body, order = b"", ">" if "big" in file_format else "<"
    for name, (properties, rows) in elements.items():
        header += [f"element {name} {len(rows)}", *(f"property {text}" for text in properties)]
        for row in rows:
            codes, values = "", []
            for (*types, _), value in zip(map(str.split, properties), row):
                if types[0] == "list":
                    codes += PLY_CODES[types[1]] + PLY_CODES[types[2]] * len(value)
                    values += [len(value), *value]
                else:
                    codes, values = codes + PLY_CODES[types[0]], [*values, value]
            text = " ".join(map(str, values)).encode() + b"\n"
            body += text if file_format == "ascii" else struct.pack(order + codes, *values)
    (directory / "wall.png").write_bytes(encode_image(QUADRANT_PIXELS))
    (directory / "scan.ply").write_bytes("\n".join([*header, "end_header\n"]).encode() + body)
    return directory / "scan.ply"


def write_textured_ply(directory, file_format):
    """Write a quad with texture 1, and a degenerate triangle with texture 0."""
    (directory / "grey map.jpg").write_bytes(encode_image(np.full((4, 4), 9, "u1"), "JPEG"))
    properties = [INDICES, "list uchar float texcoord", "int texnumber"]
    faces = [([0, 0, 1], [0] * 6, 0), ([0, 1, 2, 3], np.ravel(BOTTOM_UP_UVS), 1)]
    vertices = XYZ + RGB, [[*position, 9, 9, 9] for position in QUAD_POSITIONS]
    comments = ["TextureFile grey map.jpg", "TextureFile wall.png"]
    return write_ply(directory, file_format, comments, vertex=vertices, face=(properties, faces))


def assert_quadrants(path, expected, backend="embedded"):
    assert np.abs(sample_quadrants(render_scene(path, backend)[0]) - expected).max() <= 1


def test_textured_obj_and_ply_render_on_every_simulator(tmp_path, backend):
    for path in write_obj(tmp_path), write_textured_ply(tmp_path, "ascii"):
        assert_quadrants(path, QUADRANT_COLOURS, backend)
        assert encode_image(QUADRANT_PIXELS) in [t.data for t in read_mesh(path).textures]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + OBJ_TEXT.replace("\n", " \r\n"),
        OBJ_TEXT.replace(" ", "\t").replace("\n", "\n  "),
        OBJ_TEXT.replace("3/3/1", "\\\n3/3/1").replace("4/4/1", "4/4/1 # f 1 2 3"),
        OBJ_TEXT.replace("1/1/1 2/2/1 3/3/1 4/4/1", "4/4 3/3 2/2 1/1"),  # facing away
        OBJ_TEXT.replace("1/1/1 2/2/1 3/3/1 4/4/1", "-4/-4/-1 -3/-3/-1 -2/-2/-1 -1/-1/-1")
        + "v 9 9 9\nvt 0.3 0.3\n",
        OBJ_TEXT + "f 1 1 2\nf 1//1 1//1 2//1\nf 1 2\nl 1 2\n",
        OBJ_TEXT.replace("usemtl wall\n", ""),
        OBJ_TEXT.replace("scan.mtl", "old name.mtl"),
        OBJ_TEXT.replace("mtllib", "# mtllib none.mtl\nmtllib absent.mtl"),
        OBJ_TEXT.replace("-1.0\n", "-1.0 0.1 0.1 0.1\n"),  # the texture replaces vertex colours
    ],
    ids=range(10),
)
def test_obj_syntax_variants_render_the_same_image(tmp_path, text):
    assert_quadrants(write_obj(tmp_path, text), QUADRANT_COLOURS)


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("Kd 1 0 0", RED),
        ("Kd 0.2", 51),
        ("Kd 0 0 0\nTr 1\nmap_Kd wall.png", QUADRANT_COLOURS),
        ("Kd 0 0 0\nmap_Ke wall.png", QUADRANT_COLOURS),
        ("map_Kd C:\\Users\\me\\scan\\WALL.PNG", QUADRANT_COLOURS),
        ("map_Kd -bm 1 -o 0.5 0.5 0 -s 0.5 0.5 1 wall.png", GREEN),
        ("map_Kd -clamp on -o -1 0 0 wall.png", [RED, RED, BLUE, BLUE]),
        ("map_Kd my wall.tga", QUADRANT_COLOURS),
        ("Kd 1 0 0\nmap_d wall.png", [[0, 0, 0], RED, [0, 0, 0], RED]),
    ],
)
def test_mtl_statements(tmp_path, statements, expected):
    (tmp_path / "textures").mkdir()
    (tmp_path / "textures" / "my wall.tga").write_bytes(encode_image(QUADRANT_PIXELS, "TGA"))
    library = f"newmtl other\nmap_Kd unused.png\nnewmtl wall\n{statements}\n"
    assert_quadrants(write_obj(tmp_path, library=library), expected)


@pytest.mark.parametrize("colour", ["1 0.2 0", "255 51 0"])
def test_obj_vertex_colours(tmp_path, colour):
    text = OBJ_POSITIONS.replace("\n", f" {colour}\n") + "f 1 2 3 4\n"
    assert_quadrants(write_obj(tmp_path, text, ""), [255, 51, 0])


def test_linked_files_affect_the_hash_and_must_be_under_the_scene_directory(tmp_path):
    (directory := tmp_path / "scan").mkdir()
    path = write_obj(directory, library=MTL_TEXT.replace("wall.png", "../wall.png"))
    original_hash = hash_scene_content(path)
    (directory / "wall.png").write_bytes(encode_image(QUADRANT_PIXELS[::-1]))
    assert hash_scene_content(path) != original_hash
    (directory / "wall.png").rename(tmp_path / "wall.png")
    with pytest.raises(UserError, match=r"needs the texture \.\./wall\.png"):
        read_mesh(path)
    (directory / "scan.mtl").unlink()
    with pytest.raises(UserError, match=r"needs the material library scan\.mtl"):
        read_mesh(path)


def test_georeferenced_coordinates_keep_their_precision(tmp_path):
    text = "v 500000.001 4000000 0\nv 500000.002 4000000 0\nv 500000.001 4000000.003 0\nf 1 2 3\n"
    path = write_obj(tmp_path, text, "")
    triangle = read_mesh(path, np.eye(3), -estimate_centre(path)).triangles[0]
    assert np.allclose(triangle, [[0, 0, 0], [0.001, 0, 0], [0, 0.003, 0]], atol=1e-8)


def test_concave_polygons_are_covered_exactly(tmp_path):
    rng = np.random.default_rng(0)
    for corner_count in rng.integers(4, 12, 40):
        angles = (np.arange(corner_count) + rng.uniform(0, 0.5, corner_count)) / corner_count
        points = rng.uniform(0.2, 3, corner_count) * np.exp(2j * np.pi * angles)
        face = " ".join(map(str, range(1, corner_count + 1)))
        text = "".join(f"v {p.real} 0 {p.imag}\n" for p in points) + f"f {face}\n"
        triangles = read_mesh(write_obj(tmp_path, text, ""), np.eye(3)).triangles
        area = shapely.Polygon(np.c_[points.real, points.imag]).area
        assert shapely.area(shapely.polygons(triangles[..., ::2])).sum() == pytest.approx(2 * area)


@pytest.mark.parametrize("file_format", PLY_FORMATS)
def test_ply_colours_and_textures(tmp_path, file_format):
    assert_quadrants(write_textured_ply(tmp_path, file_format), QUADRANT_COLOURS)
    triangles = [INDICES], [([0, 1, 2],), ([0, 2, 3],)]
    for kind, colour in (
        ("uchar", [255, 51, 0]),
        ("ushort", [65535, 13107, 0]),
        ("float", [1, 0.2, 0]),
    ):
        properties = XYZ + [f"{kind} {name}" for name in ("red", "green", "blue", "alpha")]
        vertices = properties, [[*position, *colour, 0] for position in QUAD_POSITIONS]
        path = write_ply(tmp_path, file_format, vertex=vertices, face=triangles)
        assert_quadrants(path, [255, 51, 0])
    vertices = [*XYZ, "double s", "double t"], np.c_[QUAD_POSITIONS, BOTTOM_UP_UVS]
    elements = {"camera": (["float fov"], [[90]]), "vertex": vertices, "face": triangles}
    path = write_ply(tmp_path, file_format, ["TextureFile wall.png"], **elements)
    assert_quadrants(path, QUADRANT_COLOURS)
    faces = [INDICES, *RGB], [([0, 1, 2, 3], *GREEN)]
    path = write_ply(tmp_path, file_format, vertex=(XYZ, QUAD_POSITIONS), face=faces)
    assert_quadrants(path, GREEN)


@pytest.mark.parametrize("file_format", PLY_FORMATS)
def test_every_truncation_of_a_ply_is_reported(tmp_path, file_format):
    path = write_textured_ply(tmp_path, file_format)
    data = path.read_bytes()
    for length in range(0, len(data) - 1, 3):
        path.write_bytes(data[:length])
        with pytest.raises(UserError, match=r"scan\.ply is damaged"):
            read_mesh(path)


@pytest.mark.parametrize(
    "face", ["1/1 2/2 5/3", "1/1 2/2 3/5", "0 1 2", "-5 1 2", "1/1 2 3", "a b c"]
)
def test_invalid_obj_indices_are_reported(tmp_path, face):
    with pytest.raises(UserError, match=r"scan\.obj is damaged"):
        read_mesh(write_obj(tmp_path, f"{OBJ_TEXT}f {face}\n"))


@pytest.mark.parametrize("kind", ["obj", "mtl", *PLY_FORMATS])
def test_corrupted_files_load_or_raise_an_error_naming_the_file(tmp_path, kind):
    path = write_textured_ply(tmp_path, kind) if kind in PLY_FORMATS else write_obj(tmp_path)
    target = path.with_suffix(".mtl") if kind == "mtl" else path
    data, rng, error_count = target.read_bytes(), np.random.default_rng(0), 0
    tokens = [
        b"",
        b"-",
        b"/",
        b"\n",
        b" ",
        b"\0",
        b"\xff",
        b"9" * 25,
        b"nan",
        b"1e99",
        b"-s ",
        b"7",
    ]
    for _ in range(200):
        start = rng.integers(len(data))
        token = tokens[rng.integers(len(tokens))]
        target.write_bytes(data[:start] + token + data[start + rng.integers(4) :])
        try:
            hash_scene_content(path)
            mesh = read_mesh(path)
            assert all(np.isfinite(a).all() for a in (mesh.triangles, mesh.uvs, mesh.tints))
        except UserError as error:
            assert "scan." in str(error)
            error_count += 1
    assert error_count > 40


def test_size_limits(tmp_path, monkeypatch):
    path = write_textured_ply(tmp_path, "binary_little_endian")
    path.write_bytes(path.read_bytes().replace(b"face 2", b"face 20000001"))
    with pytest.raises(UserError, match="limit of 20,000,000 triangles"):
        read_mesh(path)
    path = write_obj(tmp_path)
    (tmp_path / "wall.png").write_bytes(encode_image(np.zeros((1, 16_385), "u1"), "BMP"))
    with pytest.raises(UserError, match="limit of 16,384 pixels"):
        read_mesh(path)
    for module in ("limits", "read_obj"):
        monkeypatch.setattr(f"scenes.files.{module}.MAX_TRIANGLES", 3)
    with pytest.raises(UserError, match="limit of 3 triangles"):
        read_mesh(write_obj(tmp_path, OBJ_TEXT + "f 1 2 3 4\nv invalid\n"))
    for suffix in (".obj", ".ply", ".gltf"):
        with path.with_suffix(suffix).open("wb") as file:
            file.truncate(2_000_000_001)
        with pytest.raises(UserError, match="limit of 2 GB"):
            hash_scene_content(path.with_suffix(suffix))


def test_point_clouds_and_splats_are_named(tmp_path):
    for properties, message in (XYZ, "a point cloud"), ([*XYZ, "float f_dc_0"], "a Gaussian splat"):
        with pytest.raises(UserError, match=f"is {message}.*mesh"):
            read_mesh(write_ply(tmp_path, "ascii", vertex=(properties, [[0] * 4])))
    with pytest.raises(UserError, match="is a point cloud"):
        read_mesh(write_obj(tmp_path, OBJ_POSITIONS))
