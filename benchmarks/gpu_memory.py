"""Large runs on PyTorch's real allocator, under the cap of a smaller GPU: python -m benchmarks.gpu_memory [CASE ...]

It runs on a GPU or on the stand-in. One rank takes its steps, on random weights, beside a process group that does
nothing, so the loss means nothing. A case fails if it runs out of memory, or if its plan is under its peak or more than
10% over. The cases of published configs run only when they are named, and read them from SHARDTUNE_TEST_DATA.
"""

import argparse
import gc
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.checks import simulate
from shardtune.parallel.cluster import Task
from shardtune.parallel.devices import claim_device
from shardtune.parallel.mesh import local
from shardtune.plan.memory import CUDA_CONTEXT_BYTES, NCCL_BYTES
from shardtune.training.optimizer import Optimizer
from tests.support import stand_in
from tests.support.planner import planning
from tests.support.planner.simulation import build, first_of_ranks, take_step
from tests.support.stand_in.no_values import answer_for_the_device

GIB = 2**30
NF4 = {"quantization": "nf4", "host_memory": "64GiB"}
CASES = {
    "70b-nf4": simulate.CASES["70b-nf4"],
    "8b-131k": simulate.CASES["8b-131k"],
    "gpt-oss-20b": (planning.GPT_OSS_20B, {"gpu_memory": "45GiB", "host_memory": "64GiB"}),
    "30b-experts": simulate.CASES["30b-experts"],
    "latent-attention": (planning.DEEPSEEK_V2_LITE, NF4 | {"gpu_memory": "24GiB"}),
    "short-examples": (planning.LLAMA_8B, NF4 | {"gpu_memory": "16GiB", "max_length": 32, "batch_size": 256}),
}

TWO_GPUS = {"gpus": 2, "batch_size": 2, "gpu_memory": "24GiB", "host_memory": "64GiB"}
# A published config, how many of its layers to keep, and options. Each kind of layer is among those kept.
FAMILIES = {
    "llama": ("nvidia--Llama-3.1-70B-Instruct-FP8", 4, TWO_GPUS),
    "qwen3.5": ("Qwen--Qwen3.5-27B", 4, TWO_GPUS | NF4),
    "nemotron-h": ("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 6, TWO_GPUS | NF4),
    "gemma4": ("google--gemma-4-26B-A4B", 6, TWO_GPUS | NF4),
    "gpt-oss": ("openai--gpt-oss-20b", 4, TWO_GPUS),
    "deepseek-v3": ("deepseek-ai--DeepSeek-V3", 5, TWO_GPUS | {"gpu_memory": "72GiB"}),
    "qwen3-moe": ("Qwen--Qwen3-235B-A22B", 3, TWO_GPUS | NF4),
}
WHOLE_QWEN = "qwen3.5-27b-32k"


def runs_of(case):
    """The name, config and options of each of a case's runs."""
    if case in CASES:
        return [(case, *CASES[case])]
    data = Path(os.environ["SHARDTUNE_TEST_DATA"])
    if case == WHOLE_QWEN:
        return [(case, planning.published(data, "Qwen--Qwen3.5-27B"), TWO_GPUS | NF4 | {"max_length": 32768})]
    name, layers, options = FAMILIES[case]
    config = planning.published(data, name, layers)
    return [(f"{case}, {length} tokens", config, options | {"max_length": length}) for length in (2048, 32768)]


@torch.no_grad()
def fill(root, device):
    for name, parameter in root.named_parameters():
        shard = local(parameter)
        values = torch.empty_like(shard, device=device)
        if name.endswith(".codes"):
            values.view(torch.uint8).random_()
        else:
            values.normal_(std=0.02)
        shard.copy_(values)


def varied_lengths(plan, random):
    """Examples that fill part of a pack. Packs that differ in size are what fragments an allocator."""
    longest, room = plan.estimator.workload.sequence, plan.estimator.pack_size(plan.placement)
    return random.integers(longest // 4, longest + 1, max(1, room // longest)).tolist()


def check_case(case, steps):
    device = claim_device(Task())
    if device.type != "cuda":
        raise RuntimeError("PyTorch sees no GPU. `make gpu-simulated` runs this on the stand-in.")
    if stand_in.IS_ACTIVE:
        answer_for_the_device()
    passed = [check(*run, device, steps) for run in runs_of(case)]
    return all(passed)


def check(name, config, options, device, steps):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        plan = planning.plan_for(Path(folder), config, **options)
        machine, total = plan.estimator.machine, torch.cuda.get_device_properties(device).total_memory
        if machine.device_limit > total:
            print(f"{name}: skipped, since this GPU has only {total / GIB:.1f} GiB", flush=True)
            return True
        # The allocator gets what the context and NCCL would leave of the plan's total, so fragmentation counts.
        allowed = sum(plan.memory.device) - CUDA_CONTEXT_BYTES - NCCL_BYTES * (machine.ranks > 1)
        torch.cuda.set_per_process_memory_fraction(allowed / total)
        started = time.perf_counter()
        with first_of_ranks(plan, device) as ranks:
            root = build(plan, ranks)
            if not stand_in.IS_ACTIVE:
                fill(root, device)
            optimizer = Optimizer(root.model, plan.estimator.options, ranks)
            for lengths in (None, varied_lengths(plan, np.random.default_rng(0)), None)[:steps]:
                take_step(plan, root, optimizer, lengths)
            torch.cuda.synchronize()
    peak, planned = torch.cuda.max_memory_allocated(), plan.memory.tensor_bytes
    print(
        f"{name}: tensors {peak / GIB:.2f} GiB, planned {planned / GIB:.2f} ({planned / peak - 1:+.1%}); "
        f"the allocator took {torch.cuda.max_memory_reserved() / GIB:.2f} of {allowed / GIB:.2f} allowed, "
        f"on a GPU of {machine.device_limit / GIB:.2f}; {time.perf_counter() - started:.0f} s\n"
        f"    {plan.describe_layout()}",
        flush=True,
    )
    return plan.fits and peak <= planned <= 1.1 * peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join([*CASES, *FAMILIES, WHOLE_QWEN])}")
    parser.add_argument("--steps", type=int, default=3, choices=[1, 2, 3])
    arguments = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        failed = [case for case in arguments.cases or CASES if not pool.apply(check_case, [case, arguments.steps])]
    sys.exit(f"does not fit, or the plan is under the peak or over by 10%: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
