"""How much of a short DPO run's gain a merge keeps: python -m benchmarks.checks.merge_gain --dataset FILE

The gain is the rise, over the base, of the mean log-probability margin of chosen over rejected replies on held-out
pairs. Each model is loaded by Transformers in the type that its config says, and then scored in fp32.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import shardtune
from shardtune.commands.export import export_run
from shardtune.config.export_options import ExportOptions
from shardtune.config.run_file import read_run_file
from shardtune.data.example import IGNORED
from shardtune.data.prepare import prepare_data


def margin(model, pairs):
    def log_probability(sequence):
        logits = model(torch.tensor(sequence.input_ids)[None], use_cache=False).logits[0, :-1]
        labels = torch.tensor(sequence.labels[1:])
        return -torch.nn.functional.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum").item()

    model = (model if model.dtype == torch.float32 else model.float()).eval()
    with torch.no_grad():
        return sum(log_probability(chosen) - log_probability(rejected) for chosen, rejected in pairs) / len(pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dataset", required=True, help="Preference pairs.")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--pairs", type=int, default=48, help="Held-out pairs.")
    arguments = parser.parse_args()
    load = AutoModelForCausalLM.from_pretrained
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run = folder / "run"
        data = {"dataset": arguments.dataset, "val_size": arguments.pairs, "eval_strategy": "no"}
        shardtune.train(model=arguments.model, objective="dpo", max_steps=arguments.steps, output_dir=run, **data)
        held_out = prepare_data(read_run_file(run / "run.yaml"), None).evals["validation"]
        pairs = [example.sequences for example in held_out]

        def exported(**options):
            target = tempfile.mkdtemp(dir=folder)
            export_run(run, ExportOptions(to=target, **options))
            return load(target, gguf_file="model.gguf", dtype=torch.float32) if options else load(target)

        models = {
            "The adapter": lambda: PeftModel.from_pretrained(load(arguments.model), run),
            "merged": exported,
            "PEFT's merge_and_unload": lambda: PeftModel.from_pretrained(load(arguments.model), run).merge_and_unload(),
            "gguf, fp16": lambda: exported(format="gguf"),
            "gguf, bf16": lambda: exported(format="gguf", scheme="bf16"),
        }
        base = margin(load(arguments.model), pairs)
        gains = {}
        for label, make in models.items():
            gains[label] = margin(make(), pairs) - base
            print(f"| {label} | {gains[label]:.3f} | {gains[label] / gains['The adapter']:.0%} |", flush=True)


if __name__ == "__main__":
    main()
