"""Tokenize data sets into a cache entry, on every core and in bounded memory."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from shardtune.config.options import Options
from shardtune.console import notice
from shardtune.data.chat.added import hidden_ids
from shardtune.data.chat.encode import Encoder
from shardtune.data.chat.length import cut_turns, has_trained_token, split_document
from shardtune.data.chat.tokenizer import has_raw_template, lacks_template
from shardtune.data.reading.readers import TOO_DEEP
from shardtune.data.rows.advice import as_flag_text
from shardtune.data.rows.forms import Chat, ParsedRow, RawPrompts, Text, Tokens
from shardtune.data.rows.messages import BadRow
from shardtune.data.rows.reader import RowReader
from shardtune.data.sources import Source
from shardtune.data.token_cache import INDEX, INDEX_TYPE, TOKENS
from shardtune.errors import RunError, UserError

_BATCH_ROWS, _BATCH_CHARACTERS = 256, 2**20
# One process reads the rows, and cannot feed more.
_MOST_WORKERS = 8
_PREVIEW_EXAMPLES = 3
_SECONDS_BETWEEN_NOTICES = 10
_MIXED_PROMPTS = (
    "text prompts are joined raw, while the other rows, `chat` and the exports use the template. "
    "Name a --chat_template to treat all alike"
)


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of one data set, each after its place in its file."""

    source: int
    first_row: int
    rows: list[tuple[str, Any]]


@dataclass(frozen=True)
class Tokenized:
    """A batch's share of a cache entry, and what its rows add to the entry's summary."""

    tokens: np.ndarray
    index: np.ndarray
    counts: Counter[str]
    notes: Counter[str]
    stop_ids: set[int]
    fields: set[str]
    # What serving the run must know: "raw" and "template" for its prompts, and "tools".
    traits: set[str]
    source: int
    labels: dict[str, Any]


