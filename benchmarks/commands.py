"""Every way of training, and the other commands, beside a peer: python -m benchmarks.commands --model M --dataset FILE

Training rows compare steps after the first, against TRL without checkpointing and without padding. The other rows
compare whole processes, against Transformers + PEFT. shardtune runs with its defaults, so these short runs are eager.
"""

import os
import tempfile
import time
from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.training import (
    job_from_arguments,
    loss_gap,
    make_job,
    parse_arguments,
    python,
    run_ours,
    run_peer,
    shardtune,
    tuned_settings,
)

PROMPT = {"prompt": "Tell me a long story about a lighthouse.", "max_new_tokens": 48}
EXPERTS = {
    "hidden_size": 512,
    "moe_intermediate_size": 256,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}


def show(name, ours, peer):
    print(f"| {name} | {ours:.1f} s | {peer:.1f} s | {peer / ours:.1f} |", flush=True)


def timed(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def compare_training(name, job, settings, losses_in_fp32=False):
    ours, peer = run_ours(job), run_peer(job, [settings])[0]
    # bitsandbytes' int8 also rounds the activations, so its losses are its own.
    if job["quantization"] != "int8":
        loss_gap(run_peer(job | {"precision": "fp32"}, [settings])[0] if losses_in_fp32 else peer, ours, job)
    show(name, sum(ours["seconds"][1:]), sum(peer["seconds"][1:]))
    return ours


def write_experts(tokenizer_source, folder):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_source)
    config = AutoConfig.for_model("qwen3_moe", vocab_size=len(tokenizer), **EXPERTS)
    AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def main():
    arguments = parse_arguments(__doc__, steps=2)
    settings = tuned_settings(arguments.micro_batches[-1], "sft")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = job_from_arguments(arguments, folder)
        same = {"rows": job["rows"], "precision": job["precision"], "batch_size": job["batch_size"]}
        print("| | shardtune | peer | times |\n|---|---|---|---|")
        run = compare_training("train, NF4", job, settings)["output"]
        for kind in ("fp4", "int8", "none"):
            compare_training(f"train, quantization {kind}", job | {"quantization": kind}, settings)
        # In bf16, TRL's DoRA drifts from its own fp32 losses.
        dora = make_job(folder, job["model"], **same, dora=True)
        compare_training("train, DoRA", dora, settings, losses_in_fp32=True)
        compare_training(
            "train, full", make_job(folder, job["model"], **same, full=True, quantization="none"), settings
        )
        experts = write_experts(job["model"], folder / "experts")
        compare_training("train, experts", make_job(folder, experts, **same, quantization="none"), settings)

        trained = job | {"adapter": str(run)}
        judged = {name: trained[name] for name in ("model", "adapter", "quantization", "precision")}
        ours = timed(shardtune, "eval", **judged, dataset=job["rows"])
        show("eval", ours, timed(run_peer, trained, [{"task": "evaluate"}]))
        ours = timed(python, "shardtune", "export", run, "--to", folder / "ours")
        show("export", ours, timed(run_peer, trained, [{"task": "export", "to": str(folder / "theirs")}]))
        ours = timed(python, "shardtune", "chat", run, *(f"--{name}={value}" for name, value in PROMPT.items()))
        show("chat", ours, timed(run_peer, trained, [{"task": "chat", **PROMPT}]))
        ours, peer = (run_peer(job, [{"task": "plain_loop", "loader": loader}])[0] for loader in ("shardtune", "peft"))
        show("own loop on shardtune.load", sum(ours["seconds"][1:]), sum(peer["seconds"][1:]))

        arguments.steps = 20
        job = job_from_arguments(arguments, folder)
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(folder / "compiled"), "SHARDTUNE_CACHE": str(folder / "cache")}
        show("20 steps from a cold start", run_ours(job)["process_seconds"], timed(run_peer, job, [settings]))


if __name__ == "__main__":
    main()
