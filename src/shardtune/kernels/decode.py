"""Codes to weights, a group to a row: `scale * (table[code] - zero)`.

A group's codes are stored in planes. At 4 bits, the low halves of its bytes hold the first half of the group and the
high halves hold the second, so decoding reads and writes consecutive memory. A width that does not divide a byte is
a sum of widths that do: 3 bits are stored as 2 and 1.
"""

import functools
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor

from shardtune.kernels.compiled import Kernel, row_chunks

Table = tuple[float, ...] | Literal["integer", "e4m3"]
# Of 32 bits, in an AVX-512 vector.
_LANES = 16


def _widths(bits: int) -> list[int]:
    return [width for width in (8, 4, 2, 1) if bits & width]


def codes_per_byte(bits: int) -> int:
    """Return the number that a group's size must be a multiple of."""
    return 8 // _widths(bits)[-1]


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 `[groups, size]` to uint8 `[groups, size * bits / 8]`."""
    parts, low_bit = [], 0
    for width in _widths(bits):
        planes = ((codes >> low_bit) & (2**width - 1)).chunk(8 // width, dim=1)
        packed = planes[0]
        for index, plane in enumerate(planes[1:], 1):
            packed = packed | (plane << index * width)
        parts.append(packed)
        low_bit += width
    return torch.cat(parts, dim=1)


def _planes(packed: Tensor, bits: int) -> list[Tensor]:
    """Return a group's codes, in consecutive runs."""
    if 8 % bits == 0:
        return [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    count = codes_per_byte(bits)
    run = packed.shape[1] * 8 // bits // count
    planes: list[Tensor] = []
    low_bit = 0
    for width in _widths(bits):
        start = run * count * low_bit // 8
        runs = packed[:, start : start + run * count * width // 8].split(run, dim=1)
        parts = [(part >> shift) & (2**width - 1) for shift in range(0, 8, width) for part in runs]
        planes = [low | (part << low_bit) for low, part in zip(planes, parts, strict=True)] if planes else parts
        low_bit += width
    return planes


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    return torch.cat(_planes(packed, bits), dim=1)


def _select(masks: list[Tensor], words: list[int]) -> Tensor | int:
    """Return the word whose index the masks spell. This compiles to vector instructions, and a look-up does not."""
    if not masks:
        return words[0]
    lower, upper = words[: len(words) // 2], words[len(words) // 2 :]
    differences = [low ^ high for low, high in zip(lower, upper, strict=True)]
    return (masks[0] & _select(masks[1:], differences)) ^ _select(masks[1:], lower)


def _e4m3(codes: Tensor) -> Tensor:
    """Return the FP8 codes' values by arithmetic, since GPUs before Ada cannot compile a conversion from FP8."""
    exponent, mantissa = ((codes >> 3) & 15).float(), (codes & 7).float()
    magnitude = (mantissa + 8 * exponent.clamp(max=1)) * torch.exp2(exponent.clamp(min=1) - 10)
    return magnitude * (1 - 2 * (codes >> 7).float())


@functools.cache
def _entries(table: Table, device: torch.device, in_pairs: bool) -> Tensor:
    """Return the table as a tensor.

    With `in_pairs`, two neighbouring codes are one 16-bit index, and their two values one 64-bit entry.
    """
    if table == "e4m3":
        values = _e4m3(torch.arange(256, device=device))
    else:
        values = torch.tensor(table, dtype=torch.float32, device=device)
    if not in_pairs:
        return values
    pairs = values.new_zeros(len(values), 256, 2)
    pairs[:, : len(values), 0], pairs[:, :, 1] = values, values[:, None]
    return pairs.view(torch.int64).flatten()


def _looked_up(codes: Tensor, table: Table) -> Tensor:
    in_pairs = codes.shape[1] % 2 == 0
    places = (codes.view(torch.uint16) if in_pairs else codes).long()
    return _entries(table, codes.device, in_pairs).expand(len(codes), -1).gather(1, places).view(torch.float32)


@torch.compiler.assume_constant_result
def _as_words(table: tuple[float, ...]) -> list[int]:
    return np.array(table, np.float32).view(np.int32).tolist()


@torch.compiler.assume_constant_result
def _as_tensor(table: tuple[float, ...], device: torch.device) -> Tensor:
    return _entries(table, device, False)


def _gathered(packed: Tensor, bits: int, table: tuple[float, ...]) -> Tensor:
    """Return the codes' entries as `[groups, planes, bytes]`, for a GPU, where `_selected` compiles to fp32 buffers."""
    shifts = torch.arange(0, 8, bits, device=packed.device, dtype=torch.int32)[:, None]
    return _as_tensor(table, packed.device)[(packed.int()[:, None, :] >> shifts) & (2**bits - 1)]


def _selected(packed: Tensor, bits: int, table: tuple[float, ...]) -> list[Tensor]:
    """Return the codes' entries in consecutive runs, for a CPU."""
    # PyTorch's compiler converts integers with vector instructions only in loops of one vector's length.
    runs = packed.split(_LANES, dim=1) if packed.shape[1] <= 4 * _LANES else [packed]
    code_bits = range(len(table).bit_length() - 2, -1, -1)
    masks = [
        [(run.int() << 31 - first - bit) >> 31 for bit in code_bits] for first in range(0, 8, bits) for run in runs
    ]
    return [cast(Tensor, _select(run, _as_words(table))).view(torch.float32) for run in masks]


@Kernel
def _decode(packed: Tensor, scale: Tensor, zero: Tensor | int, bits: int, table: Table, dtype: torch.dtype) -> Tensor:
    if not torch.compiler.is_compiling():
        codes = unpack_codes(packed, bits)
        values = codes.float().sub_(zero) if table == "integer" else _looked_up(codes, table)
        return values.mul_(scale.float()).to(dtype)
    if isinstance(table, tuple) and not packed.is_cpu:
        return (_gathered(packed, bits, table) * scale[:, :, None]).to(dtype).flatten(1)
    if isinstance(table, tuple):
        runs = _selected(packed, bits, table)
    else:
        runs = [_e4m3(plane) if table == "e4m3" else plane.float() - zero for plane in _planes(packed, bits)]
    return torch.cat([(run * scale).to(dtype) for run in runs], dim=1)


def decode_groups(
    packed: Tensor,
    scale: Tensor,
    zero: Tensor | int,
    bits: int,
    table: Table,
    dtype: torch.dtype,
    compiled: bool = False,
) -> Tensor:
    """Decode `[groups, bytes]` codes with `[groups, 1]` scales and zero points to `[groups, size]` weights."""
    decode, chunks = _decode.variant(compiled), row_chunks(packed, compiled)
    if len(chunks) == 1:
        return decode(packed, scale, zero, bits, table, dtype)
    out = packed.new_empty((len(packed), packed.shape[1] * 8 // bits), dtype=dtype)
    for rows in chunks:
        own_zero = zero[rows] if isinstance(zero, Tensor) else zero
        out[rows] = decode(packed[rows], scale[rows], own_zero, bits, table, dtype)
    return out
