"""Tokenized examples in memory-mapped files, made once and shared by every rank and run.

An entry is a folder. `tokens.bin` has every sequence's tokens as int32: the id where it is trained, and `~id` where it
is not. `index.bin` has one `INDEX_TYPE` record for each example, and `summary.json` the counts and a checksum of all.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from shardtune.console import notice
from shardtune.data.example import IGNORED, Example, TokenSequence
from shardtune.errors import UserError
from shardtune.files import publish
from shardtune.locks import holding

_BLOCK_TOKENS = 2**16
_SMALLEST_MAPPED_BYTES = 2**18
TOKENS, INDEX, SUMMARY = "tokens.bin", "index.bin", "summary.json"
# `second` is the length of a pair's rejected sequence, which follows the chosen one. `desirable` is -1 outside KTO.
INDEX_TYPE = np.dtype(
    [
        *(("start", "i8"), ("first", "i4"), ("second", "i4")),
        *(("row", "i8"), ("source", "i4"), ("desirable", "i1"), ("hash", "u8")),
    ]
)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "shardtune"
    return Path(os.environ.get("SHARDTUNE_CACHE") or default).expanduser()


def hash_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}.") from error
    return digest.hexdigest()


def _checksum(folder: Path, summary: dict[str, Any]) -> str:
    parts = [hash_file(folder / TOKENS), hash_file(folder / INDEX), summary]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def _read_summary(folder: Path) -> dict[str, Any]:
    """Return an entry's summary, unverified, or nothing if it has none that can be read."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return {}
    return summary if isinstance(summary, dict) else {}


def _verified_summary(folder: Path) -> dict[str, Any] | None:
    """Return the entry's summary, if every byte of the entry is as it was written."""
    summary = _read_summary(folder)
    checksum = summary.pop("checksum", None)
    try:
        return summary if checksum and checksum == _checksum(folder, summary) else None
    except UserError:
        return None


def open_store(
    key: Any, write: Callable[[Path], dict[str, Any]], stall_timeout: float
) -> tuple["Examples", dict[str, Any]]:
    """Return the examples cached under `key`, and their summary. One process calls `write`; the others wait for it."""
    root = cache_folder() / "data"
    folder = root / xxhash.xxh3_128_hexdigest(json.dumps(key).encode())
    if (summary := _verified_summary(folder)) is None:
        try:
            # The tokens are the user's data in another spelling.
            root.parent.mkdir(0o700, parents=True, exist_ok=True)
            root.mkdir(0o700, exist_ok=True)
            with holding(folder.with_suffix(".lock"), "tokenizing the same data", stall_timeout):
                summary = _verified_summary(folder) or _write_entry(folder, write)
        except OSError as error:
            raise UserError(f"The data cache {root} cannot be written: {error}. Set SHARDTUNE_CACHE.") from error
    return _examples_in(folder), summary


def stored_entries() -> Iterator[tuple["Examples", dict[str, Any]]]:
    """Yield every finished entry, whatever its key. None is verified: see `Examples.is_intact`."""
    for folder in sorted((cache_folder() / "data").glob("*")):
        if not folder.suffix and (summary := _read_summary(folder)):
            with contextlib.suppress(OSError, ValueError):
                yield _examples_in(folder), summary


