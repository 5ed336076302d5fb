"""The one frozen weight: `W[o, i] = scale[o, group(i)] * (table[code[o, i]] - zero[o, group(i)])`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardtune.kernels.decode import Table, codes_per_byte, decode_groups, pack_codes, unpack_codes

# Matmul kernels are fastest on multiples of this.
_ALIGNMENT = 64


@dataclass(frozen=True)
class WeightFormat:
    """How one row is stored. With `bits` unset, a row is plain floating-point values."""

    columns: int
    # Of the scales, or of the values in a plain row. Scales in an 8-bit float type are held as bytes.
    dtype: torch.dtype
    bits: int | None = None
    # Columns that share a scale. The last group may be short.
    group: int = 1
    table: Table = "integer"
    # Integer codes have a zero point for each group, or `offset` for all.
    has_zero: bool = False
    offset: int = 0
    # Columns are stored in another order than the layer's inputs (activation order).
    reordered: bool = False
    # All of a row's scales are multiplied by one fp32 number, as NVFP4's 8-bit scales are by their tensor's.
    has_row_scale: bool = False

    @property
    def groups(self) -> int:
        return -(-self.columns // self.group)

    @property
    def stored_bits(self) -> int:
        assert self.bits is not None
        return 8 if self.group % codes_per_byte(self.bits) else self.bits

    @property
    def fields(self) -> dict[str, tuple[int, torch.dtype]]:
        """The width and dtype of each tensor that has the output row as axis 0."""
        if self.bits is None:
            return {"values": (self.columns, self.dtype)}
        fields = {
            "codes": (self.groups * self.group * self.stored_bits // 8, torch.uint8),
            "scale": (self.groups, torch.uint8 if self.dtype.itemsize == 1 else self.dtype),
        }
        if self.has_zero:
            fields["zero"] = (self.groups, torch.uint8)
        if self.has_row_scale:
            fields["row_scale"] = (1, torch.float32)
        return fields

    @property
    def row_bytes(self) -> int:
        return sum(width * dtype.itemsize for width, dtype in self.fields.values())


@dataclass(frozen=True)
class FrozenWeight:
    """Any run of rows of a frozen matrix."""

    format: WeightFormat
    tensors: dict[str, Tensor]
    # Stored column `j` multiplies input `order[j]`.
    order: Tensor | None = None

    @classmethod
    def from_values(cls, values: Tensor) -> "FrozenWeight":
        return cls(WeightFormat(values.shape[1], values.dtype), {"values": values})

    @classmethod
    def from_codes(
        cls,
        format: WeightFormat,
        codes: Tensor,
        scale: Tensor,
        zero: Tensor | None = None,
        order: Tensor | None = None,
        row_scale: Tensor | None = None,
    ) -> "FrozenWeight":
        """Pack one uint8 code for each input, in the inputs' order, with `[rows, groups]` scales and zero points."""
        rows, (width, _) = len(codes), format.fields["codes"]
        if order is not None:
            codes = codes.index_select(1, order)
        if padding := format.groups * format.group - format.columns:
            codes = pad(codes, (0, padding))
        packed = pack_codes(codes.reshape(-1, format.group), format.stored_bits).view(rows, width)
        tensors = {"codes": packed, "scale": scale.to(format.dtype).contiguous().view(format.fields["scale"][1])}
        if zero is not None:
            tensors["zero"] = zero.to(torch.uint8).contiguous()
        if row_scale is not None:
            tensors["row_scale"] = row_scale.float().expand(rows, 1).contiguous()
        return cls(format, tensors, order)

    @classmethod
    def concatenate(cls, parts: Sequence["FrozenWeight"]) -> "FrozenWeight":
        first = parts[0]
        tensors = {name: torch.cat([part.tensors[name] for part in parts]) for name in first.tensors}
        return cls(first.format, tensors, first.order)

    def __len__(self) -> int:
        return next(iter(self.tensors.values())).shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.format.columns

    def split(self, axis: int, count: int) -> list["FrozenWeight"]:
        """Return at most `count` runs of rows, or of stored columns in whole groups."""
        size, unit = self.shape[axis], math.lcm(_ALIGNMENT, self.format.group if axis else 1)
        step = -(-size // (count * unit)) * unit
        cut = self._stored_columns if axis else self.rows
        return [cut(start, min(start + step, size)) for start in range(0, size, step)]

    def _stored_columns(self, start: int, stop: int) -> "FrozenWeight":
        before, through = (replace(self.format, columns=count).fields for count in (start, stop))
        tensors = {name: tensor[:, before[name][0] : through[name][0]] for name, tensor in self.tensors.items()}
        if self.format.has_row_scale:
            tensors["row_scale"] = self.tensors["row_scale"]
        return FrozenWeight(replace(self.format, columns=stop - start, reordered=False), tensors)

    def rows(self, start: int, stop: int) -> "FrozenWeight":
        tensors = {name: tensor[start:stop] for name, tensor in self.tensors.items()}
        return FrozenWeight(self.format, tensors, self.order)

    def take(self, rows: Tensor) -> "FrozenWeight":
        tensors = {name: tensor.index_select(0, rows) for name, tensor in self.tensors.items()}
        return FrozenWeight(self.format, tensors, self.order)

    def codes(self) -> Tensor:
        """Return one code for each input, in the inputs' order."""
        return self._in_input_order(self._by_row(unpack_codes(self._by_group("codes"), self.format.stored_bits)))

    def decode(self, dtype: torch.dtype = torch.float32, compiled: bool = False) -> Tensor:
        """Return the `[rows, columns]` matrix, computed in fp32 and rounded once."""
        return self._in_input_order(self.decode_stored(dtype, compiled))

    def decode_stored(self, dtype: torch.dtype, compiled: bool = False) -> Tensor:
        """Return the decoded matrix with its columns in their stored order."""
        format = self.format
        if format.bits is None:
            return self.tensors["values"].to(dtype)
        zero = self._by_group("zero") if format.has_zero else format.offset
        codes, scale = self._by_group("codes"), self._scales().reshape(-1, 1)
        return self._by_row(decode_groups(codes, scale, zero, format.stored_bits, format.table, dtype, compiled))

    def _scales(self) -> Tensor:
        """Return what each group's table entries are multiplied by, `[rows, groups]`."""
        scale = self.tensors["scale"]
        if scale.dtype == torch.uint8:
            # Outside the compiled kernel, since GPUs before Ada cannot compile a conversion from FP8.
            scale = scale.view(self.format.dtype).float()
        return scale * self.tensors["row_scale"] if self.format.has_row_scale else scale

    def _by_row(self, groups: Tensor) -> Tensor:
        return groups.view(len(self), self.format.groups * self.format.group)[:, : self.format.columns]

    def _by_group(self, name: str) -> Tensor:
        tensor = self.tensors[name]
        return tensor.reshape(-1, tensor.shape[1] // self.format.groups)

    def _in_input_order(self, stored: Tensor) -> Tensor:
        return stored if self.order is None else stored.index_select(1, self.order.argsort())
