"""Read Habitat's `scene_dataset_config.json` and `stage_config.json`."""

import functools
import glob
import json
import os
from pathlib import Path, PurePath
from typing import Any

from scenes.common.errors import require
from scenes.files.gltf import translate_parse_errors
from scenes.files.unsupported import check_signature

DATASET_SUFFIX = "scene_dataset_config.json"
STAGE_SUFFIX = ".stage_config.json"
INSTANCE_SUFFIX = ".scene_instance.json"
CONFIG_SUFFIXES = {  # by section of a dataset config
    "stages": STAGE_SUFFIX,
    "objects": ".object_config.json",
    "articulated_objects": ".ao_config.json",
    "scene_instances": INSTANCE_SUFFIX,
}
NAME_TAG = "%%CONFIG_NAME_AS_ASSET_FILENAME%%"

_USED_KEYS = ("up", "front", "scale", "units_to_meters", "nav_asset")
_SEARCH_DEPTH = 4  # HM3D's config is two levels above a scene's directory
_MAX_BYTES = 50_000_000

Attributes = dict[str, Any]
DatasetConfig = tuple[Attributes, dict[Path, Attributes] | None]


def is_scene_instance(path: PurePath) -> bool:
    return path.name.lower().endswith(INSTANCE_SUFFIX)


def find_dataset_configs(scene: Path) -> list[Path]:
    """Return the dataset configs in the directories above `scene`, nearest first."""
    directories = Path(os.path.abspath(scene)).parents[:_SEARCH_DEPTH]
    paths = (path for parent in directories for path in sorted(parent.glob(f"*{DATASET_SUFFIX}")))
    # Habitat's downloader creates absolute links, which dangle once the data is moved or mounted.
    return list(filter(Path.is_file, paths))


def check_config_exists(config: Path) -> None:
    require(config.is_file(), f"There is no scene dataset config at {config}. Check the path.")


def list_scene_instances(config: Path) -> list[Path]:
    check_config_exists(config)
    with translate_parse_errors(config):
        section = load_config(config).get("scene_instances", {})
        files = expand_section_paths(config.parent, section, INSTANCE_SUFFIX)
    return sorted({Path(os.path.abspath(file)) for file in files if is_scene_instance(file)})


def read_stage_attributes(scene: Path, config: Path | None) -> Attributes:
    """Return the attributes of `scene` in `config`, or else in its ancestors' dataset configs."""
    if is_scene_instance(scene):  # it is read in the world frame
        return {"up": [0, 1, 0], "front": [0, 0, -1], "scale": 1}
    scene, by_config = Path(os.path.abspath(scene)), {}
    for path in [config] if config else find_dataset_configs(scene):
        defaults, stages = read_dataset_config(path)
        if config or stages is None or scene in stages:
            by_config[path] = {**defaults, **(stages or {}).get(scene, {})}
    selected = [_select_attributes(attributes, scene) for attributes in by_config.values()] or [{}]
    require(
        all(attributes == selected[0] for attributes in selected),
        f"{' and '.join(map(str, by_config))} disagree about {scene}. Set --scene-config to one.",
    )
    stage_config = scene.with_name(scene.stem + STAGE_SUFFIX)
    if not stage_config.is_file():
        return selected[0]
    with translate_parse_errors(stage_config):
        return {**_select_attributes(_load_stage_config(stage_config), scene), **selected[0]}


def declare_z_up(scene: Path) -> None:
    """Write a stage config that declares `scene` to be Z-up and in metres, as Habitat assumes."""
    attributes = {"render_asset": scene.name, "up": [0, 0, 1], "front": [0, 1, 0]}
    scene.with_name(scene.stem + STAGE_SUFFIX).write_text(json.dumps(attributes))


def _select_attributes(attributes: Attributes, scene: Path) -> Attributes:
    used = {key: attributes[key] for key in _USED_KEYS if attributes.get(key)}
    if "nav_asset" in used:
        used["nav_asset"] = scene.parent / str(used["nav_asset"]).replace(NAME_TAG, scene.stem)
    return used


def read_dataset_config(config: Path) -> DatasetConfig:
    """Return the default attributes in `config`, and the attributes of each scene that it lists.

    The second item is None if it has no scene list: it then applies to every scene below it.
    """
    check_config_exists(config)
    return _parse_dataset_config(Path(os.path.abspath(config)), config.stat().st_mtime_ns)


@functools.lru_cache(maxsize=16)
def _parse_dataset_config(config: Path, _modified_ns: int) -> DatasetConfig:
    with translate_parse_errors(config):
        stages, root = load_config(config).get("stages", {}), config.parent
        entries = []
        for path in expand_section_paths(root, stages, STAGE_SUFFIX):
            is_config = path.name.endswith(STAGE_SUFFIX)
            entries.append(_load_stage_config(path) if is_config else {"render_asset": path})
        for entry in stages.get("configs", []):
            original = entry.get("original_file")
            base = _load_stage_config(root / original) if original else {}
            entries.append({**base, **_resolve_assets(entry.get("attributes", {}), root)})
        by_scene: dict[Path, Attributes] = {}
        for entry in entries:
            if "render_asset" in entry:
                by_scene.setdefault(Path(os.path.abspath(entry["render_asset"])), {}).update(entry)
        has_list = stages.get("paths") or stages.get("configs")
        return dict(stages.get("default_attributes", {})), by_scene if has_list else None


def expand_section_paths(root: Path, section: Attributes, config_suffix: str) -> list[Path]:
    """Return the configs and the assets that the `paths` of a dataset config's `section` match."""
    return [
        path
        for suffix, patterns in section.get("paths", {}).items()
        for path in _expand_patterns(root, patterns, config_suffix if ".json" in suffix else suffix)
    ]


def _expand_patterns(root: Path, patterns: list[str], suffix: str) -> list[Path]:
    """Return the files ending in `suffix` that match `patterns` or are in a matching directory."""
    patterns = [os.path.join(glob.escape(str(root)), pattern) for pattern in patterns]
    matches = (Path(match) for pattern in patterns for match in sorted(glob.glob(pattern)))
    files = (file for path in matches for file in (path.iterdir() if path.is_dir() else [path]))
    return [file for file in files if file.name.endswith(suffix) and file.is_file()]


def _resolve_assets(attributes: Attributes, directory: Path) -> Attributes:
    assets = filter(attributes.get, ("render_asset", "nav_asset"))
    return {**attributes, **{key: directory / attributes[key] for key in assets}}


def _load_stage_config(path: Path) -> Attributes:
    return _resolve_assets(load_config(path), path.parent)


def load_config(path: Path) -> Attributes:
    require(path.is_file(), f"A scene dataset config names {path}, which is missing. Restore it.")
    require(path.stat().st_size <= _MAX_BYTES, f"{path} is over 50 MB: not a Habitat config.")
    check_signature(path, data := path.read_bytes())
    with translate_parse_errors(path):
        return dict(json.loads(data))
