"""List the scenes that a path denotes: a file, a directory or a scene dataset config."""

import contextlib
import logging
import re
from pathlib import Path

from scenes.common.errors import UserError
from scenes.files.dataset_config import (
    DATASET_SUFFIX,
    find_dataset_configs,
    is_scene_instance,
    list_scene_instances,
    load_config,
    read_dataset_config,
)
from scenes.files.gltf import translate_parse_errors
from scenes.files.hm3d import get_scene_name, select_mesh_files, walk_files
from scenes.files.ply_elements import PlyFile
from scenes.files.read_ply import find_ply_kind
from scenes.files.unsupported import FileKind, create_unsupported_error, find_unsupported_kind

_ANNOTATION_NAME = re.compile(r".*(_semantic|\.labels)\.ply", re.IGNORECASE | re.DOTALL)


def find_scene_files(path: Path) -> list[Path]:
    """Return one file per scene. Furnished scene instances replace their dataset's meshes."""
    if not path.name.endswith(DATASET_SUFFIX):
        return [path] if path.is_file() else _list_directory(path)
    if any(map(_has_objects, instances := list_scene_instances(path))):
        return instances
    if (stages := read_dataset_config(path)[1]) is None:
        return _list_directory(path.parent)
    files = select_mesh_files(walk_files(*{file.parent for file in stages}))
    return [file for file in files if file in stages]


def _list_directory(directory: Path) -> list[Path]:
    files = [file for file in walk_files(directory) if not _ANNOTATION_NAME.fullmatch(file.name)]
    instances = list(filter(is_scene_instance, files))
    furnished_directories = {file.parent for file in instances if _has_objects(file)}
    instances = [file for file in instances if file.parent in furnished_directories]
    dataset_roots = {_find_dataset_root(file) for file in instances}
    files = [file for file in files if dataset_roots.isdisjoint(file.absolute().parents)]
    unsupported = {file: kind for file in files if (kind := _find_unsupported_model(file))}
    scenes = sorted(instances + select_mesh_files(f for f in files if f not in unsupported))
    names = set(map(get_scene_name, scenes))
    skipped = [file for file in unsupported if get_scene_name(file) not in names]
    if skipped:
        error = create_unsupported_error(skipped[0], unsupported[skipped[0]])
        if not scenes:
            raise error
        message = "Skipping %d unsupported files in %s. %s"
        logging.getLogger("scenes").warning(message, len(skipped), directory, error)
    return scenes


def _find_dataset_root(instance: Path) -> Path:
    return next(iter(find_dataset_configs(instance)), instance.absolute()).parent


def _has_objects(instance: Path) -> bool:
    """Return whether `instance` adds objects to its stage. A damaged file is listed, to fail."""
    try:
        document = load_config(instance)
    except UserError:
        return True
    return bool(document.get("object_instances") or document.get("articulated_object_instances"))


def _find_unsupported_model(path: Path) -> FileKind | None:
    if path.suffix.lower() != ".ply":
        return find_unsupported_kind(path, models_only=True)
    # The worker that opens a damaged file reports the error.
    with contextlib.suppress(UserError, OSError), translate_parse_errors(path):
        return find_ply_kind(PlyFile(path))
    return None
