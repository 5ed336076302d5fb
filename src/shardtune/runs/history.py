"""The metrics of every finished step. Whatever the loop decides from the past, it decides from these."""

import contextlib
import json
import math
import threading
from pathlib import Path
from typing import Any

from shardtune.checkpoints.manifest import checksum
from shardtune.errors import UserError
from shardtune.files import replacing, writing

METRICS = "metrics.jsonl"

Record = dict[str, Any]


def read_records(checkpoint: Path, manifest: dict[str, Any]) -> list[Record]:
    """Return the steps up to a checkpoint: from its own copy or, if that is damaged, from one that starts the same."""
    for folder in (checkpoint, checkpoint.parent, *checkpoint.parent.glob("checkpoint-*")):
        with contextlib.suppress(OSError):
            lines = (folder / METRICS).read_bytes().splitlines(keepends=True)[: manifest["step"]]
            if checksum(b"".join(lines)) == manifest["files"][METRICS]:
                return [json.loads(line) for line in lines]
    raise UserError(
        f"{checkpoint} has whole weights, but its {METRICS} is missing or altered, and the run needs that to go on. "
        "Restore the file, move the checkpoint away to resume an earlier one, or pass it as --adapter to a new run."
    )


def as_lines(records: list[Record]) -> str:
    """Return the records as the text of `metrics.jsonl`."""
    return "".join(json.dumps(record) + "\n" for record in records)


def is_failed(record: Record) -> bool:
    """Return whether the step was not finite for a reason that a lower fp16 loss scale will not cure."""
    return not math.isfinite(record["loss"] + record["grad_norm"]) and not record.get("overflowed")


class History:
    """The metrics of every finished step. Every rank keeps one, and the first keeps `metrics.jsonl` equal to it."""

    def __init__(self, records: list[Record], folder: Path | None) -> None:
        self.records = records
        self._path = folder / METRICS if folder else None
        self._written = 0
        self._lock = threading.Lock()

    @property
    def step(self) -> int:
        """The number of finished steps."""
        return len(self.records)

    def amend(self, metrics: Record) -> None:
        """Add metrics, such as an evaluation's, to the last step's record."""
        # A new record, since a checkpoint that is being written may hold the old one.
        self.records[-1] = self.records[-1] | metrics

    def rewrite(self) -> None:
        """Replace `metrics.jsonl` by the records, which drops what a killed run logged after its checkpoint."""
        with self._lock:
            if self._path:
                records = list(self.records)
                with replacing(self._path) as draft:
                    draft.write_text(as_lines(records))
                self._written = len(records)

    def flush(self) -> None:
        """Append the records that are not yet in `metrics.jsonl`."""
        with self._lock:
            if self._path:
                fresh = self.records[self._written :]
                with writing(self._path), self._path.open("a") as file:
                    file.write(as_lines(fresh))
                self._written += len(fresh)

    def ranked_steps(self) -> list[int]:
        """Return the steps with a finite evaluation loss, best first."""
        losses = {record["step"]: record.get("eval_loss", math.nan) for record in self.records}
        return sorted((step for step, loss in losses.items() if math.isfinite(loss)), key=losses.__getitem__)

    def evaluations_since_best(self) -> int:
        best = next(iter(self.ranked_steps()), 0)
        return sum("eval_loss" in record for record in self.records[best:])

    def failed_steps(self) -> int:
        """Return how many steps in a row have failed, up to the last."""
        return next((count for count, record in enumerate(reversed(self.records)) if not is_failed(record)), self.step)
