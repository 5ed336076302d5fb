"""From the options to the examples of a run."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shardtune.config.options import Options
from shardtune.console import notice
from shardtune.data.cache_key import file_stamp, require_unchanged, tokenizing_settings
from shardtune.data.chat.encode import Encoder
from shardtune.data.chat.tokenizer import (
    as_trained,
    load_tokenizer,
    model_folder,
    stop_tokens,
    tokenizer_folder,
)
from shardtune.data.reading.readers import BINARY_KINDS, file_kind
from shardtune.data.rows.columns import named_columns
from shardtune.data.sources import Source, find_source, rows_source
from shardtune.data.token_cache import Examples, open_store
from shardtune.data.tokenizing import CacheBuilder
from shardtune.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["Data", "Examples", "prepare_data"]

_NO_LIMIT = 2**31 - 1


@dataclass
class Data:
    """A run's tokenized training and evaluation examples.

    `counts` and `preview` describe `dataset` as a whole, with any rows that `val_size` set aside.
    """

    train: Examples
    evals: dict[str, Examples]
    max_length: int
    largest_token_id: int
    stop_token_ids: list[int]
    counts: dict[str, int]
    preview: list[list[list[tuple[str, bool]]]]
    get_tokenizer: Callable[[], "PreTrainedTokenizerBase"]

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """The tokenizer, loaded on first use: cached data needs none, and importing Transformers takes seconds."""
        return self.get_tokenizer()

    @cached_property
    def fingerprint(self) -> str:
        return self.train.fingerprint

    @cached_property
    def trained_token_ids(self) -> np.ndarray:
        return self.train.trained_token_ids(self.largest_token_id)


def prepare_data(
    options: Options,
    context_length: int | None,
    revision: str | None = None,
    rows: Iterable[Any] | None = None,
    eval_rows: Iterable[Any] | None = None,
    now: datetime | None = None,
) -> Data:
    """Read, check and tokenize the run's data, or find it in the cache. No collective is involved.

    `now` is the moment shown by a template that prints the date.
    """
    now = now or datetime.now()
    sources = [find_source(name, options) for name in options.dataset]
    sources += [] if rows is None else [rows_source("rows", rows, options)]
    eval_sources = [find_source(name, options, evaluation=True) for name in options.eval_dataset]
    eval_sources += [] if eval_rows is None else [rows_source("eval_rows", eval_rows, options)]
    _check_options(options, sources, eval_sources)

    limit = options.max_length or context_length or _NO_LIMIT
    folder = tokenizer_folder(options, revision)
    tokenizer = cache(lambda: load_tokenizer(options, revision))
    stops_folder = model_folder(options, revision) if options.adapter else folder
    settings = tokenizing_settings(options, folder, stops_folder, limit, now)
    summaries = []

    def load(group: list[Source]) -> Examples:
        def write(entry: Path) -> dict[str, Any]:
            stops = stop_tokens(tokenizer(), stops_folder)
            builder = CacheBuilder(group, options, limit, Encoder(tokenizer(), stops, options, now))
            try:
                return builder.write(entry)
            finally:
                # Also after a bad row, of which the change is then the likely cause.
                require_unchanged(stamps)

        stamps = {path: file_stamp(path) for source in group for path in source.files}
        key = [settings, [source.identity() for source in group]]
        examples, summary = open_store(key, write, options.stall_timeout)
        _report(", ".join(source.name for source in group), summary, len(examples), options, limit)
        summaries.append(summary)
        return examples

    train = load(sources)
    evals = {name: load([source]) for name, source in zip(short_names(eval_sources), eval_sources, strict=True)}
    for name, column in named_columns(options.columns).items():
        if not any(name in summary["fields"] for summary in summaries):
            raise UserError(f"columns: no row has a column {column!r}. Check its spelling.")
    longest = max(int(examples.sequence_lengths.max()) for examples in [train, *evals.values()])
    if context_length and longest > context_length:
        notice(f"max_length lets examples reach {longest:,} tokens, beyond the model's context of {context_length:,}.")
    if options.val_size:
        train, held_out = split_validation(train, options)
        evals = {held_out_name(evals): held_out} | evals
    return Data(
        train=train,
        evals=evals,
        max_length=longest if limit == _NO_LIMIT else limit,
        **summary_fields(summaries),
        get_tokenizer=cache(lambda: as_trained(tokenizer(), summaries[0])),
    )


def summary_fields(summaries: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the fields of `Data` that come from the cache's summaries, of which the training set's is the first."""
    return {
        "largest_token_id": max(summary["largest_id"] for summary in summaries),
        "stop_token_ids": summaries[0]["stop_ids"],
        "counts": summaries[0]["counts"],
        "preview": summaries[0]["preview"],
    }


