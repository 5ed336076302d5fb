"""Five setups from public bug reports of other trainers, with only the program's name changed."""

import json
import math
import os
import re
import shlex
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.support.commands import flags, read_metrics, run_cli, start_cli
from tests.support.launchers import assert_sharded, run_typed
from tests.support.models import tiny_model, write_rows
from tests.support.quantized import qwen1_model

# Wide enough for the linear layers to be most of the bytes, as in the real models.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
FSDP = {
    "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "fsdp_backward_prefetch": "BACKWARD_PRE",
    "fsdp_cpu_ram_efficient_loading": True,
    "fsdp_offload_params": True,
    "fsdp_sharding_strategy": "FULL_SHARD",
    "fsdp_state_dict_type": "SHARDED_STATE_DICT",
    "fsdp_sync_module_states": True,
}
OLD_FSDP = {"fsdp_backward_prefetch_policy": "BACKWARD_PRE", "fsdp_offload_params": True, "fsdp_sharding_strategy": 1}
ACCELERATE = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "FSDP", "num_machines": 1, "use_cpu": False}
FILES = {
    "1-accelerate.yaml": ACCELERATE | {"fsdp_config": FSDP, "mixed_precision": "bf16", "num_processes": 2},
    "4-accelerate.yaml": ACCELERATE | {"fsdp_config": OLD_FSDP, "mixed_precision": "no", "num_processes": 4},
    "5-accelerate.yaml": ACCELERATE | {"fsdp_config": FSDP, "mixed_precision": "fp16", "num_processes": 8},
    "2-run.yaml": {
        "dataset_path": ".",
        "max_seq_len": 3072,
        "output_dir": "./out",
        "report_to": "tensorboard",
        "learning_rate": 2e-4,
        "lr_scheduler_type": "constant",
        "warmup_ratio": 0.03,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "save_strategy": "epoch",
        "evaluation_strategy": "epoch",
        "bf16": True,
        "gradient_checkpointing": True,
        "fsdp": "full_shard auto_wrap offload",
        "fsdp_config": {"backward_prefetch": "backward_pre", "use_orig_params": "false"},
    },
}
SUMS = [(f"What is {n} + {n}?", f"It is {2 * n}.") for n in range(20)]
CHATS = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in SUMS]

OWN_LOOP = """
import sys, torch, shardtune
model = shardtune.load("MODEL", {options})
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
ids = torch.randint(3, 259, (2, 12), generator=torch.Generator().manual_seed(torch.distributed.get_rank()))
losses = []
for _ in range(3):
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
assert losses[2] < losses[0], losses
shardtune.save(model, "OUT")
"""


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("wide"), dtype=torch.bfloat16, max_position_embeddings=4096, **WIDE)


@pytest.fixture
def folder(tmp_path, wide_llama):
    """Has the reporters' own files where they lie beside the test data, and the keys that matter otherwise."""
    for name, content in FILES.items():
        original = Path(os.environ.get("SHARDTUNE_TEST_DATA", tmp_path), "../reported", name)
        (tmp_path / name).write_text(yaml.safe_dump(content))
        if original.exists():
            shutil.copyfile(original, tmp_path / name)
    (tmp_path / "MODEL").symlink_to(wide_llama)
    write_rows(tmp_path / "DATA.jsonl", CHATS)
    return tmp_path


def stored_bytes(model):
    return (model / "model.safetensors").stat().st_size


def finished_run(out, steps, **expected):
    options, metrics = yaml.safe_load((out / "run.yaml").read_text()), read_metrics(out)
    assert {name: options[name] for name in expected} == expected
    assert [line["step"] for line in metrics] == list(range(1, steps + 1))
    assert all(math.isfinite(line["loss"]) for line in metrics)
    return metrics


def assert_trained_adapter(out):
    tensors = load_file(out / "adapter_model.safetensors")
    assert all(tensor.abs().sum() > 0 and tensor.isfinite().all() for tensor in tensors.values())
    return tensors


