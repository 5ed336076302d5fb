"""Give one YAML file to TRL or LLaMA-Factory and to `shardtune --from`, and compare tokens, labels and losses.

    python benchmarks/checks/match_peers.py trl ALPACA.json
    python benchmarks/checks/match_peers.py llama-factory ALPACA.json --python /path/to/its/venv/bin/python

Each trainer draws its own initial adapter. Dropout and shuffling are off.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED = {
    "model_name_or_path": "model",
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "learning_rate": 2e-4,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "bf16": False,
}
CONFIGS = {
    "trl": {
        "dataset_name": "messages",
        "use_peft": True,
        "lora_dropout": 0.0,
        "max_length": 128,
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
    },
    "llama-factory": {
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "lora_target": "all",
        "dataset": "turns,alpaca",
        "template": "qwen",
        "cutoff_len": 128,
        "disable_gradient_checkpointing": True,
        "disable_shuffling": True,
    },
}
# Runs the peer's own entry point, and records what its trainer was given and what it logged.
RECORDER = """
import json, runpy, sys, transformers

train = transformers.Trainer.train
def recorded(self, *args, **kwargs):
    result = train(self, *args, **kwargs)
    rows = [{key: row[key] for key in ("input_ids", "labels")} for row in self.train_dataset]
    losses = [line["loss"] for line in self.state.log_history if "loss" in line]
    json.dump({"rows": rows, "losses": losses}, open("peer.json", "w"))
    return result
transformers.Trainer.train = recorded
sys.argv = sys.argv[1:]
runpy.run_module(sys.argv[0], run_name="__main__")
"""
ENTRY_POINTS = {"trl": ["trl.scripts.sft", "--config"], "llama-factory": ["llamafactory.cli", "train"]}


def write_data(rows: list[dict[str, str]], folder: Path) -> None:
    """The rows as they are, and joined into conversations of two exchanges."""
    exchanges = [(f"{row['instruction']}\n{row['input']}".strip(), row["output"]) for row in rows]
    turns = [first + second for first, second in zip(exchanges[::2], exchanges[1::2], strict=False)]

    def conversations(column: str, role: str, content: str, roles: tuple[str, str]) -> str:
        return json.dumps([{column: [{role: roles[i % 2], content: t} for i, t in enumerate(row)]} for row in turns])

    registry = {"alpaca": {"file_name": "alpaca.json"}, "turns": {"file_name": "turns.json", "formatting": "sharegpt"}}
    for name, text in {
        "messages/train.json": conversations("messages", "role", "content", ("user", "assistant")),
        "data/turns.json": conversations("conversations", "from", "value", ("human", "gpt")),
        "data/alpaca.json": json.dumps(rows),
        "data/dataset_info.json": json.dumps(registry),
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trainer", choices=CONFIGS)
    parser.add_argument("data", type=Path, help="a JSON list of rows with instruction, input and output")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that has the peer installed")
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(*command: str) -> str:
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if result.returncode:
                sys.exit(result.stderr[-3000:])
            return result.stdout

        # LLaMA-Factory computes in the stored type, and bf16 alone moves a short example's loss by over 1%.
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").save_pretrained(folder / "model")
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "model")
        write_data(json.loads(arguments.data.read_text())[:400], folder)
        config = SHARED | CONFIGS[arguments.trainer] | {"max_steps": arguments.steps, "output_dir": "peer"}
        (folder / "run.yaml").write_text(yaml.safe_dump(config))
        ours = ("run.yaml", "--from", arguments.trainer, "--output_dir", "ours")
        rows = list(map(json.loads, run(sys.executable, "-m", "shardtune", "data", *ours, "--json").splitlines()))
        run(sys.executable, "-m", "shardtune", "train", *ours)
        losses = [json.loads(line)["loss"] for line in (folder / "ours/metrics.jsonl").read_text().splitlines()]
        run(arguments.python, "-c", RECORDER, *ENTRY_POINTS[arguments.trainer], "run.yaml")
        peer = json.loads((folder / "peer.json").read_text())

    differing = [(a, b) for a, b in zip(rows, peer["rows"], strict=True) if any(a[key] != b[key] for key in b)]
    gap = max(abs(a / b - 1) for a, b in zip(losses, peer["losses"], strict=True))
    print(f"{len(rows) - len(differing)} of {len(rows)} examples have the same tokens and labels", *differing[:1])
    for label, curve in (("shardtune", losses), (arguments.trainer, peer["losses"])):
        print(f"{label:14}", *(f"{loss:.4f}" for loss in curve))
    print(f"largest difference in loss: {gap:.2%}")
    sys.exit(bool(differing) or gap > 0.01)


if __name__ == "__main__":
    main()
