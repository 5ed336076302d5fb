"""The memory that a placement needs on the worst device and on one node's host."""

import math
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from shardtune.config.options import Options
from shardtune.data.packs import MOST_SHARING
from shardtune.kernels.cpu import MOST_IDLE_BYTES
from shardtune.parallel.placement import Placement
from shardtune.parallel.prefetch import HOST_BLOCK_BYTES
from shardtune.plan.inventory import Inventory, ShardBytes
from shardtune.plan.machine import Machine
from shardtune.plan.tracer.passes import Pass, PassBytes, Saving
from shardtune.plan.tracer.sample_pack import PackSizes
from shardtune.plan.weights import FsdpBuffers, Weights, count_buffers, count_weights
from shardtune.plan.workload import Workload

CUDA_CONTEXT_BYTES = 768 * 2**20
NCCL_BYTES = 512 * 2**20
# What the allocator wastes of the tensors that stay, and of those that come and go.
RESIDENT_WASTE, WORKING_WASTE = 0.01, 0.12
# What a trace does not see on a GPU: cuBLAS's work space for each of two threads, and small tables.
UNTRACED_BYTES = 128 * 2**20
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


class _Peaks(NamedTuple):
    """The most bytes of activations in each part of a training pass, with all that earlier layers have saved."""

    other_forward: int
    last_forward: int
    # When the forward pass has left the last layer, and on either side of that layer.
    saved: int
    between_layers: int
    loss: int
    last_backward: int
    other_backward: int
    # Of any layer by itself.
    one_backward: int
    hidden: int


