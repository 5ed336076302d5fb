"""The precision and placement of a run: planned afresh, or taken from its checkpoint."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from shardtune.base.source import ModelSource
from shardtune.config.options import HardwareOptions, Options
from shardtune.console import notice
from shardtune.data.prepare import Data
from shardtune.errors import RunError
from shardtune.parallel.placement import Placement
from shardtune.parallel.ranks import Ranks
from shardtune.plan.choose import plan_leaner, plan_run
from shardtune.plan.hardware import can_compile, choose_precision
from shardtune.plan.report import Plan

# These do not enter a plan.
_UNPLANNED = {"nproc", "stall_timeout"}
RESUMES_ON_OTHER_HARDWARE = "A run continues from its newest checkpoint when only hardware options change."


@dataclass(frozen=True)
class Setup:
    hardware: dict[str, Any]
    precision: str
    placement: Placement
    plan: str


@dataclass(frozen=True)
class Shortfall:
    """A placement that ran out of device memory, and a sentence that says how."""

    placement: Placement
    description: str
    # Whether output_dir already held this run, which the next attempt must then continue and never replace.
    had_begun: bool = False


def choose_hardware(
    options: Options, source: ModelSource, ranks: Ranks, saved: dict[str, Any] | None
) -> tuple[dict[str, Any], str]:
    """Return a description of the hardware, and the precision: the `saved` setup's, on the same kind of device."""
    device = torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "cpu"
    hardware = options.model_dump(mode="json", include=HardwareOptions.model_fields.keys() - _UNPLANNED)
    hardware |= {"ranks": ranks.world_size, "ranks_per_node": ranks.local_size, "device": device}
    hardware, precision = ranks.gather((hardware, choose_precision(options, source.config, ranks.device)))[0]
    if saved and saved["hardware"]["device"] == hardware["device"]:
        return hardware, saved["precision"]
    if saved and saved["precision"] != precision:
        notice(f"The run began in {saved['precision']} on another device, and continues in {precision}.")
    return hardware, precision


def choose_setup(
    options: Options,
    source: ModelSource,
    data: Data,
    ranks: Ranks,
    hardware: dict[str, Any],
    shortfalls: Sequence[Shortfall],
    saved: dict[str, Any] | None,
    training: bool,
) -> Setup:
    """Return the `saved` setup if the hardware is the same and it has not run out of memory, and else a new plan.

    Packs follow free memory and compiled kernels round differently, so only the saved setup resumes bit for bit.
    """
    is_same_hardware = saved and saved["hardware"] == hardware
    if saved and is_same_hardware and not shortfalls and all(ranks.gather(_can_repeat(saved["placement"], ranks))):
        return Setup(hardware, options.precision, Placement(**saved["placement"]), saved["plan"])
    plan = plan_run(options, source, data, ranks, training)
    if shortfalls:
        plan = _after_shortfalls(plan, shortfalls, options, ranks)
    return Setup(hardware, options.precision, plan.placement, plan.describe())


def _can_repeat(placement: dict[str, Any], ranks: Ranks) -> bool:
    """Return whether a saved placement works here: another release may have other fields, and a node no compiler."""
    return placement.keys() == asdict(Placement()).keys() and (not placement["compile"] or can_compile(ranks.device))


def _after_shortfalls(plan: Plan, shortfalls: Sequence[Shortfall], options: Options, ranks: Ranks) -> Plan:
    failed = shortfalls[-1]
    if leaner := plan_leaner(plan, failed.placement, len(shortfalls)):
        notice(f"The run goes on with a leaner plan, from its newest checkpoint: {failed.description}")
        return leaner
    changes = [*lifted_restrictions(options, failed.placement, ranks, on_device=True), "a lower --max_length"]
    raise RunError(
        f"{failed.description} No leaner plan is left. The last was:\n"
        f"{replace(plan, placement=failed.placement).describe_layout()}.\n"
        f"Try {', '.join(changes)}, or GPUs with more free memory. {RESUMES_ON_OTHER_HARDWARE}"
    )


def lifted_restrictions(options: Options, placement: Placement, ranks: Ranks, on_device: bool) -> list[str]:
    """Return the flags that would give the planner back a way to save memory, which the options have ruled out."""
    forced = {
        "--recompute auto": options.recompute is False,
        "--offload auto": options.offload is False and on_device,
        "--layout shard": options.layout in ("replicate", "hybrid") and placement.shard_ranks < ranks.world_size,
    }
    return [change for change, applies in forced.items() if applies]
