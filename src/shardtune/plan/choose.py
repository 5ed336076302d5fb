"""From options, a config and the data to a plan."""

from dataclasses import replace

from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.data.prepare import Data
from shardtune.errors import UserError
from shardtune.parallel.placement import Placement
from shardtune.parallel.ranks import Ranks
from shardtune.plan.inventory import take_inventory
from shardtune.plan.machine import measure_machine
from shardtune.plan.memory import Estimator
from shardtune.plan.planner import Planner
from shardtune.plan.remedies import remedies
from shardtune.plan.report import Plan
from shardtune.plan.search import Search

# The share of a failed plan's tensors that the next one may hold.
_LEANER_SHARE = 0.85


def plan_run(options: Options, source: ModelSource, data: Data | None, ranks: Ranks, training: bool = True) -> Plan:
    """Return a plan that fits, the same on every rank, or raise. Collective.

    Without `data`, it is for the caller's own loop over sequences of `max_length`.
    """
    source.agree_on_preview(ranks.gather)
    inventory = take_inventory(options, source, data)
    plan = choose(Planner(options, source, inventory, measure_machine(options, ranks), data, training, data is None))
    if not plan.fits:
        raise UserError(f"this run does not fit, so it was not started.\n{plan.describe()}")
    return plan


def plan_leaner(plan: Plan, failed: Placement, failures: int) -> Plan | None:
    """Return the fastest plan that needs clearly less device memory than `failed`, else the leanest, else None.

    Each failure loads the model again, so the steps down grow with their number.
    """
    estimator = plan.estimator
    needed = estimator.estimate(failed)
    ceiling = sum(needed.device) - int(needed.tensor_bytes * (1 - _LEANER_SHARE**failures))
    machine = replace(estimator.machine, device_limit=min(ceiling, estimator.machine.device_limit or ceiling))
    search = Search(Estimator(estimator.options, estimator.inventory, estimator.workload, machine))
    leaner = replace(plan, placement=search.best() if search.anything_fits() else search.leanest())
    is_leaner = sum(leaner.memory.device) < sum(needed.device)
    return leaner if is_leaner and leaner.fits else None


def choose(planner: Planner) -> Plan:
    """Return the fastest plan that fits, or else the nearest, with the changes that would make it fit."""
    search = planner.search()
    plan = Plan(search.best(), search.estimator, None if planner.data else planner.length)
    return plan if plan.fits else replace(plan, remedies=list(remedies(planner)))
