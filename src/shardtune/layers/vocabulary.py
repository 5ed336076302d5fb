"""What the embedding and the head have in common: slabs of tokens, so that neither is ever gathered whole."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardtune.adapters.lora import Adaptable
from shardtune.base.matrices import Matrix
from shardtune.base.skeleton import meta_parameter
from shardtune.kernels.settings import KernelSettings
from shardtune.layers.frozen import Frozen
from shardtune.quant.weight import WeightFormat

# Checkpoints store trained slabs by name, so these are part of their format.
SLAB_WEIGHTS = 2**25
_SLAB_ROW_STEP = 64


class Slab(nn.Module):
    """Rows `[start, start + rows)` of the vocabulary: frozen in `base`, or else trained in `weight`."""

    def __init__(self, matrix: Matrix, format: WeightFormat | None, start: int, rows: int) -> None:
        super().__init__()
        self.matrix, self.start, self.rows = matrix, start, rows
        self.base = Frozen(matrix, format, start, rows) if format else None
        self.weight = None if format else meta_parameter(rows, matrix.columns)

    def forward(self, use: Callable[["Slab", Any], Any], argument: Any) -> Any:
        """Return `use(self, argument)`. FSDP2 gathers the rows for the length of this call, and at no other time."""
        return use(self, argument)


def cut_into_slabs(matrix: Matrix, format: WeightFormat | None, tokens: int) -> nn.ModuleList:
    """Return slabs of about equal size for `tokens` rows, frozen in `format` or else trained."""
    count = math.ceil(tokens * matrix.columns / SLAB_WEIGHTS)
    rows = math.ceil(tokens / (count * _SLAB_ROW_STEP)) * _SLAB_ROW_STEP
    return nn.ModuleList(Slab(matrix, format, start, min(rows, tokens - start)) for start in range(0, tokens, rows))


class Vocabulary(Adaptable):
    """A `[tokens, width]` matrix in slabs. Single rows of a frozen one can be trained, as `token_rows`."""

    width: int
    # A list of `Slab`s.
    slabs: Any
    token_ids: Tensor
    _on_device: Tensor

    def __init__(self, slabs: nn.ModuleList, dtype: torch.dtype, settings: KernelSettings) -> None:
        super().__init__()
        self.slabs, self.dtype, self.settings = slabs, dtype, settings
        self.tokens, self.width = sum(slab.rows for slab in self.slabs), self.slabs[0].matrix.columns
        self.token_rows: nn.Parameter | None = None
        # An empty tensor that tells the device: buffers stay there when the slabs are offloaded.
        self.register_buffer("_on_device", torch.empty(0, device="cpu"), persistent=False)

    def train_tokens(self, ids: list[int], rows: nn.Parameter | None = None) -> None:
        """Replace these tokens' frozen rows by trained ones: new ones, or the `rows` of a tied module."""
        self.token_list = ids
        self.token_rows = meta_parameter(len(ids), self.width) if rows is None else rows
        self.register_buffer("token_ids", torch.tensor(ids, device="cpu"), persistent=False)

    @property
    def weight(self) -> Tensor:
        """The right shape, dtype and device for the models that ask, and NaN for any that would use the values."""
        return self._on_device.new_full((), torch.nan, dtype=self.dtype).expand(self.tokens, self.width)
