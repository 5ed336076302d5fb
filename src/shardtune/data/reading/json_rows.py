"""Rows from JSON: an array, values one after another, or a list inside an object. The file is never held whole."""

import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

from shardtune.data.reading.limits import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    HeaderScore,
    LocatedRows,
    place_name,
    too_deep,
)
from shardtune.errors import UserError

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
# Beside a list of rows, these would apply to every row.
_PARTS_OF_A_PROMPT = {"system", "system_prompt", "instruction", "instructions", "prompt", "context", "tools"}


class TypedNumber(float):
    """A number that, as text, is what the file has: a reply of `1.10` is not `1.1`."""

    text: str

    def __str__(self) -> str:
        return self.text


def _number(text: str) -> float:
    if str(plain := float(text)) == text:
        return plain
    number = TypedNumber(text)
    number.text = text
    return number


class _Cursor:
    """A position in a stream of JSON text."""

    def __init__(self, text: IO[str], path: Path) -> None:
        self._text, self._path = text, path
        self._decode = json.JSONDecoder(strict=False, parse_float=_number).raw_decode
        self._buffer, self._position, self._line = "", 0, 1

    def _refill(self) -> bool:
        more = self._text.read(max(2**20, len(self._buffer) - self._position))
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def peek(self) -> str:
        """Return the next character that is no space or comma. Empty at the end of the file."""
        while True:
            self._move_to(_BETWEEN_VALUES.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._buffer) or not self._refill():
                return self._buffer[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        """Pass the next character if it is this one, and return whether it was."""
        found = self.peek() == character
        self._position += found
        return found

    def value(self, number: int = 1) -> tuple[str, Any]:
        """Return the next value, and its place as the row of this number."""
        self.peek()
        place = place_name(number, self._line)
        try:
            value, end = self._decoded()
        except RecursionError:
            raise UserError(f"{self._path} {place}: {TOO_DEEP}.") from None
        except _Unreadable as error:
            raise UserError(f"{self._path} {place}: {error}.") from None
        brackets = sum(self._buffer.count(bracket, self._position, end) for bracket in "{[")
        if brackets > MAX_NESTING and too_deep(value):
            raise UserError(f"{self._path} {place}: {TOO_DEEP}.")
        self._move_to(end)
        return place, value

    def _decoded(self) -> tuple[Any, int]:
        """Return the next value and where it ends in the buffer, reading more text until the value is whole."""
        while True:
            try:
                value, end = self._decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < 16
                if cut_short and len(self._buffer) - self._position > MAX_ROW_CHARACTERS:
                    raise _Unreadable(TOO_LARGE) from None
                if cut_short and self._refill():
                    continue
                near = self._buffer[max(self._position, error.pos - 30) : error.pos + 30]
                raise _Unreadable(f"not valid JSON: {error.msg}, near {near!r}") from None
            if end - self._position > MAX_ROW_CHARACTERS:
                raise _Unreadable(TOO_LARGE)
            # The start of a number is a number too.
            if not isinstance(value, int | float) or len(self._buffer) - end > 2 or not self._refill():
                return value, end

    def items(self, numbers: Iterator[int]) -> LocatedRows:
        """Yield the rest of an array whose `[` is taken."""
        while not self.take("]"):
            if not self.peek():
                raise UserError(
                    f"{self._path} line {self._line}: the file ends before its closing ']'. Is it complete?"
                )
            yield self.value(next(numbers))

    def skip(self) -> Any:
        """Pass a value. If it is an array, of any size, return its first item."""
        if not self.take("["):
            self.value()
            return None
        items = self.items(count(1))
        _, first = next(items, ("", None))
        deque(items, maxlen=0)
        return first

    def members(self) -> Iterator[str]:
        """Yield the rest of an object whose `{` is taken. The caller reads each key's value."""
        while not self.take("}"):
            if self.peek() != '"':
                raise _Unreadable("expected a key")
            _, key = self.value()
            if not self.take(":"):
                raise _Unreadable("expected a colon")
            yield key


class _Unreadable(Exception):
    """Why a value cannot be decoded."""


def read_json(text: IO[str], path: Path, header_score: HeaderScore) -> LocatedRows:
    """Yield the rows of a JSON or JSON Lines file, wherever in it they are."""
    wrapped_under = _key_of_the_rows(_Cursor(text, path), path, header_score)
    text.seek(0)
    cursor, numbers = _Cursor(text, path), count(1)
    if wrapped_under is not None:
        cursor.take("{")
        for key in cursor.members():
            if key == wrapped_under and cursor.take("["):
                yield from cursor.items(numbers)
            else:
                cursor.skip()
        return
    while cursor.peek():
        if cursor.take("["):
            yield from cursor.items(numbers)
        else:
            yield cursor.value(next(numbers))


def _key_of_the_rows(cursor: _Cursor, path: Path, header_score: HeaderScore) -> str | None:
    """Return `data` if the file is an export such as {"version": 1, "data": [...]}, or None if its values are rows."""
    if not cursor.take("{"):
        return None
    names, lists = [], []
    try:
        for key in cursor.members():
            names.append(key)
            first = cursor.skip()
            if isinstance(first, dict) and not _is_turn(first, header_score):
                lists.append(key)
    except _Unreadable:
        # A large export that is cut short must not be reported as one row that is too large.
        if lists and not cursor.peek():
            raise UserError(f"{path}: the file ends before its closing '}}'. Is it complete?") from None
        return None
    if cursor.peek() or not lists or header_score(names):
        return None
    if len(lists) > 1:
        raise UserError(
            f"{path} holds several lists of rows: {', '.join(map(repr, lists[:20]))}. Save each as a file of its own."
        )
    if shared := [name for name in names if name.lower() in _PARTS_OF_A_PROMPT and name not in lists]:
        raise UserError(
            f"{path}: {shared[0]!r} is outside the rows of {lists[0]!r}. Move it into each row, or remove it."
        )
    return lists[0]


def _is_turn(item: dict[str, Any], header_score: HeaderScore) -> bool:
    return bool(item.keys() & {"role", "from"}) and not header_score(list(item))
