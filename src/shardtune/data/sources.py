"""What a `dataset` value stands for: files, a hub or `save_to_disk` data set, or an entry of `dataset_info.json`."""

import difflib
import glob
import json
import os
import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from shardtune.config.options import Options
from shardtune.data.chat.tokenizer import tokenizer_folder
from shardtune.data.reading.folders import folder_files, glob_files
from shardtune.data.reading.limits import ReadOptions
from shardtune.data.reading.readers import arrow_rows, file_kind, read_file
from shardtune.data.reading.splits import pick_split
from shardtune.data.rows.columns import ColumnMapping, named_columns
from shardtune.data.token_cache import hash_file
from shardtune.errors import UserError

_REGISTRY = "dataset_info.json"
_HUB_FILES = re.compile(r"hf://datasets/(?P<name>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<files>.+))?")
_TAG_ROLES = {"user": "user", "assistant": "assistant", "system": "system"}
_TAG_ROLES |= {"observation": "tool", "function": "function_call"}


@dataclass(frozen=True)
class Source:
    """One data set, in either `files` or `table`: a list of rows or a `datasets.Dataset`."""

    name: str
    layout: ColumnMapping
    limit: int | None
    files: list[Path] = field(default_factory=list)
    table: Any = None
    reading: ReadOptions = field(default_factory=ReadOptions)
    # The size and the seed of a random sample of the rows, to which `limit` then applies.
    sample: tuple[int, int] | None = None

    def identity(self) -> list[Any]:
        """Return the data set's part of the cache's key, which changes whenever its rows do."""
        content: Any = [(file_kind(path), hash_file(path)) for path in self.files]
        if isinstance(self.table, list):
            digest = xxhash.xxh3_128()
            for row in self.table:
                digest.update(pickle.dumps(row))
            content = digest.hexdigest()
        elif self.table is not None:
            content = self.table._fingerprint
        return [content, repr(self.layout), self.limit, repr(self.reading), self.sample]

    def rows(self) -> Iterator[tuple[str, Any]]:
        """Return each row that is not blank, with its file and its place in it."""
        return self._sampled_rows(*self.sample) if self.sample else islice(self._filled_rows(), self.limit)

    def every_row(self) -> Iterator[Any]:
        """Return the rows whatever the limit, so that how they are read does not depend on it."""
        return (row for _, row in self._filled_rows())

    def _sampled_rows(self, size: int, seed: int) -> Iterator[tuple[str, Any]]:
        """Yield rows in a random order, then random repeats if they are too few, as LLaMA-Factory's `num_samples`."""
        if not (total := sum(1 for _ in self._filled_rows())):
            return
        size, generator = min(size, self.limit or size), np.random.default_rng(seed)
        order = generator.permutation(total)[:size].tolist()
        wanted = set(order)
        chosen = {number: row for number, row in enumerate(self._filled_rows()) if number in wanted}
        yield from (chosen[number] for number in order)
        yield from (chosen[int(generator.integers(total))] for _ in range(size - total))

    def _filled_rows(self) -> Iterator[tuple[str, Any]]:
        return ((place, row) for place, row in self._all_rows() if not _is_blank(row))

    def _all_rows(self) -> Iterator[tuple[str, Any]]:
        for path in self.files:
            name, rows = str(path), read_file(path, self.layout.header_score, self.reading)
            yield from ((f"{name} {place}", row) for place, row in rows)
        if isinstance(self.table, list):
            yield from ((f"{self.name} row {number}", row) for number, row in enumerate(self.table, 1))
        elif self.table is not None:
            rows = arrow_rows(iter(self.table), self.table.features)
            yield from ((f"{self.name} {place}", row) for place, row in rows)


def _is_blank(row: Any) -> bool:
    return row is None or (isinstance(row, dict) and all(value is None or value == "" for value in row.values()))


def _without_arrays(row: Any) -> Any:
    if not isinstance(row, Mapping):
        return row
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in row.items()}


def rows_source(name: str, rows: Any, options: Options) -> Source:
    """Return the data set of rows that were passed in memory."""
    is_dataset = hasattr(rows, "_fingerprint") and rows.format["type"] != "custom"
    table = rows.with_format(None) if is_dataset else [_without_arrays(row) for row in rows]
    return Source(name, ColumnMapping(named_columns(options.columns)), options.max_samples, table=table)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Turn a failure to open a path into a `UserError` that names the data set."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # pathlib raises the second for an unknown ~user.
        raise UserError(f"dataset: {name!r} cannot be opened: {error}") from error


