"""Recognise a row's form from its keys, and read it as conversations, text or tokens."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from shardtune.config.options import Options
from shardtune.data.columns import TOKEN_MASKS, Layout, fold
from shardtune.data.messages import (
    BadRow,
    Message,
    as_flag,
    as_list,
    as_structure,
    as_text,
    read_messages,
    read_tools,
    shared_start,
    wrong,
)

_SIDES, _INPUTS = ("chosen", "rejected"), ("input", "context", "question")
# A list of turns or a lone reply, as a table holds it: in JSON, or as Python prints it.
_STARTS_A_TURN = re.compile(
    r"""\s*(\[\s*\{\s*["'](role|from|content|value)["']\s*:|\{\s*["'](role|from)["']\s*:\s*["'](assistant|gpt)["'])"""
)


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    # The row gave its reply apart from its prompt, rather than as one list of turns.
    has_completion: bool = False


@dataclass(frozen=True)
class Text:
    """Text that bypasses the chat template. Without a prompt it is a document."""

    prompt: str | None
    completion: str


@dataclass(frozen=True)
class Tokens:
    input_ids: list[Any]
    labels: list[Any] | None
    masks: dict[str, list[Any]]


@dataclass(frozen=True)
class Record:
    """One item, or the chosen and the rejected one."""

    items: tuple[Chat | Text | Tokens, ...]
    desirable: bool | None = None


class RowReader:
    """Reads the rows of one data set for one objective. `notes` counts what the user should hear about."""

    def __init__(self, layout: Layout, options: Options, notes: Counter[str], joins: str) -> None:
        self.joins = joins
        self.layout, self.options, self.objective, self.notes = layout, options, options.objective, notes
        self.keys_seen: dict[str, str] = {}
        self._matches: dict[tuple[str, ...], tuple[dict[str, str], list[str]]] = {}

    def read(self, row: Any) -> list[Record]:
        if not isinstance(row, dict):
            raise BadRow(f"a row must be an object with named fields, not {row!r:.80}")
        shape = tuple(row)
        if shape not in self._matches:
            self._matches[shape] = self.layout.match(list(shape)), self.layout.passed_over(list(shape))
            self.keys_seen |= self._matches[shape][0]
        self._keys, passed_over = self._matches[shape]
        for key in passed_over:
            self.notes[f"rows have a column {key!r} that is not used (see --columns)"] += row[key] not in (None, "")
        # NaN, which differs from itself, is how pandas writes an empty cell.
        self._values = {name: v for name, key in self._keys.items() if (v := row[key]) is not None and v == v}
        if self._values.get("media") not in (None, "", "[]", []):
            raise BadRow(f"field {self._keys['media']!r} holds media. Only text can be trained")
        return self._records(shape)

    def _unclear(self, shape: tuple[str, ...]) -> BadRow:
        lacking = [column for name, column in self.layout.columns.items() if name not in self._keys]
        cause = "it has no reply field such as 'output'" if "prompt" in self._keys else "its fields are not known"
        cause = f"it has no column {lacking[0]!r}" if lacking else cause
        return BadRow(
            f"the form of the row is unclear: {cause}. Its keys are {', '.join(map(repr, shape[:40]))}. "
            'Say which to use with --columns, as in "prompt=KEY,completion=KEY", messages=KEY or text=KEY'
        )

    def _records(self, shape: tuple[str, ...]) -> list[Record]:
        values = self._values
        answers = values.get("completion")
        # LLaMA-Factory's first preference format.
        if self.objective != "sft" and isinstance(answers, list) and [type(answer) for answer in answers] == [str, str]:
            values["chosen"], values["rejected"] = values.pop("completion")
        paired = bool(values.keys() & {"chosen", "rejected", "chosen_input_ids"})
        if self.objective in ("dpo", "orpo"):
            if not paired:
                raise BadRow(
                    f"objective {self.objective} needs the fields 'chosen' and 'rejected', and the row has "
                    f"{', '.join(map(repr, shape[:40]))}. Name them with --columns chosen=KEY,rejected=KEY"
                )
            return [Record(self._pair())]
        if self.objective == "kto":
            if paired and "label" not in values:
                return [Record((item,), index == 0) for index, item in enumerate(self._pair())]
            return [Record((self._single(shape),), as_flag(values.get("label"), self._key("label")))]
        if paired and "completion" not in values:
            self.notes["rows are preference pairs, of which only the chosen reply is trained (see --objective)"] += 1
            return [Record(self._pair()[:1])]
        if "label" in values and str(values["label"]).strip().lower() == "false":
            self.notes["rows have a false label, but are trained like the rest (see --objective kto)"] += 1
        return [Record((self._single(shape),))]

    def _key(self, name: str) -> str:
        return self._keys.get(name) or self.layout.columns.get(name) or self.keys_seen.get(name, name)

    def _text(self, name: str, default: str | None = None) -> str:
        return as_text(self._values.get(name, default), self._key(name))

    def _turns(self, name: str) -> list[Message] | None:
        """The field's turns, or None if it is plain text."""
        value = self._values.get(name)
        role_keys = {"role", "from", self.layout.tags.get("role_tag")}
        if isinstance(value, str) and name != "messages":
            return self._turns_in_cell(name) if _STARTS_A_TURN.match(value) else None
        if isinstance(value, list) and value and not isinstance(value[0], dict) and name != "messages":
            raise wrong(self._key(name), value, "text or a list of turns")
        is_turns = isinstance(value, list) or (isinstance(value, dict) and bool(value.keys() & role_keys))
        if is_turns or (name == "messages" and value is not None):
            return read_messages(value, self._key(name), self.layout.tags)
        return None

    def _turns_in_cell(self, name: str) -> list[Message] | None:
        """Beside a plain prompt, text that looks like turns is a reply written in JSON, unless it answers it."""
        parts = [self._values.get(part) for part in ("prompt", "input", "completion", "chosen")]
        plain = [part for part in parts if part is not None and not _STARTS_A_TURN.match(str(part))]
        try:
            turns = read_messages(self._values[name], self._key(name), self.layout.tags)
        except BadRow:
            if not plain or (name in _SIDES and str(plain[0])[:20] in self._values[name]):
                raise
            return None
        answers_it = turns[0]["role"] == "assistant" or any(turn["content"] in plain for turn in turns)
        return turns if not plain or (name in _SIDES and answers_it) else None

    def _tokens(self, side: str = "") -> Tokens:
        lists = {
            name: as_list(self._values[name], self._key(name))
            for name in (f"{side}input_ids", f"{side}labels", *TOKEN_MASKS)
            if name in self._values
        }
        if not lists.get(f"{side}input_ids"):
            raise wrong(self._key(f"{side}input_ids"), None, "a list of token ids")
        return Tokens(lists.pop(f"{side}input_ids"), lists.pop(f"{side}labels", None), lists)

    def _is_raw(self, *replies: str) -> bool:
        """TRL's plain-text rows: exactly its column names, and nothing that only a conversation has."""
        if self.joins == "all":
            return (
                not self._values.keys() & {"messages", "input", "system", "history", "tools"}
                and not self.options.system_prompt
                and all(self._turns(name) is None for name in ("prompt", *replies))
            )
        return (
            self.joins == "standard"
            and not self.layout.columns.keys() & {"prompt", *replies}
            and not (self.layout.only_these or self.options.chat_template or self.options.system_prompt)
            and not self._keys.keys() & {"messages", "input", "system", "history", "tools"}
            and all(fold(self._key(name)) == name and self._turns(name) is None for name in ("prompt", *replies))
        )

    def _single(self, shape: tuple[str, ...]) -> Chat | Text | Tokens:
        values, keys = self._values, self._keys
        is_text = "text" in values and not values.keys() & {"messages", "prompt", "completion"}
        if "input_ids" in values or is_text:
            if self.options.system_prompt:
                self.notes["rows are not conversations, so system_prompt has no effect on them"] += 1
            return self._tokens() if "input_ids" in values else Text(None, self._text("text"))
        if "messages" in values:
            messages = self._turns("messages") or []
            if "completion" in values and messages and messages[-1]["role"] != "assistant":
                return self._chat(_as_context(messages) + self._reply("completion"))
            return self._chat(messages)
        if "completion" not in keys or not keys.keys() & {"prompt", "input"}:
            # The other rows tell which field this one lacks.
            needed = ("messages", "completion", "prompt", "text", "input_ids")
            lacking = next((name for name in needed if name in self.keys_seen and name not in values), None)
            raise wrong(self._key(lacking), None, "filled in") if lacking else self._unclear(shape)
        if self._is_raw("completion"):
            return Text(self._text("prompt"), self._text("completion"))
        return self._chat(self._context() + self._reply("completion"))

    def _pair(self) -> tuple[Chat | Text | Tokens, ...]:
        if "chosen_input_ids" in self._values:
            return tuple(self._tokens(f"{side}_") for side in _SIDES)
        has_prompt = bool(self._values.keys() & {"messages", "prompt", "input"})
        if self._is_raw(*_SIDES) or (not has_prompt and self._turns("chosen") is None):
            texts = [self._text(side) for side in _SIDES]
            if has_prompt:
                return tuple(Text(self._text("prompt"), text) for text in texts)
            # The space before the first differing word belongs to that word's token.
            prompt = shared_start(*texts).removesuffix(" ")
            return tuple(Text(prompt, text[len(prompt) :]) for text in texts)
        chosen, rejected = (self._chat(self._with_prompt(self._reply(side))) for side in _SIDES)
        if _spoken(chosen.messages[:-1]) != _spoken(rejected.messages[:-1]):
            self.notes["pairs differ before their last reply, which alone is scored"] += 1
        return chosen, rejected

    def _with_prompt(self, side: list[Message]) -> list[Message]:
        """One side of a pair as a whole conversation. It may already be one."""
        if side[0]["role"] in ("system", "user"):
            prompt = self._turns("prompt") or []
            return side if _spoken(side[: len(prompt)]) == _spoken(prompt) else _as_context(prompt) + side
        prompt = self._turns("messages") or []
        # A row that serves supervised tuning too ends in a reply of its own.
        if prompt and prompt[-1]["role"] == side[0]["role"] == "assistant":
            prompt.pop()
        return (_as_context(prompt) or self._context()) + side

    def _reply(self, name: str) -> list[Message]:
        return self._turns(name) or [{"role": "assistant", "content": self._text(name)}]

    def _context(self) -> list[Message]:
        if (turns := self._turns("prompt")) is not None:
            return _as_context(turns)
        messages = []
        for index, pair in enumerate(as_list(self._values.get("history"), self._key("history"))):
            place = f"{self._key('history')}[{index}]"
            if isinstance(pair, dict):
                messages += read_messages([pair], place, self.layout.tags)
            elif isinstance(pair, list | tuple) and len(pair) == 2:
                messages += [{"role": "user", "content": as_text(pair[0], place)}]
                messages += [{"role": "assistant", "content": as_text(pair[1], place)}]
            else:
                raise wrong(place, pair, "a pair of a prompt and its reply")
        inputs = {fold(self._key(name)): self._text(name) for name in _INPUTS if name in self._values}
        instruction = self._text("prompt", "" if any(inputs.values()) else None)
        # A finished prompt is often stored beside the question that it was made from.
        if inputs.get("question", "") in instruction:
            inputs.pop("question", None)
        extra = self.layout.input_separator.join(filter(None, inputs.values()))
        turn = {"role": "user", "content": self.layout.input_separator.join(filter(None, [instruction, extra]))}
        # The built-in Alpaca template shows the two under separate headings.
        return [*messages, turn | {"instruction": instruction, "input": extra} if instruction and extra else turn]

    def _chat(self, messages: list[Message]) -> Chat:
        if not any(message["role"] == "assistant" for message in messages):
            key = self._key("messages" if "messages" in self._values else "completion")
            raise BadRow(f"field {key!r} has no assistant turn, so nothing to train on. Add one or remove the row")
        system = self._text("system", "")
        if messages[0]["role"] == "system":
            if system.strip() not in messages[0]["content"]:
                self.notes["rows have both a system turn and another system field: only the turn is used"] += 1
        elif system := system or as_text(self.options.system_prompt or "", "system_prompt"):
            messages = [{"role": "system", "content": system}, *messages]
        tools = read_tools(self._values["tools"], self._key("tools")) if "tools" in self._values else []
        tools += [tool for message in messages for tool in message.pop("tools", ()) if tool not in tools]
        variables = as_structure(self._values.get("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(variables, dict):
            raise wrong("chat_template_kwargs", variables, "an object")
        return Chat(messages, tools, variables, "messages" not in self._values or "completion" in self._values)


def _as_context(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _spoken(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in messages]
