"""The fastest placement that fits, among those that the options allow."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from shardtune.config.options import Switch
from shardtune.parallel.placement import Placement
from shardtune.plan.memory import Estimator
from shardtune.plan.speed import StepTimeModel

# Larger packs gain little.
_CPU_PACK_TOKENS, _GPU_PACK_TOKENS = 4096, 8192
_SMALLEST_PACK = 128
# A rough step time cannot tell smaller gains from none, so the simpler placement, which comes first, stays.
_LEAST_GAIN = 0.002
# The rest of the host is used only by a run that cannot fit without it.
_POLITE_HOST_SHARE = 0.85
_LAST_RESORT = 100


class Search:
    def __init__(self, estimator: Estimator) -> None:
        self.estimator, self._times = estimator, StepTimeModel(estimator)
        options, machine, layers = estimator.options, estimator.machine, len(estimator.inventory.layers)
        self._options, self._machine, self._workload, self._layers = options, machine, estimator.workload, layers
        self._recomputed = _counts(options.recompute if self._workload.training else False, layers)
        # Offloading frees nothing on a CPU, unless `gpu_memory` makes it stand for a GPU.
        offload = options.offload if machine.device_limit is not None else options.offload is True
        # The layers, and then the vocabulary, whose gathers overlap with less arithmetic.
        self._offloaded = _counts(offload, layers + 1)

    def best(self) -> Placement:
        """Return the fastest placement that fits or, if none does, the one that comes closest."""
        for base, host_share in product(self._bases(), (_POLITE_HOST_SHARE, 1.0)):
            best, to_beat = None, float("inf")
            for shape in self._shapes(base, host_share):
                if self._cost(self._with(shape, self._recomputed[0], self._offloaded[0])) < to_beat:
                    for placement in self._fitting(shape, host_share):
                        if (cost := self._cost(placement)) < to_beat:
                            best, to_beat = placement, cost * (1 - _LEAST_GAIN)
            if best:
                return best
        return min(self._most_recomputed(self._bases()[0]), key=self._excess)

    def leanest(self) -> Placement:
        """Return the placement that needs least of the device, among those that the host has room for."""

        def need(placement: Placement) -> tuple[bool, int]:
            memory = self.estimator.estimate(placement)
            return memory.host_load > 1, sum(memory.device)

        return min((placement for base in self._bases() for placement in self._most_recomputed(base)), key=need)

    def _most_recomputed(self, base: Placement) -> Iterator[Placement]:
        for shape, offloaded in product(self._shapes(base, 1.0), self._offload_samples()):
            yield self._with(shape, self._recomputed[-1], offloaded)

    def anything_fits(self) -> bool:
        return any(any(self._fitting(shape, 1.0)) for shape in self._shapes(self._bases()[-1], 1.0))

    def _cost(self, placement: Placement) -> float:
        """Return the placement's estimated step time.

        Offloaded adapters rank last: they are slow, and only for runs that fit no other way.
        """
        adapters_leave = placement.shard_adapters and placement.offload_layers and not self._workload.own_loop
        return self._times.step_seconds(placement) * (_LAST_RESORT if adapters_leave else 1)

    def _excess(self, placement: Placement) -> tuple[float, int]:
        memory = self.estimator.estimate(placement)
        return memory.load, sum(memory.device) + sum(memory.host)

    def _bases(self) -> list[Placement]:
        """Return the choices that the step time leaves out: the preferred ones, then those that need less memory."""
        asked, machine = self._options.compile, self._machine
        compiled = machine.can_compile and (self._times.compiling_pays() if asked == "auto" else asked)
        bases = [Placement(compile=compiled)]
        if machine.gpu and machine.can_compile and asked == "auto" and not compiled:
            bases.append(Placement(compile=True))
        return [*bases, replace(bases[-1], stage_checkpoints=False)]

    def _shapes(self, base: Placement, host_share: float) -> Iterator[Placement]:
        """Yield every choice but the numbers of layers to recompute and to offload, the simplest first."""
        machine, workload, full = self._machine, self._workload, self.estimator.inventory.tuning.full
        groups = {"replicate": 1, "hybrid": machine.node_ranks, "shard": machine.ranks}
        layouts = dict.fromkeys(groups.values() if self._options.layout == "auto" else [groups[self._options.layout]])
        may_offload, chunk = self._offloaded[-1] > 0, self._largest_pack() // 2
        # How far a heap fragments is only roughly known, so it is kept only where the host has room to spare.
        reusing = [True] if machine.gpu or workload.own_loop else [True, False] if host_share < 1 else [False]
        for ranks, tokens in product(layouts, self._pack_sizes()):
            is_long = max(tokens, workload.longest_evaluated) > chunk
            # In the caller's own loop, FSDP2 is what averages the gradients.
            must_shard_adapters = workload.own_loop and machine.ranks > 1
            for shard_adapters, keep_gathered, offload_activations, in_chunks, reuse_memory in product(
                [True] if must_shard_adapters else _either(not full and (ranks > 1 or may_offload)),
                _either(workload.training and (ranks > 1 or full) and not self._offloaded[0]),
                _either(may_offload and self._recomputed[-1] > 2),
                _either(is_long and self._options.recompute is not False),
                reusing,
            ):
                yield replace(
                    base,
                    shard_ranks=ranks,
                    pack_tokens=tokens,
                    shard_adapters=shard_adapters,
                    keep_gathered=keep_gathered,
                    offload_activations=offload_activations,
                    mlp_tokens=chunk if in_chunks else None,
                    reuse_memory=reuse_memory,
                )

    def _largest_pack(self) -> int:
        return _GPU_PACK_TOKENS if self._machine.gpu else _CPU_PACK_TOKENS

    def _pack_sizes(self) -> list[int]:
        """Return the pack sizes to try, from a rank's whole step down to the longest example."""
        workload = self._workload
        if not workload.packable:
            return [workload.longest]
        if self._options.pack_tokens:
            return [min(self._options.pack_tokens, workload.heaviest)]
        # A step a little over the largest pack is better whole than cut in two.
        largest = workload.heaviest if workload.heaviest <= 1.25 * self._largest_pack() else self._largest_pack()
        sizes = [largest >> halvings for halvings in range(8) if largest >> halvings >= _SMALLEST_PACK]
        return list(dict.fromkeys(max(size, workload.longest) for size in sizes or [largest]))

    def _with(self, shape: Placement, recomputed: int, offloaded: int) -> Placement:
        return replace(
            shape,
            recompute_layers=recomputed,
            offload_layers=min(offloaded, self._layers),
            offload_vocabulary=offloaded > self._layers,
            # Two inputs are on the device anyway.
            offload_activations=shape.offload_activations and recomputed > 2,
        )

    def _offload_samples(self) -> list[int]:
        return sorted({self._offloaded[(len(self._offloaded) - 1) * quarter // 4] for quarter in range(5)})

    def _fitting(self, shape: Placement, host_share: float) -> Iterator[Placement]:
        """Yield, for a few limits on offloading, the least recomputation and then the least offloading that fit."""

        def has_room(recomputed: int, offloaded: int) -> bool:
            memory = self.estimator.estimate(self._with(shape, recomputed, offloaded))
            return memory.device_load <= 1 and (bool(self._machine.gpu) or memory.host_load <= host_share)

        # A host may have room for the least offloading that fits, and for none of the larger samples.
        least = None if shape.keep_gathered else first_fitting(self._offloaded, partial(has_room, self._recomputed[-1]))
        for most in [0] if shape.keep_gathered else sorted({*self._offload_samples(), least or self._offloaded[0]}):
            recomputed = first_fitting(self._recomputed, partial(has_room, offloaded=most))
            if recomputed is not None:
                offloaded = first_fitting(range(self._offloaded[0], most + 1), partial(has_room, recomputed))
                placement = self._with(shape, recomputed, offloaded or 0)
                if self.estimator.estimate(placement).host_load <= host_share:
                    yield placement
                if recomputed == self._recomputed[0]:
                    return


def _counts(switch: Switch, most: int) -> range:
    return range(most if switch is True else 0, (most if switch else 0) + 1)


def _either(allowed: bool) -> tuple[bool, ...]:
    return (False, True) if allowed else (False,)


def first_fitting(choices: Sequence[int], fits: Callable[[int], bool]) -> int | None:
    """Return the first of `choices` that fits, by bisection. Each must need less memory than the one before it."""
    if choices and fits(choices[0]):
        return choices[0]
    return choices[bisect_left(choices, True, key=fits)] if choices and fits(choices[-1]) else None
