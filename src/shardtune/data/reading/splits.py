"""Which split of a data set is meant, and which split a folder's file belongs to.

A file's split is a word in its path, as in `data/gsm_test.jsonl`, much as in the datasets library. Without that rule a
folder would be trained on with its test split. The rest of this file keeps it from applying to the titles of documents.
"""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardtune.data.reading.readers import DOCUMENT_KINDS, file_kind
from shardtune.errors import UserError

_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")


def pick_split(splits: Any, name: str, wanted: list[str]) -> Any:
    """Return the first of the `wanted` splits that the data set `name` has. One without splits is returned whole."""
    if not isinstance(splits, dict):
        return splits
    for split in wanted:
        if split in splits:
            return splits[split]
    raise UserError(
        f"dataset: {name} has no split {wanted[0]!r}. It has {', '.join(splits)}: write NAME:SPLIT or --dataset_split."
    )


def files_of_split(folder: Path, paths: list[Path], splits: list[str], text_unit: str) -> list[Path]:
    """Return the files of the first of `splits` that the folder has, or all of them if their names mark no splits."""
    words = {path: _SPLIT_IN_NAME.search(path.relative_to(folder).as_posix().lower()) for path in paths}
    if text_unit == "file":
        words |= dict.fromkeys(_titles(words))
        words |= dict.fromkeys(_pages(folder, words))
    names_train = any(word and word[1] == "train" for word in words.values())
    by_split: dict[str, list[Path]] = {}
    for path, word in words.items():
        starts_a_name = word and word.string[word.start() - 1 : word.start()] in ("", "/")
        # Beside no training split, gsm8k_test.jsonl is just a file's name, while test.jsonl is still held out.
        if word and (names_train or splits != ["train"] or starts_a_name):
            split = word[1] if word[1] in ("train", "test") else "validation"
        else:
            split = "other" if names_train else "train"
        by_split.setdefault(split, []).append(path)
    return paths if len(by_split) == 1 and "train" in splits else pick_split(by_split, str(folder), splits)


def _pages(folder: Path, words: dict[Path, re.Match[str] | None]) -> list[Path]:
    """Return the documents such as train.md that are pages among others, and not splits.

    A train.txt that other documents outnumber is refused, since splits often are text files.
    """
    documents = [path for path in words if file_kind(path) in DOCUMENT_KINDS]
    unmarked = [path for path in documents if not words[path]]
    marked = {path: word[1] for path in documents if (word := words[path]) and "/" not in word.string[word.end() :]}
    texts = [path for path in marked if file_kind(path) == "text"]
    if len(unmarked) > len(texts) and (train := [path for path in texts if marked[path] == "train"]):
        raise UserError(
            f"dataset: in the folder {folder}, {list_paths(train, folder)} may be the training split, "
            f"or a document like {list_paths(unmarked, folder)}. "
            "Name that file to train on it alone, or rename it to train on the rest too."
        )
    return [path for path in marked if path not in texts] if unmarked else []


def _titles(words: dict[Path, re.Match[str] | None]) -> Iterator[Path]:
    """Yield the documents whose names only happen to hold a split's name.

    That is so of night-train.txt, but not of wiki.train.txt beside wiki.test.txt.
    """
    around = {path: (word.string[: word.start()], word.string[word.end() :]) for path, word in words.items() if word}
    uses = Counter(around.values())
    for path, (before, after) in around.items():
        is_whole_name = before[-1:] in ("", "/") and re.match(r"([\d_-]|of)*[./]", after)
        if file_kind(path) in DOCUMENT_KINDS and not is_whole_name and uses[before, after] == 1:
            yield path


def list_paths(paths: list[Path], folder: Path) -> str:
    """Return the first few paths, from `folder`, for a message."""
    more = f" and {len(paths) - 10:,} more" * (len(paths) > 10)
    return ", ".join(str(path.relative_to(folder)) for path in paths[:10]) + more
