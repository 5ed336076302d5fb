"""The search is exact, so that more memory never gives a slower plan. Remedies are found by the same search."""

import random
from dataclasses import replace
from itertools import pairwise, product

import pytest

from shardtune.plan.memory import Estimator
from shardtune.plan.search import Search
from tests.support.planner.planning import LLAMA_8B, QWEN3_30B_A3B, plan_for

GIB = 2**30
SHALLOW = {"num_hidden_layers": 6, "vocab_size": 16384}
RUNS = {
    "adapters": (LLAMA_8B, {"quantization": "nf4", "gpus": 2, "gpu_type": "4090", "max_length": 4096}),
    "a short run of experts": (QWEN3_30B_A3B, {"gpu_type": "A100", "max_steps": 3, "max_length": 2048}),
    "full tuning": (LLAMA_8B, {"tune": "full", "gpus": 2, "nodes": 2, "gpu_type": "T4", "max_length": 4096}),
    "CPU ranks": (LLAMA_8B, {"nproc": 2, "precision": "bf16", "compile": False, "max_length": 2048}),
}


def search_within(estimator, **limits):
    machine = replace(estimator.machine, **limits)
    return Search(Estimator(estimator.options, estimator.inventory, estimator.workload, machine))


def best_seconds(search):
    best = search.best()
    return search.times.step_seconds(best) if search.estimator.estimate(best).load <= 1 else float("inf")


@pytest.mark.parametrize("name", RUNS)
def test_more_memory_never_gives_a_slower_plan(name, tmp_path):
    config, options = RUNS[name]
    estimator = plan_for(tmp_path, config | SHALLOW, batch_size=4, **options).estimator
    limits, draw = {"host_limit": 4 * GIB}, random.Random(name)
    if estimator.machine.gpu:
        limits["device_limit"] = 2 * GIB
    seconds = []
    for _ in range(24 * len(limits)):
        limit = draw.choice(sorted(limits))
        limits[limit] = int(limits[limit] * draw.uniform(1, 1.25))
        seconds.append(best_seconds(search_within(estimator, **limits)))
    assert all(later <= earlier for earlier, later in pairwise(seconds))
    assert len(set(seconds)) >= 4


def test_the_search_finds_what_trying_every_placement_finds(tmp_path):
    config, options = RUNS["adapters"]
    estimator = plan_for(tmp_path, config | SHALLOW, batch_size=4, **options).estimator
    draw = random.Random(0)
    for _ in range(6):
        device, host = int(draw.uniform(3, 7) * GIB), int(draw.uniform(5, 8) * GIB)
        search = search_within(estimator, device_limit=device, host_limit=host)
        everything = [
            search._placement(choices, *counts)
            for choices, recomputed, offloaded in search._regions(lean=False)
            for counts in product(recomputed, offloaded)
        ]
        times = map(search.times.step_seconds, filter(search._fits, everything))
        assert best_seconds(search) == min(times, default=float("inf"))


def test_the_remedy_is_the_largest_length_that_fits(tmp_path):
    options = {"quantization": "nf4", "gpu_memory": "6GiB", "host_memory": "8GiB", "batch_size": 1}
    flag, length = plan_for(tmp_path, LLAMA_8B | SHALLOW, max_length=65536, **options).remedies[-1].split()
    assert flag == "--max_length"
    assert plan_for(tmp_path, LLAMA_8B | SHALLOW, max_length=int(length), **options).fits
    assert not plan_for(tmp_path, LLAMA_8B | SHALLOW, max_length=int(length) + 1, **options).fits


def test_fewer_adapter_targets_are_a_remedy(tmp_path):
    config = QWEN3_30B_A3B | SHALLOW
    options = {"quantization": "nf4", "gpu_memory": "4300MiB", "offload": False, "batch_size": 1}
    assert "--lora_target_modules q_proj,k_proj,v_proj,o_proj" in plan_for(tmp_path, config, **options).remedies
    assert plan_for(tmp_path, config, lora_target_modules=["q_proj", "k_proj", "v_proj", "o_proj"], **options).fits
