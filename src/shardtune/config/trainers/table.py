"""What a translation table holds, and how one is applied."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from shardtune.config.given import Setting, Settings, as_list, normalize
from shardtune.config.validate import validate
from shardtune.errors import UserError

OFF = "false|none|0|0.0|"


class Keys(BaseModel):
    """The keys that a table computes options from, with their types and the other trainer's defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)


@dataclass
class Translation:
    """Our options so far, and what the user has to be told about them."""

    # Counts the ranks on all nodes, by which per-device batch sizes are multiplied.
    world_size: Callable[[], int] = lambda: 1
    # Our own options, given beside the foreign ones. They win.
    native: Settings = field(default_factory=dict)
    given: Settings = field(default_factory=dict)
    options: Settings = field(default_factory=dict)
    unused: dict[str, list[str]] = field(default_factory=dict)
    differences: list[str] = field(default_factory=list)
    # Variables to set once the whole config has been accepted.
    environment: dict[str, str] = field(default_factory=dict)
    # A plan can do without data that the user did not ask for, and so without a download.
    uses_default_data: bool = False

    def set(self, **options: Any) -> None:
        self.options |= {name: Setting(value, name) for name, value in options.items() if value is not None}

    def default(self, **options: Any) -> None:
        self.set(**{name: value for name, value in options.items() if name not in self.options})

    def get(self, name: str) -> Any:
        setting = self.native.get(name) or self.options.get(name)
        return setting.value if setting else None

    def no_effect(self, reason: str, *keys: str) -> None:
        for key in keys:
            if key in self.given:
                self.unused.setdefault(reason, []).append(key)

    def refusal(self, key: str, way_out: str) -> UserError:
        setting = self.given[key]
        return UserError(f"{setting.origin} is {setting.value!r:.200}, which shardtune cannot reproduce: {way_out}.")

    def model_path(self, name: str) -> Path | None:
        """Return a file of the model, or nothing: a missing or gated model gets its own message later."""
        model = str(self.get("model") or "")
        try:
            if (folder := Path(model).expanduser()).is_dir():
                return folder / name if (folder / name).is_file() else None
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(model, name, revision=self.get("revision")))
        except Exception:
            return None

    def model_file(self, name: str) -> dict[str, Any]:
        """Return what a JSON file of the model holds, or nothing, for the same reason."""
        try:
            content = json.loads(path.read_bytes()) if (path := self.model_path(name)) else {}
        except (OSError, ValueError, RecursionError):
            return {}
        return content if isinstance(content, dict) else {}

    def lines(self) -> list[str]:
        unused = [f"No effect here: {', '.join(keys)} ({reason})." for reason, keys in self.unused.items()]
        return unused + [f"Differs here: {difference}." for difference in dict.fromkeys(self.differences)]


@dataclass(frozen=True)
class Table:
    """One trainer's keys. In `unused` and `only`, keys are separated by spaces and may end in `*`."""

    keys: type[Keys]
    derive: Callable[[Any, Translation], None]
    # Their name to ours, where the value means the same.
    renamed: Mapping[str, str] = field(default_factory=dict)
    # The reason, to the keys that have no effect here for it.
    unused: Mapping[str, str] = field(default_factory=dict)
    # Accepted values, separated by `|`, to the keys that would change the result with any other.
    only: Mapping[str, str] = field(default_factory=dict)
    # Without bf16 or fp16 from any source, Transformers computes in fp32.
    precision: str = "fp32"

    def knows(self, key: str) -> bool:
        listed = _find(self.unused, key) or _find(self.only, key)
        return bool(key in self.keys.model_fields or key in self.renamed or listed)

    def apply(self, settings: Settings, translation: Translation) -> None:
        translation.given |= settings
        own = self.keys.model_fields
        named: Settings = {}
        # Flags come last, so that one overrides the file's key under another spelling too.
        for key, setting in sorted(settings.items(), key=lambda item: not item[1].in_file):
            name = self.renamed.get(key, key if key in own else None)
            if name is None:
                self._check_unused(key, translation)
                continue
            other = named.get(name, setting)
            if other.in_file == setting.in_file and other.value != setting.value:
                raise UserError(f"{other.origin} and {setting.origin} set the same thing. Remove one of the two.")
            named[name] = setting
        translation.options |= {name: setting for name, setting in named.items() if name not in own}
        self.derive(validate(self.keys, {name: named[name] for name in named if name in own}), translation)

    def _check_unused(self, key: str, translation: Translation) -> None:
        accepted = _find(self.only, key)
        # A key that is named outright is not caught by another's pattern.
        if accepted is None or any(key in keys.split() for keys in self.unused.values()):
            translation.no_effect(_find(self.unused, key) or "", key)
            return
        value = translation.given[key].value
        if ",".join(map(str, as_list(value or ""))).lower() not in accepted.split("|"):
            neutral = "remove it" if accepted == OFF else f"remove it, or use {accepted.split('|')[0]}"
            raise translation.refusal(key, neutral)
        translation.no_effect("shardtune works that way already", key)


def _find(groups: Mapping[str, str], key: str) -> str | None:
    return next((label for label, keys in groups.items() if any(fnmatchcase(key, p) for p in keys.split())), None)


def same_names(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


def joined(*groups: Mapping[str, str]) -> dict[str, str]:
    return {label: " ".join(group.get(label, "") for group in groups) for each in groups for label in each}


def nested(setting: Setting, prefix: str = "") -> Settings:
    """Return the keys of a mapping inside a file, each given `prefix` unless it has it."""
    if not isinstance(setting.value, dict):
        raise UserError(f"{setting.origin} is {setting.value!r:.200}: it should be a mapping of keys to values.")
    return {
        prefix + normalize(str(key)).removeprefix(prefix): Setting(value, f"{setting.origin}.{key}", setting.in_file)
        for key, value in setting.value.items()
        if value is not None
    }


def from_json(setting: Setting) -> Setting:
    """Return a setting that may be a mapping, JSON text or the name of a JSON file, with the last two read."""
    if not isinstance(text := setting.value, str):
        return setting
    try:
        return replace(setting, value=json.loads(text if text.startswith("{") else Path(text).read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{setting.origin} is {text!r:.200}, which is not JSON or a JSON file: {error}") from None


def apply_nested(table: Table, settings: Settings, translation: Translation) -> None:
    for key, setting in settings.items():
        if not table.knows(key):
            raise UserError(f"{setting.origin} is not a key that shardtune knows. Check its spelling, or remove it.")
    table.apply(settings, translation)
