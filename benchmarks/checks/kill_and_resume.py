"""Kill a run with SIGKILL at random moments, resume it each time, and compare it with an unbroken run.

    python -m benchmarks.checks.kill_and_resume --ranks 1,2,3
    python -m benchmarks.checks.kill_and_resume --ranks 2 --dropout 0.1

On one rank count, every metric and the saved adapter must be identical. On several, losses must agree within 1e-4.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from tests.support.commands import flags, read_metrics, run_cli
from tests.support.interruptions import kill_and_resume, largest_difference, results, short_epochs
from tests.support.models import tiny_model, write_token_rows

ADAPTER = "adapter_model.safetensors"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", default="1,2,3", help="the rank counts to take in turn")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rank_counts = [int(count) for count in arguments.ranks.split(",")]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ |= {"OMP_NUM_THREADS": "1", "SHARDTUNE_CACHE": str(folder / "cache")}
        model, dataset = tiny_model(folder / "model"), write_token_rows(folder / "rows.jsonl", 26)
        options = short_epochs(model, dataset, arguments.kills) | {"lora_dropout": arguments.dropout}
        run_cli("train", *flags(output_dir=folder / "unbroken", nproc=rank_counts[0], **options))
        unbroken = read_metrics(folder / "unbroken")
        killed, broken_saves = kill_and_resume(folder / "killed", options, arguments.kills, rank_counts, arguments.seed)
        same_adapter = (folder / "killed" / ADAPTER).read_bytes() == (folder / "unbroken" / ADAPTER).read_bytes()
    difference = largest_difference(killed, unbroken, "loss")
    identical = same_adapter and results(killed) == results(unbroken)
    print(f"{arguments.kills} kills, {broken_saves} during a save, in {len(killed)} steps on ranks {arguments.ranks}")
    print(f"largest difference in loss: {difference:.1e}; bit-identical: {'yes' if identical else 'no'}")
    return 0 if (identical if len(rank_counts) == 1 else difference <= 1e-4) else 1


if __name__ == "__main__":
    sys.exit(main())
