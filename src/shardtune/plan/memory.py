"""The memory that a placement needs on the worst device and on one node's host."""

import math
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
from shardtune.plan.inventory import Inventory, ShardBytes
from shardtune.plan.machine import Machine
from shardtune.plan.weights import FsdpBuffers, Weights, count_buffers, count_weights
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
    """Bytes, by what they hold. These are the rows of a plan's table."""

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
    """One rank's peak memory, on its device and offloaded to the host."""

    device: Breakdown
    offloaded: Breakdown
    machine: Machine

    @property
    def tensor_bytes(self) -> int:
        """Return the bytes that PyTorch has allocated on the device, which leaves out the reserve."""
        return sum(self.device) - self.device.reserve

    @property
    def rank(self) -> Breakdown:
        """Return what a rank needs of its device. On a CPU that is the host, so offloaded tensors count too."""
        if self.machine.gpu:
            return self.device
        return Breakdown(*(kept + moved for kept, moved in zip(self.device, self.offloaded, strict=True)))

    @property
    def host(self) -> Breakdown:
        """Return what all the ranks of a node need of its host."""
        one_rank = self.offloaded if self.machine.gpu else self.rank
        return Breakdown(*(part * self.machine.node_ranks for part in one_rank))

    @property
    def device_load(self) -> float:
        """Return the used share of the device's limit, or 0 if it has none."""
        if self.machine.device_limit is None:
            return 0
        return sum(self.device) / max(1, self.machine.device_limit)

    @property
    def host_load(self) -> float:
        """Return the used share of the host's limit."""
        return sum(self.host) / max(1, self.machine.host_limit)

    @property
    def load(self) -> float:
        """Return the larger of the two shares. The placement fits if that is at most 1."""
        return max(self.device_load, self.host_load)


class _Phase(NamedTuple):
    """The bytes on the device at one moment of a step, beside the weights and the optimizer's state."""

    gradients: int
    gathered: int
    activations: int = 0
    loss: int = 0


class _Activations(NamedTuple):
    # What the first `n` layers save for the backward pass, for each `n` from 0.
    saved_before: list[int]
    # The most that any one layer needs.
    largest: LayerBytes
    loss: int


