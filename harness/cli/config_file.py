"""`--config FILE`: a YAML mapping from the names of a command's flags to their values."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from harness.cli.flag_values import convert_flag_value, describe_flag_names
from scenes.common.errors import UserError, require
from scenes.common.yaml_file import read_yaml_node

_MAX_FILE_BYTES = 1_000_000
_MAX_DEPTH = 2  # a mapping of lists, such as stress: {blur: [1, 2]}
_NULLS = ("null", "Null", "NULL", "~", "None")


def read_config_file(path: Path, flags_class: Any) -> dict[str, Any]:
    """Return the values in `path`, by field of the dataclass `flags_class`. Nulls are omitted."""
    require(path.is_file(), f"There is no file {path}. Check the path in --config.")
    root, known_names = read_yaml_node(path, _MAX_FILE_BYTES), [f.name for f in fields(flags_class)]
    require(
        root is None or isinstance(root, yaml.MappingNode),
        f"{path}: expected one 'flag: value' pair on each line, with a space after the colon.",
    )
    values: dict[str, Any] = {}
    for key, node in root.value if root else ():
        try:
            name = _read_name(key).lower().lstrip("-").replace("-", "_").replace(" ", "_")
            remedy = describe_flag_names(name, known_names)
            require(name in known_names, f"this command has no flag '{key.value}'. {remedy}")
            require(name not in values, f"{name} is given twice. Keep one.")
            is_null = isinstance(node, yaml.ScalarNode) and not node.style and node.value in _NULLS
            values[name] = (
                None if is_null else convert_flag_value(flags_class, name, _read_value(name, node))
            )
        except UserError as error:
            raise UserError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    return {name: value for name, value in values.items() if value is not None}


def _read_name(node: yaml.Node) -> str:
    require(isinstance(node, yaml.ScalarNode), "expected a name before the colon.")
    return node.value.strip()


def _read_value(name: str, node: yaml.Node, depth: int = 0) -> Any:
    """Return text, or lists and dicts of text: the flag's type decides what `no` or `010` means."""
    if isinstance(node, yaml.ScalarNode):
        require(node.value or node.style, f"{name} has no value. Give one, or remove the line.")
        return node.value.strip()
    is_valid_depth = depth == 0 or (depth < _MAX_DEPTH and isinstance(node, yaml.SequenceNode))
    require(is_valid_depth, f"{name} is nested too deeply. Give a value, a list or a mapping.")
    if isinstance(node, yaml.SequenceNode):
        return [_read_value(name, item, _MAX_DEPTH) for item in node.value]
    entries = {_read_name(key): _read_value(name, item, depth + 1) for key, item in node.value}
    require(len(entries) == len(node.value), f"{name} has a repeated key. Keep one.")
    return entries
