"""Whether the `label` beside a reply is a verdict on that reply, or the class that the reply names."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from shardtune.data.rows.choices import answer_number
from shardtune.data.rows.fields import Fields
from shardtune.data.rows.messages import read_flag
from shardtune.data.rows.patterns import is_empty, texts_in

Meaning = Literal["verdict", "class", "unclear"]

# These are as often the mood of the prompt as a verdict on the reply.
_MOODS = {"positive", "negative", "pos", "neg"}
_ANSWER_WORDS = _MOODS | {"yes", "no", "true", "false", "0", "1"}
_CLASS_NAME = re.compile(r"[^\W\d][\w/-]*( [\w/-]+){0,2}")
_MOST_CLASSES = 200
_ROWS_A_CLASS = 4


def _reply(fields: Fields) -> str:
    reply = fields.values.get("completion", fields.values.get("messages"))
    if isinstance(reply, list) and reply:
        reply = max((text for path, text in texts_in(reply[-1]) if path not in (".role", ".from")), key=len, default="")
    return str(reply).strip().lower().rstrip(".")


def _says(reply: str, label: str) -> bool:
    """Return whether the reply is the label again: "no" for 0, or "It is negative" for "negative"."""
    if reply in _ANSWER_WORDS and read_flag(reply) is read_flag(label):
        return True
    return label[0].isalpha() and bool(re.search(rf"\b{re.escape(label)}\b", reply))


def meaning_of_labels(rows: Iterable[Fields], false_label: Any) -> Meaning:
    """Return whether the data set's labels are verdicts on its replies or their classes.

    Classes mirror the replies, while verdicts stand beside replies of any kind. Rows are read until that shows.
    """
    pairs: Counter[tuple[str, str]] = Counter()
    for fields in rows:
        if not is_empty(label := fields.values.get("label")):
            pairs[_reply(fields), str(label).strip().lower()] += 1
            if len(pairs) > _MOST_CLASSES and len({label for _, label in pairs}) > 1:
                break
            if len(pairs) > 100 * _MOST_CLASSES:
                break
    replies, labels = {reply for reply, _ in pairs}, {label for _, label in pairs}
    if len(labels) > 1 and all(_says(*pair) for pair in pairs):
        return "class"
    if str(false_label).strip().lower() in _MOODS:
        return "unclear"
    if answer_number(str(false_label).lstrip("-")) is None or len(labels) < 2 or len(replies) < len(pairs):
        return "verdict"
    if len(replies) == len(labels) and min(pairs.values()) > 1:
        return "class"
    if len(replies) == len(labels) and all(map(_CLASS_NAME.fullmatch, replies)):
        return "class" if len(labels) > 2 else "unclear"
    return "unclear" if pairs.total() >= _ROWS_A_CLASS * len(pairs) else "verdict"
