"""Rows from an Excel workbook. A cell is the text that Excel shows, apart from dates, which are in ISO 8601."""

import datetime
import re
import warnings
from collections import defaultdict
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import IO, Any

from shardtune.console import notice
from shardtune.data.reading.limits import HeaderScore, LocatedRows, ReadOptions
from shardtune.data.reading.tables import LINES_ABOVE_HEADER, find_header, named_rows
from shardtune.errors import UserError

# Digits between literal text, as in `0.00`, `0%`, `00000` and `"$"#,##0.00`.
_LITERAL = r'(?:"[^"]*"|\[[^\]]*\]|[\\_*].|[^"\[\\_*0#?.,@/EG])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})([#,]*[0,]*0)(?:\.(0+))?({_LITERAL})")
_MARKUP = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].')


def read_workbook(binary: IO[bytes], path: Path, header_score: HeaderScore, reading: ReadOptions) -> LocatedRows:
    """Yield the rows of the sheet that `reading` names, or of the only table."""
    sheet = _choose_sheet(_load(binary, path, results=False), path, header_score, reading)
    if sheet is None:
        return
    where = f"sheet {sheet.title!r}"
    lines = _texts(sheet, binary, path)
    numbers = sorted(lines)
    width = max((max(line) for line in lines.values()), default=0)

    def cells(number: int) -> list[str]:
        return [lines[number].get(column, "") for column in range(1, width + 1)]

    if numbers:
        skipped, _ = find_header({"": [cells(number) for number in numbers[:LINES_ABOVE_HEADER]]}, header_score)
        header = cells(numbers[skipped])
        records = ((f"{where} row {number}", cells(number)) for number in numbers[skipped + 1 :])
        names = [name.strip() for name in header]
        yield from named_rows(f"{path} {where} row {numbers[skipped]}", header, names, records, header_score)


def _load(binary: IO[bytes], path: Path, results: bool) -> Any:
    """Return the workbook, with its formulas or with the results that were saved for them."""
    from openpyxl import load_workbook

    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
            return load_workbook(binary, data_only=results, keep_links=False)
    except Exception as error:  # A damaged workbook raises those of zipfile, of the XML parser and many more.
        raise UserError(f"{path}: cannot be read as a workbook: {error}") from error


def _filled_cells(sheet: Any) -> list[Any]:
    # The public iterators create every cell up to the last formatted one, which may be in row 1,048,576.
    return [cell for cell in sheet._cells.values() if cell.value is not None]


def _choose_sheet(book: Any, path: Path, header_score: HeaderScore, reading: ReadOptions) -> Any:
    """Return the sheet that is named, by the user or after the split, or else the only table. None if all are empty."""
    sheets = {sheet.title.lower(): sheet for sheet in book.worksheets if _filled_cells(sheet)}
    for name in [reading.sheet] if reading.sheet else reading.splits:
        if name.lower() in sheets:
            return sheets[name.lower()]
    if not sheets:
        return None
    shown = [sheet for sheet in sheets.values() if sheet.sheet_state == "visible"] or list(sheets.values())
    tables = [sheet for sheet in shown if not _is_notes(sheet, header_score)] or shown
    if len(tables) > 1 or reading.sheet:
        titles = ", ".join(repr(sheet.title) for sheet in sheets.values())
        raise UserError(f"{path} has the sheets {titles}. Name each to read, as in {f'{path}:{tables[0].title}'!r}.")
    if others := [sheet.title for sheet in sheets.values() if sheet is not tables[0]]:
        notice(f"{path}: left out, as hidden or not a table: {', '.join(map(repr, others))}")
    return tables[0]


def _is_notes(sheet: Any, header_score: HeaderScore) -> bool:
    """Return whether the sheet is one column of text under no field's name, as a "Read me" is."""
    cells = _filled_cells(sheet)
    is_one_column = len({cell.column for cell in cells}) == 1
    return is_one_column and not any(header_score([str(cell.value)]) for cell in cells[:LINES_ABOVE_HEADER])


def _texts(sheet: Any, binary: IO[bytes], path: Path) -> dict[int, dict[int, str]]:
    """Return the text of each filled cell, by row and column."""
    cells = _filled_cells(sheet)
    has_formulas = any(cell.data_type == "f" for cell in cells)
    results = _load(binary, path, results=True)[sheet.title] if has_formulas else sheet
    lines: dict[int, dict[int, str]] = defaultdict(dict)
    for cell in cells:
        result = results.cell(cell.row, cell.column)
        where = f"{path} sheet {sheet.title!r} cell {cell.coordinate}"
        if result.data_type == "e":
            raise UserError(f"{where} holds the error {result.value!r}. Correct it or empty it.")
        if result.value is None and result.data_type == "n":
            raise UserError(
                f"{where} is a formula that was never calculated. Open and save the file in a spreadsheet program, "
                "or store the cell as text if it only begins with '='."
            )
        if result.value is not None:
            lines[cell.row][cell.column] = _as_shown(result.value, result.number_format)
    # A cell that is merged down several rows belongs to each of them.
    for merged in sheet.merged_cells.ranges:
        if text := lines.get(merged.min_row, {}).get(merged.min_col):
            for number in range(merged.min_row, merged.max_row + 1):
                if number in lines:
                    lines[number][merged.min_col] = text
    return lines


def _as_shown(value: Any, number_format: str) -> str:
    if isinstance(value, str):
        # Excel stores a carriage return as this escape, which openpyxl leaves in place.
        return re.sub(r"(_x000D_|\r)+\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number_as_shown(value, number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and "h" not in number_format.lower():
        return value.date().isoformat()
    return str(value)


def _number_as_shown(value: float, number_format: str) -> str:
    """Return a number as Excel shows it. Formats with fractions, exponents or optional decimals give it plain."""
    plain = str(value) if isinstance(value, int) else f"{value:.15g}"
    match = _NUMBER_FORMAT.fullmatch(number_format.partition(";")[0])
    if not match:
        return plain
    before, digits, decimals, after = match.groups("")
    number = abs(Decimal(plain)) * (100 if "%" in _MARKUP.sub("", before + after) else 1)
    # Excel rounds halves up, and a float has up to 309 digits.
    number = number.quantize(Decimal(f"1e-{len(decimals)}"), ROUND_HALF_UP, Context(prec=400))
    whole, point, fraction = format(number, ",f" if "," in digits else "f").partition(".")
    before, after = (_MARKUP.sub(lambda markup: "".join(markup.groups("")), part) for part in (before, after))
    return f"{'-' * (value < 0)}{before}{whole.zfill(digits.count('0'))}{point}{fraction}{after}".strip()
