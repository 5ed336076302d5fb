"""The gated activation of an MLP (SwiGLU, GeGLU), on the joined output of its gate and up projections."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from shardtune.kernels.compiled import eager_pieces, kernel

Activation = Literal["silu", "gelu_tanh"]


def _activate(gate: Tensor, activation: Activation) -> Tensor:
    return silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")


@kernel
def gated(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return _activate(gate, activation).mul_(up)


@kernel
def _exchange(grad: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> None:
    if activation == "silu":
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
    else:
        grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh")
    activated = _activate(gate, activation)
    grad_up = grad * activated
    grad.copy_(activated.mul_(up))
    gate.copy_(grad_gate)
    up.copy_(grad_up)


def gated_backward_(grad: Tensor, gate_up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """The gradient of `gate_up`, and the forward result again, which is cheaper to recompute than to keep.

    These are a layer's largest tensors, so they overwrite `gate_up` and `grad`.
    """
    for rows in eager_pieces(grad):
        gate, up = gate_up[rows].chunk(2, dim=1)
        _exchange(grad[rows], gate, up, activation)
    return gate_up, grad
