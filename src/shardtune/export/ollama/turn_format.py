"""A prompt as a table of the text between its parts, learned by rendering conversations that hold only marks.

A part is a turn's text or one tool call. Ollama cannot run Jinja, but its templates can look such a table up.
"""

import json
import re
from dataclasses import dataclass, field
from datetime import datetime
from itertools import product
from typing import Any, NamedTuple

from shardtune.data.chat.prompts import Prompts
from shardtune.data.rows.messages import Message

# What stands in the table for the request's own values. The last two belong to the part before.
SYSTEM, TOOLS, ARGUMENTS, CALL_ID = "ZqSystemqZ", "ZqToolsqZ", "ZqArgumentsqZ", "ZqCallIdqZ"
_MARK = re.compile(r"Zq\d\d")

_CHATS = {
    "conversations": ["user", "user assistant user", "user assistant user assistant user"],
    "a conversation that the assistant opens": ["assistant user", "assistant user assistant user"],
    "a system turn after the first": ["user assistant system user", "user assistant system user assistant user"],
}
_TOOL_CHATS = {
    "tools": [*_CHATS["conversations"], "user call tool", "user call tool assistant user", "user call tool call tool"],
    "tools in a later turn": ["user assistant user call tool", "user call tool assistant user call tool"],
    "text beside a tool call": ["user assistant call tool", "user assistant call tool assistant user"],
    "parallel tool calls": ["user call call tool tool", "user call call tool tool assistant user"],
    "a user's turn after a tool result": ["user call tool user", "user call tool user assistant user"],
    "tools in a conversation that the assistant opens": ["assistant user", "assistant user call tool"],
}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "b"}}, "required": ["a"]}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "c", "parameters": _PARAMETERS}}
    for name in ("Zq98tool", "Zq99tool")
]
_PADDED = ' a "b"\n'
_STYLES = {
    "plain": _PADDED,
    "trimmed": _PADDED.strip(),
    "left-trimmed": _PADDED.lstrip(),
    "escaped": json.dumps(_PADDED)[1:-1],
}


class Seam(NamedTuple):
    """Where a text stands. `place` is the next part's turn: the last, the last user's, after that one or before it."""

    next: str
    previous: str
    has_tools: bool
    has_system: bool
    place: str
    first: str


@dataclass
class TurnFormat:
    """A chat template as data: the text at each seam, and how each role's content is written."""

    texts: dict[Seam, str] = field(default_factory=dict)
    # For each role, what happens to its content: `plain`, `trimmed`, `left-trimmed` or `escaped`.
    styles: dict[str, str] = field(default_factory=dict)
    system_style_with_tools: str = "plain"
    drops_earlier_reasoning: bool = False
    tool_separator: str = ""
    tool_indent: int | None = None
    # What a reply writes before a call's name.
    call_opening: str = ""
    # The prompts that the table gets wrong.
    limits: list[str] = field(default_factory=list)
    tool_limits: list[str] = field(default_factory=list)

    @property
    def has_tools(self) -> bool:
        return any(seam.has_tools for seam in self.texts)


def learn_format(prompts: Prompts) -> TurnFormat:
    """Render sample conversations and return the table that they show. `prompts` must have no system prompt."""
    learned = TurnFormat()
    learned.limits += [name for name, chats in _CHATS.items() if not _learn(learned, prompts, chats, None)]
    listing = _tool_listing(learned, prompts)
    if listing and _learn(learned, prompts, _TOOL_CHATS["tools"], listing):
        failed = [name for name, chats in _TOOL_CHATS.items() if not _learn(learned, prompts, chats, listing)]
        learned.tool_limits += failed
        asked = prompts.try_text(_messages(["user"]), _TOOLS)
        called = prompts.try_text(_messages(["user", "call", "tool"]), _TOOLS)
        learned.call_opening = called.removeprefix(asked).partition(_text(1))[0] if called.startswith(asked) else ""
    else:
        learned.tool_limits.append("tools")
    _learn_styles(learned, prompts)
    on_another_day = Prompts(prompts.tokenizer, None, datetime(2001, 2, 3))
    if on_another_day.try_text(_messages(["user"])) != prompts.try_text(_messages(["user"])):
        learned.limits.append("any day but today, since the template prints the date")
    return learned


def _text(index: int) -> str:
    return f"Zq{index:02}textqZ"


def _call_id(index: int) -> str:
    """Return the mark for a call's id. It has nine characters, as Mistral's templates demand."""
    return f"Zq{index:02}idxqZ"


def _arguments(index: int) -> dict[str, Any]:
    return {"a": f"Zq{index:02}valueqZ", "b": [1, 2]}


