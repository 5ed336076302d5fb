"""The fastest placement that fits, among those that the options allow.

Neither the candidates nor their times depend on the limits, and the search is exact. So more memory never gives a
slower plan.
"""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, product
from typing import NamedTuple

from shardtune.config.options import Switch
from shardtune.parallel.placement import Placement
from shardtune.plan.memory import Estimator, Memory
from shardtune.plan.speed import StepTimeModel

# Larger packs gain little.
_CPU_PACK_TOKENS, _GPU_PACK_TOKENS = 4096, 8192
_SMALLEST_PACK = 128
# The rest of the host is only for a placement that has already given up speed to save memory.
_USUAL_HOST_SHARE = 0.85
# Offloading leaves two layer inputs on the device, so it gains nothing with fewer recomputed layers than this.
_FEWEST_OFFLOADED_INPUTS = 3


class _Region(NamedTuple):
    """Placements that differ only in how many layers they recompute and offload.

    More of either is slower, and needs less of the device.
    """

    choices: Placement
    recomputed: range
    # The layers, and then the vocabulary, whose gathers overlap with less arithmetic.
    offloaded: range

    def halves(self) -> list["_Region"]:
        """Return two regions that make up this one, or none if it is a single placement."""
        name = "recomputed" if len(self.recomputed) > len(self.offloaded) else "offloaded"
        counts = getattr(self, name)
        middle = len(counts) // 2
        return [self._replace(**{name: half}) for half in (counts[:middle], counts[middle:]) if middle]


