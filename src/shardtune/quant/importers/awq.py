"""AWQ in its `gemm` layout."""

from typing import Any

import torch
from torch import Tensor

from shardtune.quant.bitstream import unpack_stream
from shardtune.quant.importers.base import Importer, Module, ceil_div, group_width, unsupported
from shardtune.quant.importers.module_names import Names
from shardtune.quant.lazy import LazyMatrix, LazyTensor, Stored
from shardtune.quant.weight import FrozenWeight, WeightFormat

# The nibble of a word that holds each of its eight outputs.
_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


class Awq(Importer):
    name = "AWQ"
    markers = (".qweight",)

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        layout = str(config.get("version") or config.get("format") or "gemm").lower()
        layout = "llm-awq" if config.get("backend") == "llm-awq" else layout
        if layout != "gemm":
            raise unsupported(f"AWQ {layout}")
        if config.get("bits", 4) != 4:
            raise unsupported(f"AWQ with {config['bits']!r} bits")

    def _format(self, columns: int, dtype: torch.dtype) -> WeightFormat:
        return WeightFormat(columns, dtype, 4, group_width(self.config.get("group_size", 128), columns), has_zero=True)

    def expected_format(self, names: Names, columns: int, dtype: torch.dtype) -> WeightFormat | None:
        return None if self.skipped.has(names) else self._format(columns, dtype)

    def gather(self, tensors: dict[str, LazyTensor]) -> dict[str, Stored]:
        """Gather the matrices, and refuse scales that belong to none.

        Those divide an activation, in families whose MLP has no gate to fold them into.
        They differ by input, which a frozen weight's scales cannot, so only scales of 1 can be left out.
        """
        stored = super().gather(tensors)
        for key in [key for key in stored if key.endswith(".scales")]:
            if (tensors[key].read() != 1).any():
                raise unsupported(f"AWQ with activation scales ({key})")
            del stored[key]
        return stored

    def matrix(self, module: Module) -> LazyMatrix:
        words = module.take(".qweight", None, None, dtype=torch.int32)
        columns, rows = words.shape[0], words.shape[1] * 8
        groups = self._format(columns, torch.float16).groups
        scales = module.take(".scales", groups, rows).transpose()
        zeros = module.take(".qzeros", groups, rows // 8, dtype=torch.int32)
        format = self._format(columns, scales.dtype)

        def read_rows(start: int, stop: int) -> FrozenWeight:
            codes, zero = _read_outputs(words, start, stop), _read_outputs(zeros, start, stop)
            return FrozenWeight.from_codes(format, codes, scales[start:stop].read(), zero)

        return LazyMatrix(rows, format, read_rows)


def _read_outputs(words: LazyTensor, start: int, stop: int) -> Tensor:
    """Return `[stop - start, len(words)]` codes from words that are packed along the output axis."""
    data = words.transpose()[start // 8 : ceil_div(stop, 8)].read()
    nibbles = unpack_stream(data, 4, data.shape[1] * 8).view(*data.shape, 8)
    return torch.stack([nibbles[..., nibble] for nibble in _NIBBLES], dim=1).flatten(0, 1)[start % 8 :][: stop - start]
