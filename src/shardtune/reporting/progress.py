"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections import deque
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from shardtune.console import format_bytes, notice, surviving_closed_stderr
from shardtune.runs.history import Record, is_failed

# Speed and time left are averaged over this many steps.
WINDOW = 50
LINE_SECONDS = 1


class ProgressDisplay:
    """Shows the step, loss, speed, memory and time left on standard error."""

    def __init__(self, done: int, total: int) -> None:
        self._total = total
        self._recent: deque[Record] = deque(maxlen=WINDOW)
        self._last_line = -float("inf")
        self._bar = None
        if sys.stderr.isatty():
            columns = (BarColumn(bar_width=None), TextColumn("{task.description}", markup=False))
            # Drawing only when a step ends keeps a thread from competing with the loop.
            self._bar = Progress(*columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False)
            self._task = self._bar.add_task(f"step {done}/{total}", total=total, completed=done)
            self._bar.start()

    def show(self, record: Record) -> None:
        """Show a finished step, unless it is an ordinary one and the last was shown a moment ago."""
        self._recent.append(record)
        step, now = record["step"], time.monotonic()
        is_notable = "eval_loss" in record or is_failed(record) or step == self._total
        if is_notable or now - self._last_line >= (0.1 if self._bar else LINE_SECONDS):
            self._last_line = now
            if self._bar:
                with surviving_closed_stderr():
                    self._bar.update(self._task, completed=step, description=self._describe(record), refresh=True)
            else:
                notice(self._describe(record))
        if losses := [f"{key} {value:.4f}" for key, value in record.items() if _is_evaluation(key)]:
            notice(f"step {step}/{self._total}  {'  '.join(losses)}")

    def close(self) -> None:
        if self._bar:
            with surviving_closed_stderr():
                self._bar.stop()

    def _describe(self, record: Record) -> str:
        seconds = sum(recent["seconds"] for recent in self._recent)
        tokens = sum(recent["tokens"] for recent in self._recent)
        left = timedelta(seconds=round(seconds / len(self._recent) * (self._total - record["step"])))
        return (
            f"step {record['step']}/{self._total}  loss {record['loss']:.4f}  {tokens / seconds:,.0f} tokens/s  "
            f"{format_bytes(record['peak_memory_bytes'])}  {left} left"
        ).replace("nan", "NaN")


def _is_evaluation(key: str) -> bool:
    return key.startswith("eval_") and key.endswith(("_loss", "/accuracies"))
