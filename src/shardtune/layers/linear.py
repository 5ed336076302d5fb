"""The linear layer: a frozen weight with its adapter, or a trained weight."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardtune.adapters.lora import Adaptable, Lora
from shardtune.base.matrices import Matrix
from shardtune.kernels.activation import Activation
from shardtune.kernels.custom_ops import outside_autocast_and_compile
from shardtune.kernels.low_rank import LowRank
from shardtune.kernels.matmul import linear
from shardtune.kernels.projection import Decodable, project
from shardtune.kernels.settings import KernelSettings
from shardtune.layers.frozen import Frozen, Stacked
from shardtune.quant.weight import FrozenWeight

# Larger matrices keep the hardware busy one at a time, and decoding them together would only raise peak memory.
_MOST_STACKED_WEIGHTS = 2**25
_NORM_PIECE_WEIGHTS = 2**24


class Projection(nn.Module):
    """What frozen and trained linear layers have in common. Both take inputs of any shape and float type."""

    def __init__(self, matrix: Matrix, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.matrix, self.dtype = matrix, dtype
        self.in_features, self.out_features = matrix.columns, matrix.rows
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        out = self.product(x.reshape(-1, self.in_features).to(self.dtype))
        if self.bias is not None:
            out = out + self.bias.to(self.dtype)
        return out.view(*x.shape[:-1], self.out_features)

    def product(self, x: Tensor) -> Tensor:
        """Return the output without the bias: `[tokens, inputs]` to `[tokens, outputs]`."""
        raise NotImplementedError


class TrainedLinear(Projection):
    def __init__(self, matrix: Matrix, weight: nn.Parameter, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__(matrix, bias, dtype)
        self.weight = weight

    def product(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.T if self.matrix.transposed else self.weight)


class FrozenLinear(Projection, Adaptable):
    def __init__(self, base: Frozen, bias: nn.Parameter | None, dtype: torch.dtype, settings: KernelSettings) -> None:
        super().__init__(base.matrix, bias, dtype)
        self.base, self.settings = base, settings

    @property
    def weight(self) -> Tensor:
        """The base alone, as PEFT gives it, for the few families that read a layer's weight and do not call it."""
        weight = self.base.as_weight().decode(self.dtype, self.settings.compiled)
        return weight.T if self.matrix.transposed else weight

    @property
    def is_plain(self) -> bool:
        """Whether the adapter, if there is one, is simply added to the base."""
        lora = self.active_lora
        return lora is None or not (lora.is_dora or lora.drops_inputs)

    def low_rank(self, start: int = 0) -> list[LowRank]:
        """Return the adapter, if there is one, for a call in which this layer's outputs begin at column `start`."""
        lora = self.active_lora
        return [LowRank(lora.a, lora.b, lora.scale, start)] if lora else []

    def product(self, x: Tensor) -> Tensor:
        weight, lora = self.base.as_weight(), self.active_lora
        if lora is None or self.is_plain:
            return project(x, [weight], self.low_rank(), settings=self.settings)
        dropped = lora.drop(x)
        base, reduced = project(x, [weight], settings=self.settings), linear(dropped, lora.a)
        if not lora.is_dora:
            return base.addmm_(reduced, lora.b.to(x.dtype).T, alpha=lora.scale)
        # Small changes are summed apart from the base, whose rounding would swallow each of them alone.
        ratio = lora.magnitude / self._row_norms(weight, lora)
        base_of_dropped = base if dropped is x else project(dropped, [weight], settings=self.settings)
        change = base_of_dropped * (ratio - 1).to(x.dtype)
        change.addmm_(reduced, (lora.b * ratio[:, None]).to(x.dtype).T, alpha=lora.scale)
        return change.add_(base)

    @outside_autocast_and_compile
    @torch.no_grad()
    def _row_norms(self, weight: FrozenWeight, lora: Lora) -> Tensor:
        """Return the norm of each row of the adapted weight, `[outputs]`."""
        step = max(1, _NORM_PIECE_WEIGHTS // self.in_features)
        norms = []
        for start in range(0, len(weight), step):
            base = weight.rows(start, start + step).decode(compiled=self.settings.compiled)
            norms.append(torch.addmm(base, lora.b[start : start + step], lora.a, alpha=lora.scale).norm(dim=1))
        return torch.cat(norms)


def can_fuse(layers: Sequence[nn.Module]) -> bool:
    """Return whether `layers` can run as one projection. They are then not called, so none may have a hook."""
    return all(isinstance(layer, FrozenLinear) and layer.is_plain and not _is_hooked(layer) for layer in layers)


def _is_hooked(layer: nn.Module) -> bool:
    return any((layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks))


def project_together(x: Tensor, layers: Sequence[FrozenLinear], activation: Activation | None = None) -> Tensor:
    """Return the outputs of `layers`, which `can_fuse`, side by side: `[tokens, inputs]` to `[tokens, outputs]`.

    All their adapters take one pass over `x`. `activation` is as in `project`.
    """
    weights = [layer.base.as_weight() for layer in layers]
    format, rows = weights[0].format, [len(weight) for weight in weights]
    stacks = len(weights) > 1 and format.bits and not format.reordered and all(w.format == format for w in weights)
    parts: Sequence[Decodable] = weights
    if stacks and sum(rows) * format.columns <= _MOST_STACKED_WEIGHTS:
        parts = [Stacked(weights)]
    adapters = [adapter for index, layer in enumerate(layers) for adapter in layer.low_rank(sum(rows[:index]))]
    out = project(x.to(layers[0].dtype), parts, adapters, activation, layers[0].settings)
    if any(layer.bias is not None for layer in layers):
        biases = [out.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        out.add_(torch.cat(biases).to(out.dtype))
    return out
