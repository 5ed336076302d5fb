"""What the readers of all formats share: the limits on a row, and how a place in a file is named."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from shardtune.errors import UserError

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_NESTING = 100
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it"
TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"

# Each row after its place in its file, such as "line 3", for messages.
LocatedRows = Iterator[tuple[str, Any]]
# How well a list of names serves as a header: 0 if no form can be read from them.
HeaderScore = Callable[[list[str]], int]


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about a data set's files."""

    encoding: str | None = None
    text_unit: str = "file"
    # A workbook's sheet, if one is named, and otherwise the splits that a sheet may be named after.
    sheet: str | None = None
    splits: tuple[str, ...] = ("train",)


class StoredClass(int):
    """The number of a class whose name is stored with its table. `name` is None for -1, which means unlabelled."""

    name: str | None


def place_name(number: int, line: int) -> str:
    """Return how a message names row `number`, which starts on `line`."""
    return f"line {line}" if line == number else f"row {number} (line {line})"


def bounded_lines(text: IO[str], path: Path) -> Iterator[str]:
    """Yield the lines of a file, and refuse one over the limit before it is held whole."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path} line {number}: {TOO_LARGE}.")
        yield line


def too_deep(value: Any) -> bool:
    """Return whether lists and objects are nested more than `MAX_NESTING` levels deep."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True
