"""A model's attention layers, on the trainer's packs and on the batches of a user's own loop."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma3.modeling_gemma3 import Gemma3Attention
from transformers.models.llama.modeling_llama import LlamaAttention
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from shardtune.errors import UserError
from shardtune.kernels.attention.routes import attend, prefers_tiles
from shardtune.kernels.attention.segments import Segments
from shardtune.kernels.attention.tiled import ScoreOptions
from shardtune.kernels.rotary import rotate
from shardtune.layers.fused import replace_module
from shardtune.layers.linear import can_fuse, project_together
from shardtune.layers.same_code import runs_as

# `q_proj`, `k_proj`, `v_proj`, optional norms of each head, half-split RoPE and `o_proj`.
_ATTENTIONS: tuple[Any, ...] = (LlamaAttention, MistralAttention, Qwen2Attention, Qwen3Attention, Gemma3Attention)
PACK_ATTENTION = "shardtune_pack"


def _heads(module: Any, hidden: Tensor, position_embeddings: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The rotated queries and keys and the values of `[rows, length, width]`, as `[tokens, heads, size]`."""
    layers = [module.q_proj, module.k_proj, module.v_proj]
    heads = project_together(hidden.flatten(0, 1), layers).unflatten(1, (-1, module.head_dim))
    query, key, value = heads.split([layer.out_features // module.head_dim for layer in layers], dim=1)
    if getattr(module, "q_norm", None):
        query, key = module.q_norm(query), module.k_norm(key)
    cos, sin = (table.expand(len(hidden), -1, -1).flatten(0, 1) for table in position_embeddings)
    # A view of the values would keep the queries and keys before their rotation alive until the backward pass.
    return *rotate(query, key, cos, sin), value.contiguous()


class PackAttention(nn.Module):
    """Llama's attention on one pack."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = original.q_proj, original.k_proj, original.v_proj
        self.o_proj = original.o_proj
        self.q_norm, self.k_norm = getattr(original, "q_norm", None), getattr(original, "k_norm", None)
        self.head_dim, self.dropout = original.head_dim, original.attention_dropout
        self.scale = original.scaling

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        *,
        segments: Segments,
        **_: Any,
    ) -> tuple[Tensor, None]:
        heads = _heads(self, hidden_states, position_embeddings)
        options = ScoreOptions(self.scale, _window(attention_mask))
        out = attend(*heads, segments, options, dropout=self.dropout if self.training else 0.0)
        return self.o_proj(out.flatten(1)).unsqueeze(0), None


def _window_as_mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Tensor | None:
    """An empty mask as wide as the layer's window, which not every family also gives to the attention function."""
    if use_vmap:
        raise UserError("this config.json changes the attention mask in a way that shardtune cannot pack.")
    return torch.empty(1, 1, 0, local_size) if local_size else None


def _window(mask: Tensor | None) -> int | None:
    return None if mask is None else mask.shape[3]


def _attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    segments: Segments,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    options = ScoreOptions(query.shape[3] ** -0.5 if scaling is None else scaling, _window(attention_mask), softcap)
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    return attend(query, key, value, segments, options, s_aux, dropout).contiguous().unsqueeze(0), None


def _attend_to_batch(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Llama's attention on `[rows, length]` tokens. What this cannot speed up runs the original."""
    has_cache = any(isinstance(value, Cache) for value in kwargs.values())
    fuses = can_fuse([module.q_proj, module.k_proj, module.v_proj])
    if args or has_cache or not fuses or module.config._attn_implementation != "sdpa":
        return type(module).forward(module, *args, **kwargs)
    hidden, mask = kwargs.pop("hidden_states"), kwargs.pop("attention_mask", None)
    heads = _heads(module, hidden, kwargs.pop("position_embeddings"))
    rows_and_length, dropout = hidden.shape[:2], module.attention_dropout if module.training else 0.0
    is_causal = mask is None and module.is_causal and kwargs.get("is_causal") is not False
    if is_causal and not dropout and prefers_tiles(heads[0]):
        out = attend(*heads, _whole_rows(*rows_and_length), ScoreOptions(module.scaling))
    else:
        by_head = (tensor.unflatten(0, rows_and_length).transpose(1, 2) for tensor in heads)
        out, _ = ALL_ATTENTION_FUNCTIONS["sdpa"](
            module, *by_head, mask, dropout=dropout, scaling=module.scaling, **kwargs
        )
    return module.o_proj(out.reshape(*rows_and_length, -1)), None


@lru_cache(maxsize=1)
def _whole_rows(rows: int, length: int) -> Segments:
    return Segments(list(np.arange(rows * length).reshape(rows, length)), [length] * rows, torch.device("cpu"))


def _known_attentions(model: PreTrainedModel) -> Iterator[tuple[str, nn.Module]]:
    for path, module in list(model.named_modules()):
        kind: Any = type(module)
        if any(runs_as(kind, known) for known in _ATTENTIONS):
            yield path, module


def attend_within_packs(model: PreTrainedModel) -> None:
    """From here on, the model's forward pass needs `segments`."""
    AttentionInterface.register(PACK_ATTENTION, _attention_function)
    AttentionMaskInterface.register(PACK_ATTENTION, _window_as_mask)
    model.config._attn_implementation = PACK_ATTENTION
    for path, module in _known_attentions(model):
        replace_module(model, path, PackAttention(module))


def fuse_batch_attention(model: PreTrainedModel) -> None:
    """The modules stay, and take what they took before."""
    for _, module in _known_attentions(model):
        module.forward = partial(_attend_to_batch, module)