def find_source(name: str, options: Options, evaluation: bool = False) -> Source:
    """Return the data set that a value of `dataset`, or with `evaluation` of `eval_dataset`, stands for."""
    with _naming(name):
        return _find_source(name, options, evaluation)


def _find_source(name: str, options: Options, evaluation: bool) -> Source:
    reading = ReadOptions(options.encoding, options.text_unit)
    source = Source(name, ColumnMapping(named_columns(options.columns)), options.max_samples, reading=reading)
    folder = _registry_folder(options)
    if options.dataset_dir and not folder.is_dir():
        raise UserError(f"dataset_dir: {options.dataset_dir!r} is not a folder.")
    registry = _registry_for(name, options)
    if name in registry:
        return _registered(source, registry[name], folder, options)
    location, split = _location_and_split(name)
    if hub := _HUB_FILES.fullmatch(location):
        splits = [split or ("train" if hub["files"] else options.dataset_split)]
        table = _load_hub(
            hub["name"], options.dataset_config, splits, data_files=hub["files"], revision=hub["revision"]
        )
        return replace(source, table=table)
    defaults = ["validation", "test", options.dataset_split] if evaluation else [options.dataset_split]
    splits = [split] if split else defaults
    if path := _local_path(location, options):
        if split and file_kind(path) == "workbook":
            source = replace(source, reading=replace(reading, sheet=split))
        # `datasets` calls a single file's only split "train".
        elif split not in ("", "train") and path.is_file():
            raise UserError(f"dataset: {name!r} names a split, but {path} is a single file. Leave out ':{split}'.")
        return _local(source, path, splits)
    if file_kind(Path(location)) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location):
        neighbours = map(str, Path(name).parent.glob("*"))
        similar = difflib.get_close_matches(name, [*registry, *neighbours], 1)
        raise UserError(
            f"dataset: {name!r} is not a file, a folder, a hub name (OWNER/NAME) or a name in {folder / _REGISTRY}."
            + (f" Did you mean {similar[0]!r}?" if similar else "")
        )
    return replace(source, table=_load_hub(location, options.dataset_config, splits))


def with_absolute_data(options: Options) -> Options:
    """Return the options, with data sets named so that they mean the same from any folder."""
    updates: dict[str, Any] = {}

    def absolute(name: str) -> str:
        if name in _registry_for(name, options):
            updates["dataset_dir"] = os.path.abspath(_registry_folder(options))  # noqa: PTH100
            return name
        location, _ = _location_and_split(name)
        path = None if _HUB_FILES.fullmatch(location) else _local_path(location, options)
        if path is None:
            return name
        here = Path.cwd() if path.exists() else glob.escape(str(Path.cwd()))
        return os.path.normpath(Path(here, path)) + name.removeprefix(location)

    for option in ("dataset", "eval_dataset"):
        for name in getattr(options, option):
            with _naming(name):
                updates.setdefault(option, []).append(absolute(name))
    return options.model_copy(update=updates)


def _location_and_split(name: str) -> tuple[str, str]:
    """Split `NAME:SPLIT` in two. The split may be empty, a slice such as `train[:10%]`, or a workbook's sheet."""
    if not Path(name).expanduser().exists():
        for pattern in (r"(?i)(.+\.xls[xm]):([^:/]+)", r"(.+):(\w+\[.*\])", r"(.+):([\w.+\[\]%-]+)"):
            if match := re.fullmatch(pattern, name):
                return match[1], match[2]
    return name, ""


def _local_path(location: str, options: Options) -> Path | None:
    """Return the file, folder or glob that is meant: one from here, or else one from `dataset_dir`."""
    paths = [Path(location).expanduser(), *([_registry_folder(options) / location] if options.dataset_dir else [])]
    return next(filter(_is_local, paths), None)


def _is_local(path: Path) -> bool:
    return path.exists() or bool(glob_files(path))


