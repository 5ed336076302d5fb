"""Which tokens of a pack attend to which."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from shardtune.kernels.custom_ops import first_derivative_only, outside_autocast_and_compile
from shardtune.kernels.tracing import peak_rounds

T = TypeVar("T")

# How much of a gradient is widened to fp32 at a time.
_WIDENED_ELEMENTS = 2**23


class Tiles(NamedTuple):
    """Equal-sized blocks of the attention matrix. A short block repeats its last query."""

    # `[tiles, queries]`: the query's row in the pack, and the column of its own key.
    queries: Tensor
    diagonal: Tensor
    # `[tiles, queries]`: the row to write, which for a repeated query is a spare one past the pack's end.
    targets: Tensor
    # `[tiles]`: where each block's keys start in `Segments.keys`.
    first_key: Tensor
    key_count: int


def upload(values: np.ndarray | Sequence[int], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copy integers to the device without waiting for it."""
    host = torch.as_tensor(values, dtype=dtype)
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


class _RepeatRows(torch.autograd.Function):
    """`index_select` of rows, whose own gradient would add the repeats in 16 bits: 1.6% off at 256 of them."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows, tensor.shape
        return tensor.index_select(0, rows)

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        step = max(1, _WIDENED_ELEMENTS // ctx.shape[1:].numel())
        for rows, piece in zip(ctx.rows.split(step), grad.split(step), strict=True):
            total.index_add_(0, rows, piece.float())
        return total.to(grad.dtype), None


class Segments:
    """Where each sequence lies in a pack: flash attention's `cu_seqlens`, widened for shared prefixes.

    A pack is a run of segments, each the end of one sequence.

    A segment's path lists the pack's rows of that whole sequence: the prefix that it shares with earlier segments,
    then its own rows. Each of its tokens sees the path up to itself.
    """

    def __init__(self, paths: Sequence[np.ndarray], query_counts: Sequence[int], device: torch.device) -> None:
        self.paths, self.query_counts = list(paths), list(query_counts)
        self.key_counts = [len(path) for path in paths]
        self.device = device
        self.shares_prefixes = self.query_counts != self.key_counts
        self.keys = upload(np.concatenate(paths), device)
        self._derived: dict[Hashable, Any] = {}

    def derived(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """Return `function(self, *arguments)`, which is computed once for all the layers that the pack goes through."""
        if (function, arguments) not in self._derived:
            self._derived[function, arguments] = function(self, *arguments)
        return self._derived[function, arguments]

    @cached_property
    def query_offsets(self) -> Tensor:
        return upload(np.cumsum([0, *self.query_counts]), self.device, torch.int32)

    @cached_property
    def key_offsets(self) -> Tensor:
        return upload(np.cumsum([0, *self.key_counts]), self.device, torch.int32)

    @outside_autocast_and_compile
    def along_paths(self, tensor: Tensor) -> Tensor:
        """Return each path's rows of a `[tokens, ...]` tensor, path after path, which repeats a shared prefix."""
        return _RepeatRows.apply(tensor, self.keys) if self.shares_prefixes else tensor

    def tiles(self, window: int | None, most_scores: int) -> list[Tiles]:
        """Cover the visible part of the attention matrix, with about `most_scores` entries in each group of blocks."""
        return self.derived(Segments._grouped_blocks, window, most_scores)

    def _grouped_blocks(self, window: int | None, most_scores: int) -> list[Tiles]:
        groups = [
            (blocks[start : start + step], height, width)
            for (height, width), blocks in self._blocks(window).items()
            for step in [max(1, most_scores // (height * width))]
            for start in range(0, len(blocks), step)
        ]
        largest = peak_rounds(groups, size=lambda group: len(group[0]) * group[1] * group[2])
        return [self._group(np.array(blocks), height, width) for blocks, height, width in largest]

    def _blocks(self, window: int | None) -> dict[tuple[int, int], list[tuple[int, int, int, int]]]:
        """Return the visible blocks by height and width.

        Sizes are rounded so that blocks batch together, and so that few matmul shapes are ever set up.
        """
        blocks = defaultdict(list)
        first_row = first_key = 0
        for query_count, key_count in zip(self.query_counts, self.key_counts, strict=True):
            side = 64 if key_count <= 512 else 128
            for start in range(0, query_count, side):
                count = min(side, query_count - start)
                position = key_count - query_count + start
                unseen = 0 if window is None else max(0, position - window + 1)
                width = -(-(position + count - unseen) // side) * side
                height = side if count > side // 2 else side // 2
                blocks[height, width].append((first_row + start, count, position - unseen, first_key + unseen))
            first_row += query_count
            first_key += key_count
        return blocks

    def _group(self, blocks: np.ndarray, height: int, width: int) -> Tiles:
        first_row, count, diagonal, first_key = blocks.T[:, :, None]
        steps = np.minimum(np.arange(height), count - 1)
        targets = np.where(np.arange(height) < count, first_row + steps, sum(self.query_counts))
        return Tiles(
            upload(first_row + steps, self.device),
            upload(diagonal + steps, self.device, torch.float32),
            upload(targets, self.device),
            upload(first_key[:, 0], self.device),
            width,
        )
