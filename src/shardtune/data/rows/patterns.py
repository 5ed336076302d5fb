r"""Text made from a row's columns by a pattern such as `{question}\n{options}`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from shardtune.data.rows.messages import BadRow, as_structure, as_text

# Not str.format, which would read attributes and apply format specifications.
_PIECE = re.compile(r"\{\{|\}\}|\\[nt\\]|\{([^{}]+)\}")
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}


def is_empty(value: Any) -> bool:
    """Return whether a cell holds nothing: None, NaN, blank text, or an empty list or object."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    # NaN, which differs from itself, is how pandas writes an empty cell.
    return not value if isinstance(value, list | dict) else value is None or value != value


def names_in(pattern: str) -> list[str]:
    """Return the names that stand in braces in a pattern."""
    return [match[1] for match in _PIECE.finditer(pattern) if match[1]]


def fill(pattern: str, values: dict[str, Any]) -> str | None:
    """Return the pattern with its columns put in, or None if all are empty.

    Their own text is never read as a pattern.
    """
    if all(map(is_empty, values.values())):
        return None
    return _PIECE.sub(lambda match: as_lines(values[match[1]], match[1]) if match[1] else _ESCAPES[match[0]], pattern)


def follow(value: Any, path: list[str], name: str) -> Any:
    """Return what a path such as `answers.text.0` names inside a column: keys of objects and places in lists, only."""
    for step in path:
        value = in_cell(value)
        if is_empty(value):
            return None
        if isinstance(value, list) and step.isdecimal():
            value = dict(enumerate(value)).get(int(step))
        elif isinstance(value, dict) and step in value:
            value = value[step]
        else:
            raise BadRow(f"columns: the row has no {name!r}. A pattern takes only the names of columns and their keys")
    return value


def texts_in(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield each text in a value, with the path that leads to it."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from texts_in(item, f"{path}.{step}")


def in_cell(value: Any) -> Any:
    """Return the list or object that a table's cell holds as text, or else the value as it is."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(BadRow):
            return as_structure(value, "")
    return value


def as_lines(value: Any, field: str) -> str:
    """Return text as it is; a list or an object with one item a line."""
    if isinstance(value, list):
        return "\n".join(as_lines(item, field) for item in value)
    if isinstance(value, dict):
        return "\n".join(f"{key}: {as_lines(item, field)}" for key, item in value.items())
    return "" if value is None or value != value else as_text(value, field)
