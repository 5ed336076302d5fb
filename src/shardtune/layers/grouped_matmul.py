"""The product of routed rows with their experts' frozen matrices and adapters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtune.kernels.custom_ops import first_derivative_only, outside_autocast_and_compile
from shardtune.kernels.matmul import matmul
from shardtune.kernels.tracing import peak_rounds
from shardtune.layers.routing import ExpertGroup, Routing

# Returns a group's frozen matrices, `[experts, outputs, inputs]`.
Decode = Callable[[ExpertGroup], Tensor]


@outside_autocast_and_compile
def grouped_matmul(
    x: Tensor,
    routing: Routing,
    decode: Decode,
    outputs: int,
    a: Tensor | None = None,
    b: Tensor | None = None,
    dropped: Tensor | None = None,
) -> Tensor:
    """Multiply each row of `x` by its expert's `(frozen + b @ a).T`: `[rows, inputs]` to `[rows, outputs]`.

    `a` and `b` hold the factors of `routing.experts`. They read `dropped` in place of `x`, if it is given. The
    backward pass calls `decode` again.
    """
    groups = list(peak_rounds(routing.groups, size=lambda group: len(group.experts)))
    return _GroupedMatmul.apply(x.contiguous(), groups, decode, outputs, a, b, dropped)


def _multiply(left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> None:
    """Write the batched product to `out`, or `add` it."""
    if add:
        out.baddbmm_(left, right)
    elif len(left) == 1:
        matmul(left[0], right[0], out[0])
    else:
        torch.bmm(left, right, out=out)


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        groups: list[ExpertGroup],
        decode: Decode,
        outputs: int,
        a: Tensor | None,
        b: Tensor | None,
        dropped: Tensor | None,
    ) -> Tensor:
        out = x.new_empty(len(x), outputs)
        for group in groups:
            _multiply(group.view(x), decode(group).mT, group.view(out))
        lora_input = reduced = None
        if a is not None and b is not None:
            lora_input = x if dropped is None else dropped
            # `[rows, rank]`: the adapters' input times `a`.
            reduced = x.new_empty(len(x), a.shape[1])
            for group in groups:
                _multiply(group.view(lora_input), a[group.places].mT, group.view(reduced))
                _multiply(group.view(reduced), b[group.places].mT, group.view(out), add=True)
        ctx.groups, ctx.decode, ctx.shape, ctx.has_dropout = groups, decode, x.shape, dropped is not None
        ctx.save_for_backward(lora_input, reduced, a, b)
        return out

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        lora_input, reduced, a, b = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x = grad_a = grad_b = grad_dropped = None
        if ctx.needs_input_grad[0]:
            grad_x = grad.new_empty(ctx.shape)
            for group in ctx.groups:
                _multiply(group.view(grad), ctx.decode(group), group.view(grad_x))
        if a is not None:
            grad_a, grad_b, grad_reduced = map(torch.empty_like, (a, b, reduced))
            if ctx.has_dropout and grad_x is not None:
                grad_dropped = torch.empty_like(lora_input)
            for group in ctx.groups:
                own_grad, own_grad_reduced = group.view(grad), group.view(grad_reduced)
                _multiply(own_grad, b[group.places], own_grad_reduced)
                _multiply(own_grad.mT, group.view(reduced), grad_b[group.places])
                _multiply(own_grad_reduced.mT, group.view(lora_input), grad_a[group.places])
                if grad_dropped is not None:
                    _multiply(own_grad_reduced, a[group.places], group.view(grad_dropped))
                elif grad_x is not None:
                    _multiply(own_grad_reduced, a[group.places], group.view(grad_x), add=True)
        return grad_x, None, None, None, grad_a, grad_b, grad_dropped
