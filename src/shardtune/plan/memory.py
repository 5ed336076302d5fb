"""The memory that a placement needs on the worst device and on one node's host."""

from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

from shardtune.config.options import Options
from shardtune.data.packs import MOST_SHARING
from shardtune.kernels.cpu import MOST_IDLE_BYTES
from shardtune.parallel.placement import Placement
from shardtune.parallel.prefetch import HOST_BLOCK_BYTES
from shardtune.plan.activations import LayerBytes, Pass, layer_bytes, loss_bytes
from shardtune.plan.inventory import Inventory, Share
from shardtune.plan.machine import Machine
from shardtune.plan.weights import Weights, count_buffers, count_weights
from shardtune.plan.workload import Workload

CUDA_CONTEXT_BYTES = 768 * 2**20
NCCL_BYTES = 512 * 2**20
# What the allocator wastes of the tensors that stay, and of those that come and go.
RESIDENT_WASTE, WORKING_WASTE = 0.01, 0.12
# Uneven routing pads the experts' rows, which adds up to this share to the tensors that come and go.
EXPERT_PADDING = 0.12
# Measured on CPU ranks: code that is paged in, the compiler, and what each of the first three steps adds to oneDNN's
# cache of matmul shapes.
_CPU_CODE_BYTES, _CPU_COMPILER_BYTES, _CPU_SHAPE_BYTES = 40 * 2**20, 128 * 2**20, 35 * 2**20
# The heap outgrows what a layer allocates and frees, up to a limit that is checked only between layers.
_HEAP_GROWTH, _MOST_HEAP_GROWTH, _CPU_WORKING_WASTE = 1.8, MOST_IDLE_BYTES + 64 * 2**20, 0.04
# The weight and both moments, in fp32.
CHECKPOINT_BYTES_PER_PARAMETER = 12


class Breakdown(NamedTuple):
    frozen_weights: int = 0
    trained_weights: int = 0
    optimizer: int = 0
    gradients: int = 0
    gathered_layers: int = 0
    activations: int = 0
    loss: int = 0
    checkpoint: int = 0
    reserve: int = 0


@dataclass(frozen=True)
class Memory:
    # One rank's, at its peak.
    device: Breakdown
    offloaded: Breakdown
    machine: Machine

    @property
    def tensor_bytes(self) -> int:
        """What PyTorch has allocated on the device."""
        return sum(self.device) - self.device.reserve

    @property
    def rank(self) -> Breakdown:
        """A CPU rank's device is the host."""
        return self.device if self.machine.gpu else Breakdown(*map(sum, zip(self.device, self.offloaded, strict=True)))

    @property
    def host(self) -> Breakdown:
        return Breakdown(
            *(part * self.machine.node_ranks for part in (self.offloaded if self.machine.gpu else self.rank))
        )

    @property
    def device_load(self) -> float:
        """The share of the limit that is used."""
        limit = self.machine.device_limit
        return 0 if limit is None else sum(self.device) / max(1, limit)

    @property
    def host_load(self) -> float:
        return sum(self.host) / max(1, self.machine.host_limit)

    @property
    def load(self) -> float:
        return max(self.device_load, self.host_load)


class _Phase(NamedTuple):
    gradients: int
    gathered: int
    activations: int = 0
    loss: int = 0


class _Activations(NamedTuple):
    # Over the layers before each one.
    saved: list[int]
    largest: LayerBytes
    loss: int


