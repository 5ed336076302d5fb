"""bitsandbytes: NF4 and FP4 (plain or nested, in any storage type) and LLM.int8."""

import json
from typing import Any

import torch
from torch import Tensor

from shardtune.errors import UserError
from shardtune.quant.importers.base import Importer, Module, ceil_div, unsupported
from shardtune.quant.importers.module_names import Names
from shardtune.quant.lazy import LazyMatrix
from shardtune.quant.quantize import TABLES, block_format, from_blocks, from_int8, quantized_format
from shardtune.quant.weight import FrozenWeight, WeightFormat

_STATES = tuple(f".weight.quant_state.bitsandbytes__{kind}" for kind in TABLES)


class BitsAndBytes(Importer):
    markers = (*_STATES, ".SCB")
    skip_keys = ("llm_int8_skip_modules",)

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        is_int8 = config.get("load_in_8bit") or config.get("_load_in_8bit")
        self.name = "int8" if is_int8 else config.get("bnb_4bit_quant_type", "fp4")
        if self.name not in ("int8", *TABLES):
            raise unsupported(f"bitsandbytes {self.name}")

    def expected_format(self, names: Names, columns: int, dtype: torch.dtype) -> WeightFormat | None:
        if self.skipped.has(names):
            return None
        return quantized_format(self.name, columns, torch.float32)

    def matrix(self, module: Module) -> LazyMatrix:
        return _int8_matrix(module) if module.has(".SCB") else _four_bit_matrix(module)


def _int8_matrix(module: Module) -> LazyMatrix:
    weight = module.take(".weight", None, None, dtype=torch.int8)
    rows, columns = weight.shape
    absmax = module.take(".SCB", rows)
    if module.has(".weight_format") and module.take(".weight_format").read().any():
        raise unsupported("tiled bitsandbytes int8")
    return LazyMatrix(
        rows,
        quantized_format("int8", columns, torch.float32),
        lambda start, stop: from_int8(weight[start:stop].read(), absmax[start:stop].read()),
    )


def _four_bit_matrix(module: Module) -> LazyMatrix:
    state = json.loads(module.take(next(filter(module.has, _STATES))).read().numpy().tobytes())
    *leading, columns = state["shape"]
    rows, block, nested_block = torch.Size(leading).numel(), state["blocksize"], state.get("nested_blocksize")
    blocks = ceil_div(rows * columns, block)
    weight = module.take(".weight").view(-1)
    word = weight.dtype.itemsize
    if weight.shape[0] != ceil_div(rows * columns, 2 * word):
        raise UserError(f"the tensor {module.name}.weight does not hold the {rows} x {columns} codes its state names")
    absmax = module.take(".weight.absmax", blocks)
    format = block_format(tuple(module.take(".weight.quant_map", 16).read().tolist()), columns, torch.float32, block)
    if nested_block:
        nested_absmax = module.take(".weight.nested_absmax", ceil_div(blocks, nested_block))
        nested_table = module.take(".weight.nested_quant_map", 256)

    def read_absmax(start: int, stop: int) -> Tensor:
        values = absmax[start:stop].read()
        if not nested_block:
            return values
        scales = nested_absmax[start // nested_block : ceil_div(stop, nested_block)].read()
        scales = scales.repeat_interleave(nested_block)[start % nested_block :][: stop - start]
        return nested_table.read()[values.int()] * scales + state["nested_offset"]

    def read_rows(start: int, stop: int) -> FrozenWeight:
        first, end = start * columns, stop * columns
        data = weight[first // (2 * word) : ceil_div(end, 2 * word)].read().view(torch.uint8)
        codes = torch.stack((data >> 4, data & 15), dim=1).flatten()[first % (2 * word) :][: end - first]
        scales = read_absmax(first // block, ceil_div(end, block))
        return from_blocks(format, codes.view(stop - start, columns), scales, block, first % block)

    return LazyMatrix(rows, format, read_rows)
