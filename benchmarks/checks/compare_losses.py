"""Seeded fp32 losses of the working tree beside those of a commit: python -m benchmarks.checks.compare_losses COMMIT

A change that should not alter the arithmetic must keep them within 1e-6. The exit status says whether it does.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.commands import flags
from tests.support.families import tiny_family
from tests.support.models import token_rows, write_rows

TOLERANCE = 1e-6
ROOT = Path(__file__).resolve().parents[2]
COMMON = {"precision": "fp32", "max_steps": 5, "batch_size": 4, "learning_rate": 2e-3, "save_strategy": "no"}
# A family and its options.
CASES = {
    "sft": ("llama", {"quantization": "nf4"}),
    "dpo": ("llama", {"objective": "dpo"}),
    "full": ("llama", {"tune": "full"}),
    "experts": ("qwen3_moe", {"quantization": "nf4"}),
}


def pairs(count):
    rows = zip(token_rows(count, seed=1), token_rows(count, seed=2), strict=True)
    return [
        {f"chosen_{key}": value for key, value in chosen.items()}
        | {f"rejected_{key}": value for key, value in rejected.items()}
        for chosen, rejected in rows
    ]


def losses(tree, out, options):
    """Train with the package in `tree`."""
    command = [sys.executable, "-m", "shardtune", "train", *flags(**COMMON | options, output_dir=out)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tree / "src")}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    arguments = parser.parse_args()
    gaps = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        archive = subprocess.run(["git", "archive", arguments.commit, "src"], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
        for case in arguments.cases:
            family, options = CASES[case]
            rows = pairs(8) if "objective" in options else token_rows(8, prefix=5)
            inputs = {
                "model": tiny_family(folder / case, family),
                "dataset": write_rows(folder / f"{case}.jsonl", rows),
            }
            for ranks in arguments.ranks:
                hardware = {"nproc": ranks, "layout": "shard"}
                before = losses(folder, folder / f"{case}-{ranks}-before", inputs | options | hardware)
                after = losses(ROOT, folder / f"{case}-{ranks}-after", inputs | options | hardware)
                gaps.append(max(abs(old - new) for old, new in zip(before, after, strict=True)))
                print(f"{case} on {ranks} rank(s): largest gap {gaps[-1]:.1e}, last loss {after[-1]:.6f}", flush=True)
    sys.exit(max(gaps) > TOLERANCE)


if __name__ == "__main__":
    main()
