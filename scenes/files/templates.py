"""Resolve a scene instance's template names to the stage and object configs of its dataset."""

import functools
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from scenes.common.errors import UserError
from scenes.files.dataset_config import (
    CONFIG_SUFFIXES,
    NAME_TAG,
    Attributes,
    expand_section_paths,
    load_config,
)
from scenes.files.gltf import translate_parse_errors

_ASSET_KEYS = ("render_asset", "urdf_filepath")


class _Source(NamedTuple):
    file: Path | None  # a config, or an asset that the dataset lists directly
    overrides: Attributes


class TemplateLibrary:
    """One section of a dataset config. A template is read on demand: HSSD has 18,000."""

    def __init__(self, config: Path, section_name: str) -> None:
        self._config, self._section_name = config, section_name
        self._suffix, root = CONFIG_SUFFIXES[section_name], config.parent
        section = load_config(config).get(section_name, {})
        self._defaults = dict(section.get("default_attributes", {}))
        self._sources: dict[str, _Source] = {}  # by lower-case handle
        self._handles_by_stem = defaultdict[str, list[str]](list)
        for file in expand_section_paths(root, section, self._suffix):
            self._register(f"/{os.path.relpath(file, root)}", _Source(file, {}))
        for entry in section.get("configs", []):
            handle, source = entry.get("template_handle"), _Source(None, {})
            if original := entry.get("original_file"):
                original_handle = self._find_handle(original)
                handle, source = handle or original_handle, self._sources[original_handle]
            overrides = _resolve_assets(entry.get("attributes", {}), root)
            if handle:
                self._register(handle, _Source(source.file, source.overrides | overrides))

    def read_template(self, name: str) -> Attributes:
        """Return the attributes of template `name`, in which asset paths are absolute."""
        file, overrides = self._sources[self._find_handle(name)]
        attributes = dict(self._defaults)
        if file:
            stem, is_config = file.name.removesuffix(self._suffix), file.suffix == ".json"
            config = file if is_config else file.with_name(file.stem + self._suffix)
            if config.is_file():
                attributes = {"render_asset": f"{stem}.glb", **attributes, **load_config(config)}
            else:
                attributes |= dict.fromkeys(_ASSET_KEYS, file.name)
                if self._section_name == "stages" and file.suffix == ".glb":
                    attributes = {"up": [0, 0, 1], **attributes}  # as for any bare .glb stage
            attributes = _resolve_assets(attributes, file.parent, stem)
        return attributes | overrides

    def _register(self, handle: str, source: _Source) -> None:
        self._sources[handle.lower()] = source
        self._handles_by_stem[_get_stem(handle)].append(handle.lower())

    def _find_handle(self, name: str) -> str:
        """Return a handle that contains `name`, as Habitat does, preferring one of equal stem."""
        root, text = self._config.parent, name.lower()
        for handles in self._handles_by_stem.get(_get_stem(name), []), self._sources:
            if matches := [handle for handle in handles if text in handle]:
                return min(matches)
        # Habitat's handles are full paths, so `name` can start above the dataset's directory.
        for handle in self._handles_by_stem.get(_get_stem(name), []):
            if text in f"{root}{handle}".lower():
                return handle
        if os.path.isfile(root / name):
            self._register(name, _Source(root / name, {}))
            return text
        raise UserError(
            f"{self._config} lists no '{name}' under '{self._section_name}'. Download the rest of "
            "the dataset, correct that section's paths, or set --scene-config to another config."
        )


def get_template_library(config: Path, section_name: str) -> TemplateLibrary:
    with translate_parse_errors(config):
        return _open_library(config, section_name, config.stat().st_mtime_ns)


@functools.lru_cache(maxsize=16)
def _open_library(config: Path, section_name: str, _modified_ns: int) -> TemplateLibrary:
    return TemplateLibrary(config, section_name)


def _get_stem(handle: str) -> str:
    return handle.lower().rpartition("/")[2].partition(".")[0]


def _resolve_assets(attributes: Attributes, directory: Path, stem: str = "") -> Attributes:
    keys = filter(attributes.get, _ASSET_KEYS)
    return attributes | {key: directory / attributes[key].replace(NAME_TAG, stem) for key in keys}
