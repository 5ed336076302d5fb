"""Recognise a row's form from its fields, and read it as conversations, text or tokens."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from shardtune.config.options import Options
from shardtune.data.rows.choices import shown_options
from shardtune.data.rows.columns import TOKEN_MASKS, ColumnMapping, fold
from shardtune.data.rows.fields import SIDES, Fields
from shardtune.data.rows.messages import (
    STARTS_A_TURN,
    BadRow,
    Message,
    as_flag,
    as_list,
    as_structure,
    as_text,
    check_turn_count,
    read_tools,
    shared_start,
    wrong,
)
from shardtune.data.rows.patterns import as_lines, is_empty
from shardtune.data.rows.services import plain_system
from shardtune.data.rows.survey import DatasetScan
from shardtune.data.rows.transcripts import read_transcript

# Which text prompts are joined to their replies without the template: none, those under TRL's column names, or all.
RawPrompts = Literal["never", "standard", "all"]

_INPUTS = ("input", "context", "question")
# A column `reasoning` may also say whether, or how hard, the reply's author reasoned.
_REASONING_SETTINGS = {"on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high"}


@dataclass(frozen=True)
class Chat:
    """A conversation, with the tools and the variables that the template is given."""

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
    """A row that is tokenized already."""

    input_ids: list[Any]
    labels: list[Any] | None
    masks: dict[str, list[Any]]


@dataclass(frozen=True)
class ParsedRow:
    """What a row says to train on: one item, or the chosen and the rejected one. `desirable` is KTO's label."""

    items: tuple[Chat | Text | Tokens, ...]
    desirable: bool | None = None


class NoForm(Exception):
    """The row's fields make up no form that the objective can train on."""


