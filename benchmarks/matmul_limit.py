"""How near a step comes to this machine's matmul rate: python -m benchmarks.matmul_limit

Four layers of Llama-3.1-8B's shape in NF4, on 2,048-token examples that share nothing. Only the arithmetic that the
model needs is counted: no recomputation, half of the attention matrix, and no input gradient below the first adapter.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

import shardtune
from benchmarks.support.random_checkpoint import write_random_checkpoint
from benchmarks.support.shapes import LLAMA_3_8B, write_random_rows
from shardtune.kernels.matmul import matmul
from shardtune.model.assembly import DTYPES

LAYERS, TOKENS, RANK = 4, 2048, 16


def needed_operations():
    hidden, inner = LLAMA_3_8B["hidden_size"], LLAMA_3_8B["intermediate_size"]
    keys = hidden * LLAMA_3_8B["num_key_value_heads"] // LLAMA_3_8B["num_attention_heads"]
    shapes = [(hidden, hidden), (keys, hidden), (keys, hidden), (hidden, hidden), *[(inner, hidden)] * 3]
    frozen = LAYERS * sum(rows * columns for rows, columns in shapes) + LLAMA_3_8B["vocab_size"] * hidden
    adapters = LAYERS * RANK * sum(rows + columns for rows, columns in shapes)
    attention = LAYERS * TOKENS * hidden
    return 2 * TOKENS * (2 * frozen - (hidden + 2 * keys) * hidden + 3 * adapters + 3 * attention)


def matmul_rate(dtype, seconds=3):
    """The best back end's sustained rate on the model's largest matrix, into memory that is already there."""
    left, right = torch.randn(TOKENS, 4096).to(dtype), torch.randn(14336, 4096).to(dtype)
    out, rates = left @ right.T, []
    for product in (torch.mm, matmul):
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            product(left, right.T, out=out)
            count += 1
        rates.append(count * 2 * TOKENS * right.numel() / (time.perf_counter() - started))
    return max(rates)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="bf16", choices=["bf16", "fp32"])
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()
    rates, limits = [], []

    def measure(step):
        """Between steps, so that both rates see the machine in the same state. The first step compiles."""
        limits.append(matmul_rate(DTYPES[arguments.precision]))
        if step["step"] > 1:
            rates.append(needed_operations() / step["seconds"])

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shardtune.train(
            model=write_random_checkpoint(LLAMA_3_8B | {"num_hidden_layers": LAYERS}, folder / "model"),
            dataset=write_random_rows(folder / "rows.jsonl", arguments.steps, TOKENS + 1, LLAMA_3_8B["vocab_size"]),
            output_dir=folder / "out",
            callback=measure,
            **{"quantization": "nf4", "lora_r": RANK, "precision": arguments.precision, "compile": True},
            **{"batch_size": 1, "num_train_epochs": 1, "max_length": TOKENS + 1, "save_strategy": "no", "nproc": 1},
        )
    rate, limit = statistics.harmonic_mean(rates), statistics.mean(limits)
    print(f"{rate / 1e9:.0f} GFLOP/s, {rate / limit:.1%} of the best matmul back end's {limit / 1e9:.0f}")


if __name__ == "__main__":
    main()
