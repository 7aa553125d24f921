"""Read the primitives of a `.glb` or `.gltf` file, in their default pose."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

import DracoPy
import numpy as np

from scenes.files import gltf_nodes
from scenes.files.gltf import DRACO, HIDDEN_TRIANGLES_KEY, Gltf, Json
from scenes.files.gltf_materials import read_material
from scenes.files.gltf_nodes import SceneGraph
from scenes.files.primitives import INVISIBLE, Instances, Material, Primitive

type _AttributeReader = Callable[[str], np.ndarray]


def read_gltf(gltf: Gltf) -> list[Instances]:
    """Return the draws of the default scene, in the file's frame and in depth-first order."""
    graph, get_material = SceneGraph(gltf), functools.cache(functools.partial(read_material, gltf))
    primitives: dict[tuple[int, tuple[float, ...]], Primitive] = {}  # nodes can share a mesh
    draws = []
    for node, entries, transforms in graph.mesh_nodes:
        weights = tuple(node.get("weights", gltf.json["meshes"][node["mesh"]].get("weights", [])))
        for entry in entries:
            if (key := (id(entry), weights)) not in primitives:
                material = get_material(entry["material"]) if "material" in entry else Material()
                primitives[key] = _read_primitive(gltf, entry, material, weights)
            if "skin" in node and "JOINTS_0" in entry["attributes"]:
                # The joints alone place a skinned mesh: its node's transform does not apply.
                joint_matrices = _read_joint_matrices(gltf, graph, gltf.json["skins"][node["skin"]])
                posed = _apply_skin(gltf, entry, primitives[key], joint_matrices)
                draws.append(Instances.from_primitive(posed))
            else:
                draws.append(Instances(primitives[key], transforms))
        if isinstance(extras := node.get("extras"), dict) and HIDDEN_TRIANGLES_KEY in extras:
            positions = gltf.read_accessor(extras[HIDDEN_TRIANGLES_KEY])
            faces = np.arange(len(positions)).reshape(-1, 3)
            draws.append(Instances(Primitive(positions, faces, INVISIBLE), transforms))
    return draws


def _read_primitive(
    gltf: Gltf, entry: Json, material: Material, morph_weights: tuple[float, ...]
) -> Primitive:
    read_attribute, indices = _open_attributes(gltf, entry)

    def read_morphed(name: str) -> np.ndarray:
        values = read_attribute(name)
        for weight, target in zip(morph_weights, entry.get("targets", [])):
            if weight and name in target:
                values = values + float(weight) * gltf.read_accessor(target[name])
        return values

    positions, attributes = read_morphed("POSITION"), entry["attributes"]
    indices = np.arange(len(positions)) if indices is None else indices.ravel()
    if indices.dtype.kind == "f" or indices.max(initial=0) >= len(positions):
        raise ValueError(f"a vertex index is not an integer below {len(positions):,}")
    faces = _assemble_faces(indices, entry.get("mode", gltf_nodes.TRIANGLES))
    colours = read_morphed("COLOR_0") if "COLOR_0" in attributes else None
    names = {m.uv_set: f"TEXCOORD_{m.uv_set}" for m in material.texture_maps}
    uv_sets = {index: read_morphed(name) for index, name in names.items() if name in attributes}
    return Primitive(positions, faces, material, colours, uv_sets)


def _open_attributes(gltf: Gltf, entry: Json) -> tuple[_AttributeReader, np.ndarray | None]:
    """Return a function that reads an attribute of primitive `entry` by name, and its indices."""
    attributes, extension = entry["attributes"], entry.get("extensions", {}).get(DRACO)
    if not extension:
        indices = gltf.read_accessor(entry["indices"]) if "indices" in entry else None
        return lambda name: gltf.read_accessor(attributes[name]), indices
    try:
        draco = DracoPy.decode(bytes(gltf.read_buffer_view(extension["bufferView"])))
    except (DracoPy.FileTypeException, RuntimeError) as error:
        raise ValueError(f"Draco: {error}") from error

    def read_attribute(name: str) -> np.ndarray:
        if name not in extension["attributes"]:
            return gltf.read_accessor(attributes[name])
        decoded = draco.get_attribute_by_unique_id(extension["attributes"][name])
        return gltf.read_accessor(attributes[name], decoded["data"])

    return read_attribute, np.asarray(draco.faces)


def _assemble_faces(indices: np.ndarray, mode: int) -> np.ndarray:
    """Return rows of three vertex indices, or of two if `mode` is a line mode."""
    match mode:
        case gltf_nodes.TRIANGLES:
            return indices.reshape(-1, 3)
        case gltf_nodes.LINES:
            return indices.reshape(-1, 2)
        case gltf_nodes.LINE_LOOP:
            return np.stack([indices, np.roll(indices, -1)], 1)
        case gltf_nodes.LINE_STRIP:
            return np.stack([indices[:-1], indices[1:]], 1)
    faces = np.stack([indices[:-2], indices[1:-1], indices[2:]], 1)
    if mode == gltf_nodes.TRIANGLE_FAN:
        faces[:, 0] = indices[0]
    elif mode == gltf_nodes.TRIANGLE_STRIP:
        faces[1::2] = faces[1::2, ::-1]
    else:
        raise ValueError(f"a primitive has the unknown mode {mode}")
    return faces


def _read_joint_matrices(gltf: Gltf, graph: SceneGraph, skin: Json) -> np.ndarray:
    matrices = np.array([graph.transforms[joint] for joint in skin["joints"]])
    if "inverseBindMatrices" not in skin:
        return matrices
    inverse_binds = gltf.read_accessor(skin["inverseBindMatrices"]).reshape(-1, 4, 4).mT
    return matrices @ inverse_binds[: len(matrices)]


def _apply_skin(
    gltf: Gltf, entry: Json, primitive: Primitive, joint_matrices: np.ndarray
) -> Primitive:
    """Return `primitive` with linear blend skinning applied to its positions."""
    read_attribute = _open_attributes(gltf, entry)[0]
    homogeneous, posed = np.insert(primitive.positions, 3, 1, axis=1), 0
    for index in itertools.takewhile(lambda i: f"JOINTS_{i}" in entry["attributes"], range(64)):
        joints, weights = read_attribute(f"JOINTS_{index}"), read_attribute(f"WEIGHTS_{index}")
        for joint, weight in zip(joints.T, weights.T):
            posed = posed + weight[:, None] * np.matvec(joint_matrices[joint], homogeneous)
    # The last column is the sum of the weights, which quantisation leaves slightly off 1.
    points, totals = np.split(np.asarray(posed), [3], axis=1)
    positions = np.where(totals > 0, points / totals, primitive.positions)
    return replace(primitive, positions=positions)