def test_1_int8_from_trl(folder):
    run_typed(
        "accelerate launch --config_file 1-accelerate.yaml -m shardtune train --from trl "
        "--model_name_or_path MODEL --load_in_8bit --use_peft --dataset_name DATA.jsonl --output_dir OUT",
        folder,
    )
    finished_run(folder / "OUT", 6, quantization="int8", layout="shard", offload=True, precision="bf16", batch_size=16)
    assert_sharded(folder, 2, 0.65 * stored_bytes(folder / "MODEL"))
    assert_trained_adapter(folder / "OUT")


def test_1_int8_from_a_script(folder):
    (folder / "train.py").write_text(OWN_LOOP.format(options="quantization='int8', lora_r=16"))
    run_typed("accelerate launch --config_file 1-accelerate.yaml train.py", folder)
    assert_sharded(folder, 2, 0.8 * stored_bytes(folder / "MODEL"))
    assert_trained_adapter(folder / "OUT")


def test_2_qlora_resumes(folder):
    run = yaml.safe_load((folder / "2-run.yaml").read_text()) | {"model_id": "MODEL"}
    (folder / "2-run.yaml").write_text(yaml.safe_dump(run))
    write_rows(folder / "train_dataset.json", CHATS[:4])
    write_rows(folder / "test_dataset.json", CHATS[:1])
    command = "train --from run-fsdp-qlora --config 2-run.yaml"
    run_cli(*command.split(), "--nproc", 4, "--output_dir", "whole", cwd=folder)
    doomed = start_cli(*command.split(), "--nproc", 4, cwd=folder)
    while not (folder / "out/checkpoint-1").exists():
        assert doomed.process.is_alive(), doomed.wait().stderr
        time.sleep(0.005)
    os.killpg(doomed.pid, signal.SIGKILL)
    output = run_typed(f"torchrun --nproc_per_node 4 -m shardtune {command}", folder)
    assert re.search("Resuming from .* after step [12] of 3", output), output
    metrics = finished_run(folder / "out", 3, quantization="nf4", max_length=3072, lora_alpha=8, batch_tokens=24576)
    for name in ("loss", "eval_loss"):
        assert [line[name] for line in metrics] == [line[name] for line in read_metrics(folder / "whole")]
    assert len(assert_sharded(folder, 4, 0.55 * stored_bytes(folder / "MODEL"))) > 1


RECIPES = "train --from llama-recipes --model_name MODEL --use_peft --peft_method lora --use_fp16 --output_dir OUT "
RECIPES += "--enable_fsdp"


@pytest.fixture
def samsum(folder):
    """A local folder takes the place of the hub data set of the same name."""
    (folder / "knkarthick/samsum").mkdir(parents=True)
    rows = [{"id": index, "dialogue": q, "summary": a} for index, (q, a) in enumerate(SUMS)]
    write_rows(folder / "knkarthick/samsum/train.jsonl", rows[:4])
    write_rows(folder / "knkarthick/samsum/validation.jsonl", rows[4:5])
    (folder / "alpaca.json").write_text(json.dumps([{"instruction": q, "output": a} for q, a in SUMS[:3]]))
    return folder


def test_3_llama_recipes(samsum):
    run_typed(f"torchrun --nnodes 1 --nproc_per_node 4 -m shardtune {RECIPES} --quantization 4bit", samsum)
    metrics = finished_run(samsum / "OUT", 3, quantization="fp4", precision="fp16", lora_r=8)
    assert [line["learning_rate"] for line in metrics] == pytest.approx([1e-4, 0.85e-4, 0.85**2 * 1e-4])
    assert metrics[0]["trained_tokens"] == sum(len(answer) + 1 for _, answer in SUMS[:4])
    assert_sharded(samsum, 4, 0.45 * stored_bytes(samsum / "MODEL"))
    assert len(assert_trained_adapter(samsum / "OUT")) == 2 * 2 * 2


@pytest.mark.parametrize(
    ("more", "quantization", "precision"),
    [
        ("", "none", "fp16"),
        ("--pure_bf16", "none", "bf16"),
        ("--quantization 8bit --dataset alpaca_dataset --data_path alpaca.json", "int8", "fp16"),
    ],
)
def test_3_variants(samsum, more, quantization, precision):
    run_cli(*shlex.split(f"{RECIPES} {more} --nproc 4"), cwd=samsum)
    finished_run(samsum / "OUT", 3, quantization=quantization, precision=precision, layout="shard")
    assert_trained_adapter(samsum / "OUT")