def held_out_name(taken: Container[str]) -> str:
    """Return the name under which the rows of `val_size` are evaluated."""
    return "val_size" if "validation" in taken else "validation"


def _check_options(options: Options, sources: list[Source], eval_sources: list[Source]) -> None:
    if not sources:
        raise UserError("No data is given. Add --dataset with a file, a folder or a hub name.")
    weights = options.dataset_weights
    if weights and (len(weights) != len(sources) or min(weights) < 0 or not sum(weights)):
        raise UserError(
            f"dataset_weights: {weights} must be one weight for each of the {len(sources)} data sets, "
            "none negative and not all zero."
        )
    if options.dataset_config and all(source.table is None for source in sources + eval_sources):
        raise UserError(f"dataset_config: {options.dataset_config!r} applies to hub data sets, and none is given.")
    kinds = {file_kind(path) for source in sources + eval_sources for path in source.files}
    if options.encoding and kinds <= set(BINARY_KINDS):
        notice(f"encoding: {options.encoding!r} has no effect, since no JSON, CSV or text file is read.")
    are_files = all(Path(source.name).is_file() for source in sources)
    if options.dataset_split != "train" and are_files and "workbook" not in kinds:
        notice(f"dataset_split: {options.dataset_split!r} has no effect, since a single file has no splits.")
    if options.train_on == "all" and options.objective_traits.is_preference:
        raise UserError(
            f"train_on: 'all' does not apply to {options.objective}, which scores the last reply. Remove it."
        )


def short_names(sources: list[Source]) -> list[str]:
    """Return file names without their endings, where those tell the data sets apart."""
    short = [Path(source.name).name.partition(".")[0] if len(source.files) == 1 else source.name for source in sources]
    uses = Counter(short)
    return [name if name and uses[name] == 1 else s.name for name, s in zip(short, sources, strict=True)]


def _report(name: str, summary: dict[str, Any], examples: int, options: Options, limit: int) -> None:
    """Say what was cut, dropped or rewritten in a data set, and raise if no example is left."""
    counts = summary["counts"]
    over = f"max_length ({limit:,}{'' if options.max_length else ', the context of the model'})"
    if not examples:
        if counts.get("dropped"):
            raise UserError(f"{name}: no trained token is left within {over}. Raise max_length.")
        raise UserError(f"{name}: no row has a token to train on. Check the labels and the turns' weights.")
    reason = "" if options.overlong == "drop" else " with no trained token left"
    texts = {
        "cut": f"examples were cut to {over}",
        "dropped": f"examples over {over} were dropped{reason}",
        "untrained": "rows were dropped because they are empty or mark no token as trained",
        "split": f"texts were split into pieces of {over}",
    }
    lines = {text: counts[kind] for kind, text in texts.items() if counts.get(kind)} | summary["notes"]
    for text, count in lines.items():
        notice(f"{name}: {count:,} {text}.")


def split_validation(examples: Examples, options: Options) -> tuple[Examples, Examples]:
    """Return the examples to train on, and those that `val_size` holds out.

    They are the rows that `datasets.train_test_split` picks with this seed. A row's examples stay together.
    """
    units = examples.rows
    if len(np.unique(units)) == 1:
        # A lone document, such as a book, can only be divided by its pieces.
        units = np.arange(len(examples))
    rows = np.unique(units)
    count = math.ceil(options.val_size * len(rows)) if options.val_size < 1 else int(options.val_size)
    if count >= len(rows) or (options.val_size > 1 and options.val_size % 1):
        raise UserError(
            f"val_size: {options.val_size:g} must be a share or a whole number that leaves some of the "
            f"{len(rows):,} rows to train on."
        )
    held_out = np.isin(units, rows[np.random.default_rng(options.seed).permutation(len(rows))[:count]])
    return examples.where(~held_out), examples.where(held_out)