class Estimator:
    """Estimates the memory of any placement, for one model, workload and machine."""

    def __init__(self, options: Options, inventory: Inventory, workload: Workload, machine: Machine) -> None:
        self.options, self.inventory, self.workload, self.machine = options, inventory, workload, machine
        self._weights = cache(partial(count_weights, inventory, bool(machine.gpu)))
        self._has_experts = any(product.experts for shape in inventory.shapes for product in shape.feed_forward)
        self._activations = cache(self._count_activations)

    def estimate(self, placement: Placement) -> Memory:
        """Return a rank's memory in the phase of a step that needs the most."""
        weights = self.weights(placement)
        total = weights.total
        peak = max(self._phases(placement, weights), key=sum)
        device = Breakdown(total.frozen, total.trained, 0, *peak)
        offloaded = Breakdown(
            frozen_weights=total.frozen_pinned,
            trained_weights=total.trained_pinned,
            activations=self.offloaded_inputs(placement),
            checkpoint=self._checkpoint_copy(placement, total),
            reserve=self.machine.process_bytes,
        )
        if self.workload.training:
            # AdamW has two moments for each trained weight.
            device = device._replace(optimizer=2 * total.trained)
            offloaded = offloaded._replace(optimizer=2 * total.trained_offloaded, gradients=total.trained_pinned)

        transient = peak.gathered + peak.activations + peak.loss
        if self.machine.gpu:
            device = device._replace(reserve=self._gpu_reserve(sum(device) - transient, transient))
        else:
            overhead = self._cpu_overhead(placement, weights, transient)
            offloaded = offloaded._replace(reserve=offloaded.reserve + overhead)
        return Memory(device, offloaded, self.machine)

    def weights(self, placement: Placement) -> Weights:
        """Return a rank's bytes of the weights."""
        shards_trained = self.inventory.tuning.full or placement.shard_adapters
        return self._weights(
            placement.shard_ranks, shards_trained, placement.offload_layers, placement.offload_vocabulary
        )

    def pack_size(self, placement: Placement) -> int:
        """Return the tokens of the largest pack. An example longer than `pack_tokens` gets a pack to itself."""
        if not self.workload.packable:
            return self.workload.longest
        return max(self.workload.longest, placement.pack_tokens)

    def offloaded_inputs(self, placement: Placement) -> int:
        """Return the pinned bytes that hold the inputs of recomputed layers. The last input stays on the device."""
        if not placement.offload_activations:
            return 0
        blocks = math.ceil(self._hidden_bytes(placement) / HOST_BLOCK_BYTES)
        return (placement.recompute_layers - 1) * blocks * HOST_BLOCK_BYTES

    def _gpu_reserve(self, resident: int, transient: int) -> int:
        """Return what a GPU needs beside its tensors: CUDA's context, NCCL's buffers and the allocator's waste."""
        libraries = CUDA_CONTEXT_BYTES
        if self.machine.ranks > 1:
            libraries += NCCL_BYTES
        waste = WORKING_WASTE
        if self._has_experts:
            waste += EXPERT_PADDING
        return libraries + int(RESIDENT_WASTE * resident + waste * transient)

    def _cpu_overhead(self, placement: Placement, weights: Weights, transient: int) -> int:
        """Return what a CPU rank needs beside its tensors: code, caches, and the heap's fragmentation."""
        libraries = _CPU_CODE_BYTES + _CPU_SHAPE_BYTES * min(3, self.workload.steps or 3)
        if placement.compile:
            libraries += _CPU_COMPILER_BYTES
        heap = 0.0
        if placement.reuse_memory:
            layer = self._activations(self.pack_size(placement), placement.mlp_tokens, placement.compile).largest
            buffers = count_buffers(self.inventory, False, placement, weights)
            gathered = buffers.forward + buffers.arriving - buffers.kept
            freed_by_a_layer = layer.saved + layer.backward + gathered
            heap = min(_HEAP_GROWTH * freed_by_a_layer, _MOST_HEAP_GROWTH)
        return int(libraries + heap + _CPU_WORKING_WASTE * transient)

    def _phases(self, placement: Placement, weights: Weights) -> list[_Phase]:
        """Return the moments of a run at which memory can peak."""
        buffers = count_buffers(self.inventory, bool(self.machine.gpu), placement, weights)
        if not self.workload.training:
            return self._evaluation_phases(placement, buffers, gradients=0)
        return [
            *self._evaluation_phases(placement, buffers, weights.total.trained),
            *self._training_phases(placement, buffers, weights),
        ]

    def _evaluation_phases(self, placement: Placement, buffers: FsdpBuffers, gradients: int) -> list[_Phase]:
        """Return the peaks of a pass without gradients: in a layer, between two layers, and in the loss."""
        tokens = max(self.pack_size(placement), self.workload.longest_evaluated)
        activations = self._activations(tokens, placement.mlp_tokens, placement.compile)
        return [
            _Phase(gradients, buffers.forward, activations.largest.inference),
            _Phase(gradients, buffers.forward + buffers.arriving, 2 * self._hidden_bytes(placement)),
            _Phase(gradients, buffers.head, loss=activations.loss),
        ]

    def _training_phases(self, placement: Placement, buffers: FsdpBuffers, weights: Weights) -> list[_Phase]:
        """Return the peaks of a forward and a backward pass, in the order in which they come."""
        tokens, hidden = self.pack_size(placement), self._hidden_bytes(placement)
        saved_before, largest, loss = self._activations(tokens, placement.mlp_tokens, placement.compile)
        recomputed, layers = placement.recompute_layers, len(self.inventory.layers)
        all_gradients = weights.total.trained
        early_gradients = self._early_gradients(tokens, weights)

        # A recomputed layer saves only its input, and offloading leaves two of those on the device.
        inputs = hidden * (min(recomputed, 2) if placement.offload_activations else recomputed)
        saved = inputs + saved_before[layers] - saved_before[recomputed]
        one_layer = largest.saved + largest.backward
        if recomputed == layers:
            saved_by_last_layer = 0
            last_layer_forward = saved - hidden + largest.inference
            last_layer_backward = saved - hidden + one_layer
        else:
            saved_by_last_layer = saved_before[layers] - saved_before[layers - 1]
            last_layer_forward = saved + largest.forward
            last_layer_backward = saved + largest.backward
        between_layers = saved - saved_by_last_layer + hidden
        next_layer_backward = max(last_layer_backward - saved_by_last_layer, one_layer)

        gathered = buffers.kept + buffers.backward
        # A layer's activations peak when about a third of its gradient exists.
        partial_gradient = buffers.gradient // 3
        return [
            # Forward through the last layer, the gather before it, and the loss.
            _Phase(early_gradients, buffers.forward, last_layer_forward),
            _Phase(early_gradients, buffers.forward + buffers.arriving, between_layers),
            _Phase(early_gradients, buffers.head + buffers.slab_gradient, saved, loss),
            # Backward through the last layer, which has no gradient being reduced beside it.
            _Phase(early_gradients, gathered + buffers.arriving, saved + hidden),
            _Phase(early_gradients, gathered + partial_gradient, last_layer_backward),
            _Phase(early_gradients, buffers.kept + buffers.ending, between_layers),
            # Through the layer before it, which has.
            _Phase(early_gradients, gathered + buffers.reducing + buffers.arriving, between_layers),
            _Phase(early_gradients, gathered + buffers.reducing + partial_gradient, next_layer_backward),
            # Through the first layers and the embedding, when every gradient exists.
            _Phase(all_gradients, buffers.backward + buffers.reducing + partial_gradient, one_layer),
            _Phase(all_gradients, buffers.backward + buffers.reducing + buffers.gradient, inputs + 3 * hidden),
            _Phase(all_gradients, buffers.ending, 3 * hidden),
            _Phase(all_gradients, buffers.head + buffers.slab_gradient - buffers.kept, 3 * hidden),
        ]

    def _early_gradients(self, tokens: int, weights: Weights) -> int:
        """Return the bytes of the gradients that exist when a pack's backward pass begins.

        Replicated gradients are one buffer that stays. FSDP2 allocates sharded ones as it reduces them, so the layers
        have none yet if each step is a single pack.
        """
        is_one_pack = self.workload.exact and tokens >= self.workload.heaviest
        if is_one_pack and weights.layers.trained_gathered:
            return weights.total.trained - weights.layers.trained
        return weights.total.trained

    def _hidden_bytes(self, placement: Placement) -> int:
        """Return the bytes of the largest pack's hidden states, `[tokens, width]`."""
        return self.pack_size(placement) * self.inventory.head.width * self.inventory.itemsize

    def _checkpoint_copy(self, placement: Placement, total: ShardBytes) -> int:
        """Return the host bytes into which a rank copies its state to write a checkpoint."""
        if self.options.save_strategy == "no" or not self.workload.training or self.workload.own_loop:
            return 0
        if placement.stage_checkpoints:
            copied_share = 1.0
        elif self.machine.gpu:
            # What is offloaded is written from where it is.
            copied_share = total.trained / max(1, total.trained + total.trained_offloaded)
        else:
            copied_share = 0.0
        return int(copied_share * CHECKPOINT_BYTES_PER_PARAMETER * self.inventory.trainable / self.machine.ranks)

    def _count_activations(self, tokens: int, mlp_tokens: int | None, compiled: bool) -> _Activations:
        """Return what a pack of `tokens` needs in the layers and in the loss."""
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
