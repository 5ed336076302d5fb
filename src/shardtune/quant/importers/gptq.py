"""GPTQ at 2, 3, 4 and 8 bits, versions 1 and 2, with or without activation order."""

import functools
import re
from typing import Any

import torch
from torch import Tensor

from shardtune.quant.bitstream import read_stream, read_words, unpack_stream
from shardtune.quant.importers.base import Importer, Module, activation_order, ceil_div, group_width, unsupported
from shardtune.quant.importers.module_names import Names
from shardtune.quant.lazy import LazyMatrix, LazyTensor
from shardtune.quant.weight import FrozenWeight, WeightFormat

_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


class Gptq(Importer):
    name = "GPTQ"
    markers = (".qweight",)

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        layout = config.get("checkpoint_format") or config.get("format") or "gptq"
        layout = "marlin" if config.get("is_marlin_format") else str(layout).lower()
        if layout not in ("gptq", "gptq_v2"):
            raise unsupported(f"GPTQ {layout}")
        if config.get("bits") not in (2, 3, 4, 8):
            raise unsupported(f"GPTQ with {config.get('bits')!r} bits")
        if "int32" not in str(config.get("pack_dtype") or "int32"):
            raise unsupported(f"GPTQ packed in {config['pack_dtype']}")
        self._is_version_1 = layout == "gptq"

    def _settings(self, names: Names) -> dict[str, Any] | None:
        for pattern, overrides in (self.config.get("dynamic") or {}).items():
            if any(re.match(pattern.removeprefix("-:").removeprefix("+:"), name) for name in names):
                return None if pattern.startswith("-:") else self.config | overrides
        return self.config

    def names_head(self, names: Names) -> bool:
        return bool(self.config.get("lm_head"))

    def expected_format(self, names: Names, columns: int, dtype: torch.dtype) -> WeightFormat | None:
        if (settings := self._settings(names)) is None or self.skipped.has(names):
            return None
        group = group_width(settings.get("group_size"), columns)
        reordered = bool(settings.get("desc_act")) and not settings.get("static_groups") and group < columns
        return WeightFormat(columns, dtype, settings["bits"], group, has_zero=True, reordered=reordered)

    def matrix(self, module: Module) -> LazyMatrix:
        settings = self._settings([module.name]) or self.config
        bits, key = settings["bits"], module.name + ".g_idx"
        words = module.take(".qweight", None, None, dtype=torch.int32).transpose()
        rows, columns = words.shape[0], words.shape[1] * 32 // bits
        group = group_width(settings.get("group_size"), columns)
        scales = module.take(".scales", ceil_div(columns, group), rows).transpose()
        zeros = module.take(".qzeros", ceil_div(columns, group), ceil_div(rows * bits, 32), dtype=torch.int32)
        groups = module.take(".g_idx", columns) if module.has(".g_idx") else None

        def read_order() -> Tensor | None:
            return None if groups is None else activation_order(groups.read(), group, key)

        format = WeightFormat(columns, scales.dtype, bits, group, has_zero=True, reordered=read_order() is not None)

        @functools.cache
        def zeros_are_one_less() -> bool:
            return self._stores_one_less(settings, zeros, rows)

        def read_rows(start: int, stop: int) -> FrozenWeight:
            codes = unpack_stream(words[start:stop].read(), bits, columns)
            zero_words, skipped = read_words(zeros, bits, start, stop)
            zero = _zero_points(zero_words, bits, skipped + stop - start, zeros_are_one_less())[:, skipped:]
            return FrozenWeight.from_codes(format, codes, scales[start:stop].read(), zero.T, read_order())

        return LazyMatrix(rows, format, read_rows, read_order)

    def _stores_one_less(self, settings: dict[str, Any], zeros: LazyTensor, rows: int) -> bool:
        """Return whether a matrix's zero points are stored as in version 1, each less one.

        A symmetric matrix has them all in the middle of the range, so its first group shows how they were stored. That
        outranks the config: Qwen3.5's files store them as version 2 does, and do not say so.
        """
        if settings.get("sym", True):
            middle = 2 ** (settings["bits"] - 1)
            stored = read_stream(zeros[:1], settings["bits"], 0, rows).unique().tolist()
            if stored in ([middle - 1], [middle]):
                return stored == [middle - 1]
        return self._is_version_1


def _zero_points(words: Tensor, bits: int, count: int, are_one_less: bool) -> Tensor:
    if not are_one_less:
        return unpack_stream(words, bits, count)
    if bits == 3:
        return (unpack_stream(words, bits, count) + 1) & 7
    # A zero point of 0 borrowed from its neighbour when it was saved. Adding to the whole word pays that back.
    return unpack_stream((words.long() + _ONE_IN_EACH_FIELD[bits]).int(), bits, count)
