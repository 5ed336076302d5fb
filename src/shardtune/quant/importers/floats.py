"""Codes that are small floats, FP8 or FP4, with scales: what NVFP4, MXFP4 and every kind of FP8 have in common."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from shardtune.errors import UserError
from shardtune.quant.importers.base import ceil_div, group_width, read_block_scales
from shardtune.quant.lazy import LazyMatrix, LazyTensor
from shardtune.quant.weight import FrozenWeight, WeightFormat

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1 = (*_MAGNITUDES, *(-value for value in _MAGNITUDES))
# A byte `e` that stands for `2^(e - 127)`.
EXPONENT = torch.float8_e8m0fnu
# Each of these holds two FP4 codes, the earlier in its low half.
PAIRS = (torch.uint8, torch.int8)


def fp8_format(columns: int, group: int | None, scale_dtype: torch.dtype = torch.float32) -> WeightFormat:
    return WeightFormat(columns, scale_dtype, 8, group_width(group, columns), table="e4m3")


def mxfp4_format(columns: int) -> WeightFormat:
    return WeightFormat(columns, EXPONENT, 4, 32, table=_E2M1)


def nvfp4_format(columns: int, group: int = 16) -> WeightFormat:
    return WeightFormat(columns, torch.float8_e4m3fn, 4, group, table=_E2M1, has_row_scale=True)


def float_matrix(
    name: str,
    codes: LazyTensor,
    scales: LazyTensor,
    block: tuple[int, int] | None = None,
    tensor_scale: LazyTensor | None = None,
) -> LazyMatrix:
    """Return the matrix of `codes`, `[outputs, inputs]` or `[experts, outputs, inputs]`, with inputs halved for FP4.

    `scales` has one entry for each `block` of outputs by inputs, or else for each row, matrix or whole stack. FP4
    needs no `block`. `tensor_scale` multiplies all the scales of a matrix.
    """
    if codes.dtype not in (torch.float8_e4m3fn, *PAIRS) or len(codes.shape) not in (2, 3):
        raise UserError(f"{name} is {codes.dtype} of shape {list(codes.shape)}, which is no matrix in FP8 or FP4")
    is_fp4 = codes.dtype in PAIRS
    codes = codes if len(codes.shape) == 3 else codes[None]
    experts, rows, width = codes.shape
    columns = 2 * width if is_fp4 else width
    if is_fp4:
        block = (1, 16) if scales.shape[-1:] == (columns // 16,) else (1, 32)
    scales, block_rows, group = _by_block(name, scales, (experts, rows, columns), block, is_fp4)
    scale_dtype = EXPONENT if scales.dtype == torch.uint8 else scales.dtype
    format = replace(mxfp4_format(columns), group=group) if is_fp4 else fp8_format(columns, group)
    format = replace(format, dtype=scale_dtype, has_row_scale=tensor_scale is not None)
    if tensor_scale and tensor_scale.meta.numel() not in (1, experts):
        raise UserError(f"{name} has {tensor_scale.meta.numel()} tensor scales, where its format needs one")

    def read_expert(expert: int, start: int, stop: int) -> FrozenWeight:
        data = codes[expert, start:stop].read().view(torch.uint8)
        scale = read_block_scales(scales[expert], block_rows, start, stop).view(scale_dtype)
        row_scale = tensor_scale.read().flatten().expand(experts)[expert] if tensor_scale else None
        return FrozenWeight.from_codes(format, _split_pairs(data) if is_fp4 else data, scale, row_scale=row_scale)

    def read_rows(start: int, stop: int) -> FrozenWeight:
        return FrozenWeight.concatenate(
            [
                read_expert(expert, max(start - expert * rows, 0), min(stop - expert * rows, rows))
                for expert in range(start // rows, ceil_div(stop, rows))
            ]
        )

    return LazyMatrix(experts * rows, format, read_rows)


def _by_block(
    name: str, scales: LazyTensor, shape: tuple[int, int, int], block: tuple[int, int] | None, needs_block: bool
) -> tuple[LazyTensor, int, int]:
    """Return `scales` as `[experts, blocks of rows, groups]`, and the rows and the columns that share each."""
    experts, rows, columns = shape
    blocks = [block] if block else []
    if not needs_block:
        blocks += [(1, columns), (rows, columns)]
    found = [size for size in scales.shape if size != 1]
    for block_rows, group in blocks:
        grid = (experts, ceil_div(rows, block_rows), ceil_div(columns, group))
        if found == [size for size in grid if size != 1]:
            return scales.view(*grid), block_rows, group_width(group, columns)
    if math.prod(scales.shape) == 1 and not needs_block:
        return replace(scales, meta=scales.meta.view(1, 1, 1).expand(experts, 1, 1)), rows, columns
    raise UserError(
        f"the scales of {name} have shape {list(scales.shape)}, which does not fit {rows} x {columns} weights"
    )


def _split_pairs(data: Tensor) -> Tensor:
    return torch.stack((data & 15, data >> 4), dim=-1).flatten(1)
