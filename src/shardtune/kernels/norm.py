"""RMS normalization that saves only its input."""

from typing import Any

import torch
from torch import Tensor

from shardtune.kernels.compiled import Kernel
from shardtune.kernels.custom_ops import first_derivative_only, outside_autocast_and_compile


@Kernel
def _normalize(x: Tensor, weight: Tensor, epsilon: float, offset: int) -> tuple[Tensor, Tensor]:
    wide = x.float()
    inverse_rms = torch.rsqrt(wide.square().mean(dim=1, keepdim=True) + epsilon)
    return (wide * inverse_rms * (weight.float() + offset)).to(x.dtype), inverse_rms


@Kernel
def _input_gradient(grad: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor, offset: int) -> Tensor:
    unit, weighted = x * inverse_rms, grad * (weight.float() + offset)
    return ((weighted - unit * (weighted * unit).mean(dim=1, keepdim=True)) * inverse_rms).to(x.dtype)


@Kernel
def _weight_gradient(grad: Tensor, x: Tensor, inverse_rms: Tensor) -> Tensor:
    return (x * inverse_rms * grad).sum(dim=0)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, offset: int, compiled: bool) -> Tensor:
        out, inverse_rms = _normalize.variant(compiled)(x, weight, epsilon, offset)
        ctx.offset, ctx.compiled = offset, compiled
        ctx.save_for_backward(x, weight, inverse_rms)
        return out

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = _input_gradient.variant(ctx.compiled)(grad, x, weight, inverse_rms, ctx.offset)
        if ctx.needs_input_grad[1]:
            grad_weight = _weight_gradient.variant(ctx.compiled)(grad, x, inverse_rms)
        return grad_x, grad_weight, None, None, None


@outside_autocast_and_compile
def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: int = 0, compiled: bool = False) -> Tensor:
    """Normalize the last axis of `x`, `[..., width]`, and multiply it by `weight + offset`, `[width]`."""
    return _RMSNorm.apply(x.reshape(-1, x.shape[-1]), weight, epsilon, offset, compiled).view(x.shape)
