"""Read a PLY mesh, with vertex colours, face colours or textures."""

import functools
from pathlib import Path

import numpy as np

from scenes.files.limits import check_triangle_count
from scenes.files.linked_files import find_linked_file, read_linked_image
from scenes.files.mesh import Texture
from scenes.files.ply_elements import Columns, PlyFile
from scenes.files.polygons import triangulate_polygons
from scenes.files.primitives import Instances, Material, Primitive, TextureMap
from scenes.files.unsupported import (
    GAUSSIAN_SPLAT,
    POINT_CLOUD,
    TRIANGLE_STRIPS,
    FileKind,
    create_unsupported_error,
)

_COLOUR_NAMES = ("red green blue", "diffuse_red diffuse_green diffuse_blue", "r g b")
_UV_NAMES = ("s t", "u v", "texture_u texture_v", "texture_s texture_t")


def find_ply_kind(ply: PlyFile) -> FileKind | None:
    """Return the unsupported kind that `ply` is, or None if it is a polygon mesh."""
    if ply.get_row_count("face"):
        return None
    if ply.get_row_count("tristrips"):
        return TRIANGLE_STRIPS
    if not ply.get_row_count("vertex"):
        raise ValueError("it has no vertices")
    is_splat = ply.elements["vertex"].properties.keys() & {"f_dc_0", "rot_0", "packed_rotation"}
    return GAUSSIAN_SPLAT if is_splat else POINT_CLOUD


def list_ply_links(path: Path) -> list[Path]:
    paths = (find_linked_file(name, path.parent) for name in PlyFile(path).texture_names)
    return list(filter(None, paths))


def read_ply(path: Path) -> list[Instances]:
    ply = PlyFile(path)
    if kind := find_ply_kind(ply):
        raise create_unsupported_error(path, kind)
    check_triangle_count(path, ply.get_row_count("face"))
    elements = ply.read_elements("vertex", "face")
    if len(elements.get("vertex", [])) != 1:
        raise ValueError("its vertex rows are missing or differ in length")
    vertices = elements["vertex"][0]
    positions = np.hstack([vertices[axis] for axis in "xyz"])
    vertex_colours, vertex_uvs = _read_colours(vertices), _select_columns(vertices, _UV_NAMES)

    @functools.cache
    def read_material(texture_index: int) -> Material:
        """Return a double-sided material: PLY defines no back-face culling."""
        if texture_index < 0:
            return Material(is_double_sided=True)
        data = read_linked_image(path, ply.texture_names[texture_index], path.parent)
        return Material(base_map=TextureMap(Texture(data)), is_double_sided=True)

    draws = []
    for rows in elements["face"]:
        polygons = rows["vertex_index" if "vertex_index" in rows else "vertex_indices"]
        if polygons.shape[1] < 3:
            continue
        if polygons.min() < 0 or polygons.max() >= len(positions):
            raise ValueError(f"a vertex index is not between 0 and {len(positions) - 1:,}")
        corners = triangulate_polygons(positions[polygons])
        faces, face_rows = polygons.ravel()[corners], corners[:, 0] // polygons.shape[1]
        colours = None if vertex_colours is None else vertex_colours[faces]
        if colours is None and (face_colours := _read_colours(rows)) is not None:
            colours = face_colours[face_rows, None].repeat(3, 1)
        uvs = None if vertex_uvs is None else vertex_uvs[faces]
        if "texcoord" in rows and rows["texcoord"].size == 2 * polygons.size:
            uvs = rows["texcoord"].reshape(-1, 2)[corners]
        texture_indices = np.full(len(faces), 0 if ply.texture_names and uvs is not None else -1)
        if "texnumber" in rows and ply.texture_names and uvs is not None:
            texture_indices = rows["texnumber"][face_rows, 0]
        for texture_index in np.unique(texture_indices).tolist():
            mask, material = texture_indices == texture_index, read_material(texture_index)
            points = positions[faces[mask].ravel()]
            indices = np.arange(len(points)).reshape(-1, 3)
            if material.base_map and uvs is not None:  # the texture replaces any vertex colours
                uv_sets = {0: uvs[mask].reshape(-1, 2) * [1, -1] + [0, 1]}
                primitive = Primitive(points, indices, material, None, uv_sets)
            else:
                tints = None if colours is None else colours[mask].reshape(-1, 3)
                primitive = Primitive(points, indices, material, tints)
            draws.append(Instances.from_primitive(primitive))
    return draws


def _select_columns(columns: Columns, alternatives: tuple[str, ...]) -> np.ndarray | None:
    """Return the first of `alternatives`, each a list of property names, that `columns` has."""
    for names in map(str.split, alternatives):
        if all(name in columns for name in names):
            return np.hstack([columns[name] for name in names])
    return None


def _read_colours(columns: Columns) -> np.ndarray | None:
    """Return (N, 3) colours from 0 to 1. Alpha is ignored: many scanners leave it at 0."""
    if (colours := _select_columns(columns, _COLOUR_NAMES)) is None:
        return None
    is_unit_range = colours.dtype.kind == "f" and colours.max() <= 2
    return colours / np.float32(1 if is_unit_range else 65535 if colours.max() > 255 else 255)
