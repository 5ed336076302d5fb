"""Learn by trial what a chat template can express, and rewrite the rest of a conversation as text that it can."""

import re
from dataclasses import replace
from functools import cached_property
from itertools import product, takewhile
from typing import Any, NamedTuple

import xxhash

from shardtune.data.chat.template import ANSWERED, ASKED, PROBE, REPLY, USER, ChatTemplate, probe_calls
from shardtune.data.rows.forms import Chat
from shardtune.data.rows.messages import Message, to_json

_SYSTEM: Message = {"role": "system", "content": PROBE}
_REASONED = REPLY | {"reasoning_content": PROBE, "thinking": PROBE}
_FUNCTION, _RESULT = "Zq3function3qZ", "Zq4result4qZ"
_ABSENT = object()
_TAGGED = re.compile(r"(?s)\s*<tool_response>(.*)</tool_response>\s*")
_BETWEEN_TAGGED = re.compile(r"</tool_response>\s*<tool_response>")
TOOL_LIST = (
    "You can call these functions:\n<tools>\n{}\n</tools>\n"
    'To call one, write <tool_call>\n{{"name": NAME, "arguments": ARGUMENTS}}\n</tool_call>'
)


class _CallStyle(NamedTuple):
    """How a template wants a turn with tool calls."""

    # The `content` of such a turn when it has no text: "", None, or `_ABSENT` for no key at all.
    empty_content: Any
    # Arguments are JSON text rather than an object.
    has_text_arguments: bool
    # A call's id has nine characters, as Mistral's templates demand.
    has_short_ids: bool


