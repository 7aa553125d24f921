"""Find scene files and their navmeshes, in the HM3D layout or in any directory."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

from scenes.common.errors import require
from scenes.files.dataset_config import INSTANCE_SUFFIX, is_scene_instance

_DEFAULT_ROOT = "data/scene_datasets/hm3d"
_MESH_SUFFIXES = (".basis.glb", ".glb", ".gltf", ".obj", ".ply")  # in order of preference
_SEMANTIC_NAME = re.compile(r".*\.semantic\.\w+", re.IGNORECASE | re.DOTALL)


def get_scene_name(path: PurePath) -> str:
    name = path.name[: -len(INSTANCE_SUFFIX)] if is_scene_instance(path) else path.stem
    return name[: -len(".basis")] if name.lower().endswith(".basis") else name


def walk_files(*directories: Path) -> list[Path]:
    """Return the files under `directories`, without hidden files and semantic meshes."""
    return sorted(
        parent / name
        for top in directories
        for parent, _, names in top.walk(follow_symlinks=True)  # Habitat's downloader creates links
        for name in names
        if not (name.startswith(".") or _SEMANTIC_NAME.fullmatch(name))
    )


def select_mesh_files(files: Iterable[Path]) -> list[Path]:
    """Return one mesh per directory and scene name, in the most preferred format."""
    files, selected = list(files), dict[tuple[Path, str], Path]()
    for suffix in _MESH_SUFFIXES:
        for file in files:
            if file.name.lower().endswith(suffix):
                selected.setdefault((file.parent, get_scene_name(file)), file)
    return sorted(selected.values())


def get_hm3d_root(root: str | os.PathLike[str] | None) -> Path:
    return Path(root or os.environ.get("HM3D_ROOT") or _DEFAULT_ROOT).expanduser()


def list_hm3d_files(root: str | os.PathLike[str] | None, split: str) -> list[Path]:
    directory = get_hm3d_root(root)
    require(
        directory.is_dir(),
        f"HM3D was not found at {directory}. Request it at "
        "https://matterport.com/habitat-matterport-3d-research-dataset, download the Habitat "
        "archives, and set --hm3d-root or HM3D_ROOT to the parent of train/ and val/. "
        "Or use --scenes houses, which needs no download.",
    )
    files = select_mesh_files(
        f for f in walk_files(directory / split) if f.suffix.lower() == ".glb"
    )
    subdirectories = ", ".join(sorted(p.name for p in directory.iterdir() if p.is_dir())[:8])
    require(
        files,
        f"HM3D has no scenes in {directory / split} (subdirectories: {subdirectories or 'none'}). "
        "Download that split, select another with --split, or set --hm3d-root to its parent.",
    )
    return files


def find_sibling_navmesh(path: Path) -> Path | None:
    stems = path.stem, get_scene_name(path), f"{get_scene_name(path)}.basis"
    return next(filter(Path.is_file, (path.with_name(f"{stem}.navmesh") for stem in stems)), None)


def find_stored_navmesh(path: Path, attributes: dict[str, Any]) -> Path | None:
    if is_scene_instance(path):  # Habitat builds navmeshes without the objects by default
        return None
    configured = attributes.get("nav_asset")
    return configured if configured and configured.is_file() else find_sibling_navmesh(path)
