"""Check the pydantic constraints on a dataclass's fields. The robot does not import this."""

from __future__ import annotations

from typing import Any

from pydantic import TypeAdapter, ValidationError

from scenes.common.errors import UserError

_BOUNDS = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
}


def check_constraints(options: Any) -> None:
    """Raise `UserError`, naming the flag, if a field of the dataclass `options` is out of range."""
    adapter = TypeAdapter(type(options))
    try:
        adapter.validate_python(vars(options))
    except ValidationError as error:
        first_error = error.errors()[0]
        name = str(first_error["loc"][0])
        remedy = _describe_range(adapter.json_schema()["properties"][name]) or first_error["msg"]
        raise UserError(
            f"--{name.replace('_', '-')} is {first_error['input']}. {remedy}."
        ) from None


def _describe_range(schema: dict[str, Any]) -> str:
    if nested := schema.get("items") or schema.get("anyOf", [None])[0]:
        return _describe_range(nested)
    if {"minimum", "maximum"} <= schema.keys():
        return "Use a value from {minimum:,} to {maximum:,}".format_map(schema)
    bounds = [f"{phrase} {schema[key]:,}" for key, phrase in _BOUNDS.items() if key in schema]
    return f"Use a value {' and '.join(bounds)}" if bounds else ""
