"""Run a function on every rank, starting the ranks unless a launcher already has."""

import contextlib
import fcntl
import functools
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from shardtune.config.options import Options
from shardtune.console import notice
from shardtune.errors import RunError
from shardtune.launch.board import BOARD_FILES
from shardtune.launch.meeting import LATE_START_SECONDS, START_SECONDS
from shardtune.launch.signals import AT_ONCE, RESUMES, STOP_SIGNALS, Stopped, StopRequests, signals_to_stop
from shardtune.launch.stalls import SIGNAL_GRACE_SECONDS
from shardtune.launch.worker import run_rank
from shardtune.parallel.cluster import Task, current_task, ranks_to_start

T = TypeVar("T")

# How long the other ranks have to close their files once one has failed.
GRACE_SECONDS = 3
_LOCK = "launcher.lock"


def launch(
    function: Callable[..., T],
    options: Options,
    *args: Any,
    fork: bool = False,
    meanwhile: Callable[[], None] = lambda: None,
) -> T:
    """Return `function(options, *args)` of this node's first rank, or raise the first error of any.

    `fork` saves each rank its imports. It is safe only in a process that has not yet computed anything with PyTorch.
    `meanwhile` is called again and again while ranks that were started here run, and once after they end.
    """
    call = functools.partial(function, options, *args)
    count = ranks_to_start(options.nproc)
    if count == 1:
        if options.nproc not in (None, current_task().local_size):
            notice(f"nproc {options.nproc} has no effect: the launcher decides how many ranks there are.")
        return call()
    with _private_folder() as folder:
        # Importing a library may be enough to open the CUDA driver, which does not survive a fork.
        fork = fork and torch.cuda.device_count() == 0
        _run_ranks(call, _environments(count, folder), folder, fork, meanwhile, options.stall_timeout)
        return pickle.loads((folder / "result-0").read_bytes())


@contextlib.contextmanager
def _private_folder() -> Iterator[Path]:
    """A temporary folder for the ranks. Those of launchers that were killed, and so hold no lock, are removed first."""
    for lock in Path(tempfile.gettempdir()).glob(f"shardtune-*/{_LOCK}"):
        with contextlib.suppress(OSError), lock.open() as file:
            if lock.parent.lstat().st_uid == os.getuid():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(lock.parent)
    with tempfile.TemporaryDirectory(prefix="shardtune-") as name, Path(name, "draft").open("w") as file:
        # It gets its name only once it is held.
        fcntl.flock(file, fcntl.LOCK_EX)
        Path(file.name).rename(Path(name, _LOCK))
        yield Path(name)


def _environments(count: int, folder: Path) -> dict[int, dict[str, str]]:
    node = current_task()
    shared = {"SHARDTUNE_LAUNCH": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
    if node.world_size == 1:
        shared["SHARDTUNE_STORE"] = str(folder / "store")
    tasks = [Task(node.rank * count + rank, node.world_size * count, rank, count) for rank in range(count)]
    return {task.local_rank: shared | task.environment() for task in tasks}


def _run_ranks(
    call: Callable[[], Any],
    environments: dict[int, dict[str, str]],
    folder: Path,
    fork: bool,
    meanwhile: Callable[[], None],
    stall_timeout: float,
) -> None:
    # The elastic launcher installs handlers that kill the ranks. Ours let them save first.
    taken = (*STOP_SIGNALS, signal.SIGQUIT) if threading.current_thread() is threading.main_thread() else ()
    handlers = {int(number): signal.getsignal(number) or signal.SIG_DFL for number in taken}
    passed_on = signals_to_stop()
    entrypoint: Callable[..., Any] | str
    arguments: tuple[Any, ...]
    # A forked rank reads this only if it is restarted.
    (folder / "call").write_bytes(pickle.dumps(call))
    if fork:
        entrypoint, arguments = run_rank, (folder, os.getpid(), call, handlers)
    else:
        # Unlike multiprocessing's spawn, a module of our own does not run the user's script again in each rank.
        entrypoint, arguments = sys.executable, ("-m", "shardtune.launch.worker", str(folder), str(os.getpid()))
    sys.stdout.flush()
    sys.stderr.flush()
    logs = DefaultLogsSpecs(os.devnull)
    context = start_processes(
        "rank", entrypoint, dict.fromkeys(environments, arguments), environments, logs, start_method="fork"
    )
    running = dict(context.pids())
    patience = _Patience(folder, stall_timeout)

    def pass_on(number: int, _: object) -> None:
        patience.hear(number)
        _send(running.values(), number)

    try:
        for number, handler in handlers.items():
            signal.signal(number, pass_on if number in passed_on else handler)
        _watch(running, folder, meanwhile, patience)
    finally:
        _send(running.values(), signal.SIGKILL)
        while running:
            _collect_exits(running)
        context.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)


class _Patience:
    """When the launcher ends the ranks itself: on a second Ctrl-C, or when none is left to notice a stall."""

    def __init__(self, folder: Path, stall_timeout: float) -> None:
        self._folder, self._stall_timeout = folder, stall_timeout
        self._requests = StopRequests()
        self._posted_at, self._looked_at, self._quiet_seconds = 0, time.monotonic(), 0.0

    def hear(self, number: int) -> None:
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


def _watch(running: dict[int, int], folder: Path, meanwhile: Callable[[], None], patience: _Patience) -> None:
    """Wait for every rank to succeed, or for a moment longer than it takes one to fail."""
    error: BaseException | None = None
    deadline = float("inf")
    while running and time.monotonic() < deadline:
        exits = _collect_exits(running)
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
            patience.check()
    if error:
        raise error


def _collect_exits(running: dict[int, int]) -> dict[int, int]:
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


def _send(pids: Iterable[int], number: int) -> None:
    for pid in list(pids):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