class Estimator:
    """Estimates the memory of any placement, for one model, workload and machine."""

    def __init__(self, options: Options, inventory: Inventory, workload: Workload, machine: Machine) -> None:
        self.options, self.inventory, self.workload, self.machine = options, inventory, workload, machine
        self._weights = cache(partial(count_weights, inventory, bool(machine.gpu)))
        self._traced = cache(self._look_up_trace)
        self._peaks = cache(self._find_peaks)

    def estimate(self, placement: Placement) -> Memory:
        """Return a rank's memory in the phase of a step that needs the most."""
        weights = self.weights(placement)
        resident = self.resident(placement)
        peak = max(self._phases(placement, weights), key=sum)
        device = resident.device._replace(
            gradients=peak.gradients, gathered_layers=peak.gathered, activations=peak.activations, loss=peak.loss
        )
        offloaded = resident.offloaded._replace(activations=self._offloaded_inputs(placement))
        transient = peak.gathered + peak.activations + peak.loss
        if self.machine.gpu:
            reserve = self._gpu_reserve(sum(device) - transient, transient)
            device = device._replace(activations=device.activations + UNTRACED_BYTES, reserve=reserve)
        else:
            overhead = self._cpu_overhead(placement, weights, transient)
            offloaded = offloaded._replace(reserve=offloaded.reserve + overhead)
        return Memory(device, offloaded, self.machine)

    def resident(self, placement: Placement) -> Memory:
        """Return the part of the estimate that is there between steps. It takes no trace to find."""
        total = self.weights(placement).total
        # AdamW has two moments for each trained weight.
        moments = 2 if self.workload.training else 0
        device = Breakdown(total.frozen, total.trained, moments * total.trained)
        offloaded = Breakdown(
            frozen_weights=total.frozen_pinned,
            trained_weights=total.trained_pinned,
            optimizer=moments * total.trained_offloaded,
            gradients=total.trained_pinned if self.workload.training else 0,
            checkpoint=self._checkpoint_copy(placement, total),
            reserve=self.machine.process_bytes,
        )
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

    def _offloaded_inputs(self, placement: Placement) -> int:
        """Return the pinned bytes that hold the inputs of recomputed layers. The last input stays on the device."""
        if not placement.offload_activations:
            return 0
        blocks = math.ceil(self._training_peaks(placement).hidden / HOST_BLOCK_BYTES)
        return (placement.recompute_layers - 1) * blocks * HOST_BLOCK_BYTES

    def _gpu_reserve(self, resident: int, transient: int) -> int:
        """Return what a GPU needs beside its tensors: CUDA's context, NCCL's buffers and the allocator's waste."""
        libraries = CUDA_CONTEXT_BYTES
        if self.machine.ranks > 1:
            libraries += NCCL_BYTES
        return libraries + int(RESIDENT_WASTE * resident + WORKING_WASTE * transient)

    def _cpu_overhead(self, placement: Placement, weights: Weights, transient: int) -> int:
        """Return what a CPU rank needs beside its tensors: code, caches, and the heap's fragmentation."""
        libraries = _CPU_CODE_BYTES + _CPU_SHAPE_BYTES * min(3, self.workload.steps or 3)
        if placement.compile:
            libraries += _CPU_COMPILER_BYTES
        heap = 0.0
        if placement.reuse_memory:
            if self.workload.training:
                layer = self._training_peaks(placement).one_backward
            else:
                layer = max((kind.forward for kind in self._evaluation_trace(placement).layers), default=0)
            buffers = count_buffers(self.inventory, False, placement, weights)
            freed_by_a_layer = layer + buffers.forward + buffers.arriving - buffers.kept
            heap = min(_HEAP_GROWTH * freed_by_a_layer, _MOST_HEAP_GROWTH)
        return int(libraries + heap + _CPU_WORKING_WASTE * transient)

    def _phases(self, placement: Placement, weights: Weights) -> list[_Phase]:
        """Return the moments of a run at which memory can peak."""
        buffers = count_buffers(self.inventory, bool(self.machine.gpu), placement, weights)
        if not self.workload.training:
            return self._evaluation_phases(placement, buffers, gradients=0)
        phases = self._training_phases(placement, buffers, weights)
        # Evaluation needs less than training does, unless its examples are longer.
        if self.workload.longest_evaluated > self.pack_size(placement):
            phases += self._evaluation_phases(placement, buffers, weights.total.trained)
        return phases

    def _evaluation_phases(self, placement: Placement, buffers: FsdpBuffers, gradients: int) -> list[_Phase]:
        """Return the peaks of a pass without gradients: in a layer, between two layers, and in the loss."""
        trace = self._evaluation_trace(placement)
        key_value_cache = sum(trace.layers[kind].saved for kind in self.inventory.layers if self.workload.own_loop)
        # The model keeps the embedding's output until its last layer has run.
        held = key_value_cache + trace.arguments + trace.hidden
        largest_layer = max((kind.forward for kind in trace.layers), default=0)
        return [
            _Phase(gradients, buffers.forward, held + largest_layer),
            _Phase(gradients, buffers.forward + buffers.arriving, held + trace.hidden),
            _Phase(gradients, max(buffers.head, buffers.final_norm), key_value_cache + trace.hidden, trace.loss),
        ]

    def _training_phases(self, placement: Placement, buffers: FsdpBuffers, weights: Weights) -> list[_Phase]:
        """Return the peaks of a forward and a backward pass, in the order in which they come."""
        peaks = self._training_peaks(placement)
        all_gradients = weights.total.trained
        early_gradients = self._early_gradients(self.pack_size(placement), weights)
        gathered = buffers.kept + buffers.backward
        return [
            # Forward through a layer, the gather of the last one, that layer, and the head or the final norm.
            _Phase(early_gradients, buffers.forward, peaks.other_forward),
            _Phase(early_gradients, buffers.forward + buffers.arriving, peaks.between_layers),
            _Phase(early_gradients, buffers.last_forward, peaks.last_forward),
            _Phase(early_gradients, buffers.head + buffers.slab_gradient, peaks.saved, peaks.loss),
            _Phase(early_gradients, buffers.final_norm, peaks.saved, peaks.loss),
            # Backward through the last layer, which has no gradient being reduced beside it.
            _Phase(early_gradients, gathered + buffers.arriving, peaks.saved + peaks.hidden),
            _Phase(early_gradients, gathered, peaks.last_backward),
            _Phase(early_gradients, buffers.kept + buffers.ending, peaks.between_layers),
            # Through the layers before it, which have.
            _Phase(early_gradients, gathered + buffers.reducing + buffers.arriving, peaks.between_layers),
            _Phase(early_gradients, gathered + buffers.reducing, peaks.other_backward),
            # Through the first layers and the embedding, when every gradient exists.
            _Phase(all_gradients, buffers.backward + buffers.reducing, peaks.one_backward),
            _Phase(all_gradients, buffers.ending, 3 * peaks.hidden),
            _Phase(all_gradients, buffers.head + buffers.slab_gradient - buffers.kept, 3 * peaks.hidden),
        ]

    def _evaluation_trace(self, placement: Placement) -> PassBytes:
        tokens = max(self.pack_size(placement), self.workload.longest_evaluated)
        return self._traced(tokens, placement.mlp_tokens, placement.compile, "inference")

    def _training_peaks(self, placement: Placement) -> _Peaks:
        return self._peaks(
            self.pack_size(placement),
            placement.mlp_tokens,
            placement.compile,
            placement.recompute_layers,
            placement.offload_activations,
            self.inventory.tuning.full or placement.shard_adapters,
        )

    def _find_peaks(
        self, tokens: int, mlp_tokens: int | None, compiled: bool, recomputed: int, offloads: bool, shards_trained: bool
    ) -> _Peaks:
        """Go through the layers in order, and add what each needs to what those before it have saved."""
        kinds = self.inventory.layers
        trace = self._traced(tokens, mlp_tokens, compiled, "recomputed" if recomputed else "saved")
        layers = [trace.layers[kind] for kind in kinds[:recomputed]]
        if recomputed < len(kinds):
            trace = self._traced(tokens, mlp_tokens, compiled, "saved")
            layers += [trace.layers[kind] for kind in kinds[recomputed:]]

        saved = saved_before_last = trace.arguments
        forward, backward, alone = [0], [0], [0]
        for index, layer in enumerate(layers):
            own_backward = layer.backward_with_gradients if shards_trained else layer.backward
            forward.append(saved + layer.forward)
            backward.append(saved + own_backward)
            alone.append(trace.arguments + own_backward)
            saved_before_last = saved
            # Offloading leaves two inputs on the device: the last, and one that the model holds or that is returning.
            if not (offloads and 0 < index < recomputed - 1):
                saved += layer.saved
        return _Peaks(
            last_forward=forward.pop(),
            other_forward=max(forward, default=0),
            saved=saved,
            between_layers=saved_before_last + 2 * trace.hidden,
            loss=trace.loss,
            last_backward=backward.pop(),
            other_backward=max(backward, default=0),
            one_backward=max(alone),
            hidden=trace.hidden,
        )

    def _look_up_trace(self, tokens: int, mlp_tokens: int | None, compiled: bool, saving: Saving) -> PassBytes:
        """Return what the workload's most demanding pack of `tokens` needs."""
        workload, gpu = self.workload, self.machine.gpu
        key_tokens = max(tokens, min(workload.heaviest, int(tokens * min(workload.sharing, MOST_SHARING))))
        longest = min(tokens, workload.sequence)
        if workload.packable:
            most_sequences = min(workload.sequences, math.ceil(key_tokens / workload.shortest))
            sequences = max(most_sequences, math.ceil(tokens / longest))
        else:
            sequences = self.options.objective_traits.sequences_per_example
        run = Pass(
            PackSizes(tokens, key_tokens, longest, sequences),
            saving,
            capability=gpu.capability if gpu else None,
            compiled=compiled,
            mlp_tokens=mlp_tokens,
            padding_free=workload.packable,
            own_loop=workload.own_loop,
        )
        return self.inventory.activations.of(run)

    def _early_gradients(self, tokens: int, weights: Weights) -> int:
        """Return the bytes of the gradients that exist when a pack's backward pass begins.

        Replicated gradients are one buffer that stays. FSDP2 allocates sharded ones as it reduces them, so the layers
        have none yet if each step is a single pack.
        """
        is_one_pack = self.workload.exact and tokens >= self.workload.heaviest
        if is_one_pack and weights.layers.trained_gathered:
            return weights.total.trained - weights.layers.trained
        return weights.total.trained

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