def _local(source: Source, path: Path, splits: list[str]) -> Source:
    """Return `source` with the files or the saved table that a local path stands for."""
    if (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow"))):
        from datasets import load_from_disk

        try:
            return replace(source, table=pick_split(load_from_disk(str(path)), source.name, splits))
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"dataset: {path} cannot be loaded: {error}") from error
    if path.is_dir():
        files = folder_files(path, splits, source.reading.text_unit)
    elif path.exists() and not path.is_file():
        raise UserError(f"dataset: {path} is not a regular file. Save its content to one.")
    else:
        files = [path] if path.is_file() else glob_files(path)
    # Other files are the same for every split, and so share their tokens.
    if any(file_kind(file) == "workbook" for file in files):
        source = replace(source, reading=replace(source.reading, splits=tuple(splits)))
    return replace(source, files=files)


def _load_hub(name: str, config: str | None, splits: list[str], **which: str | None) -> Any:
    from datasets import load_dataset

    try:
        loaded = load_dataset(name, config, split=splits[0] if len(splits) == 1 else None, **which)
    except Exception as error:  # The hub's client raises those of its HTTP library too.
        raise UserError(
            f"dataset: {name!r} is not a local path, and could not be loaded from the hub: {error}"
        ) from error
    return pick_split(loaded, name, splits)


def _registry_folder(options: Options) -> Path:
    return Path(options.dataset_dir or "data").expanduser()


def _registry_for(name: str, options: Options) -> dict[str, Any]:
    """Return the entries of `dataset_info.json`. Without `dataset_dir`, a path that exists is not looked up there."""
    is_path = not options.dataset_dir and Path(name).expanduser().exists()
    return {} if is_path else _read_registry(_registry_folder(options) / _REGISTRY)


def _read_registry(path: Path) -> dict[str, Any]:
    try:
        registry = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path}: cannot be read as JSON: {error}") from error
    if not isinstance(registry, dict):
        raise UserError(f"{path}: must hold an object that maps names to data sets.")
    return registry


def _registered_layout(entry: dict[str, Any], named: dict[str, str]) -> ColumnMapping:
    renamed = {"query": "input", "response": "completion", "kto_tag": "label"}
    renamed |= dict.fromkeys(["images", "videos", "audios"], "media")
    columns = {renamed.get(name, name): str(key) for name, key in entry.get("columns", {}).items() if key}
    if columns.keys() == {"prompt"}:
        columns = {"text": columns["prompt"]}
    tags = {name: str(value) for name, value in entry.get("tags", {}).items()}
    tags |= {f"role:{tags[f'{tag}_tag']}": role for tag, role in _TAG_ROLES.items() if f"{tag}_tag" in tags}
    return ColumnMapping(columns | named, only_these=bool(columns), tags=tags, input_separator="\n")


def _registered(source: Source, entry: Any, folder: Path, options: Options) -> Source:
    """Return `source` as an entry of LLaMA-Factory's `dataset_info.json` describes it."""
    where = f"{folder / _REGISTRY}: {source.name!r}"
    kinds = {"columns": dict, "tags": dict, "file_name": str, "hf_hub_url": str, "num_samples": int, "split": str}
    if not isinstance(entry, dict) or not all(isinstance(entry.get(key, kind()), kind) for key, kind in kinds.items()):
        raise UserError(f"{where} must be an object, with `columns` and `tags` as objects and its names as text.")
    if options.objective_traits.rows == "pairs" and not entry.get("ranking"):
        raise UserError(f'{where} lacks "ranking": true, which objective {options.objective} needs.')
    if entry.get("num_samples", 1) < 1:
        raise UserError(f"{where} has num_samples {entry['num_samples']}. Give at least 1, or remove it.")
    sample = (entry["num_samples"], options.seed) if "num_samples" in entry else None
    source = replace(source, layout=_registered_layout(entry, source.layout.columns), sample=sample)
    splits = [entry.get("split", "train")]
    if "hf_hub_url" in entry:
        table = _load_hub(entry["hf_hub_url"], entry.get("subset"), splits, data_dir=entry.get("folder"))
        return replace(source, table=table)
    if "file_name" not in entry:
        raise UserError(f"{where} has no `file_name` or `hf_hub_url`. Scripts and other hubs are not supported.")
    path = folder / entry["file_name"]
    if not _is_local(path):
        raise UserError(f"{where} names the file {path}, which does not exist.")
    return _local(source, path, splits)


def fetch_data(options: Options) -> None:
    """Download the tokenizer and the hub data sets, so that a run needs no network."""
    tokenizer_folder(options)
    for name in options.dataset:
        find_source(name, options)
    for name in options.eval_dataset:
        find_source(name, options, evaluation=True)
