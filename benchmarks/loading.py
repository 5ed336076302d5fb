"""Memory, reading and time while loading a large checkpoint as NF4 and taking one short step.

    python -m benchmarks.loading memory FOLDER --nproc 4 --host_memory 6GiB
    python -m benchmarks.loading speed FOLDER

A FOLDER that does not exist gets a 2.6B Llama with random weights.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.support.random_checkpoint import write_random_checkpoint
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.plan.inventory import take_inventory
from tests.support.commands import run_ranks
from tests.support.models import write_token_rows
from tests.support.planner.footprint import measure_training

LLAMA_2_6B = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 2560,
    "intermediate_size": 6912,
    "num_hidden_layers": 31,
    "num_attention_heads": 20,
    "tie_word_embeddings": False,
}
GIB = 2**30


def memory(arguments):
    with tempfile.TemporaryDirectory() as scratch:
        rows = write_token_rows(
            Path(scratch, "rows.jsonl"), arguments.nproc, shortest=arguments.tokens, longest=arguments.tokens
        )
        options = Options(
            model=str(arguments.folder),
            dataset=[str(rows)],
            output_dir=str(Path(scratch, "out")),
            quantization="nf4",
            precision=arguments.precision,
            batch_size=arguments.nproc,
            max_steps=1,
            host_memory=arguments.host_memory,
        ).resolved()
        footprints = run_ranks(arguments.nproc, measure_training, options)
    share = take_inventory(options, ModelSource(options)).frozen_bytes / arguments.nproc
    for rank, footprint in enumerate(footprints):
        print(
            f"rank {rank}: peak {footprint.peak / GIB:.2f} GiB; added {footprint.added_private / GIB:.2f} GiB"
            f" of private memory = its share of {share / GIB:.2f} + {(footprint.added_private - share) / GIB:.2f}"
        )
    size = sum(path.stat().st_size for path in arguments.folder.glob("*.safetensors"))
    print(f"together they read {sum(footprint.read for footprint in footprints) / size:.3f} times the checkpoint")


def load_with_shardtune(folder):
    import shardtune.model.assembly
    import shardtune.plan.choose

    start = time.perf_counter()
    shardtune.load(folder, quantization="nf4", max_length=128)
    return time.perf_counter() - start


def load_with_transformers(folder):
    import bitsandbytes  # noqa: F401
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    start = time.perf_counter()
    AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.bfloat16, device_map="cpu")
    return time.perf_counter() - start


def speed(arguments):
    # Both find the files in the page cache.
    for path in arguments.folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.read(2**24):
                pass
    (ours,), (theirs,) = (
        run_ranks(1, load, arguments.folder) for load in (load_with_shardtune, load_with_transformers)
    )
    print(f"shardtune {ours:.1f} s, Transformers + bitsandbytes {theirs:.1f} s: {theirs / ours:.1f} times as fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["memory", "speed"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nproc", type=int, default=4)
    parser.add_argument("--host_memory", default="6GiB")
    parser.add_argument("--tokens", type=int, default=128, help="on each rank")
    parser.add_argument("--precision", default="bf16")
    arguments = parser.parse_args()
    if not arguments.folder.exists():
        write_random_checkpoint(LLAMA_2_6B, arguments.folder)
    {"memory": memory, "speed": speed}[arguments.measure](arguments)


if __name__ == "__main__":
    main()
