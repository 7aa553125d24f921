"""Strict reading of the YAML files that users type: no unknown, repeated or nested field.

Values stay text, so YAML's implicit types (`no` as false, `1:30` as 90, `010` as 8) never apply.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Sequence

import yaml

from scenes.common.errors import UserError, require


class YamlField(NamedTuple):
    text: str
    location: str  # the file and line, for error messages


def read_yaml_node(path: Path, max_bytes: int) -> yaml.Node | None:
    """Return the root node, or None if the file is empty. A dict would hide repeated keys."""
    require(
        path.stat().st_size <= max_bytes,
        f"{path} is over {max_bytes // 1000:,} kB. Check that it is the right file.",
    )
    try:
        return yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML. Correct this and retry: {error}") from error


def parse_fields(
    node: yaml.Node | None, path: Path, known_names: Sequence[str], example: str
) -> dict[str, YamlField]:
    """Return the fields of a non-empty mapping of scalars, by lower-case name."""
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    require(
        pairs and all(isinstance(part, yaml.ScalarNode) for pair in pairs for part in pair),
        f"{_format_location(node, path)}: expected 'field: value' pairs, such as '{example}'.",
    )
    fields = {}
    for key, value in pairs:
        name, location = key.value.strip().lower(), _format_location(key, path)
        require(
            name in known_names,
            f"{location}: unknown field '{key.value}'. Use: {', '.join(known_names)}.",
        )
        require(name not in fields, f"{location}: {name} is given twice. Keep one.")
        fields[name] = YamlField(value.value.strip(), location)
    return fields


def _format_location(node: yaml.Node | None, path: Path) -> str:
    return f"{path}, line {node.start_mark.line + 1}" if node else str(path)
