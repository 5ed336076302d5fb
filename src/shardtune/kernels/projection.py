"""Frozen weights and their adapters, applied to one input. The backward pass decodes the weights again."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from shardtune.kernels import eight_bit
from shardtune.kernels.activation import Activation, gated, gated_backward_
from shardtune.kernels.custom_ops import first_derivative_only, outside_autocast_and_compile
from shardtune.kernels.low_rank import Adapters, LowRank
from shardtune.kernels.matmul import matmul, prefers_onednn

# A CPU decodes this much of a weight at a time, so that it stays in the cache and reuses the last tile's pages.
CPU_TILE_BYTES = 2**23


class Decodable(Protocol):
    @property
    def order(self) -> Tensor | None: ...

    @property
    def shape(self) -> tuple[int, int]: ...

    def split(self, axis: int, count: int) -> Sequence["Decodable"]: ...

    def decode_stored(self, dtype: torch.dtype) -> Tensor: ...


def _base_matmul(left: Tensor, right: Tensor, narrow: torch.dtype | None, out: Tensor | None = None) -> Tensor:
    if narrow is None or not eight_bit.applies(left, right):
        return matmul(left, right, out)
    product = eight_bit.eight_bit_matmul(left, right, narrow)
    return product if out is None else out.copy_(product)


def _times_weight(
    left: Tensor, weight: Decodable, kept_axis: int, narrow: torch.dtype | None, out: Tensor | None = None
) -> Tensor:
    """The product over the weight's other axis."""

    def product(tile: Decodable, out: Tensor | None) -> Tensor:
        decoded = tile.decode_stored(left.dtype)
        return _base_matmul(left, decoded if kept_axis else decoded.T, narrow, out)

    count = -(-math.prod(weight.shape) * left.itemsize // CPU_TILE_BYTES)
    # An 8-bit product would round `left` again for each tile.
    if count == 1 or not left.is_cpu or narrow:
        return product(weight, out)
    if prefers_onednn(left):
        left = left.contiguous()
    if out is None:
        out = left.new_empty(len(left), weight.shape[kept_axis])
    tiles = weight.split(kept_axis, count)
    for tile, columns in zip(tiles, out.split([tile.shape[kept_axis] for tile in tiles], dim=1), strict=True):
        product(tile, columns)
    return out


@dataclass(frozen=True)
class _Layer:
    weights: Sequence[Decodable]
    adapters: Adapters
    activation: Activation | None
    narrow: torch.dtype | None

    @property
    def sizes(self) -> list[int]:
        return [weight.shape[0] for weight in self.weights]

    def times_base(self, x: Tensor) -> Tensor:
        def product(weight: Decodable, out: Tensor | None) -> Tensor:
            ordered = x if weight.order is None else _take_columns(x, weight.order)
            return _times_weight(ordered, weight, 0, self.narrow, out)

        if len(self.weights) == 1:
            return product(self.weights[0], None)
        out = x.new_empty(len(x), sum(self.sizes))
        for weight, columns in zip(self.weights, out.split(self.sizes, dim=1), strict=True):
            product(weight, columns)
        return out

    def times_base_transposed(self, grad: Tensor) -> Tensor:
        def product(weight: Decodable, columns: Tensor) -> Tensor:
            ordered = _times_weight(columns, weight, 1, self.narrow)
            return ordered if weight.order is None else _take_columns(ordered, weight.order.argsort())

        return functools.reduce(Tensor.add_, map(product, self.weights, grad.split(self.sizes, dim=1)))


def _take_columns(matrix: Tensor, columns: Tensor) -> Tensor:
    # On a CPU, `index_select` along the last axis copies one column at a time.
    return matrix.gather(1, columns.long().expand(len(matrix), -1))


class _Gradients(torch.autograd.Function):
    """Saves what the backward pass needs and returns a stand-in for the output, which `_Output` then computes.

    Recomputation stops at a layer's last save, so saving first spares it the layer's last matmul.
    """

    @staticmethod
    def forward(ctx: Any, source: Tensor, layer: _Layer, *factors: Tensor) -> tuple[Tensor | None, ...]:
        x = gated(source, layer.activation) if layer.activation else source.detach()
        reduced = x @ layer.adapters.stacked_a(factors, x.dtype).T if factors else None
        ctx.layer = layer
        ctx.save_for_backward(source if factors or layer.activation else None, reduced, *factors)
        ctx.mark_non_differentiable(*([x] if reduced is None else [x, reduced]))
        ctx.set_materialize_grads(False)
        return x.new_empty_strided((len(x), sum(layer.sizes)), (0, 0)), x, reduced

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        source, reduced, *factors = ctx.saved_tensors
        layer, grad = ctx.layer, grad.contiguous()
        if factors:
            grad_reduced = layer.adapters.reduced_gradient(grad, factors)

        grad_source, x = None, source
        if ctx.needs_input_grad[0]:
            grad_source = layer.times_base_transposed(grad)
            if factors:
                grad_source.addmm_(grad_reduced, layer.adapters.stacked_a(factors, grad.dtype))
            if layer.activation:
                # A retained graph will read `source` again.
                spare = source.clone() if torch._C._autograd._get_current_graph_task_keep_graph() else source.detach()
                grad_source, x = gated_backward_(grad_source, spare, layer.activation)
        elif layer.activation:
            x = gated(source, layer.activation)

        grad_factors = layer.adapters.factor_gradients(grad, grad_reduced, x, reduced) if factors else ()
        return grad_source, None, *grad_factors


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, x: Tensor, reduced: Tensor, layer: _Layer, factors: list[Tensor]) -> Tensor:
        out = layer.times_base(x)
        layer.adapters.add_updates(out, reduced, factors)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None, None


@outside_autocast_and_compile
def project(
    x: Tensor,
    weights: Sequence[Decodable],
    adapters: Sequence[LowRank] = (),
    activation: Activation | None = None,
    narrow: torch.dtype | None = None,
) -> Tensor:
    """`x @ (weights + adapters).T`, with the weights' rows one after another.

    With `activation`, `x` is the joined output of a gate and an up projection, to be activated first. The backward
    pass overwrites it. `narrow` is an 8-bit type in which to multiply by the weights.
    """
    layer = _Layer(weights, Adapters(adapters), activation, narrow)
    factors = [factor for adapter in adapters for factor in (adapter.a, adapter.b)]
    return _Output.apply(*_Gradients.apply(x, layer, *factors), layer, factors)
