"""The loss of an export beside the loss of the run that it came from."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from shardtune.base.source import ModelSource
from shardtune.config.export_options import ExportOptions
from shardtune.config.options import DataOptions, Options
from shardtune.console import notice
from shardtune.data.example import TokenSequence
from shardtune.data.prepare import prepare_data
from shardtune.errors import RunError, UserError
from shardtune.runs.result import whole_model_options

# By how much the loss may rise: in a copy of the run's model, and in one that was asked to differ from it.
_ROUNDING_LIMIT, _LOSSY_LIMIT = 0.1, 1.0


@dataclass(frozen=True)
class Check:
    """The sequences on which an export is compared with its `run`."""

    run: Options
    sequences: list[TokenSequence]
    is_held_out: bool

    def score(self, export: Path, scratch: Path, is_lossy: bool, evaluate: Callable[[Options], dict[str, Any]]) -> None:
        """Print both losses, as `evaluate` finds them, and raise `RunError` if the export is broken."""
        rows = scratch / "check.jsonl"
        with rows.open("w") as file:
            for sequence in self.sequences:
                row = {"input_ids": sequence.input_ids.tolist(), "labels": sequence.labels.tolist()}
                print(json.dumps(row), file=file)
        # A merged model has no reference to be compared with, so the replies' own likelihood is reported.
        changes = DataOptions(dataset=[str(rows)], max_length=max(map(len, self.sequences))).model_dump()
        run = self.run.model_copy(update=changes | {"objective": "sft"})
        notice(f"Checking on {len(self.sequences):,} {'held-out' if self.is_held_out else 'training'} examples.")
        trained = evaluate(run)["loss"]
        try:
            exported = evaluate(whole_model_options(run, export))["loss"]
        except UserError as error:
            raise RunError(f"the export is written, but its check could not run: {error}") from None
        change = exported / trained - 1 if trained else 0
        print(f"run loss: {trained:.6f}\nexport loss: {exported:.6f} ({change:+.2%})")
        if not math.isfinite(exported):
            cause = "Try --scheme bf16." if math.isfinite(trained) else "So is the run's: export an earlier checkpoint."
            raise RunError(f"the export is broken: its loss is {exported}. {cause}")
        if exported > trained + (_LOSSY_LIMIT if is_lossy else _ROUNDING_LIMIT):
            raise RunError(
                f"the export is broken: its loss is {exported:.3f}, and the run's is {trained:.3f}. "
                "--format merged --scheme fp32 --base trained rounds nothing."
            )


def prepare_check(run: Options, source: ModelSource, options: ExportOptions) -> Check | None:
    """Return what to evaluate, if anything. The data is read now, so that a missing file stops nothing halfway."""
    if not (options.check or (options.check is None and options.format == "compressed-tensors")):
        if given := sorted({"check_samples", "nproc"} & options.model_fields_set):
            raise UserError(f"--{given[0]} would have no effect without --check. Remove one or add the other.")
        return None
    # Which rows `val_size` sets aside depends on how many there are.
    rows = run.max_samples if run.val_size else min(options.check_samples, run.max_samples or options.check_samples)
    try:
        data = prepare_data(run.model_copy(update={"max_samples": rows}), source.context_length, run.revision)
    except UserError as error:
        if options.check:
            raise UserError(f"--check needs the run's data. {error}") from None
        notice(f"The export's loss will not be reported, since the run's data cannot be read. {error}")
        return None
    groups = [islice(examples, options.check_samples) for examples in data.evals.values()] or [
        islice(data.train, options.check_samples * len(run.dataset))
    ]
    sequences = [example.sequences[0] for group in groups for example in group]
    return Check(run.model_copy(update={"nproc": options.nproc}), sequences, bool(data.evals))
