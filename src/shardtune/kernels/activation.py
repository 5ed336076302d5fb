"""The gated activation of an MLP (SwiGLU, GeGLU), on the joined output of its gate and up projections."""

from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from shardtune.kernels.compiled import Kernel, row_chunks

Activation = Literal["silu", "gelu_tanh"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)


def _activate(gate: Tensor, activation: Activation) -> Tensor:
    return silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")


@Kernel
def _gated(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return _activate(gate, activation).mul_(up)


def gated(gate_up: Tensor, activation: Activation, compiled: bool = False) -> Tensor:
    """Return `activation(gate) * up`, `[tokens, width]`, from the halves of `gate_up`, `[tokens, 2 * width]`."""
    return _gated.variant(compiled)(gate_up, activation)


@Kernel
def _backward_in_place(grad: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> None:
    """Overwrite `gate` and `up` with their gradients, and `grad` with the forward result."""
    if activation == "silu":
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
    else:
        grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh")
    activated = _activate(gate, activation)
    grad_up = grad * activated
    grad.copy_(activated.mul_(up))
    gate.copy_(grad_gate)
    up.copy_(grad_up)


def gated_backward_(
    grad: Tensor, gate_up: Tensor, activation: Activation, compiled: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the gradient of `gate_up`, and the forward result again, which is cheaper to recompute than to keep.

    These are a layer's largest tensors, so they overwrite `gate_up` and `grad`.
    """
    for rows in row_chunks(grad, compiled):
        gate, up = gate_up[rows].chunk(2, dim=1)
        _backward_in_place.variant(compiled)(grad[rows], gate, up, activation)
    return gate_up, grad
