import json
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from shardtune.commands.plan import make_plan
from shardtune.config.options import Options
from shardtune.errors import UserError
from shardtune.plan import hardware
from shardtune.plan.gpus import find_gpu
from tests.support.commands import flags, run_cli
from tests.support.models import tiny_model, write_rows, write_token_rows
from tests.support.planner.planning import LLAMA_2_7B, LLAMA_8B, LLAMA_70B, QWEN3_30B_A3B, plan_for, write_config

GIB = 2**30
ONE_4090 = {"gpu_type": "4090", "host_memory": "32GiB"}


@pytest.mark.parametrize("config", [LLAMA_8B, QWEN3_30B_A3B | {"num_hidden_layers": 2}], ids=["dense", "experts"])
def test_parameters_are_counted_as_transformers_counts_them(config, tmp_path):
    counts = plan_for(tmp_path, config, quantization="nf4", **ONE_4090).as_json()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    assert counts["parameters"] - counts["trainable_parameters"] == model.num_parameters()


def test_nothing_is_given_up_where_there_is_room(tmp_path):
    plan = plan_for(tmp_path, LLAMA_8B, gpus=2, gpu_memory="80GiB", batch_size=4)
    placement = plan.placement
    assert (plan.layout, placement.pack_tokens, placement.compile) == ("replicate", 4096, True)
    assert (placement.recompute_layers, placement.offload_layers, placement.mlp_tokens) == (0, 0, None)


def test_a_base_is_sharded_within_a_node_before_it_is_sharded_across_nodes(tmp_path):
    assert plan_for(tmp_path, LLAMA_70B, nodes=4, gpus=8, gpu_type="A100-80GB").layout == "hybrid"


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (LLAMA_70B, {"gpus": 2, "host_memory": "32GiB"}),
        (LLAMA_8B, {"max_length": 131072, "host_memory": "64GiB"}),
    ],
    ids=["70B", "131,072 tokens"],
)
def test_the_headline_cases_fit_24_gib(config, options, tmp_path):
    plan = plan_for(tmp_path, config, quantization="nf4", gpu_memory="24GiB", **options)
    assert plan.fits
    assert plan.memory.host.optimizer == 0


def test_a_checkpoint_is_written_without_a_copy_only_when_the_host_is_short(tmp_path):
    options = {"tune": "full", "precision": "fp32", "offload": True, "gpus": 4, "gpu_type": "V100"}
    tight, roomy = (plan_for(tmp_path, LLAMA_2_7B, host_memory=size, **options) for size in ("173GB", "256GB"))
    assert (tight.fits, tight.placement.stage_checkpoints) == (True, False)
    assert roomy.memory.host.checkpoint == 12 * roomy.as_json()["parameters"]


@pytest.mark.parametrize("seed", range(12))
def test_options_win_and_a_plan_that_fits_is_within_its_limits(seed, tmp_path):
    pick = random.Random(seed).choice
    options = {
        "layout": pick(["replicate", "shard", "hybrid"]),
        "recompute": pick([True, False]),
        "offload": pick([True, False]),
        "compile": pick([True, False]),
        "pack_tokens": pick([1024, 3000]),
        "gpu_memory": pick([6, 12, 48]) * GIB,
        "host_memory": pick([16, 64]) * GIB,
    }
    config = LLAMA_8B | {"num_hidden_layers": 8}
    plan = plan_for(tmp_path, config, gpus=2, nodes=2, max_length=1024, batch_size=16, **options).as_json()
    placement = plan["placement"]
    assert placement["shard_ranks"] == {"replicate": 1, "hybrid": 2, "shard": 4}[options["layout"]]
    assert (placement["recompute_layers"], placement["offload_layers"]) == (
        8 * options["recompute"],
        8 * options["offload"],
    )
    assert (placement["compile"], placement["pack_tokens"]) == (options["compile"], options["pack_tokens"])
    assert plan["fits"] == (
        plan["device_bytes"] <= options["gpu_memory"] and plan["host_bytes"] <= options["host_memory"]
    )
    assert plan["device_bytes"] == sum(plan["breakdown"]["device"].values())


def test_each_remedy_fits_when_it_is_taken(tmp_path):
    options = {"gpus": 1, "gpu_memory": "10GiB", "host_memory": "8GiB", "offload": False}
    plan = plan_for(tmp_path, LLAMA_8B, **options)
    assert not plan.fits
    assert "--quantization nf4 fits" in plan.describe()
    assert len(plan.remedies) >= 3
    for remedy in plan.remedies:
        words = remedy[remedy.index("--") :].rstrip(")").split()
        changes = {name[2:]: value for name, value in zip(words[::2], words[1::2], strict=True)}
        assert plan_for(tmp_path, LLAMA_8B, **options | changes).fits, remedy


