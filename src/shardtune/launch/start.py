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
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from shardtune.config.options import Options
from shardtune.console import notice
from shardtune.launch.signals import STOP_SIGNALS, signals_to_stop
from shardtune.launch.supervision import KillTimer, collect_exits, wait_for_ranks
from shardtune.launch.worker import run_rank
from shardtune.parallel.cluster import Task, current_task, ranks_to_start

T = TypeVar("T")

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
    """Yield a temporary folder for the ranks.

    Those of launchers that were killed, and so hold no lock, are removed first.
    """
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
    """Return the environment variables of each of this node's `count` ranks."""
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
    """Start a process for each environment, pass signals on to them, and leave none behind."""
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
    timer = KillTimer(folder, stall_timeout)

    def pass_on(number: int, _: object) -> None:
        timer.hear(number)
        _send(running.values(), number)

    try:
        for number, handler in handlers.items():
            signal.signal(number, pass_on if number in passed_on else handler)
        wait_for_ranks(running, folder, meanwhile, timer)
    finally:
        _send(running.values(), signal.SIGKILL)
        while running:
            collect_exits(running)
        context.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _send(pids: Iterable[int], number: int) -> None:
    for pid in list(pids):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
