"""The translation tables. Expected values are the other trainers' documented defaults."""

import dataclasses
import os
import random
import shlex

import pytest
from yaml import safe_dump

from shardtune.config.options import Options
from shardtune.config.trainers.accelerate import ACCELERATE
from shardtune.config.trainers.translate import TABLES
from shardtune.errors import UserError

TRL = "--from trl --model_name_or_path m"
FACTORY = "--from llama-factory --model_name_or_path m"
RECIPES = "--from llama-recipes --model_name m"
AXOLOTL = """
base_model: m
model_type: LlamaForCausalLM
load_in_8bit: false
load_in_4bit: true
strict: false
datasets:
  - path: a.json
    type: alpaca
  - path: hub/b
    type: alpaca
    split: extra
dataset_prepared_path:
val_set_size: 0.05
adapter: qlora
lora_model_dir:
sequence_len: 4096
sample_packing: true
pad_to_sequence_len: true
lora_r: 32
lora_alpha: 16
lora_target_modules:
lora_target_linear: true
wandb_project:
gradient_accumulation_steps: 4
micro_batch_size: 2
num_epochs: 2
optimizer: paged_adamw_8bit
learning_rate: 2e-4
bf16: auto
fp16:
gradient_checkpointing: true
resume_from_checkpoint:
flash_attention: true
warmup_ratio: 0.1
evals_per_epoch: 4
saves_per_epoch: 1
fsdp:
  - full_shard
  - auto_wrap
fsdp_config:
  fsdp_offload_params: true
  use_orig_params: false
special_tokens:
  pad_token: <pad>
  eos_token: <|im_end|>
"""


def check(options, **expected):
    assert {name: getattr(options, name) for name in expected} == expected


def test_trl_defaults(read):
    options = read(f"{TRL} --dataset_name d")
    check(options, tune="full", learning_rate=2e-5, batch_size=16, max_length=1024, precision="bf16", warmup_steps=0)
    check(options, train_on="completion", save_steps=500, save_total_limit=0, eval_strategy="no", eval_dataset=[])
    options = read(f"{TRL} --use_peft --load_in_4bit --fp16 --dataset_name d --evaluation_strategy steps")
    check(options, lora_r=16, lora_alpha=32, lora_dropout=0.05, lora_target_modules=["q_proj", "v_proj"])
    check(options, quantization="nf4", precision="fp16", eval_dataset=["d:test"], eval_steps=10)


def test_trl_yaml_flags_and_our_own_options(read, capsys):
    yaml = "max_seq_length: 64\npacking: true\nwarmup_ratio: 0.1\nuse_peft: true\ntf32: true\n"
    yaml += "gradient_checkpointing: false"
    options = read(
        f"{TRL} --config run.yaml --max_length 32 --lora_target_modules a b --nproc 3 --precision fp32", yaml
    )
    check(options, max_length=32, batch_tokens=8 * 3 * 32, batch_size=None, warmup_steps=0.1, recompute=False)
    check(options, lora_target_modules=["a", "b"], precision="fp32")
    told = capsys.readouterr().err
    assert (told.count("tf32"), told.count("no attention crosses packed examples")) == (1, 1)
    check(read(f"{TRL} run.yaml", "max_length: null"), max_length=None)


def test_preference_keys(read):
    options = read(f"{TRL} --objective dpo --use_peft --beta 0.2 --loss_type ipo")
    check(options, objective="dpo", learning_rate=1e-6, beta=0.2, loss_type="ipo", lora_dropout=0)
    check(read(f"{TRL} --objective kto --desirable_weight 2"), objective="kto", desirable_weight=2, shuffle=False)
    options = read(f"{FACTORY} --stage dpo --dpo_beta 0.3 --dpo_label_smoothing 0.1")
    check(options, objective="dpo", beta=0.3, label_smoothing=0.1)
    check(read(f"{FACTORY} --stage dpo --pref_loss orpo --pref_beta 0.2"), objective="orpo", beta=0.2)
    check(read(f"{FACTORY} --stage dpo --pref_loss simpo --simpo_gamma 0.9"), objective="simpo", simpo_gamma=0.9)
    check(read(f"{FACTORY} --stage kto --kto_rejected_weight 3"), objective="kto", undesirable_weight=3)
    check(read("run.yaml --from axolotl", "base_model: m\nrl: ipo\nrl_beta: 0.4"), loss_type="ipo", beta=0.4)


