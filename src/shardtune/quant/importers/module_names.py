"""How a `quantization_config` names modules."""

import fnmatch
import re
from collections.abc import Iterable, Sequence

# Every name that a config may use for one module.
Names = Sequence[str]
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "")
_ROOT = re.compile(r"^(model\.language_model\.|language_model\.(model\.)?|model\.)")


def spellings(name: str) -> list[str]:
    """Return `name`, and then the same under each root that releases of Transformers have given a language model."""
    rest = _ROOT.sub("", name)
    roots = ("", "language_model.") if rest == "lm_head" else _ROOTS
    return list(dict.fromkeys([name, *(root + rest for root in roots)]))


def with_parents(name: str) -> list[str]:
    """Return a module's name, and then those of the modules that hold it."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]


class ModuleList:
    """A list of modules, each named by whole parts of its path, or by a pattern in which `*` stands for anything.

    Published lists have hundreds of entries, so plain ones are looked up and patterns are tried as one.
    """

    def __init__(self, entries: Iterable[str] | None) -> None:
        entries = [str(entry) for entry in entries or ()]
        self._plain = {entry for entry in entries if "*" not in entry}
        self._patterns = any_of(fnmatch.translate(entry) for entry in entries if "*" in entry)

    def has(self, names: Names) -> bool:
        for path in {path for name in names for path in with_parents(name)}:
            parts = path.split(".")
            if self._patterns.match(path) or any(".".join(parts[start:]) in self._plain for start in range(len(parts))):
                return True
        return False


def any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    """Return a regular expression that matches where one of `patterns` does."""
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")
