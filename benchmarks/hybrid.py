"""Eight random layers of Qwen3.5-0.8B's shape, for `benchmarks.training`: python -m benchmarks.hybrid FOLDER

The vocabulary is that of `--tokenizer`, so that real text gives real lengths.
"""

import argparse
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.support.random_checkpoint import write_random_checkpoint
from benchmarks.support.shapes import QWEN3_5_08B_LAYERS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    write_random_checkpoint(QWEN3_5_08B_LAYERS | {"vocab_size": len(tokenizer)}, arguments.folder)
    tokenizer.save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
