"""Rows from plain text and Markdown."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from shardtune.data.reading.limits import MAX_ROW_CHARACTERS, HeaderScore, Rows
from shardtune.data.reading.tables import DELIMITERS, LINES_ABOVE_HEADER, split_each_way
from shardtune.errors import UserError

_STARTS_A_JSON_ROW = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_COLUMN_NAME = re.compile(r"[^\W\d][\w .()/-]{0,40}")


def read_lines(lines: Iterator[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield f"line {number}", {"text": line.removesuffix("\n")}


def read_document(lines: Iterator[str]) -> Rows:
    """The whole text as one row or, over the limit on a row, as few as hold its lines."""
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
    """The lines of a `.txt` file, which is also what Excel and Notepad call a table or JSON that they save."""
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
    """The one under which a line names a form, or the first line is names and the others are as wide."""
    for delimiter, lines in split_each_way([line for line in head if line.strip()], DELIMITERS).items():
        if len(lines) < 2:
            return None
        first = lines[0]
        # Anywhere but in the first line, one known name is too little.
        if first == ["text"] or any(header_score(line) > (line is not first) for line in lines if len(line) > 1):
            return delimiter
        # A row with a line break in a cell is narrower on each of its lines.
        has_quotes = any(f'{delimiter}"' in line or line.startswith('"') for line in head)
        widths = {len(line) for line in lines[1:]}
        is_as_wide = widths == {len(first)} or (delimiter == "\t" and has_quotes and len(first) in widths)
        if len(first) > 1 and all(map(_COLUMN_NAME.fullmatch, first)) and is_as_wide:
            return delimiter
    return None
