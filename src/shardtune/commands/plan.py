"""`shardtune plan`."""

import json

import torch

from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.console import printable
from shardtune.data.prepare import prepare_data
from shardtune.errors import UserError
from shardtune.kernels.eight_bit import LEAST_CAPABILITY
from shardtune.plan.choose import choose
from shardtune.plan.hardware import choose_precision, gpu_precision
from shardtune.plan.inventory import take_inventory
from shardtune.plan.machine import describe_machine
from shardtune.plan.planner import Planner
from shardtune.plan.report import Plan


def make_plan(options: Options) -> Plan:
    """Return the plan for these options, on this machine or on the one that they describe. No weight is loaded."""
    source = ModelSource(options)
    data = prepare_data(options, source.context_length, source.revision) if options.dataset else None
    machine = describe_machine(options)
    if machine.gpu and machine.gpu.capability < LEAST_CAPABILITY.get(options.matmul, 0):
        raise UserError(f"matmul {options.matmul} needs a newer GPU than this plan's. Leave the option out.")
    if options.precision == "auto" and machine.gpu:
        precision = gpu_precision(machine.gpu.has_bf16, source.config)
    else:
        precision = choose_precision(options, source.config, torch.device("cpu"))
    options = options.settled(precision=precision)
    return choose(Planner(options, source, take_inventory(options, source, data), machine, data))


def show_plan(options: Options, as_json: bool) -> None:
    plan = make_plan(options)
    print(json.dumps(plan.as_json()) if as_json else printable(plan.describe()))
