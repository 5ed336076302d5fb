"""Rotary position embedding. Its backward pass is the opposite rotation, so it saves no activation."""

from typing import Any

import torch
from torch import Tensor

from shardtune.kernels.compiled import Kernel
from shardtune.kernels.custom_ops import first_derivative_only, outside_autocast_and_compile


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=2)
    return torch.cat([(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype)], dim=2)


@Kernel
def _turn(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, direction: int) -> tuple[Tensor, Tensor]:
    half = query.shape[2] // 2
    cos, sin = cos[:, None, :half], direction * sin[:, None, :half]
    return _turned(query, cos, sin), _turned(key, cos, sin)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, compiled: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.compiled = compiled
        return _turn.variant(compiled)(query, key, cos, sin, 1)

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        grads = _turn.variant(ctx.compiled)(grad_query.contiguous(), grad_key.contiguous(), cos, sin, -1)
        return *grads, None, None, None


@outside_autocast_and_compile
def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, compiled: bool = False) -> tuple[Tensor, Tensor]:
    """Rotate `[tokens, heads, size]` tensors by Transformers' `[tokens, size]` tables, whose two halves are equal."""
    return _Rotation.apply(query, key, cos, sin, compiled)
