"""Read a scene file of any supported format. Every function reports bad input as a UserError.

`config` is the dataset config that defines a scene instance's templates, if the user gave one.
"""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from scenes.cache import get_cached_arrays, hash_file, hash_values
from scenes.files.dataset_config import is_scene_instance
from scenes.files.gltf import Gltf, translate_parse_errors
from scenes.files.gltf_nodes import SceneGraph
from scenes.files.habitat_compatibility import is_drawn_correctly
from scenes.files.limits import check_file_size
from scenes.files.mesh import FILE_TO_WORLD, Mesh
from scenes.files.mesh_builder import build_mesh
from scenes.files.primitives import Instances, check_finite
from scenes.files.read_gltf import read_gltf
from scenes.files.read_obj import list_obj_links, read_obj
from scenes.files.read_ply import list_ply_links, read_ply
from scenes.files.scene_instance import list_placed_assets, read_placed_assets
from scenes.files.unsupported import (
    UNKNOWN,
    check_signature,
    create_unsupported_error,
    find_unsupported_kind,
)

READER_VERSION = 1  # increment when a file would give a different `Mesh`

type _Format = Literal["gltf", "obj", "ply", "instance"]

_FORMATS: dict[str, _Format] = {".glb": "gltf", ".gltf": "gltf", ".obj": "obj", ".ply": "ply"}


class Conventions(NamedTuple):
    up: str  # the usual up axis of the format
    is_up_specified: bool  # whether the format's specification prescribes it
    habitat_up: str  # the axis that habitat-sim assumes without a config


def get_conventions(path: Path) -> Conventions:
    file_format, habitat_up = _detect_format(path), "z" if path.suffix.lower() == ".glb" else "y"
    up = "z" if file_format == "ply" else "y"
    return Conventions(up, file_format in ("gltf", "instance"), habitat_up)


def read_mesh(
    path: Path,
    to_world: np.ndarray = FILE_TO_WORLD,
    shift_m: np.ndarray | float = 0.0,
    config: Path | None = None,
) -> Mesh:
    """Return the mesh at `path`, each point p mapped to `to_world` @ p + `shift_m` in float64."""
    root = np.eye(4)
    root[:3, :3], root[:3, 3] = to_world, shift_m
    with translate_parse_errors(path):
        if is_scene_instance(path):
            draws = read_placed_assets(list_placed_assets(path, config), _read_draws)
        else:
            draws = _read_draws(path)
        return build_mesh(path, [draw.apply_transform(root) for draw in draws])


def estimate_centre(path: Path, config: Path | None = None) -> np.ndarray:
    """Return a point amid the geometry at `path`, in the file's frame."""

    def compute_median() -> dict[str, np.ndarray]:
        positions = np.concatenate([draw.primitive.positions for draw in _read_draws(path)])
        return {"centre": check_finite(np.median(positions.astype(float), 0))}

    with translate_parse_errors(path):
        match _detect_format(path):
            case "gltf":
                return SceneGraph(Gltf(path)).estimate_centre()
            case "instance":
                return np.zeros(3)  # its episodes are in its own frame
        key = hash_scene_content(path, config), READER_VERSION
        return get_cached_arrays("centre", key, compute_median)["centre"]


def hash_scene_content(path: Path, config: Path | None = None) -> str:
    """Return a hash of the scene file at `path` and of everything that it references."""
    if not is_scene_instance(path):
        return _hash_mesh_file(path)
    with translate_parse_errors(path):
        assets = list_placed_assets(path, config)
    sources = dict.fromkeys(asset.source for asset in assets)
    hashes = {s: _hash_mesh_file(s) if isinstance(s, Path) else s for s in sources}
    poses = [(a.pose.tolist(), a.frame.tolist(), a.is_centred, a.is_visible) for a in assets]
    return hash_values([hashes[asset.source] for asset in assets], poses)


def has_basis_textures(path: Path) -> bool:
    with translate_parse_errors(path):
        return _detect_format(path) == "gltf" and Gltf(path).has_basis_textures


def is_habitat_compatible(path: Path) -> bool:
    """Return whether habitat-sim, given `path` and no config, draws what `read_mesh` returns."""
    with translate_parse_errors(path):
        return _detect_format(path) == "gltf" and is_drawn_correctly(Gltf(path))


def _detect_format(path: Path) -> _Format:
    with path.open("rb") as file:
        signature = file.read(64)
    check_signature(path, signature)
    if is_scene_instance(path):
        return "instance"
    if (
        file_format := "gltf"
        if signature.startswith(b"glTF")
        else _FORMATS.get(path.suffix.lower())
    ):
        check_file_size(path)
        return file_format
    raise create_unsupported_error(path, find_unsupported_kind(path) or UNKNOWN)


def _read_draws(path: Path) -> list[Instances]:
    with translate_parse_errors(path):
        match _detect_format(path):
            case "obj":
                return read_obj(path)
            case "ply":
                return read_ply(path)
        return read_gltf(Gltf(path))


def _hash_mesh_file(path: Path) -> str:
    with translate_parse_errors(path):
        match _detect_format(path):
            case "obj":
                linked_files = list_obj_links(path)
            case "ply":
                linked_files = list_ply_links(path)
            case _:
                linked_files = Gltf(path).linked_files
    file_hashes = list(map(hash_file, [path, *linked_files]))
    return hash_values(file_hashes) if linked_files else file_hashes[0]
