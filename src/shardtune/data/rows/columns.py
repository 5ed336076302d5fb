"""Which of a row's keys holds which field."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from shardtune.data.rows.messages import BadRow
from shardtune.data.rows.patterns import fill, follow, names_in
from shardtune.errors import UserError

TOKEN_FIELDS = [f"{side}{name}" for side in ("", "chosen_", "rejected_") for name in ("input_ids", "labels")]
TOKEN_MASKS = ["attention_mask", "completion_mask", "assistant_masks"]
# Each field, and the column names that stand for it, the likeliest first.
FIELDS = {
    "messages": ["messages", "conversations", "conversation"],
    "prompt": ["instruction", "prompt", "question", "query", "problem"],
    "input": ["input", "context", "question"],
    "completion": ["output", "completion", "response", "solution", "answer"],
    "system": ["system", "system_prompt", "systeminstruction", "system_instruction"],
    "tools": ["tools", "functions", "toolconfig"],
    "label": ["label", "kto_tag"],
    "chosen": ["chosen", "preferred_output"],
    "rejected": ["rejected", "non_preferred_output", "rejected_response", "rejected_messages"],
    "media": ["images", "image", "videos", "audios"],
    **{name: [name] for name in ["context", "question", "history", "text", "chat_template_kwargs"]},
    **{name: [name] for name in TOKEN_FIELDS + TOKEN_MASKS},
}
# The fields that `other_columns: infer` looks for.
INFERRED = {
    "passage": ["passage", "passages", "paragraph", "article", "document", "documents", "story", "contexts"],
    "options": ["options", "choices", "endings", "answer_choices", "answer_options"],
    "reasoning": [
        *("reasoning", "reasoning_content", "thinking", "thought", "thoughts", "reasoning_trace"),
        *("cot", "complex_cot", "chain_of_thought", "rationale"),
    ],
}
# Where a row has no reply under a usual name, these are it.
_OTHER_REPLIES = ["output_text", "reply", "target", "answerkey", "answer_key", "correct_answer", "label_text"]
_OTHER_SYSTEMS = ["system_message", "system_msg", "sys_prompt", "systemprompt", "systemmessage"]
# Not a column, but the number of the first option, for answers that count the options.
FIRST_OPTION = "first_option"
_OPTION_COLUMN = re.compile(r"(?:(?:option|choice|opt|op|answer|ans)_?)?([a-j])|(?:option|choice|ending)_?(\d)")
_MAIN_FIELDS = {"messages", "prompt", "input", "completion", "text", "chosen", "rejected", *TOKEN_FIELDS}


@dataclass(frozen=True)
class Column:
    """Where a field comes from. `name` is a key or a pattern, as `--columns` would take it."""

    name: str
    keys: tuple[str, ...]
    read: Callable[[dict[str, Any]], Any]


@dataclass(frozen=True)
class ColumnMapping:
    """What the user, or `dataset_info.json`, says about a data set's columns. An empty name turns a field off."""

    columns: dict[str, str] = field(default_factory=dict)
    only_these: bool = False
    tags: dict[str, str] = field(default_factory=dict)
    input_separator: str = "\n\n"

    def match(self, keys: list[str]) -> dict[str, Column]:
        """Return the column of each field that is named, or that has one of its usual names."""
        by_name = _by_name(keys)
        named = {
            name: _named_column(column, by_name)
            for name, column in self.columns.items()
            if column and name != FIRST_OPTION
        }
        found = {name: column for name, column in named.items() if column}
        if self.only_these or "text" in found:
            return found
        # Naming the columns of one form rules out the others.
        rivals = {name for name, column in self.columns.items() if not column}
        rivals |= {"text", *TOKEN_FIELDS} if found.keys() & {"prompt", "completion", "messages"} else set()
        rivals |= {"messages"} if "prompt" in found else set()
        rivals |= {"context", "question"} if "input" in found else set()
        if "prompt" in found and found["prompt"].name not in keys:
            rivals |= {"input", "context", "question"}
        for name, aliases in FIELDS.items():
            if name not in rivals:
                _take(found, name, aliases, by_name)
        if not found.keys() & {"messages", "prompt", "input", "text", "input_ids"} and "messages" not in rivals:
            # Vertex's turns, and its older rows of text.
            _take(found, "messages", ["contents"], by_name)
            _take(found, "prompt", ["input_text"], by_name)
        return found

    def is_decided(self, found: dict[str, Column]) -> bool:
        """Return whether the user has said what to train, so that the other columns are theirs to leave."""
        return self.only_these or any(name in self.columns for name in found.keys() & _MAIN_FIELDS)

    def infer(self, keys: list[str], supervised: bool) -> dict[str, Column]:
        """Return what `match` does, and the other columns whose role is clear.

        A named prompt or reply gets nothing added.
        """
        found, by_name = self.match(keys), _by_name(keys)
        if self.only_these or "text" in self.columns:
            return found
        if "input_ids" in found:
            _take(found, "completion_mask", ["loss_mask"], by_name)
            return found
        has_reply = bool(found.keys() & {"messages", "completion", "chosen"})
        if not has_reply and found.keys() & {"text", "prompt", "input"}:
            _take(found, "completion", _OTHER_REPLIES, by_name)
            if supervised and "completion" not in found and "label" in found and "label" not in self.columns:
                found["completion"] = found.pop("label")
            elif supervised and "completion" in found and fold(found["completion"].name) == "label_text":
                found.pop("label", None)
        asks = found.keys() & {"messages", "prompt", "input"}
        if "text" in found and not asks and found.keys() & {"completion", "chosen"}:
            found["prompt"] = found.pop("text")
        if "system" not in self.columns and found.keys() & {"messages", "prompt", "input"}:
            _take(found, "system", _OTHER_SYSTEMS, by_name)
        if "label" not in self.columns and has_reply:
            _take(found, "label", ["desirable", "is_desirable"], by_name)
        if not self.columns.keys() & {"prompt", "input"}:
            if "prompt" in found and "completion" in found and "messages" not in found:
                # `source` is mostly where a row is from, but beside `target` it is what to translate.
                is_target = fold(found["completion"].name) == "target"
                _take(found, "input", ["input_text", "source_text", *["source"] * is_target], by_name)
            for name in {"passage", "options"} - self.columns.keys():
                _take(found, name, INFERRED[name], by_name)
            if "options" not in found | self.columns and (lettered := _option_columns(keys, found, supervised)):
                found["options"] = lettered
        if not self.columns.keys() & {"reasoning", "completion", "messages"} and supervised:
            _take(found, "reasoning", INFERRED["reasoning"], by_name)
        return found

    def header_score(self, keys: list[str]) -> int:
        """Return how well the names serve as a header: 0 if no form can be read from them."""
        try:
            found = self.match(keys).keys()
        except BadRow:
            return 0
        alone = found & {"messages", "text", "input_ids", "chosen_input_ids", "chosen"}
        return len(found) if alone or ("completion" in found and found & {"prompt", "input"}) else 0