class FormReader:
    """Reads one row's fields as the kind of example that the objective needs."""

    def __init__(
        self,
        fields: Fields,
        layout: ColumnMapping,
        options: Options,
        notes: Counter[str],
        joins: RawPrompts,
        survey: DatasetScan,
    ) -> None:
        self.survey = survey
        self.fields, self.layout, self.options, self.notes, self.joins = fields, layout, options, notes, joins

    def records(self) -> list[ParsedRow]:
        """Return what the row trains. Raise `NoForm` if its fields make up nothing that the objective can use."""
        fields, traits = self.fields, self.options.objective_traits
        if traits.is_preference:
            self._find_pair()
        paired = fields.has_any("chosen", "chosen_input_ids")
        if traits.rows == "pairs":
            if not paired and "rejected" not in fields:
                raise NoForm
            return [ParsedRow(self._pair())]
        if traits.rows == "labelled":
            if paired and "label" not in fields:
                return [ParsedRow((item,), index == 0) for index, item in enumerate(self._pair())]
            return [ParsedRow((self._single(),), as_flag(fields.take("label"), fields.key("label")))]
        if paired and "completion" not in fields:
            self.notes["rows are preference pairs, of which only the chosen reply is trained (see --objective)"] += 1
            return [ParsedRow(self._pair()[:1])]
        return [ParsedRow((self._single(),))]

    def _find_pair(self) -> None:
        """Fill `chosen` and `rejected` from LLaMA-Factory's list of two answers, or from ms-swift's rejected reply."""
        fields = self.fields
        answers = fields.values.get("completion")
        has_its_own = "chosen" in fields.columns or (
            self.options.objective_traits.rows == "labelled" and "label" in fields
        )
        if isinstance(answers, list) and [type(answer) for answer in answers] == [str, str]:
            fields.values["chosen"], fields.values["rejected"] = fields.take("completion")
        elif "rejected" in fields and not has_its_own and fields.has_any("completion", "messages"):
            fields.values["chosen"] = fields.take("completion" if "completion" in fields else "messages")
        else:
            return
        fields.values.pop("completion", None)

    def _tokens(self, side: str = "") -> Tokens:
        fields = self.fields
        lists = {
            name: as_list(fields.take(name), fields.key(name))
            for name in (f"{side}input_ids", f"{side}labels", *TOKEN_MASKS)
            if name in fields
        }
        if not lists.get(f"{side}input_ids"):
            raise wrong(fields.key(f"{side}input_ids"), None, "a list of token ids")
        return Tokens(lists.pop(f"{side}input_ids"), lists.pop(f"{side}labels", None), lists)

    def _is_raw(self, *replies: str) -> bool:
        """Return whether a prompt and its replies are text, to be joined as they are."""
        fields, names = self.fields, ("prompt", *replies)
        if self.joins == "never" or self.options.system_prompt:
            return False
        if self.joins == "all":
            is_plain = "messages" not in fields and all(
                is_empty(fields.values.get(name)) for name in ("system", "history", "tools")
            )
        else:
            # TRL's plain-text rows: exactly its column names, and nothing that only a conversation has.
            is_plain = (
                not (self.layout.columns.keys() & set(names) or self.layout.only_these)
                and not fields.columns.keys() & {"messages", "input", "system", "history", "tools"}
                and all(fold(fields.key(name)) == name for name in names)
            )
        return is_plain and all(fields.turns(name) is None for name in names)

    def _single(self) -> Chat | Text | Tokens:
        """Return the row as one conversation, text or list of tokens."""
        fields = self.fields
        is_text = "text" in fields and not fields.has_any("messages", "prompt", "completion")
        if "input_ids" in fields or is_text:
            if self.options.system_prompt:
                self.notes["rows are not conversations, so system_prompt has no effect on them"] += 1
            return self._tokens() if "input_ids" in fields else Text(None, fields.text("text"))
        if "messages" in fields:
            value = fields.values["messages"]
            if fold(fields.key("messages")) == "contents" and isinstance(value, str) and not STARTS_A_TURN.match(value):
                raise NoForm
            messages = fields.turns("messages") or []
            if "completion" in fields and messages and messages[-1]["role"] != "assistant":
                messages = _as_context(messages) + self._reply("completion")
            return self._chat(self._with_reasoning(messages))
        if "completion" not in fields.columns or not fields.columns.keys() & {"prompt", "input"}:
            raise NoForm
        if self._is_raw("completion"):
            reply = self._with_reasoning(self._reply("completion"))[0]
            thought = f"<think>\n{reply['thinking'].strip()}\n</think>\n\n" if "thinking" in reply else ""
            return Text(self._question()["content"], thought + reply["content"])
        turns = self._transcript("completion") or self._context() + self._reply("completion")
        return self._chat(self._with_reasoning(turns))

    def _pair(self) -> tuple[Chat | Text | Tokens, ...]:
        """Return the row's chosen and rejected side, each with its prompt."""
        fields = self.fields
        if "chosen_input_ids" in fields:
            return tuple(self._tokens(f"{side}_") for side in SIDES)
        has_prompt = fields.has_any("messages", "prompt", "input")
        is_raw = self._is_raw(*SIDES)
        if is_raw and has_prompt:
            return tuple(Text(self._question()["content"], fields.text(side)) for side in SIDES)
        sides = [None if is_raw else self._transcript(side) for side in SIDES]
        if not has_prompt and not all(sides) and fields.turns("chosen") is None:
            return self._continuations()
        chosen, rejected = (
            self._chat(turns or self._with_prompt(self._reply(side))) for side, turns in zip(SIDES, sides, strict=True)
        )
        if _spoken(chosen.messages[:-1]) != _spoken(rejected.messages[:-1]):
            self.notes["pairs differ before their last reply, which alone is scored"] += 1
        return chosen, rejected

    def _continuations(self) -> tuple[Text, ...]:
        """Return two texts whose prompt is the start that they share."""
        if self.joins == "never":
            self.notes["pairs have neither a prompt nor turns, so they are scored as text, without the template"] += 1
        texts = [self.fields.text(side) for side in SIDES]
        # The space before the first differing word belongs to that word's token.
        prompt = shared_start(*texts).removesuffix(" ")
        return tuple(Text(prompt, text[len(prompt) :]) for text in texts)

    def _transcript(self, reply: str) -> list[Message] | None:
        """Return the turns of a prompt and reply that are written as "Human: ... Assistant: ..."."""
        fields = self.fields
        prompt, text = fields.values.get("prompt", ""), fields.values.get(reply)
        if self.options.text_prompts == "raw" or not (isinstance(prompt, str) and isinstance(text, str)):
            return None
        if fields.has_any("messages", "history", "passage", "options", *_INPUTS):
            return None
        # A reply may repeat its prompt.
        turns = read_transcript(fields.text("prompt", ""), fields.text(reply).removeprefix(prompt))
        if turns and prompt:
            return _as_context(turns[:-1]) + turns[-1:]
        return turns

    def _with_prompt(self, side: list[Message]) -> list[Message]:
        """Return one side of a pair as a whole conversation. It may already be one."""
        if side[0]["role"] in ("system", "user"):
            prompt = self.fields.turns("prompt") or []
            return side if _spoken(side[: len(prompt)]) == _spoken(prompt) else _as_context(prompt) + side
        prompt = self.fields.turns("messages") or []
        # A row that serves supervised tuning too ends in a reply of its own.
        if prompt and prompt[-1]["role"] == side[0]["role"] == "assistant":
            prompt.pop()
        return (_as_context(prompt) or self._context()) + side

    def _reply(self, name: str) -> list[Message]:
        return self.fields.turns(name) or [{"role": "assistant", "content": self.fields.text(name)}]

    def _with_reasoning(self, turns: list[Message]) -> list[Message]:
        """Give the last reply the row's reasoning, unless it has its own."""
        value = self.fields.values.get("reasoning")
        if is_empty(value) or not isinstance(value, str | list) or not turns or turns[-1]["role"] != "assistant":
            return turns
        reply, reasoning = turns[-1], as_lines(value, self.fields.key("reasoning"))
        if reasoning.lower() in _REASONING_SETTINGS or "reasoning_content" in reply or "</think>" in reply["content"]:
            return turns
        self.fields.take("reasoning")
        if reasoning.strip() in reply["content"]:
            return turns
        if tagged := re.fullmatch(r"(?s)\s*<think>(.*)</think>\s*", reasoning):
            reasoning = tagged[1].strip()
        return [*turns[:-1], reply | {"reasoning_content": reasoning, "thinking": reasoning}]

    def _context(self) -> list[Message]:
        """Return the turns before the reply: the row's history, and then its question."""
        fields = self.fields
        if (turns := fields.turns("prompt")) is not None:
            return _as_context(turns)
        messages = []
        for index, pair in enumerate(as_list(fields.take("history"), fields.key("history"))):
            place = f"{fields.key('history')}[{index}]"
            if isinstance(pair, dict):
                messages += fields.read_turns([pair], place)
            elif isinstance(pair, list | tuple) and len(pair) == 2:
                messages += [{"role": "user", "content": as_text(pair[0], place)}]
                messages += [{"role": "assistant", "content": as_text(pair[1], place)}]
            else:
                raise wrong(place, pair, "a pair of a prompt and its reply")
        check_turn_count(len(messages) + 2, fields.key("history"))
        return [*messages, self._question()]

    def _question(self) -> Message:
        """Return the user's turn: the instruction, then its inputs, its passage and its options."""
        fields, separator = self.fields, self.layout.input_separator
        inputs = {fold(fields.key(name)): fields.text(name) for name in _INPUTS if name in fields}
        fields.has_text_prompt = True
        instruction = fields.text("prompt", "" if any(inputs.values()) else None)
        # A finished prompt is often stored beside the parts that it was made from.
        if inputs.get("question", "") in instruction:
            inputs.pop("question", None)
        parts = list(inputs.values())
        given = separator.join([instruction, *parts])
        if "passage" in fields and (passage := as_lines(fields.take("passage"), fields.key("passage"))) not in given:
            parts.append(passage)
        if "options" in fields:
            parts.append(shown_options(fields, given, self.layout, lambda: self.survey.first_options))
        extra = separator.join(filter(None, parts))
        turn = {"role": "user", "content": separator.join(filter(None, [instruction, extra]))}
        # The built-in Alpaca template shows the two under separate headings.
        return turn | {"instruction": instruction, "input": extra} if instruction and extra else turn

    def _chat(self, messages: list[Message]) -> Chat:
        """Return the turns as a conversation, with the row's system prompt, tools and template variables."""
        fields = self.fields
        key = fields.key("messages" if "messages" in fields else "chosen" if "chosen" in fields else "completion")
        if not any(message["role"] == "assistant" for message in messages):
            raise BadRow(f"field {key!r} has no assistant turn, so nothing to train on. Add one or remove the row")
        if messages[-1]["role"] != "assistant" and self.options.train_on in ("replies", "last_reply"):
            self.notes["rows have turns after their last reply, which are left out"] += 1
        system = as_text(plain_system(fields.take("system", "")), fields.key("system"))
        if messages[0]["role"] == "system":
            if system.strip() not in messages[0]["content"]:
                is_named = "system" in self.layout.columns and not self.layout.only_these
                if is_named and self.options.other_columns == "infer":
                    messages = [messages[0] | {"content": f"{messages[0]['content']}\n\n{system}"}, *messages[1:]]
                else:
                    self.notes["rows have both a system turn and another system field: only the turn is used"] += 1
        elif system := system or as_text(self.options.system_prompt or "", "system_prompt"):
            messages = [{"role": "system", "content": system}, *messages]
        tools = read_tools(fields.take("tools"), fields.key("tools"))
        tools += [tool for message in messages for tool in message.pop("tools", ()) if tool not in tools]
        if messages[0]["role"] == "system" and tools:
            tools = [tool for tool in tools if not _describes(messages[0]["content"], tool)]
        variables = as_structure(fields.take("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(variables, dict):
            raise wrong("chat_template_kwargs", variables, "an object")
        return Chat(messages, tools, variables, "messages" not in fields or "completion" in fields)


def _describes(system: str, tool: dict[str, Any]) -> bool:
    """Return whether the system turn spells out the tool's signature, as that of a Hermes row does."""
    name = rf"""["']name["']\s*:\s*["']{re.escape(tool["function"]["name"])}["']"""
    return bool(re.search(r"""<tools>|["']description["']\s*:""", system) and re.search(name, system))


def _as_context(messages: list[Message]) -> list[Message]:
    """Return the turns with their replies marked as not trained."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _spoken(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in messages]
