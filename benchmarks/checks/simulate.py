"""Plans for large GPU runs, beside their peak on fake tensors: python -m benchmarks.checks.simulate [CASE ...]"""

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path

from tests.support.planner import planning
from tests.support.planner.simulation import simulate

GIB = 2**30
NF4, QUERIES_AND_VALUES = {"quantization": "nf4"}, {"lora_r": 8, "lora_target_modules": ["q_proj", "v_proj"]}
CASES = {
    "70b-nf4": (planning.LLAMA_70B, NF4 | {"gpus": 2, "gpu_memory": "24GiB", "host_memory": "32GiB"}),
    "8b-131k": (planning.LLAMA_8B, NF4 | {"max_length": 131072, "gpu_memory": "24GiB", "host_memory": "64GiB"}),
    "405b-nf4": (planning.LLAMA_405B, NF4 | {"gpus": 8, "gpu_type": "A100-80GB", "host_memory": "64GiB"}),
    "70b-int8": (
        planning.LLAMA_70B,
        {"quantization": "int8", "max_length": 1024, "batch_size": 16, "layout": "shard", "offload": True}
        | {"gpus": 2, "gpu_type": "A100-80GB", "host_memory": "128GiB"},
    ),
    # These adapters have 671,088,640 parameters.
    "70b-671m": (
        planning.LLAMA_70B,
        NF4
        | {"lora_r": 256, "lora_target_modules": ["q_proj", "o_proj"], "lora_dropout": 0.05, "max_length": 3072}
        | {
            "layout": "shard",
            "offload": True,
            "recompute": True,
            "gpus": 4,
            "gpu_type": "A10G",
            "host_memory": "192GiB",
        },
    ),
    "7b-fp16": (
        planning.CODE_LLAMA_7B,
        QUERIES_AND_VALUES
        | {"lora_dropout": 0.05, "precision": "fp16", "max_length": 4096, "batch_tokens": 65536, "layout": "shard"}
        | {"gpus": 4, "gpu_type": "A4000", "host_memory": "32GiB"},
    ),
    "7b-full": (
        planning.LLAMA_2_7B,
        {"tune": "full", "precision": "fp32", "layout": "shard", "offload": True}
        | {"gpus": 4, "gpu_type": "V100-16GB", "host_memory": "173GB"},
    ),
    "72b-gptq": (
        planning.QWEN_72B_INT4,
        QUERIES_AND_VALUES
        | {"precision": "fp16", "max_length": 1024, "batch_size": 32, "layout": "shard", "offload": True}
        | {"gpus": 8, "gpu_type": "A100-40GB", "host_memory": "128GiB"},
    ),
    "30b-experts": (planning.QWEN3_30B_A3B, NF4 | {"gpus": 2, "gpu_type": "4090", "host_memory": "32GiB"}),
    "8b-full": (
        planning.LLAMA_8B,
        {"tune": "full", "max_length": 4096, "batch_size": 64, "layout": "hybrid"}
        | {"nodes": 2, "gpus": 4, "gpu_type": "H100", "host_memory": "256GiB"},
    ),
}


def check(name):
    config, options = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        plan = planning.plan_for(Path(folder), config, **options)
        peak = simulate(plan)
    memory, machine = plan.memory, plan.estimator.machine
    # The reserves and the checkpoint's copy are not tensors of a step, so the plan's own figures are added.
    device = peak["device"] + memory.device.reserve
    host = peak["host"] * machine.node_ranks + memory.host.reserve + memory.host.checkpoint
    ratio = memory.tensor_bytes / peak["device"]
    print(
        f"{name}: tensors {peak['device'] / GIB:.2f} GiB simulated, {memory.tensor_bytes / GIB:.2f} planned "
        f"({ratio - 1:+.1%}); with the reserve {device / GIB:.2f} of {machine.device_limit / GIB:.2f}; "
        f"host {host / GIB:.1f} simulated, {sum(memory.host) / GIB:.1f} planned, of {machine.host_limit / GIB:.1f}\n"
        f"    {plan.estimator.inventory.trainable:,} trained; {plan.describe_layout()}",
        flush=True,
    )
    return plan.fits and device <= machine.device_limit and host <= machine.host_limit and abs(ratio - 1) <= 0.1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        failed = [name for name in parser.parse_args().cases or CASES if not pool.apply(check, [name])]
    sys.exit(f"does not fit, or is off by over 10%: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
