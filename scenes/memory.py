"""Estimate the memory that a scene takes in the embedded simulator."""

from pathlib import Path

import numpy as np

from scenes.cache import get_cached_arrays
from scenes.files.gltf import translate_parse_errors
from scenes.files.mesh import Mesh
from scenes.files.scene_file import READER_VERSION, hash_scene_content, read_mesh
from scenes.simulators.surfaces import MAX_RGBA_BYTES
from scenes.simulators.texture_layout import get_word_count, plan_levels

_ESTIMATE_VERSION = 2
_BYTES_PER_TRIANGLE = 400  # the mesh, the hierarchy, the attributes and their temporary copies
_DECODING_BYTES_PER_TEXEL = 10  # of the texture being decoded: Pillow's image, and RGBA levels


def estimate_scene_bytes(path: Path, config: Path | None = None) -> int:
    """Return the bytes that the scene at `path` adds to a process once every texture is loaded."""

    def compute_estimate() -> dict[str, np.ndarray]:
        with translate_parse_errors(path):
            return {"bytes": np.array([_estimate_mesh_bytes(read_mesh(path, config=config))])}

    key = hash_scene_content(path, config), READER_VERSION, MAX_RGBA_BYTES, _ESTIMATE_VERSION
    return int(get_cached_arrays("memory", key, compute_estimate)["bytes"][0])


def _estimate_mesh_bytes(mesh: Mesh) -> int:
    levels, _ = plan_levels(mesh.textures, MAX_RGBA_BYTES)
    return (
        len(mesh.triangles) * _BYTES_PER_TRIANGLE
        + 4 * get_word_count(levels)
        + int(levels[:, 0, 1:3].prod(1).max()) * _DECODING_BYTES_PER_TEXEL
    )
