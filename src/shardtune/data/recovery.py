"""Find in the cache the very tokens that a stored run began with, by their fingerprints."""

from functools import cache
from typing import Any

import numpy as np

from shardtune.config.options import Options
from shardtune.data.chat.tokenizer import (
    load_tokenizer,
)
from shardtune.data.prepare import Data, held_out_name, short_names, split_validation, summary_fields
from shardtune.data.sources import find_source
from shardtune.data.token_cache import Examples, stored_entries
from shardtune.errors import UserError


def with_stored_tokens(
    data: Data | None, train_fingerprint: str, eval_fingerprints: list[str], options: Options
) -> Data | None:
    """Return `data` with the cached examples that have these fingerprints, or None if the cache lacks any of them.

    A run must resume on the tokens that it began with, even if its rows would now be read differently. Where they would
    now be refused there is no `data`, and `options` must be those of the run's `run.yaml`.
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
        **summary_fields(summaries),
        get_tokenizer=data.get_tokenizer if data else cache(lambda: load_tokenizer(options, options.revision)),
    )


def _find_stored(fingerprints: list[str], training: Options | None) -> tuple[list[Examples], dict[str, Any]] | None:
    """Return the entry whose parts have these fingerprints.

    `training` gives the options that split and mix a training set.
    """
    for examples, summary in stored_entries():
        # The same tokens from other files would be mixed differently.
        if training and training.dataset_weights and len(np.unique(examples.sources)) != len(training.dataset_weights):
            continue
        try:
            parts = list(split_validation(examples, training)) if training and training.val_size else [examples]
        except UserError:
            continue
        if [part.fingerprint for part in parts] == fingerprints and examples.is_intact():
            return parts, summary
    return None


def _evaluation_names(options: Options) -> list[str]:
    names = short_names([find_source(name, options, evaluation=True) for name in options.eval_dataset])
    return [held_out_name(names), *names] if options.val_size else names
