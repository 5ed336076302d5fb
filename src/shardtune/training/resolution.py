"""Resolving a command's options, once, into a run. Every function here is collective.

Options leave values open that only the inputs or the machine can tell. They are settled here: first those that define
the run, which decide whether it continues an earlier one, and then the hardware's. Nothing changes them afterwards.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from functools import cache, partial
from typing import Any

from shardtune.activity import set_stage, transferring
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.data.prepare import Data, prepare_data
from shardtune.data.sources import with_absolute_data
from shardtune.data.steps import Steps
from shardtune.errors import UserError
from shardtune.parallel.agree import on_first_rank
from shardtune.parallel.placement import Placement
from shardtune.parallel.ranks import Ranks
from shardtune.runs.first_release import has_tokens_of, with_first_defaults, with_first_tokens
from shardtune.runs.identity import Identity
from shardtune.runs.resume import pinned_inputs, run_to_continue
from shardtune.training.planning import Setup, Shortfall, choose_hardware, choose_setup
from shardtune.training.schedule import warmup_steps

RowsInMemory = Iterable[dict[str, Any]] | None


@dataclass(frozen=True)
class Inputs:
    """What defines a run, the same on every rank."""

    options: Options
    source: ModelSource
    data: Data
    # None for an evaluation.
    steps: Steps | None
    # The date that chat templates are given.
    began: date
    from_first_release: bool = False


@dataclass(frozen=True)
class Run:
    """A run on this hardware. Its options have no open value left, and are what `run.yaml` stores."""

    options: Options
    source: ModelSource
    data: Data
    steps: Steps | None
    setup: Setup
    ranks: Ranks

    @property
    def placement(self) -> Placement:
        return self.setup.placement

    @property
    def is_training(self) -> bool:
        return self.steps is not None


def read_evaluation_inputs(options: Options, ranks: Ranks) -> Inputs:
    return _read_inputs(options, ranks, on_first_rank(ranks, date.today))


def read_training_inputs(
    options: Options, ranks: Ranks, rows: RowsInMemory = None, eval_rows: RowsInMemory = None
) -> Inputs:
    """Read the model's config and the data, as the run in `output_dir` read them if this command may continue it."""
    saved = on_first_rank(ranks, lambda: run_to_continue(options))
    with transferring("finding the adapter"):
        pins, began = on_first_rank(ranks, lambda: pinned_inputs(options, saved))
    pinned = with_absolute_data(options).settled(**pins)
    read = partial(_read_inputs, ranks=ranks, today=began, is_training=True, rows=rows, eval_rows=eval_rows)
    if saved and (earlier := with_first_defaults(pinned, saved)):
        inputs = read(earlier, first_release=saved)
        # Otherwise this run replaces that one, and gets today's defaults.
        if has_tokens_of(saved, inputs.data) or not options.overwrite_output_dir:
            return replace(inputs, from_first_release=True)
    return read(pinned)


def resolve_run(
    inputs: Inputs, ranks: Ranks, shortfalls: Sequence[Shortfall] = (), saved_setup: dict[str, Any] | None = None
) -> Run:
    """Choose the precision and the placement. `saved_setup` is that of the checkpoint which the run resumes."""
    hardware, precision = choose_hardware(inputs.options, inputs.source, ranks, saved_setup)
    # The last two are for this command only. In run.yaml, they would let an edited copy replace the run unasked.
    options = inputs.options.settled(precision=precision, resume_from_checkpoint=None, overwrite_output_dir=False)
    is_training = inputs.steps is not None
    setup = choose_setup(options, inputs.source, inputs.data, ranks, hardware, shortfalls, saved_setup, is_training)
    return Run(options, inputs.source, inputs.data, inputs.steps, setup, ranks)


def _read_inputs(
    options: Options,
    ranks: Ranks,
    today: date,
    is_training: bool = False,
    rows: RowsInMemory = None,
    eval_rows: RowsInMemory = None,
    first_release: Identity | None = None,
) -> Inputs:
    """Read the model's config and the data. `first_release` is a run of 0.1.0 that is to be continued."""

    @cache
    def read() -> tuple[ModelSource, Data]:
        with transferring("reading the model's config and the data"):
            source, now = ModelSource(options), datetime.combine(today, time())
            prepare = partial(prepare_data, options, source.context_length, source.revision, rows, eval_rows, now)
            return source, with_first_tokens(prepare, first_release, options) if first_release else prepare()

    # One rank of each node fills the caches, so a rank that waits for a cache's lock waits for another node or run.
    set_stage("reading the data")
    if ranks.local_rank == 0:
        read()
    ranks.gather(None)
    source, data = read()
    _require_same_inputs(source, data, ranks)

    values: dict[str, Any] = {"revision": source.revision, "max_length": data.max_length}
    steps = Steps(data.train, options) if is_training else None
    if steps is not None:
        values["warmup_steps"] = float(warmup_steps(options, len(steps)))
    return Inputs(options.settled(**values), source, data, steps, today)


def _require_same_inputs(source: ModelSource, data: Data, ranks: Ranks) -> None:
    seen = ranks.gather([source.revision, *(examples.fingerprint for examples in (data.train, *data.evals.values()))])
    if odd := [rank for rank, fingerprints in enumerate(seen) if fingerprints != seen[0]]:
        raise UserError(
            f"rank {odd[0]} reads other data, or another revision of the model, than rank 0. "
            "Give every node the same files, and every rank the same rows."
        )
