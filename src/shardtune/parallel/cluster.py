"""What `torchrun`, `accelerate launch` and `srun` tell a process through its environment."""

import contextlib
import fcntl
import os
import re
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from shardtune.console import notice
from shardtune.errors import UserError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Task:
    """One of the processes that a launcher started. The default is a process started by hand."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1

    def environment(self) -> dict[str, str]:
        values = (self.rank, self.world_size, self.local_rank, self.local_size)
        return dict(zip(("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"), map(str, values), strict=True))


def is_rank() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def current_task() -> Task:
    if not is_rank():
        return Task()
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    return Task(rank, world_size, int(os.environ.get("LOCAL_RANK", rank % local_size)), local_size)


def adopt_slurm_step() -> None:
    """Give a task of `srun` the environment that `torchrun` would have given it."""
    # `sbatch` sets SLURM_PROCID and SLURM_NTASKS too. Only a step has SLURM_STEP_NUM_TASKS.
    world_size = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if is_rank() or world_size == 1 or _is_typed_in_a_step():
        return
    local_size = tasks_per_node(os.environ["SLURM_STEP_TASKS_PER_NODE"])[int(os.environ["SLURM_NODEID"])]
    task = Task(int(os.environ["SLURM_PROCID"]), world_size, int(os.environ["SLURM_LOCALID"]), local_size)
    if task.rank % local_size != task.local_rank or world_size % local_size:
        raise UserError(
            "every node needs the same number of tasks, numbered node by node. "
            "Start srun with --ntasks-per-node and --distribution=block."
        )
    os.environ.update(task.environment(), SHARDTUNE_SRUN="1")
    if local_size == 1:
        os.environ["SHARDTUNE_NODE"] = "1"
    if local_size == world_size:
        os.environ["MASTER_ADDR"] = LOOPBACK
    os.environ.setdefault("MASTER_ADDR", first_host(os.environ["SLURM_STEP_NODELIST"]))
    # Steps that share a node get different ports, below the range that the kernel hands out by itself.
    step = int(os.environ["SLURM_JOB_ID"]) * 16 + int(os.environ.get("SLURM_STEP_ID", 0))
    os.environ.setdefault("MASTER_PORT", str(20000 + step % 12000))


def _is_typed_in_a_step() -> bool:
    """Return whether this command was started from the shell of `srun --pty`, whose other tasks do not run it."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID", "0") != "0":
        return False
    task = os.environ.get("SLURM_TASK_PID", "")
    # The tasks of an srun typed in that shell inherit SLURM_PTY_PORT, but read from a pipe and not from a terminal.
    return task != str(os.getpid()) and not Path("/proc", task, "fd/0").is_fifo()


def started_by_srun() -> bool:
    return "SHARDTUNE_SRUN" in os.environ and "SHARDTUNE_LAUNCH" not in os.environ


def starts_ranks() -> bool:
    """Return whether this process may start its node's ranks: it was started by hand, or as one task for each node."""
    return not is_rank() or ("SHARDTUNE_NODE" in os.environ and "SHARDTUNE_LAUNCH" not in os.environ)


def ranks_to_start(nproc: int | None) -> int:
    """Return how many ranks this process stands for: 1 if it is a rank itself."""
    adopt_slurm_step()
    if not starts_ranks():
        return 1
    if nproc:
        return nproc
    import torch

    return torch.cuda.device_count() or 1


def count_ranks(nproc: int | None) -> int:
    """Return the ranks that a run started here would have, on all nodes."""
    return ranks_to_start(nproc) * current_task().world_size


def tasks_per_node(text: str) -> list[int]:
    """Expand Slurm's `2(x3),1`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def first_host(node_list: str) -> str:
    """Return the first name in Slurm's `rack[1-2]n[07,09],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def report_failure(message: str, status: int) -> int:
    """Print the message unless another rank has. One of several ranks exits here; a lone process gets `status`."""
    if _is_first_failure():
        notice(f"shardtune: {message}", on_any_rank=True)
    if current_task().world_size > 1:
        # An orderly exit would wait for collectives that this rank has left.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    return status


def _is_first_failure() -> bool:
    """Return whether no other rank on this node has failed yet. Later failures repeat the first or follow from it.

    This has to work before a process group exists and after it has broken, so the ranks meet in a file.
    """
    if current_task().world_size == 1:
        return True
    name = f"shardtune-{os.getuid()}-{os.environ.get('MASTER_PORT')}.failed"
    try:
        descriptor = os.open(Path(tempfile.gettempdir(), name), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError:
        return True
    # The lock lasts until this process ends, so no rank exits, and has this one killed, before it has spoken.
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    if float(os.read(descriptor, 64) or 0) > psutil.Process().create_time():
        return False
    os.pwrite(descriptor, f"{time.time():.3f}".encode(), 0)
    return True
