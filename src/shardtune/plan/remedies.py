"""The smallest changes that would make a run fit, found by planning each of them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardtune.base.source import ModelSource
from shardtune.plan.hardware import gpu_precision
from shardtune.plan.inventory import take_inventory
from shardtune.plan.planner import Planner
from shardtune.plan.search import first_fitting

_AUTOMATIC = {"layout": "auto", "recompute": "auto", "offload": "auto", "compile": "auto", "pack_tokens": None}
_HOST_GIBIBYTES = sorted(size * 2**power for size in (2, 3) for power in range(13))
_GPU_GIBIBYTES = (16, 24, 32, 40, 48, 80, 141)


def remedies(planner: Planner) -> Iterator[str]:
    """Yield changes that each make the run fit. Those that leave its result as it is come first."""
    if planner.fits():
        yield "an --output_dir on a larger disk"
        return
    yield from _other_choices(planner)
    yield from _larger_machines(planner)
    yield from _lighter_models(planner)
    longest = planner.workload().sequence
    lengths = [2**power for power in range(20, 6, -1) if 2**power < longest]
    if length := first_fitting(
        lengths, lambda length: _with(replace(planner, data=None), {"max_length": length}).fits()
    ):
        yield f"--max_length {length}"


def _other_choices(planner: Planner) -> list[str]:
    forced = {name: value for name, value in _AUTOMATIC.items() if getattr(planner.options, name) != value}
    singly = [_flags({name: value}) for name, value in forced.items() if _with(planner, {name: value}).fits()]
    return [_flags(forced)] if not singly and len(forced) > 1 and _with(planner, forced).fits() else singly


def _with(planner: Planner, changes: dict[str, Any]) -> Planner:
    return replace(planner, options=planner.options.model_copy(update=changes))


def _larger_machines(planner: Planner) -> Iterator[str]:
    machine = planner.machine

    def fits(**changes: Any) -> bool:
        return replace(planner, machine=replace(machine, **changes)).fits()

    if size := first_fitting(_HOST_GIBIBYTES, lambda size: fits(host_limit=size * 2**30)):
        yield f"more host memory (--host_memory {size}GiB)"
    if machine.device_limit is not None and (
        size := first_fitting(_GPU_GIBIBYTES, lambda size: fits(device_limit=size << 30))
    ):
        yield f"more GPU memory (--gpu_memory {size}GiB)"
    if machine.gpu:
        per_node = [(count, machine.nodes) for count in (2, 4, 8) if count > machine.node_ranks]
        nodes = [(machine.node_ranks, 2**power) for power in range(1, 7) if 2**power > machine.nodes]
        # More ranks on a node need more of its host memory, so a larger count may fail where a smaller one fits.
        if more := next((size for size in (*per_node, *nodes) if fits(node_ranks=size[0], nodes=size[1])), None):
            yield f"more GPUs (--gpus {more[0]} --nodes {more[1]})"
    elif fewer := first_fitting(range(machine.node_ranks - 1, 0, -1), lambda count: fits(node_ranks=count)):
        yield f"--nproc {fewer}"


def _lighter_models(planner: Planner) -> Iterator[str]:
    options, gpu = planner.options, planner.machine.gpu
    candidates: list[dict[str, Any]] = []
    fastest = gpu_precision(gpu.has_bf16, planner.source.config) if gpu else "fp32"
    if options.precision == "fp32" and fastest != "fp32":
        candidates.append({"precision": fastest})
    if options.lora_r > 16 and not options.adapter:
        candidates.append({"lora_r": 16})
    if not (options.tune == "full" and options.adapter):
        lora = {"tune": "lora"} if options.tune == "full" else {}
        kinds = {"none": ["int8", "nf4"], "int8": ["nf4"]}.get(options.quantization, [])
        candidates += [lora] * bool(lora)
        candidates += [lora | {"quantization": kind} for kind in kinds if not planner.source.is_quantized]
    for changes in candidates:
        lighter = _with(planner, changes)
        inventory = take_inventory(lighter.options, ModelSource(lighter.options), lighter.data)
        if replace(lighter, inventory=inventory).fits():
            yield _flags(changes)
            if changes == {"tune": "lora"}:
                return


def _flags(changes: dict[str, Any]) -> str:
    return " ".join(f"no --{name}" if value is None else f"--{name} {value}" for name, value in changes.items())
