"""Large runs on PyTorch's real allocator, under the cap of a smaller GPU: python -m benchmarks.gpu_memory [CASE ...]

It runs on a GPU or on the stand-in. One rank takes its steps, on random weights, beside a process group that does
nothing, so the loss means nothing. A case fails if it runs out of memory, or holds more than its plan allows.
"""

import argparse
import multiprocessing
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


def check(name, config, options):
    device = claim_device(Task())
    if device.type != "cuda":
        raise RuntimeError("PyTorch sees no GPU. `make gpu-simulated` runs this on the stand-in.")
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
            if stand_in.IS_ACTIVE:
                answer_for_the_device()
            else:
                fill(root, device)
            optimizer = Optimizer(root.model, plan.estimator.options, ranks)
            for lengths in (None, varied_lengths(plan, np.random.default_rng(0)), None):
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
    return plan.fits and abs(planned / peak - 1) <= 0.1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        names = parser.parse_args().cases or CASES
        failed = [name for name in names if not pool.apply(check, [name, *CASES[name]])]
    sys.exit(f"does not fit, or is off by over 10%: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
