"""Two threads on each rank that end a stalled run, and restart all ranks together, whatever the main thread is in.

One exchanges reports with the other ranks. The other judges them, and so still runs if the exchange is what hangs.
"""

import contextlib
import dataclasses
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import psutil
import torch
import torch.distributed as dist

from shardtune.activity import Observer
from shardtune.errors import RunError, UserError
from shardtune.launch.board import Board
from shardtune.launch.stalls import SIGNAL_GRACE_SECONDS, Report, Stall, StallClock
from shardtune.launch.worker import abort
from shardtune.parallel.cluster import Task
from shardtune.parallel.restart import Note, restart


class Watch:
    """Watches the ranks from this one, and ends the run if they stall for `timeout` seconds.

    With `own_loop`, the process is the user's between collectives, so it is ended only while it waits in one.
    """

    def __init__(self, board: Board, task: Task, device: torch.device, timeout: float, own_loop: bool = False) -> None:
        self._board, self._task, self._timeout, self._own_loop = board, task, timeout, own_loop
        self._observer = Observer(device)
        self._period = min(1.0, timeout / 10)
        self._seconds_to_save = max(timeout, SIGNAL_GRACE_SECONDS)
        self._own = Report(process=(socket.gethostname(), os.getpid(), psutil.Process().create_time()))
        self._reports: dict[int, Report] = {}
        self._stall: Stall | None = None
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=work, name=f"shardtune{work.__name__}", daemon=True)
            for work in (self._exchange, self._judge)
        ]
        # Set by the training loop. `rescue` is told whether every rank still answers, and says what it saved.
        self.rescue: Callable[[bool], str] | None = None
        self.before_exit: Callable[[], None] = lambda: None

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """End the threads. Does not return if the run is already being ended or restarted."""
        while self._stall or self._own.restart:
            time.sleep(self._period)
        self._own.has_left = True
        self._stopped.set()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(2 * self._period)

    def hurry(self, signal: int) -> None:
        """Make every rank wait for a frozen one only for a signal's grace, since the run has been asked to stop."""
        self._own.signal = signal

    def restart_ranks(self, note: Note) -> NoReturn:
        """Replace every rank's process, as `restart` does. One rank calling this is enough."""
        self.before_exit()
        self._own.restart = note
        while True:
            time.sleep(3600)

    def _exchange(self) -> None:
        """Post this rank's report and read the others', once a period. The body of the first thread."""
        own = self._own
        # The store is gone if its rank has ended. The judge then hears no more, and knows what to do.
        with contextlib.suppress(dist.DistError, OSError):
            while not self._stopped.is_set():
                has_progressed, own.waits, own.transfers, own.where = self._observer.look()
                own.beats, own.progress = own.beats + 1, own.progress + has_progressed
                self._post()
                self._stopped.wait(self._period)
            # The other ranks' scripts may go on for long after this one has ended.
            if self._own_loop:
                self._post()

    def _post(self) -> None:
        reports = dict(self._reports)
        for rank, text in enumerate(self._board.exchange(json.dumps(dataclasses.asdict(self._own)).encode())):
            with contextlib.suppress(ValueError):  # Blank, or being written.
                reports[rank] = Report(**json.loads(text))
        self._reports = reports

    def _judge(self) -> None:
        """Look for a stall in the reports, once a period, and act on it. The body of the second thread."""
        clock = StallClock(self._task.rank, self._task.world_size, self._timeout)
        overdue_seconds = 0.0
        # Time is counted in turns of this loop, so a job that is suspended as a whole has not stalled when it resumes.
        while not self._stopped.wait(self._period):
            self._follow_others()
            stall = clock.advance(self._reports, self._period)
            self._stall = stall = stall if self._own.waits or not self._own_loop else None
            overdue_seconds = overdue_seconds + self._period if stall else 0
            if stall and self._speaks_for(stall):
                self._give_verdict(stall)
            # One rank's clock may run out just before the run recovers, so the others end only if the stall lasts.
            if stall and overdue_seconds > self._seconds_to_save + 5 * self._period:
                self._end(stall.message)

    def _follow_others(self) -> None:
        """End or restart this rank if another has decided so."""
        reports = list(self._reports.values())
        if verdict := next((report.verdict for report in reports if report.verdict), None):
            self._end(verdict)
        notes = [report.restart for report in reports if report.restart]
        if notes and not self._own.restart:
            self.before_exit()
            self._own.restart = notes[0]
        # A rank that restarts breaks the others' connections, so all must know first. The store may be among those.
        if len(notes) == self._task.world_size or (self._own.restart and not self._threads[0].is_alive()):
            restart(notes[0] if notes else self._own.restart or {})

    def _speaks_for(self, stall: Stall) -> bool:
        """Return whether this is the first rank that is not at fault. In an own loop, any rank that waits speaks."""
        healthy = (rank for rank in range(self._task.world_size) if rank not in stall.culprits)
        return self._own_loop or self._task.rank == next(healthy, 0)

    def _give_verdict(self, stall: Stall) -> NoReturn:
        """Save what can be saved, tell the other ranks, and end."""
        saved = self._rescue(all_answer=not stall.silent)
        self._own.verdict = verdict = f"{stall.message} If it was only slow, raise stall_timeout. {saved}".strip()
        time.sleep(2 * self._period)
        self._end(verdict)

    def _rescue(self, all_answer: bool) -> str:
        """Run `rescue` in a thread, since it may need what has frozen."""
        if not (rescue := self.rescue):
            return ""
        outcome = ["The last step could not be saved. The same command resumes from the newest checkpoint."]

        def save() -> None:
            with contextlib.suppress(UserError, RuntimeError):
                outcome[0] = rescue(all_answer)

        thread = threading.Thread(target=save, name="shardtune-rescue", daemon=True)
        thread.start()
        thread.join(self._seconds_to_save)
        return outcome[0]

    def _end(self, verdict: str) -> NoReturn:
        """End this process with the message `verdict`."""
        self._stall = self._stall or Stall(verdict, [], [])
        error = RunError(verdict)
        if signal := max((report.signal for report in self._reports.values()), default=0):
            error.exit_status = 128 + signal
        if "SHARDTUNE_LAUNCH" not in os.environ:
            self._kill_silent_neighbours(self._stall.silent)
        abort(error, self.before_exit)

    def _kill_silent_neighbours(self, silent: list[int]) -> None:
        """Kill the frozen ranks on this node, which would keep their GPUs. Our launcher does so, but srun does not."""
        for rank in self._reports.keys() & set(silent) - {self._task.rank}:
            host, pid, started = self._reports[rank].process
            with contextlib.suppress(psutil.Error):
                if host == self._own.process[0] and (process := psutil.Process(pid)).create_time() == started:
                    process.kill()
