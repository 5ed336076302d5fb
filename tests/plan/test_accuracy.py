"""The plan against the peak of the real code: simulated for GPUs, and measured on CPU ranks."""

import json

import pytest

from benchmarks.support.random_checkpoint import write_random_checkpoint
from shardtune.plan.memory import UNTRACED_BYTES
from tests.support.commands import flags, read_metrics, run_cli, run_ranks
from tests.support.models import write_token_rows
from tests.support.planner.planning import LLAMA_2_7B, LLAMA_8B, QWEN3_30B_A3B, QWEN_72B_INT4, plan_for

SHALLOW = {"num_hidden_layers": 3, "vocab_size": 16384}
NF4, SHARDED = {"quantization": "nf4"}, {"gpus": 2, "layout": "shard"}
LONG = {"mlp_tokens": 8192, "offload_activations": True, "recompute_layers": 3}
SIMULATED = {
    "plain": (LLAMA_8B, NF4 | {"batch_size": 4}),
    "eager": (LLAMA_8B, NF4 | {"compile": False, "recompute": True, "max_length": 8192}),
    "offloaded": (LLAMA_8B, {"quantization": "int8", "offload": True, "recompute": True} | SHARDED),
    "one rank offloaded": (LLAMA_8B, {"offload": True}),
    "kept gathered": (LLAMA_8B, SHARDED | {"placement": {"keep_gathered": True, "shard_adapters": True}}),
    "long": (LLAMA_8B, NF4 | {"max_length": 32768, "placement": LONG}),
    "dropout": (LLAMA_8B, NF4 | {"lora_dropout": 0.1}),
    "trained head": (LLAMA_8B, {"lora_modules_to_save": ["lm_head", "embed_tokens"], "use_dora": True}),
    "full, hybrid": (LLAMA_8B, {"tune": "full", "nodes": 2, "gpus": 2, "layout": "hybrid", "max_length": 4096}),
    "full on V100": (LLAMA_2_7B, {"tune": "full", "gpu_type": "V100", "precision": "fp32", "offload": True} | SHARDED),
    "gptq": (QWEN_72B_INT4, {"precision": "fp16", "lora_target_modules": ["q_proj", "v_proj"]} | SHARDED),
    "experts": (QWEN3_30B_A3B, NF4 | {"max_length": 4096}),
    "unfused family": ({"model_type": "phi", "dtype": "bfloat16"}, {}),
}


def planned_and_simulated(folder, config, options):
    from tests.support.planner.simulation import simulate

    roomy = {"gpu_memory": "500GiB", "host_memory": "500GiB", "compile": True, "batch_size": 1, "save_strategy": "no"}
    plan = plan_for(folder, config | SHALLOW, **roomy | options)
    return plan.memory, simulate(plan)


@pytest.mark.parametrize("name", SIMULATED)
def test_the_plan_is_near_the_simulated_peak(name, tmp_path):
    ((memory, peak),) = run_ranks(1, planned_and_simulated, tmp_path, *SIMULATED[name])
    # The simulation has no cuBLAS, for whose work space the plan allows.
    assert 0.98 <= (memory.tensor_bytes - UNTRACED_BYTES) / peak["device"] <= 1.1
    assert sum(memory.offloaded) - memory.offloaded.reserve == pytest.approx(peak["host"], rel=0.02, abs=2**23)


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = LLAMA_8B | sizes | {"num_hidden_layers": 4, "vocab_size": 4096}
    return write_random_checkpoint(config, tmp_path_factory.mktemp("small") / "model")


@pytest.mark.parametrize("options", [NF4, {"tune": "full", "nproc": 2, "layout": "shard"}], ids=str)
def test_the_plan_covers_a_real_run(options, small_model, tmp_path):
    rows = write_token_rows(tmp_path / "rows.jsonl", 12, shortest=200, longest=400)
    # The plan counts a checkpoint's copy, so the run makes one.
    arguments = flags(
        model=small_model, dataset=rows, output_dir=tmp_path / "out", batch_size=4, max_steps=3, save_steps=1, **options
    )
    on_cpu = {"CUDA_VISIBLE_DEVICES": ""}
    planned = json.loads(run_cli("plan", *arguments, "--json", env=on_cpu).stdout)["device_bytes"]
    run_cli("train", *arguments, env=on_cpu)
    # Libraries, which differ between machines, are most of so small a run.
    # benchmarks/checks/plan_accuracy.py has larger ones.
    assert 0.9 <= planned / read_metrics(tmp_path / "out")[-1]["peak_memory_bytes"] <= 1.3