def fold(name: Any) -> str:
    """Return a column's name in lower case and with underscores, so that its spellings compare equal."""
    return "_".join(str(name).lower().replace("-", " ").split())


def _by_name(keys: list[str]) -> dict[str, str]:
    return {fold(key): key for key in reversed(keys)} | {key: key for key in keys}


def _plain(key: str) -> Column:
    return Column(key, (key,), itemgetter(key))


def _taken(found: dict[str, Column]) -> set[str]:
    return {key for column in found.values() for key in column.keys}


def _take(found: dict[str, Column], name: str, aliases: list[str], by_name: dict[str, str]) -> None:
    """Give a field that has no column the first free one of these names."""
    free = [by_name[alias] for alias in aliases if alias in by_name and by_name[alias] not in _taken(found)]
    if free and name not in found:
        found[name] = _plain(free[0])


def _named_column(text: str, by_name: dict[str, str]) -> Column | None:
    """Return the column that a name or pattern of `--columns` stands for.

    It is None if the row has none of the keys, as in another data set of the same run.
    """

    def key_of(name: str) -> str | None:
        return by_name.get(name, by_name.get(fold(name)))

    if (key := key_of(text)) is not None:
        return _plain(key)
    if (options := _option_columns(list(by_name.values()), {}, True)) and options.name == text:
        return options
    paths = {name: [name] if key_of(name) else name.split(".") for name in names_in(text)}
    keys = {name: key for name, path in paths.items() if (key := key_of(path[0])) is not None}
    if not keys:
        return None
    if lacking := [name for name in paths if name not in keys]:
        raise BadRow(f"columns: the row has no column {lacking[0]!r}. Check its spelling, or double a literal brace")

    def read(row: dict[str, Any]) -> str | None:
        return fill(text, {name: follow(row[keys[name]], path[1:], name) for name, path in paths.items()})

    return Column(text, tuple(keys.values()), read)


def _option_columns(keys: list[str], found: dict[str, Column], supervised: bool) -> Column | None:
    """Return options with a column each, as in `A`, `B`, `C` or `option1`, `option2`."""
    matches = {key: _OPTION_COLUMN.fullmatch(fold(key)) for key in keys if key not in _taken(found)}
    trains_one = any(_OPTION_COLUMN.fullmatch(fold(key)) for key in _taken(found))
    if not supervised or "chosen" in found or trains_one:
        # Here `answer_a` and `answer_b` are rival replies.
        matches = {key: match for key, match in matches.items() if not fold(key).startswith("ans")}
    labels = dict(sorted((str(match[1] or match[2]).upper(), key) for key, match in matches.items() if match))
    if list(labels)[:2] not in (["A", "B"], ["0", "1"], ["1", "2"]):
        return None
    pattern = "\\n".join(f"{label}. {{{key}}}" for label, key in labels.items())
    return Column(pattern, tuple(labels.values()), lambda row: {label: row[key] for label, key in labels.items()})


def named_columns(columns: dict[str, str]) -> dict[str, str]:
    """Return `--columns`, with each field under its main name."""
    known = FIELDS | INFERRED
    fields = {alias: name for name, aliases in reversed(known.items()) for alias in aliases} | {
        "media": "media",
        FIRST_OPTION: FIRST_OPTION,
    }
    for name, column in columns.items():
        if fold(name) == FIRST_OPTION and column not in ("0", "1", ""):
            raise UserError(f"columns: {FIRST_OPTION} is {column!r}, but must be 0, 1 or empty.")
        if fold(name) not in fields:
            raise UserError(
                f"columns: {name!r} is not a field. Write FIELD=COLUMN, where FIELD is messages, prompt, input, "
                "passage, options, reasoning, completion, system, history, tools, chosen, rejected, label, text, "
                "input_ids or labels."
            )
    return {fields[fold(name)]: column for name, column in columns.items()}
