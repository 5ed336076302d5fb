"""Finding the decoder layers, and trading their memory for arithmetic."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from shardtune.activity import mark_progress
from shardtune.kernels.cpu import HeapLimit
from shardtune.parallel.placement import Placement
from shardtune.parallel.prefetch import InputOffload, before_backward


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the outermost repeated blocks, in order."""
    kinds = set(getattr(model, "_no_split_modules", None) or ())

    def search(parent: nn.Module) -> list[nn.Module]:
        found = []
        for child in parent.children():
            is_layer = isinstance(child, GradientCheckpointingLayer) or type(child).__name__ in kinds
            found += [child] if is_layer and isinstance(parent, nn.ModuleList) else search(child)
        return found

    return list(dict.fromkeys(search(model)))


def save_activation_memory(model: PreTrainedModel, placement: Placement) -> None:
    """Apply the placement's gradient checkpointing, offload of layer inputs and chunking of MLPs.

    Only `forward` is wrapped, so names do not change and FSDP2's hooks stay outside the recomputation.
    """
    layers = decoder_layers(model)
    if placement.mlp_tokens:
        for layer in layers:
            if isinstance(mlp := getattr(layer, "mlp", None), nn.Module):
                mlp.forward = partial(_in_chunks, mlp.forward, placement.mlp_tokens)
    recomputed = layers[: placement.recompute_layers]
    offload = cache(InputOffload) if placement.offload_activations else None
    for layer in recomputed:
        layer.forward = _recomputing(layer, offload, is_last=layer is recomputed[-1])


def limit_heap(units: Iterable[nn.Module], most_idle: int) -> None:
    _between_passes(units, HeapLimit(most_idle))


def mark_each_layer(model: PreTrainedModel, device: torch.device) -> None:
    """Count each layer as progress, so that a long step is not taken for a stall."""
    _between_passes(decoder_layers(model), partial(mark_progress, device))


def _between_passes(units: Iterable[nn.Module], call: Callable[[], None]) -> None:
    """Call after each unit's forward pass, and before its backward pass."""

    def hook(_module: nn.Module, _inputs: Any, output: Any) -> None:
        call()
        before_backward(output, call)

    for unit in units:
        unit.register_forward_hook(hook)


def _recomputing(
    layer: nn.Module, offload: Callable[[torch.device], InputOffload] | None, is_last: bool
) -> Callable[..., Any]:
    plain = layer.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        has_cache = any(isinstance(value, Cache) for value in (*args, *kwargs.values()))
        if not torch.is_grad_enabled() or (has_cache and not layer.training):
            return plain(*args, **kwargs)
        hidden = args[0] if args else kwargs.pop("hidden_states")
        # A second pass would add to the cache again. Transformers drops it in training too.
        args = tuple(None if isinstance(value, Cache) else value for value in args[1:])
        kwargs = {name: None if isinstance(value, Cache) else value for name, value in kwargs.items()}
        recomputed = partial(checkpoint, lambda hidden: plain(hidden, *args, **kwargs), use_reentrant=False)
        return offload(hidden.device).run(recomputed, hidden, is_last) if offload else recomputed(hidden)

    return forward


def _in_chunks(forward: Callable[..., Any], tokens: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    if hidden.shape[-2] <= tokens or args or kwargs:
        return forward(hidden, *args, **kwargs)
    outputs = [checkpoint(forward, chunk, use_reentrant=False) for chunk in hidden.split(tokens, dim=-2)]
    if isinstance(outputs[0], tuple):
        # The rest is the routers' scores, which no loss here reads.
        return torch.cat([output[0] for output in outputs], dim=-2), *outputs[0][1:]
    return torch.cat(outputs, dim=-2)
