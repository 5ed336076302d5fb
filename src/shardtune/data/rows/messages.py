"""Turns and tools in any of their spellings, checked and brought to the form that chat templates read."""

import ast
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from shardtune.data.reading.readers import TOO_DEEP, too_deep
from shardtune.data.rows.services import part_type, plain_tools, plain_turns, with_roles

Message = dict[str, Any]
# What a set of columns would do, and those columns.
Suggestions = list[tuple[str, dict[str, str]]]

MAX_TURNS = 2000
ROLES = {
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot", "chatgpt", "chatbot"], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], "function_call"),
}
# A list of turns or a lone reply, as a table holds it: in JSON, or as Python prints it.
STARTS_A_TURN = re.compile(
    r"""\s*(\[\s*\{\s*["'](role|from|content|value|parts)["']\s*:"""
    r"""|\{\s*["'](role|from)["']\s*:\s*["'](assistant|gpt)["'])"""
)
# How trainers mark a turn, each with the value that means "train on it".
_TRAINED_IF = {
    **dict.fromkeys(["weight", "train", "training", "trainable", "learn"], True),
    **dict.fromkeys(["loss", "loss_mask", "step_loss_mask", "loss_scale", "loss_weight"], True),
    "masked": False,
}
# Rarer marks, which `other_columns: infer` follows.
_INFERRED_MARKS = {
    **dict.fromkeys(["label", "desirable", "compute_loss", "calculate_loss", "use_loss", "is_trainable"], True),
    **dict.fromkeys(["ignore", "ignored", "ignore_loss", "skip_loss", "no_loss", "mask_loss", "is_masked"], False),
}
# Spans of characters, and a word that trainers use in both senses.
_OTHER_MASKS = ("train_detail", "training_detail", "mask")
MASK_KEYS = {*_TRAINED_IF, *_OTHER_MASKS}
# A quoted text, or what NumPy prints unlike Python: a space for a comma, and `array(..., dtype=...)`.
_NUMPY_PIECE = re.compile(
    r"""(?s)(?P<text>'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)"""
    r"""|(?P<gap>(?<=['"\]})\w.])\s+(?=['"\[{\w-]))|\barray(?=\()|,\s*dtype=[\w'<>]+"""
)
_TURN_KEYS = {
    *("content", "name", "tool_call_id", "tool_calls", "function_call", "tools", "functions"),
    *("reasoning_content", "thinking", "reasoning", *MASK_KEYS),
}
_TRUTH = {
    **dict.fromkeys(["true", "t", "1", "1.0", "+1", "yes", "y", "desirable", "good"], True),
    **dict.fromkeys(["chosen", "accepted", "preferred", "correct", "thumbs_up", "like", "positive", "pos"], True),
    **dict.fromkeys(["rejected", "non_preferred", "incorrect", "wrong", "thumbs_down", "dislike"], False),
    **dict.fromkeys(["negative", "neg"], False),
    **dict.fromkeys(["false", "f", "0", "0.0", "-1", "-1.0", "no", "n", "undesirable", "bad"], False),
}


class BadRow(Exception):
    """What is wrong with a row. The caller adds the file and the row's place."""


class Unclear(BadRow):
    """A row that `--columns` may make clear. `otherwise` is said if none of the ways reads it."""

    def __init__(self, problem: str, ways: Suggestions, otherwise: str = "") -> None:
        super().__init__(problem)
        self.ways, self.otherwise = ways, otherwise


def wrong(field: str, value: Any, wanted: str) -> BadRow:
    """Return the error for a field whose value is not what is `wanted`."""
    found = "missing or empty" if value is None else f"{value!r:.80}"
    return BadRow(f"field {field!r} is {found}, but must be {wanted}")


def as_text(value: Any, field: str) -> str:
    """Return a string, a number or a boolean as text. Raise `BadRow` for anything else, or for invalid Unicode."""
    if not isinstance(value, str):
        if value is None or isinstance(value, dict | list | bytes) or value != value:
            raise wrong(field, None if value != value else value, "text")
        return json.dumps(value) if isinstance(value, bool) else str(value)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            near = value[max(0, error.start - 20) : error.end + 20]
            raise BadRow(f"field {field!r} is not valid Unicode near {near!r}. Save the file as UTF-8") from None
    return value


def read_flag(value: Any) -> bool | None:
    """Return the truth value that a label such as 1, "yes" or "rejected" stands for, or None."""
    text = str(float(value) if isinstance(value, float) else value).strip().lower()
    return _TRUTH.get(re.sub(r"(?<=[a-z])[ -]", "_", text))


def as_flag(value: Any, field: str) -> bool:
    """Return a label's truth value, or raise `BadRow`."""
    flag = read_flag(value)
    if flag is None:
        raise wrong(field, value, "true or false (1 or 0)")
    return flag


