"""A frozen weight as module parameters, so that FSDP2 can shard, gather and offload it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardtune.base.matrices import Matrix
from shardtune.base.skeleton import meta_parameter
from shardtune.quant.weight import FrozenWeight, WeightFormat

# Bytes travel as fp32: PyTorch 2.11 cannot shard integer parameters, and CUDA's fused copy of 16-bit floats passes
# through fp32, which would rewrite the bytes that look like NaN.
_CARRIER = torch.float32


class Frozen(nn.Module):
    """Rows `[start, start + rows)` of the checkpoint's `matrix`."""

    order: Tensor | None

    def __init__(self, matrix: Matrix, format: WeightFormat, start: int = 0, rows: int | None = None) -> None:
        super().__init__()
        self.matrix, self.format, self.start = matrix, format, start
        self.rows = matrix.rows if rows is None else rows
        self._fields = format.fields
        for name, (width, dtype) in self._fields.items():
            if not dtype.is_floating_point:
                width, dtype = -(-width // _CARRIER.itemsize), _CARRIER
            self.register_parameter(name, meta_parameter(self.rows, width, dtype=dtype, trained=False))
        shape = (matrix.experts, format.columns) if matrix.experts else (format.columns,)
        order = torch.empty(shape, dtype=torch.int32, device="meta") if format.reordered else None
        self.register_buffer("order", order, persistent=False)

    def as_weight(self, parameters: dict[str, Tensor] | None = None) -> FrozenWeight:
        """Return a view of the gathered parameters, or of the shards given."""
        tensors = {}
        for name, (width, dtype) in self._fields.items():
            held = (parameters[name] if parameters else getattr(self, name)).detach()
            tensors[name] = held if held.dtype == dtype else held.view(dtype)[:, :width]
        return FrozenWeight(self.format, tensors, self.order)

    def keep_decoded(self, dtype: torch.dtype) -> None:
        """Trade an unsharded weight's codes for their values. Experts stay coded, since a token reads few of them."""
        if self.format.bits is not None and not self.matrix.experts:
            values = self.as_weight().decode(dtype).contiguous()
            for name in self._fields:
                delattr(self, name)
            self.format, self.order = WeightFormat(self.format.columns, dtype), None
            self._fields, self.values = self.format.fields, nn.Parameter(values, requires_grad=False)


class Stacked:
    """Weights of one format, decoded as one matrix. Their codes are joined anew each time, so no copy is kept."""

    order = None

    def __init__(self, parts: Sequence[FrozenWeight]) -> None:
        self.parts = parts

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.parts)), self.parts[0].format.columns

    def split(self, axis: int, count: int) -> list[FrozenWeight]:
        return FrozenWeight.concatenate(self.parts).split(axis, count)

    def decode_stored(self, dtype: torch.dtype, compiled: bool) -> Tensor:
        return FrozenWeight.concatenate(self.parts).decode_stored(dtype, compiled)
