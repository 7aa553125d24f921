"""A scene's vertex attributes and textures for the embedded renderer.

The cache stores textures as the file encodes them. Each is decoded when a view first shows it.
"""

import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scenes.cache import get_cached_directory, load_arrays, save_arrays
from scenes.files.gltf import translate_parse_errors
from scenes.files.mesh import LINEAR, TRILINEAR, Mesh, Texture
from scenes.files.textures import check_texture
from scenes.heap import trim_heap
from scenes.scene import Scene
from scenes.simulators.texture_blocks import RGBA
from scenes.simulators.texture_layout import get_word_count, plan_levels, store_levels

MAX_RGBA_BYTES = 128 * 2**20  # a scene's largest levels are compressed until the rest fit in this
_CHECK_THREAD_COUNT = 2  # more would raise the peak memory for PNG, which is decoded in full
_SURFACES_VERSION = 3  # increment when the cache entry changes


class Surfaces(NamedTuple):
    """Texture 0 is white, for untextured faces."""

    attributes: np.ndarray  # (S, 3, 5) float32: u, v, red, green, blue at each vertex
    texture_ids: np.ndarray  # (S,) int32
    textures: np.ndarray  # (K, 5) int64: last mip level, the two wrap modes, the two filters
    levels: np.ndarray  # (K, MAX_LEVELS, 4) int64: first word, width, height, format
    lines: np.ndarray  # as in `Mesh`
    words: np.ndarray  # uint32, the levels of all textures; undefined for those not loaded
    is_loaded: np.ndarray  # (K,) bool
    is_requested: np.ndarray  # (K,) bool, set by a kernel that needs a texture that is not loaded


class SurfaceStore:
    """Owns the `surfaces` of a scene, and loads their textures. Threads may share it."""

    def __init__(self, scene: Scene, directory: Path) -> None:
        self._path, self._directory, self._lock = scene.path, directory, threading.Lock()
        arrays = load_arrays(directory)
        # The operating system commits a page of `words` only when it is written.
        words = np.zeros(get_word_count(arrays["levels"]), np.uint32)
        is_loaded, is_requested = np.zeros((2, len(arrays["textures"])), np.bool_)
        words[:9], is_loaded[0] = 0xFFFFFFFF, True
        self.surfaces = Surfaces(
            **arrays, words=words, is_loaded=is_loaded, is_requested=is_requested
        )

    def load_requested_textures(self) -> None:
        self.load_textures(np.flatnonzero(self.surfaces.is_requested).tolist())

    def load_textures(self, indices: Iterable[int]) -> None:
        surfaces = self.surfaces
        with self._lock, translate_parse_errors(self._path):
            for index in indices:
                if not surfaces.is_loaded[index]:
                    store_levels(self.read_texture(index), surfaces.levels[index], surfaces.words)
                    surfaces.is_loaded[index] = True
            if (surfaces.levels[:, 0, 3] != RGBA).any():  # large textures leave large free blocks
                trim_heap()

    def read_texture(self, index: int) -> Texture:
        """Return texture `index` as the scene file encodes it. `index` must be 1 or more."""
        _, wrap_u, wrap_v, mag_filter, min_filter = self.surfaces.textures[index].tolist()
        data = (self._directory / f"texture{index}").read_bytes()
        return Texture(data, (wrap_u, wrap_v), (mag_filter, min_filter))


_open_stores: weakref.WeakValueDictionary[str, SurfaceStore] = weakref.WeakValueDictionary()


def open_surface_store(scene: Scene) -> SurfaceStore:
    """Return the store of `scene`, which all of its simulators in this process share."""

    def write_entry(directory: Path) -> None:
        with translate_parse_errors(scene.path):
            _write_surfaces(scene.mesh, scene.geometry.order, directory)
        scene.release_mesh()

    key = scene.mesh_key, MAX_RGBA_BYTES, _SURFACES_VERSION
    directory = get_cached_directory("surfaces", key, write_entry)
    store = _open_stores.get(str(directory)) or SurfaceStore(scene, directory)
    return _open_stores.setdefault(str(directory), store)


def _write_surfaces(mesh: Mesh, order: np.ndarray, directory: Path) -> None:
    """Write textures, and arrays in slot `order`. Raise ValueError if a texture is damaged."""
    with ThreadPoolExecutor(_CHECK_THREAD_COUNT) as executor:
        list(executor.map(check_texture, [texture.data for texture in mesh.textures]))
    for index, texture in enumerate(mesh.textures, 1):
        (directory / f"texture{index}").write_bytes(texture.data)
    levels, last_levels = plan_levels(mesh.textures, MAX_RGBA_BYTES)
    samplers = [(0, 0, LINEAR, TRILINEAR), *(t.wrap + t.filters for t in mesh.textures)]
    arrays = {
        "attributes": np.concatenate([mesh.uvs, mesh.tints.clip(0, 1)], 2)[order],
        "texture_ids": mesh.texture_ids[order] + 1,
        "textures": np.column_stack([last_levels, samplers]),
        "levels": levels,
        "lines": np.concatenate([mesh.lines[..., :3], mesh.lines[..., 3:].clip(0, 1)], 2),
    }
    save_arrays(directory, arrays)
