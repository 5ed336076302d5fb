"""Which files a folder or a glob stands for. No file that may be data is left out in silence."""

import glob
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from shardtune.config.run_file import LEDGER
from shardtune.console import notice
from shardtune.data.reading.readers import DOCUMENT_KINDS, ENDINGS, file_kind
from shardtune.errors import UserError

_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e|copying|changelog|citation)([._-][a-z]{2}([_-][a-z]{2})?)?(\.md|\.txt|\.cff)?"
    r"|requirements\.txt|dataset_infos?\.json|thumbs\.db|makefile|modelfile"
)
# Scripts, settings, logs, pictures and weights.
_NEVER_DATA = {".py", ".sh", ".sbatch", ".slurm", ".ipynb", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".jinja"}
_NEVER_DATA |= {".log", ".out", ".err", ".lock", ".bak", ".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".gguf"}
# What a run writes to its folder without listing it in the ledger.
_UNLISTED_OUTPUT = re.compile(r"checkpoint-\d+(\.damaged(-\d+)?)?|replaced(-\d+)?|tensorboard|wandb")


def pick_split(splits: Any, name: str, wanted: list[str]) -> Any:
    if not isinstance(splits, dict):
        return splits
    for split in wanted:
        if split in splits:
            return splits[split]
    raise UserError(
        f"dataset: {name} has no split {wanted[0]!r}. It has {', '.join(splits)}: write NAME:SPLIT or --dataset_split."
    )


def glob_files(pattern: Path) -> list[Path]:
    names = sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    # The folder that is named before the first wildcard, in which `glob.escape` may have bracketed a character.
    fixed = next(folder for folder in pattern.parents if not glob.has_magic(re.sub(r"\[[*?\[]\]", "", str(folder))))
    return _without_output([Path(name) for name in names if Path(name).is_file()], len(fixed.parts))


def folder_files(folder: Path, splits: list[str], text_unit: str) -> list[Path]:
    """The folder's data files. If their names divide them into splits, those of the split asked for."""
    found = _without_output(sorted(_walk(folder, ())), len(folder.parts))
    passed_over = [
        path for path in found if path.suffix.lower() in _NEVER_DATA or _ABOUT_THE_DATA.fullmatch(path.name.lower())
    ]
    candidates = sorted(set(found).difference(passed_over))
    if not candidates:
        raise UserError(f"dataset: the folder {folder} holds no data file. Their names end in {ENDINGS}.")
    files = _of_the_split(folder, candidates, splits, text_unit)
    if unreadable := [path for path in files if not file_kind(path) or not path.is_file()]:
        raise UserError(
            f"dataset: the folder {folder} holds files that cannot be read as data: {_listed(unreadable, folder)}. "
            f"Move them out, or unpack or convert them to one of {ENDINGS}."
        )
    if others := sorted(set(candidates).difference(files)):
        notice(f"{folder}: left out, as not of this split: {_listed(others, folder)}")
    if passed_over:
        notice(f"{folder}: left out, as not data: {_listed(passed_over, folder)}")
    return files


def _listed(paths: list[Path], folder: Path) -> str:
    more = f" and {len(paths) - 10:,} more" * (len(paths) > 10)
    return ", ".join(str(path.relative_to(folder)) for path in paths[:10]) + more


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Every file that is not hidden, through links to folders too."""
    if (real := folder.resolve()) not in above:
        for path in folder.iterdir():
            if not path.name.startswith((".", "~$", "__")):
                yield from _walk(path, (*above, real)) if path.is_dir() else [path]


def _without_output(paths: list[Path], searched_depth: int) -> list[Path]:
    """Leave out what runs and exports wrote, which would otherwise become data on a resume.

    Below the searched folder, that is all of a run's or a model's folder. In it, it is the run's own files.
    """

    @cache
    def is_output_folder(folder: Path) -> bool:
        is_model = (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file()
        return os.path.lexists(folder / LEDGER) or (is_model and any(folder.glob("*.safetensors")))

    def is_output(path: Path) -> bool:
        searched, names = Path(*path.parts[:searched_depth]), path.parts[searched_depth:]
        if (own := ledger_files(searched)) is not None and (names[0] in own or _UNLISTED_OUTPUT.fullmatch(names[0])):
            return True
        return any(is_output_folder(folder) for folder in path.parents[: len(names) - 1])

    ledger_files = cache(_ledger_files)
    return [path for path in paths if not is_output(path)]


def _ledger_files(folder: Path) -> list[str] | None:
    """The names that a run has written to the folder, or None if it is no run's."""
    try:
        return list(json.loads((folder / LEDGER).read_bytes()).get("files", []))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"dataset: {folder / LEDGER} is damaged ({error}). Name the data files instead.") from None


def _of_the_split(folder: Path, paths: list[Path], splits: list[str], text_unit: str) -> list[Path]:
    words = {path: _SPLIT_IN_NAME.search(path.relative_to(folder).as_posix().lower()) for path in paths}
    if text_unit == "file":
        words |= dict.fromkeys(_titles(words))
        words |= dict.fromkeys(_pages(folder, words))
    names_train = any(word and word[1] == "train" for word in words.values())
    by_split: dict[str, list[Path]] = {}
    for path, word in words.items():
        # Beside no training split, gsm8k_test.jsonl is just a file's name, while test.jsonl is still held out.
        if word and (names_train or splits != ["train"] or word.string[word.start() - 1 : word.start()] in ("", "/")):
            split = word[1] if word[1] in ("train", "test") else "validation"
        else:
            split = "other" if names_train else "train"
        by_split.setdefault(split, []).append(path)
    return paths if len(by_split) == 1 and "train" in splits else pick_split(by_split, str(folder), splits)


def _pages(folder: Path, words: dict[Path, re.Match[str] | None]) -> list[Path]:
    """Documents such as train.md that are pages among others. Of text files, which splits often are, it is unclear."""
    documents = [path for path in words if file_kind(path) in DOCUMENT_KINDS]
    unmarked = [path for path in documents if not words[path]]
    marked = {path: word[1] for path in documents if (word := words[path]) and "/" not in word.string[word.end() :]}
    texts = [path for path in marked if file_kind(path) == "text"]
    if len(unmarked) > len(texts) and (train := [path for path in texts if marked[path] == "train"]):
        raise UserError(
            f"dataset: in the folder {folder}, {_listed(train, folder)} may be the training split, or a document like "
            f"{_listed(unmarked, folder)}. Name that file to train on it alone, or rename it to train on the rest too."
        )
    return [path for path in marked if path not in texts] if unmarked else []


def _titles(words: dict[Path, re.Match[str] | None]) -> Iterator[Path]:
    """Documents whose names only happen to hold a split's: night-train.txt, but not wiki.train.txt by wiki.test.txt."""
    around = {path: (word.string[: word.start()], word.string[word.end() :]) for path, word in words.items() if word}
    uses = Counter(around.values())
    for path, (before, after) in around.items():
        is_whole_name = before[-1:] in ("", "/") and re.match(r"([\d_-]|of)*[./]", after)
        if file_kind(path) in DOCUMENT_KINDS and not is_whole_name and uses[before, after] == 1:
            yield path
