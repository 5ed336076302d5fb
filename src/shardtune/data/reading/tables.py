"""Rows from a table with a header: delimited text, or the cells of a sheet."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from pathlib import Path

from shardtune.data.reading.limits import MAX_ROW_CHARACTERS, TOO_LARGE, HeaderScore, LocatedRows, place_name
from shardtune.errors import UserError

LINES_ABOVE_HEADER = 30
DELIMITERS = ",;\t|"

Cells = list[str]


def find_header(heads: dict[str, list[Cells]], header_score: HeaderScore) -> tuple[int, str]:
    """Return the first line that names a form, and the delimiter under which it does; failing that, the widest line.

    `heads` has the table's first lines as each delimiter would split them.
    """
    filled = {key: [[cell for cell in line if cell.strip()] for line in head] for key, head in heads.items()}
    length = len(next(iter(filled.values())))

    def rank(candidate: tuple[int, str]) -> tuple[bool, int, int]:
        index, delimiter = candidate
        names = filled[delimiter][index]
        score = header_score(names)
        # Below a line as wide as this one, a lone "text" is a value rather than a column's name.
        if score == 1 and len(names) > 1 and any(len(above) >= len(names) for above in filled[delimiter][:index]):
            score = 0
        # A lone "Conversations" just above a header is a title.
        below = [line for line in range(index + 1, length) if all(head[line] for head in filled.values())][:1]
        if len(names) == 1 and any(header_score(head[line]) > 1 for line in below for head in filled.values()):
            score = 0
        return (True, -index, score) if score else (False, min(len(names), 2), -index)

    return max(((index, delimiter) for index in range(length) for delimiter in heads), key=rank)


def named_rows(
    where: str, header: Cells, names: Cells, records: Iterable[tuple[str, Cells]], header_score: HeaderScore
) -> LocatedRows:
    """Yield each record under the columns' `names`. `where` is the header's place, and a repeat of it is no row."""
    for name in names:
        if name and names.count(name) > 1 and header_score([n for n in names if n != name]) < header_score(names):
            raise UserError(f"{where}: two columns are named {name!r}. Rename one.")
    unnamed = [index for index, name in enumerate(names) if not name]
    for place, cells in records:
        if cells != header and any(cell.strip() for cell in cells):
            cells = cells + [""] * (len(names) - len(cells))
            row = {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
            for index in unnamed:
                # pandas numbers the rows in a first column without a name.
                if cells[index].strip() and not (index == 0 and cells[0].isdigit()):
                    row[f"column {index + 1}"] = cells[index]
            yield place, row


def split_each_way(head: list[str], delimiters: str) -> dict[str, list[Cells]]:
    """Return a table's first lines as each of the delimiters would split them."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    return {key: [next(csv.reader([line], delimiter=key)) for line in head] for key in delimiters}


def read_table(lines: Iterator[str], path: Path, delimiters: str, header_score: HeaderScore) -> LocatedRows:
    """Yield the rows of delimited text, after finding its header and which of the `delimiters` it uses."""
    head = list(islice(lines, LINES_ABOVE_HEADER))
    if not head:
        return
    heads = split_each_way(head, delimiters)
    skipped, delimiter = find_header(heads, header_score)
    header = heads[delimiter][skipped]
    # Where the header has a space after each delimiter, so do the rows.
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    names = [name.strip().strip('" ') if spaced else name.strip() for name in header]
    records = _records(chain(head[skipped + 1 :], lines), path, skipped + 2, delimiter, spaced, len(names))
    yield from named_rows(f"{path} line {skipped + 1}", header, names, records, header_score)


def _records(
    lines: Iterator[str], path: Path, first_line: int, delimiter: str, spaced: bool, width: int
) -> Iterator[tuple[str, Cells]]:
    """Yield the place and the cells of each record below the header. Refuse one that is too wide or badly quoted."""
    own_lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            own_lines.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    is_quoted_properly = False
    for number in count(first_line):
        place = place_name(number, first_line + reader.line_num)
        own_lines.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = TOO_LARGE if "field limit" in str(error) else f"{error}. Quote the cell and double its quotes"
            raise UserError(f"{path} {place}: {problem}.") from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{path} {place}: {len(cells)} cells under {width} column names. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        if len(own_lines) > 1 and not is_quoted_properly and _are_rows(own_lines, delimiter, width):
            raise UserError(
                f"{path} {place}: a quote opens a cell of {len(own_lines)} lines, each of which looks like a row. "
                "If the quote is part of the text, put quotes around that cell and double its own. "
                "If the lines are one cell, save the table as .xlsx or .jsonl."
            )
        # Tabs are often written with no quoting at all, so there an earlier quoted cell proves nothing.
        if not is_quoted_properly and delimiter != "\t":
            is_quoted_properly = any(mark in cell for cell in cells for mark in (delimiter, "\n"))
        yield place, cells


def _are_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Return whether one record's lines are rows that a stray quote has joined: each has a cell for every column."""
    rows = [line.split(delimiter) for line in lines if line.strip()]
    # A writer that quotes would have doubled the quotes of the text, and code is indented by tabs.
    if width < 2 or any('""' in line for line in lines) or any(len(row) != width or not row[0].strip() for row in rows):
        return False
    # Prose has commas too, but with a space after them.
    return delimiter == "\t" or (not any(cell.startswith(" ") for row in rows for cell in row) and len(rows) > 2)
