"""Rows from plain text and Markdown."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from shardtune.data.reading.limits import MAX_ROW_CHARACTERS, HeaderScore, LocatedRows
from shardtune.data.reading.tables import DELIMITERS, LINES_ABOVE_HEADER, split_each_way
from shardtune.errors import UserError

_STARTS_A_JSON_ROW = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_COLUMN_NAME = re.compile(r"[^\W\d][\w .()/-]{0,40}")


def read_lines(lines: Iterator[str]) -> LocatedRows:
    """Yield each line that is not blank as a document."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield f"line {number}", {"text": line.removesuffix("\n")}


def read_document(lines: Iterator[str]) -> LocatedRows:
    """Yield the whole text as one row or, over the limit on a row, as few as hold its lines."""
    held: list[str] = []
    first, characters = 1, 0
    for number, line in enumerate(lines, 1):
        if characters + len(line) > MAX_ROW_CHARACTERS:
            yield f"line {first}", {"text": "".join(held)}
            held, first, characters = [], number, 0
        held.append(line)
        characters += len(line)
    if (text := "".join(held)).strip():
        yield f"line {first}", {"text": text}


def unless_rows(lines: Iterator[str], path: Path, header_score: HeaderScore) -> Iterator[str]:
    """Return the lines of a `.txt` file, or refuse it if it looks like a table or JSON.

    Excel and Notepad give those the same ending.
    """
    head = list(islice(lines, LINES_ABOVE_HEADER))
    if _STARTS_A_JSON_ROW.match("".join(head)):
        what, ending = "JSON", ".jsonl"
    elif delimiter := _delimiter(head, header_score):
        what, ending = "a table", ".tsv" if delimiter == "\t" else ".csv"
    else:
        return chain(head, lines)
    as_rows, as_text = (re.sub(r"(?i)\.te?xt(?=(\.\w+)?$)", new, path.name) for new in (ending, ".md"))
    raise UserError(
        f"{path} is named as text, but looks like {what}. Rename it to {as_rows!r} to train on its rows, "
        f"or to {as_text!r} to train on it as one document."
    )


def _delimiter(head: list[str], header_score: HeaderScore) -> str | None:
    """Return a delimiter under which the lines look like a table, or None.

    They do if one names a form, or if the first is names and the others are as wide.
    """
    for delimiter, lines in split_each_way([line for line in head if line.strip()], DELIMITERS).items():
        if len(lines) < 2:
            return None
        first = lines[0]
        # Anywhere but in the first line, one known name is too little.
        has_header = any(header_score(line) >= (1 if line is first else 2) for line in lines if len(line) > 1)
        if first == ["text"] or has_header:
            return delimiter
        # A row with a line break in a cell is narrower on each of its lines.
        has_quotes = any(f'{delimiter}"' in line or line.startswith('"') for line in head)
        widths = {len(line) for line in lines[1:]}
        is_as_wide = widths == {len(first)} or (delimiter == "\t" and has_quotes and len(first) in widths)
        if len(first) > 1 and all(map(_COLUMN_NAME.fullmatch, first)) and is_as_wide:
            return delimiter
    return None
