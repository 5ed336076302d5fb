"""The smallest changes that would make a run fit, found by planning each of them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from shardtune.adapters.tuning import Tuning
from shardtune.base.source import ModelSource
from shardtune.plan.activations import MOST_EXACT_TOKENS
from shardtune.plan.hardware import gpu_precision
from shardtune.plan.inventory import take_inventory
from shardtune.plan.machine import Machine
from shardtune.plan.planner import Planner
from shardtune.plan.search import first_fitting

_AUTOMATIC = {"layout": "auto", "recompute": "auto", "offload": "auto", "compile": "auto", "pack_tokens": None}
_HOST_GIBIBYTES = sorted(size * 2**power for size in (2, 3) for power in range(13))
_GPU_GIBIBYTES = (16, 24, 32, 40, 48, 80, 141)
_QUANTIZED_BITS = {"int8": 8, "nf4": 4}
_SHORT_LENGTH_STEP = 32
_FEED_FORWARD = re.compile("mlp|expert|feed_forward|ffn|moe|up_proj|down_proj")
_LEAST_TARGETS = ("q_proj", "v_proj")


def remedies(planner: Planner) -> Iterator[str]:
    """Yield changes that each make the run fit. Those that leave its result as it is come first."""
    if planner.fits():
        yield "an --output_dir on a larger disk"
        return
    yield from _other_choices(planner)
    yield from _larger_machines(planner)
    yield from _lighter_models(planner)
    if length := _longest_fitting(planner):
        yield f"--max_length {length}"


def _longest_fitting(planner: Planner) -> int | None:
    """Return the largest `max_length` that fits, if every example has that many tokens."""
    longest = planner.workload().sequence
    # Each short length takes traces of its own, so not all of them are tried.
    short = range(_SHORT_LENGTH_STEP, min(longest, MOST_EXACT_TOKENS), _SHORT_LENGTH_STEP)
    lengths = [*short, *range(MOST_EXACT_TOKENS, longest)]
    assuming = replace(planner, data=None)
    return first_fitting(lengths[::-1], lambda length: _with(assuming, {"max_length": length}).fits())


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
    options, gpu, inventory = planner.options, planner.machine.gpu, planner.inventory
    fastest = gpu_precision(gpu.has_bf16, planner.source.config) if gpu else "fp32"
    if options.precision == "fp32" and fastest != "fp32" and _fits_with(planner, {"precision": fastest}):
        yield _flags({"precision": fastest})
    if not (options.adapter or inventory.tuning.full) and _could_hold(planner.machine, inventory.frozen_bytes):
        if options.lora_r > 16 and _fits_with(planner, {"lora_r": 16}):
            yield _flags({"lora_r": 16})
        changes = [{"lora_target_modules": names} for names in _fewer_targets(inventory.tuning)]
        yield from _while_fitting(planner, changes)[-1:]
    if options.tune == "full" and options.adapter:
        return
    lora = {"tune": "lora"} if options.tune == "full" else {}
    if lora and _fits_with(planner, lora):
        yield _flags(lora)
    elif not planner.source.is_quantized:
        weights = inventory.parameters - (0 if lora else inventory.trainable)
        kinds = {"none": ["nf4", "int8"], "int8": ["nf4"]}.get(options.quantization, [])
        held = [kind for kind in kinds if _could_hold(planner.machine, weights * _QUANTIZED_BITS[kind] // 8)]
        yield from reversed(_while_fitting(planner, [lora | {"quantization": kind} for kind in held]))


def _while_fitting(planner: Planner, lightest_first: list[dict[str, Any]]) -> list[str]:
    """Return the flags of each change, up to the first that does not fit. Each one tried builds the model again."""
    return list(map(_flags, takewhile(partial(_fits_with, planner), lightest_first)))


def _fewer_targets(tuning: Tuning) -> Iterator[list[str]]:
    """Yield smaller sets of adapter targets: only queries and values, then all outside the MLPs and experts."""
    paths = [*tuning.target_modules, *tuning.target_parameters]
    names = list(dict.fromkeys(path.rpartition(".")[2] for path in paths))
    in_mlps = {path.rpartition(".")[2] for path in paths if _FEED_FORWARD.search(path)}
    for fewer in ([name for name in names if name in _LEAST_TARGETS], [name for name in names if name not in in_mlps]):
        if 0 < len(fewer) < len(names):
            yield fewer


def _could_hold(machine: Machine, weight_bytes: int) -> bool:
    """Return whether all the memory together has room for the weights. If not, no model need be built to find out."""
    on_gpus = machine.ranks * (machine.device_limit or 0) if machine.gpu else 0
    return weight_bytes <= on_gpus + machine.nodes * machine.host_limit


def _fits_with(planner: Planner, changes: dict[str, Any]) -> bool:
    """Return whether the run fits after `changes` that make it another model."""
    lighter = _with(planner, changes)
    source = ModelSource(lighter.options) if "quantization" in changes else planner.source
    return replace(lighter, inventory=take_inventory(lighter.options, source, lighter.data)).fits()


def _flags(changes: dict[str, Any]) -> str:
    flags = []
    for name, value in changes.items():
        if value is None:
            flags.append(f"no --{name}")
        else:
            flags.append(f"--{name} {','.join(value) if isinstance(value, list) else value}")
    return " ".join(flags)