class CacheBuilder:
    """Reads, checks and tokenizes some data sets into one cache entry, as examples of up to `limit` tokens."""

    def __init__(self, sources: list[Source], options: Options, limit: int, encoder: Encoder) -> None:
        self.sources, self.options, self.limit, self.encoder = sources, options, limit, encoder
        self.counts: Counter[str] = Counter()
        self.notes = encoder.notes
        self.joins = _text_to_join(encoder.tokenizer, options)
        self.readers = [
            RowReader(source.layout, options, self.notes, self.joins, source.every_row) for source in sources
        ]
        self.traits: set[str] = set()

    def write(self, folder: Path) -> dict[str, Any]:
        """Write the tokens and the index to `folder`, and return the entry's summary."""
        counts: Counter[str] = Counter()
        notes: Counter[str] = Counter()
        stop_ids: set[int] = set()
        fields: set[str] = set()
        traits: set[str] = set()
        special_ids, spoken = np.array(hidden_ids(self.encoder.template), np.int32), set[int]()
        labels: list[dict[str, Any]] = [{} for _ in self.sources]
        preview: list[Any] = []
        written, largest, noticed = 0, -1, time.monotonic()
        with (folder / TOKENS).open("wb") as tokens, (folder / INDEX).open("wb") as index:
            for done in self._tokenize_all():
                preview += [
                    self._preview(done.tokens, entry) for entry in done.index[: _PREVIEW_EXAMPLES - len(preview)]
                ]
                done.index["start"] += written
                written += len(done.tokens)
                tokens.write(done.tokens.tobytes())
                index.write(done.index.tobytes())
                largest = max(largest, int(done.tokens.max(initial=-1)), ~int(done.tokens.min(initial=0)))
                counts, notes = counts + done.counts, notes + done.notes
                stop_ids, fields, traits = stop_ids | done.stop_ids, fields | done.fields, traits | done.traits
                labels[done.source] = done.labels | labels[done.source]
                _check_labels(self.sources[done.source], labels[done.source])
                if "template" in traits or "raw" in traits:
                    spoken.update(special_ids[np.isin(special_ids, done.tokens)].tolist())
                if time.monotonic() - noticed > _SECONDS_BETWEEN_NOTICES:
                    notice(f"Tokenizing: {counts['rows']:,} rows so far")
                    noticed = time.monotonic()
        if traits >= {"raw", "template"}:
            notes[_MIXED_PROMPTS] = counts["raw"]
        summary = {"counts": counts, "notes": notes, "stop_ids": sorted(stop_ids), "fields": sorted(fields)}
        return summary | {
            "largest_id": largest,
            "preview": preview,
            "traits": sorted(traits),
            "spoken_ids": sorted(spoken),
        }

    def _preview(self, tokens: np.ndarray, entry: np.void) -> list[list[tuple[str, bool]]]:
        """Return each of the example's sequences as runs of text, so that showing it needs no tokenizer."""
        start, first, second = entry.item()[:3]
        sequences = []
        for sequence in filter(len, np.split(tokens[start : start + first + second], [first])):
            runs = groupby(sequence.tolist(), key=lambda token: token >= 0)
            decode = self.encoder.tokenizer.decode if len(self.encoder.tokenizer) else str
            sequences.append([(decode([max(token, ~token) for token in run]), trained) for trained, run in runs])
        return sequences

    def _batches(self) -> Iterator[Batch]:
        first_row = 0
        for number, source in enumerate(self.sources):
            rows, before = source.rows(), first_row
            while batch := _next_rows(rows):
                yield Batch(number, first_row, batch)
                first_row += len(batch)
            if first_row == before:
                raise UserError(f"dataset: {source.name} has no rows.")

    def _tokenize_all(self) -> Iterator[Tokenized]:
        """Yield every batch's tokens in order, from worker processes if there are enough batches and cores."""
        batches = self._batches()
        # Small data is done sooner than workers start, and the first batch teaches them the template's ways.
        yield from map(self.tokenize, islice(batches, 2))
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
        if cores == 1 or multiprocessing.current_process().daemon:
            yield from map(self.tokenize, batches)
        elif (third := next(batches, None)) is not None:
            yield from self._in_workers(chain([third], batches), min(cores, _MOST_WORKERS))

    def _in_workers(self, batches: Iterator[Batch], workers: int) -> Iterator[Tokenized]:
        # Forked workers inherit the tokenizer, import nothing, and never touch the parent's GPU.
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (self,))
        pending: deque[Future[Tokenized]] = deque()
        try:
            for batch in batches:
                pending.append(pool.submit(_tokenize_in_worker, batch))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
        except BrokenProcessPool as error:
            raise RunError("A tokenizing process was killed, most likely for lack of memory.") from error
        finally:
            pool.shutdown(cancel_futures=True)

    def tokenize(self, batch: Batch) -> Tokenized:
        """Return the tokens of a batch of rows. A bad row raises `UserError` with its place."""
        self.counts.clear()
        self.notes.clear()
        reader = self.readers[batch.source]
        arrays, entries, start = [np.empty(0, np.int32)], [], 0
        for number, (place, row) in enumerate(batch.rows, batch.first_row):
            try:
                examples = [(record, example) for record in reader.read(row) for example in self._examples(record)]
            except (BadRow, RecursionError) as error:
                raise UserError(f"{place}: {error if isinstance(error, BadRow) else TOO_DEEP}.") from None
            for record, sequences in examples:
                first, second = len(sequences[0]), sum(map(len, sequences[1:]))
                digest = xxhash.xxh3_64_intdigest(b"".join(sequences), seed=first)  # type: ignore[arg-type]
                desirable = -1 if record.desirable is None else record.desirable
                entries.append((start, first, second, number, batch.source, desirable, digest))
                arrays += sequences
                start += first + second
        self.counts["rows"] = len(batch.rows)
        tokens, index = np.concatenate(arrays), np.array(entries, INDEX_TYPE)
        return Tokenized(
            tokens,
            index,
            +self.counts,
            +self.notes,
            self.encoder.stop_ids,
            set(reader.keys_seen),
            self.traits,
            batch.source,
            reader.labels_seen,
        )

    def _examples(self, record: ParsedRow) -> list[list[np.ndarray]]:
        """Return the examples that a row becomes, each as a list of its one or two sequences."""
        item = record.items[0]
        self._note_traits(item)
        # cut_turns shortens a prompt until its reply fits, however late that reply comes.
        limit = None if self.options.overlong == "cut_turns" else self.limit
        encoded = [self.encoder.encode(item, limit) for item in record.items]
        if isinstance(item, Text) and item.prompt is None and record.desirable is None:
            # An empty document would teach the model to stop at once.
            (tokens,) = encoded[0]
            pieces = split_document(tokens, self.limit, self.encoder.leading_ids) if item.completion.strip() else []
            examples = [[piece] for piece in pieces if has_trained_token(piece)]
            self.counts["split"] += len(pieces) > 1
            self.counts["untrained"] += not examples
            return examples
        # Each is cut as it comes, so that a long conversation's many prompts are never held whole.
        fitted = [self._fit(list(one)) for one in zip(*encoded, strict=False) if all(map(has_trained_token, one))]
        if not fitted:
            self.counts["untrained"] += 1
        return [example for example in fitted if example]

    def _note_traits(self, item: Chat | Text | Tokens) -> None:
        if isinstance(item, Chat):
            self.traits.add("template")
            if item.tools or any("tool_calls" in turn or turn["role"] == "tool" for turn in item.messages):
                self.traits.add("tools")
        elif isinstance(item, Text) and item.prompt is not None and self.joins != "never":
            self.traits.add("raw")
            self.counts["raw"] += 1

    def _fit(self, sequences: list[np.ndarray]) -> list[np.ndarray] | None:
        """Return an example's sequences within the limit, as `overlong` says, or None if it is dropped."""
        if max(map(len, sequences)) <= self.limit:
            return sequences
        if self.options.overlong == "cut_turns":
            sequences = cut_turns(sequences, self.limit)
        sequences = [sequence[: self.limit].copy() for sequence in sequences]
        kept = self.options.overlong != "drop" and all(map(has_trained_token, sequences))
        self.counts["cut" if kept else "dropped"] += 1
        return sequences if kept else None


