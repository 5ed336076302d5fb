"""The tuning files of OpenAI, Vertex, Bedrock and Anthropic, rewritten in the keys of OpenAI's chat rows.

Nothing is checked here. What is not understood stays in place, and messages.py refuses it with its field.
"""

import json
from typing import Any

_CALLS = ("functionCall", "function_call", "toolUse")
_RESULTS = ("functionResponse", "function_response", "toolResult")
# How a service is to choose among the tools, which the model is never shown.
_TOOL_SETTINGS = {"functionCallingConfig", "function_calling_config", "retrievalConfig", "toolChoice"}
_TEXT_TYPES = ("text", "input_text", "output_text")


def _first(holder: Any, *keys: str) -> Any:
    """Return the value under the first of the keys that has one. Arrow and pandas fill the others with nulls."""
    if not isinstance(holder, dict):
        return None
    return next((holder[key] for key in keys if holder.get(key) is not None), None)


def _without(holder: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in holder.items() if key not in keys}


def _objects(value: Any) -> list[dict[str, Any]]:
    return value if isinstance(value, list) and all(isinstance(item, dict) for item in value) else []


def plain_row(row: dict[str, Any]) -> dict[str, Any]:
    """Return a preference row of a service, with its prompt, its chosen and its rejected reply as columns."""
    if "preferred_output" in row and isinstance(row.get("input"), dict):
        return row["input"] | _without(row, "input")
    if "contents" in row and len(scored := _objects(row.get("completions"))) == 2:
        by_score = {str(one.get("score")).removesuffix(".0"): one.get("completion") for one in scored}
        if by_score.keys() == {"0", "1"}:
            return _without(row, "completions") | {"chosen": by_score["1"], "rejected": by_score["0"]}
    turns = row.get("messages")
    if isinstance(turns, list) and turns and len(candidates := _objects(_first(turns[-1], "candidates"))) == 2:
        by_label = {
            str(one.get("preferenceLabel")).lower().replace("_", "-"): _without(one, "preferenceLabel")
            for one in candidates
        }
        if by_label.keys() == {"preferred", "non-preferred"}:
            chosen, rejected = ({"role": "assistant"} | by_label[label] for label in ("preferred", "non-preferred"))
            return row | {"messages": turns[:-1], "chosen": chosen, "rejected": rejected}
    return row


def plain_system(system: Any) -> Any:
    """Return the text of a system prompt that is given as blocks."""
    blocks = _objects(_first(system, "parts") or system)
    texts = [block.get("text") for block in blocks if "cachePoint" not in block]
    return "\n".join(map(str, texts)) if texts and all(isinstance(text, str) for text in texts) else system


def plain_tools(tool: Any) -> list[Any]:
    """Return the functions that one entry of a tool list describes."""
    if isinstance(group := _first(tool, "functionDeclarations", "function_declarations", "tools"), list):
        return [function for entry in group for function in plain_tools(entry)]
    if isinstance(tool, dict) and tool and tool.keys() <= _TOOL_SETTINGS:
        return []
    tool = _first(tool, "toolSpec") or tool
    if (schema := _first(tool, "input_schema", "inputSchema")) is not None:
        schema = _first(schema, "json") or schema
        return [_without(tool, "input_schema", "inputSchema", "type", "cache_control") | {"parameters": schema}]
    return [tool]


def with_roles(turns: list[Any]) -> list[Any]:
    """Return the turns, each with a role.

    Vertex's turns may lack a role. One is the model's if it follows the user or a result, and no reply follows.
    """
    named: list[Any] = []
    for index, turn in enumerate(turns):
        if isinstance(turn, dict) and "parts" in turn and not turn.get("role"):
            is_result = any(_first(part, *_RESULTS) for part in _objects(turn["parts"]))
            is_asked = bool(named) and _first(named[-1], "role") in ("user", "tool", "function")
            is_answered = any(_first(after, "role") == "model" for after in turns[index + 1 : index + 2])
            turn = turn | {"role": "model" if is_asked and not is_answered and not is_result else "user"}
        named.append(turn)
    return named


def plain_turns(turn: Any) -> list[Any]:
    """Split a turn of blocks into turns: one for each tool result, and then one with the text, reasoning and calls."""
    if (refusal := _first(turn, "refusal")) and not turn.get("content"):
        turn = _without(turn, "refusal") | {"content": refusal}
    blocks = _first(turn, "parts", "content")
    if not isinstance(blocks, list) or (turn.get("role") == "tool" and "parts" not in turn):
        return [turn]
    content, thoughts, calls, results = [], [], [], []
    # Encrypted reasoning cannot be trained. As a key of the turn, it is counted as unused.
    redacted = {}
    for block in blocks:
        kind = _first(block, "type")
        if call := (block if kind == "tool_use" else _first(block, *_CALLS)):
            calls.append(_call(call))
        elif result := (block if kind == "tool_result" else _first(block, *_RESULTS)):
            results.append(_result(result))
        elif isinstance(thought := _thought(block), str):
            thoughts.append(thought)
        elif kind == "redacted_thinking" or _first(_first(block, "reasoningContent"), "redactedContent"):
            redacted["redacted_thinking"] = True
        elif kind == "refusal":
            content.append(block.get("refusal"))
        elif _first(block, "cachePoint") is None:
            content.append(block)
    if results and not (content or thoughts or calls):
        return results
    rest = _without(turn, "parts") | redacted | {"content": content}
    if calls:
        rest["tool_calls"] = [*_objects(turn.get("tool_calls")), *calls]
    if thoughts:
        rest["reasoning_content"] = "\n\n".join(thoughts)
    return [*results, rest]


def _thought(block: Any) -> Any:
    if _first(block, "thought") is True:
        return block.get("text")
    if _first(block, "type") == "thinking":
        return block.get("thinking")
    return _first(_first(_first(block, "reasoningContent"), "reasoningText"), "text")


def _call(call: Any) -> Any:
    if not isinstance(call, dict):
        return call
    renamed = {"id": _first(call, "id", "toolUseId"), "arguments": _first(call, "input", "args", "arguments")}
    return call | renamed


def _result(result: Any) -> dict[str, Any]:
    content = _first(result, "content", "response")
    if len(blocks := _objects(content)) == 1 and "json" in blocks[0]:
        content = blocks[0]["json"]
    elif any("json" in block for block in blocks) and all(block.keys() & {"json", "text"} for block in blocks):
        lines = (json.dumps(one["json"], ensure_ascii=False) if "json" in one else str(one["text"]) for one in blocks)
        content = "\n".join(lines)
    elif blocks and "response" not in result:
        content = [{"type": part_type(block)} | block for block in blocks]
    return {
        "role": "tool",
        "content": "" if content is None else content,
        "name": _first(result, "name"),
        "tool_call_id": _first(result, "tool_use_id", "toolUseId", "id"),
        "is_error": _first(result, "is_error") or (_first(result, "status") == "error") or None,
    }


def part_type(part: dict[str, Any]) -> str:
    """Return what a part of a turn holds. Vertex and Bedrock say so by its key."""
    if (kind := part.get("type")) is None:
        kind = "text" if _first(part, "text", "content", "value") is not None else next(iter(part), "text")
    return "text" if kind in _TEXT_TYPES else str(kind)
