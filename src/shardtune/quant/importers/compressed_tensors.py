"""compressed-tensors: packed integers, int8, FP8, NVFP4 and MXFP4, with scales by tensor, row, group or block."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardtune.errors import UserError
from shardtune.quant.bitstream import read_stream, unpack_stream
from shardtune.quant.importers.base import (
    Importer,
    Module,
    activation_order,
    ceil_div,
    group_width,
    read_block_scales,
    unsupported,
)
from shardtune.quant.importers.floats import EXPONENT, float_matrix, fp8_format, mxfp4_format, nvfp4_format
from shardtune.quant.importers.module_names import Names, any_of, spellings
from shardtune.quant.lazy import LazyMatrix, LazyTensor
from shardtune.quant.weight import FrozenWeight, WeightFormat

_LAYOUTS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


class _Targets:
    """A list of modules by their full names, or by regular expressions that begin with `re:`."""

    def __init__(self, entries: list[str]) -> None:
        self.plain = set(entries)
        self._patterns = any_of(entry[3:] for entry in entries if entry.startswith("re:"))

    def has(self, names: Names) -> bool:
        return any(name in self.plain or self._patterns.match(name) for name in names)


class CompressedTensors(Importer):
    name = "compressed-tensors"
    markers = (".weight_scale",)

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        if (layout := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise unsupported(f"compressed-tensors {layout}")
        if config.get("transform_config"):
            raise unsupported("compressed-tensors with rotations (transform_config)")
        self._ignored = _Targets(config.get("ignore") or [])
        self._schemes: list[tuple[_Targets, dict[str, Any]]] = []
        for group in (config.get("config_groups") or {}).values():
            if not (weights := group.get("weights")):
                continue
            if (layout := group.get("format") or config.get("format")) not in _LAYOUTS:
                raise unsupported(f"compressed-tensors {layout}")
            if weights.get("type") == "float" and weights.get("num_bits", 8) not in (4, 8):
                raise unsupported(f"compressed-tensors FP{weights['num_bits']}")
            strategy = _strategy(weights)
            if strategy not in ("tensor", "channel", "group", "block") and not (
                strategy == "tensor_group" and _is_fp4(weights)
            ):
                raise unsupported(f"compressed-tensors with strategy {strategy}")
            self._schemes.append((_Targets(group.get("targets") or ["Linear"]), weights))

    def _scheme(self, names: Names) -> dict[str, Any] | None:
        """Return the module's scheme. A target that names the module wins over one that names its class."""
        kind = "Embedding" if names[0].endswith("embed_tokens") else "Linear"
        by_name = [scheme for name in names for targets, scheme in self._schemes if targets.has([name])]
        by_class = [scheme for targets, scheme in self._schemes if kind in targets.plain]
        return next(iter(by_name + by_class), None)

    def names_head(self, names: Names) -> bool:
        return any(targets.has(names) for targets, _ in self._schemes)

    def expected_format(self, names: Names, columns: int, dtype: torch.dtype) -> WeightFormat | None:
        scheme = None if self._ignored.has(names) else self._scheme(names)
        return _format(scheme, columns, dtype) if scheme else None

    def matrix(self, module: Module) -> LazyMatrix:
        if (scheme := self._scheme(spellings(module.name))) is None:
            raise UserError(f"{module.name} is quantized, but no group of quantization_config targets it")
        if scheme.get("type") == "float":
            return _float_matrix(module, scheme)
        bits, is_packed = scheme.get("num_bits", 8), module.has(".weight_packed")
        if is_packed:
            rows, columns = module.take(".weight_shape", 2).read().tolist()
            weight = module.take(".weight_packed", rows, ceil_div(columns * bits, 32), dtype=torch.int32)
        else:
            weight = module.take(".weight", None, None, dtype=torch.int8)
            rows, columns = weight.shape
        format = _format(scheme, columns, torch.float32)
        by_strategy = {"tensor": rows, "block": (scheme.get("block_structure") or [1])[0]}
        block_rows = by_strategy.get(_strategy(scheme), 1)

        def take_blocks(suffix: str) -> LazyTensor:
            shape = ceil_div(rows, block_rows), format.groups
            return module.take(suffix).view(1, 1) if shape == (1, 1) else module.take(suffix, *shape)

        scales = take_blocks(".weight_scale")
        zeros_are_packed = is_packed and block_rows == 1
        if format.has_zero and zeros_are_packed:
            zeros = module.take(".weight_zero_point", ceil_div(rows * bits, 32), format.groups, dtype=torch.int32)
        elif format.has_zero:
            zeros = take_blocks(".weight_zero_point")
        groups = module.take(".weight_g_idx", columns) if module.has(".weight_g_idx") else None

        def read_order() -> Tensor | None:
            if groups is None or ((index := groups.read()) == -1).any():
                return None
            return activation_order(index, format.group, module.name + ".weight_g_idx")

        def read_zero(start: int, stop: int) -> Tensor:
            if zeros_are_packed:
                return read_stream(zeros.transpose(), bits, start, stop).T
            return read_block_scales(zeros, block_rows, start, stop).int() + 2 ** (bits - 1)

        def read_rows(start: int, stop: int) -> FrozenWeight:
            data = weight[start:stop].read()
            codes = unpack_stream(data, bits, columns) if is_packed else data.view(torch.uint8) + 2 ** (bits - 1)
            scale = read_block_scales(scales, block_rows, start, stop)
            zero = read_zero(start, stop) if format.has_zero else None
            return FrozenWeight.from_codes(format, codes, scale, zero, read_order())

        format = replace(format, dtype=scales.dtype, reordered=read_order() is not None)
        return LazyMatrix(rows, format, read_rows, read_order)


