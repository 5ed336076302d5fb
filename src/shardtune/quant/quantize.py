"""Quantizing while loading. The codes are those of bitsandbytes without double quantization."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from shardtune.quant.weight import FrozenWeight, WeightFormat

BLOCK = 64
_FP4_MAGNITUDES = (torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12).tolist()
TABLES = {
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
    "fp4": (*_FP4_MAGNITUDES, *(-magnitude for magnitude in _FP4_MAGNITUDES)),
}
_BLOCKS_IN_CACHE = 4096
# Bins between 0 and 1, and the mark of one that holds a midpoint between two table entries.
_BINS, _UNSURE = 2**14, 255


def block_format(table: tuple[float, ...], columns: int, dtype: torch.dtype, block: int = BLOCK) -> WeightFormat:
    """Return the format of a matrix that is quantized in blocks.

    Blocks run through the flattened matrix, so a row's groups are the pieces that no block boundary cuts.
    """
    return WeightFormat(columns, dtype, bits=4, group=math.gcd(columns, block), table=table)


def quantized_format(kind: str, columns: int, dtype: torch.dtype) -> WeightFormat:
    if kind == "int8":
        return WeightFormat(columns, torch.float32, bits=8, group=columns, offset=128)
    # A block's absmax is one of its weights, so the checkpoint's own type holds it exactly.
    return block_format(TABLES[kind], columns, dtype)


def from_blocks(format: WeightFormat, codes: Tensor, absmax: Tensor, block: int, skipped: int) -> FrozenWeight:
    """Pack `[rows, columns]` codes that begin `skipped` weights into the first of the `absmax` blocks."""
    first, count = skipped // format.group, len(codes) * format.groups
    scale = absmax[:, None].expand(-1, block // format.group).flatten()[first : first + count]
    return FrozenWeight.from_codes(format, codes, scale.view(len(codes), format.groups))


def from_int8(values: Tensor, absmax: Tensor) -> FrozenWeight:
    format = quantized_format("int8", values.shape[1], torch.float32)
    return FrozenWeight.from_codes(format, values.view(torch.uint8) ^ 128, absmax.float()[:, None] / 127)


def quantize_rows(kind: str, read: Callable[[int, int], Tensor], columns: int, start: int, stop: int) -> FrozenWeight:
    """Quantize rows of a matrix as the whole would be. `read(start, stop)` gives its rows, clipped to its end."""
    if kind == "int8":
        values = read(start, stop).float()
        absmax = values.abs().amax(1)
        scaled = 127 * values / absmax.clamp(min=1e-38)[:, None]
        return from_int8(scaled.round_().to(torch.int8), absmax)
    # Widen to rows at which a block begins.
    period = BLOCK // math.gcd(columns, BLOCK)
    first = start // period * period
    values = read(first, -(-stop // period) * period).flatten()
    if padding := -len(values) % BLOCK:
        values = pad(values, (0, padding))
    codes, absmax = quantize_blocks(values.view(-1, BLOCK), kind)
    skipped = (start - first) * columns
    codes = codes.flatten()[skipped : (stop - first) * columns].view(stop - start, columns)
    return from_blocks(quantized_format(kind, columns, values.dtype), codes, absmax, BLOCK, skipped)


def quantize_blocks(blocks: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Return the nearest table entry for each weight of `[count, 64]` blocks, and each block's absmax."""
    if blocks.device.type != "cpu":
        scaled, absmax = _normalize(blocks)
        return _search(scaled, kind), absmax
    # On a CPU, a look-up by bin is far faster than a search, which only the few weights near a midpoint then need.
    codes, absmax = torch.empty(blocks.shape, dtype=torch.uint8), torch.empty(len(blocks))
    middle = torch.tensor(_BINS + 1.0)
    for start in range(0, len(blocks), _BLOCKS_IN_CACHE):
        piece = slice(start, start + _BLOCKS_IN_CACHE)
        scaled, absmax[piece] = _normalize(blocks[piece])
        if not absmax[piece].max().isfinite():
            scaled.nan_to_num_()
        bins = torch.add(middle, scaled, alpha=_BINS).long()
        found = torch.gather(_codes_by_bin(kind).expand(len(bins), -1), 1, bins, out=codes[piece]).view(-1)
        unsure = torch.from_numpy(np.flatnonzero(found.numpy() == _UNSURE))
        found[unsure] = _search(scaled.view(-1)[unsure], kind)
    return codes, absmax


def _search(scaled: Tensor, kind: str) -> Tensor:
    midpoints, ranked_codes = (tensor.to(scaled.device) for tensor in _thresholds(kind))
    return ranked_codes[torch.bucketize(scaled, midpoints, out_int32=True)]


@functools.cache
def _codes_by_bin(kind: str) -> Tensor:
    # Each bin is widened by a tenth, far more than rounding can move a weight.
    starts = torch.arange(-_BINS - 1.0, _BINS + 2.0)
    first, last = (_search((starts + offset) / _BINS, kind) for offset in (-0.1, 1.1))
    return torch.where(first == last, first, _UNSURE)


def _normalize(blocks: Tensor) -> tuple[Tensor, Tensor]:
    values = blocks.to(torch.float32, copy=True)
    absmax = values.abs().amax(1)
    return values.mul_(absmax.clamp(min=1e-38).reciprocal_()[:, None]), absmax


@functools.cache
def _thresholds(kind: str) -> tuple[Tensor, Tensor]:
    """Return the midpoints between the table's sorted entries, and those entries' codes."""
    entries, codes = torch.tensor(TABLES[kind], dtype=torch.float32).sort(stable=True)
    return (entries[:-1] + entries[1:]) / 2, codes.to(torch.uint8)
