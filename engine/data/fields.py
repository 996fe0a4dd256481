"""Reads the values in a row, as loosely as people and tools write them."""

import json
from typing import Any


class BadRow(Exception):
    """What is wrong with a row. The caller adds where it is."""


def fields_of(record: dict[str, Any]) -> dict[str, Any]:
    """Null counts as absent: the Hub gives every record the fields that any of them has."""
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def text_of(fields: dict[str, Any], name: str) -> str:
    if name not in fields:
        raise BadRow(f"{name} is missing")
    if isinstance(fields[name], list | dict | bytes):
        raise BadRow(f"{name} must be text, not {type(fields[name]).__name__}")
    return str(fields[name])


def parsed(value: Any) -> Any:
    """A list or an object, which a table's cell holds as JSON text. Other values are left alone."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value
