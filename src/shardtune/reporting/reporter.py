"""Pass each finished step to the terminal, the trackers and the user's callback. Only the first rank does."""

from collections.abc import Callable

from shardtune.activity import bounded_wait
from shardtune.config.options import Options
from shardtune.reporting.progress import ProgressDisplay
from shardtune.reporting.trackers import SENDERS, Tracker
from shardtune.runs.history import History, Record

Callback = Callable[[Record], object] | None

# How long a tracker may take to send what it has: at the end of a run, and when a signal leaves little time.
CLOSE_SECONDS, INTERRUPT_SECONDS = 120, 5


class Reporter:
    """Passes each step's metrics on. On any rank but the first it does nothing."""

    def __init__(
        self, options: Options, history: History, total: int, run_id: str, callback: Callback, is_first: bool
    ) -> None:
        self._history, self._callback = history, callback
        self._display = ProgressDisplay(history.step, total) if is_first else None
        names = SENDERS.keys() & options.report_to if is_first else ()
        self._trackers = [Tracker(name, options, run_id, history.step + 1) for name in names]

    def report(self, record: Record) -> None:
        if self._display:
            self._display.show(record)
            for tracker in self._trackers:
                tracker.add(record)
            if self._callback:
                self._callback(dict(record))

    def interrupt(self) -> None:
        """Write out the metrics and close in a hurry.

        Called from another thread, before the process ends or restarts.
        """
        self._history.flush()
        self.close(INTERRUPT_SECONDS)

    def close(self, seconds: float = CLOSE_SECONDS) -> None:
        """Close the display, and give each tracker up to `seconds` to send what it has."""
        display, trackers = self._display, self._trackers
        self._display, self._trackers = None, []
        if display:
            display.close()
        with bounded_wait():
            for tracker in trackers:
                tracker.close(seconds)
