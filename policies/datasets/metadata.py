"""A recorded dataset's `dataset.yaml`, which holds what the GNM and SiT formats do not store."""

import math
import re
from fractions import Fraction
from pathlib import Path
from typing import Any

import yaml

from scenes.common.atomic_io import write_atomically
from scenes.common.errors import require
from scenes.common.yaml_file import YamlField, parse_fields, read_yaml_node

METADATA_FILE = "dataset.yaml"
METADATA_RANGES = {"step_s": (0.001, 60), "spacing_m": (0.001, 100), "camera": (1, 5)}
_FILE_NAME = re.compile(r"dataset\.ya?ml(\.txt)?", re.IGNORECASE)  # Notepad appends .txt
_MAX_FILE_BYTES = 64_000


def find_metadata_file(directory: Path) -> Path | None:
    paths = sorted(path for path in directory.iterdir() if _FILE_NAME.fullmatch(path.name))
    names = " and ".join(path.name for path in paths)
    require(len(paths) < 2, f"{directory} holds {names}. Keep one.")
    return paths[0] if paths else None


def read_metadata(directory: Path) -> dict[str, Any]:
    path = find_metadata_file(directory)
    if path is None or (root := read_yaml_node(path, _MAX_FILE_BYTES)) is None:
        return {}
    fields = parse_fields(root, path, ["name", *METADATA_RANGES], "step_s: 0.25")
    return {name: _parse_value(name, field) for name, field in fields.items()}


def write_metadata(directory: Path, metadata: dict[str, Any]) -> None:
    """Write the non-None `metadata`, unless the file exists: the user may have edited it."""
    if find_metadata_file(directory) is None:
        known = {name: value for name, value in metadata.items() if value is not None}
        with write_atomically(directory / METADATA_FILE) as temporary_path:
            temporary_path.write_text(yaml.safe_dump(known), encoding="utf-8")


def _parse_value(name: str, field: YamlField) -> str | float:
    if name == "name":
        require(field.text, f"{field.location}: name is empty. Give one, such as recon.")
        return field.text
    low, high = METADATA_RANGES[name]
    try:
        number = float(Fraction(field.text))  # accepts 1/3
    except ValueError, ArithmeticError:
        number = math.nan
    is_integer_field = name == "camera"
    require(
        low <= number <= high and (number.is_integer() or not is_integer_field),
        f"{field.location}: {name} is '{field.text}'. Give a "
        f"{'whole' if is_integer_field else 'plain'} number from {low} to {high}, with no unit.",
    )
    return number