class ChatRewriter:
    """Rewrites the parts of a conversation that a template would drop or refuse, and counts each change in `notes`."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template, self.notes = template, template.notes
        self._trials: dict[str, bool] = {}

    def _shows(self, trial: str, text: str, messages: list[Message], tools: list[Any] | None = None) -> bool:
        """Return whether `text` appears when the template renders `messages`.

        The answer is kept under the name `trial`.
        """
        if trial not in self._trials:
            prompt = messages[-1]["role"] != "assistant"
            self._trials[trial] = text in self.template.try_render(messages, tools, prompt)
        return self._trials[trial]

    def adapt(self, chat: Chat) -> Chat:
        """Return the conversation with its reasoning, tools and system turns in a form that the template shows."""
        messages, tools = chat.messages, chat.tools
        if any("reasoning_content" in message for message in messages):
            messages = self._adapt_reasoning(messages)
        if any("</think>" in message["content"] for message in messages) and self._doubles_think_tags:
            messages = [_reasoning_as_field(message) for message in messages]
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = self._adapt_results(self._adapt_calls(self._without_doubled_tags(messages)))
        if tools:
            messages, tools = self._adapt_tools(messages, tools)
        if any(message["role"] == "system" for message in messages):
            messages = self._adapt_system(messages)
        return replace(chat, messages=messages, tools=tools)

    def _adapt_reasoning(self, messages: list[Message]) -> list[Message]:
        if self._shows("reasoning", PROBE, [USER, _REASONED]):
            return messages
        return [turn | {"thought": turn.get("reasoning_content")} for turn in messages]

    @cached_property
    def _doubles_think_tags(self) -> bool:
        """Whether the template writes <think> tags of its own, and takes their text only from a field."""
        shown = self.template.try_render([USER, REPLY | {"content": f"<think>{PROBE}</think>{ANSWERED}"}])
        has_field = self._shows("reasoning", PROBE, [USER, _REASONED])
        return has_field and shown.partition(ASKED)[2].count("</think>") > 1

    def _adapt_tools(self, messages: list[Message], tools: list[Any]) -> tuple[list[Message], list[Any]]:
        bare = [{"type": "function", "function": {"name": _FUNCTION}}]
        if self._shows("bare tools", _FUNCTION, [USER], bare):
            return messages, tools
        if self._shows("tools", _FUNCTION, [USER], _filled_in(bare)):
            return messages, _filled_in(tools)
        self.notes["rows have a tool list, which the template cannot show: it is written into the system turn"] += 1
        listing = TOOL_LIST.format("\n".join(map(to_json, tools)))
        if messages[0]["role"] == "system":
            return [messages[0] | {"content": f"{messages[0]['content']}\n\n{listing}"}, *messages[1:]], []
        return [{"role": "system", "content": listing}, *messages], []

    def _adapt_system(self, messages: list[Message]) -> list[Message]:
        adapted: list[Message] = []
        for index, message in enumerate(messages):
            if message["role"] == "system" and not self._keeps_system(messages, index):
                self.notes["system turns have no place in the template: they are written into the user's turn"] += 1
                message = {"role": "user", "content": message["content"], "merges": True}
            _append(adapted, message, "\n\n")
        if adapted[0]["role"] == "system" and any(message["role"] == "tool" for message in adapted):
            exchange = [_SYSTEM | {"content": ASKED + PROBE}, *self._exchange]
            if not self._shows("system after result", ASKED + PROBE, exchange):
                self.notes["rows lose their system turn after a tool result, as the template does at inference"] += 1
        return adapted

    def _keeps_system(self, messages: list[Message], index: int) -> bool:
        """Return whether the template shows a system turn in this place of a conversation."""
        if index > 0:
            first = _SYSTEM | {"content": _RESULT}
            turns = [first, USER, REPLY, _SYSTEM, USER]
            return self._shows("later system", PROBE, turns) and self._shows("both systems", _RESULT, turns)
        if messages[1]["role"] == "assistant":
            return self._shows("lone system", PROBE, [_SYSTEM]) and self._shows("greeting", ANSWERED, [_SYSTEM, REPLY])
        return self._shows("system", PROBE, [_SYSTEM, USER])

    @cached_property
    def _exchange(self) -> list[Message]:
        """A trial conversation of a question, a tool call and its result."""
        turns = [USER, probe_calls(_FUNCTION), {"role": "tool", "content": _RESULT}]
        return self._adapt_calls(turns) if self._call_style else [USER, REPLY, turns[2]]

    @cached_property
    def _call_style(self) -> _CallStyle | None:
        """The first style in which the template shows a call properly, or None if it shows none."""
        for short_ids, as_text, no_content in product((False, True), (False, True), ("", None, _ABSENT)):
            style = _CallStyle(no_content, as_text, short_ids)
            shown = self.template.try_render([USER, _in_style(probe_calls(_FUNCTION), style, 0)])
            # A template that expects text prints an object as Python does, in single quotes.
            if _FUNCTION in shown and PROBE in shown and f"{{'key': '{PROBE}'}}" not in shown:
                return style
        return None

    @cached_property
    def call_ending(self) -> str:
        """The text to add after a tool call, where the template leaves out what ends it."""
        style = self._call_style
        return self.template.unwritten_call_ending(lambda call: _in_style(call, style, 0)) if style else ""

    def _adapt_calls(self, messages: list[Message]) -> list[Message]:
        style = self._call_style
        if style is None:
            if any("tool_calls" in message for message in messages):
                self.notes["rows have tool calls, which the template cannot show: they are written as text"] += 1
            return [_calls_as_text(message) if "tool_calls" in message else message for message in messages]
        if any(len(message.get("tool_calls", ())) > 1 for message in messages):
            both = [USER, _in_style(probe_calls("f", _FUNCTION), style, 0)]
            if not self._shows("parallel calls", _FUNCTION, both):
                self.notes["rows call several tools at once, which the template cannot: they call them in turn"] += 1
                messages = _one_call_a_turn(messages)
        adapted, unanswered = [], []
        for index, message in enumerate(messages):
            if "tool_calls" in message:
                if message["content"] and not self._shows_text_beside_call(style):
                    self.notes["replies lose the text beside their tool call, for which the template has no place"] += 1
                    reasoning = _reasoning_as_field(message).get("reasoning_content")
                    message = message | {"content": "", "thought": reasoning}
                message = _in_style(message, style, index)
                unanswered = [call.get("id") for call in message["tool_calls"]]
            elif message["role"] == "tool" and style.has_short_ids:
                oldest = unanswered.pop(0) if unanswered else str(index)
                message = message | {"tool_call_id": _short_id(message.get("tool_call_id") or oldest)}
            adapted.append(message)
        return adapted

    def _shows_text_beside_call(self, style: _CallStyle) -> bool:
        turns = [USER, _in_style(probe_calls(_FUNCTION) | {"content": ANSWERED}, style, 0)]
        return self._shows("text beside call", ANSWERED, turns) and self._shows("call beside text", _FUNCTION, turns)

    @cached_property
    def _tags_results(self) -> bool:
        """Whether a result gets <tool_response> tags: from the template, or from us where it shows none."""
        shown = [
            self.template.try_render(turns, prompt=True) for turns in (self._exchange, _named_results(self._exchange))
        ]
        return all("<tool_response>" in text.partition(ASKED)[2] for text in shown if _RESULT in text)

    def _without_doubled_tags(self, messages: list[Message]) -> list[Message]:
        """Strip `<tool_response>` tags from results that are about to get them again.

        Hermes writes the tags into its rows, and all the results of parallel calls into one turn.
        """
        adapted = []
        for message in messages:
            tagged = message["role"] == "tool" and _TAGGED.fullmatch(message["content"])
            if tagged and self._tags_results:
                adapted += [message | {"content": result.strip()} for result in _BETWEEN_TAGGED.split(tagged[1])]
            else:
                adapted.append(message)
        return adapted

    def _adapt_results(self, messages: list[Message]) -> list[Message]:
        if all(message["role"] != "tool" for message in messages) or self._shows("results", _RESULT, self._exchange):
            return messages
        if self._shows("named results", _RESULT, _named_results(self._exchange)):
            return _named_results(messages)
        self.notes["rows have tool results, which the template cannot show: they are written as user turns"] += 1
        adapted: list[Message] = []
        for message in messages:
            if message["role"] == "tool":
                content = f"<tool_response>\n{message['content']}\n</tool_response>"
                message = {"role": "user", "content": content, "merges": True}
            _append(adapted, message, "\n")
        return adapted


def _append(messages: list[Message], message: Message, separator: str) -> None:
    """Append a turn.

    A turn that we made the user's joins the user's turn beside it, since many templates insist on alternation.
    """
    last = messages[-1] if messages else {}
    if last.get("role") == message["role"] == "user" and (last.get("merges") or message.get("merges")):
        messages[-1] = {"role": "user", "content": last["content"] + separator + message["content"], "merges": True}
    else:
        messages.append(message)


def _reasoning_as_field(message: Message) -> Message:
    """Return a reply with the text of its think tags moved to `reasoning_content`."""
    reasoning, found, answer = message["content"].partition("</think>")
    if message["role"] != "assistant" or not found or "reasoning_content" in message:
        return message
    reasoning = reasoning.strip().removeprefix("<think>").strip()
    return message | {"content": answer.lstrip("\n"), "reasoning_content": reasoning, "thinking": reasoning}


def _named_results(messages: list[Message]) -> list[Message]:
    """Give each tool result the name of the call that it answers."""
    named: list[Message] = []
    calls: list[dict[str, Any]] = []
    for message in messages:
        calls = list(message.get("tool_calls", calls))
        if message["role"] == "tool" and calls:
            call = next((call for call in calls if call.get("id") == message.get("tool_call_id")), calls[0])
            calls.remove(call)
            message = {"name": call["function"]["name"]} | message
        named.append(message)
    return named


def _filled_in(tools: list[Any]) -> list[Any]:
    """Return the tools with an empty description and parameters where they have none, which some templates need."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    lacking = [{key: value for key, value in defaults.items() if key not in tool["function"]} for tool in tools]
    return [tool | {"function": tool["function"] | more} for tool, more in zip(tools, lacking, strict=True)]


