"""The `--columns` that an error proposes for a row. The reader tries each on the row before it is shown."""

import json
import re
import shlex
from typing import Any

from shardtune.data.columns import Column, fold
from shardtune.data.messages import MASK_KEYS, STARTS_A_TURN, BadRow
from shardtune.data.patterns import is_empty, texts_in
from shardtune.data.unused import Form, is_bookkeeping, is_id, is_reason, words_of

# What a set of columns would do, and those columns.
Ways = list[tuple[str, dict[str, str]]]

_TRAINED_FIELDS = (
    *("messages", "prompt", "input", "context", "question", "passage", "options"),
    *("reasoning", "completion", "chosen", "rejected", "input_ids"),
)
# Words in a column's name that hint at its role.
_PROMPT = {"question", "prompt", "instruction", "query", "input", "user", "human", "q", "src", "source", "dialogue"}
_REPLY = {"answer", "response", "reply", "output", "completion", "assistant", "a", "tgt", "summary", "label"}
_POOR_REPLY = {"incorrect", "wrong", "bad", "poor", "worse", "negative", "rejected", "loser"}


class Unclear(BadRow):
    """A row that `--columns` may make clear. `otherwise` is said if none of the ways reads it."""

    def __init__(self, problem: str, ways: Ways, otherwise: str = "") -> None:
        super().__init__(problem)
        self.ways, self.otherwise = ways, otherwise


def as_flag_text(columns: dict[str, str]) -> str:
    """The option as it is typed in a shell."""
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
    """The free columns that could be a prompt or a reply. Of a nested one, the first texts inside it."""
    names = []
    for key, value in row.items():
        if key in taken or is_id(key) or is_empty(value):
            continue
        if isinstance(value, dict):
            names += [f"{{{path}}}" for path, _ in texts_in(value, key)][:2]
        else:
            names.append(f"{{{key}}}" if isinstance(value, list) and not _is_turns(value) else str(key))
    return names


def _called(names: list[str], hints: set[str]) -> list[str]:
    return [name for name in names if hints & {word.removesuffix("s") for word in words_of(name.strip("{}"))}]


def _guess(named: dict[str, str], names: list[str], paired: bool) -> dict[str, str] | None:
    """Fill the lacking fields from these columns: by their names, or else with the prompt first and the reply last."""
    guess, poor = dict(named), _called(names, _POOR_REPLY)
    if not named.keys() & {"messages", "prompt", "input"}:
        if not names:
            return None
        guess["prompt"] = (_called(names, _PROMPT) or names)[0]
    rest = [name for name in names if name != guess.get("prompt")]
    if paired and rest and "rejected" not in guess:
        guess["rejected"] = (poor or rest[::-1])[0]
    rest = [name for name in rest if name not in (*poor, guess.get("rejected"))]
    replies = [*filter(None, [guess.pop("completion", None)]), *_called(rest, _REPLY), *reversed(rest)]
    if replies:
        guess.setdefault("chosen" if paired else "completion", replies[0])
    return guess if guess.keys() >= ({"chosen", "rejected"} if paired else {"completion"}) else None


def ways_to_read(row: dict[str, Any], found: dict[str, Column], paired: bool) -> Ways:
    """Guesses for a row of no known form, the likeliest first."""
    named = _named(found)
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


def ways_to_settle(keys: list[str], row: dict[str, Any], found: dict[str, Column], form: Form) -> Ways:
    """How to use the columns whose role is unclear, and how to leave them out."""
    it = "it" if len(keys) == 1 else "them"
    pattern = "\\n\\n".join(f"{{{key}}}" for key in keys)
    column = keys[0] if len(keys) == 1 and not isinstance(row[keys[0]], list | dict) else pattern
    named = _named(found)
    if form == "document":
        named = {"text": found["text"].name}
        use = f"to train {it} as the reply", {"prompt": named["text"], "completion": column}
    elif fold(keys[0]) in MASK_KEYS:
        if isinstance(row[keys[0]], list):
            return [(f"to leave {it} out, or mark each turn with `weight`, as 1 or 0", named)]
        use = f"to leave out the rows where {it} is false", named | {"label": column}
    elif form == "conversation":
        use = f"to show {it} in the system turn", named | {"system": column}
    elif all(map(is_reason, keys)) and "reasoning" not in named:
        use = f"to train {it} as the reply's reasoning", named | {"reasoning": column}
    else:
        passage = f"{{{named['passage']}}}\\n\\n{pattern}" if "passage" in named else column
        use = f"to show {it} in the prompt", named | {"passage": passage}
    return [use, (f"to leave {it} out", named)]
