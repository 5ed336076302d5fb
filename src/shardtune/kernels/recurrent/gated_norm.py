"""RMS normalization of groups of channels, with a gate before or after it. It saves only its inputs."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from shardtune.kernels.compiled import Kernel, row_chunks
from shardtune.kernels.custom_ops import first_derivative_only, outside_autocast_and_compile


class GatedNorm(NamedTuple):
    """Which of the gated norms a layer has."""

    groups: int
    epsilon: float
    # Mamba2 normalizes the gated values, and Gated DeltaNet gates the normalized ones.
    gate_first: bool
    activation: Literal["silu", "sigmoid"]


def _in_groups(groups: int, *tensors: Tensor) -> list[Tensor]:
    return [tensor.float().unflatten(-1, (groups, -1)) for tensor in tensors]


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    return torch.rsqrt(x.square().mean(dim=2, keepdim=True) + epsilon)


@Kernel
def _gate_and_normalize(
    x: Tensor, gate: Tensor, weight: Tensor, groups: int, epsilon: float, gate_first: bool, activation: str
) -> Tensor:
    wide, gate, weight = _in_groups(groups, x, gate, weight)
    gated = wide * (silu(gate) if activation == "silu" else gate.sigmoid())
    inverse_rms = _inverse_rms(gated if gate_first else wide, epsilon)
    return gated.mul_(inverse_rms).mul_(weight).flatten(1).to(x.dtype)


@Kernel
def _gradients(
    grad: Tensor,
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    needs_weight: bool,
    groups: int,
    epsilon: float,
    gate_first: bool,
    activation: str,
) -> tuple[Tensor, ...]:
    """Return the gradients of `x` and of `gate`, and with `needs_weight` that of `weight`."""
    grad, wide, gate, weight = _in_groups(groups, grad, x, gate, weight)
    opened = silu(gate) if activation == "silu" else gate.sigmoid()
    gated = wide * opened
    inverse_rms = _inverse_rms(gated if gate_first else wide, epsilon)
    grad_gated = (grad * weight).mul_(inverse_rms)
    # The part that goes through `inverse_rms` is this times whatever was normalized.
    through_rms = -(grad_gated * gated).mean(dim=2, keepdim=True) * inverse_rms.square()
    if gate_first:
        grad_x = grad_gated.addcmul_(gated, through_rms) * opened
    else:
        grad_x = (grad_gated * opened).addcmul_(wide, through_rms)
    if activation == "silu":
        grad_gate = torch.ops.aten.silu_backward(grad_gated * wide, gate)
    else:
        grad_gate = torch.ops.aten.sigmoid_backward(grad_gated * wide, opened)
    grads = grad_x.flatten(1).to(x.dtype), grad_gate.flatten(1).to(x.dtype)
    return (*grads, (grad * gated * inverse_rms).sum(dim=0).flatten()) if needs_weight else grads


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, kind: GatedNorm, compiled: bool) -> Tensor:
        ctx.kind, ctx.compiled = kind, compiled
        ctx.save_for_backward(x, gate, weight)
        if compiled:
            return _gate_and_normalize.variant(compiled)(x, gate, weight, *kind)
        out = x.new_empty(x.shape)
        for rows in row_chunks(x, compiled):
            out[rows] = _gate_and_normalize.eager(x[rows], gate[rows], weight, *kind)
        return out

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        grad, needs_weight = grad.contiguous(), ctx.needs_input_grad[2]
        if ctx.compiled:
            grad_x, grad_gate, *parts = _gradients.variant(True)(grad, x, gate, weight, needs_weight, *ctx.kind)
        else:
            grad_x, grad_gate, parts = x.new_empty(x.shape), x.new_empty(x.shape), []
            for rows in row_chunks(x, compiled=False):
                grads = _gradients.eager(grad[rows], x[rows], gate[rows], weight, needs_weight, *ctx.kind)
                grad_x[rows], grad_gate[rows] = grads[:2]
                parts += grads[2:]
        return grad_x, grad_gate, torch.stack(parts).sum(dim=0) if needs_weight else None, None, None


@outside_autocast_and_compile
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, kind: GatedNorm, compiled: bool = False) -> Tensor:
    """Return `x`, `[tokens, channels]`, gated and normalized. `weight` is as wide as `x`, or as one group."""
    return _GatedNorm.apply(x, gate, weight.float().repeat(x.shape[1] // len(weight)), kind, compiled)
