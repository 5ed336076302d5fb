"""Attention as batched matmuls over blocks of the score matrix, which are recomputed in the backward pass.

It covers what PyTorch's fused kernels do not (soft-capping, sinks, a window without flash attention), and it is the
faster route for 16-bit arithmetic on a CPU.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shardtune.kernels.attention.segments import Segments, Tiles
from shardtune.kernels.compiled import kernel_varying
from shardtune.kernels.cpu import block_sizes
from shardtune.kernels.custom_ops import first_derivative_only, outside_autocast_and_compile


@dataclass(frozen=True)
class ScoreOptions:
    """How products of queries and keys become scores: scaled, soft-capped, and masked beyond a sliding window."""

    scale: float
    window: int | None = None
    softcap: float | None = None


def _scores(
    products: Tensor, diagonal: Tensor, columns: Tensor, options: ScoreOptions
) -> tuple[Tensor, Tensor | float]:
    """Return the masked scores, and their derivative by the products."""
    scores = products.float() * options.scale
    slope: Tensor | float = options.scale
    if options.softcap is not None:
        bent = torch.tanh(scores / options.softcap)
        scores, slope = bent * options.softcap, (1 - bent * bent) * options.scale
    scores = torch.where(columns <= diagonal, scores, -torch.inf)
    if options.window is not None:
        scores = torch.where(columns > diagonal - options.window, scores, -torch.inf)
    return scores, slope


@kernel_varying(0, 1)
def _softmax(
    products: Tensor, diagonal: Tensor, columns: Tensor, sinks: Tensor | None, options: ScoreOptions
) -> tuple[Tensor, Tensor]:
    scores, _ = _scores(products, diagonal, columns, options)
    peak = scores.amax(dim=1, keepdim=True)
    if sinks is not None:
        peak = torch.maximum(peak, sinks)
    weights = torch.exp(scores - peak)
    total = weights.sum(dim=1, keepdim=True)
    if sinks is not None:
        total = total + torch.exp(sinks - peak)
    return (weights * total.reciprocal()).to(products.dtype), peak + total.log()


@kernel_varying(0, 1)
def _softmax_backward(
    products: Tensor, grad: Tensor, diagonal: Tensor, columns: Tensor, log_total: Tensor, options: ScoreOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weights again, the gradient of the products, and the weighted mean of `grad`."""
    scores, slope = _scores(products, diagonal, columns, options)
    weights = torch.exp(scores - log_total)
    mean = (weights * grad).sum(dim=1, keepdim=True)
    return weights.to(grad.dtype), (weights * (grad - mean) * slope).to(grad.dtype), mean


