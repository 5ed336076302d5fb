"""Frozen weights and their adapters, applied to one input. The backward pass decodes the weights again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from shardtune.kernels import eight_bit
from shardtune.kernels.activation import Activation, gated, gated_backward_
from shardtune.kernels.cpu import TILE_BYTES, prefers_onednn
from shardtune.kernels.custom_ops import first_derivative_only, outside_autocast_and_compile
from shardtune.kernels.low_rank import Adapters, LowRank
from shardtune.kernels.matmul import matmul
from shardtune.kernels.settings import EAGER, KernelSettings
from shardtune.kernels.tracing import peak_rounds

# The axes of a weight.
_OUTPUTS, _INPUTS = 0, 1


class Decodable(Protocol):
    """A frozen `[outputs, inputs]` matrix, such as a `FrozenWeight`."""

    @property
    def order(self) -> Tensor | None: ...

    @property
    def shape(self) -> tuple[int, int]: ...

    def split(self, axis: int, count: int) -> Sequence["Decodable"]: ...

    def decode_stored(self, dtype: torch.dtype, compiled: bool) -> Tensor: ...


@outside_autocast_and_compile
def project(
    x: Tensor,
    weights: Sequence[Decodable],
    adapters: Sequence[LowRank] = (),
    activation: Activation | None = None,
    settings: KernelSettings = EAGER,
) -> Tensor:
    """Return `x @ (weights + adapters).T`: `[tokens, inputs]` to `[tokens, the weights' outputs side by side]`.

    With `activation`, `x` is the joined output of a gate and an up projection, to be activated first. The backward
    pass overwrites it.
    """
    projection = _Projection(weights, Adapters(adapters), activation, settings)
    factors = [factor for adapter in adapters for factor in (adapter.a, adapter.b)]
    placeholder, activated, reduced = _SaveForBackward.apply(x, projection, *factors)
    return _ComputeOutput.apply(placeholder, activated, reduced, projection, factors)


@dataclass(frozen=True)
class _Projection:
    """Everything about one call of `project` but the tensors that have gradients."""

    weights: Sequence[Decodable]
    adapters: Adapters
    activation: Activation | None
    settings: KernelSettings

    @property
    def output_sizes(self) -> list[int]:
        return [weight.shape[_OUTPUTS] for weight in self.weights]

    def base_output(self, x: Tensor) -> Tensor:
        """Return `x @ weights.T`, `[tokens, outputs]`."""
        if len(self.weights) == 1:
            return self._one_output(x, self.weights[0], None)
        out = x.new_empty(len(x), sum(self.output_sizes))
        for weight, columns in zip(self.weights, out.split(self.output_sizes, dim=1), strict=True):
            self._one_output(x, weight, columns)
        return out

    def base_input_gradient(self, grad: Tensor) -> Tensor:
        """Return `grad @ weights`, `[tokens, inputs]`."""
        parts = grad.split(self.output_sizes, dim=1)
        total = self._one_input_gradient(parts[0], self.weights[0])
        for part, weight in zip(parts[1:], self.weights[1:], strict=True):
            total.add_(self._one_input_gradient(part, weight))
        return total

    def _one_output(self, x: Tensor, weight: Decodable, out: Tensor | None) -> Tensor:
        if weight.order is not None:
            x = _take_columns(x, weight.order)
        return self._multiply_in_tiles(x, weight, _OUTPUTS, out)

    def _one_input_gradient(self, grad: Tensor, weight: Decodable) -> Tensor:
        in_stored_order = self._multiply_in_tiles(grad, weight, _INPUTS, None)
        return in_stored_order if weight.order is None else _take_columns(in_stored_order, weight.order.argsort())

    def _multiply_in_tiles(self, left: Tensor, weight: Decodable, kept_axis: int, out: Tensor | None) -> Tensor:
        """Multiply `left` by `weight` over the axis that is not kept. A CPU decodes the weight a tile at a time."""
        tile_count = math.ceil(math.prod(weight.shape) * left.itemsize / TILE_BYTES)
        # An 8-bit product would round `left` again for each tile.
        if tile_count == 1 or not left.is_cpu or self.settings.matmul_dtype:
            return self._multiply(left, weight, kept_axis, out)
        if prefers_onednn(left):
            left = left.contiguous()
        if out is None:
            out = left.new_empty(len(left), weight.shape[kept_axis])
        tiles = weight.split(kept_axis, tile_count)
        outputs = out.split([tile.shape[kept_axis] for tile in tiles], dim=1)
        for tile, columns in peak_rounds(list(zip(tiles, outputs, strict=True))):
            self._multiply(left, tile, kept_axis, columns)
        return out

    def _multiply(self, left: Tensor, weight: Decodable, kept_axis: int, out: Tensor | None) -> Tensor:
        compiled, matmul_dtype = self.settings.compiled, self.settings.matmul_dtype
        decoded = weight.decode_stored(left.dtype, compiled)
        right = decoded.T if kept_axis == _OUTPUTS else decoded
        if matmul_dtype is None or not eight_bit.applies(left, right):
            return matmul(left, right, out)
        product = eight_bit.eight_bit_matmul(left, right, matmul_dtype, compiled)
        return product if out is None else out.copy_(product)


def _take_columns(matrix: Tensor, columns: Tensor) -> Tensor:
    # On a CPU, `index_select` along the last axis copies one column at a time.
    return matrix.gather(1, columns.long().expand(len(matrix), -1))


class _SaveForBackward(torch.autograd.Function):
    """The first half of `project`: it saves what the backward pass needs, and holds that pass.

    It returns an empty placeholder for the output, which `_ComputeOutput` fills. Gradient checkpointing stops its
    recomputation at a layer's last save, so saving first spares it the layer's last matmul.
    """

    @staticmethod
    def forward(ctx: Any, source: Tensor, projection: _Projection, *factors: Tensor) -> tuple[Tensor | None, ...]:
        activation = projection.activation
        x = gated(source, activation, projection.settings.compiled) if activation else source.detach()
        # `[tokens, rank]`: the input times every adapter's `a`.
        reduced = x @ projection.adapters.stacked_a(factors, x.dtype).T if factors else None
        ctx.projection = projection
        ctx.save_for_backward(source if factors or activation else None, reduced, *factors)
        ctx.mark_non_differentiable(*([x] if reduced is None else [x, reduced]))
        ctx.set_materialize_grads(False)
        placeholder = x.new_empty_strided((len(x), sum(projection.output_sizes)), (0, 0))
        return placeholder, x, reduced

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        source, reduced, *factors = ctx.saved_tensors
        projection, grad = ctx.projection, grad.contiguous()
        adapters, activation, compiled = projection.adapters, projection.activation, projection.settings.compiled
        if factors:
            grad_reduced = adapters.reduced_gradient(grad, factors)

        grad_source, x = None, source
        if ctx.needs_input_grad[0]:
            grad_source = projection.base_input_gradient(grad)
            if factors:
                grad_source.addmm_(grad_reduced, adapters.stacked_a(factors, grad.dtype))
            if activation:
                # A retained graph will read `source` again, so it must not be overwritten.
                is_retained = torch._C._autograd._get_current_graph_task_keep_graph()
                gate_up = source.clone() if is_retained else source.detach()
                grad_source, x = gated_backward_(grad_source, gate_up, activation, compiled)
        elif activation:
            x = gated(source, activation, compiled)

        grad_factors = adapters.factor_gradients(grad, grad_reduced, x, reduced) if factors else ()
        return grad_source, None, *grad_factors


class _ComputeOutput(torch.autograd.Function):
    """The second half of `project`: it computes the output, and passes its gradient on to the placeholder."""

    @staticmethod
    def forward(
        ctx: Any, placeholder: Tensor, x: Tensor, reduced: Tensor, projection: _Projection, factors: list[Tensor]
    ) -> Tensor:
        out = projection.base_output(x)
        projection.adapters.add_updates(out, reduced, factors)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None, None
