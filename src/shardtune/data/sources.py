"""What a `dataset` value stands for: files, a hub or `save_to_disk` data set, or an entry of `dataset_info.json`."""

import difflib
import glob
import json
import pickle
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from shardtune.config.options import Options
from shardtune.config.run_file import LEDGER
from shardtune.console import notice
from shardtune.data.columns import Layout, named_columns
from shardtune.data.readers import arrow_rows, file_kind, read_file
from shardtune.data.store import hash_file
from shardtune.data.tokenizer import tokenizer_folder
from shardtune.errors import UserError

_REGISTRY = "dataset_info.json"
_NOT_DATA = {_REGISTRY, "dataset_infos.json", "readme.txt", "license.txt", "requirements.txt"}
_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
_TAG_ROLES = {"user": "user", "assistant": "assistant", "system": "system"}
_TAG_ROLES |= {"observation": "tool", "function": "function_call"}


@dataclass(frozen=True)
class Source:
    """Either `files`, or `table`: a list of rows or a `datasets.Dataset`."""

    name: str
    layout: Layout
    limit: int | None
    files: list[Path] = field(default_factory=list)
    table: Any = None

    def identity(self) -> list[Any]:
        """Changes whenever the rows do."""
        content: Any = [(file_kind(path), hash_file(path)) for path in self.files]
        if isinstance(self.table, list):
            digest = xxhash.xxh3_128()
            for row in self.table:
                digest.update(pickle.dumps(row))
            content = digest.hexdigest()
        elif self.table is not None:
            content = self.table._fingerprint
        return [content, repr(self.layout), self.limit]

    def rows(self) -> Iterator[tuple[str, Any]]:
        """Each row that is not blank, with its file and its place in it."""
        return islice(((place, row) for place, row in self._all_rows() if not _is_blank(row)), self.limit)

    def _all_rows(self) -> Iterator[tuple[str, Any]]:
        for path in self.files:
            name = str(path)
            yield from ((f"{name} {place}", row) for place, row in read_file(path, self.layout.header_score))
        if isinstance(self.table, list):
            yield from ((f"{self.name} row {number}", row) for number, row in enumerate(self.table, 1))
        elif self.table is not None:
            yield from ((f"{self.name} {place}", row) for place, row in arrow_rows(iter(self.table)))


def _is_blank(row: Any) -> bool:
    return row is None or (isinstance(row, dict) and all(value is None or value == "" for value in row.values()))


def _without_arrays(row: Any) -> Any:
    if not isinstance(row, Mapping):
        return row
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in row.items()}


def rows_source(name: str, rows: Any, options: Options) -> Source:
    is_dataset = hasattr(rows, "_fingerprint") and rows.format["type"] != "custom"
    table = rows.with_format(None) if is_dataset else [_without_arrays(row) for row in rows]
    return Source(name, Layout(named_columns(options.columns)), options.max_samples, table=table)


def find_source(name: str, options: Options, evaluation: bool = False) -> Source:
    try:
        return _find_source(name, options, evaluation)
    except (OSError, RuntimeError) as error:  # pathlib raises the second for an unknown ~user.
        raise UserError(f"dataset: {name!r} cannot be opened: {error}") from error


def _find_source(name: str, options: Options, evaluation: bool) -> Source:
    source = Source(name, Layout(named_columns(options.columns)), options.max_samples)
    folder = Path(options.dataset_dir or "data").expanduser()
    if options.dataset_dir and not folder.is_dir():
        raise UserError(f"dataset_dir: {options.dataset_dir!r} is not a folder.")
    exists = Path(name).expanduser().exists()
    registry = _read_registry(folder / _REGISTRY) if options.dataset_dir or not exists else {}
    if name in registry:
        return _registered(source, registry[name], folder, options)
    location, colon, split = name.rpartition(":")
    if exists or not colon or not re.fullmatch(r"[\w.+\[\]:%-]+", split):
        location, split = name, ""
    if match := re.fullmatch(r"(.+):(\w+\[.*\])", name):
        location, split = match.groups()
    defaults = ["validation", "test", options.dataset_split] if evaluation else [options.dataset_split]
    splits = [split] if split else defaults
    for path in [Path(location).expanduser(), *([folder / location] if options.dataset_dir else [])]:
        if found := _local(source, path, splits):
            # `datasets` calls a single file's only split "train".
            if split not in ("", "train") and path.is_file():
                raise UserError(f"dataset: {name!r} names a split, but {path} is a single file. Leave out ':{split}'.")
            return found
    if file_kind(Path(location)) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location):
        neighbours = map(str, Path(name).parent.glob("*"))
        similar = difflib.get_close_matches(name, [*registry, *neighbours], 1)
        raise UserError(
            f"dataset: {name!r} is not a file, a folder, a hub name (OWNER/NAME) or a name in {folder / _REGISTRY}."
            + (f" Did you mean {similar[0]!r}?" if similar else "")
        )
    return replace(source, table=_load_hub(location, options.dataset_config, splits))


def _local(source: Source, path: Path, splits: list[str]) -> Source | None:
    if (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow"))):
        from datasets import load_from_disk

        try:
            return replace(source, table=_pick_split(load_from_disk(str(path)), source.name, splits))
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"dataset: {path} cannot be loaded: {error}") from error
    if path.is_dir():
        return replace(source, files=_folder_files(path, splits))
    if path.exists() and not path.is_file():
        raise UserError(f"dataset: {path} is not a regular file. Save its content to one.")
    names = [str(path)] if path.is_file() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    files = [Path(name) for name in names if Path(name).is_file() and not _is_output(Path(name), path)]
    return replace(source, files=files) if files else None


