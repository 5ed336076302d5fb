"""A rank's share of the weights under a placement, and the buffers that FSDP2 holds beside it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shardtune.parallel.placement import Placement
from shardtune.plan.inventory import Inventory, ShardBytes, TensorSpec, shard_bytes


class Weights(NamedTuple):
    total: ShardBytes
    layers: ShardBytes
    largest_layer: ShardBytes
    largest_slab: ShardBytes
    root: ShardBytes


class FsdpBuffers(NamedTuple):
    """What FSDP2 holds on the device beside the shards."""

    forward: int
    # The last layer has no next one to gather.
    last_forward: int
    head: int
    # Beside the final norm: the last layer's buffer, which has not been freed yet or is already being filled again.
    final_norm: int
    # The layers that stay gathered, beside the one that is running.
    kept: int
    backward: int
    # Held only while the next gather starts.
    arriving: int
    # The whole gradient of the layer after it, which is being reduced.
    reducing: int
    # When a layer's backward pass ends: its gradient being reduced, and the next layer's weights.
    ending: int
    slab_gradient: int


def count_weights(
    inventory: Inventory, pinned: bool, ranks: int, shards_trained: bool, offloaded: int, vocabulary: bool
) -> Weights:
    """Return a rank's bytes when weights are sharded over `ranks` and the first `offloaded` layers are on the host."""

    def shares(groups: Counter[tuple[tuple[TensorSpec, ...], bool]]) -> tuple[ShardBytes, ShardBytes]:
        """Return the sum of the groups' bytes, and the largest group's."""
        each = {key: shard_bytes(key[0], ranks, shards_trained, key[1], pinned) for key in groups}
        totals = [[part * count for part in each[key]] for key, count in groups.items()]
        return _add(totals), max(each.values(), key=inventory.gathered_bytes, default=_add([]))

    counts = Counter((kind, index < offloaded) for index, kind in enumerate(inventory.layers))
    groups: Counter[tuple[tuple[TensorSpec, ...], bool]] = Counter()
    # Kinds that differ only in their code hold the same tensors.
    for (kind, is_offloaded), count in counts.items():
        groups[inventory.kinds[kind], is_offloaded] += count
    layers, layer = shares(groups)
    slabs, slab = shares(Counter((slab, vocabulary) for slab in inventory.slabs))
    root = shard_bytes(inventory.root, ranks, shards_trained, False, pinned)
    return Weights(_add([layers, slabs, root]), layers, layer, slab, root)


def _add(shares: Sequence[Sequence[int]]) -> ShardBytes:
    return ShardBytes(*(sum(share[index] for share in shares) for index in range(len(ShardBytes._fields))))


def count_buffers(inventory: Inventory, on_gpu: bool, placement: Placement, weights: Weights) -> FsdpBuffers:
    """Return the bytes of FSDP2's gathered weights and whole gradients, at each moment of a step."""
    layer, slab, root = map(inventory.gathered_bytes, (weights.largest_layer, weights.largest_slab, weights.root))
    ranks, gloo = placement.shard_ranks, not on_gpu and placement.shard_ranks > 1
    kept = inventory.gathered_bytes(weights.layers) - layer if placement.keep_gathered else 0

    def gathering(size: int, offloaded: bool, copies: int) -> tuple[int, int]:
        """Return the bytes of a gathered group, and those that exist only while the next gather starts.

        A gather fills a buffer, which is copied out to the parameters. Offloaded shards pass through a third.
        """
        if ranks == 1:
            return size * (1 + offloaded), size * offloaded // 4
        return size * copies, size * offloaded // ranks

    def gradient(share: ShardBytes) -> int:
        return inventory.gathered_bytes(share._replace(frozen_gathered=0))

    def reducing(share: ShardBytes) -> int:
        """Return the peak bytes of a group's fp32 reduce-scatter. Gloo reduces a copy."""
        whole = share.trained_gathered
        return whole + max(gradient(share), whole * gloo + whole // ranks)

    offloads = bool(placement.offload_layers)
    backward, arriving = gathering(layer, offloads, 1 if placement.keep_gathered else 2)
    return FsdpBuffers(
        # In the forward pass, FSDP2 also keeps the buffer of the layer that is running.
        forward=root + kept + gathering(layer, offloads, 3)[0],
        last_forward=root + kept + gathering(layer, offloads, 2)[0],
        head=root + kept + layer * placement.keep_gathered + sum(gathering(slab, placement.offload_vocabulary, 2)),
        final_norm=root + kept + layer + arriving if ranks > 1 else 0,
        kept=kept,
        backward=root + backward,
        arriving=arriving,
        reducing=weights.largest_layer.trained_gathered * (1 + gloo),
        ending=root + backward - layer + reducing(weights.largest_layer),
        slab_gradient=gradient(weights.largest_slab) + reducing(weights.largest_slab),
    )
