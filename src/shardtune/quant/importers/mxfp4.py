"""MXFP4, as gpt-oss stores its experts."""

import torch

from shardtune.quant.importers.base import Importer, Module
from shardtune.quant.importers.floats import float_matrix, mxfp4_format
from shardtune.quant.importers.module_names import Names
from shardtune.quant.lazy import LazyMatrix
from shardtune.quant.weight import WeightFormat


class Mxfp4(Importer):
    name = "MXFP4"
    markers = ("_proj_blocks",)

    def expected_format(self, names: Names, columns: int, dtype: torch.dtype) -> WeightFormat | None:
        return mxfp4_format(columns) if ".experts." in names[0] else None

    def key(self, module: Module) -> str:
        return module.name + "_proj"

    def matrix(self, module: Module) -> LazyMatrix:
        blocks = module.take("_proj_blocks", None, None, None, 16, dtype=torch.uint8)
        experts, outputs, groups, _ = blocks.shape
        scales = module.take("_proj_scales", experts, outputs, groups, dtype=torch.uint8)
        return float_matrix(self.key(module), blocks.view(experts, outputs, groups * 16), scales)
