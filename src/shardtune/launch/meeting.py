"""Bring the ranks together for a run: wait for all of them, watch them, and try the links between their GPUs."""

import atexit
import contextlib
import itertools
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from shardtune.activity import bounded_wait, set_stage
from shardtune.errors import RunError, UserError
from shardtune.launch.board import Board, FileBoard, StoreBoard
from shardtune.launch.stalls import name_ranks
from shardtune.launch.watch import Watch
from shardtune.launch.worker import abort
from shardtune.parallel.cluster import Task
from shardtune.parallel.devices import claim_device
from shardtune.parallel.ranks import Ranks, absent_ranks, join_ranks, open_store, own_task
from shardtune.parallel.restart import earlier_notes, is_own_process

# Ranks of one command on one node differ only in how long their imports take.
START_SECONDS = 60
# Nodes are started one by one, and a user's script may do anything before it calls shardtune.
LATE_START_SECONDS = 1800
# So that broken links are named within a minute of the start.
LINK_SECONDS = 35

_meetings = itertools.count()
_own_loop_watch: Watch | None = None


@contextlib.contextmanager
def watched_ranks(stall_timeout: float) -> Iterator[tuple[Ranks, Watch]]:
    """Join the ranks, and end the run if it stalls inside the block. Every rank calls this."""
    watch = _meet(stall_timeout, own_loop=False)
    try:
        ranks = _join(stall_timeout)
        yield ranks, watch
        # A rank that left first would seem frozen to the others.
        ranks.gather(None)
    finally:
        watch.stop()


def watch_own_loop(stall_timeout: float) -> Ranks:
    """Join the ranks for a user's own loop. From now on, a rank that waits too long for a frozen one ends the run."""
    global _own_loop_watch
    _own_loop_watch = _meet(stall_timeout, own_loop=True)
    ranks = _join(stall_timeout)
    # After the process group's own handler is registered, so that this one runs first.
    atexit.register(_stop_own_loop_watch)
    return ranks


def _stop_own_loop_watch() -> None:
    global _own_loop_watch
    watch, _own_loop_watch = _own_loop_watch, None
    if watch:
        watch.stop()


def _meet(stall_timeout: float, own_loop: bool) -> Watch:
    """Wait for every rank to arrive, and return a watch over them."""
    _stop_own_loop_watch()
    task = own_task()
    device = claim_device(task)
    starts_together = is_own_process() and task.local_size == task.world_size
    seconds = max(stall_timeout, START_SECONDS if starts_together else LATE_START_SECONDS)
    if absent := absent_ranks("run", seconds):
        advice = "" if starts_together else " Start the command on every node, each with its own node rank."
        raise RunError(f"{name_ranks(absent)} did not arrive within {seconds:g} s (see stall_timeout).{advice}")
    set_stage("joining the other ranks")
    watch = Watch(_open_board(task), task, device, stall_timeout, own_loop)
    # Nothing waits for a lone rank, and ending a user's script or notebook would lose more than it saves.
    if task.world_size > 1 or is_own_process():
        watch.start()
    return watch


def _open_board(task: Task) -> Board:
    name = f"{len(earlier_notes())}-{next(_meetings)}"
    if "SHARDTUNE_STORE" in os.environ:
        return FileBoard(Path(os.environ["SHARDTUNE_LAUNCH"]), name, task)
    return StoreBoard(open_store(task), name, task)


def _join(stall_timeout: float) -> Ranks:
    """Start the process group, and check that the ranks have the same kind of device and can reach each other."""
    ranks = join_ranks()
    kinds = ranks.gather(ranks.device.type)
    if len(set(kinds)) > 1:
        raise UserError(
            f"rank {kinds.index('cuda')} has a GPU and rank {kinds.index('cpu')} has none. "
            "Give every rank a GPU, or set CUDA_VISIBLE_DEVICES= (empty) on every node."
        )
    if ranks.device.type == "cuda" and ranks.world_size > 1:
        _try_links(ranks, max(LINK_SECONDS, stall_timeout / 10))
    return ranks


def _try_links(ranks: Ranks, seconds: float) -> None:
    """Check one all-reduce between the GPUs. Broken peer-to-peer raises nothing: it hangs, or gives wrong values."""
    if os.environ.get("NCCL_P2P_DISABLE", "0") == "0":
        advice = "Peer-to-peer is probably broken: set NCCL_P2P_DISABLE=1, or turn ACS and the IOMMU off in the BIOS."
    else:
        advice = "NCCL_P2P_DISABLE is set already, so check that /dev/shm is large enough (docker run --shm-size 8g)."
    if ranks.local_size < ranks.world_size:
        advice += " Between nodes, set NCCL_SOCKET_IFNAME, or try NCCL_IB_DISABLE=1."
    advice += " NCCL_DEBUG=INFO shows what NCCL tried."
    hung = f"the GPUs cannot reach each other: an all-reduce did not end in {seconds:g} s. {advice}"
    timer = threading.Timer(seconds, abort, [RunError(f"{hung} If they are only slow, raise stall_timeout.")])
    timer.daemon = True
    set_stage("connecting the GPUs")
    # The timer alone limits this wait, since its message says more than a stall's.
    with bounded_wait():
        timer.start()
        try:
            total = ranks.sum(torch.ones(2**20, device=ranks.device)).cpu()
        except dist.DistBackendError as error:
            raise RunError(f"the GPUs cannot reach each other. {advice}\n{error}") from None
        finally:
            timer.cancel()
    if not (total == ranks.world_size).all():
        raise RunError(f"an all-reduce between the GPUs gave a wrong sum. {advice}")
