"""Matrix products through the fastest back end at hand."""

from typing import Any

import torch
from torch import Tensor

from shardtune.kernels.cpu import prefers_onednn
from shardtune.kernels.custom_ops import first_derivative_only, outside_autocast_and_compile

# Below this many multiplications, setting up a oneDNN call costs more than it saves.
_SMALL_PRODUCT = 2**24


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `left @ right` for two matrices, without a gradient."""
    if prefers_onednn(left) and left.numel() * right.shape[1] > _SMALL_PRODUCT:
        product = torch.ops.mkldnn._linear_pointwise(left.contiguous(), right.T, None, "none", [], "")
        return product if out is None else out.copy_(product)
    return torch.mm(left, right, out=out)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        # The weight is saved before its cast, so that no second copy of it outlives this call.
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return matmul(x, weight.to(x.dtype).T)

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = matmul(grad, weight.to(grad.dtype)) if ctx.needs_input_grad[0] else None
        return grad_x, None if x is None else matmul(grad.T, x)


@outside_autocast_and_compile
def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T` in the dtype of `x`, with gradients for both."""
    return _Linear.apply(x, weight)
