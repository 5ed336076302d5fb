"""Tokens laid out by expert, and their products with the experts' matrices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from shardtune.kernels.attention.segments import upload
from shardtune.kernels.custom_ops import first_derivative_only, outside_autocast_and_compile
from shardtune.kernels.matmul import matmul

# An expert's tokens are padded to a multiple of this, so that few matmul shapes are ever set up.
_ROW_STEP = 16
# An expert with a smaller share of the first one's tokens starts a new batch.
_LEAST_FILL = 0.75


class Batch(NamedTuple):
    """Experts that get the same number of rows, and so are multiplied in one call."""

    experts: list[int]
    # Their places in `Routing.experts`, and their rows.
    places: slice
    rows: slice

    def view(self, tensor: Tensor) -> Tensor:
        return tensor[self.rows].view(len(self.experts), -1, tensor.shape[1])


class Routing:
    """Each expert that has tokens gets a run of rows, the busiest first. Spare rows repeat its last token."""

    def __init__(self, chosen: Tensor, experts: int, most_in_batch: int) -> None:
        device, slots = chosen.device, chosen.numel()
        # The layer's one wait for the device. A simulation has no values, and deals the tokens evenly.
        owners = np.arange(slots) % experts if is_fake(chosen) else chosen.flatten().cpu().numpy()
        counts = np.bincount(owners, minlength=experts)
        used = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        padded = -(-counts[used] // _ROW_STEP) * _ROW_STEP
        self.batches: list[Batch] = []
        start = row = 0
        while start < len(used):
            height = int(padded[start])
            stop = start + int(np.count_nonzero(padded[start : start + most_in_batch] >= _LEAST_FILL * height))
            padded[start:stop] = height
            end = row + (stop - start) * height
            self.batches.append(Batch(used[start:stop].tolist(), slice(start, stop), slice(row, end)))
            start, row = stop, end

        row_owners = used.repeat(padded)
        within = np.arange(row) - (padded.cumsum() - padded).repeat(padded)
        first_slots = (counts.cumsum() - counts)[row_owners]
        row_slots = np.argsort(owners, kind="stable")[first_slots + np.minimum(within, counts[row_owners] - 1)]
        real_rows = np.flatnonzero(within < counts[row_owners])
        slot_rows = np.empty(slots, np.int64)
        slot_rows[row_slots[real_rows]] = real_rows
        self.experts, self.row_owners = upload(used, device), upload(row_owners, device)
        # A slot is one of a token's choices.
        self.row_slots, self.slot_rows = upload(row_slots, device), upload(slot_rows, device).view(chosen.shape)

    @outside_autocast_and_compile
    def spread(self, tokens: Tensor) -> Tensor:
        """`[tokens, width]` to `[rows, width]`."""
        return _Spread.apply(tokens, self)

    def collect(self, rows: Tensor) -> Tensor:
        """`[rows, width]` to `[tokens, choices, width]`. Spare rows are left out, and so get no gradient."""
        return rows.index_select(0, self.slot_rows.flatten()).view(*self.slot_rows.shape, -1)


class _Spread(torch.autograd.Function):
    """The gradient of `index_select` would add a token's rows in 16 bits, and on a GPU in no fixed order."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, routing: Routing) -> Tensor:
        ctx.routing = routing
        return tokens.index_select(0, routing.row_slots // routing.slot_rows.shape[1])

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.routing.collect(grad).sum(dim=1), None


Matrices = Callable[[Batch], Tensor]


def _multiply(left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> None:
    if add:
        out.baddbmm_(left, right)
    elif len(left) == 1:
        matmul(left[0], right[0], out[0])
    else:
        torch.bmm(left, right, out=out)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, batches: list[Batch], frozen: Matrices, width: int, *adapter: Tensor | None
    ) -> Tensor:
        a, b, dropped = adapter
        out, reduced = x.new_empty(len(x), width), None
        for batch in batches:
            _multiply(batch.view(x), frozen(batch).mT, batch.view(out))
        source = x if dropped is None else dropped
        if a is not None and b is not None:
            reduced = x.new_empty(len(x), a.shape[1])
            for batch in batches:
                _multiply(batch.view(source), a[batch.places].mT, batch.view(reduced))
                _multiply(batch.view(reduced), b[batch.places].mT, batch.view(out), add=True)
        ctx.batches, ctx.frozen, ctx.shape, ctx.has_dropout = batches, frozen, x.shape, dropped is not None
        ctx.save_for_backward(None if a is None else source, reduced, a, b)
        return out

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        source, reduced, a, b = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x = grad_a = grad_b = grad_dropped = None
        if ctx.needs_input_grad[0]:
            grad_x = grad.new_empty(ctx.shape)
            for batch in ctx.batches:
                _multiply(batch.view(grad), ctx.frozen(batch), batch.view(grad_x))
        if a is not None:
            grad_a, grad_b, grad_reduced = map(torch.empty_like, (a, b, reduced))
            grad_dropped = torch.empty_like(source) if ctx.has_dropout and grad_x is not None else None
            grad_source = grad_x if grad_dropped is None else grad_dropped
            for batch in ctx.batches:
                own, own_reduced = batch.view(grad), batch.view(grad_reduced)
                _multiply(own, b[batch.places], own_reduced)
                _multiply(own.mT, batch.view(reduced), grad_b[batch.places])
                _multiply(own_reduced.mT, batch.view(source), grad_a[batch.places])
                if grad_source is not None:
                    _multiply(own_reduced, a[batch.places], batch.view(grad_source), add=grad_dropped is None)
        return grad_x, None, None, None, grad_a, grad_b, grad_dropped


@outside_autocast_and_compile
def routed_product(
    x: Tensor,
    routing: Routing,
    frozen: Matrices,
    width: int,
    a: Tensor | None = None,
    b: Tensor | None = None,
    dropped: Tensor | None = None,
) -> Tensor:
    """Each row of `x` times its expert's `(frozen + b @ a).T`. The backward pass calls `frozen` again.

    `a` and `b` hold the factors of `routing.experts`. They read `dropped` in place of `x`, if it is given.
    """
    return _Product.apply(x.contiguous(), routing.batches, frozen, width, a, b, dropped)
