"""The thread that decides, with its peers on the other ranks, when to checkpoint, and does it while training goes on.

Only the optimizer's update changes what a checkpoint holds. So the loop marks its updates, and this thread can copy
the last finished step at any other moment: when the loop asks, when the timer runs out, or on a signal to any rank.
"""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Self

import torch
import torch.distributed as dist

from shardtune.activity import transferring
from shardtune.console import stderr_is_closed
from shardtune.errors import RunError, UserError
from shardtune.launch.signals import AT_ONCE, RESUMES, Signals, Stopped, StopRequests
from shardtune.launch.watch import Watch
from shardtune.parallel.agree import raise_any
from shardtune.parallel.ranks import TIMEOUT, Ranks
from shardtune.parallel.restart import is_own_process
from shardtune.runs.checkpoint_store import CheckpointStore
from shardtune.runs.history import History

# How soon a signal to one rank reaches the others.
POLL_SECONDS = 0.2
# How long a failing rank lets a checkpoint that is being written delay the end of the run.
PARTING_SECONDS = 5


class Saver:
    def __init__(self, store: CheckpointStore, history: History, ranks: Ranks, seconds: float, watch: Watch) -> None:
        self._store, self._history, self._ranks, self._seconds, self._watch = store, history, ranks, seconds, watch
        self.failure: Exception | None = None
        self._changed = threading.Condition()
        # The loop may not update past this step.
        self._limit: float = math.inf
        self._requested = self._saved = self._copied = history.step
        self._closing = self._stopping = self._ended = False
        self._stop_error: UserError | None = None
        self._signals = Signals(self._hear)
        self._updated = torch.cuda.Event() if ranks.device.type == "cuda" else None

    def __enter__(self) -> Self:
        # Collectives from two threads cannot share a group.
        self._group = dist.new_group(backend="gloo", timeout=TIMEOUT)
        stderr_is_closed.clear()
        self._signals.__enter__()
        self._thread = threading.Thread(target=self._run, name="shardtune-saver", daemon=True)
        self._thread.start()
        self._watch.rescue = self._rescue
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            with contextlib.suppress(KeyboardInterrupt), self._changed:
                self._closing = True
                self._changed.notify_all()
                # A rank that is stopping aborts, and this rank's error may be no more than its broken connection.
                self._changed.wait_for(
                    lambda: self._ended or (kind is KeyboardInterrupt and self._stop_error),
                    PARTING_SECONDS if kind and self._ranks.world_size > 1 and not self._stopping else None,
                )
        finally:
            self._watch.rescue = None
            self._signals.__exit__()
        if self._ranks.world_size == 1 or kind is None:
            self._thread.join()
            dist.destroy_process_group(self._group)
        if self._stop_error:
            raise self._stop_error from None

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Change the state and add the step to the history, as one event."""
        with self._changed:
            self._changed.wait_for(self._may_update)
            try:
                yield
            except Exception as error:
                # Some parameters may have changed and others not, so nothing more is saved.
                self.failure = error
                raise
            if self._updated:
                self._updated.record()
            self._changed.notify_all()

    def request(self) -> None:
        """Save the current step in the background. The threads agree, so one rank asking is enough."""
        with self._changed:
            self._requested = self._history.step
            self._changed.notify_all()

    def wait(self) -> None:
        """Return when the checkpoints requested are on disk. Collective."""
        self._wait_for_disk()
        raise_any(self._ranks.gather(self.failure))

    def save_now(self) -> None:
        """Save the last finished step if that is still possible. The other ranks' loops need not take part."""
        if not self.failure:
            self.request()
            self._wait_for_disk()

    def _wait_for_disk(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._saved >= max(self._requested, self._copied) or self._ended)

    def _rescue(self, all_answer: bool) -> str:
        """Save what can be saved of a stalled run, and say what that was."""
        if self._store.is_whole_on_each_rank:
            self._use_own_stream()
            # The lock keeps the loop from updating.
            with self._changed:
                if self._history.step > self._saved and not self.failure:
                    if self._updated:
                        self._updated.synchronize()
                    self._store.write_alone()
                    self._saved = self._history.step
        elif all_answer:
            self.save_now()
        if self._saved and self._saved == self._history.step:
            return f"Step {self._saved} is saved, and the same command continues the run."
        return f"The steps after step {self._saved} could not be saved. {RESUMES}" if self._history.step else ""

    def _hear(self, requests: StopRequests) -> None:
        if requests.is_insistent:
            self._stop_error = Stopped(AT_ONCE, signal.SIGINT)
            self._signals.end_run(self._stop_error, alone=self._ranks.world_size == 1 and not is_own_process())
        else:
            self._watch.hurry(requests.first)

    def _use_own_stream(self) -> None:
        """On the loop's stream, this thread's copies would queue behind the kernels of the step in progress."""
        if self._ranks.device.type == "cuda":
            torch.cuda.set_device(self._ranks.device)
            torch.cuda.set_stream(torch.cuda.Stream())

    def _may_update(self) -> bool:
        return self._ended or (self._history.step < self._limit and self._requested <= self._copied)

    def _run(self) -> None:
        try:
            self._use_own_stream()
            if number := self._serve():
                self._stop(number)
        except Exception as error:
            self.failure = self.failure or error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _serve(self) -> int:
        """Save until any rank leaves the loop, fails or gets a signal, whose number is returned."""
        due = time.monotonic() + self._seconds
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closing or self._requested > self._copied, POLL_SECONDS)
                is_due = time.monotonic() >= due and not self._history.failed_steps()
                wanted = self._requested > self._copied or (is_due and self._history.step > self._copied)
            request = self._signals.requests.first or signal.SIGPIPE * stderr_is_closed.is_set()
            news = request, wanted, self._closing, self.failure is not None
            number, save, closing, failed = self._largest(*news)
            if failed or (closing and not save):
                return 0
            if number and not closing:
                return number
            if save:
                due = time.monotonic() + self._seconds
                try:
                    self._save()
                except Exception as error:
                    # The others hear of it in the next round. Otherwise their loops would wait for this thread.
                    self.failure = error

    def _save(self) -> None:
        with self._changed:
            self._limit = self._history.step
        # A rank that is one update behind has all that it needs to catch up.
        (step,) = self._largest(int(self._limit))
        with self._changed:
            self._limit = step
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._history.step == step)
        if self._updated:
            self._updated.synchronize()
        if step > self._saved:
            with transferring(f"saving step {step}"):
                self._store.write(self._group, self._release)
        else:
            self._release()
        with self._changed:
            self._saved = step
            self._changed.notify_all()

    def _release(self) -> None:
        with self._changed:
            self._copied = self._history.step
            if not self._stopping:
                self._limit = math.inf
            self._changed.notify_all()

    def _stop(self, number: int) -> None:
        self._stopping = True
        stopped = f"stopped by {signal.Signals(number).name}"
        try:
            self._save()
            self._watch.before_exit()
            dist.barrier(self._group)
            saved = f"after step {self._saved}, which is saved" if self._saved else "before the first step ended"
            self._stop_error = Stopped(f"{stopped} {saved}. The same command continues the run.", number)
        except Exception as error:
            self._stop_error = RunError(f"{stopped}, and the last step could not be saved: {error}")
        self._signals.end_run(self._stop_error, alone=self._ranks.world_size == 1)

    def _largest(self, *values: int) -> list[int]:
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()
