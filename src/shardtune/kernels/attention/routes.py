"""Causal attention inside each sequence of a pack, on `[tokens, heads, size]` tensors."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from shardtune.errors import UserError, is_out_of_device_memory
from shardtune.kernels.attention.segments import Segments
from shardtune.kernels.attention.tiled import ScoreOptions, tiled_attention
from shardtune.kernels.cpu import prefers_tiles
from shardtune.kernels.tracing import gpu_capability


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    options: ScoreOptions,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    compiled: bool = False,
) -> Tensor:
    """Return each token's attention over its own sequence, `[tokens, heads, value size]`, by the fastest route.

    `query` is `[tokens, heads, size]`. `key` and `value` may have fewer heads. `sinks` has one logit a head.
    """
    if options.window is not None and options.window >= max(segments.key_counts):
        options = ScoreOptions(options.scale, None, options.softcap)
    if options.softcap is None and sinks is None:
        if not dropout and _flash_applies(query, key, value):
            return flash_attention(query, key, value, segments, options)
        if dropout or (options.window is None and not prefers_tiles(query)):
            return attention_by_sequence(query, key, value, segments, options, dropout)
    elif dropout:
        raise UserError("Attention dropout cannot be combined with soft-capping or sinks. Set it to 0 in config.json.")
    return tiled_attention(query, key, value, segments, options, sinks, compiled)


def flash_takes(capability: int, dtype: torch.dtype, key_size: int, value_size: int) -> bool:
    """Return whether flash attention has a kernel for such heads, on a GPU of this compute capability."""
    takes_heads = key_size == value_size and key_size % 8 == 0 and key_size <= 256
    return capability >= 80 and dtype != torch.float32 and takes_heads


def _flash_applies(query: Tensor, key: Tensor, value: Tensor) -> bool:
    size = query.shape[2]
    if not flash_takes(gpu_capability(query.device), query.dtype, size, value.shape[2]):
        return False
    # The planner's trace has no values to check.
    return query.is_meta or flash_agrees(query.device, query.dtype, query.shape[1], key.shape[1], size)


@functools.cache
def flash_agrees(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int) -> bool:
    """Return whether flash attention runs here and gives plain attention's values, with a shared prefix and a window.

    What it supports, and which back end serves it, differ between GPUs and between PyTorch versions.
    """
    generator = torch.Generator().manual_seed(0)
    segments = Segments([np.arange(40), np.r_[:25, 40:60]], [40, 20], device)
    *inputs, grad = (
        torch.randn(60, count, size, generator=generator).to(device, dtype)
        for count in (heads, key_heads, key_heads, heads)
    )

    def results(route: Callable[..., Tensor], options: ScoreOptions) -> Tensor:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        out = route(*leaves, segments, options)
        return torch.cat([part.flatten().float() for part in (out, *torch.autograd.grad(out, leaves, grad))])

    # The hooks keep this check out of a surrounding recomputation.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        for options in (ScoreOptions(size**-0.5), ScoreOptions(size**-0.5, window=9)):
            try:
                found = results(flash_attention, options)
            except RuntimeError as error:
                # That says nothing about the kernel, and the plan has no room for the other routes.
                if is_out_of_device_memory(error):
                    raise
                return False
            expected = results(tiled_attention, options)
            if not (found - expected).norm() < 0.03 * expected.norm():
                return False
    return True


def flash_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: ScoreOptions) -> Tensor:
    """Attend by flash attention.

    One call for the pack. Flash attention aligns a causal mask to the last key, as a shared prefix needs.
    """
    from torch.nn.attention.varlen import varlen_attn

    # PyTorch 2.11 has no switch for grouped heads here, and takes them as they come.
    grouped = {"enable_gqa": True} if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}) else {}
    out = varlen_attn(
        query,
        segments.along_paths(key),
        segments.along_paths(value),
        segments.query_offsets,
        segments.key_offsets,
        max(segments.query_counts),
        max(segments.key_counts),
        scale=options.scale,
        window_size=(-1 if options.window is None else options.window - 1, 0),
        **grouped,  # type: ignore[arg-type]
    )
    assert isinstance(out, Tensor)
    return out


def attention_by_sequence(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: ScoreOptions, dropout: float = 0.0
) -> Tensor:
    """Attend a sequence at a time.

    One call of PyTorch's attention for each sequence, which works on every device and dtype.
    """
    key, value = segments.along_paths(key), segments.along_paths(value)
    if not query.is_cpu:
        # The memory-efficient kernel, which is the one that V100 and T4 have, does not take grouped heads.
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    outputs = []
    for segment in zip(
        query.split(segments.query_counts),
        key.split(segments.key_counts),
        value.split(segments.key_counts),
        strict=True,
    ):
        queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in segment)
        mask = _mask(len(segment[0]), len(segment[1]), options.window, query.device)
        out = scaled_dot_product_attention(
            queries, keys, values, mask, dropout, is_causal=mask is None, scale=options.scale, enable_gqa=query.is_cpu
        )
        outputs.append(out[0].transpose(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor | None:
    if window is None and queries == keys:
        return None
    if window is None and device.type == "cuda":
        return causal_lower_right(queries, keys)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
    return visible if window is None else visible.triu_(keys - queries - window + 1)
