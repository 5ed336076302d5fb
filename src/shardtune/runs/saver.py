"""The thread that decides, with its peers on the other ranks, when to checkpoint, and does it while training goes on.

Only the optimizer's update changes what a checkpoint holds. So the loop marks its updates, and this thread can copy
the last finished step at any other moment: when the loop asks, when the timer runs out, or on a signal to any rank.

A save has four stages:

1. The threads agree on a step, and each lets its loop update up to that step and no further.
2. Each copies its share of the state to host memory. Its loop may then update again.
3. Each writes its copy to the checkpoint's draft.
4. The first rank publishes the draft.
"""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, Self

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


class _Status(NamedTuple):
    """What the threads tell each other in every round. Each acts on the largest value of each field over the ranks."""

    # The number of the signal that asks to stop, or 0.
    stop_signal: int
    wants_save: int
    loop_has_left: int
    has_failed: int


class Saver:
    """Saves checkpoints from a thread, inside its `with` block: on request, every `seconds`, and on a signal."""

    def __init__(self, store: CheckpointStore, history: History, ranks: Ranks, seconds: float, watch: Watch) -> None:
        self._store, self._history, self._ranks, self._watch = store, history, ranks, watch
        self._interval_seconds = seconds
        self._signals = Signals(self._on_signal)
        # The loop's last update, which a GPU may still be working on.
        self._update_done = torch.cuda.Event() if ranks.device.type == "cuda" else None

        # Guards the fields below and the history. The loop holds it during an update.
        self._changed = threading.Condition()
        # The newest step that the loop asked to save, that is copied to host memory, and that is on disk.
        self._requested_step = history.step
        self._copied_step = history.step
        self._saved_step = history.step
        # The loop may not update past this step.
        self._pause_at: float = math.inf
        self._loop_has_left = False
        self._thread_has_ended = False
        # A signal is ending the run, with `_stop_error` once the last step is saved.
        self._is_stopping = False
        self._stop_error: UserError | None = None
        # The error after which nothing more is saved.
        self.failure: Exception | None = None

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
        """Let the thread finish the save that it is in, and raise `Stopped` if a signal ended the run."""
        try:
            self._wait_for_thread(kind)
        finally:
            self._watch.rescue = None
            self._signals.__exit__()
        if self._ranks.world_size == 1 or kind is None:
            self._thread.join()
            dist.destroy_process_group(self._group)
        if self._stop_error:
            raise self._stop_error from None

    def _wait_for_thread(self, error_kind: type[BaseException] | None) -> None:
        """Tell the thread that the loop has left, with an error or without, and wait for it to end."""

        def is_done() -> bool:
            # A lone rank's thread stops the loop by a KeyboardInterrupt, and then waits for the loop to unwind.
            was_interrupted_by_thread = error_kind is KeyboardInterrupt and self._stop_error is not None
            return self._thread_has_ended or was_interrupted_by_thread

        with contextlib.suppress(KeyboardInterrupt), self._changed:
            self._loop_has_left = True
            self._changed.notify_all()
            # After an error, the other ranks' threads may never answer. While the run is stopping, the error may be
            # only the broken connection of a rank that has aborted already, and this thread is about to do the same.
            may_be_alone = error_kind is not None and self._ranks.world_size > 1 and not self._is_stopping
            self._changed.wait_for(is_done, PARTING_SECONDS if may_be_alone else None)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Surround the optimizer's update and the step's entry in the history, so that no save sees one alone."""
        with self._changed:
            self._changed.wait_for(self._may_update)
            try:
                yield
            except Exception as error:
                # Some parameters may have changed and others not, so nothing more is saved.
                self.failure = error
                raise
            if self._update_done:
                self._update_done.record()
            self._changed.notify_all()

    def request(self) -> None:
        """Save the current step in the background. The threads agree, so one rank asking is enough."""
        with self._changed:
            self._requested_step = self._history.step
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
        def is_on_disk() -> bool:
            return self._saved_step >= max(self._requested_step, self._copied_step)

        with self._changed:
            self._changed.wait_for(lambda: is_on_disk() or self._thread_has_ended)

    def _rescue(self, all_answer: bool) -> str:
        """Save what can be saved of a stalled run, and return a sentence that says what that was."""
        if self._store.is_whole_on_each_rank:
            self._save_alone()
        elif all_answer:
            self.save_now()
        if not self._history.step:
            return ""
        if self._saved_step == self._history.step:
            return f"Step {self._saved_step} is saved, and the same command continues the run."
        return f"The steps after step {self._saved_step} could not be saved. {RESUMES}"

    def _save_alone(self) -> None:
        """Save the last finished step from the calling thread, without the other ranks."""
        self._use_own_stream()
        # The lock keeps the loop from updating.
        with self._changed:
            if self._history.step > self._saved_step and not self.failure:
                self._wait_for_gpu()
                self._store.write_alone()
                self._saved_step = self._history.step

    def _on_signal(self, requests: StopRequests) -> None:
        """End at once on a second Ctrl-C. A first signal only shortens the watch's patience: `_serve` acts on it."""
        if requests.is_insistent:
            self._stop_error = Stopped(AT_ONCE, signal.SIGINT)
            self._signals.end_run(self._stop_error, alone=self._ranks.world_size == 1 and not is_own_process())
        else:
            self._watch.hurry(requests.first)

    def _wait_for_gpu(self) -> None:
        if self._update_done:
            self._update_done.synchronize()

    def _use_own_stream(self) -> None:
        """Give this thread a CUDA stream. On the loop's, its copies would queue behind the step in progress."""
        if self._ranks.device.type == "cuda":
            torch.cuda.set_device(self._ranks.device)
            torch.cuda.set_stream(torch.cuda.Stream())

    def _is_copy_pending(self) -> bool:
        """Return whether the loop has asked for a step that is not yet copied."""
        return self._requested_step > self._copied_step

    def _may_update(self) -> bool:
        if self._thread_has_ended:
            return True
        return self._history.step < self._pause_at and not self._is_copy_pending()

    def _run(self) -> None:
        """Serve the loop until it ends, and end the run if a signal asked for that. The body of the thread."""
        try:
            self._use_own_stream()
            if number := self._serve():
                self._save_and_stop(number)
        except Exception as error:
            self.failure = self.failure or error
        finally:
            with self._changed:
                self._thread_has_ended = True
                self._changed.notify_all()

    def _serve(self) -> int:
        """Save whenever a rank wants to, until one leaves the loop, fails or gets a signal. Return the signal, or 0."""
        due = time.monotonic() + self._interval_seconds
        while True:
            status = _Status(*self._max_over_ranks(*self._next_status(due)))
            if status.has_failed or (status.loop_has_left and not status.wants_save):
                return 0
            if status.stop_signal and not status.loop_has_left:
                return status.stop_signal
            if status.wants_save:
                due = time.monotonic() + self._interval_seconds
                try:
                    self._save()
                except Exception as error:
                    # The others hear of it in the next round. Otherwise their loops would wait for this thread.
                    self.failure = error

    def _next_status(self, due: float) -> _Status:
        """Wait a moment for news from the loop, and return this rank's status. `due` is when the timer runs out."""
        with self._changed:
            self._changed.wait_for(lambda: self._loop_has_left or self._is_copy_pending(), POLL_SECONDS)
            is_due = time.monotonic() >= due and not self._history.failed_steps()
            has_new_step = self._history.step > self._copied_step
            wants_save = self._is_copy_pending() or (is_due and has_new_step)
        stop_signal = self._signals.requests.first
        if not stop_signal and stderr_is_closed.is_set():
            stop_signal = signal.SIGPIPE
        return _Status(stop_signal, wants_save, self._loop_has_left, self.failure is not None)

    def _save(self) -> None:
        """Save the last step that any rank has finished, unless it is saved already. Collective among the threads."""
        step = self._pause_at_common_step()
        self._wait_for_gpu()
        if step > self._saved_step:
            with transferring(f"saving step {step}"):
                self._store.write(self._group, staged=self._resume_updates)
        else:
            self._resume_updates()
        with self._changed:
            self._saved_step = step
            self._changed.notify_all()

    def _pause_at_common_step(self) -> int:
        """Hold every rank's loop at the same step, and return that step once this rank has reached it."""
        with self._changed:
            own_step = self._pause_at = self._history.step
        # A rank that is one update behind has all that it needs to catch up.
        (step,) = self._max_over_ranks(own_step)
        with self._changed:
            self._pause_at = step
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._history.step == step)
        return step

    def _resume_updates(self) -> None:
        """Note that the current step is copied, and let the loop go on unless the run is stopping."""
        with self._changed:
            self._copied_step = self._history.step
            if not self._is_stopping:
                self._pause_at = math.inf
            self._changed.notify_all()

    def _save_and_stop(self, number: int) -> None:
        """Save the last finished step, wait until every rank has, and end the process for signal `number`."""
        self._is_stopping = True
        stopped = f"stopped by {signal.Signals(number).name}"
        try:
            self._save()
            self._watch.before_exit()
            dist.barrier(self._group)
            saved = (
                f"after step {self._saved_step}, which is saved" if self._saved_step else "before the first step ended"
            )
            self._stop_error = Stopped(f"{stopped} {saved}. The same command continues the run.", number)
        except Exception as error:
            self._stop_error = RunError(f"{stopped}, and the last step could not be saved: {error}")
        self._signals.end_run(self._stop_error, alone=self._ranks.world_size == 1)

    def _max_over_ranks(self, *values: int) -> list[int]:
        """Return the largest of each value over the ranks' saver threads."""
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()
