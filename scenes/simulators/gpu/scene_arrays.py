"""Pack a scene into the arrays that `SceneAddresses` describes."""

import numpy as np

from scenes.cache import get_cached_arrays
from scenes.scene import Scene
from scenes.simulators.gpu.bvh import build_bvh
from scenes.simulators.gpu.layout import LEVEL_ROW, TEXTURE_ROW_COUNT
from scenes.simulators.surfaces import Surfaces, open_surface_store

_BVH_VERSION = 1  # increment when build_bvh's result changes


def pack_scene(scene: Scene) -> dict[str, np.ndarray]:
    """Return the array for each address of `SceneAddresses`. Only the hierarchy is cached."""
    store = open_surface_store(scene)
    surfaces = store.surfaces
    store.load_textures(range(len(surfaces.textures)))
    bvh = get_cached_arrays("bvh", (scene.mesh_key, _BVH_VERSION), lambda: _build_arrays(scene))
    slots = bvh["slots"]
    triangles, attributes = (np.zeros((len(slots), rows, 4), np.float32) for rows in (3, 4))
    triangles[..., :3] = _gather_triangles(scene, slots)
    triangles.view(np.int32)[:, 0, 3] = scene.geometry.order[slots]
    corners = surfaces.attributes[slots]
    attributes[:, :3, :3], attributes[:, :3, 3] = corners[..., 2:], corners[..., 0]
    attributes[:, 3, :3] = corners[..., 1]
    attributes.view(np.int32)[:, 3, 3] = surfaces.texture_ids[slots]
    lines = np.zeros((len(surfaces.lines), 4, 4), np.float32)
    lines[:, :2, :3], lines[:, 2:, :3] = surfaces.lines[..., :3], surfaces.lines[..., 3:]
    return {
        "nodes": bvh["nodes"],
        "triangles": triangles,
        "attributes": attributes,
        "textures": _pack_textures(surfaces),
        "words": surfaces.words,
        "lines": lines,
    }


def _gather_triangles(scene: Scene, slots: np.ndarray) -> np.ndarray:
    leaves = scene.geometry.leaves
    leaf_indices, lanes = np.divmod(slots, leaves.shape[2])
    return leaves[leaf_indices, :, lanes].reshape(-1, 3, 3)


def _build_arrays(scene: Scene) -> dict[str, np.ndarray]:
    slots = np.unique(scene.geometry.order, return_index=True)[1]  # leaves repeat triangles
    nodes, order = build_bvh(_gather_triangles(scene, slots))
    return {"nodes": nodes, "slots": slots[order].astype(np.int32)}


def _pack_textures(surfaces: Surfaces) -> np.ndarray:
    table = np.zeros((len(surfaces.textures), TEXTURE_ROW_COUNT, 4), np.int32)
    table[:, 0] = surfaces.textures[:, 1:]
    table[:, 1, :2], table[:, 1, 2] = surfaces.levels[:, 0, 1:3], surfaces.textures[:, 0]
    table[:, LEVEL_ROW:] = surfaces.levels
    return table
