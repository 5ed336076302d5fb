"""One row's fields as text or turns, with a record of which were used."""

from collections.abc import Mapping
from typing import Any

from shardtune.data.rows.columns import Column
from shardtune.data.rows.messages import STARTS_A_TURN, BadRow, Message, as_text, read_messages, wrong

SIDES = ("chosen", "rejected")


class Fields:
    """One row's values by field, with a record of which were used.

    `names` are the columns to name in an error about a field that this row lacks.
    """

    def __init__(
        self,
        row: dict[str, Any],
        columns: dict[str, Column],
        names: Mapping[str, str],
        tags: Mapping[str, str],
        infers_marks: bool,
    ) -> None:
        self._infers_marks = infers_marks
        self.row, self.columns, self._names, self._tags = row, columns, names, tags
        values = {name: column.read(row) for name, column in columns.items()}
        # NaN, which differs from itself, is how pandas writes an empty cell.
        self.values = {name: value for name, value in values.items() if value is not None and value == value}
        self.used: set[str] = set()
        self.has_text_prompt = False
        # What the turns hold beyond what is read from them.
        self.unread: dict[str, Any] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def has_any(self, *names: str) -> bool:
        return not self.values.keys().isdisjoint(names)

    def key(self, name: str) -> str:
        """Return what the user's file calls this field, for messages."""
        return self.columns[name].name if name in self.columns else self._names.get(name, name)

    def take(self, name: str, default: Any = None) -> Any:
        """Return a field's value, and note that it is used."""
        self.used.add(name)
        return self.values.get(name, default)

    def text(self, name: str, default: str | None = None) -> str:
        """Take a field that must be text."""
        return as_text(self.take(name, default), self.key(name))

    def read_turns(self, value: Any, place: str) -> list[Message]:
        return read_messages(value, place, self._tags, self.unread, self._infers_marks)

    def turns(self, name: str) -> list[Message] | None:
        """Return the field's turns, or None if it is plain text."""
        value = self.values.get(name)
        if isinstance(value, str) and name != "messages":
            return self._turns_in_cell(name) if STARTS_A_TURN.match(value) else None
        if isinstance(value, list) and value and not isinstance(value[0], dict) and name != "messages":
            raise wrong(self.key(name), value, "text or a list of turns")
        role_keys = {"role", "from", self._tags.get("role_tag")}
        is_turns = isinstance(value, list) or (isinstance(value, dict) and bool(value.keys() & role_keys))
        if is_turns or (name == "messages" and value is not None):
            return self.read_turns(self.take(name), self.key(name))
        return None

    def _turns_in_cell(self, name: str) -> list[Message] | None:
        """Return the turns that a cell holds as JSON text, or None if that text is itself the reply.

        Beside a plain prompt, text that looks like turns is a reply written in JSON, unless it answers it.
        """
        parts = [self.values.get(part) for part in ("prompt", "input", "completion", "chosen")]
        plain = [part for part in parts if part is not None and not STARTS_A_TURN.match(str(part))]
        unread: dict[str, Any] = {}
        try:
            turns = read_messages(self.values[name], self.key(name), self._tags, unread, self._infers_marks)
        except BadRow:
            if not plain or (name in SIDES and str(plain[0])[:20] in self.values[name]):
                raise
            return None
        answers_it = turns[0]["role"] == "assistant" or any(turn["content"] in plain for turn in turns)
        if plain and not (name in SIDES and answers_it):
            return None
        self.used.add(name)
        self.unread |= unread
        return turns

    def left_over(self) -> dict[str, Any]:
        """Return the row's columns that nothing was taken from."""
        used = {key for name in self.used if name in self.columns for key in self.columns[name].keys}
        return {key: value for key, value in self.row.items() if key not in used}