class Search:
    def __init__(self, estimator: Estimator) -> None:
        self.estimator, self.times = estimator, StepTimeModel(estimator)
        options, machine, layers = estimator.options, estimator.machine, len(estimator.inventory.layers)
        self._options, self._machine, self._workload, self._layers = options, machine, estimator.workload, layers
        self._recomputed = _counts(options.recompute if self._workload.training else False, layers)
        # Offloading frees nothing on a CPU, unless `gpu_memory` makes it stand for a GPU.
        offload = options.offload if machine.device_limit is not None else options.offload is True
        self._offloaded = _counts(offload, layers + 1)
        self._pack_sizes = self._choose_pack_sizes()

    def best(self) -> Placement:
        """Return the fastest placement that fits or, if none does, the one that comes closest."""
        regions = list(self._regions(lean=False))
        fastest = min(map(self._fastest_in, regions), key=self.times.step_seconds)
        # This is the usual case for a small model, which then takes a single trace.
        if self._fits(fastest):
            return fastest
        if self.anything_fits() and (found := self._fastest_fitting(regions)):
            return found
        return min(self._lean_samples(), key=self._excess)

    def leanest(self) -> Placement:
        """Return the placement that needs least of the device, among those that the host has room for."""

        def need(placement: Placement) -> tuple[bool, int]:
            memory = self.estimator.estimate(placement)
            return memory.host_load > 1, sum(memory.device)

        samples = list(self._lean_samples())
        return min([*samples, *(replace(placement, stage_checkpoints=False) for placement in samples)], key=need)

    def anything_fits(self) -> bool:
        return any(self._fastest_fitting([region]) for region in self._regions(lean=True))

    def _fastest_fitting(self, regions: Iterable[_Region]) -> Placement | None:
        """Return the fastest placement in `regions` that fits, by branch and bound.

        Regions are taken in the order of their fastest placements, so the first of those that fits is the answer.
        """
        queue: list[tuple[float, int, _Region]] = []
        arrivals = count()

        def add(region: _Region) -> None:
            heapq.heappush(queue, (self.times.step_seconds(self._fastest_in(region)), next(arrivals), region))

        for region in regions:
            add(region)
        while queue:
            region = heapq.heappop(queue)[2]
            if self._fits(self._fastest_in(region)):
                return self._fastest_in(region)
            if narrowed := self._narrowed(region):
                for part in region.halves() if narrowed == region else [narrowed]:
                    add(part)
        return None

    def _narrowed(self, region: _Region) -> _Region | None:
        """Return `region` without the edges in which nothing can fit, or None if nothing is left."""
        choices, recomputed, offloaded = region
        host_share = self._host_share(self._placement(choices, recomputed[-1], 0))

        def host_takes_weights(count: int) -> bool:
            return self.estimator.resident(self._placement(choices, 0, count)).host_load <= host_share

        def has_room(recomputed_count: int, offloaded_count: int) -> bool:
            return self._has_room(self._placement(choices, recomputed_count, offloaded_count))

        most = first_fitting(offloaded[::-1], host_takes_weights)
        if most is None or not has_room(recomputed[-1], most):
            return None
        recomputed = _from_first(recomputed, lambda count: has_room(count, most))
        offloaded = _from_first(range(offloaded.start, most + 1), lambda count: has_room(recomputed[-1], count))
        narrowed = _Region(choices, recomputed, offloaded)
        # Beside a GPU, the fastest placement is also the one that needs least of the host.
        if self._machine.gpu and self.estimator.estimate(self._fastest_in(narrowed)).host_load > host_share:
            return None
        return narrowed

    def _fits(self, placement: Placement) -> bool:
        share = self._host_share(placement)
        return self._holds(placement, lambda memory: memory.device_load <= 1 and memory.host_load <= share)

    def _has_room(self, placement: Placement) -> bool:
        """Return whether the placement fits the device on which it computes, which for a CPU rank is the host too."""
        if self._machine.gpu:
            return self._holds(placement, lambda memory: memory.device_load <= 1)
        return self._fits(placement)

    def _holds(self, placement: Placement, condition: Callable[[Memory], bool]) -> bool:
        """Return whether the placement's memory meets `condition`. If the weights alone fail it, nothing is traced."""
        return condition(self.estimator.resident(placement)) and condition(self.estimator.estimate(placement))

    def _host_share(self, placement: Placement) -> float:
        """Return the share of the host's limit that the placement may use."""
        is_frugal = placement.recompute_layers == self._recomputed[-1]
        if not self._machine.gpu and not self._workload.own_loop:
            # How far a heap fragments is only roughly known, so it is kept only where the host has room to spare.
            is_frugal = is_frugal and not placement.reuse_memory and placement.pack_tokens == self._pack_sizes[-1]
        return 1.0 if is_frugal else _USUAL_HOST_SHARE

    def _excess(self, placement: Placement) -> tuple[float, int]:
        memory = self.estimator.estimate(placement)
        return memory.load, sum(memory.device) + sum(memory.host)

    def _lean_samples(self) -> Iterator[Placement]:
        """Yield the placements that need least memory, with a few amounts of offloading."""
        for choices, recomputed, offloaded in self._regions(lean=True):
            for place in sorted({(len(offloaded) - 1) * quarter // 4 for quarter in range(5)}):
                yield self._placement(replace(choices, stage_checkpoints=True), recomputed[-1], offloaded[place])

    def _fastest_in(self, region: _Region) -> Placement:
        return self._placement(region.choices, region.recomputed[0], region.offloaded[0])

    def _placement(self, choices: Placement, recomputed: int, offloaded: int) -> Placement:
        return replace(
            choices,
            recompute_layers=recomputed,
            offload_layers=min(offloaded, self._layers),
            offload_vocabulary=offloaded > self._layers,
        )

    def _regions(self, lean: bool) -> Iterator[_Region]:
        """Yield all the candidates. With `lean`, leave out choices that cost memory and gain only speed."""
        for choices in self._choices(lean):
            recomputed, offloaded = self._recomputed, self._offloaded
            if choices.offload_activations:
                recomputed = range(max(recomputed.start, _FEWEST_OFFLOADED_INPUTS), recomputed.stop)
            if lean and not choices.offload_activations:
                recomputed = recomputed[-1:]
            # The first offloaded layer adds buffers to the device, so none at all is a region of its own.
            if offloaded.start == 0:
                yield _Region(choices, recomputed, offloaded[:1])
                offloaded = offloaded[1:]
            if offloaded and not choices.keep_gathered:
                yield _Region(choices, recomputed, offloaded)

    def _choices(self, lean: bool) -> Iterator[Placement]:
        """Yield every choice but the numbers of layers to recompute and to offload, the simplest first."""
        machine, workload, full = self._machine, self._workload, self.estimator.inventory.tuning.full
        groups = {"replicate": 1, "hybrid": machine.node_ranks, "shard": machine.ranks}
        layouts = dict.fromkeys(groups.values() if self._options.layout == "auto" else [groups[self._options.layout]])
        may_offload, chunk = self._offloaded[-1] > 0, self._largest_pack() // 2
        compiling, staging, sizes = self._compiling(), [True, False], self._pack_sizes
        reusing = [True] if machine.gpu or workload.own_loop else [True, False]
        if lean:
            compiling, staging, reusing = compiling[-1:], staging[-1:], reusing[-1:]
            # A step of one pack has no gradients from an earlier pack, which in full tuning can matter more.
            sizes = [size for size in sizes[::-1] if size == sizes[-1] or (full and size >= workload.heaviest)]
        # In the caller's own loop, FSDP2 is what averages the gradients.
        must_shard_adapters = workload.own_loop and machine.ranks > 1
        for compiled, staged, reuse_memory, ranks, tokens in product(compiling, staging, reusing, layouts, sizes):
            for shard_adapters, keep_gathered, offload_activations, in_chunks in product(
                [True] if must_shard_adapters else _either(not full and (ranks > 1 or may_offload)),
                _either(workload.training and (ranks > 1 or full) and not lean),
                _either(may_offload and self._recomputed[-1] >= _FEWEST_OFFLOADED_INPUTS),
                _either(max(tokens, workload.longest_evaluated) > chunk and self._options.recompute is not False),
            ):
                yield Placement(
                    shard_ranks=ranks,
                    pack_tokens=tokens,
                    shard_adapters=shard_adapters,
                    keep_gathered=keep_gathered,
                    offload_activations=offload_activations,
                    mlp_tokens=chunk if in_chunks else None,
                    compile=compiled,
                    stage_checkpoints=staged,
                    reuse_memory=reuse_memory,
                )

    def _compiling(self) -> list[bool]:
        """Return whether to compile. A short run on a GPU may do either, since compiled kernels hold less."""
        asked, machine = self._options.compile, self._machine
        if not machine.can_compile or asked is False:
            return [False]
        if asked is True or self.times.compiling_pays():
            return [True]
        return [False, True] if machine.gpu else [False]

    def _largest_pack(self) -> int:
        return _GPU_PACK_TOKENS if self._machine.gpu else _CPU_PACK_TOKENS

    def _choose_pack_sizes(self) -> list[int]:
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


def _counts(switch: Switch, most: int) -> range:
    return range(most if switch is True else 0, (most if switch else 0) + 1)


def _either(allowed: bool) -> tuple[bool, ...]:
    return (False, True) if allowed else (False,)


def _from_first(counts: range, fits: Callable[[int], bool]) -> range:
    """Return `counts` from the first that fits. The last is known to."""
    return counts[bisect_left(counts, True, hi=len(counts) - 1, key=fits) :]


def first_fitting(choices: Sequence[int], fits: Callable[[int], bool]) -> int | None:
    """Return the first of `choices` that fits, by bisection. Each must need less memory than the one before it."""
    if choices and fits(choices[0]):
        return choices[0]
    return choices[bisect_left(choices, True, key=fits)] if choices and fits(choices[-1]) else None
