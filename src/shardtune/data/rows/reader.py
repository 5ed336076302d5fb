"""Read the rows of a data set, so that every column is used, is bookkeeping, is listed as unused, or is refused."""

import re
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardtune.config.options import Options
from shardtune.data.reading.limits import StoredClass
from shardtune.data.rows.advice import as_flag_text, ways_to_read, ways_to_settle
from shardtune.data.rows.columns import FIRST_OPTION, Column, ColumnMapping
from shardtune.data.rows.fields import Fields
from shardtune.data.rows.forms import FormReader, NoForm, ParsedRow, RawPrompts, Text, Tokens
from shardtune.data.rows.messages import BadRow, Suggestions, Unclear, read_flag, wrong
from shardtune.data.rows.patterns import follow, is_empty
from shardtune.data.rows.services import plain_row
from shardtune.data.rows.survey import DatasetScan
from shardtune.data.rows.unused import (
    Form,
    could_matter,
    is_bookkeeping,
    is_content,
    is_id,
    is_reason,
    is_verdict,
    may_be_class,
    media_error,
    refuse_media,
)

_MOST_SHAPES = 1024
_MOST_STEPS = 2


class RowReader:
    """Reads the rows of one data set for one objective. `notes` counts what the user should hear about.

    `every_row` reads the data set from its start, for what one row cannot tell.
    """

    def __init__(
        self,
        layout: ColumnMapping,
        options: Options,
        notes: Counter[str],
        joins: RawPrompts,
        every_row: Callable[[], Iterable[Any]],
    ) -> None:
        self._every_row, self._survey = every_row, DatasetScan(self._all_fields)
        self.layout, self.options, self.notes, self.joins = layout, options, notes, joins
        self.infers = options.other_columns == "infer"
        self.keys_seen: dict[str, str] = {
            name: column for name, column in layout.columns.items() if not column or name == FIRST_OPTION
        }
        # The first false label under `sft`, and the first that is neither true nor false.
        self.labels_seen: dict[str, Any] = {}
        self._names = ChainMap(layout.columns, self.keys_seen)
        self._matches: dict[tuple[str, ...], dict[str, Column]] = {}

    def read(self, row: Any) -> list[ParsedRow]:
        """Return what a row trains, which may be nothing. Raise `BadRow`, with a `--columns` that works if one does."""
        if not isinstance(row, dict):
            raise BadRow(f"a row must be an object with named fields, not {row!r:.80}")
        try:
            return self._read(row)
        except Unclear as unclear:
            raise BadRow(". ".join(filter(None, [str(unclear), *self._advise(row, unclear)]))) from None

    def _advise(self, row: dict[str, Any], unclear: Unclear) -> list[str]:
        """Return a sentence for each purpose, with the first of the proposed `--columns` that does read the row."""
        advice: dict[str, str] = {}
        kept = {name: column for name, column in self.layout.columns.items() if name in self.keys_seen}
        for purpose, columns in self._working(row, unclear.ways, kept, _MOST_STEPS):
            advice.setdefault(purpose, f"Add {as_flag_text(columns)} {purpose}")
        return list(advice.values()) or [unclear.otherwise]

    def _working(
        self, row: dict[str, Any], ways: Suggestions, kept: dict[str, str], steps: int
    ) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield the ways that read the row. One that leads to a further question is given with each answer to that."""
        for purpose, columns in ways:
            layout = replace(self.layout, columns=kept | columns)
            try:
                RowReader(layout, self.options, Counter(), self.joins, self._every_row)._read(row)
            except Unclear as further:
                if steps > 1 and not further.otherwise:
                    found = self._working(row, further.ways, layout.columns, steps - 1)
                    yield from ((f"{purpose}, and {more}", both) for more, both in found)
            except BadRow:
                continue
            else:
                yield purpose, layout.columns

    def _fields(self, row: dict[str, Any]) -> Fields:
        row = plain_row(row)
        columns, supervised = self._match(tuple(row)), not self.options.objective_traits.is_preference
        if self.infers and supervised and StoredClass in map(type, row.values()):
            # A column that is named as the label is a flag, whatever its classes are called.
            flag = self.layout.columns.get("label")
            row = row | {key: value.name for key, value in row.items() if type(value) is StoredClass and key != flag}
        return Fields(row, columns, self._names, self.layout.tags, self.infers and supervised)

    def _all_fields(self) -> Iterator[Fields]:
        """Yield the fields of every row of the data set.

        A bad row is passed over here, and refused in its own place.
        """
        for row in self._every_row():
            if isinstance(row, dict):
                with suppress(BadRow):
                    yield self._fields(row)

    def _read(self, row: dict[str, Any]) -> list[ParsedRow]:
        fields = self._fields(row)
        if not is_empty(fields.take("media")):
            raise media_error(fields.key("media"))
        if self.infers and _has_no_answer(fields):
            self.notes[f"rows are left out, since {fields.key('completion')} names a place in an empty list"] += 1
            return []
        try:
            records = FormReader(fields, self.layout, self.options, self.notes, self.joins, self._survey).records()
        except NoForm:
            raise self._unclear(fields) from None
        is_wanted = self._is_wanted(fields)
        self._account(fields, records[0])
        return records if is_wanted else []

    def _match(self, shape: tuple[str, ...]) -> dict[str, Column]:
        """Return the column of each field for rows with these keys.

        The answer is kept, since most rows have the same.
        """
        if shape not in self._matches:
            if len(self._matches) >= _MOST_SHAPES:
                self._matches.clear()
            keys, supervised = list(shape), not self.options.objective_traits.is_preference
            self._matches[shape] = self.layout.infer(keys, supervised) if self.infers else self.layout.match(keys)
            self.keys_seen |= {name: column.name for name, column in self._matches[shape].items()}
        return self._matches[shape]

    def _unclear(self, fields: Fields) -> BadRow:
        """Return the error for a row of no known form."""
        keys, objective = ", ".join(map(repr, list(fields.row)[:40])), self.options.objective
        if self.options.objective_traits.rows == "pairs":
            problem = f"objective {objective} needs the fields 'chosen' and 'rejected', and the row has {keys}"
            return Unclear(problem, ways_to_read(fields.row, fields.columns, True), "Add them to the rows")
        # The other rows tell which field this one lacks.
        for name in ("messages", "completion", "prompt", "text", "input_ids"):
            if self.keys_seen.get(name) and name not in fields:
                return wrong(fields.key(name), None, "filled in")
        lacking = [column for name, column in self.layout.columns.items() if column and name not in fields.columns]
        cause = "it has no reply field such as 'output'" if "prompt" in fields.columns else "its fields are not known"
        cause = f"it has no column {lacking[0]!r}" if lacking else cause
        found = {name: column for name, column in fields.columns.items() if name != "messages"}
        return Unclear(
            f"the form of the row is unclear: {cause}. Its keys are {keys}",
            ways_to_read(fields.row, found, False),
            "A row needs a conversation, a prompt and its reply, or a text",
        )

    def _is_wanted(self, fields: Fields) -> bool:
        """Return whether to keep the row. Supervised tuning leaves out an undesirable reply, which it would teach."""
        reads_label = self.infers or "label" in self.layout.columns
        if self.options.objective_traits.is_preference or not reads_label or is_empty(fields.values.get("label")):
            return True
        if "chosen" in fields.used:
            return True
        label = read_flag(fields.values["label"])
        if label is None:
            self.labels_seen.setdefault("other", (fields.key("label"), fields.values["label"]))
            return True
        fields.take("label")
        if not label and not self._is_verdict(fields):
            self.notes[f"rows are kept with a false {fields.key('label')!r}, which only repeats their reply"] += 1
            return True
        if not label:
            self.labels_seen.setdefault("false", fields.values["label"])
            self.notes["rows are left out, since their label is false (see --objective kto)"] += 1
        return label

    def _is_verdict(self, fields: Fields) -> bool:
        """Return whether a false label rejects the reply. In a classifier's data it is one of the classes."""
        key, label = fields.key("label"), fields.values["label"]
        if "label" in self.layout.columns or key.lower() != "label":
            return True
        if (meaning := self._survey.meaning_of(label)) == "unclear":
            raise Unclear(
                f"the column {key!r} holds {label!r}, which may be a class or mark a reply that is not to be trained",
                [("to leave out such rows", {"label": key}), ("to train on every row", {"label": ""})],
            )
        return meaning == "verdict"

    def _account(self, fields: Fields, record: ParsedRow) -> None:
        """Deal with each column that the row's form did not use: pass over it, list it as unused, or refuse it."""
        left = {key: value for key, value in fields.left_over().items() if not is_empty(value)}
        if not left and not fields.unread:
            return
        form = _form(fields, record)
        is_open = self.infers and not self.layout.is_decided(fields.columns)
        names_all = self.layout.only_these or "text" in self.layout.columns or "media" in self.layout.columns
        if self.infers and not names_all:
            for key, value in left.items():
                refuse_media(key, value, form)
        for key, value in fields.unread.items():
            refuse_media(key, value, form)
            if not is_bookkeeping(key):
                self.notes[f"rows have turns with a key {key!r} that is not used"] += 1
        unused = [key for key, value in left.items() if not is_bookkeeping(key) or is_content(key, value, form)]
        is_alone = sum(not is_id(key) for key in left) == 1
        if is_open and unused:
            shown, reply = _shown(fields, record), fields.values.get("completion")
            # Beside a preference, a reason is that of whoever judged the replies.
            is_judged = self.options.objective_traits.is_preference or "chosen" in fields.used
            suspects = [key for key in unused if not (is_judged and (is_reason(key) or is_verdict(key, left[key])))]
            if keys := [key for key in suspects if could_matter(key, left[key], form, shown, reply, is_alone)]:
                names = " and ".join(map(repr, keys))
                problem = f"the role of {names} is unclear, and leaving it out could change what is learned"
                raise Unclear(problem, ways_to_settle(keys, fields.row, fields.columns, form, reply))
        if is_open and is_alone and form == "document":
            unused += [key for key in left if key not in unused and may_be_class(key)]
        for key in unused:
            self.notes[f"rows have a column {key!r} that is not used (see --columns)"] += 1


def _has_no_answer(fields: Fields) -> bool:
    """Return whether the reply is the first of a list that is empty, as for SQuAD's unanswerable questions."""
    column = fields.columns.get("completion")
    if column is None or "completion" in fields or not re.fullmatch(r"\{[^{}]+\.0\}", column.name):
        return False
    return follow(fields.row[column.keys[0]], column.name[1:-1].split(".")[1:-1], column.name) == []


def _form(fields: Fields, record: ParsedRow) -> Form:
    item = record.items[0]
    if isinstance(item, Tokens):
        return "tokens"
    if isinstance(item, Text) and item.prompt is None:
        return "document"
    return "exchange" if fields.has_text_prompt else "conversation"


def _shown(fields: Fields, record: ParsedRow) -> list[str]:
    """Return the row's prompt or document as it is given, then all the text that the model is shown."""
    first = next((fields.values.get(name) for name in ("prompt", "text") if name in fields.used), None)
    shown = [first.strip() if isinstance(first, str) else ""]
    for item in record.items:
        if isinstance(item, Text):
            shown += [item.prompt or "", item.completion]
        elif not isinstance(item, Tokens):
            shown += [turn.get(part, "") for turn in item.messages for part in ("content", "reasoning_content")]
    return shown
