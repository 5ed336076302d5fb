"""The `--columns` that an error proposes for a row. The reader tries each on the row before it is shown."""

import json
import re
import shlex
from typing import Any

from shardtune.data.rows.columns import Column
from shardtune.data.rows.messages import STARTS_A_TURN, Suggestions
from shardtune.data.rows.patterns import is_empty, texts_in
from shardtune.data.rows.unused import (
    Form,
    is_bookkeeping,
    is_id,
    is_material,
    is_options,
    is_reason,
    is_verdict,
    words_of,
)

_TRAINED_FIELDS = (
    *("messages", "prompt", "input", "context", "question", "passage", "options"),
    *("reasoning", "completion", "chosen", "rejected", "input_ids"),
)
# Words in a column's name that hint at its role.
_PROMPT = {"question", "prompt", "instruction", "query", "input", "user", "human", "q", "src", "source", "dialogue"}
_PROMPT |= {"ctx", "premise", "sentence"}
_REPLY = {"answer", "response", "reply", "output", "completion", "assistant", "a", "tgt", "summary", "label"}
_REPLY |= {"correct", "cop", "highlight", "abstract"}
_POOR_REPLY = {"incorrect", "wrong", "bad", "poor", "worse", "negative", "rejected", "loser"}


def as_flag_text(columns: dict[str, str]) -> str:
    """Return the `--columns` option for this mapping, as it is typed in a shell."""
    is_plain = not any(re.search(r"[,=\x00-\x1f]|^\s|\s$", column) for column in columns.values())
    text = ",".join(f"{name}={column}" for name, column in columns.items()) if is_plain else json.dumps(columns)
    quoted = shlex.quote(text)
    return f"--columns '{text}'" if quoted == text else f"--columns {quoted}"


def _named(found: dict[str, Column]) -> dict[str, str]:
    return {name: found[name].name for name in _TRAINED_FIELDS if name in found}


def _is_turns(value: Any) -> bool:
    if isinstance(value, str):
        return bool(STARTS_A_TURN.match(value))
    return isinstance(value, list) and isinstance(value[0], dict)


def _candidates(row: dict[str, Any], taken: set[str]) -> list[str]:
    """Return the free columns that could be a prompt or a reply. Of a nested one, the first texts inside it."""
    names = []
    for key, value in row.items():
        if key in taken or is_id(key) or is_empty(value):
            continue
        if isinstance(value, dict):
            # Other rows may fill a list that is empty in this one.
            paths = [path for path, _ in texts_in(value, key)] or [f"{key}.{k}.0" for k, v in value.items() if v == []]
            names += [f"{{{path}}}" for path in paths[:2]]
        else:
            names.append(f"{{{key}}}" if isinstance(value, list) and not _is_turns(value) else str(key))
    return names


def _called(names: list[str], hints: set[str]) -> list[str]:
    """Return the names that hold one of these words.

    One that is nothing else comes first: `label` before `topic_label`.
    """
    words = {name: words_of(name.strip("{}")) for name in names}
    called = [name for name in names if hints & {word.removesuffix("s") for word in words[name]}]
    return sorted(called, key=lambda name: len(words[name]) > 1)


def _pattern(keys: list[str]) -> str:
    return "\\n\\n".join(f"{{{key.strip('{}')}}}" for key in keys)


def _main_text(key: str, value: dict[str, Any]) -> str:
    """Return a pattern for the part of an object that holds the most text."""
    part = max(value, key=lambda part: sum(len(text) for _, text in texts_in(value[part])))
    return f"{{{key}.{part}}}"


