"""Giving a model's norms, MLPs and attention layers our fused forward passes, where those compute the same.

A module is known by its parts, not by its family, and is fused only once its own code has agreed with ours by numbers.
So a change in Transformers can cost speed, but cannot change a result.
"""

import copy
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from shardtune.kernels.activation import ACTIVATIONS, Activation, gated
from shardtune.kernels.settings import EAGER, KernelSettings
from shardtune.layers.attention import CACHE_ARGUMENTS, run_attention
from shardtune.layers.fused import run_mlp, run_norm
from shardtune.model.equivalence import (
    INPUT_SCALES,
    Fuse,
    agree,
    argument_names,
    checking,
    describe,
    is_linear,
    small_copy,
)
from shardtune.model.token_mixers import check_mixer, mixes_tokens

_WIDTH, _LENGTH = 16, 3
# Some families scale their queries only beyond a long context.
_FAR_POSITION = 10**7
_RECORDING = "shardtune_check"
_ATTENTION_ARGUMENTS = {"hidden_states", "position_embeddings", "attention_mask", "position_ids", *CACHE_ARGUMENTS}


@dataclass(frozen=True)
class FusionReport:
    """How many norms, MLPs and attention layers of each class are fused, and how many run their own code."""

    fused: dict[str, int]
    unfused: dict[str, int]


def fuse_modules(model: nn.Module, settings: KernelSettings = EAGER) -> None:
    """Replace the `forward` of each module that agrees with a fused one. The modules themselves stay."""
    checked: dict[Hashable, Fuse | None] = {}
    for module in model.modules():
        # A `forward` on the instance is not its class's, which is the one that is checked.
        if "forward" in vars(module) or not (check := _check_for(module)):
            continue
        if (kind := describe(module)) not in checked:
            try:
                with checking():
                    checked[kind] = check(module)
            except Exception:  # Its code does not run on the small copy, so it needs something that ours lacks.
                checked[kind] = None
        if fuse := checked[kind]:
            module.forward = fuse(module, settings)
            vars(module)["is_fused"] = True


def is_fused(module: object) -> bool:
    return getattr(module, "is_fused", False)


def report_fusion(layers: list[nn.Module]) -> FusionReport:
    """Count the modules of the decoder's `layers` that are fused, and those of the same kinds that are not."""
    modules = [module for layer in layers for module in layer.modules()]
    fused = Counter(type(module).__name__ for module in modules if is_fused(module))
    others = (type(module).__name__ for module in modules if not is_fused(module))
    unfused = Counter(name for name in others if name.endswith(("Norm", "MLP", "Attention")))
    return FusionReport(dict(fused), dict(unfused))


def _check_for(module: nn.Module) -> Callable[[Any], Fuse | None] | None:
    """Return the check for a module that has the parts of a norm, a gated MLP, an attention layer or a token mixer."""
    if mixes_tokens(module):
        return check_mixer
    linears = {name for name, child in module.named_children() if is_linear(child)}
    if linears == {"q_proj", "k_proj", "v_proj", "o_proj"}:
        return _check_attention
    if linears == {"gate_proj", "up_proj", "down_proj"}:
        return _check_mlp
    shapes = {name: parameter.ndim for name, parameter in module.named_parameters(recurse=False)}
    return _check_norm if shapes == {"weight": 1} and not any(module.children()) else None


def _check_norm(norm: Any) -> Fuse | None:
    if len(argument_names(norm)) != 1:
        return None
    small = small_copy(norm, {})
    epsilon = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon

    def agrees_with(offset: int) -> bool:
        shape = (_LENGTH, len(norm.weight))
        return agree(lambda x: [small(x)], lambda x: [run_norm(small, epsilon, offset, EAGER, x)], shape)

    # Gemma stores its weights less one.
    offset = next(filter(agrees_with, (0, 1)), None)
    return None if offset is None else lambda module, settings: partial(run_norm, module, epsilon, offset, settings)


def _check_mlp(mlp: Any) -> Fuse | None:
    if len(argument_names(mlp)) != 1:
        return None
    inner = 2 * _WIDTH
    small = small_copy(mlp, {"gate_proj": (_WIDTH, inner), "up_proj": (_WIDTH, inner), "down_proj": (inner, _WIDTH)})

    def agrees_with(activation: Activation) -> bool:
        def fused(x: Tensor) -> list[Tensor]:
            gate_up = torch.cat([small.gate_proj(x), small.up_proj(x)], dim=2).flatten(0, 1)
            return [small.down_proj(gated(gate_up, activation)).view_as(x)]

        return agree(lambda x: [small(x)], fused, (_LENGTH, _WIDTH))

    activation = next(filter(agrees_with, ACTIVATIONS), None)
    return None if activation is None else lambda module, _: partial(run_mlp, module, activation)


def _record(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **arguments: Any) -> tuple[Tensor, None]:
    """Stand in for the attention function: keep its arguments on the module, and return the queries."""
    arguments.pop("position_ids", None)
    module.recorded = (query, key, value), mask, arguments
    return query.transpose(1, 2), None


def _check_attention(attention: Any) -> Fuse | None:
    """Compare the tensors that reach the attention function, and the output."""
    rope = getattr(attention.config, "rope_parameters", None) or {}
    if not set(argument_names(attention)) <= _ATTENTION_ARGUMENTS or rope.get("partial_rotary_factor", 1) != 1:
        return None
    shapes = {name: (_WIDTH, getattr(attention, name).out_features) for name in ("q_proj", "k_proj", "v_proj")}
    small = small_copy(attention, shapes | {"o_proj": (attention.o_proj.in_features, _WIDTH)})
    AttentionInterface.register(_RECORDING, _record)
    small.config = copy.deepcopy(attention.config)
    small.config._attn_implementation = _RECORDING
    batch = len(INPUT_SCALES)
    angles = torch.randn(batch, _LENGTH, attention.head_dim // 2, dtype=torch.float32).repeat(1, 1, 2)
    inputs = {
        "position_embeddings": (angles.cos(), angles.sin()),
        "attention_mask": torch.zeros(batch, 1, _LENGTH, _LENGTH),
        "position_ids": torch.arange(_LENGTH).expand(batch, -1) * _FAR_POSITION,
    }

    def results(forward: Callable[..., Any], x: Tensor) -> list[Tensor]:
        out, _ = forward(hidden_states=x, **inputs)
        heads, mask, _ = small.recorded
        if mask is not inputs["attention_mask"]:
            raise ValueError("the module makes a mask of its own")
        return [*heads, out]

    results(small, torch.zeros(batch, _LENGTH, _WIDTH, dtype=torch.float32))
    _, _, constants = small.recorded
    if not all(isinstance(value, bool | int | float | None) for value in constants.values()):
        return None
    fused = partial(run_attention, small, constants, EAGER)
    if not agree(partial(results, small), partial(results, fused), (_LENGTH, _WIDTH)):
        return None
    return lambda module, settings: partial(run_attention, module, constants, settings)