def _messages(parts: list[str], has_system: bool = False) -> list[Message]:
    """Return a conversation of these parts, in which each text is a mark with its index."""
    messages: list[Message] = [{"role": "system", "content": SYSTEM}] * has_system
    unanswered = []
    for index, part in enumerate(parts):
        if part == "call":
            if messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            function = {"name": _text(index), "arguments": _arguments(index)}
            call = {"type": "function", "id": _call_id(index), "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
            unanswered.append(call["id"])
        else:
            messages.append({"role": part, "content": _text(index)})
            messages[-1] |= {"tool_call_id": unanswered.pop(0)} if part == "tool" else {}
    return messages


def _learn(learned: TurnFormat, prompts: Prompts, chats: list[str], listing: str | None) -> bool:
    """Add the seams of these conversations, unless one of them does not fit the table. `listing` turns tools on."""
    texts = dict(learned.texts)
    for chat, has_system in product(chats, (False, True)):
        parts = chat.split()
        if not (rest := prompts.try_text(_messages(parts, has_system), _TOOLS if listing else None)):
            continue
        rest = rest.replace(listing, TOOLS) if listing else rest
        calls = [index for index, part in enumerate(parts) if part == "call"]
        results = [index for index, part in enumerate(parts) if part == "tool"]
        call_of = dict(zip([*calls, *results], calls * 2, strict=True))
        for index, (previous, part) in enumerate(zip(["start", *parts], [*parts, "end"], strict=True)):
            text, found, rest = rest.partition(_text(index))
            if index - 1 in call_of:
                text = text.replace(json.dumps(_arguments(index - 1)), ARGUMENTS)
                text = text.replace(_call_id(call_of[index - 1]), CALL_ID)
            seam = Seam(part, previous, bool(listing), has_system, _place(parts, index), parts[0])
            is_part_in_place = not found if part == "end" else bool(found)
            # The text before a part must hold no other part, and be the same wherever this seam occurs.
            if not is_part_in_place or _MARK.search(text) or texts.setdefault(seam, text) != text:
                return False
    learned.texts = texts
    return True


def _place(parts: list[str], index: int) -> str:
    """Return the `Seam.place` of the part at `index`."""
    if index >= len(parts) - 1:
        return "last"
    return "earlier" if "user" in parts[index + 1 :] else "question" if parts[index] == "user" else "answer"


def _tool_listing(learned: TurnFormat, prompts: Prompts) -> str | None:
    """Return the text of the whole list, if the template writes each tool as JSON."""
    text = prompts.try_text(_messages(["user"]), _TOOLS)
    for indent in (None, 2, 4):
        first, second = (re.escape(json.dumps(tool, indent=indent)) for tool in _TOOLS)
        if match := re.search(f"{first}(.*){second}", text, re.DOTALL):
            learned.tool_indent, learned.tool_separator = indent, match.group(1)
            return match.group()
    return None


def _learn_styles(learned: TurnFormat, prompts: Prompts) -> None:
    """Find out what the template does to white space, quotes and earlier reasoning in each role's content."""

    def becomes(chat: str, mark: str, content: str, shown: str, tools: list[Any] | None = None) -> bool:
        messages = _messages(chat.split(), has_system=True)
        changed = [turn | {"content": content} if turn["content"] == mark else turn for turn in messages]
        return prompts.try_text(changed, tools) == prompts.try_text(messages, tools).replace(mark, shown)

    def style(role: str, chat: str, mark: str, tools: list[Any] | None = None) -> str:
        for name, shown in _STYLES.items():
            if becomes(chat, mark, _PADDED, shown, tools):
                return name
        (learned.tool_limits if tools else learned.limits).append(f"white space around {role} turns")
        return "plain"

    learned.styles = {
        "user": style("user", "user assistant user", _text(2)),
        "assistant": style("assistant", "user assistant user", _text(1)),
        "system": style("system", "user", SYSTEM),
    }
    if learned.has_tools:
        learned.styles["tool"] = style("tool", "user call tool", _text(2), _TOOLS)
        learned.system_style_with_tools = style("system", "user", SYSTEM, _TOOLS)
        if style("user", "user call tool user", _text(3), _TOOLS) != learned.styles["user"]:
            learned.tool_limits.append("white space between a tool result and a user's turn")
    # Training joins to a user's turn what the template has no place for.
    if not becomes("user", _text(0), _PADDED, _STYLES[learned.styles["user"]]):
        learned.limits.append("white space between a system turn and a user's turn")
    reasoned = "<think>\na\n</think>\n\nb"
    if not becomes("user assistant user", _text(1), reasoned, reasoned):
        learned.drops_earlier_reasoning = becomes("user assistant user", _text(1), reasoned, "b")
        learned.limits += [] if learned.drops_earlier_reasoning else ["earlier replies that hold reasoning"]
