"""The machine that a plan is for: this one, or one that the options describe."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from shardtune.config.options import Options
from shardtune.console import format_bytes
from shardtune.errors import UserError
from shardtune.parallel.devices import count_usable_gpus
from shardtune.parallel.ranks import Ranks
from shardtune.plan import hardware
from shardtune.plan.gpus import GPUS, Gpu, find_gpu, typical_gpu

# A process that has imported PyTorch's CUDA build and opened the driver and NCCL.
GPU_PROCESS_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Machine:
    node_ranks: int
    nodes: int
    # None where the ranks run on the CPU.
    gpu: Gpu | None
    # On CPU ranks, `gpu_memory` caps what a GPU would hold, and is otherwise unset.
    device_limit: int | None
    host_limit: int
    # The host memory of a rank before it holds a tensor.
    process_bytes: int = GPU_PROCESS_BYTES
    can_compile: bool = True
    threads: int = 1
    free_disk: int | None = None
    assumptions: tuple[str, ...] = ()

    @property
    def ranks(self) -> int:
        return self.node_ranks * self.nodes


def measure_machine(options: Options, ranks: Ranks) -> Machine:
    """Return the least that any rank has of each resource, so that all of them make the same plan. Collective."""
    # No rank may measure while another is still freeing or filling memory.
    ranks.gather(None)
    own = _seen_from(ranks.device, options, ranks.local_size, ranks.world_size // ranks.local_size)
    return _least(ranks.gather(_capped(own, options, lower_only=True)))


def describe_machine(options: Options) -> Machine:
    """Return the machine that the options of `shardtune plan` describe. What they leave open is measured here."""
    visible = torch.cuda.device_count() if options.gpu_type or options.gpu_memory else count_usable_gpus()
    node_ranks, nodes = options.gpus or options.nproc or visible or 1, options.nodes or 1
    if options.gpus and options.nproc not in (None, options.gpus):
        raise UserError(f"gpus is {options.gpus} and nproc is {options.nproc}, but each GPU runs one rank. Give one.")
    if options.gpu_type or (options.gpu_memory and not (node_ranks <= visible and torch.cuda.is_available())):
        return _described(options, node_ranks, nodes)
    if options.gpus and not visible:
        raise UserError(f"gpus is {options.gpus}, and there is none here to measure. Add --gpu_memory or --gpu_type.")
    devices = [torch.device("cuda", index) for index in range(min(visible, node_ranks))] or [torch.device("cpu")]
    machine = _least([_seen_from(device, options, node_ranks, nodes, started=1) for device in devices])
    if "OMP_NUM_THREADS" not in os.environ:
        machine = replace(machine, threads=max(1, machine.threads // node_ranks))
    return _capped(machine, options, lower_only=False)


def _described(options: Options, node_ranks: int, nodes: int) -> Machine:
    gpu = find_gpu(options.gpu_type) if options.gpu_type else typical_gpu(options.gpu_memory or 0)
    if gpu is None:
        raise UserError(
            f"gpu_type {options.gpu_type} is not one of {', '.join(GPUS)}. "
            "Name the nearest of these, and give its memory with --gpu_memory."
        )
    memory = options.gpu_memory or gpu.memory
    host = options.host_memory or max(hardware.free_host_bytes(), node_ranks * memory)
    assumed = f"{format_bytes(host)} of host memory, the larger of what is free here and what the GPUs hold"
    assumptions = () if options.host_memory else (f"{assumed} (--host_memory sets it)",)
    return Machine(node_ranks, nodes, gpu, memory, host, can_compile=gpu.capability >= 80, assumptions=assumptions)


def _seen_from(device: torch.device, options: Options, node_ranks: int, nodes: int, started: int = 0) -> Machine:
    """Return the machine as one rank measures it.

    `started` is how many of the node's ranks are running, if not all. What they hold counts as free, since it is part
    of the plan.
    """
    started, resident = started or node_ranks, hardware.resident_bytes()
    machine = Machine(
        node_ranks,
        nodes,
        gpu=None,
        device_limit=None,
        host_limit=hardware.free_host_bytes(started) + started * resident,
        process_bytes=resident,
        can_compile=hardware.can_compile(device),
        threads=torch.get_num_threads(),
        free_disk=hardware.free_disk_bytes(Path(options.output_dir)),
    )
    if device.type == "cpu":
        return machine
    found = torch.cuda.get_device_properties(device)
    gpu = replace(find_gpu(found.name) or typical_gpu(found.total_memory), capability=10 * found.major + found.minor)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + cached
    return replace(machine, gpu=gpu, device_limit=free, process_bytes=max(resident, GPU_PROCESS_BYTES))


def _least(machines: list[Machine]) -> Machine:
    return replace(
        min(machines, key=lambda machine: machine.gpu.capability if machine.gpu else 0),
        device_limit=min((each.device_limit for each in machines if each.device_limit is not None), default=None),
        host_limit=min(machine.host_limit for machine in machines),
        process_bytes=max(machine.process_bytes for machine in machines),
        can_compile=all(machine.can_compile for machine in machines),
    )


def _capped(machine: Machine, options: Options, lower_only: bool) -> Machine:
    def limit(given: int | None, measured: int | None) -> int | None:
        limits = [value for value in (given, measured) if value is not None]
        return min(limits if lower_only else limits[:1], default=None)

    device, host = limit(options.gpu_memory, machine.device_limit), limit(options.host_memory, machine.host_limit)
    return replace(machine, device_limit=device, host_limit=host or 0)
