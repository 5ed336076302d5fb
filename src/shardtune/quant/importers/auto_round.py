"""Intel's AutoRound, which packs integers as GPTQ or AWQ does and may give each layer settings of its own."""

import re
from contextlib import suppress
from typing import Any

import torch

from shardtune.errors import UserError
from shardtune.quant.importers.awq import Awq
from shardtune.quant.importers.base import Importer, Module, unsupported
from shardtune.quant.importers.gptq import Gptq
from shardtune.quant.importers.module_names import Names, spellings, with_parents
from shardtune.quant.lazy import LazyMatrix
from shardtune.quant.weight import WeightFormat

# For each `packing_format`, the importer that reads it and the layout to give that importer.
_PACKINGS: dict[str, tuple[type[Importer], str]] = {
    **dict.fromkeys(("auto", "auto_round:gptq", "auto_round:auto_gptq"), (Gptq, "gptq")),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), (Gptq, "gptq_v2")),
    **dict.fromkeys(("auto_round:awq", "auto_round:auto_awq"), (Awq, "gemm")),
}


class AutoRound(Importer):
    name = "AutoRound"
    markers = (".qweight",)

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._packing = str(config.get("packing_format") or "auto")
        if self._packing not in _PACKINGS:
            raise unsupported(f"AutoRound packed as {self._packing}")
        if config.get("rotation_config"):
            raise unsupported("AutoRound with rotations (rotation_config)")
        self._overrides: dict[str, dict[str, Any]] = config.get("extra_config") or {}
        self._patterns = []
        for key, overrides in self._overrides.items():
            with suppress(re.error):
                if re.search(r"[^\w.]", key):
                    self._patterns.append((re.compile(key), overrides))
        blocks = config.get("block_name_to_quantize") or config.get("to_quant_block_names") or ""
        blocks = blocks.split(",") if isinstance(blocks, str) else blocks
        self._blocks = tuple(name for block in blocks for name in ([block] if isinstance(block, str) else block))
        for overrides in ({}, *self._overrides.values()):
            self._importer(overrides)

    def _importer(self, overrides: dict[str, Any]) -> Importer | None:
        """Return the importer for a layer with these settings, or None if they leave it in 16 bits."""
        settings = self.config | overrides
        if settings.get("bits", 4) >= 16:
            return None
        if not str(settings.get("data_type", "int")).startswith("int"):
            raise unsupported(f"AutoRound {settings['data_type']}")
        kind, layout = _PACKINGS[self._packing]
        return kind(
            {"format": layout} | {key: settings[key] for key in ("bits", "group_size", "sym") if key in settings}
        )

    def _own_settings(self, names: Names) -> dict[str, Any] | None:
        by_name = (self._overrides[path] for name in names for path in with_parents(name) if path in self._overrides)
        by_pattern = (overrides for pattern, overrides in self._patterns if any(map(pattern.search, names)))
        return next(by_name, None) or next(by_pattern, None)

    def names_head(self, names: Names) -> bool:
        return self._own_settings(names) is not None

    def expected_format(self, names: Names, columns: int, dtype: torch.dtype) -> WeightFormat | None:
        own = self._own_settings(names)
        if own is None and (self.skipped.has(names) or not any(name.startswith(self._blocks) for name in names)):
            return None
        importer = self._importer(own or {})
        return importer.expected_format(names, columns, dtype) if importer else None

    def matrix(self, module: Module) -> LazyMatrix:
        importer = self._importer(self._own_settings(spellings(module.name)) or {})
        if importer is None:
            raise UserError(f"{module.name} is quantized, but quantization_config gives it 16 bits")
        return importer.matrix(module)