def _guess(named: dict[str, str], names: list[str], paired: bool) -> dict[str, str] | None:
    """Fill the lacking fields from these columns: by their names, or else with the prompt first and the reply last."""
    guess, poor = dict(named), _called(names, _POOR_REPLY)
    if not named.keys() & {"messages", "prompt", "input"}:
        if not names:
            return None
        asked = _called(names, _PROMPT)
        guess["prompt"] = guess.pop("passage") if "passage" in guess and not asked else (asked or names)[0]
    rest = [name for name in names if name != guess.get("prompt")]
    if paired and rest and "rejected" not in guess:
        guess["rejected"] = (poor or rest[::-1])[0]
    rest = [name for name in rest if name not in (*poor, guess.get("rejected"))]
    replies = [*filter(None, [guess.pop("completion", None)]), *_called(rest, _REPLY), *reversed(rest)]
    if replies:
        guess.setdefault("chosen" if paired else "completion", replies[0])
    # The rest of what the reply depends on, such as a hypothesis beside its premise.
    if material := [name for name in rest if is_material(name.strip("{}")) and name not in guess.values()]:
        guess.setdefault("passage", _pattern(material))
    return guess if guess.keys() >= ({"chosen", "rejected"} if paired else {"completion"}) else None


def ways_to_read(row: dict[str, Any], found: dict[str, Column], paired: bool) -> Suggestions:
    """Return guesses at `--columns` for a row of no known form, the likeliest first."""
    named = _named(found)
    for name in named.keys() & {"input", "context"}:
        if isinstance(value := row.get(named[name]), dict) and value:
            named[name] = _main_text(named[name], value)
    taken = {key for name, column in found.items() if name not in ("text", "label") for key in column.keys}
    everything = _candidates(row, taken)
    likely = [name for name in everything if not is_bookkeeping(name)]
    guesses: list[dict[str, str] | None] = []
    if not paired:
        guesses += [{"messages": name} for name in everything if name in row and _is_turns(row[name])]
    guesses += [_guess(named, likely, paired), _guess(named, everything, paired)]
    if not paired and len(likely) == 1 and not named:
        guesses.append({"text": likely[0]})
    return [("if that is what they hold, or name them in that way", guess) for guess in guesses if guess]


def _column(keys: list[str], row: dict[str, Any]) -> str:
    return keys[0] if len(keys) == 1 and not isinstance(row[keys[0]], list | dict) else _pattern(keys)


def _ways_to_use(keys: list[str], row: dict[str, Any], named: dict[str, str], reply: Any) -> Suggestions:
    """Return the `--columns` that add `keys` to a prompt and its reply.

    Reasoning would give the answer away in the prompt, and two traces are not one, so each gets a suggestion of its
    own.
    """
    reasons = list(filter(is_reason, keys))
    material = [key for key in keys if key not in reasons]
    shown = [f"show {' and '.join(map(repr, material))} in the prompt"] if material else []
    if "options" not in named and (options := [key for key in material if is_options(key, row[key], reply)]):
        named = named | {"options": options[0]}
        material.remove(options[0])
    if material:
        passage = _pattern([named["passage"], *material]) if "passage" in named else _column(material, row)
        named = named | {"passage": passage}
    ways = [
        ([*shown, f"train {key!r} as the reply's reasoning"], named | {"reasoning": _column([key], row)})
        for key in reasons
    ]
    return [(f"to {' and '.join(purposes)}", columns) for purposes, columns in ways or [(shown, named)]]


def ways_to_settle(
    keys: list[str], row: dict[str, Any], found: dict[str, Column], form: Form, reply: Any
) -> Suggestions:
    """Return the `--columns` that use the columns `keys`, whose role is unclear, and the one that leaves them out."""
    it = "it" if len(keys) == 1 else "them"
    column = _column(keys, row)
    named = _named(found)
    if form == "document":
        named = {"text": found["text"].name}
        use = f"to train {it} as the reply", {"prompt": named["text"], "completion": column}
    elif verdicts := [key for key in keys if is_verdict(key, row[key])]:
        if isinstance(row[verdicts[0]], list):
            return [(f"to leave {it} out, or mark each turn with `weight`, as 1 or 0", named)]
        use = f"to leave out the rows where {verdicts[0]!r} is false", named | {"label": verdicts[0]}
    elif form == "conversation":
        use = f"to show {it} in the system turn", named | {"system": column}
    else:
        return [*_ways_to_use(keys, row, named, reply), (f"to leave {it} out", named)]
    return [use, (f"to leave {it} out", named)]
