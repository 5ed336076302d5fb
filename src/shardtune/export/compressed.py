"""The trained model as compressed-tensors, with weights rounded without calibration and 16-bit activations."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardtune.base.matrices import Matrix
from shardtune.base.source import ModelSource
from shardtune.console import notice
from shardtune.errors import UserError
from shardtune.export.rounding import rounded_codes, seeded
from shardtune.export.writer import Elements, ModelWriter, row_ranges
from shardtune.quant.bitstream import pack_stream

_GROUP_SIZES = (128, 64, 32)
# Shares of a group's range to try at 4 bits. Clipping more lowers the squared error, but raises the loss.
_RANGE_SHARES = (1.0, 0.95, 0.9)


class CompressedWriter(ModelWriter):
    """A `ModelWriter` that quantizes the linear layers to `scheme`: int4, int8 or fp8."""

    def __init__(self, source: ModelSource, folder: Path, scheme: str) -> None:
        super().__init__(source, folder)
        self._scheme = scheme
        wanted = [matrix for matrix in self.checkpoint.matrices.values() if matrix.is_quantizable]
        matrices = [matrix for matrix in wanted if self._is_stored_as_linear_layers(matrix)]
        self._group = None
        if scheme == "int4":
            # Servers want one group size, and it must divide the rows.
            matrices = [matrix for matrix in matrices if matrix.columns % _GROUP_SIZES[-1] == 0]
            self._group = next(size for size in _GROUP_SIZES if all(m.columns % size == 0 for m in matrices))
        self._compressed = {matrix.name for matrix in matrices}
        if not matrices:
            raise UserError(f"compressed-tensors {scheme} can hold no layer of {source.name}. Use --format merged.")
        if left := [matrix.name for matrix in wanted if matrix.name not in self._compressed]:
            notice(f"{len(left)} matrices stay in floating point, such as {left[0]}: {scheme} cannot hold their shape.")

    def _is_stored_as_linear_layers(self, matrix: Matrix) -> bool:
        origin = self.checkpoint.origins.get(matrix.name)
        if origin is None or origin.converted_with or matrix.transposed:
            return False
        return all(
            key.endswith(".weight") and len(part.shape) == 2
            for key, part in zip(origin.keys, origin.parts, strict=True)
        )

    def add_stored(
        self, name: str, key: str, shape: Sequence[int], dtype: torch.dtype, pieces: Iterable[Tensor]
    ) -> None:
        if name not in self._compressed:
            super().add_stored(name, key, shape, dtype, pieces)
            return
        (rows, columns), elements, scales = shape, Elements(pieces), []

        def codes() -> Iterator[Tensor]:
            random = seeded(key)
            for start, stop in row_ranges(rows, columns):
                values = torch.cat(list(elements.take((stop - start) * columns))).float().view(-1, columns)
                stored, scale = _quantize(values, self._scheme, self._group or columns, dtype, random)
                scales.append(scale)
                yield stored

        if self._scheme == "fp8":
            self.stream.add_pieces(key, shape, torch.float8_e4m3fn, codes())
        else:
            words = -(-columns * self._bits // 32)
            self.stream.add_pieces(f"{key}_packed", (rows, words), torch.int32, codes())
            self.stream.add(f"{key}_shape", torch.tensor(shape))
        self.stream.add(f"{key}_scale", torch.cat(scales))

    @property
    def _bits(self) -> int:
        return 4 if self._scheme == "int4" else 8

    def config(self, dtype: torch.dtype, changes: dict[str, Any]) -> dict[str, Any]:
        layout = "float-quantized" if self._scheme == "fp8" else "pack-quantized"
        weights = {
            "num_bits": self._bits,
            "type": "float" if self._scheme == "fp8" else "int",
            "symmetric": True,
            "strategy": "group" if self._group else "channel",
            "group_size": self._group,
            "dynamic": False,
        }
        quantization = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": layout,
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "format": layout}},
            "ignore": sorted(self._ignored_modules()),
        }
        return super().config(dtype, changes) | {"quantization_config": quantization}

    def _ignored_modules(self) -> set[str]:
        """Return the modules left in floating point, under both their stored and their Transformers names.

        Servers use the one or the other.
        """
        checkpoint = self.checkpoint
        keys = {name for name in checkpoint.matrices if name not in self._compressed}
        keys |= {key for key, tensor in checkpoint.unused.items() if len(tensor.shape) == 2}
        for name, origin in checkpoint.origins.items():
            if name not in self._compressed and (name in checkpoint.matrices or len(checkpoint.shape(name)) == 2):
                keys.update(origin.keys)
        towers = [
            name for module in checkpoint.skeleton.modules() for name, child in module._modules.items() if child is None
        ]
        return {key.removesuffix(".weight") for key in keys} | {
            rf"re:(.*\.)?{re.escape(name)}(\.|$)" for name in towers
        }


def _quantize(
    values: Tensor, scheme: str, group: int, dtype: torch.dtype, random: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return `[rows, columns]` values as stored codes, and their `[rows, groups]` scales in `dtype`."""
    groups = values.view(len(values), -1, group)
    lowest, highest = {"int4": (-8, 7), "int8": (-127, 127), "fp8": (-448, 448)}[scheme]
    largest, smallest = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)

    def scaled(scale: Tensor) -> tuple[Tensor, Tensor]:
        # The codes are chosen for the scale as it will be stored.
        scale = scale.to(dtype).float()
        scale = scale.masked_fill(scale == 0, 2**-24)
        return (groups / scale).clamp_(lowest, highest), scale

    def error(scale: Tensor) -> Tensor:
        codes, scale = scaled(scale)
        return codes.round_().mul_(scale).sub_(groups).norm(dim=-1, keepdim=True)

    if scheme == "int4":
        # The scale's sign sends the weight furthest from zero to -8, so that all 16 codes are of use.
        scales = torch.where(largest > -smallest, largest, smallest) / lowest * torch.tensor(_RANGE_SHARES)
        best = torch.cat([error(scale) for scale in scales.split(1, dim=-1)], dim=-1).argmin(-1, keepdim=True)
        codes, scale = scaled(scales.gather(-1, best))
    else:
        codes, scale = scaled(torch.maximum(largest, -smallest) / highest)
    codes = rounded_codes(codes, torch.float8_e4m3fn if scheme == "fp8" else torch.int16, random)
    codes, bits = codes.view(values.shape), 4 if scheme == "int4" else 8
    stored = codes if scheme == "fp8" else pack_stream(codes.add_(2 ** (bits - 1)).to(torch.uint8), bits)
    return stored, scale[..., 0].to(dtype)
