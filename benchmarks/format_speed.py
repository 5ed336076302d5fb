"""A training step in each format, on one layer of Llama-2-7B's shape: python -m benchmarks.format_speed

The formats take turns, and each one's fastest step counts. The codes are random, which does not change the time.
"""

import argparse
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.support.shapes import LLAMA_2_7B
from shardtune.adapters.choice import choose_tuning
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.data.packs import Packing, build_pack, filler_example
from shardtune.kernels.cpu import tune_host_memory
from shardtune.layers.frozen import Frozen
from shardtune.model.assembly import DTYPES, assemble
from shardtune.parallel.placement import Placement
from shardtune.parallel.ranks import join_ranks


def gptq(bits, desc_act=False):
    return {"quant_method": "gptq", "bits": bits, "group_size": 128, "desc_act": desc_act, "sym": False}


PACKED = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
FORMATS = {
    "nf4": "nf4",
    "fp4": "fp4",
    "int8": "int8",
    "16-bit": "none",
    "bitsandbytes nested": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    **{f"GPTQ {bits}-bit": gptq(bits) for bits in (2, 3, 4, 8)},
    "GPTQ 4-bit, activation order": gptq(4, desc_act=True),
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    "compressed-tensors 4-bit": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": PACKED}},
    },
    "FP8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "MXFP4": {"quant_method": "mxfp4"},
}


def random_model(name, matmul, folder, dtype, ranks):
    stored = {} if isinstance(FORMATS[name], str) else {"quantization_config": FORMATS[name]}
    (folder / "config.json").write_text(json.dumps(LLAMA_2_7B | {"num_hidden_layers": 1, "vocab_size": 256} | stored))
    options = Options(model=str(folder), quantization="none" if stored else FORMATS[name])
    source = ModelSource(options)

    def formats(matrix):
        # Checkpoints have MXFP4 only for experts.
        return source.expected_format(replace(matrix, name=f"mlp.experts.{matrix.name}") if name == "MXFP4" else matrix)

    tuning, _ = choose_tuning(options, source)
    model, root = assemble(source, tuning, formats, dtype, Placement(compile=True), ranks, Packing(), matmul)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(0.01)
        for base in (module for module in model.modules() if isinstance(module, Frozen)):
            for field, tensor in base.as_weight().tensors.items():
                noise = torch.rand(tensor.shape[1]) * (120 if field == "codes" else 2 if field == "zero" else 1e-3)
                tensor.copy_(noise + 118 if field == "scale" and tensor.dtype == torch.uint8 else noise)
            if base.order is not None:
                base.order.copy_(torch.randperm(len(base.order)))
    return root


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--precision", default="bf16", choices=DTYPES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--matmul", choices=["int8"], help="compare NF4 with and without it, in place of the formats")
    arguments = parser.parse_args()
    # A format and a matmul for each row.
    rows = {name: (name, "default") for name in (["nf4"] if arguments.matmul else FORMATS)}
    if arguments.matmul:
        rows[f"nf4, matmul {arguments.matmul}"] = ("nf4", arguments.matmul)
    ranks, pack = join_ranks(), build_pack([filler_example(arguments.tokens)], [0], Packing())
    tune_host_memory()
    with tempfile.TemporaryDirectory() as folder:
        dtype = DTYPES[arguments.precision]
        models = {name: random_model(*row, Path(folder), dtype, ranks) for name, row in rows.items()}
    seconds = dict.fromkeys(models, float("inf"))
    for _ in range(arguments.rounds):
        for name, model in models.items():
            started = time.perf_counter()
            loss = model(pack).sum()
            loss.backward()
            assert loss.isfinite(), name
            seconds[name] = min(seconds[name], time.perf_counter() - started)
    for name, value in seconds.items():
        print(f"{name}: {value:.2f} s, {value / seconds['nf4'] - 1:+.0%}")


if __name__ == "__main__":
    main()