class _Gather:
    """Moves one group of tiles between `[tokens, heads, size]` and `[tiles * key heads, rows, size]`.

    The query heads that share a key head become extra rows, so keys are never repeated.
    """

    def __init__(self, tiles: Tiles, segments: Segments, heads: int, key_heads: int) -> None:
        device = tiles.queries.device
        head = torch.arange(key_heads, device=device)[:, None]
        columns = torch.arange(tiles.key_count, device=device)
        # Keys past the end of a path are masked, so any row will do for them.
        keys = segments.keys[(tiles.first_key[:, None] + columns).clamp_(max=len(segments.keys) - 1)]
        self.queries, self.targets, self.keys = (
            (rows[:, None, :] * key_heads + head).flatten() for rows in (tiles.queries, tiles.targets, keys)
        )
        self.key_heads, self.batch = key_heads, len(tiles.queries) * key_heads
        self.shape = (len(tiles.queries), key_heads, tiles.queries.shape[1], heads // key_heads)
        self.diagonal = tiles.diagonal[:, None, :, None].expand(self.shape).reshape(-1, 1)
        self.columns = columns.float()[None]

    def by_key_head(self, tensor: Tensor) -> Tensor:
        return tensor.view(len(tensor) * self.key_heads, -1)

    def read(self, tensor: Tensor, rows: Tensor) -> Tensor:
        return self.by_key_head(tensor).index_select(0, rows).view(self.batch, -1, tensor.shape[2])

    def write(self, tensor: Tensor, values: Tensor) -> None:
        self.by_key_head(tensor).index_copy_(0, self.targets, values.view(len(self.targets), -1))

    def add_to_keys(self, tensor: Tensor, values: Tensor) -> None:
        self.by_key_head(tensor).index_add_(0, self.keys, values.view(len(self.keys), -1).float())

    def per_row(self, per_head: Tensor) -> Tensor:
        return per_head.float().view(self.key_heads, 1, -1).expand(self.shape).reshape(-1, 1)


def _gathers(segments: Segments, query: Tensor, key: Tensor, window: int | None) -> Any:
    most_scores = block_sizes(query).attention_scores // query.shape[1]
    for tiles in segments.tiles(window, most_scores):
        yield _Gather(tiles, segments, query.shape[1], key.shape[1])


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        segments: Segments,
        options: ScoreOptions,
        compiled: bool,
    ) -> Tensor:
        softmax = _softmax.variant(compiled)
        out = query.new_empty(len(query) + 1, query.shape[1], value.shape[2])
        log_totals = []
        for gather in _gathers(segments, query, key, options.window):
            products = gather.read(query, gather.queries) @ gather.read(key, gather.keys).mT
            row_sinks = None if sinks is None else gather.per_row(sinks)
            weights, log_total = softmax(products.flatten(0, 1), gather.diagonal, gather.columns, row_sinks, options)
            gather.write(out, weights.view_as(products) @ gather.read(value, gather.keys))
            log_totals.append(log_total)
        ctx.segments, ctx.options, ctx.compiled = segments, options, compiled
        ctx.save_for_backward(query, key, value, sinks, *log_totals)
        return out

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, *log_totals = ctx.saved_tensors
        grad = grad.contiguous()
        grad_query = query.new_empty(len(query) + 1, *query.shape[1:])
        grad_key, grad_value = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value))
        grad_sinks = torch.zeros_like(sinks, dtype=torch.float32) if ctx.needs_input_grad[3] else None
        gathers = _gathers(ctx.segments, query, key, ctx.options.window)
        for gather, log_total in zip(gathers, log_totals, strict=True):
            queries, keys = gather.read(query, gather.queries), gather.read(key, gather.keys)
            # Repeated queries read the spare row, whose gradient is zero.
            grads = gather.read(grad, gather.targets)
            products, grad_weights = queries @ keys.mT, grads @ gather.read(value, gather.keys).mT
            weights, grad_products, mean = _softmax_backward.variant(ctx.compiled)(
                products.flatten(0, 1),
                grad_weights.flatten(0, 1),
                gather.diagonal,
                gather.columns,
                log_total,
                ctx.options,
            )
            weights, grad_products = weights.view_as(products), grad_products.view_as(products)
            gather.write(grad_query, grad_products @ keys)
            gather.add_to_keys(grad_key, grad_products.mT @ queries)
            gather.add_to_keys(grad_value, weights.mT @ grads)
            if grad_sinks is not None:
                lost = torch.exp(gather.per_row(sinks) - log_total) * mean
                grad_sinks -= lost.view(gather.shape).sum(dim=(0, 2)).flatten()
        return grad_query[:-1], grad_key, grad_value, grad_sinks, None, None, None


@outside_autocast_and_compile
def tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    options: ScoreOptions,
    sinks: Tensor | None = None,
    compiled: bool = False,
) -> Tensor:
    """Compute what `attend` does, in blocks."""
    if query.dtype == torch.float16 and options.scale < 1:
        # The products are stored before they are scaled, and could pass fp16's range. A power of two rounds nothing.
        early_scale = 2.0 ** math.floor(math.log2(options.scale))
        query, options = query * early_scale, replace(options, scale=options.scale / early_scale)
    tensors = (tensor.contiguous() for tensor in (query, key, value))
    return _TiledAttention.apply(*tensors, sinks, segments, options, compiled)[:-1]
