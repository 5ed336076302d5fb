"""The options of a multiple-choice row, under labels that agree with its answer."""

import re
from collections.abc import Callable, Iterable
from string import ascii_uppercase
from typing import Any

from shardtune.data.rows.columns import FIRST_OPTION, ColumnMapping
from shardtune.data.rows.fields import Fields
from shardtune.data.rows.messages import BadRow, Unclear
from shardtune.data.rows.patterns import as_lines, in_cell, is_empty

Choices = list[Any] | dict[str, Any]

_LABEL = re.compile(r"\s*\(?([A-Za-z](?=[.):])|\d+(?=\)|[.:]\s))")


def shown_options(fields: Fields, prompt: str, layout: ColumnMapping, firsts: Callable[[], set[int | None]]) -> str:
    """Return one option a line, or nothing if the prompt lists them.

    `firsts` gives the data set's `possible_firsts`.
    """
    key = fields.key("options")
    choices = read_choices(fields.take("options"), key)
    if _lists(prompt, choice_lines(choices, key)):
        return ""
    if isinstance(choices, list | dict):
        answer = fields.values.get("completion", fields.values.get("chosen"))
        if letter := answer_letter(answer):
            choices = lettered(choices, letter)
        elif (number := answer_number(answer)) is not None:
            first = _first_number(choices, number, key, layout, firsts)
            choices = choices if first is None else numbered(choices, first)
    return choice_lines(choices, key)


def _first_number(
    choices: Choices, answer: int, key: str, layout: ColumnMapping, firsts: Callable[[], set[int | None]]
) -> int | None:
    """Return the number to give the first option, or None if the options are to stay as they are."""
    if FIRST_OPTION in layout.columns:
        possible = {answer_number(layout.columns[FIRST_OPTION])}
    elif answer > len(choices) and len(firsts()) != 1:
        return None
    else:
        possible = firsts()
    own = answer_number(next(iter(own_labels(choices)), None))
    if possible == {None} or (own is not None and own in possible):
        return None
    if len(possible) == 1 and (first := min(filter(None, possible), default=0)) <= answer < first + len(choices):
        return first
    if len(possible) == 1:
        problem = f"the answer {answer} is none of the {len(choices)} options, which the data set counts from {first}"
        raise Unclear(problem, [("to show the options without numbers", {FIRST_OPTION: ""})])
    ways = [(f"if {first} is the first option", {FIRST_OPTION: str(first)}) for first in (0, 1) if first in possible]
    if None in possible or not ways:
        ways.append(("if the answer is an option's own text", {FIRST_OPTION: ""}))
    raise Unclear(f"the answer is the number {answer}, and the rows do not tell which option of {key!r} that is", ways)


def _lists(prompt: str, options: str) -> bool:
    """Return whether the prompt already lists the options, each after a label or on a line of its own."""
    texts = [re.sub(r"^\(?\w[.):] ", "", line) for line in options.splitlines()]
    return all(re.search(rf"(\n|\b\w[.):] ?){re.escape(text)}(?!\w)", prompt) for text in texts)


def read_choices(value: Any, field: str) -> Any:
    """Return a list of options, or an object of them by label. Anything else is left as it is."""
    value = in_cell(value)
    if isinstance(value, dict) and value.keys() == {"label", "text"} and isinstance(value["text"], list):
        if not isinstance(value["label"], list) or len(value["label"]) != len(value["text"]):
            raise BadRow(f"field {field!r} must have one label for each text")
        value = dict(zip(map(str, value["label"]), value["text"], strict=True))
    elif isinstance(value, list) and all(isinstance(one, dict) and one.keys() == {"label", "text"} for one in value):
        value = {str(option["label"]): option["text"] for option in value}
    return {label: text for label, text in value.items() if not is_empty(text)} if isinstance(value, dict) else value


def choice_lines(choices: Any, field: str) -> str:
    """Return the options one a line, each after its label if they have labels."""
    if isinstance(choices, dict):
        return "\n".join(f"{label}. {as_lines(text, field)}" for label, text in choices.items())
    return as_lines(choices, field)


def answer_letter(answer: Any) -> str | None:
    """Return the letter of an answer such as "B" or "(b) Paris", or None."""
    match = re.match(r"\s*\(?([A-Za-z])(\s*$|[.):])", str(answer))
    return match[1] if match else None


def answer_number(answer: Any) -> int | None:
    """Return the whole number that an answer consists of, or None."""
    match = re.fullmatch(r"\s*(\d{1,9})(\.0)?\s*", str(answer))
    return int(match[1]) if match else None


def own_labels(choices: Choices) -> list[str]:
    """Return the labels that the row gives. In a list they must count up, which the initials of "E. coli" do not."""
    if isinstance(choices, dict):
        return list(map(str, choices))
    labels = [match[1].upper() for option in choices if (match := _LABEL.match(str(option)))]
    if all(")" in str(option).strip()[:3] for option in choices):
        labels.sort(key=lambda label: (len(label), label))
    count = len(choices)
    runs = list(ascii_uppercase[:count]), [str(n) for n in range(count)], [str(n + 1) for n in range(count)]
    return labels if labels in runs and len(labels) == count else []


def lettered(choices: Choices, letter: str) -> Choices:
    """Return the options under letters in the case of the answer's `letter`, unless they are lettered already."""
    if isinstance(choices, dict) or len(choices) > len(ascii_uppercase) or own_labels(choices)[:1] == ["A"]:
        return choices
    return dict(zip(ascii_uppercase if letter.isupper() else ascii_uppercase.lower(), choices, strict=False))


def numbered(choices: Choices, first: int) -> Choices:
    """Return the options under numbers from `first`, unless they are numbered so already."""
    if own_labels(choices)[:1] == [str(first)]:
        return choices
    return {str(number): text for number, text in enumerate(_texts(choices), first)}


def _texts(choices: Choices) -> list[Any]:
    return list(choices.values()) if isinstance(choices, dict) else choices


def possible_firsts(rows: Iterable[Fields]) -> set[int | None]:
    """Return what the answers may count the options from: 0, 1, or None if they are the options' own text.

    One row seldom tells, so rows are read until a single way is left.
    """
    possible: set[int | None] = {0, 1, None}
    for fields in rows:
        try:
            choices = read_choices(fields.values.get("options"), "")
        except BadRow:
            continue
        if not isinstance(choices, list | dict):
            continue
        answer = fields.values.get("completion", fields.values.get("chosen"))
        number = answer_number(answer)
        fits: set[int | None] = {first for first in (0, 1) if number is not None and 0 <= number - first < len(choices)}
        if answer_letter(answer) is None and str(answer).strip() in [str(text).strip() for text in _texts(choices)]:
            fits.add(None)
        possible &= fits or possible
        if len(possible) <= 1:
            break
    return possible