def _check_labels(source: Source, seen: dict[str, Any]) -> None:
    """Refuse a data set whose labels mix false values with classes.

    Among labels such as 0, 1 and 2, a 0 is a class rather than a verdict on the reply.
    """
    if seen.keys() == {"false", "other"}:
        key, other = seen["other"]
        raise UserError(
            f"{source.name}: the column {key!r} holds {seen['false']!r}, which marks a reply that is not to be "
            f"trained, but also {other!r:.80}, which is neither true nor false. "
            f"Add {as_flag_text(source.layout.columns | {'label': ''})} to train on every row."
        )


def _text_to_join(tokenizer: Any, options: Options) -> RawPrompts:
    """Return which text prompts are joined to their replies without the template."""
    if has_raw_template(tokenizer):
        return "all"
    is_raw = options.text_prompts == "raw" or lacks_template(tokenizer)
    return "standard" if is_raw and not options.chat_template else "never"


def _next_rows(rows: Iterator[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Return a batch of rows: few, if they hold whole books."""
    batch, characters = [], 0
    for place, row in islice(rows, _BATCH_ROWS):
        batch.append((place, row))
        if isinstance(row, dict):
            characters += sum(len(value) for value in row.values() if isinstance(value, str))
        if characters > _BATCH_CHARACTERS:
            break
    return batch


_builder: CacheBuilder


def _start_worker(builder: CacheBuilder) -> None:
    global _builder
    _builder = builder
    # A collection would write to every inherited object, and so copy the parent's memory.
    gc.freeze()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    # An orphan would hold the cache's lock for ever.
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _tokenize_in_worker(batch: Batch) -> Tokenized:
    return _builder.tokenize(batch)
