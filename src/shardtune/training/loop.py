"""The one training loop. It does not know what is being tuned, or towards which objective."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from shardtune.activity import set_stage
from shardtune.console import notice
from shardtune.data.prepare import Data
from shardtune.data.steps import Steps
from shardtune.errors import RunError
from shardtune.parallel.agree import raise_any
from shardtune.plan.hardware import peak_memory_bytes
from shardtune.runs.history import History, Record
from shardtune.runs.saver import Saver
from shardtune.training.evaluation import evaluate_all
from shardtune.training.intervals import Intervals
from shardtune.training.trainer import Trainer

FAILED_STEPS_LIMIT = 5


@dataclass
class Loop:
    trainer: Trainer
    data: Data
    steps: Steps
    learning_rate: Callable[[int], float]
    intervals: Intervals
    history: History
    saver: Saver
    report: Callable[[Record], None]

    def run(self) -> None:
        """Take the steps that `history` lacks, and evaluate and checkpoint between them."""
        history = self.history
        # A signal may have saved a step before its evaluation ended.
        if self.intervals.evaluates_after(history.step) and "eval_loss" not in history.records[-1]:
            history.amend(evaluate_all(self.trainer, self.data.evals))
            history.rewrite()
            self.report(history.records[-1])
        while history.step < len(self.steps) and not self._is_out_of_patience():
            self._step(history.step)
            is_best = False
            if self.intervals.evaluates_after(history.step):
                history.amend(evaluate_all(self.trainer, self.data.evals))
                is_best = history.evaluations_since_best() == 0
            # Checkpoints of a failing run would push out the ones from before it failed.
            if self.intervals.saves_after(history.step, is_best) and not history.failed_steps():
                self.saver.request()
            history.flush()
            self.report(history.records[-1])
            self._stop_if_diverged()
        self.saver.wait()
        if failed := history.failed_steps():
            notice(f"The last {failed} step(s) were NaN or infinite, so the weights may be unusable. Evaluate them.")

    def _step(self, index: int) -> None:
        set_stage(f"training step {index + 1}")
        started = time.perf_counter()
        trainer, ranks = self.trainer, self.trainer.ranks
        metrics = trainer.compute_gradients(index, [self.data.train[row] for row in self.steps[index]])
        peaks, failures = zip(*ranks.gather((peak_memory_bytes(ranks.device), self.saver.failure)), strict=True)
        raise_any(failures)
        with self.saver.updating():
            rate = self.learning_rate(index)
            trainer.apply_gradients(rate)
            record = {"step": index + 1, **metrics, "learning_rate": rate}
            record |= {"seconds": time.perf_counter() - started, "peak_memory_bytes": max(peaks)}
            self.history.records.append(record | {"overflowed": True} if trainer.overflowed else record)

    def _is_out_of_patience(self) -> bool:
        patience, history = self.trainer.options.early_stopping_patience, self.history
        if not patience or not self.intervals.evaluates_after(history.step):
            return False
        if is_out := history.evaluations_since_best() >= patience:
            notice(f"Stopping early at step {history.step}: no lower eval_loss in {patience} evaluation(s).")
        return is_out

    def _stop_if_diverged(self) -> None:
        failed = self.history.failed_steps()
        if failed >= min(FAILED_STEPS_LIMIT, len(self.steps)):
            self.saver.wait()
            first = self.history.records[-failed]
            what = "gradient" if math.isfinite(first["loss"]) else "loss"
            remedy = "Try a lower learning_rate" if first["step"] > 1 else "Check the model's weights and the data"
            if self.trainer.options.precision == "fp16":
                remedy += ", or precision bf16 or fp32"
            raise RunError(
                f"the {what} has been NaN or infinite since step {first['step']}, so the run stops. {remedy}."
            )
