"""Spreading a model's parameters over the ranks with FSDP2, and giving them memory."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from shardtune.parallel.gather import GatherByBroadcasts
from shardtune.parallel.mesh import ParallelDims
from shardtune.parallel.placement import Placement
from shardtune.parallel.prefetch import CopyStream, prefetch_from_host
from shardtune.parallel.ranks import Ranks


def offloaded_units(layers: Sequence[nn.Module], slabs: Sequence[nn.Module], placement: Placement) -> set[nn.Module]:
    """Return the layers and vocabulary slabs whose shards are kept on the host."""
    return {*layers[: placement.offload_layers], *(slabs if placement.offload_vocabulary else ())}


def shard_model(
    root: nn.Module,
    layers: Sequence[nn.Module],
    slabs: Sequence[nn.Module],
    replicated: set[nn.Parameter],
    placement: Placement,
    ranks: Ranks,
    gather_dtype: torch.dtype | None = None,
) -> None:
    """Make one FSDP group of each layer and each vocabulary slab, and allocate every parameter, uninitialised.

    `gather_dtype` is for full tuning alone: FSDP2 would cast codes and scales with it.
    """
    offloaded = offloaded_units(layers, slabs, placement)
    replicated = _allocate(root, replicated, ranks.device)
    if len(replicated) == len(list(root.parameters())):
        return
    policy = MixedPrecisionPolicy(gather_dtype, gather_dtype and torch.float32, cast_forward_inputs=False)
    mesh = ParallelDims.of(ranks.world_size, placement.shard_ranks).build_mesh(ranks.device)
    common: dict[str, Any] = {"mesh": mesh, "mp_policy": policy}
    for unit in (*slabs, *layers):
        fully_shard(
            unit,
            reshard_after_forward=not placement.keep_gathered or unit in slabs,
            offload_policy=CPUOffloadPolicy(ranks.device.type == "cuda") if unit in offloaded else OffloadPolicy(),
            ignored_params=replicated.intersection(unit.parameters()),
            **common,
        )
    fully_shard(root, reshard_after_forward=False, ignored_params=replicated, **common)
    if ranks.device == torch.device("cpu"):
        for unit in (*slabs, *layers):
            cast(FSDPModule, unit).set_custom_all_gather(GatherByBroadcasts())  # type: ignore[arg-type]
    for unit in offloaded:
        _allocate_shards(unit, torch.device("cpu"))
    _allocate_shards(root, ranks.device)
    _prefetch_neighbours(root, layers)
    if placement.shard_ranks == 1 and offloaded:
        stream = CopyStream(ranks.device)
        for chain in (layers, *(list(group) for _, group in groupby(slabs, lambda slab: slab.matrix))):
            prefetch_from_host(chain, offloaded, stream)


def _allocate(root: nn.Module, parameters: set[nn.Parameter], device: torch.device) -> set[nn.Parameter]:
    """Allocate `parameters` and all buffers, keeping ties and the buffers that already have values."""
    allocated = {old: nn.Parameter(torch.empty_like(old, device=device), old.requires_grad) for old in parameters}
    for module in root.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, allocated.get(parameter, parameter))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.empty_like(buffer, device=device) if buffer.is_meta else buffer.to(device))
    return set(allocated.values())


def _allocate_shards(module: nn.Module, device: torch.device) -> None:
    # `to_empty` would also wipe what is allocated already.
    module._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor)


def _prefetch_neighbours(root: nn.Module, layers: Sequence[nn.Module]) -> None:
    """Make each layer gather the next one's weights while it runs, in both directions.

    FSDP2's own guess is the group that ran last, which is a frozen slab that the backward pass does not need. In the
    forward pass it relies on Python running ahead of the device, which a layer of experts does not.
    """
    for before, unit in zip([*layers[:1], *layers], [*layers, root], strict=False):
        assert isinstance(unit, FSDPModule) and isinstance(before, FSDPModule)
        unit.set_modules_to_backward_prefetch([before])
        if unit is not root and unit is not before:
            before.set_modules_to_forward_prefetch([unit])


def reshard(root: nn.Module) -> None:
    """Free every gathered group. A forward pass without a backward pass leaves some, which hide their shards."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