def _short_id(identifier: str) -> str:
    """Return a call's id as nine letters or digits."""
    return (
        identifier if re.fullmatch(r"[A-Za-z0-9]{9}", identifier) else xxhash.xxh64_hexdigest(identifier.encode())[:9]
    )


def _in_style(message: Message, style: _CallStyle, turn: int) -> Message:
    """Return a turn with tool calls as the template wants it. `turn` is its index, which tells made-up ids apart."""
    calls = []
    for index, call in enumerate(message["tool_calls"]):
        function = call["function"]
        if style.has_text_arguments:
            call = call | {"function": function | {"arguments": to_json(function["arguments"])}}
        if style.has_short_ids:
            call = call | {"id": _short_id(call.get("id") or f"{turn} {index} {to_json(function)}")}
        calls.append(call)
    spelled = message | {"tool_calls": calls, "content": message["content"] or style.empty_content}
    return {key: value for key, value in spelled.items() if value is not _ABSENT}


def _calls_as_text(message: Message) -> Message:
    calls = [f"<tool_call>\n{to_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Return the conversation with each parallel call as a turn of its own, followed by its result."""
    adapted, index = [], 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if "tool_calls" not in message:
            adapted.append(message)
            continue
        results = list(takewhile(lambda turn: turn["role"] == "tool", messages[index:]))
        index += len(results)
        for call in message["tool_calls"]:
            adapted.append(message | {"tool_calls": [call]})
            message = {"role": "assistant", "content": "", "weight": message.get("weight", 1)}
            if results:
                ids = [result.get("tool_call_id") for result in results]
                adapted.append(results.pop(ids.index(call.get("id")) if call.get("id") in ids else 0))
        adapted += results
    return adapted
