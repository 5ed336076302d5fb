"""Block-wise FP8, as DeepSeek and Qwen publish it, and the MXFP4 experts that DeepSeek-V4 has beside it."""

from dataclasses import replace

import torch

from shardtune.quant.importers.base import Importer, Module
from shardtune.quant.importers.floats import EXPONENT, PAIRS, float_matrix, fp8_format, mxfp4_format
from shardtune.quant.importers.module_names import Names
from shardtune.quant.lazy import LazyMatrix, LazyTensor
from shardtune.quant.weight import WeightFormat

# Fused experts are bare parameters, so their keys have no `.weight`.
_WEIGHTS_BY_SCALE = {".weight_scale_inv": ".weight", "_scale_inv": "", ".weight_scale": ".weight", ".scale": ".weight"}


class Fp8(Importer):
    name = "FP8"
    markers: tuple[str, ...] = tuple(_WEIGHTS_BY_SCALE)
    skip_keys: tuple[str, ...] = ("modules_to_not_convert", "ignored_layers")

    @property
    def _block(self) -> tuple[int, int] | None:
        size = self.config.get("weight_block_size", (128, 128))
        return (size[0], size[1]) if size else None

    def expected_format(self, names: Names, columns: int, dtype: torch.dtype) -> WeightFormat | None:
        if self.skipped.has(names):
            return None
        if self.config.get("expert_dtype") == "fp4" and ".experts." in names[0]:
            return mxfp4_format(columns)
        if self._block == (1, 32):
            return fp8_format(columns, 32, EXPONENT)
        return fp8_format(columns, self._block[1] if self._block else None)

    def is_quantized(self, module: Module) -> bool:
        # Some families have an ordinary parameter called `scale`.
        return not module.has(".scale") or module.dtype(".weight") in (torch.float8_e4m3fn, *PAIRS)

    def key(self, module: Module) -> str:
        return module.name if module.has("_scale_inv") else super().key(module)

    def matrix(self, module: Module) -> LazyMatrix:
        marker = next(filter(module.has, _WEIGHTS_BY_SCALE))
        codes, scales = module.take(_WEIGHTS_BY_SCALE[marker]), module.take(marker)
        return _either_way(module.name, codes, scales, self._block)


def _either_way(name: str, codes: LazyTensor, scales: LazyTensor, block: tuple[int, int] | None) -> LazyMatrix:
    """Return the matrix, ready to be transposed if it is fused experts: Qwen3-VL stores their inputs first."""
    matrix = float_matrix(name, codes, scales, block)
    if len(codes.shape) < 3 or codes.dtype in PAIRS:
        return matrix

    def swapped() -> LazyMatrix:
        swapped_scales = scales.transpose(1, 2) if len(scales.shape) == 3 else scales
        return _either_way(name, codes.transpose(1, 2), swapped_scales, block and (block[1], block[0]))

    return replace(matrix, stacked_shape=codes.shape, swapped=swapped)
