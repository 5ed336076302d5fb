"""One importer for each quantized checkpoint format."""

from typing import Any

from shardtune.quant.importers.auto_round import AutoRound
from shardtune.quant.importers.awq import Awq
from shardtune.quant.importers.base import Importer, unsupported
from shardtune.quant.importers.bitsandbytes import BitsAndBytes
from shardtune.quant.importers.compressed_tensors import CompressedTensors
from shardtune.quant.importers.fp8 import Fp8
from shardtune.quant.importers.gptq import Gptq
from shardtune.quant.importers.modelopt import ModelOpt
from shardtune.quant.importers.mxfp4 import Mxfp4

_IMPORTERS: dict[str, type[Importer]] = {
    "auto-round": AutoRound,
    "intel/auto-round": AutoRound,
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
    "mxfp8": Fp8,
}


def choose_importer(config: dict[str, Any]) -> Importer:
    """Return the importer for a `quantization_config`."""
    # Model Optimizer may name no method, or keep the one of the checkpoint that it started from.
    if config.get("quant_algo") and config.get("quant_method") != "compressed-tensors":
        return ModelOpt(config)
    # Early bitsandbytes and GPTQ checkpoints name no method, and neither does MLX.
    implied = "bitsandbytes" if {"load_in_4bit", "load_in_8bit"} & config.keys() else "gptq"
    is_mlx = config.keys() <= {"bits", "group_size", "mode"}
    method = str(config.get("quant_method") or ("MLX" if is_mlx else implied))
    if method.lower() not in _IMPORTERS:
        raise unsupported(method)
    return _IMPORTERS[method.lower()](config)
