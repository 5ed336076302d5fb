"""From the options to the examples of a run."""

import math
import os
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shardtune.config.options import Options
from shardtune.console import notice
from shardtune.data.chat.encode import Encoder
from shardtune.data.chat.tokenizer import (
    TOKENIZER_FILES,
    as_trained,
    load_tokenizer,
    model_folder,
    stop_tokens,
    template_text,
    tokenizer_folder,
)
from shardtune.data.reading.readers import BINARY_KINDS, file_kind
from shardtune.data.rows.columns import named_columns
from shardtune.data.sources import Source, find_source, rows_source
from shardtune.data.token_cache import Examples, hash_file, open_store, stored_entries
from shardtune.data.tokenizing import Builder
from shardtune.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["Data", "Examples", "prepare_data", "with_stored_tokens"]

_TEMPLATE_HOLDERS = ("tokenizer_config.json", "chat_template.json")
_NO_LIMIT = 2**31 - 1
_SHAPING_OPTIONS = {
    "chat_template",
    "train_separators",
    "objective",
    "system_prompt",
    "train_on",
    "overlong",
    "added_tokens",
    "trust_remote_code",
    "encoding",
    "text_unit",
    "text_prompts",
    "other_columns",
}


@dataclass
class Data:
    """`counts` and `preview` describe `dataset` as a whole, with any rows that `val_size` set aside."""

    train: Examples
    evals: dict[str, Examples]
    max_length: int
    largest_token_id: int
    stop_token_ids: list[int]
    counts: dict[str, int]
    preview: list[list[list[tuple[str, bool]]]]
    _load_tokenizer: Callable[[], "PreTrainedTokenizerBase"]

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """Loaded on first use: cached data needs none, and importing Transformers takes seconds."""
        return self._load_tokenizer()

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
    settings = _settings(options, folder, stops_folder, limit, now)
    summaries = []

    def load(group: list[Source]) -> Examples:
        def write(entry: Path) -> dict[str, Any]:
            stops = stop_tokens(tokenizer(), stops_folder)
            builder = Builder(group, options, limit, Encoder(tokenizer(), stops, options, now))
            try:
                return builder.write(entry)
            finally:
                # Also after a bad row, of which the change is then the likely cause.
                _require_unchanged(stamps)

        stamps = {path: _stamp(path) for source in group for path in source.files}
        key = [settings, [source.identity() for source in group]]
        examples, summary = open_store(key, write, options.stall_timeout)
        _report(", ".join(source.name for source in group), summary, len(examples), options, limit)
        summaries.append(summary)
        return examples

    train = load(sources)
    evals = {name: load([source]) for name, source in zip(_short_names(eval_sources), eval_sources, strict=True)}
    for name, column in named_columns(options.columns).items():
        if not any(name in summary["fields"] for summary in summaries):
            raise UserError(f"columns: no row has a column {column!r}. Check its spelling.")
    longest = max(int(examples.sequence_lengths.max()) for examples in [train, *evals.values()])
    if context_length and longest > context_length:
        notice(f"max_length lets examples reach {longest:,} tokens, beyond the model's context of {context_length:,}.")
    if options.val_size:
        train, held_out = _set_aside(train, options)
        evals = {_held_out_name(evals): held_out} | evals
    return Data(
        train=train,
        evals=evals,
        max_length=longest if limit == _NO_LIMIT else limit,
        **_described(summaries),
        _load_tokenizer=cache(lambda: as_trained(tokenizer(), summaries[0])),
    )


def with_stored_tokens(
    data: Data | None, train_fingerprint: str, eval_fingerprints: list[str], options: Options
) -> Data | None:
    """`data` with the cached examples that have these fingerprints, or None if the cache lacks any of them.

    A run must resume on the tokens that it began with, even if its rows would now be read differently.
    Where they would now be refused there is no `data`, and `options` must be those of the run's `run.yaml`.
    """
    fingerprints = [train_fingerprint, *eval_fingerprints]
    if data and [part.fingerprint for part in (data.train, *data.evals.values())] == fingerprints:
        return data
    own_count = 2 if options.val_size else 1
    found = [
        _find_stored(fingerprints[:own_count], options),
        *(_find_stored([fingerprint], None) for fingerprint in fingerprints[own_count:]),
    ]
    entries = [entry for entry in found if entry]
    names = list(data.evals) if data else _evaluation_names(options)
    if len(entries) < len(found) or len(names) != len(eval_fingerprints):
        return None
    train, *evals = (part for parts, _ in entries for part in parts)
    summaries = [summary for _, summary in entries]
    longest = max(int(examples.sequence_lengths.max()) for examples in [train, *evals])
    return Data(
        train=train,
        evals=dict(zip(names, evals, strict=True)),
        max_length=options.max_length or longest,
        **_described(summaries),
        _load_tokenizer=data._load_tokenizer if data else cache(lambda: load_tokenizer(options, options.revision)),
    )


