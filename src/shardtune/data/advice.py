"""The `--columns` that an error proposes for a row. The reader tries each on the row before it is shown."""

import json
import re
import shlex
from typing import Any

from shardtune.data.columns import Column
from shardtune.data.messages import STARTS_A_TURN, BadRow
from shardtune.data.patterns import is_empty, texts_in
from shardtune.data.unused import Form, is_bookkeeping, is_id, is_reason

# What a set of columns would do, and those columns.
Ways = list[tuple[str, dict[str, str]]]

_TRAINED_FIELDS = (
    *("messages", "prompt", "input", "context", "question", "passage", "options"),
    *("reasoning", "completion", "chosen", "rejected", "input_ids"),
)


class Unclear(BadRow):
    """A row that `--columns` may make clear. `otherwise` is said if none of the ways reads it."""

    def __init__(self, problem: str, ways: Ways, otherwise: str = "") -> None:
        super().__init__(problem)
        self.ways, self.otherwise = ways, otherwise


def as_flag_text(columns: dict[str, str]) -> str:
    """The option as it is typed in a shell."""
    is_plain = not any(re.search(r"[,=\x00-\x1f]|^\s|\s$", column) for column in columns.values())
    text = ",".join(f"{name}={column}" for name, column in columns.items()) if is_plain else json.dumps(columns)
    return f"--columns {shlex.quote(text)}"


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


def ways_to_read(row: dict[str, Any], found: dict[str, Column], paired: bool) -> Ways:
    """Guesses for a row of no known form, the likeliest first: the prompt comes first and the reply last."""
    named = _named(found)
    taken = {key for name, column in found.items() if name not in ("text", "label") for key in column.keys}
    everything = _candidates(row, taken)
    likely = [name for name in everything if not is_bookkeeping(name)]
    guesses = []
    for names in (likely, everything):
        asks = bool(named.keys() & {"messages", "prompt", "input"})
        prompt, rest = ({}, names) if asks or not names else ({"prompt": names[0]}, names[1:])
        if paired:
            replies = [*filter(None, [named.get("chosen", named.get("completion"))]), *rest]
            kept = {name: column for name, column in named.items() if name not in ("completion", "reasoning")}
            guesses += [kept | prompt | {"chosen": replies[-2], "rejected": replies[-1]}] if len(replies) > 1 else []
            continue
        guesses += [{"messages": name} for name in names if name in row and _is_turns(row[name])]
        if "completion" in named:
            guesses += [prompt | named] if prompt else []
        elif rest:
            guesses.append(prompt | named | {"completion": rest[-1]})
    if not paired and len(likely) == 1 and not named:
        guesses.append({"text": likely[0]})
    return [("Say which to use, as in", guess) for guess in guesses]


def ways_to_settle(keys: list[str], row: dict[str, Any], found: dict[str, Column], form: Form) -> Ways:
    """How to use the columns whose role is unclear, and how to leave them out."""
    it = "it" if len(keys) == 1 else "them"
    pattern = "\\n\\n".join(f"{{{key}}}" for key in keys)
    column = keys[0] if len(keys) == 1 and not isinstance(row[keys[0]], list | dict) else pattern
    named = _named(found)
    if form == "document":
        named = {"text": found["text"].name}
        use = f"To train {it} as the reply, add", {"prompt": named["text"], "completion": column}
    elif not any(texts_in(row[keys[0]])) or form == "tokens":
        use = f"To leave out the rows where {it} is false, add", named | {"label": column}
    elif form == "conversation":
        use = f"To show {it} in the system turn, add", named | {"system": column}
    elif all(map(is_reason, keys)) and "reasoning" not in named:
        use = f"To train {it} as the reply's reasoning, add", named | {"reasoning": column}
    else:
        passage = f"{{{named['passage']}}}\\n\\n{pattern}" if "passage" in named else column
        use = f"To show {it} in the prompt, add", named | {"passage": passage}
    return [use, (f"To leave {it} out, add", named)]
