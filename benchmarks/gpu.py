"""Qwen3-8B's shape in NF4 at 2,048 tokens, beside a Transformers + PEFT loop: python -m benchmarks.gpu"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.support.random_checkpoint import write_random_checkpoint
from benchmarks.support.shapes import QWEN3_8B, write_random_rows
from benchmarks.training import compare, make_job, report, run_ours, run_peer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=QWEN3_8B["num_hidden_layers"])
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, count = Path(name), arguments.steps * arguments.batch_size
        model = write_random_checkpoint(QWEN3_8B | {"num_hidden_layers": arguments.layers}, folder / "model")
        rows = write_random_rows(folder / "rows.jsonl", count, arguments.tokens, QWEN3_8B["vocab_size"])
        job = make_job(folder, model, rows, batch_size=arguments.batch_size)
        ours = report(run_ours(job, compile=True))
        compare("Transformers + PEFT", run_peer(job, [{"task": "plain_loop"}])[0], ours, job)


if __name__ == "__main__":
    main()