def _parse(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except ValueError as error:
        # pandas writes a list into a table as Python or NumPy prints it.
        literal = _NUMPY_PIECE.sub(lambda piece: piece["text"] or ("," if piece["gap"] else ""), text)
        try:
            return json.loads(json.dumps(ast.literal_eval(literal)))
        except (SyntaxError, ValueError, TypeError, MemoryError):
            raise error from None


def as_structure(value: Any, field: str) -> Any:
    """Return the value, parsed if it is text. Lists and objects may be given as JSON, and in a table must be."""
    if not isinstance(value, str):
        return value
    try:
        parsed = _parse(as_text(value, field).strip() or "null")
        if not too_deep(parsed):
            return parsed
    except RecursionError:
        pass
    except ValueError as error:
        advice = ". Save the table as JSON Lines or Parquet" if value.startswith("[{'") else ""
        raise BadRow(f"field {field!r} is not valid JSON ({error}): {value!r:.80}{advice}") from None
    raise BadRow(f"field {field!r} is {TOO_DEEP}")


def as_list(value: Any, field: str) -> list[Any]:
    """Return a field as a list. Nothing gives an empty one, and a lone object a list of one."""
    value = as_structure(value, field)
    if value is None or isinstance(value, dict):
        return [value] if value else []
    if not isinstance(value, list | tuple):
        raise wrong(field, value, "a list")
    return list(value)


def shared_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def read_tools(value: Any, field: str) -> list[dict[str, Any]]:
    """Return a tool list in any service's spelling as OpenAI's: `{"type": "function", "function": {...}}` each."""
    tools = []
    entries = [as_structure(item, f"{field}[{index}]") for index, item in enumerate(as_list(value, field))]
    for index, tool in enumerate(tool for entry in entries for tool in plain_tools(entry)):
        if not isinstance(tool, dict):
            raise wrong(f"{field}[{index}]", tool, "an object that describes a function")
        if "function" not in tool:
            tool = {"type": "function", "function": {k: v for k, v in tool.items() if (k, v) != ("type", "function")}}
        function = _named(tool["function"], f"{field}[{index}]")
        if isinstance(function.get("parameters"), str):
            function = function | {"parameters": as_structure(function["parameters"], f"{field}[{index}].parameters")}
        tools.append(tool | {"function": function})
    return tools


def _named(function: Any, field: str) -> dict[str, Any]:
    function = as_structure(function, field)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise wrong(field, function, "an object with the function's `name`")
    return function


def _read_calls(value: Any, field: str) -> list[dict[str, Any]]:
    calls = []
    for index, item in enumerate(as_list(value, field)):
        place = f"{field}[{index}]"
        item = as_structure(item, place)
        function = _named(item.get("function") or item if isinstance(item, dict) else item, place)
        arguments = as_structure(function.get("arguments", function.get("parameters")), f"{place}.arguments")
        if not isinstance(arguments, dict | None):
            raise wrong(f"{place}.arguments", arguments, "an object")
        call = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
        calls.append(call if item.get("id") is None else {"id": str(item["id"])} | call)
    return calls


def _join_parts(parts: list[Any], field: str) -> str:
    texts = []
    for index, part in enumerate(parts):
        if isinstance(part, dict):
            if (kind := part_type(part)) != "text":
                raise BadRow(f"field '{field}[{index}]' is of type {kind!r}. Only text can be trained")
            part = part.get("text", part.get("content", part.get("value")))
        texts.append(as_text(part, f"{field}[{index}]"))
    return "".join(texts)


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _marks(holder: Any, field: str) -> set[bool]:
    """Return whether a turn, a call or a part of a turn says that it is to be trained."""
    if not isinstance(holder, dict):
        return set()
    for key in _OTHER_MASKS:
        if holder.get(key) not in (None, []):
            raise BadRow(f"field '{field}.{key}' cannot be followed. Mark whole turns with `weight`, as 1 or 0")
    given = [key for key in holder if key in _TRAINED_IF and holder[key] is not None]
    return {all(as_flag(holder[key], f"{field}.{key}") == _TRAINED_IF[key] for key in given)} if given else set()


def _with_inferred_marks(turn: Any) -> Any:
    """Return the turn with its rarer marks as a `weight`.

    A `label` that is a number or a mood may be a class, and stays.
    """
    if not isinstance(turn, dict) or _INFERRED_MARKS.keys().isdisjoint(turn):
        return turn
    flags = {key: read_flag(turn[key]) for key in turn.keys() & _INFERRED_MARKS.keys()}
    if "label" in flags and re.match(r"(?i)[-+\d]|pos|neg", str(turn["label"])):
        del flags["label"]
    marks = {key: flag == _INFERRED_MARKS[key] for key, flag in flags.items() if flag is not None}
    rest = {key: value for key, value in turn.items() if key not in marks}
    return rest if all(marks.values()) else rest | {"weight": 0}


def _weight(marks: set[bool], field: str) -> dict[str, int]:
    if len(marks) > 1:
        raise BadRow(f"field {field!r} is marked as trained in part, but a reply is trained whole. Mark it all alike")
    return {"weight": int(True in marks)} if marks else {}


def _read_message(turn: Any, field: str, tags: Mapping[str, str], unread: dict[str, Any]) -> Message:
    """Return one turn as templates read it. One that is nothing but calls keeps the role `function_call`."""
    if not isinstance(turn, dict):
        raise wrong(field, turn, "an object with `role` and `content`")
    other_role_key = "from" if "from" in turn else "author" if "author" in turn else "role"
    role_key = tags.get("role_tag") or (other_role_key if turn.get("role") is None else "role")
    content_key = tags.get("content_tag") or ("value" if turn.get("content") is None and "value" in turn else "content")
    given, content = turn.get(role_key), turn.get(content_key)
    role = tags.get(f"role:{given}") or ROLES.get(str(given).strip().lower())
    if role is None:
        raise wrong(f"{field}.{role_key}", given, "system, user, assistant or tool (or human, gpt, observation)")
    place = f"{field}.{content_key}"
    if len(turn) == 2 and type(content) is str and role != "function_call":
        return {"role": role, "content": as_text(content, place)}

    message: Message = {"role": role}
    if role == "function_call":
        listed, content = as_list(content, place), None
    else:
        listed = as_list(turn.get("tool_calls") or turn.get("function_call") or None, f"{field}.tool_calls")
    if calls := _read_calls(listed, place if role == "function_call" else f"{field}.tool_calls"):
        message["tool_calls"] = calls
    parts = content if isinstance(content, list) and role != "tool" else []
    if role in ("assistant", "function_call"):
        marks = _marks(turn, field)
        # The turn's own mark can only take its parts out of training.
        inner = {mark for holder in (*listed, *parts) for mark in _marks(holder, field)}
        message |= _weight(marks if False in marks else inner or marks, field)
    if role == "tool" and isinstance(content, dict | list) and not (content and _is_parts(content)):
        content = to_json(content)
    elif isinstance(content, list):
        content = _join_parts(content, place)
    message["content"] = "" if content is None and calls else as_text(content, place)
    if reasoning := turn.get("reasoning_content") or turn.get("thinking") or turn.get("reasoning"):
        message["reasoning_content"] = message["thinking"] = as_text(reasoning, f"{field}.reasoning_content")
    for key in ("name", "tool_call_id"):
        if turn.get(key) is not None:
            message[key] = as_text(turn[key], f"{field}.{key}")
    if role == "system" and (tools := turn.get("tools") or turn.get("functions")):
        message["tools"] = read_tools(tools, f"{field}.tools")
    for key in turn.keys() - _TURN_KEYS - {role_key, content_key}:
        if turn[key] not in (None, "", [], {}):
            unread[key] = turn[key]
    return message


def check_turn_count(count: int, field: str) -> None:
    if count > MAX_TURNS:
        raise BadRow(f"field {field!r} has {count:,} turns, over the limit of {MAX_TURNS:,}. Split it")


def read_messages(
    value: Any, field: str, tags: Mapping[str, str], unread: dict[str, Any], infers_marks: bool = False
) -> list[Message]:
    """Return a field's turns, checked and as chat templates read them.

    `tags` may hold `role_tag` and `content_tag`, the names of a turn's keys, and `role:NAME` for other roles.

    Keys of a turn that mean nothing here are added to `unread`.
    """
    turns = as_list(value, field)
    check_turn_count(len(turns), field)
    messages: list[Message] = []
    for index, given in enumerate(with_roles(turns)):
        place = f"{field}[{index}]"
        for turn in plain_turns(_with_inferred_marks(given) if infers_marks else given):
            message = _read_message(turn, place, tags, unread)
            if message["role"] == "function_call":
                message["role"] = "assistant"
                if messages and messages[-1]["role"] == "assistant":
                    message = _with_calls(messages.pop(), message, place)
            messages.append(message)
    return messages


def _with_calls(reply: Message, more: Message, field: str) -> Message:
    """Return a reply with the calls of the turn after it.

    ms-swift gives each call a turn of its own, but the model writes them in one reply, with one stop.
    """
    marks = {bool(turn["weight"]) for turn in (reply, more) if "weight" in turn}
    calls = [*reply.get("tool_calls", ()), *more["tool_calls"]]
    return more | reply | {"tool_calls": calls} | _weight(marks, field)
