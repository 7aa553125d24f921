"""Flatten a reader's primitives and materials into the unlit `Mesh` that every renderer draws."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from scenes.common.errors import require
from scenes.files.alpha_cutout import Cutout, can_discard, cut_primitive
from scenes.files.emission import UnlitColour, resolve_emission
from scenes.files.images import convert_image, read_image_size
from scenes.files.limits import check_texture_size, check_triangle_count
from scenes.files.mesh import Mesh, Texture
from scenes.files.primitives import BLACK, Instances, Material, Primitive, check_finite

_CUTOUT_TOLERANCE_M = 0.005  # half a pixel at 1 m, at 224 pixels and 90°
_CUTOUT_TRIANGLES_PER_SCENE = 500_000
_CUTOUT_TRIANGLES_PER_INSTANCE = 100_000


def build_mesh(path: Path, draws: Sequence[Instances]) -> Mesh:
    """Return the mesh of `draws`, which were read from `path` and are in the world frame."""
    _check_limits(path, draws)
    cutouts, get_colour = _cut_primitives(draws), functools.cache(resolve_emission)
    texture_ids: dict[Texture, int] = {}
    parts, lines, hidden = [], [np.zeros((0, 2, 6), np.float32)], [np.zeros((0, 3, 3), np.float32)]
    for draw in draws:
        primitive, test = draw.primitive, draw.primitive.material.alpha_test
        if cutout := cutouts.get(primitive):
            if test and test.is_solid:
                positions = draw.transform_points(primitive.positions)
                hidden.append(_expand_faces(positions, cutout.cut_faces, draw.transforms))
            primitive = cutout.visible
        if not len(primitive.faces) * len(draw.transforms):
            continue
        colour = get_colour(_drop_unmapped_textures(primitive))
        attributes = draw.transform_points(primitive.positions), *_shade_vertices(primitive, colour)
        positions, uvs, tints = (
            _expand_faces(values, primitive.faces, draw.transforms) for values in attributes
        )
        if primitive.faces.shape[1] == 2:
            lines.append(np.concatenate([positions, tints], 2))
            continue
        texture_id = -1
        if colour.texture_map:
            texture_id = texture_ids.setdefault(colour.texture_map.texture, len(texture_ids))
        ids = np.full(len(positions), texture_id, np.int32)
        parts.append((positions, uvs, tints, ids))
        if primitive.material.is_double_sided:  # every renderer culls back faces
            parts.append((positions[:, ::-1], uvs[:, ::-1], tints[:, ::-1], ids))
    if not (parts or cutouts):
        raise ValueError("it has no triangles")
    require(parts, f"Every surface of {path} is transparent. Export it with opaque materials.")
    triangles, uvs, tints, ids = map(np.concatenate, zip(*parts))
    textures = [replace(texture, data=convert_image(texture.data)) for texture in texture_ids]
    return Mesh(triangles, uvs, tints, ids, textures, *map(np.concatenate, (lines, hidden)))


def _check_limits(path: Path, draws: Sequence[Instances]) -> None:
    check_triangle_count(path, sum(len(d.primitive.faces) * len(d.transforms) for d in draws))
    materials = {draw.primitive.material for draw in draws}
    images = {entry.texture.data for material in materials for entry in material.texture_maps}
    check_texture_size(path, 0, sum(w * h for w, h in map(read_image_size, images)))


def _drop_unmapped_textures(primitive: Primitive) -> Material:
    """Return the material of `primitive`, without textures for which it has no coordinates."""
    material, uv_sets = primitive.material, primitive.uv_sets
    if material.base_map and material.base_map.uv_set not in uv_sets:
        material = replace(material, base_map=None)
    if material.emissive_map and material.emissive_map.uv_set not in uv_sets:
        material = replace(material, emissive_map=None, emissive_colour=BLACK)
    test = material.alpha_test
    if test and test.texture_map and test.texture_map.uv_set not in uv_sets:
        material = replace(material, alpha_test=replace(test, texture_map=None))
    return material


def _cut_primitives(draws: Sequence[Instances]) -> dict[Primitive, Cutout]:
    """Return the cutout of each alpha-tested primitive. They share the triangle budget equally."""
    tests, instance_counts, scales = {}, Counter[Primitive](), dict[Primitive, float]()
    for primitive, transforms in draws:
        test = _drop_unmapped_textures(primitive).alpha_test
        has_vertex_alpha = primitive.colours is not None and primitive.colours.shape[1] == 4
        if test and primitive.faces.shape[1] == 3 and can_discard(test, has_vertex_alpha):
            tests[primitive] = test
            is_uniform = not (test.texture_map or has_vertex_alpha)  # needs no subdivision
            instance_counts[primitive] += 0 if is_uniform else len(transforms)
            scale = np.linalg.norm(transforms[:, :3, :3], axis=1).max(initial=1e-12)
            scales[primitive] = max(scale, scales.get(primitive, 0))
    budget = _CUTOUT_TRIANGLES_PER_SCENE // max(instance_counts.total(), 1)
    budget = min(budget, _CUTOUT_TRIANGLES_PER_INSTANCE)
    return {
        primitive: cut_primitive(primitive, test, _CUTOUT_TOLERANCE_M / scales[primitive], budget)
        for primitive, test in tests.items()
    }


def _shade_vertices(primitive: Primitive, colour: UnlitColour) -> tuple[np.ndarray, np.ndarray]:
    """Return the (V, 2) texture coordinates and the (V, 3) tints of `primitive`."""
    tints = np.ones((len(primitive.positions), 3)) * colour.factor
    if primitive.colours is not None:
        tints *= primitive.colours[:, :3]
    if any(colour.offset):
        tints = np.minimum(tints + colour.offset, 1)
    if colour.texture_map:
        return colour.texture_map.transform_uvs(primitive.uv_sets), tints
    return np.zeros((len(tints), 2)), tints


def _expand_faces(values: np.ndarray, faces: np.ndarray, transforms: np.ndarray) -> np.ndarray:
    """Return float32 (N * F, corners, C) from per-vertex `values`, of shape (V, C) or (N, V, C)."""
    values = check_finite(values).astype(np.float32)
    corners = np.broadcast_to(values, (len(transforms), *values.shape[-2:])).take(faces, 1)
    is_mirrored = np.linalg.det(transforms) < 0
    corners[is_mirrored] = corners[is_mirrored, :, ::-1]
    return corners.reshape(-1, *corners.shape[2:])
