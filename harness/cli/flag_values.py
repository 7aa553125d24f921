"""Convert a value from a config file or a Python keyword to the type of its flag."""

import difflib
import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import TypeAdapter, ValidationError

from scenes.common.errors import UserError, require

_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", Path: "a path"}


def describe_flag_names(name: str, known_names: Collection[str]) -> str:
    """Return the remedy for the unknown flag `name`."""
    matches = difflib.get_close_matches(name, known_names, 1)
    return f"Did you mean {matches[0]}?" if matches else f"Use: {', '.join(sorted(known_names))}."


def convert_flag_value(flags_class: type, name: str, value: object) -> Any:
    """Return `value` as the type of the field `name`, or raise UserError. Ranges are unchecked.

    A flag of several values takes one value, a sequence, or a mapping for KEY=VALUE entries.
    """
    flag_type = get_type_hints(flags_class)[name]
    is_optional = get_origin(flag_type) is Union
    flag_type = get_args(flag_type)[0] if is_optional else flag_type
    if get_origin(flag_type) is not tuple:
        return _convert_scalar(name, flag_type, value)
    if is_optional and str(value).lower() in ("true", "false"):  # as a bare --stress, or none
        return () if str(value).lower() == "true" else None
    if isinstance(value, Mapping):
        value = [f"{key}={_join_items(name, item)}" for key, item in value.items()]
    return tuple(_convert_scalar(name, get_args(flag_type)[0], item) for item in _list_items(value))


def _list_items(value: Any) -> list[Any]:
    is_sequence = isinstance(value, Sequence | np.ndarray) and not isinstance(value, str | bytes)
    return list(value) if is_sequence else [value]


def _join_items(name: str, value: object) -> str:
    return ",".join(_convert_scalar(name, str, item) for item in _list_items(value))


def _convert_scalar(name: str, value_type: Any, value: object) -> Any:
    choices = get_args(value_type) if get_origin(value_type) is Literal else ()
    expected = " or ".join(map(str, choices)) or _EXPECTED.get(value_type, "one value")
    message = f"{name} is {value!r:.80}. Give {expected}."
    require(isinstance(value, str | os.PathLike | numbers.Number | np.bool), message)
    require(value_type not in (str, Path) or not isinstance(value, bool), message)
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if text.startswith("~") and value_type in (str, Path):  # as a shell would
        text = os.path.expanduser(text)
    try:
        matches = (choice for choice in choices if str(choice) == text)
        return TypeAdapter(value_type).validate_python(next(matches, text))
    except ValidationError:
        raise UserError(message) from None