def test_llama_factory(read, capsys):
    yaml = "model_name_or_path: m\nlora_rank: 4\nlora_target: all\ndataset: a, b\ntemplate: qwen\nquantization_bit: 8"
    options = read("--from llama-factory run.yaml learning_rate=1e-4 --bf16", yaml)
    check(options, lora_r=4, lora_alpha=8, lora_target_modules=["all-linear"], dataset=["a", "b"], dataset_dir="data")
    check(options, learning_rate=1e-4, max_length=2048, overlong="cut_turns", quantization="int8", precision="bf16")
    assert options.system_prompt.startswith("You are Qwen")
    check(read("run.yaml --from llama-factory --finetuning_type full", yaml[:-20]), tune="full", learning_rate=5e-5)
    assert "No effect here: lora_rank" in capsys.readouterr().err


def test_a_quantized_checkpoint_is_used_as_stored(read, tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "gptq"}}')
    check(read("--from llama-factory --model_name_or_path . --quantization_bit 4"), quantization="none")
    assert "quantization_bit (the checkpoint is quantized already" in capsys.readouterr().err


def test_llama_recipes(read):
    options = read(f"{RECIPES} --use_peft --enable_fsdp --use_fp16")
    check(options, lora_r=8, lora_alpha=32, lora_dropout=0.05, learning_rate=1e-4, max_grad_norm=0, precision="fp16")
    check(options, lr_scheduler_type="epoch_decay", lr_scheduler_kwargs={"gamma": 0.85}, batch_tokens=4 * 2 * 4096)
    check(options, layout="shard", load_best_model_at_end=True, eval_dataset=["knkarthick/samsum:validation"])
    for flag, quantization in (("4bit", "fp4"), ("4bit --quant_type nf4", "nf4"), ("8bit", "int8"), ("", "int8")):
        check(read(f"{RECIPES} --use_peft --quantization {flag}"), quantization=quantization)
    options = read(
        f"{RECIPES} --use_peft --lora_config.r 2 --target_modules \"['a', 'b']\" --use_fp16 --pure_bf16 "
        "--batching_strategy padding --gradient_accumulation_steps 2 --max_train_step 8 --gradient_clipping"
    )
    check(
        options, lora_r=2, lora_target_modules=["a", "b"], precision="bf16", batch_size=16, max_steps=4, max_grad_norm=1
    )


def test_axolotl(read):
    options = read("run.yaml --from axolotl", AXOLOTL)
    check(options, quantization="nf4", lora_r=32, lora_alpha=16, lora_target_modules=["all-linear"], val_size=0.05)
    check(options, dataset=["a.json", "hub/b:extra"], chat_template="alpaca", overlong="drop", warmup_steps=0.1)
    check(options, batch_tokens=2 * 4 * 2 * 4096, lr_scheduler_type="cosine", eval_steps=1 / 8, save_strategy="epoch")
    check(options, layout="shard", offload=True, recompute=True, precision="auto", report_to=[])


def test_axolotl_keeps_an_evaluation_split_and_reads_qlora_as_4_bits(read):
    yaml = AXOLOTL.replace("load_in_4bit: true", "") + "test_datasets: [{path: hub/c, type: alpaca, split: train}]\n"
    check(read("run.yaml --from axolotl", yaml), quantization="nf4", eval_dataset=["hub/c:train"])


def test_axolotls_explicit_bits_win_over_qlora(read):
    yaml = AXOLOTL.replace("load_in_4bit: true", "").replace("load_in_8bit: false", "load_in_8bit: true")
    check(read("run.yaml --from axolotl", yaml), quantization="int8")


def test_our_own_schedule_replaces_the_decay_of_llama_recipes(read):
    check(read(f"{RECIPES} --lr_scheduler_type linear"), lr_scheduler_type="linear", lr_scheduler_kwargs={})


