"""Plans beside the peak memory of real runs on CPU ranks: python -m benchmarks.checks.plan_accuracy [CASE ...]"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.support.random_checkpoint import write_random_checkpoint
from tests.support.commands import flags, read_metrics, run_cli
from tests.support.models import write_token_rows

MODEL = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "tie_word_embeddings": False,
}
CASES = {
    "nf4": {"quantization": "nf4", "batch_size": 8},
    "recomputed": {"quantization": "int8", "batch_size": 8, "recompute": True},
    "fp32": {"precision": "fp32", "batch_size": 2},
    "sharded": {"nproc": 2, "layout": "shard", "offload": True, "batch_size": 4},
    "full": {"tune": "full", "batch_size": 2},
    "many-steps": {"quantization": "nf4", "batch_size": 1, "max_steps": 24},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    errors = []
    with tempfile.TemporaryDirectory() as scratch:
        model = write_random_checkpoint(MODEL, Path(scratch, "model"))
        rows = write_token_rows(Path(scratch, "rows.jsonl"), 24, shortest=100, longest=400)
        for name in parser.parse_args().cases or CASES:
            options = {"max_steps": 3, "save_strategy": "no", "compile": False} | CASES[name]
            arguments = flags(model=model, dataset=rows, output_dir=Path(scratch, name), **options)
            planned = json.loads(run_cli("plan", *arguments, "--json").stdout)["device_bytes"]
            run_cli("train", *arguments)
            peak = read_metrics(Path(scratch, name))[-1]["peak_memory_bytes"]
            errors.append(planned / peak - 1)
            print(f"{name}: {peak >> 20} MiB measured, {planned >> 20} planned ({errors[-1]:+.1%})", flush=True)
    sys.exit("the plan is off by over 10%" if max(map(abs, errors)) > 0.1 else 0)


if __name__ == "__main__":
    main()