def _write_entry(folder: Path, write: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """Have `write` fill a draft, add the summary that it returns, and publish it. The caller holds the entry's lock."""
    if folder.exists():
        notice(f"The cached tokens in {folder} are damaged, and are made again.", on_any_rank=True)
    partial = folder.with_suffix(".partial")
    for stale in (partial, folder):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir(0o700)
    try:
        summary = write(partial)
        (partial / SUMMARY).write_text(json.dumps(summary | {"checksum": _checksum(partial, summary)}))
        publish(partial, folder, durable=False)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return summary


def _examples_in(folder: Path) -> "Examples":
    return Examples(_array(folder / TOKENS, np.int32), _array(folder / INDEX, INDEX_TYPE))


def _array(path: Path, dtype: Any) -> np.ndarray:
    """Return a file as an array, mapped if it is large.

    Unlike `np.memmap` it leaves no file open: a run may have more evaluation sets than a process has files.
    """
    if path.stat().st_size < _SMALLEST_MAPPED_BYTES:
        return np.frombuffer(path.read_bytes(), dtype)
    import pyarrow

    with pyarrow.memory_map(os.fsencode(path)) as file:
        return np.frombuffer(file.read_buffer(), dtype)


def _unsigned(signed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and the labels of tokens as the cache stores them."""
    signed = signed.astype(np.int64)
    return np.maximum(signed, ~signed), np.where(signed >= 0, signed, IGNORED)


def _example(ids: np.ndarray, labels: np.ndarray, start: int, entry: tuple[int, ...]) -> Example:
    """Return the example of an index entry, whose tokens begin at `start` in `ids` and `labels`."""
    _, first, second, _, _, desirable, _ = entry
    middle = start + first
    sequences: tuple[TokenSequence, ...] = (TokenSequence(ids[start:middle], labels[start:middle]),)
    if second:
        sequences += (TokenSequence(ids[middle : middle + second], labels[middle : middle + second]),)
    return Example(sequences, None if desirable < 0 else bool(desirable))


class Examples:
    """A sequence of examples. `rows` and `sources` give the row and the data set that each came from."""

    def __init__(self, tokens: np.ndarray, index: np.ndarray) -> None:
        self._tokens, self._index = tokens, index
        self.rows, self.sources = index["row"], index["source"]

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, position: int) -> Example:
        entry = self._index[position].item()
        start, first, second = entry[:3]
        ids, labels = _unsigned(self._tokens[start : start + first + second])
        return _example(ids, labels, 0, entry)

    def __iter__(self) -> Iterator[Example]:
        for start, tokens, entries in self._blocks():
            ids, labels = _unsigned(tokens)
            yield from (_example(ids, labels, entry[0] - start, entry) for entry in entries.tolist())

    def _blocks(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield stretches of the token file: where each starts, its tokens, and the index entries that lie in it."""
        ends = self._index["start"] + self.lengths
        position = 0
        while position < len(self):
            start = int(self._index["start"][position])
            stop = max(position + 1, int(np.searchsorted(ends, start + _BLOCK_TOKENS)))
            yield start, self._tokens[start : ends[stop - 1]], self._index[position:stop]
            position = stop

    def where(self, mask: np.ndarray) -> "Examples":
        """Return the examples for which `mask` is true. No token is copied."""
        return Examples(self._tokens, self._index[mask])

    @cached_property
    def lengths(self) -> np.ndarray:
        """The tokens of each example, with both sequences of a pair."""
        return self._index["first"].astype(np.int64) + self._index["second"]

    @cached_property
    def sequence_lengths(self) -> np.ndarray:
        """The length of each example's longest sequence."""
        return np.maximum(self._index["first"], self._index["second"])

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the examples' tokens, labels and order. Stored runs hold it, so it must never change."""
        return xxhash.xxh3_128_hexdigest(self._index["hash"].tobytes() + self._index["desirable"].tobytes())

    def is_intact(self) -> bool:
        """Return whether each example's tokens have the hash that `fingerprint` is made from."""
        for position in range(len(self)):
            start, first, second, *_, digest = self._index[position].item()
            tokens = self._tokens[start : start + first + second]
            if len(tokens) != first + second or xxhash.xxh3_64_intdigest(tokens.tobytes(), seed=first) != digest:
                return False
        return True

    def _trained_tokens(self) -> Iterator[np.ndarray]:
        """Yield the ids of the tokens that are in the loss, a block at a time."""
        for start, tokens, entries in self._blocks():
            # Marks where each sequence's predicted tokens begin and end: rows set aside lie between the examples.
            edges = np.zeros(len(tokens) + 1, np.int8)
            begins, middles = entries["start"] - start, entries["start"] - start + entries["first"]
            paired = entries["second"] > 0
            for begin, end in ((begins, middles), (middles[paired], (middles + entries["second"])[paired])):
                edges[begin + 1] += 1
                edges[end] -= 1
            yield tokens[np.cumsum(edges[:-1], dtype=np.int8).view(bool) & (tokens >= 0)]

    def count_trained_tokens(self) -> int:
        return sum(map(len, self._trained_tokens()))

    def trained_token_ids(self, largest_id: int) -> np.ndarray:
        """Return the distinct ids of the tokens that are in the loss, in order."""
        seen = np.zeros(largest_id + 1, bool)
        for tokens in self._trained_tokens():
            seen[tokens] = True
        return np.flatnonzero(seen)
