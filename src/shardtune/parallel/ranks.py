"""This process's place among the ranks, and the small collectives that all of them call."""

import atexit
import os
import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import psutil
import torch
import torch.distributed as dist

from shardtune.errors import UserError
from shardtune.parallel.cluster import LOOPBACK, Task, adopt_slurm_step, current_task, started_by_srun
from shardtune.parallel.devices import claim_device
from shardtune.parallel.restart import earlier_notes

T = TypeVar("T")

# A collective may wait as long as another rank downloads or compiles. `watch.py` is what ends a wait that is in vain.
TIMEOUT = timedelta(days=30)
_RELEASE_SECONDS = 0.2
# Kept because rank 0's store is the server, which must outlive the call that opened it.
_stores: dict[Task, dist.Store] = {}


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    device: torch.device

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add a tensor on `device` over the ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values


def own_task() -> Task:
    """Return this process's place among the ranks: by the user's own process group, or else by its launcher."""
    adopt_slurm_step()
    task = current_task()
    if dist.is_initialized() and dist.get_world_size() != task.world_size:
        return Task(dist.get_rank(), dist.get_world_size(), dist.get_rank(), dist.get_world_size())
    return task


def join_ranks() -> Ranks:
    """Start the process group, unless there is one, and return this process's place in it."""
    task = own_task()
    device = claim_device(task)
    if not dist.is_initialized():
        _share_cores(task)
        store = open_store(task)
        _choose_interface(task, store)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            store=store,
            rank=task.rank,
            world_size=task.world_size,
            timeout=TIMEOUT,
        )
        atexit.register(leave_ranks)
    if task.world_size > 1:
        atexit.unregister(_let_threads_finish)
        atexit.register(_let_threads_finish)
    return Ranks(task.rank, task.world_size, task.local_rank, task.local_size, device)


def _let_threads_finish() -> None:
    """Pause before the process exits.

    Gloo's threads need the GIL to free a collective's tensors, and abort a Python that is already shutting down.
    """
    time.sleep(_RELEASE_SECONDS)


def leave_ranks() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def absent_ranks(call: str, seconds: float) -> list[int]:
    """Wait up to `seconds` for every rank to get here, and return those that do not. A collective would hang."""
    task = own_task()
    others = [rank for rank in range(task.world_size) if rank != task.rank]
    if not others:
        return []
    try:
        store = open_store(task, timedelta(seconds=seconds))
    except dist.DistError:
        return others if task.rank == 0 else [0]
    meeting = f"shardtune/{call}/{store.add(f'shardtune/{call}/calls/{task.rank}', 1)}"
    deadline = time.monotonic() + seconds
    store.set(f"{meeting}/{task.rank}", "")
    while not store.check([f"{meeting}/{rank}" for rank in others]):
        if time.monotonic() > deadline:
            return [rank for rank in others if not store.check([f"{meeting}/{rank}"])]
        time.sleep(0.01)
    return []


def open_store(task: Task, connecting: timedelta = TIMEOUT) -> dist.Store:
    """Return the store in which the ranks meet: the process group's, or one that may take `connecting` to reach."""
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    if task not in _stores:
        # torchrun's store and the file outlast a restart of the ranks, whether it is torchrun's or ours.
        attempt = f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-{len(earlier_notes())}"
        _stores[task] = dist.PrefixStore(attempt, _connect(task, connecting))
        _stores[task].set_timeout(TIMEOUT)
    return _stores[task]


def _connect(task: Task, timeout: timedelta) -> dist.Store:
    if task.world_size == 1:
        return dist.HashStore()
    if "SHARDTUNE_STORE" in os.environ:
        return dist.FileStore(os.environ["SHARDTUNE_STORE"], -1)
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UserError(
            "RANK and WORLD_SIZE are set without MASTER_ADDR and MASTER_PORT. Set all four, or none. "
            "On several nodes, also set LOCAL_RANK and LOCAL_WORLD_SIZE."
        )
    if started_by_srun() and task.local_size == task.world_size and task.rank == 0:
        # PyTorch's own server listens on every interface, and lets anyone in.
        listener = socket.create_server((LOOPBACK, int(os.environ["MASTER_PORT"])))
        port = listener.getsockname()[1]
        return dist.TCPStore(LOOPBACK, port, task.world_size, True, timeout, master_listen_fd=listener.detach())
    store, _, _ = next(dist.rendezvous("env://", task.rank, task.world_size, timeout=timeout))
    return store


def _choose_interface(task: Task, store: dist.Store) -> None:
    """Tell Gloo which network interface to use.

    Gloo listens where the host's name points, which on Debian and Ubuntu is an address no other node can reach.
    """
    if task.local_size == task.world_size:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, socket.if_indextoname(1))  # Loopback, whatever its name.
        return
    # The first node uses the address by which it reaches the last, and the others the one by which they reach it.
    is_first_node = task.rank < task.local_size
    address = _address_towards(store.get("last-node").decode() if is_first_node else os.environ["MASTER_ADDR"])
    if task.rank == task.world_size - 1:
        store.set("last-node", address)
    for name, addresses in psutil.net_if_addrs().items():
        if any(found.address == address for found in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _address_towards(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # Looks up the route, and sends nothing.
        return probe.getsockname()[0]


def _share_cores(task: Task) -> None:
    if "OMP_NUM_THREADS" in os.environ:
        return
    if started_by_srun() and "SLURM_CPUS_PER_TASK" in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), int(os.environ["SLURM_CPUS_PER_TASK"])))
    else:
        torch.set_num_threads(max(1, torch.get_num_threads() // task.local_size))
