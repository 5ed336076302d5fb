"""What this machine has, and what is in use."""

import os
import resource
import shutil
import sysconfig
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedConfig

from shardtune.base.families import overflows_fp16
from shardtune.config.options import Options
from shardtune.kernels.cpu import resident_bytes

# For each version of cgroups: where it is mounted, its limits, its usage, and the file cache, which can be dropped.
_CGROUP_V1 = ("memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_")
_CGROUP_V2 = ("", ("memory.max", "memory.high"), "memory.current", "")


def choose_precision(options: Options, config: PreTrainedConfig, device: torch.device) -> str:
    """Resolve `precision: auto` to the fastest that `device` has instructions for and the model can run in."""
    if options.precision != "auto":
        return options.precision
    if device.type == "cuda":
        return gpu_precision(torch.cuda.is_bf16_supported(including_emulation=False), config)
    return "bf16" if cpu_has_bf16() else "fp32"


def gpu_precision(has_bf16: bool, config: PreTrainedConfig) -> str:
    if has_bf16:
        return "bf16"
    return "fp32" if overflows_fp16(config) else "fp16"


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def can_compile(device: torch.device) -> bool:
    """Return whether `torch.compile` works here. On a GPU it needs a C compiler too, for Triton's launchers."""
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if device.type == "cpu":
        return has_headers and bool(shutil.which(os.environ.get("CXX", "g++")))
    has_triton = find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (8, 0)
    return has_headers and has_triton and bool(shutil.which(os.environ.get("CC", "gcc")))


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def free_host_bytes(ranks_here: int = 1) -> int:
    """Return the bytes that this node may still use, within the limits of its container and its Slurm job."""
    rooms = [psutil.virtual_memory().available, *cgroup_rooms()]
    if limit := slurm_limit():
        # Where Slurm enforces its limit by polling, nothing but the environment shows it.
        rooms.append(limit - ranks_here * resident_bytes())
    return max(0, min(rooms))


def cgroup_rooms(root: Path = Path("/")) -> Iterator[int]:
    """Yield the free bytes under each limit on this process's cgroup and the groups above it."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limits, usage, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        # A container sees its own group at the mount point, whatever the path says.
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / mount / group.relative_to("/")
            for limit in (_read(folder / name) for name in limits):
                if limit.isdigit():
                    statistics = dict(map(str.split, _read(folder / "memory.stat").splitlines()))
                    cache = sum(int(statistics.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                    yield int(limit) - max(0, int(_read(folder / usage) or 0) - cache)


def _read(path: Path) -> str:
    return path.read_text().strip() if os.access(path, os.R_OK) else ""


def slurm_limit() -> int:
    """Return the Slurm job's memory on this node, or 0 if it has no limit."""

    def number(name: str) -> int:
        return int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdigit() else 0

    by_cpu, by_gpu = (number(f"MEM_PER_{unit}") * number(f"{unit}S_ON_NODE") for unit in ("CPU", "GPU"))
    return (number("MEM_PER_NODE") or by_cpu or by_gpu) * 2**20


def free_disk_bytes(folder: Path) -> int:
    """Return the free bytes of `folder`'s disk. Its checkpoints count as free, since new ones replace them."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.access(path, os.F_OK))
    replaced = sum(path.stat().st_size for path in folder.glob("checkpoint-*/*/*.safetensors") if path.is_file())
    return shutil.disk_usage(existing).free + replaced