def _float_matrix(module: Module, scheme: dict[str, Any]) -> LazyMatrix:
    if module.has(".weight_g_idx") or not scheme.get("symmetric", True):
        raise unsupported("compressed-tensors floats with activation order or zero points")
    if _is_fp4(scheme):
        codes = module.take(".weight_packed", None, None, dtype=torch.uint8)
    else:
        codes = module.take(".weight", None, None, dtype=torch.float8_e4m3fn)
    tensor_scale = None
    if module.has(".weight_global_scale"):
        # This library divides by it, where Model Optimizer multiplies.
        divisor = module.take(".weight_global_scale")
        tensor_scale = LazyTensor.computed(divisor.meta.float(), lambda: divisor.read().float().reciprocal())
    by_strategy = {"group": (1, scheme.get("group_size")), "block": scheme.get("block_structure")}
    block: Any = by_strategy.get(_strategy(scheme))
    return float_matrix(module.name, codes, module.take(".weight_scale"), block, tensor_scale)


def _is_fp4(scheme: dict[str, Any]) -> bool:
    return scheme.get("type") == "float" and scheme.get("num_bits") == 4


def _strategy(scheme: dict[str, Any]) -> str:
    size = scheme.get("group_size")
    return scheme.get("strategy") or ("tensor" if size is None else "group" if size > 0 else "channel")


def _format(scheme: dict[str, Any], columns: int, dtype: torch.dtype) -> WeightFormat:
    by_strategy = {"group": scheme.get("group_size"), "block": (scheme.get("block_structure") or [0, 0])[1]}
    group = group_width(by_strategy.get(_strategy(scheme)), columns)
    if _is_fp4(scheme):
        return mxfp4_format(columns) if scheme.get("group_size") == 32 else nvfp4_format(columns)
    if scheme.get("type") == "float":
        return fp8_format(columns, group, EXPONENT if "uint8" in str(scheme.get("scale_dtype")) else dtype)
    bits, symmetric = scheme.get("num_bits", 8), scheme.get("symmetric", True)
    reordered = scheme.get("actorder") in ("group", "dynamic", True) and group < columns
    offset = 2 ** (bits - 1) if symmetric else 0
    return WeightFormat(columns, dtype, bits, group, has_zero=not symmetric, offset=offset, reordered=reordered)