def test_4_full_tuning(folder):
    run_typed(
        "shardtune train --accelerate_config 4-accelerate.yaml --tune full --max_length 2048 "
        "--model MODEL --dataset DATA.jsonl --output_dir OUT",
        folder,
    )
    finished_run(folder / "OUT", 9, precision="fp32", offload=True, nproc=4)
    assert assert_sharded(folder, 4, 2 * stored_bytes(folder / "MODEL")) == ["torch.float32"]
    assert load_file(folder / "OUT/model.safetensors").keys() == load_file(folder / "MODEL/model.safetensors").keys()


def test_4_full_tuning_from_a_script(folder):
    (folder / "train.py").write_text(OWN_LOOP.format(options="tune='full'"))
    run_typed("accelerate launch --config_file 4-accelerate.yaml train.py", folder)
    assert_sharded(folder, 4, 2 * stored_bytes(folder / "MODEL"))
    before, after = (load_file(folder / name / "model.safetensors") for name in ("MODEL", "OUT"))
    assert not any(torch.equal(before[key].float(), after[key].float()) for key in before if "proj" in key)


def test_5_first_generation_qwen_in_gptq(folder):
    """With steps, evaluations and a rate that make the best step an early one, as in a real run."""
    (folder / "MODEL").unlink()
    (folder / "MODEL").symlink_to(qwen1_model(folder, "gptq", **WIDE)[0])
    (folder / "data").mkdir()
    write_rows(
        folder / "data/sgpt.jsonl",
        [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in SUMS[:4]],
    )
    (folder / "data/dataset_info.json").write_text('{"sgpt": {"file_name": "sgpt.jsonl", "formatting": "sharegpt"}}')
    output = run_typed(
        """accelerate launch --config_file 5-accelerate.yaml -m shardtune train --from llama-factory
        --stage sft --do_train --model_name_or_path MODEL --dataset sgpt --dataset_dir data --template qwen
        --finetuning_type lora --lora_target q_proj,v_proj --output_dir OUT --overwrite_cache --overwrite_output_dir
        --cutoff_len 1024 --preprocessing_num_workers 16 --per_device_train_batch_size 1 --per_device_eval_batch_size 1
        --gradient_accumulation_steps 4 --lr_scheduler_type cosine --logging_steps 10 --warmup_steps 1
        --save_steps 1 --eval_steps 1 --evaluation_strategy steps --load_best_model_at_end --learning_rate 0.3
        --num_train_epochs 3.0 --max_samples 3000 --val_size 0.1 --ddp_timeout 180000000 --quantization_bit 4
        --plot_loss --fp16 --ddp_find_unused_parameters false --upcast_layernorm true""",
        folder,
    )
    assert output.count("No effect here: upcast_layernorm") == 1
    metrics = finished_run(folder / "OUT", 3, quantization="none", precision="fp16", batch_size=32, offload=True)
    best = min(metrics, key=lambda line: line["eval_loss"])["step"]
    assert best < 3 and f"Saved the adapter of step {best}," in output

    def loss_of(adapter):
        inputs = flags(model="MODEL", dataset="DATA.jsonl", chat_template="qwen", precision="fp32", adapter=adapter)
        return json.loads(run_cli("eval", "--json", *inputs, cwd=folder).stdout)["loss"]

    assert loss_of("OUT") == pytest.approx(loss_of(f"OUT/checkpoint-{best}"), abs=1e-5)
    assert loss_of("OUT") != pytest.approx(loss_of("OUT/checkpoint-3"), abs=1e-3)
    assert_sharded(folder, 8, 1.2 * stored_bytes(folder / "MODEL"))
    assert all(".attn.c_attn.lora_" in key for key in assert_trained_adapter(folder / "OUT"))
    assert (folder / "OUT/training_loss.png").is_file()