@pytest.mark.parametrize(
    ("line", "yaml", "message"),
    [
        ("--model m --cutoff_len 9 --learning_rate 1", None, "use --from llama-factory."),
        ("run.yaml", AXOLOTL, "use --from axolotl."),
        ("--model_name_or_path m --use_peft", None, "use --from trl."),
        ("--model_name m --use_peft", None, "use --from llama-recipes."),
        (f"{TRL} --lora_rank 4", None, "use --from llama-factory."),
        (f"{TRL} --pakcing", None, "Did you mean 'packing'?"),
        (f"{TRL} --neftune_noise_alpha 5", None, "--neftune_noise_alpha is '5', which shardtune cannot reproduce"),
        (f"{TRL} --optim adafactor", None, "the optimizer is AdamW"),
        (f"{TRL} --beta 0.1", None, "objective sft"),
        (f"{TRL} --objective dpo --loss_type hinge", None, "sigmoid or ipo"),
        (f"{TRL} --max_length 8 --max_seq_length 9", None, "set the same thing"),
        (f"{TRL} --per_device_train_batch_size x", None, "--per_device_train_batch_size is 'x'"),
        (f"{FACTORY} --finetuning_type freeze", None, "'lora' or 'full'"),
        (f"{FACTORY} --use_galore", None, "--use_galore"),
        (f"{RECIPES} --peft_method prefix", None, "or use lora"),
        ("run.yaml --from axolotl", AXOLOTL.replace("<|im_end|>", "</s>"), "remove eos_token"),
        ("run.yaml --from axolotl", AXOLOTL.replace("alpaca", "chat_template", 1), "one template"),
        ("--model m --accelerate_config run.yaml", "mixed_precision: fp8", "--matmul fp8"),
        ("--model m --accelerate_config run.yaml", "num_procs: 2", "run.yaml: num_procs"),
        ("--model m --from unsloth", None, "'llama-factory'"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_refusals(read, line, yaml, message):
    with pytest.raises(UserError) as error:
        read(line, yaml)
    assert message in str(error.value)


@pytest.mark.parametrize(("objective", "config"), [("sft", "SFTConfig"), ("dpo", "DPOConfig"), ("kto", "KTOConfig")])
def test_every_key_of_the_installed_trl_is_known_and_its_default_is_taken(read, objective, config):
    import trl

    fields = [f for c in (getattr(trl, config), trl.ModelConfig, trl.ScriptArguments) for f in dataclasses.fields(c)]
    fields = [field for field in fields if field.init]
    assert not [f.name for f in fields if not TABLES["trl"].knows(f.name) and f.name not in Options.model_fields]
    spelled = {f.name: f.default for f in fields if isinstance(f.default, str | int | float)}
    flags = " ".join(f"--{name}={shlex.quote(str(value))}" for name, value in spelled.items())
    start = f"{TRL} --objective {objective}"
    assert read(f"{start} {flags} --use_peft").model_dump() == read(f"{start} --use_peft").model_dump()


@pytest.mark.parametrize("trainer", [*TABLES, None])
def test_any_value_gives_options_or_one_message(read, trainer):
    table = TABLES.get(trainer, ACCELERATE)
    keys = [
        *table.keys.model_fields,
        *table.renamed,
        *(["objective", "adapter", "nproc", "val_size"] if trainer else []),
    ]
    values = [
        None,
        True,
        False,
        0,
        1,
        -1,
        0.5,
        "",
        "x",
        "FSDP",
        "a,b",
        [],
        ["x"],
        [{"path": 1}],
        {},
        {"x": [1]},
        [None],
    ]
    line = f"--model m --from {trainer} run.yaml" if trainer else "--model m --accelerate_config run.yaml"
    generator, outcomes = random.Random(0), set()
    for _ in range(200):
        chosen = {key: generator.choice(values) for key in generator.sample(keys, 2)}
        try:
            outcomes.add(type(read(line, safe_dump(chosen))))
        except UserError:
            outcomes.add(UserError)
    assert outcomes == {Options, UserError}


def test_accelerate_file(read):
    old = "distributed_type: FSDP\nmixed_precision: no\nnum_processes: 4\ngpu_ids: 2,3\nfsdp_config:\n"
    old += "  fsdp_sharding_strategy: 4\n  fsdp_offload_params: true\n  fsdp_backward_prefetch_policy: BACKWARD_PRE"
    check(read("--model m --accelerate_config run.yaml", old), nproc=4, layout="hybrid", offload=True, precision="fp32")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2,3"
    check(read("--model m --accelerate_config run.yaml --nproc 1 --offload auto"), nproc=1, offload="auto")
    check(read(f"{FACTORY} --accelerate_config run.yaml --bf16"), batch_size=32, precision="bf16")
    new = "distributed_type: FSDP\nmixed_precision: bf16\nnum_processes: 8\nnum_machines: 2\nmachine_rank: 1\n"
    new += "main_process_ip: 127.0.0.1\nfsdp_config:\n  fsdp_version: 2\n  fsdp_reshard_after_forward: false"
    check(read("--model m --accelerate_config run.yaml", new), nproc=4, layout="shard", precision="bf16", nodes=None)
    assert [os.environ[name] for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")] == ["1", "2", "127.0.0.1"]


def test_accelerate_environment(read):
    os.environ.update(ACCELERATE_USE_FSDP="true", ACCELERATE_MIXED_PRECISION="fp16", FSDP_OFFLOAD_PARAMS="true")
    os.environ.update(FSDP_SHARDING_STRATEGY="None", FSDP_RESHARD_AFTER_FORWARD="no_shard")
    check(read("--model m"), precision="fp16", offload=True, layout="replicate")
    check(read(f"{TRL} --bf16 false"), precision="fp16")
    check(read("--model m --precision fp32"), precision="fp32")


def test_the_scripts_bf16_gives_way_to_accelerate(read):
    line = "--from run-fsdp-qlora --model_id m"
    check(read(line), precision="bf16")
    os.environ["ACCELERATE_MIXED_PRECISION"] = "fp16"
    check(read(line), precision="fp16")
