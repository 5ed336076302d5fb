"""Flags and YAML files, read into one mapping from names to values that remember where they came from."""

import difflib
import json
import math
import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from shardtune.errors import UserError

LARGEST_FILE = 2**20
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'[^']*')"""
_QUOTED_LIST = re.compile(rf"\[\s*{_QUOTED}(?:\s*,\s*{_QUOTED})*\s*(?:,\s*)?\]")
# The items may hold brackets of their own, as in `[[PAD], [CLS]]`. `[PAD],[CLS]` is not inside one pair.
_BRACKETED = re.compile(r"\[((?:[^\[\]]|\[[^\[\]]*\])*)\]")
# A comma inside brackets belongs to a glob or a regular expression, as in `\d{1,2}`.
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|\{[^{}]*\}|[^,])+")


@dataclass(frozen=True)
class Setting:
    """A value as the user wrote it: text, None, or a list or mapping of those. A bare flag is True."""

    value: Any
    # As in `--lora-r` or `run.yaml: lora_r`.
    origin: str
    in_file: bool = False
    # The same flag, further left on the command line.
    earlier: "Setting | None" = None


Settings = dict[str, Setting]


def normalize(name: str) -> str:
    return name.replace("-", "_")


def parse_flags(words: Sequence[str], switches: Collection[str] = ()) -> tuple[list[str], Settings]:
    """Return the positional words and the flags. A flag followed by several words gives a list."""
    positional: list[str] = []
    flags: list[tuple[str, list[str]]] = []
    takes_more = False
    for word in words:
        if re.match(r"--[A-Za-z]", word):
            spelling, equals, value = word.partition("=")
            flags.append((spelling, [value] if equals else []))
            takes_more = True
        elif takes_more and _is_value(word, *flags[-1], switches):
            flags[-1][1].append(word)
        else:
            positional.append(word)
            takes_more = False
    settings: Settings = {}
    for spelling, values in flags:
        name = normalize(spelling[2:])
        found = values if len(values) > 1 else values[0] if values else True
        settings[name] = Setting(found, spelling, earlier=settings.get(name))
    return positional, settings


def _is_value(word: str, spelling: str, values: list[str], switches: Collection[str]) -> bool:
    is_switch = normalize(spelling[2:]) in switches
    names_run = word.endswith((".yaml", ".yml")) or (is_switch and word != "auto" and os.path.isdir(word))  # noqa: PTH112
    return not (names_run and (values or is_switch))


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the option's type to read, since YAML makes `no` a boolean and `010` an eight."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._size: float = 0
        self._anchor_sizes: dict[str, float] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count the size with aliases written out, since a few lines of them can stand for gigabytes."""
        event, size_before = self.peek_event(), self._size
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            # An anchor has no size yet while it is being read, so such an alias contains itself.
            self._size += self._anchor_sizes.get(str(event.anchor), math.inf)
            if self._size > LARGEST_FILE:
                raise yaml.MarkedYAMLError(problem="its aliases expand to over 1 MiB", problem_mark=self.get_mark())
        else:
            self._size += 1 + len(getattr(event, "value", ""))
            if event.anchor:
                self._anchor_sizes[event.anchor] = self._size - size_before
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            name = normalize(str(key.value))
            if name in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def read_settings(path: str | Path) -> Settings:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise UserError(f"{path} is over 1 MiB, so it is not a file of options. Data goes after --dataset.")
        mapping = yaml.load(content, _TextLoader)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError):
        raise UserError(f"{path} is not YAML text. Save it as UTF-8.") from None
    except (ValueError, KeyError, AttributeError):  # What PyYAML raises for `!!int x`, `!!bool x` and `!!timestamp x`.
        raise UserError(f"{path}: not valid YAML: a value does not fit its `!!` tag. Remove the tag.") from None
    if not isinstance(mapping, dict):
        raise UserError(f"{path} must hold lines of the form `option: value`.")
    return {normalize(str(key)): Setting(value, f"{path}: {key}", in_file=True) for key, value in mapping.items()}


def as_bool(setting: Setting) -> bool:
    try:
        return TypeAdapter(bool).validate_python(setting.value)
    except ValidationError:
        raise UserError(f"{setting.origin} is {setting.value!r}: it should be true or false.") from None


def as_list(value: Any) -> list[Any]:
    """Split names written as `a,b`, `[a, b]` or `["a", "b"]`, unless the whole is a file's name."""
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, str) or os.path.exists(value):  # noqa: PTH110 (pathlib raises on a long text)
        return [value]
    if _QUOTED_LIST.fullmatch(value):
        return _quoted_items(value)
    if bracketed := _BRACKETED.fullmatch(value):
        return [item.strip("'\"") for item in _stripped(_ITEM.findall(bracketed[1]))]
    return _stripped(_ITEM.findall(value))


def as_tokens(value: Any) -> list[Any]:
    """Split like `as_list`, but brackets make a list only around quotes or a comma: `[PAD]` is one token."""
    if not isinstance(value, str) or _QUOTED_LIST.fullmatch(value) or value == "[]":
        return as_list(value)
    bracketed = _BRACKETED.fullmatch(value)
    return _stripped((bracketed[1] if bracketed and "," in value else value).split(",")) or ([value] if value else [])


def _quoted_items(text: str) -> list[str]:
    items = re.findall(_QUOTED, text)
    # A backslash that starts none of JSON's escapes is a backslash, as in the regular expression "\d+".
    is_json = re.compile(r'"(?:[^\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"').fullmatch
    return [json.loads(item, strict=False) if is_json(item) else item[1:-1] for item in items]


def _stripped(items: Iterable[str]) -> list[str]:
    return [item.strip() for item in items if item.strip()]


def as_mapping(value: Any) -> Any:
    """Read JSON or `key=value,key=value`, where a value may hold commas. The rest is left for validation to refuse."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return json.loads(value)
    words = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(word, str) for word in words):
        return value
    pairs = [pair.lstrip() for word in words for pair in re.split(r",(?=\s*(?:[\w-]+=|$))", word) if pair.strip()]
    return dict(pair.split("=", 1) for pair in pairs) if all("=" in pair for pair in pairs) else value


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""
