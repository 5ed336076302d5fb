"""A model's attention layers. A call with `pack=` attends within that pack, and any other as Transformers does."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from shardtune.errors import UserError
from shardtune.kernels.attention.routes import attend
from shardtune.kernels.attention.segments import Segments
from shardtune.kernels.attention.tiled import ScoreOptions
from shardtune.kernels.rotary import rotate
from shardtune.kernels.settings import KernelSettings
from shardtune.layers.linear import can_fuse, project_together

# Transformers has used both names.
CACHE_ARGUMENTS = ("cache", "past_key_values")
_IMPLEMENTATION = "shardtune"
_ATTENTION_FUNCTIONS, _MASK_FUNCTIONS = AttentionInterface(), AttentionMaskInterface()
# Transformers passes a call's own arguments to every layer, but not to the function that makes the masks.
_is_masking_a_pack = ContextVar("is_masking_a_pack", default=False)


@dataclass(frozen=True)
class PackInputs:
    """What the layers need to know of one pack. It reaches them, and their recomputation, as the argument `pack`."""

    segments: Segments
    settings: KernelSettings
    # The tokens whose final hidden states the loss reads.
    scored_rows: Tensor | None = None


def allow_packs(model: PreTrainedModel) -> None:
    """Let the model take `pack=`, in a call that is made inside `masks_for_a_pack`."""
    AttentionInterface.register(_IMPLEMENTATION, _attention_function)
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask_function)
    model.config._attn_implementation = _IMPLEMENTATION


@contextmanager
def masks_for_a_pack() -> Iterator[None]:
    """Make the model build no attention masks, since a pack's segments take their place."""
    token = _is_masking_a_pack.set(True)
    try:
        yield
    finally:
        _is_masking_a_pack.reset(token)


def _mask_function(**arguments: Any) -> Tensor | None:
    """Return an ordinary mask, or for a pack an empty one that is as wide as the layer's sliding window.

    Not every family also gives its window to the attention function.
    """
    if not _is_masking_a_pack.get():
        return _MASK_FUNCTIONS["eager"](**arguments)
    if arguments.get("use_vmap"):
        raise UserError("this config.json changes the attention mask in a way that shardtune cannot pack.")
    window = arguments.get("local_size")
    return torch.empty(1, 1, 0, window) if window else None


def _attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    pack: PackInputs | None = None,
    **arguments: Any,
) -> tuple[Tensor, Tensor | None]:
    """Attend as Transformers' interface does: `[batch, heads, length, size]` to `[batch, length, heads, size]`."""
    if pack is None and "indices" in arguments and not arguments.get("output_attentions"):
        # Sparse attention comes here with the sequences that are too long to pack, whose scores would not fit.
        return _ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, attention_mask, **arguments)
    if pack is None:
        # Only a family's own function is sure to have its sinks and its soft cap.
        own_function = sys.modules[type(module).__module__].eager_attention_forward
        return own_function(module, query, key, value, attention_mask, **arguments)
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    return _attend_within_pack(query, key, value, attention_mask, pack, arguments).contiguous().unsqueeze(0), None


def _attend_within_pack(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, pack: PackInputs, arguments: Mapping[str, Any]
) -> Tensor:
    """Attend on `[tokens, heads, size]`, with the `arguments` that a module gives to its attention function."""
    scale = arguments.get("scaling")
    options = ScoreOptions(
        scale=query.shape[2] ** -0.5 if scale is None else scale,
        window=None if mask is None else mask.shape[3],
        softcap=arguments.get("softcap"),
    )
    sinks, dropout = arguments.get("s_aux"), arguments.get("dropout", 0.0)
    return attend(query, key, value, pack.segments, options, sinks, dropout, pack.settings.compiled)


def run_attention(
    module: Any, constants: Mapping[str, Any], settings: KernelSettings, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Run Llama's attention on `[batch, length, width]`, with its three projections and its rotation fused.

    `constants` are what the module's own code gives to the attention function in training, such as `scaling`. A call
    that this does not cover, such as one with a key-value cache, runs that code.
    """
    if len(args) == 1:
        kwargs["hidden_states"] = args[0]
        args = ()
    implementation, tables = module.config._attn_implementation, kwargs.get("position_embeddings")
    rotates_whole_heads = tables is not None and tables[0].ndim == 3 and tables[0].shape[2] == module.head_dim
    has_cache = any(kwargs.get(name) is not None for name in CACHE_ARGUMENTS)
    if args or has_cache or not rotates_whole_heads or implementation not in _ATTENTION_FUNCTIONS:
        return type(module).forward(module, *args, **kwargs)

    arguments = {name: value for name, value in kwargs.items() if name not in CACHE_ARGUMENTS} | dict(constants)
    if not module.training:
        arguments["dropout"] = 0.0
    hidden, mask = arguments.pop("hidden_states"), arguments.pop("attention_mask", None)
    heads = _rotated_heads(module, hidden, arguments.pop("position_embeddings"), settings)
    batch_and_length = hidden.shape[:2]
    if pack := arguments.get("pack"):
        out, weights = _attend_within_pack(*heads, mask, pack, arguments), None
    else:
        by_head = (tensor.unflatten(0, batch_and_length).transpose(1, 2) for tensor in heads)
        out, weights = _ATTENTION_FUNCTIONS[implementation](module, *by_head, mask, **arguments)
    return module.o_proj(out.reshape(*batch_and_length, -1)), weights


def _rotated_heads(
    module: Any, hidden: Tensor, tables: tuple[Tensor, Tensor], settings: KernelSettings
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rotated queries and keys, and the values, each as `[batch * length, heads, size]`."""
    layers = [module.q_proj, module.k_proj, module.v_proj]
    if can_fuse(layers):
        joined = project_together(hidden.flatten(0, 1), layers).unflatten(1, (-1, module.head_dim))
        query, key, value = joined.split([layer.out_features // module.head_dim for layer in layers], dim=1)
    else:
        query, key, value = (layer(hidden).flatten(0, 1).unflatten(1, (-1, module.head_dim)) for layer in layers)
    if getattr(module, "q_norm", None):
        query, key = _normalized(query, module.q_norm), _normalized(key, module.k_norm)
    cos, sin = (table.expand(len(hidden), -1, -1).flatten(0, 1) for table in tables)
    # A view of the values would keep the queries and keys before their rotation alive until the backward pass.
    return *rotate(query, key, cos, sin, settings.compiled), value.contiguous()


def _normalized(heads: Tensor, norm: Any) -> Tensor:
    """Apply a norm that is as wide as one head, as Qwen3's is, or as all of them, as OLMo 2's is."""
    if norm.weight.shape[0] == heads.shape[2]:
        return norm(heads)
    return norm(heads.flatten(1)).view_as(heads)