def test_train_refuses_before_it_looks_for_weights_and_plan_still_answers(llama, tmp_path):
    model = write_config(tmp_path / "model", LLAMA_8B)
    for path in llama.glob("tokenizer*"):
        (model / path.name).write_bytes(path.read_bytes())
    rows = write_token_rows(tmp_path / "rows.jsonl", 4)
    arguments = flags(model=model, dataset=rows, output_dir=tmp_path / "out", host_memory="2GiB", gpu_memory="1GiB")
    refusal = run_cli("train", *arguments, check=False)
    assert refusal.returncode == 2
    assert all(text in refusal.stderr for text in ("does not fit", "frozen weights", "2.00 GiB"))
    assert json.loads(run_cli("plan", *arguments, "--json").stdout)["fits"] is False


def test_a_small_step_is_one_pack_of_its_real_size_and_is_not_compiled(llama, tmp_path):
    rows = write_token_rows(tmp_path / "rows.jsonl", 8, shortest=30, longest=30)
    output = run_cli("plan", *flags(model=llama, dataset=rows, nproc=2, max_steps=10**6), "--json").stdout
    placement = json.loads(output)["placement"]
    assert (placement["pack_tokens"], placement["compile"]) == (120, False)


def test_the_plan_says_what_it_assumed_and_what_must_be_merged(tmp_path):
    text = plan_for(tmp_path, LLAMA_8B, use_dora=True, gpu_type="H100").describe()
    assert all(part in text for part in ("every example has 2,048 tokens", "--host_memory", "(DoRA)", "merged"))
    assert "merged" not in plan_for(tmp_path, LLAMA_8B, gpu_type="H100").describe()


def test_a_disk_without_room_for_one_checkpoint_does_not_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "free_disk_bytes", lambda _: 2**20)
    plan = plan_for(tmp_path, LLAMA_8B | {"num_hidden_layers": 1, "vocab_size": 512}, max_length=64)
    assert (plan.fits_memory, plan.fits, plan.remedies) == (True, False, ["an --output_dir on a larger disk"])


@pytest.mark.parametrize(
    ("name", "gigabytes", "precision"),
    [("A100-80GB", 80, "bf16"), ("Tesla V100-SXM2-32GB", 32, "fp16"), ("rtx4090", 24, "bf16"), ("t4", 16, "fp16")],
)
def test_gpus_are_found_by_the_names_that_people_use(name, gigabytes, precision):
    assert (find_gpu(name).gigabytes, find_gpu(name).has_bf16) == (gigabytes, precision == "bf16")


def test_an_unknown_gpu_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(UserError, match=r"A100.*--gpu_memory"):
        plan_for(tmp_path, LLAMA_8B, gpu_type="abacus")


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
            "sys/fs/cgroup/job/memory.max": "1000\n",
            "sys/fs/cgroup/job/memory.current": "700\n",
            "sys/fs/cgroup/job/memory.stat": "anon 400\nactive_file 100\ninactive_file 200\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/docker/a\n4:memory:/docker/a\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
            "sys/fs/cgroup/memory/memory.stat": "total_active_file 0\ntotal_inactive_file 300\n",
        },
    ],
    ids=["a job's parent group", "an older container"],
)
def test_a_cgroups_room_is_its_limit_less_what_cannot_be_dropped(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(hardware.cgroup_rooms(tmp_path)) == [600]


@pytest.mark.parametrize("variables", [{"MEM_PER_NODE": 1536}, {"MEM_PER_CPU": 512, "CPUS_ON_NODE": 3}], ids=str)
def test_slurms_limit_caps_the_host(variables, llama):
    environment = {f"SLURM_{name}": str(value) for name, value in variables.items()}
    plan = json.loads(run_cli("plan", "--model", llama, "--json", env=environment).stdout)
    assert plan["limits"]["host"] == pytest.approx(1536 * 2**20, abs=2**22)


def test_a_host_with_room_for_little_more_than_the_least_offloading_is_enough(tmp_path):
    options = {"quantization": "nf4", "gpus": 2, "gpu_memory": "24GiB", "batch_size": 2}
    plan = plan_for(tmp_path, LLAMA_70B, **options, host_memory="20GiB")
    assert plan.fits
    assert 20 < plan.placement.offload_layers < 40


def test_a_matmul_that_the_described_gpu_lacks_is_refused(tmp_path):
    with pytest.raises(UserError, match="matmul fp8 needs a newer GPU"):
        plan_for(tmp_path, LLAMA_8B, matmul="fp8", gpu_type="A100")


@pytest.mark.parametrize(("base_eos", "trained"), [(0, True), (2, False), ([0, 2], False)])
def test_an_end_of_turn_that_the_base_may_never_have_seen_is_planned_as_trained(base_eos, trained, tmp_path):
    model = tiny_model(tmp_path / "model", eos_token_id=base_eos)
    rows = write_rows(tmp_path / "rows.jsonl", [{"instruction": "Hi", "output": "Hello"}])
    plan = make_plan(Options(model=str(model), dataset=[str(rows)], chat_template="chatml").resolved())
    assert plan.estimator.inventory.head.trained == trained