class Estimator:
    def __init__(self, options: Options, inventory: Inventory, workload: Workload, machine: Machine) -> None:
        self.options, self.inventory, self.workload, self.machine = options, inventory, workload, machine
        self._weights = cache(partial(count_weights, inventory, bool(machine.gpu)))
        self._has_experts = any(product.experts for shape in inventory.shapes for product in shape.feed_forward)
        self._activations = cache(self._count_activations)

    def estimate(self, placement: Placement) -> Memory:
        machine, training = self.machine, self.workload.training
        weights = self.weights(placement)
        total = weights.total
        moments = 2 * total.trained * training
        working = max(self._phases(placement, weights), key=sum)
        resident, passing = total.frozen + total.trained + moments, sum(working) - working.gradients
        if machine.gpu:
            libraries = CUDA_CONTEXT_BYTES + NCCL_BYTES * (machine.ranks > 1)
            waste = WORKING_WASTE + EXPERT_PADDING * self._has_experts
            reserve = libraries + int(RESIDENT_WASTE * (resident + working.gradients) + waste * passing)
            process = machine.process_bytes
        else:
            reserve, process = 0, machine.process_bytes + self._cpu_overhead(placement, weights, passing)
        device = Breakdown(total.frozen, total.trained, moments, *working, reserve=reserve)
        offloaded = Breakdown(
            frozen_weights=total.frozen_pinned,
            trained_weights=total.trained_pinned,
            optimizer=2 * total.trained_offloaded * training,
            gradients=total.trained_pinned * training,
            activations=self.offloaded_inputs(placement),
            checkpoint=self._checkpoint_copy(placement, total),
            reserve=process,
        )
        return Memory(device, offloaded, machine)

    def weights(self, placement: Placement) -> Weights:
        shards_trained = self.inventory.tuning.full or placement.shard_adapters
        return self._weights(
            placement.shard_ranks, shards_trained, placement.offload_layers, placement.offload_vocabulary
        )

    def pack_size(self, placement: Placement) -> int:
        """An example longer than a pack gets one to itself."""
        workload = self.workload
        return max(workload.longest, placement.pack_tokens * workload.packable)

    def _cpu_overhead(self, placement: Placement, weights: Weights, passing: int) -> int:
        shapes = _CPU_SHAPE_BYTES * min(3, self.workload.steps or 3)
        libraries = _CPU_CODE_BYTES + shapes + _CPU_COMPILER_BYTES * placement.compile
        layer = self._activations(self.pack_size(placement), placement.mlp_tokens, placement.compile).largest
        buffers = count_buffers(self.inventory, bool(self.machine.gpu), placement, weights)
        gathered = buffers.forward + buffers.arriving - buffers.kept
        churn = layer.saved + layer.backward + gathered
        heap = min(_HEAP_GROWTH * churn, _MOST_HEAP_GROWTH) * placement.reuse_memory
        return int(libraries + heap + _CPU_WORKING_WASTE * passing)

    def _phases(self, placement: Placement, weights: Weights) -> list[_Phase]:
        """The moments of a step at which memory can peak."""
        workload, tokens = self.workload, self.pack_size(placement)
        buffers = count_buffers(self.inventory, bool(self.machine.gpu), placement, weights)
        # Replicated gradients are one buffer that stays. FSDP2 allocates the others as it reduces them.
        gradients = weights.total.trained * workload.training
        one_pack = workload.training and workload.exact and tokens >= workload.heaviest
        early = gradients - weights.layers.trained * (one_pack and weights.layers.trained_gathered > 0)

        evaluated = self._activations(max(tokens, workload.longest_evaluated), placement.mlp_tokens, placement.compile)
        phases = [
            _Phase(gradients, buffers.forward, evaluated.largest.inference),
            _Phase(gradients, buffers.forward + buffers.arriving, 2 * self._hidden_bytes(placement)),
            _Phase(gradients, buffers.head, loss=evaluated.loss),
        ]
        if not workload.training:
            return phases

        before, largest, loss = self._activations(tokens, placement.mlp_tokens, placement.compile)
        recomputed, hidden = placement.recompute_layers, self._hidden_bytes(placement)
        inputs = hidden * (min(recomputed, 2) if placement.offload_activations else recomputed)
        saved, one_layer = inputs + before[-1] - before[recomputed], largest.saved + largest.backward
        if recomputed == len(self.inventory.layers):
            in_forward, in_backward = saved - hidden + largest.inference, saved - hidden + one_layer
        else:
            in_forward, in_backward = saved + largest.forward, saved + largest.backward
        last_layer = before[-1] - before[max(recomputed, len(before) - 2)]
        between_layers, second = saved + hidden - last_layer, max(in_backward - last_layer, one_layer)
        # A layer's activations peak when about a third of its gradient exists.
        held, third = buffers.kept + buffers.backward, buffers.gradient // 3
        return [
            *phases,
            _Phase(early, buffers.forward, in_forward),
            _Phase(early, buffers.forward + buffers.arriving, between_layers),
            _Phase(early, buffers.head + buffers.slab_gradient, saved, loss),
            # Backward through the last layer, which has no gradient being reduced beside it, and the one before it.
            _Phase(early, held + buffers.arriving, saved + hidden),
            _Phase(early, held + third, in_backward),
            _Phase(early, buffers.kept + buffers.ending, between_layers),
            _Phase(early, held + buffers.reducing + buffers.arriving, between_layers),
            _Phase(early, held + buffers.reducing + third, second),
            # Through the first layers and the embedding, when every gradient exists.
            _Phase(gradients, buffers.backward + buffers.reducing + third, one_layer),
            _Phase(gradients, buffers.backward + buffers.reducing + buffers.gradient, inputs + 3 * hidden),
            _Phase(gradients, buffers.ending, 3 * hidden),
            _Phase(gradients, buffers.head + buffers.slab_gradient - buffers.kept, 3 * hidden),
        ]

    def _hidden_bytes(self, placement: Placement) -> int:
        return self.pack_size(placement) * self.inventory.head.width * self.inventory.itemsize

    def offloaded_inputs(self, placement: Placement) -> int:
        if not placement.offload_activations:
            return 0
        blocks = -(-self._hidden_bytes(placement) // HOST_BLOCK_BYTES)
        return (placement.recompute_layers - 1) * blocks * HOST_BLOCK_BYTES

    def _checkpoint_copy(self, placement: Placement, total: Share) -> int:
        if self.options.save_strategy == "no" or not self.workload.training or self.workload.own_loop:
            return 0
        copied = 1.0
        if not placement.stage_checkpoints:
            copied = total.trained / max(1, total.trained + total.trained_offloaded) if self.machine.gpu else 0
        return int(copied * CHECKPOINT_BYTES_PER_PARAMETER * self.inventory.trainable / self.machine.ranks)

    def _count_activations(self, tokens: int, mlp_tokens: int | None, compiled: bool) -> _Activations:
        workload, gpu, itemsize = self.workload, self.machine.gpu, self.inventory.itemsize
        key_tokens = max(tokens, min(workload.heaviest, int(tokens * min(workload.sharing, MOST_SHARING))))
        run = Pass(
            tokens,
            key_tokens=key_tokens,
            sequence=min(tokens, workload.sequence),
            sequence_count=min(workload.sequences, -(-key_tokens // workload.shortest)),
            itemsize=itemsize,
            on_gpu=bool(gpu),
            has_flash=gpu is not None and gpu.capability >= 80 and itemsize == 2,
            compiled=compiled,
            packed=workload.packable,
            eight_bit=self.options.matmul != "default",
            mlp_tokens=mlp_tokens,
        )
        kinds = [layer_bytes(shape, run) for shape in self.inventory.shapes] or [LayerBytes(0, 0, 0, 0)]
        saved = [0, *accumulate(kinds[kind].saved for kind in self.inventory.layers)]
        largest = LayerBytes(*map(max, zip(*kinds, strict=True)))
        if workload.own_loop and not workload.training:
            # Generation keeps every layer's keys and values, and computes the logits of one token.
            cached = 2 * tokens * itemsize * sum(self.inventory.shapes[kind].keys for kind in self.inventory.layers)
            loss = cached + loss_bytes(self.inventory.head, replace(run, tokens=1), own_loop=True)
            return _Activations(saved, largest._replace(inference=cached + largest.inference), loss)
        return _Activations(saved, largest, loss_bytes(self.inventory.head, run, workload.own_loop))
