"""NVIDIA's Model Optimizer: FP8, NVFP4 and the MX formats, alone or chosen layer by layer."""

from collections.abc import Callable
from typing import Any

import torch

from shardtune.errors import UserError
from shardtune.quant.importers.base import Module, unsupported
from shardtune.quant.importers.floats import EXPONENT, float_matrix, fp8_format, mxfp4_format, nvfp4_format
from shardtune.quant.importers.fp8 import Fp8
from shardtune.quant.importers.module_names import Names, spellings, with_parents
from shardtune.quant.lazy import LazyMatrix
from shardtune.quant.weight import WeightFormat

# For each `quant_algo`, its usual `group_size`, and its format for some columns and a group size.
_ALGORITHMS: dict[str, tuple[int, Callable[[int, int], WeightFormat]]] = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), (0, lambda columns, _: fp8_format(columns, None))),
    "FP8_PB_WO": (128, fp8_format),
    "MXFP8": (32, lambda columns, group: fp8_format(columns, group, EXPONENT)),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), (16, nvfp4_format)),
    "W4A8_NVFP4_FP8": (32, nvfp4_format),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), (32, lambda columns, _: mxfp4_format(columns))),
}
# Of fused experts, which are bare parameters.
_BARE = "_weight_scale"


class ModelOpt(Fp8):
    """Layers that it does not list may still be in block-wise FP8, if that is what it was given."""

    markers = (*Fp8.markers, _BARE)
    skip_keys = ("exclude_modules", "ignore")

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._is_mixed = config.get("quant_algo") == "MIXED_PRECISION"
        self._layers: dict[str, dict[str, Any]] = config.get("quantized_layers") or {}
        if self._is_mixed and not self._layers:
            raise UserError("its quant_algo is MIXED_PRECISION, and no quantized_layers says which layer has which")
        algorithms = {
            str(scheme.get("quant_algo")) for scheme in (self._layers.values() if self._is_mixed else [config])
        }
        if unknown := sorted(algorithms - _ALGORITHMS.keys()):
            raise unsupported(f"ModelOpt {unknown[0]}")
        self.name = "ModelOpt " + " and ".join(sorted(algorithms))

    def _scheme(self, names: Names) -> dict[str, Any] | None:
        if not self._is_mixed:
            return None if self.skipped.has(names) else self.config
        return next((self._layers[path] for name in names for path in with_parents(name) if path in self._layers), None)

    def names_head(self, names: Names) -> bool:
        return not self._layers.keys().isdisjoint(names)

    def expected_format(self, names: Names, columns: int, dtype: torch.dtype) -> WeightFormat | None:
        if scheme := self._scheme(names):
            usual_group, format = _ALGORITHMS[scheme["quant_algo"]]
            return format(columns, scheme.get("group_size") or usual_group)
        return fp8_format(columns, 128) if self.config.get("quant_method") == "fp8" else None

    def key(self, module: Module) -> str:
        return module.name if module.has(_BARE) else super().key(module)

    def matrix(self, module: Module) -> LazyMatrix:
        if module.has(".pre_quant_scale"):
            raise unsupported(f"ModelOpt with activation scales ({module.name}.pre_quant_scale)")
        is_bare = module.has(_BARE)
        if not (is_bare or module.has(".weight_scale")):
            return super().matrix(module)
        marker = _BARE if is_bare else ".weight_scale"
        codes, scales = module.take("" if is_bare else ".weight"), module.take(marker)
        tensor_scale = module.take(f"{marker}_2") if module.has(f"{marker}_2") else None
        if is_bare:
            # Llama 4 and gpt-oss hold their experts' inputs first, and so do the codes and scales.
            codes, scales = (part.transpose(1, 2) if len(part.shape) == 3 else part for part in (codes, scales))
        group = (self._scheme(spellings(module.name)) or {}).get("group_size") or 128
        block = (1, 32) if scales.dtype.itemsize == 1 else (group, group)
        return float_matrix(module.name, codes, scales, block, tensor_scale)
