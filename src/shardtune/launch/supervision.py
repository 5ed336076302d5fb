"""The launcher's wait for the ranks that it started: how they ended, and when to end them itself."""

import os
import pickle
import signal
import time
from collections.abc import Callable
from pathlib import Path

from shardtune.errors import RunError
from shardtune.launch.board import BOARD_FILES
from shardtune.launch.meeting import LATE_START_SECONDS, START_SECONDS
from shardtune.launch.signals import AT_ONCE, RESUMES, STOP_SIGNALS, Stopped, StopRequests
from shardtune.launch.stalls import SIGNAL_GRACE_SECONDS

# How long the other ranks have to close their files once one has failed.
GRACE_SECONDS = 3


class KillTimer:
    """Says when the launcher must kill its ranks: on a second Ctrl-C, or when none is left to notice a stall."""

    def __init__(self, folder: Path, stall_timeout: float) -> None:
        self._folder, self._stall_timeout = folder, stall_timeout
        self._requests = StopRequests()
        self._posted_at, self._looked_at, self._quiet_seconds = 0, time.monotonic(), 0.0

    def hear(self, number: int) -> None:
        """Note a signal to stop. The first starts the ranks' grace."""
        if not self._requests.first:
            self._quiet_seconds = 0
        self._requests.add(number)

    def check(self) -> None:
        """Raise if the ranks are to be killed."""
        if self._requests.is_insistent:
            raise Stopped(AT_ONCE, signal.SIGINT)
        now = time.monotonic()
        # A longer gap means that the launcher was suspended too.
        self._quiet_seconds += min(now - self._looked_at, 1)
        self._looked_at = now
        posted_at = max((path.stat().st_mtime_ns for path in self._folder.glob(BOARD_FILES)), default=0)
        if posted_at != self._posted_at:
            self._posted_at, self._quiet_seconds = posted_at, 0
        if (number := self._requests.first) and self._quiet_seconds > SIGNAL_GRACE_SECONDS:
            name = signal.Signals(number).name
            raise Stopped(f"stopped by {name}. No rank answered for {SIGNAL_GRACE_SECONDS} s. {RESUMES}", number)
        # Ranks that restart are quiet while they import.
        limit = self._stall_timeout + START_SECONDS if posted_at else max(self._stall_timeout, LATE_START_SECONDS)
        if self._quiet_seconds > limit:
            raise RunError(f"no rank on this node has answered for {limit:g} s, so the run stops. {RESUMES}")


def wait_for_ranks(running: dict[int, int], folder: Path, meanwhile: Callable[[], None], timer: KillTimer) -> None:
    """Wait for every rank to succeed, or for a moment longer than it takes one to fail."""
    error: BaseException | None = None
    deadline = float("inf")
    while running and time.monotonic() < deadline:
        exits = collect_exits(running)
        meanwhile()
        failed = {rank: status for rank, status in exits.items() if not (folder / f"result-{rank}").exists()}
        reported = (folder / "failure").exists()
        killed = [rank for rank, status in failed.items() if status < 0]
        if error is None and (failed or reported):
            deadline = time.monotonic() + GRACE_SECONDS
            # A killed rank cannot report, and the broken connections that the others report are not the cause.
            if killed or not reported:
                rank = (killed or list(failed))[0]
                error = _describe_exit(rank, failed[rank])
            else:
                error = pickle.loads((folder / "failure").read_bytes())
        if error is None and running:
            timer.check()
    if error:
        raise error


def collect_exits(running: dict[int, int]) -> dict[int, int]:
    """After a short wait, remove the ranks that have ended and return their statuses, negative for a signal."""
    time.sleep(0.02)
    exits = {}
    for rank, pid in list(running.items()):
        try:
            # WNOWAIT leaves the process for the elastic launcher to reap, so that its id cannot be reused yet.
            if ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                exits[rank] = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
        except ChildProcessError:  # Reaped while a later rank was being started.
            exits[rank] = 1
    for rank in exits:
        del running[rank]
    return exits


def _describe_exit(rank: int, status: int) -> RunError:
    if status >= 0:
        return RunError(f"rank {rank} exited with status {status}.")
    hint = " If nobody killed it, the node ran out of memory: set a lower host_memory." if -status == 9 else ""
    error = RunError(f"rank {rank} was killed by {signal.Signals(-status).name}.{hint}")
    if -status in STOP_SIGNALS:
        error.exit_status = 128 - status
    return error
