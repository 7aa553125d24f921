"""Read a Wavefront OBJ file with trimesh."""

import functools
import io
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scenes.common.errors import require
from scenes.files.limits import MAX_TRIANGLES, check_file_size, check_triangle_count
from scenes.files.linked_files import find_linked_file
from scenes.files.polygons import triangulate_polygons
from scenes.files.primitives import Instances, Material, Primitive
from scenes.files.read_mtl import MtlEntry, iterate_statements, read_library
from scenes.files.unsupported import FREE_FORM_SURFACES, POINT_CLOUD, create_unsupported_error

_DEFAULT_MATERIAL = Material(is_double_sided=True)  # OBJ defines no back-face culling
_LIBRARY_STATEMENT = re.compile(rb"mtllib[ \t]+([^\r\n]+)")
_NON_POSITIVE_INDEX = re.compile(r"-|\b0+\b")
_LAST_INDEX = re.compile(r"/\d*(?![\d/])")


class _FaceGroup(NamedTuple):
    """Faces with one material and one layout, which trimesh returns as one array of polygons."""

    material_name: str | None
    corner_count: int
    slash_count: int
    has_uvs: bool


def list_obj_links(path: Path) -> list[Path]:
    """Return the material libraries and the textures that the OBJ file at `path` references."""
    entries = _read_libraries(path)[0].values()
    files = (file for entry in entries for file in [entry.library, *entry.list_texture_files()])
    return list(dict.fromkeys(files))


def read_obj(path: Path) -> list[Instances]:
    from trimesh.exchange.obj import load_obj

    text, groups = _normalise_statements(path)
    geometries = load_obj(io.StringIO(text), skip_materials=True, split_objects=True)["geometry"]
    entries, missing_libraries = _read_libraries(path)
    if len(entries) == 1 and not any(group.material_name for group in groups):
        entries = {"": next(iter(entries.values()))}  # some scanners omit `usemtl`
    get_material = functools.cache(lambda name: entries[name].read_material())
    draws = []
    for index, group in enumerate(groups):
        geometry, name = geometries[str(index)], group.material_name or ""
        positions, polygons = geometry["vertices"], np.asarray(geometry["faces"])
        colours, uv_sets = geometry.get("vertex_colors"), {}
        require(
            name in entries or not (name and missing_libraries) or colours is not None,
            f"{path} needs the material library {', '.join(missing_libraries)}. Copy it into "
            f"{path.parent}, or remove the mtllib line to load the mesh without colours.",
        )
        material = get_material(name) if name in entries else _DEFAULT_MATERIAL
        if group.has_uvs and material.texture_maps:
            if geometry["visual"] is None:
                raise ValueError("a face refers to a texture coordinate that does not exist")
            uv_sets = {0: geometry["visual"].uv * [1, -1] + [0, 1]}
        if colours is not None:
            # A scanner that writes both stores the same colours in the texture and the vertices.
            is_textured = uv_sets and material.base_map
            colours = None if is_textured else colours / (255 if colours.max() > 2 else 1)
        faces = polygons.ravel()[triangulate_polygons(positions[polygons])]
        primitive = Primitive(positions, faces, material, colours, uv_sets)
        draws.append(Instances.from_primitive(primitive))
    return draws


def _normalise_statements(path: Path) -> tuple[str, list[_FaceGroup]]:
    """Return the geometry of `path` as OBJ text with one object per face group, and the groups.

    trimesh misreads relative indices, tabs and faces of mixed layouts, and triangulates concave
    polygons as fans. It reads this form exactly.
    """
    positions, uvs, faces = list[str](), list[str](), defaultdict[tuple, list[str]](list)
    material_name, triangle_count, has_surfaces = None, 0, False
    for keyword, value in iterate_statements(path):
        fields = value.partition("#")[0].split()
        if keyword == "v":
            if len(fields) < 3:
                raise ValueError(f"vertex {len(positions) + 1} has fewer than 3 coordinates")
            positions.append(" ".join(["v", *fields[: 6 if len(fields) >= 6 else 3]]))
        elif keyword == "vt":
            uvs.append(f"vt {fields[0]} {fields[1] if len(fields) > 1 else 0}")
        elif keyword == "f" and len(fields) >= 3:
            if "-" in value:
                fields = [_resolve_corner(field, len(positions), len(uvs)) for field in fields]
            line = " ".join(["f", *fields])
            has_uvs = fields[0].partition("/")[2][:1].isdigit()
            faces[material_name, len(fields), line.count("/"), has_uvs].append(line)
            if (triangle_count := triangle_count + len(fields) - 2) > MAX_TRIANGLES:
                check_triangle_count(path, triangle_count)
        elif keyword == "usemtl":
            material_name = value
        elif keyword == "surf":
            has_surfaces = True
    if not positions:
        raise ValueError("it has no vertices")
    if not faces:
        raise create_unsupported_error(path, FREE_FORM_SURFACES if has_surfaces else POINT_CLOUD)
    groups = [_FaceGroup(*key) for key in faces]
    objects = [f"o {i}\n{_join_faces(group, faces[group])}" for i, group in enumerate(groups)]
    return "\n".join([*positions, *uvs, *objects]), groups


def _resolve_corner(field: str, position_count: int, uv_count: int) -> str:
    """Return `field` with absolute position and texture indices, and without its normal index."""
    indices = zip(filter(None, field.split("/")[:2]), (position_count, uv_count))
    return "/".join(str(count + 1 + int(i)) if i[0] == "-" else i for i, count in indices)


def _join_faces(group: _FaceGroup, lines: list[str]) -> str:
    """Return `lines` as text in which each corner is `position` or `position/uv`."""
    text, slashes_per_corner = "\n".join(lines), group.slash_count // group.corner_count
    if slashes_per_corner > 2 or group.slash_count % group.corner_count:
        raise ValueError(f"the corners of '{lines[0][:80]}' differ in layout")
    for _ in range(slashes_per_corner - group.has_uvs):
        text = _LAST_INDEX.sub("", text)
    if _NON_POSITIVE_INDEX.search(text):
        raise ValueError("a face refers to a vertex before the first")
    return text


def _read_libraries(path: Path) -> tuple[dict[str, MtlEntry], list[str]]:
    """Return the materials of the OBJ file at `path` by name, and its missing libraries' names."""
    libraries, missing = list[Path](), list[str]()
    for text in _find_library_statements(path, check_file_size(path), path.stat().st_mtime_ns):
        # `text` is one name that contains spaces, or several names.
        for name in (
            [text] if find_linked_file(text, path.parent) else re.split(r"(?<=\.mtl)\s+", text)
        ):
            if library := find_linked_file(name, path.parent):
                libraries.append(library)
            else:
                missing.append(name)
    if not libraries and (sibling := path.with_suffix(".mtl")).is_file():
        libraries = [sibling]  # both files were renamed
    entries: dict[str, MtlEntry] = {}
    for library in libraries:
        entries = read_library(library, path.parent) | entries
    return entries, missing


@functools.lru_cache(maxsize=4096)
def _find_library_statements(path: Path, _size: int, _modified_ns: int) -> list[str]:
    data, names = path.read_bytes(), []
    for match in _LIBRARY_STATEMENT.finditer(data):
        prefix = data[max(match.start() - 200, 0) : match.start()].rpartition(b"\n")[2]
        if b"#" not in prefix:
            names.append(match[1].decode(errors="surrogateescape").strip())
    return list(dict.fromkeys(names))
