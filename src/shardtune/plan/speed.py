"""A rough time for a step: enough to rank placements and to decide whether compiling pays, and not a forecast."""

import math
from collections.abc import Iterable
from itertools import accumulate

from shardtune.parallel.placement import Placement
from shardtune.plan.hardware import cpu_has_bf16
from shardtune.plan.memory import Estimator
from shardtune.plan.shapes import Product

COMPILE_SECONDS = 45
# Below this much arithmetic in a step, calling a compiled kernel costs more than it saves.
_SHORTEST_COMPILED_STEP = 0.05
# Bytes a second between nodes, and between a GPU and pinned memory.
_NETWORK, _PCIE = 5e9, 12e9
# Python's time for one pass through a layer, and FSDP2's for one parameter.
_LAYER_SECONDS, _PARAMETER_SECONDS = 1e-3, 3e-5
# Pinned memory is not taken from the host for a smaller gain than this.
_HOST_PENALTY = 1.03
_PAGE_FAULTS = 1.4
# Preferences, as factors. Each complication has to gain a little, and training should not wait for the disk. Adapters
# on the host mean a small copy for each of their tensors, and an optimizer on the CPU.
_COMPLICATION, _UNSTAGED_CHECKPOINTS, _OFFLOADED_ADAPTERS = 1.002, 1.1, 3.0


class StepTimeModel:
    def __init__(self, estimator: Estimator) -> None:
        self.estimator = estimator
        inventory, machine, workload = estimator.inventory, estimator.machine, estimator.workload
        size, gpu = inventory.itemsize, machine.gpu
        if gpu:
            flops, self._bandwidth = gpu.teraflops * (0.6e12 if size == 2 else 0.08e12), gpu.bandwidth * 0.7e9
            self._link = gpu.link * 1e9
        else:
            flops = machine.threads * (3e11 if size == 2 and cpu_has_bf16() else 1e11)
            self._bandwidth, self._link = min(machine.threads, 8) * 1e10, 1.5e9

        def multiplying(products: Iterable[Product]) -> float:
            return sum(2 * product.weights * product.uses for product in products) / flops

        def reading(product: Product) -> float:
            return product.stored_bytes + product.decoded * 2 * size * product.weights * (product.experts or 1)

        # Seconds of a forward pass over the layers before each one: for a token, and for a pack.
        shapes = inventory.shapes
        by_mlp = [multiplying(each for each in shape.products if each.name.startswith("mlp.")) for shape in shapes]
        self._mlp = sum(by_mlp[kind] for kind in inventory.layers)
        by_token = [
            multiplying(shape.products) + 2 * shape.attention_width * workload.context / flops for shape in shapes
        ]
        by_pack = [sum(map(reading, shape.products)) / self._bandwidth for shape in shapes]
        self._by_token = [0.0, *accumulate(by_token[kind] for kind in inventory.layers)]
        self._by_pack = [0.0, *accumulate(by_pack[kind] + _LAYER_SECONDS for kind in inventory.layers)]
        self._passes = 1 + workload.training * (2 if inventory.tuning.full else 1)
        self._head = 2 * inventory.head.tokens * inventory.head.width / flops
        self._trained_tensors = sum(spec.trained for kind in inventory.layers for spec in inventory.kinds[kind])

    def compiling_pays(self) -> bool:
        workload, on_gpu = self.estimator.workload, bool(self.estimator.machine.gpu)
        arithmetic = workload.average * self._passes * (self._by_token[-1] + self._head)
        # Nothing tells how long the caller's own loop is, so it counts as long.
        if workload.own_loop and workload.training:
            return arithmetic > _SHORTEST_COMPILED_STEP
        gain = arithmetic * workload.steps * (0.5 if on_gpu else 0.25)
        return arithmetic > _SHORTEST_COMPILED_STEP and gain > COMPILE_SECONDS

    def step_seconds(self, placement: Placement) -> float:
        """Return the placement's estimated step time. It never falls as more layers are recomputed or offloaded."""
        estimator, workload = self.estimator, self.estimator.workload
        tokens, recomputed = estimator.pack_size(placement), placement.recompute_layers
        packs = math.ceil(workload.average / tokens) if workload.packable else workload.examples
        by_token = self._passes * (self._by_token[-1] + self._head) + self._by_token[recomputed]
        by_pack = self._passes * self._by_pack[-1] + self._by_pack[recomputed]
        if placement.mlp_tokens:
            by_token += self._mlp
            by_pack *= math.ceil(tokens / placement.mlp_tokens)
        computing = workload.average * by_token + packs * by_pack
        computing *= 1 if placement.reuse_memory else _PAGE_FAULTS
        moving = packs * self._transfer_seconds(placement)
        # A GPU copies while it computes. Half of that overlap is counted on.
        hidden = min(computing, moving) / 2 if estimator.machine.gpu else 0
        seconds = computing + moving - hidden + self._update_seconds(placement) * workload.training
        compiling = COMPILE_SECONDS / max(1, workload.steps) if placement.compile else 0
        return seconds * self._penalty(placement) + compiling

    def _penalty(self, placement: Placement) -> float:
        """Return the factor for costs that the rates above leave out."""
        complications = [placement.shard_ranks > 1, placement.shard_adapters, placement.keep_gathered]
        host_uses = [placement.offload_layers > 0, placement.offload_activations]
        factor = _COMPLICATION ** sum(complications) * _HOST_PENALTY ** sum(host_uses)
        if not placement.stage_checkpoints:
            factor *= _UNSTAGED_CHECKPOINTS
        # In the caller's own loop, adapters are sharded whether or not that is wanted.
        if placement.shard_adapters and placement.offload_layers and not self.estimator.workload.own_loop:
            factor *= _OFFLOADED_ADAPTERS
        return factor

    def _link_between(self, ranks: int) -> float:
        return self._link if ranks <= self.estimator.machine.node_ranks else min(self._link, _NETWORK)

    def _transfer_seconds(self, placement: Placement) -> float:
        """Return the seconds that one pack spends on gathers, reductions and copies to and from the host."""
        estimator, ranks = self.estimator, placement.shard_ranks
        world, training = estimator.machine.ranks, estimator.workload.training
        weights = estimator.weights(placement)
        again = training and not placement.keep_gathered
        gathered = estimator.inventory.gathered_bytes(weights.total) + again * estimator.inventory.gathered_bytes(
            weights.layers
        )
        reduced = weights.total.trained_gathered * training
        seconds = (gathered + reduced) * ((ranks - 1) / ranks / self._link_between(ranks) + 4 / self._bandwidth)
        seconds += 2 * reduced / ranks / self._link_between(world) * (ranks < world)
        offloaded = (1 + training) * weights.total.frozen_pinned + 3 * weights.total.trained_offloaded
        if placement.offload_activations:
            hidden = estimator.pack_size(placement) * estimator.inventory.head.width * estimator.inventory.itemsize
            offloaded += 2 * (placement.recompute_layers - 1) * hidden
        seconds += offloaded / _PCIE
        return seconds + 3 * _PARAMETER_SECONDS * self._trained_tensors * placement.shard_adapters

    def _update_seconds(self, placement: Placement) -> float:
        """Return the seconds of AdamW's update, and of the reduction of replicated gradients."""
        world, total = self.estimator.machine.ranks, self.estimator.weights(placement).total
        reducing = 0 if total.trained_gathered else 2 * total.trained * (world - 1) / world / self._link_between(world)
        return reducing + 7 * (total.trained / self._bandwidth + total.trained_offloaded / min(self._bandwidth, 2e10))
