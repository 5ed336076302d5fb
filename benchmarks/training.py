"""Training speed beside TRL + PEFT + bitsandbytes: python -m benchmarks.training --dataset FILE

Both get the same tokens, order, batch, starting adapter and precision, and their losses must agree. TRL runs with its
defaults, and without checkpointing at whichever of its settings is fastest in a trial. The first step of each run is
left out, since it pays for compiling and for setting up kernels.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LEARNING_RATES = {"sft": 2e-4, "dpo": 2e-5}
# In 16 bits the two round differently, and TRL also rounds its adapters.
LOSS_TOLERANCES = {"fp32": 2e-3, "bf16": 0.04}


def python(*arguments, interpreter=sys.executable):
    result = subprocess.run([interpreter, "-m", *map(str, arguments)], capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr[-4000:])
    return result.stdout


def shardtune(command, **options):
    words = [word for name, value in options.items() if value is not None for word in (f"--{name}", value)]
    return python("shardtune", command, *words)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_adapter(model, folder, use_dora):
    """PEFT's own initial values. Only DoRA's depend on the base's weights."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    if use_dora:
        base = AutoModelForCausalLM.from_pretrained(model)
    else:
        with torch.device("meta"):
            base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).to_empty(device="cpu")
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM", use_dora=use_dora)
    get_peft_model(base, config).save_pretrained(folder, save_embedding_layers=False)
    return folder


def run_ours(job, **options):
    output = Path(tempfile.mkdtemp(dir=job["folder"]))
    shared = ("model", "adapter", "quantization", "precision", "objective", "batch_size", "learning_rate")
    settings = {name: job[name] for name in shared} | {"tune": "lora" if job["adapter"] else "full"}
    fixed = {"lr_scheduler_type": "constant", "shuffle": False, "num_train_epochs": 1, "save_strategy": "no"}
    started = time.perf_counter()
    shardtune("train", dataset=job["rows"], output_dir=output, **settings | fixed | {"nproc": 1} | options)
    steps = read_lines(output / "metrics.jsonl")
    columns = {"seconds": "seconds", "losses": "loss", "tokens": "tokens"}
    result = {name: [step[key] for step in steps] for name, key in columns.items()}
    return result | {"process_seconds": time.perf_counter() - started, "output": output}


def run_peer(job, settings, steps=None):
    path = Path(job["folder"]) / "job.json"
    path.write_text(json.dumps(job | {"settings": settings, "row_count": steps and steps * job["batch_size"]}))
    started = time.perf_counter()
    if "unsloth" in job:
        python("benchmarks.support.unsloth_run", path, interpreter=job["unsloth"])
    else:
        python("benchmarks.support.peer_run", path)
    return [result | {"process_seconds": time.perf_counter() - started} for result in json.loads(path.read_text())]


def tuned_settings(micro_batch, objective, padded=False):
    settings = {"gradient_checkpointing": False, "per_device_train_batch_size": micro_batch}
    return settings | ({"padding_free": True} if objective == "sft" and not padded else {})


def fastest_settings(job, micro_batches, padded):
    candidates = [tuned_settings(size, job["objective"], padded) for size in micro_batches]
    if len(candidates) == 1:
        return candidates[0]
    # One step each, after a run that pays for what any first step sets up.
    seconds = [trial["seconds"][0] for trial in run_peer(job, [candidates[-1], *candidates], steps=1)[1:]]
    print(
        "The peer's trial, seconds a step by micro-batch:",
        {k: round(s, 2) for k, s in zip(micro_batches, seconds, strict=True)},
    )
    return candidates[seconds.index(min(seconds))]


def make_job(folder, model, rows, full=False, dora=False, **options):
    """What both trainers are told."""
    job = {"quantization": "nf4", "precision": "bf16", "objective": "sft", "batch_size": 8} | options
    adapter = None if full else str(write_adapter(model, tempfile.mkdtemp(dir=folder), use_dora=dora))
    rate = LEARNING_RATES[job["objective"]] / (10 if full else 1)
    return job | {
        "model": str(model),
        "adapter": adapter,
        "rows": str(rows),
        "folder": str(folder),
        "learning_rate": rate,
    }


def write_tokens(path, count, **data):
    path.write_text("\n".join(shardtune("data", **data, max_samples=count, json=True).splitlines()[:count]))
    return path


def job_from_arguments(arguments, folder):
    def picked(*names):
        return {name: getattr(arguments, name) for name in names}

    data = picked("model", "dataset", "columns", "chat_template", "max_length", "objective")
    rows = write_tokens(folder / "rows.jsonl", arguments.steps * arguments.batch_size, **data)
    return make_job(folder, arguments.model, rows, **picked("quantization", "precision", "objective", "batch_size"))


def tokens_a_second(run):
    return sum(run["tokens"][1:]) / sum(run["seconds"][1:])


def report(ours):
    print(f"shardtune: {tokens_a_second(ours):.0f} tokens/s, whole process {ours['process_seconds']:.0f} s", flush=True)
    return ours


def loss_gap(peer, ours, job):
    gap = max(abs(theirs - own) for theirs, own in zip(peer["losses"], ours["losses"], strict=True))
    assert gap < LOSS_TOLERANCES[job["precision"]], (peer["losses"], ours["losses"])
    return gap


def compare(name, peer, ours, job):
    rate, whole = tokens_a_second(peer | {"tokens": ours["tokens"]}), peer["process_seconds"]
    print(
        f"{name}: {rate:.0f} tokens/s (shardtune {tokens_a_second(ours) / rate:.2f} times), "
        f"whole process {whole:.0f} s ({whole / ours['process_seconds']:.2f} times), "
        f"losses within {loss_gap(peer, ours, job):.1e}",
        flush=True,
    )


def parse_arguments(description, steps=5):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--columns")
    parser.add_argument("--chat_template")
    parser.add_argument("--max_length", type=int)
    parser.add_argument("--objective", default="sft", choices=LEARNING_RATES)
    parser.add_argument("--quantization", default="nf4", choices=["none", "nf4", "fp4", "int8"])
    parser.add_argument("--precision", default="bf16", choices=LOSS_TOLERANCES)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--micro_batches", type=int, nargs="+", default=[1, 2, 4, 8], help="for TRL to choose from")
    parser.add_argument("--padded", action="store_true", help="for a hybrid, whose examples TRL cannot keep apart")
    parser.add_argument("--skip_defaults", action="store_true", help="leave out TRL with its default settings")
    parser.add_argument("--unsloth", metavar="PYTHON", help="also run Unsloth, with the Python of a venv that has it")
    return parser.parse_args()


def main():
    arguments = parse_arguments(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        job = job_from_arguments(arguments, Path(folder))
        ours = report(run_ours(job, compile=True))
        peers = {"TRL": job}
        if arguments.unsloth:
            os.environ |= {"UNSLOTH_COMPILE_LOCATION": f"{folder}/unsloth", "UNSLOTH_DISABLE_STATISTICS": "1"}
            # On a CPU it would load 16-bit weights whatever it is asked for.
            os.environ["UNSLOTH_CPU_LOAD_IN_4BIT"] = str(int(job["quantization"] == "nf4"))
            peers["Unsloth"] = job | {"unsloth": arguments.unsloth}
        for peer, told in peers.items():
            best = fastest_settings(told, arguments.micro_batches, arguments.padded)
            name = f"{peer} at its best (micro-batch {best['per_device_train_batch_size']})"
            compare(name, run_peer(told, [best])[0], ours, job)
        if not arguments.skip_defaults:
            compare("TRL's defaults", run_peer(job, [{}])[0], ours, job)


if __name__ == "__main__":
    main()
