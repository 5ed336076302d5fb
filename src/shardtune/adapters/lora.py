"""The LoRA adapter, for every kind of layer."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from shardtune.adapters.names import EMBEDDING_A, EMBEDDING_B, LORA_A, LORA_B, MAGNITUDE
from shardtune.adapters.tuning import Tuning
from shardtune.base.skeleton import meta_parameter


class Lora:
    """Adds `scale * b @ a` to a layer's frozen weight. `a` is `[rank, inputs]` and `b` is `[outputs, rank]`.

    Fused experts have one adapter each, so both factors have `experts * rank` in place of `rank`. The parameters are
    registered on the layer itself, since checkpoints know them as `q_proj.lora_A` and so on.
    """

    def __init__(
        self,
        layer: nn.Module,
        tuning: Tuning,
        path: str,
        inputs: int,
        outputs: int,
        experts: int = 1,
        is_embedding: bool = False,
    ) -> None:
        self.rank, self.scale = tuning.rank(path), tuning.scale(path)
        # As in PEFT, an embedding's adapter has no dropout.
        self.dropout = 0.0 if is_embedding else tuning.lora_dropout
        self.is_dora = tuning.use_dora
        self.enabled = True
        self._layer = layer
        self._a_name, self._b_name = (EMBEDDING_A, EMBEDDING_B) if is_embedding else (LORA_A, LORA_B)
        layer.register_parameter(self._a_name, meta_parameter(experts * self.rank, inputs))
        layer.register_parameter(self._b_name, meta_parameter(outputs, experts * self.rank))
        if self.is_dora:
            layer.register_parameter(MAGNITUDE, meta_parameter(outputs))

    # FSDP2 swaps a layer's parameters as it gathers them, so they are looked up on each use.
    @property
    def a(self) -> Tensor:
        return getattr(self._layer, self._a_name)

    @property
    def b(self) -> Tensor:
        return getattr(self._layer, self._b_name)

    @property
    def magnitude(self) -> Tensor:
        """DoRA's norm of each output row, `[outputs]`."""
        return getattr(self._layer, MAGNITUDE)

    @property
    def drops_inputs(self) -> bool:
        return bool(self.dropout) and self._layer.training

    def drop(self, x: Tensor) -> Tensor:
        """Return the adapter's input: `x` after dropout, or `x` itself if there is none."""
        return dropout(x, self.dropout) if self.drops_inputs else x


class Adaptable(nn.Module):
    """A layer that can have a LoRA adapter."""

    lora: Lora | None = None

    @property
    def active_lora(self) -> Lora | None:
        """The adapter, unless there is none or it is switched off."""
        return self.lora if self.lora and self.lora.enabled else None


@contextmanager
def lora_disabled(model: nn.Module) -> Iterator[None]:
    """Switch every LoRA adapter off. Token rows and modules that are trained whole stay as they are."""
    adapters = [layer.lora for layer in model.modules() if isinstance(layer, Adaptable) and layer.lora]
    were_enabled = [lora.enabled for lora in adapters]
    for lora in adapters:
        lora.enabled = False
    try:
        yield
    finally:
        for lora, was_enabled in zip(adapters, were_enabled, strict=True):
            lora.enabled = was_enabled


def initial_factor(attribute: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Return a new factor as PEFT draws it. One of the two is zero, so the model starts as its base."""
    if attribute == LORA_A:
        bound = shape[1] ** -0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)
    if attribute == EMBEDDING_B:
        return torch.randn(shape, generator=generator)
    return torch.zeros(shape)


def factors_by_expert(a: Tensor, b: Tensor, experts: int, is_swapped: bool) -> tuple[Tensor, Tensor]:
    """Return views of the factors as `[experts, rank, inputs]` and `[experts, outputs, rank]`.

    In PEFT's layout, expert `e` has `a[e * rank : (e + 1) * rank]` and `b[:, e::experts]`. With `is_swapped`,
    `b @ a` is the transpose of the update.
    """
    a, b = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)
    return (b.mT, a.mT) if is_swapped else (a, b)
