"""The adapters of weights that read one input, applied in as few matmuls as pays."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Up to this rank in all, a product is bound by its call and by memory, so multiplying by zeros costs nothing.
_MOST_JOINED_RANK = 96


class LowRank(NamedTuple):
    """Adds `scale * b @ a` to the weight's rows from `start` on."""

    a: Tensor
    b: Tensor
    scale: float
    start: int = 0


class _Block(NamedTuple):
    """Columns of the output, and of the input's product with every adapter's `a`."""

    outputs: slice
    ranks: slice

    def inside(self, outer: "_Block") -> tuple[slice, ...]:
        return tuple(
            slice(own.start - base.start, own.stop - base.start) for own, base in zip(self, outer, strict=True)
        )


class Adapters:
    """Where each adapter lies. Its tensors come with each call, as `factors`: the first `a`, the first `b`, and on.

    The `a`s are stacked, and the `b`s of a band lie along the diagonal of one matrix.
    """

    def __init__(self, adapters: Sequence[LowRank]) -> None:
        self._scales = [adapter.scale for adapter in adapters]
        self._blocks, rank = [], 0
        for a, b, _, start in adapters:
            self._blocks.append(_Block(slice(start, start + b.shape[0]), slice(rank, rank + a.shape[0])))
            rank += a.shape[0]
        self._bands = [(block, [index]) for index, block in enumerate(self._blocks)]
        if len(adapters) > 1 and rank <= _MOST_JOINED_RANK:
            outputs = slice(self._blocks[0].outputs.start, self._blocks[-1].outputs.stop)
            self._bands = [(_Block(outputs, slice(0, rank)), list(range(len(adapters))))]

    def stacked_a(self, factors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return _joined(factors[::2]).to(dtype)

    def add_updates(self, out: Tensor, reduced: Tensor, factors: Sequence[Tensor]) -> None:
        for band, b in self._scaled_b(factors, out):
            out[:, band.outputs].addmm_(reduced[:, band.ranks], b.T)

    def reduced_gradient(self, grad: Tensor, factors: Sequence[Tensor]) -> Tensor:
        return _joined([grad[:, band.outputs] @ b for band, b in self._scaled_b(factors, grad)], axis=1)

    def factor_gradients(self, grad: Tensor, grad_reduced: Tensor, x: Tensor, reduced: Tensor) -> Iterator[Tensor]:
        grad_a = (grad_reduced.T @ x).float()
        for band, members in self._bands:
            grad_b = (grad[:, band.outputs].T @ reduced[:, band.ranks]).float()
            for index in members:
                yield grad_a[self._blocks[index].ranks]
                yield grad_b[self._blocks[index].inside(band)] * self._scales[index]

    def _scaled_b(self, factors: Sequence[Tensor], like: Tensor) -> Iterator[tuple[_Block, Tensor]]:
        for band, members in self._bands:
            shape = [part.stop - part.start for part in band]
            b = like.new_zeros(shape) if len(members) > 1 else like.new_empty(shape)
            for index in members:
                torch.mul(factors[2 * index + 1], self._scales[index], out=b[self._blocks[index].inside(band)])
            yield band, b


def _joined(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=axis)
