"""Everything that a plan is made from."""

from dataclasses import dataclass, replace

from shardtune.base.families import packing_of_run
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.data.prepare import Data
from shardtune.plan.inventory import Inventory
from shardtune.plan.machine import Machine
from shardtune.plan.memory import Estimator
from shardtune.plan.search import Search
from shardtune.plan.workload import Workload, assumed_workload, measured_workload, own_loop_workload

_DEFAULT_LENGTH = 2048


@dataclass(frozen=True)
class Planner:
    options: Options
    source: ModelSource
    inventory: Inventory
    machine: Machine
    # Without data, every example is taken to have `length` tokens.
    data: Data | None
    training: bool = True
    own_loop: bool = False

    @property
    def length(self) -> int:
        return self.options.max_length or min(_DEFAULT_LENGTH, self.source.context_length or _DEFAULT_LENGTH)

    def workload(self) -> Workload:
        options, config, ranks = self.options, self.source.config, self.machine.ranks
        if self.own_loop:
            return own_loop_workload(self.length, self.training)
        packing = packing_of_run(options, config, self.training)
        if self.inventory.leaks:
            packing = replace(packing, padding_free=False, shares_prefixes=False)
        if self.data:
            return measured_workload(options, self.data, packing, ranks, self.training)
        return assumed_workload(options, self.length, packing, ranks, self.training)

    def search(self) -> Search:
        return Search(Estimator(self.options, self.inventory, self.workload(), self.machine))

    def fits(self) -> bool:
        return self.search().anything_fits()
