"""The linear layer: a frozen weight with its adapter, or a trained weight."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from shardtune.adapters.tuning import Tuning
from shardtune.base.matrices import Matrix
from shardtune.kernels.activation import Activation
from shardtune.kernels.custom_ops import outside_autocast_and_compile
from shardtune.kernels.low_rank import LowRank
from shardtune.kernels.matmul import linear
from shardtune.kernels.projection import Decodable, project
from shardtune.layers.frozen import Frozen, Stacked, meta_parameter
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
        raise NotImplementedError


class TrainedLinear(Projection):
    def __init__(self, matrix: Matrix, weight: nn.Parameter, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__(matrix, bias, dtype)
        self.weight = weight

    def product(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.T if self.matrix.transposed else self.weight)


class FrozenLinear(Projection):
    def __init__(self, base: Frozen, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__(base.matrix, bias, dtype)
        self.base = base
        self.lora_A: nn.Parameter | None = None
        self.lora_magnitude_vector: nn.Parameter | None = None
        self.lora_dropout = 0.0

    def add_adapter(self, tuning: Tuning, path: str) -> None:
        rank = tuning.rank(path)
        self.lora_A, self.lora_B = meta_parameter(rank, self.in_features), meta_parameter(self.out_features, rank)
        self.scale, self.lora_dropout = tuning.scale(path), tuning.lora_dropout
        if tuning.use_dora:
            self.lora_magnitude_vector = meta_parameter(self.out_features)

    @property
    def weight(self) -> Tensor:
        """The base alone, as PEFT gives it, for the few families that read a layer's weight and do not call it."""
        weight = self.base.as_weight().decode(self.dtype)
        return weight.T if self.matrix.transposed else weight

    @property
    def is_plain(self) -> bool:
        """Whether the adapter, if there is one, is simply added to the base."""
        return self.lora_magnitude_vector is None and not (self.lora_dropout and self.training)

    def low_rank(self, start: int = 0) -> list[LowRank]:
        return [] if self.lora_A is None else [LowRank(self.lora_A, self.lora_B, self.scale, start)]

    def product(self, x: Tensor) -> Tensor:
        weight, narrow = self.base.as_weight(), self.base.matmul_dtype
        if self.is_plain:
            return project(x, [weight], self.low_rank(), narrow=narrow)
        assert self.lora_A is not None
        dropped = dropout(x, self.lora_dropout) if self.lora_dropout and self.training else x
        base, reduced = project(x, [weight], narrow=narrow), linear(dropped, self.lora_A)
        if self.lora_magnitude_vector is None:
            return base.addmm_(reduced, self.lora_B.to(x.dtype).T, alpha=self.scale)
        # Small changes are summed apart from the base, whose rounding would swallow each of them alone.
        ratio = self.lora_magnitude_vector / self._row_norms(weight)
        change = (base if dropped is x else project(dropped, [weight], narrow=narrow)) * (ratio - 1).to(x.dtype)
        change.addmm_(reduced, (self.lora_B * ratio[:, None]).to(x.dtype).T, alpha=self.scale)
        return change.add_(base)

    @outside_autocast_and_compile
    @torch.no_grad()
    def _row_norms(self, weight: FrozenWeight) -> Tensor:
        assert self.lora_A is not None
        step = max(1, _NORM_PIECE_WEIGHTS // self.in_features)
        norms = []
        for start in range(0, len(weight), step):
            base, b = weight.rows(start, start + step).decode(), self.lora_B[start : start + step]
            norms.append(torch.addmm(base, b, self.lora_A, alpha=self.scale).norm(dim=1))
        return torch.cat(norms)


def can_fuse(layers: Sequence[nn.Module]) -> bool:
    """Fused layers are not called, so a hook on one of them would not run."""
    return all(isinstance(layer, FrozenLinear) and layer.is_plain and not _is_hooked(layer) for layer in layers)


def _is_hooked(layer: nn.Module) -> bool:
    return any((layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks))


def project_together(x: Tensor, layers: Sequence[FrozenLinear], activation: Activation | None = None) -> Tensor:
    """The joined outputs of layers that read the same matrix `x`, with one pass over it for all their adapters."""
    if not can_fuse(layers):
        assert activation is None
        return torch.cat([layer(x) for layer in layers], dim=1)
    weights = [layer.base.as_weight() for layer in layers]
    format, rows = weights[0].format, [len(weight) for weight in weights]
    stacks = len(weights) > 1 and format.bits and not format.reordered and all(w.format == format for w in weights)
    parts: Sequence[Decodable] = weights
    if stacks and sum(rows) * format.columns <= _MOST_STACKED_WEIGHTS:
        parts = [Stacked(weights)]
    adapters = [adapter for index, layer in enumerate(layers) for adapter in layer.low_rank(sum(rows[:index]))]
    out = project(x.to(layers[0].dtype), parts, adapters, activation, layers[0].base.matmul_dtype)
    if any(layer.bias is not None for layer in layers):
        biases = [out.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        out.add_(torch.cat(biases).to(out.dtype))
    return out