def _find_stored(fingerprints: list[str], training: Options | None) -> tuple[list[Examples], dict[str, Any]] | None:
    """The entry whose parts have these fingerprints. `training` gives the options that split and mix a training set."""
    for examples, summary in stored_entries():
        # The same tokens from other files would be mixed differently.
        if training and training.dataset_weights and len(np.unique(examples.sources)) != len(training.dataset_weights):
            continue
        try:
            parts = list(_set_aside(examples, training)) if training and training.val_size else [examples]
        except UserError:
            continue
        if [part.fingerprint for part in parts] == fingerprints and examples.is_intact():
            return parts, summary
    return None


def _described(summaries: list[dict[str, Any]]) -> dict[str, Any]:
    """The fields of `Data` that come from the cache's summaries, of which the training set's is the first."""
    return {
        "largest_token_id": max(summary["largest_id"] for summary in summaries),
        "stop_token_ids": summaries[0]["stop_ids"],
        "counts": summaries[0]["counts"],
        "preview": summaries[0]["preview"],
    }


def _evaluation_names(options: Options) -> list[str]:
    names = _short_names([find_source(name, options, evaluation=True) for name in options.eval_dataset])
    return [_held_out_name(names), *names] if options.val_size else names


def _held_out_name(taken: Container[str]) -> str:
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


def _settings(options: Options, folder: Path, stops_folder: Path, limit: int, now: datetime) -> list[Any]:
    """Everything but the rows that decides the tokens, this package's code included."""
    package = Path(__file__).parent
    patterns = TOKENIZER_FILES + ["*.py"] * options.trust_remote_code
    files = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    files |= set(stops_folder.glob("generation_config.json"))
    files_by_name = sorted((path.name, hash_file(path)) for path in files)
    code = [hash_file(path) for path in sorted([*package.rglob("*.py"), *package.rglob("*.jinja")])]
    template = options.chat_template and template_text(options.chat_template)
    shaping = {name: getattr(options, name) for name in sorted(_SHAPING_OPTIONS)}
    own = (path for path in files if path.suffix == ".jinja" or path.name in _TEMPLATE_HOLDERS)
    is_dated = "strftime_now" in template if template else any(b"strftime_now" in path.read_bytes() for path in own)
    versions = [version("transformers"), version("tokenizers")]
    return [files_by_name, code, versions, template, shaping, limit, is_dated and str(now.date())]


def _stamp(path: Path) -> tuple[int, ...] | None:
    """Changes with every write. A second checksum would miss a file that was emptied and written again as it was."""
    try:
        # Opening it makes an NFS client ask the server.
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _require_unchanged(stamps: dict[Path, tuple[int, ...] | None]) -> None:
    """Rows that are not those of the key's checksum must never reach the cache."""
    for path, stamp in stamps.items():
        if _stamp(path) != stamp:
            raise UserError(f"{path} changed while it was being read. Run the command again once it is complete.")


def _short_names(sources: list[Source]) -> list[str]:
    """File names without their endings, where those tell the data sets apart."""
    short = [Path(source.name).name.partition(".")[0] if len(source.files) == 1 else source.name for source in sources]
    uses = Counter(short)
    return [name if name and uses[name] == 1 else s.name for name, s in zip(short, sources, strict=True)]


def _report(name: str, summary: dict[str, Any], examples: int, options: Options, limit: int) -> None:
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


def _set_aside(examples: Examples, options: Options) -> tuple[Examples, Examples]:
    """The rows that `datasets.train_test_split` picks with this seed. A row's examples stay together."""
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
