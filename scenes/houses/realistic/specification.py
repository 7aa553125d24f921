"""The YAML file that names the asset directories of realistic houses."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from scenes.common.errors import UserError, require
from scenes.common.yaml_file import YamlField, parse_fields, read_yaml_node

_MAX_FILE_BYTES = 100_000
_DIRECTORY_FIELDS = ("furniture", "surfaces", "paintings")
_FIELDS = (*_DIRECTORY_FIELDS, "furniture_up", "furniture_scale", "scan_fault_fraction")


@dataclass(frozen=True)
class AssetSources:
    """Directories are absolute. Where one is None, generated shapes or patterns replace it."""

    furniture: str | None = None
    surfaces: str | None = None
    paintings: str | None = None
    furniture_up: str | None = None  # "y" or "z"; None estimates it
    furniture_scale: float | None = None  # metres per file unit; None estimates it


@dataclass(frozen=True)
class HouseSpecification:
    sources: AssetSources
    scan_fault_fraction: float = 0.6  # of the houses


def is_house_specification(scenes: str | os.PathLike[str]) -> bool:
    path = Path(scenes).expanduser()
    return path.suffix.lower() in (".yaml", ".yml") and not path.is_dir()


def read_specification(path: Path) -> HouseSpecification:
    require(path.is_file(), f"There is no house specification at {path}. Check the path.")
    root = read_yaml_node(path, _MAX_FILE_BYTES)
    fields = parse_fields(root, path, _FIELDS, "furniture: models/")
    directories = [
        _parse_directory(name, fields[name], path.parent) if name in fields else None
        for name in _DIRECTORY_FIELDS
    ]
    up, scale, fraction = None, None, HouseSpecification.scan_fault_fraction
    if field := fields.get("furniture_up"):
        up = field.text.lower().lstrip("+")
        require(up in ("y", "z"), f"{field.location}: furniture_up is '{field.text}'. Use y or z.")
    if field := fields.get("furniture_scale"):
        scale = _parse_number("furniture_scale", field, 1e-6, 1000)
    if field := fields.get("scan_fault_fraction"):
        fraction = _parse_number("scan_fault_fraction", field, 0, 1)
    furniture, surfaces, paintings = directories
    return HouseSpecification(AssetSources(furniture, surfaces, paintings, up, scale), fraction)


def _parse_directory(name: str, field: YamlField, parent: Path) -> str:
    require(field.text, f"{field.location}: {name} is empty. Give a directory, or remove the line.")
    directory = os.path.realpath(parent / os.path.expanduser(field.text.replace("\\", "/")))
    require(
        os.path.isdir(directory),
        f"{field.location}: {name} is {directory}, which is not a directory. Give an absolute "
        "path, or one relative to this file.",
    )
    return directory


def _parse_number(name: str, field: YamlField, minimum: float, maximum: float) -> float:
    with contextlib.suppress(ValueError):
        if minimum <= float(field.text) <= maximum:
            return float(field.text)
    raise UserError(
        f"{field.location}: {name} is '{field.text}'. Give a plain number from {minimum:g} to "
        f"{maximum:g}, such as 0.01."
    )