def _is_output(path: Path, searched: Path) -> bool:
    """Whether the search has strayed into a run's `output_dir`, whose files would become data on a resume."""
    below = [folder for folder in path.parents if not searched.is_relative_to(folder)]
    return any((folder / LEDGER).exists() for folder in below)


def _folder_files(folder: Path, splits: list[str]) -> list[Path]:
    """The folder's data files. If their names divide them into splits, those of the split asked for."""
    words = {}
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        hidden = any(part.startswith((".", "~$", "__")) for part in relative.parts)
        is_data = path.is_file() and file_kind(path) and path.name.lower() not in _NOT_DATA
        if is_data and not hidden and not _is_output(path, folder):
            words[path] = _SPLIT_IN_NAME.search(relative.as_posix().lower())
    if not words:
        raise UserError(f"dataset: the folder {folder} holds no JSON, CSV, TSV, Parquet or text file.")
    names_train = any(word and word[1] == "train" for word in words.values())
    by_split: dict[str, list[Path]] = {}
    for path, word in words.items():
        # Beside no training split, gsm8k_test.jsonl is just a file's name, while test.jsonl is still held out.
        if word and (names_train or splits != ["train"] or word.string[word.start() - 1 : word.start()] in ("", "/")):
            split = word[1] if word[1] in ("train", "test") else "validation"
        else:
            split = "other" if names_train else "train"
        by_split.setdefault(split, []).append(path)
    files = list(words) if len(by_split) == 1 and "train" in splits else _pick_split(by_split, str(folder), splits)
    if others := [path.name for path in sorted(words.keys() - set(files))]:
        notice(f"{folder}: left out, as not of this split: {', '.join(others[:5])}{', ...' * (len(others) > 5)}")
    return files


def _pick_split(splits: Any, name: str, wanted: list[str]) -> Any:
    if not isinstance(splits, dict):
        return splits
    for split in wanted:
        if split in splits:
            return splits[split]
    raise UserError(
        f"dataset: {name} has no split {wanted[0]!r}. It has {', '.join(splits)}: write NAME:SPLIT or --dataset_split."
    )


def _load_hub(name: str, config: str | None, splits: list[str], folder: str | None = None) -> Any:
    from datasets import load_dataset

    try:
        loaded = load_dataset(name, config, data_dir=folder, split=splits[0] if len(splits) == 1 else None)
    except Exception as error:  # The hub's client raises those of its HTTP library too.
        raise UserError(
            f"dataset: {name!r} is not a local path, and could not be loaded from the hub: {error}"
        ) from error
    return _pick_split(loaded, name, splits)


def _read_registry(path: Path) -> dict[str, Any]:
    try:
        registry = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path}: cannot be read as JSON: {error}") from error
    if not isinstance(registry, dict):
        raise UserError(f"{path}: must hold an object that maps names to data sets.")
    return registry


def _registered_layout(entry: dict[str, Any], named: dict[str, str]) -> Layout:
    renamed = {"query": "input", "response": "completion", "kto_tag": "label"}
    renamed |= dict.fromkeys(["images", "videos", "audios"], "media")
    columns = {renamed.get(name, name): str(key) for name, key in entry.get("columns", {}).items() if key}
    if columns.keys() == {"prompt"}:
        columns = {"text": columns["prompt"]}
    tags = {name: str(value) for name, value in entry.get("tags", {}).items()}
    tags |= {f"role:{tags[f'{tag}_tag']}": role for tag, role in _TAG_ROLES.items() if f"{tag}_tag" in tags}
    return Layout(columns | named, only_these=bool(columns), tags=tags, input_separator="\n")


def _registered(source: Source, entry: Any, folder: Path, options: Options) -> Source:
    where = f"{folder / _REGISTRY}: {source.name!r}"
    kinds = {"columns": dict, "tags": dict, "file_name": str, "hf_hub_url": str, "num_samples": int, "split": str}
    if not isinstance(entry, dict) or not all(isinstance(entry.get(key, kind()), kind) for key, kind in kinds.items()):
        raise UserError(f"{where} must be an object, with `columns` and `tags` as objects and its names as text.")
    if options.objective in ("dpo", "orpo") and not entry.get("ranking"):
        raise UserError(f'{where} lacks "ranking": true, which objective {options.objective} needs.')
    limit = min(filter(None, [source.limit, entry.get("num_samples")]), default=None)
    source = replace(source, layout=_registered_layout(entry, source.layout.columns), limit=limit)
    splits = [entry.get("split", "train")]
    if "hf_hub_url" in entry:
        return replace(source, table=_load_hub(entry["hf_hub_url"], entry.get("subset"), splits, entry.get("folder")))
    if "file_name" not in entry:
        raise UserError(f"{where} has no `file_name` or `hf_hub_url`. Scripts and other hubs are not supported.")
    found = _local(source, folder / entry["file_name"], splits)
    if found is None:
        raise UserError(f"{where} names the file {folder / entry['file_name']}, which does not exist.")
    return found


def fetch_data(options: Options) -> None:
    """Download the tokenizer and the hub data sets, so that a run needs no network."""
    tokenizer_folder(options)
    for name in options.dataset:
        find_source(name, options)
    for name in options.eval_dataset:
        find_source(name, options, evaluation=True)
