"""Another trainer's config means here what it means there: its keys are translated or refused by name."""

import json
import os
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from yaml import safe_dump

from shardtune.adapters.tuning import Tuning
from shardtune.base.source import ModelSource
from shardtune.config.given import Setting
from shardtune.config.read import read_options
from shardtune.config.run_file import write_run_file
from shardtune.data.prepare import prepare_data
from shardtune.errors import UserError
from tests.support.chats import chat, texts, trained
from tests.support.commands import run_cli
from tests.support.models import write_rows
from tests.support.quantized import edit_json

TRL = "--from trl --model_name_or_path m"
FACTORY = "--from llama-factory --model_name_or_path m"


@pytest.fixture
def axolotl(read, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [chat("Two and two?", "<answer>Four</answer>")])
    usual = {"base_model": "m", "adapter": "lora", "datasets": [{"path": "rows.jsonl", "type": "chat_template"}]}
    return lambda flags="", **keys: read(f"--from axolotl run.yaml {flags}", safe_dump(usual | keys))


@pytest.fixture
def base_model(llama, tmp_path):
    """A model without a chat template."""
    folder = shutil.copytree(llama, tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    return str(folder)


def prepared(options):
    return prepare_data(options, 512)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.jsonl", '{"prompt": "Two and two? ", "completion": "Four."}'),
        ("train.jsonl", '{"prompt": "Which? ", "completion": "B", "options": ["x", "y"], "reasoning": "So."}'),
        ("train.jsonl", '{"text": "A dull film.", "label": "negative"}'),
        ("train.txt", "One line.\nAnother line.\n"),
    ],
    ids=["prompt", "other columns", "label", "lines"],
)
def test_trl_rows_get_the_tokens_that_trl_trains_on(read, llama, tmp_path, name, content):
    from datasets import load_dataset
    from trl import SFTConfig, SFTTrainer

    (tmp_path / "rows").mkdir()
    (tmp_path / "rows" / name).write_text(content)
    rows = load_dataset(str(tmp_path / "rows"), split="train", cache_dir=str(tmp_path / "cache"))
    config = SFTConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, report_to=[])
    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)
    trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    batches = [trainer.data_collator([row]) for row in trainer.train_dataset]
    ours = [example.sequences[0] for example in prepared(read(f"{TRL} --dataset_name rows")).train]
    assert [(each.input_ids.tolist(), each.labels[1:].tolist()) for each in ours] == [
        (batch["input_ids"][0].tolist(), batch["labels"][0, 1:].tolist()) for batch in batches
    ]


def test_llama_factory_templates_text_prompts_and_reads_text_by_lines(read, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"prompt": "Q", "completion": "A", "options": ["x", "y"]}])
    (tmp_path / "b.txt").write_text("One line.\nAnother line.\n")
    registry = {
        "a": {"file_name": "a.jsonl", "columns": {"prompt": "prompt", "response": "completion"}},
        "b": {"file_name": "b.txt", "columns": {"prompt": "text"}},
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps(registry))
    (text,) = texts(prepared(read(f"{FACTORY} --dataset_dir . --dataset a --template chatml")))
    assert text.endswith("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n")
    assert len(prepared(read(f"{FACTORY} --dataset_dir . --dataset b --stage pt")).train) == 2


def test_axolotl_reads_rows_by_their_type(axolotl, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"text": "A dull film.", "prompt": "Q", "completion": "A"}])
    (text,) = texts(prepared(axolotl(datasets=[{"path": "a.jsonl", "type": "completion"}])))
    assert "A dull film." in text
    write_rows(tmp_path / "b.jsonl", [{"prompt": "Sum? ", "chosen": "Four", "rejected": "Five"}])
    assert "Sum? Four" in texts(prepared(axolotl(rl="dpo", datasets=[{"path": "b.jsonl"}])))[0]
    typed = {"path": "b.jsonl", "type": "chat_template.default"}
    assert "<|im_start|>assistant\nFour" in texts(prepared(axolotl(rl="dpo", datasets=[typed])))[0]


def test_our_own_rule_for_text_wins(read):
    options = read(f"{TRL} --text_prompts template --text_unit file --other_columns infer")
    assert (options.text_prompts, options.text_unit, options.other_columns) == ("template", "file", "infer")


@pytest.mark.parametrize(
    ("flags", "reference"),
    [
        ("--stage dpo --adapter_name_or_path sft", "base"),
        ("--stage kto --adapter_name_or_path sft", "base"),
        ("--stage dpo --adapter_name_or_path sft --reference start", "start"),
        ("--stage dpo --adapter_name_or_path sft --pref_loss orpo", "start"),
        ("--stage sft --adapter_name_or_path sft", "start"),
        ("--stage dpo --finetuning_type full", "start"),
    ],
)
def test_llama_factorys_reference_has_the_adapter_off(read, flags, reference):
    assert read(f"{FACTORY} {flags}").reference == reference


def adapted(options):
    return Tuning.from_options(options, ModelSource(options).skeleton()).target_modules


def adapted_by_peft(folder, targets):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), LoraConfig(target_modules=targets))
    return set(model.targeted_module_names)


def test_axolotls_listed_modules_join_the_linear_ones(axolotl, llama):
    options = axolotl(lora_target_linear=True, lora_target_modules=["embed_tokens", "lm_head", "q_proj", "qkv_proj"])
    assert set(adapted(options)) == adapted_by_peft(llama, "all-linear") | {"model.embed_tokens", "lm_head"}


@pytest.mark.parametrize("pattern", [r"model.layers.[\d]+.(mlp|self_attn).(up|q|o)_proj", r".*\.1{1,2}\.mlp\.[gu].*"])
def test_a_regular_expression_names_the_modules_that_it_does_in_peft(axolotl, read, llama, pattern):
    expected = adapted_by_peft(llama, pattern)
    assert set(adapted(axolotl(lora_target_modules=pattern))) == expected
    assert set(adapted(read(f"{TRL} --use_peft --lora_target_modules '{pattern}'"))) == expected
    with pytest.raises(UserError, match="not a name or a regular expression"):
        adapted(axolotl(lora_target_modules=pattern + "("))


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"path": "org/set", "data_files": "rows.jsonl"}, ["hf://datasets/org/set/rows.jsonl"]),
        (
            {"path": "org/set", "data_files": "rows.jsonl", "split": "train[:10%]"},
            ["hf://datasets/org/set/rows.jsonl:train[:10%]"],
        ),
        (
            {"path": "org/set", "data_files": ["a.json", "b/*.json"], "split": "train"},
            ["hf://datasets/org/set/a.json", "hf://datasets/org/set/b/*.json"],
        ),
        ({"path": "json", "data_files": "rows.jsonl"}, ["{here}/rows.jsonl"]),
        ({"path": ".", "data_files": "rows.jsonl"}, ["{here}/rows.jsonl"]),
    ],
)
def test_data_files_belong_to_the_entrys_path(axolotl, read, tmp_path, entry, expected):
    expected = [name.format(here=tmp_path) for name in expected]
    assert axolotl(datasets=[entry]).dataset == expected
    assert read(f"{TRL} run.yaml", safe_dump({"datasets": [entry]})).dataset == expected


@pytest.mark.parametrize(
    "keys",
    [
        {"wandb_project": "private", "wandb_mode": "disabled"},
        {"wandb_project": "private", "wandb_mode": "offline"},
        {"use_wandb": True, "wandb_mode": "dryrun"},
        {"wandb_project": "private", "use_wandb": False},
        {"wandb_project": "", "wandb_entity": "team"},
    ],
)
def test_axolotl_uploads_nothing_unless_asked(axolotl, read, tmp_path, keys):
    options = axolotl(use_tensorboard=True, **keys)
    write_run_file(options, tmp_path / "run.yaml")
    assert options.report_to == read("run.yaml").report_to == ["tensorboard"]


def test_an_upload_goes_where_the_config_says(axolotl):
    assert axolotl(wandb_project="private", wandb_entity="team").report_to == ["wandb"]
    assert (os.environ["WANDB_PROJECT"], os.environ["WANDB_ENTITY"]) == ("private", "team")
    assert axolotl("--report_to wandb", wandb_mode="offline").report_to == ["wandb"]
    assert os.environ["WANDB_MODE"] == "offline"


def test_trls_env_directs_wandb_and_sets_nothing_else(read, capsys):
    line = f"{TRL} run.yaml --report_to wandb"
    assert read(line, "env: {WANDB_MODE: offline}").report_to == []
    assert read(line, "env: {WANDB_DISABLED: true}").report_to == []
    assert read(line, "env: {WANDB_PROJECT: private, OTHER: x}").report_to == ["wandb"]
    assert (os.environ["WANDB_PROJECT"], os.environ.get("OTHER")) == ("private", None)
    assert "No effect here: env.OTHER" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"sets WANDB_BASE_URL\. Set it in the environment too"):
        read(line, "env: {WANDB_BASE_URL: own-server}")
    os.environ["WANDB_BASE_URL"] = "own-server"
    assert read(line).report_to == ["wandb"]


@pytest.mark.parametrize(
    "plugin",
    [
        "axolotl.integrations.spectrum.SpectrumPlugin",
        "axolotl.integrations.grokfast.GrokfastPlugin",
        "axolotl.integrations.densemixer.DenseMixerPlugin",
        "axolotl.integrations.kd.KDPlugin",
        "mine.liger.LigerPlugin",
    ],
)
def test_only_plugins_known_to_leave_the_result_alone_are_accepted(axolotl, capsys, plugin):
    harmless = ["axolotl.integrations.liger.LigerPlugin"]
    with pytest.raises(UserError, match=f"remove {plugin},"):
        axolotl(plugins=[*harmless, plugin])
    assert axolotl(plugins=harmless, liger_rope=True) == axolotl()
    assert "plugins: LigerPlugin" in capsys.readouterr().err


def test_axolotls_tokens_are_words_and_its_system_message_is_in_no_row(axolotl, capsys):
    data = prepared(axolotl(tokens=["<answer>", "</answer>"], default_system_message="Talk like a pirate."))
    ids = data.tokenizer.encode("<answer></answer>", add_special_tokens=False)
    assert (len(ids), data.tokenizer.decode(ids, skip_special_tokens=True)) == (2, "<answer></answer>")
    assert trained(data)[0].startswith("<answer>Four</answer>")
    assert "pirate" not in texts(data)[0]
    assert "No effect here: default_system_message" in capsys.readouterr().err
    assert "pirate" in texts(prepared(axolotl("--system_prompt 'Talk like a pirate.'")))[0]


def test_llama_factorys_tokens_add_up(read):
    assert read(f"{FACTORY} --add_tokens [A] --new_special_tokens [B],[C]").added_tokens == ["[A]", "[B]", "[C]"]


def test_the_models_template_stands_in_only_for_its_own_family(axolotl, read, base_model, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }}")
    assert read(f"{FACTORY} --template llama2").chat_template is None
    for line in (f"{FACTORY} --template vicuna", f"{FACTORY} --template llama2 --model_name_or_path {base_model}"):
        with pytest.raises(UserError, match=r"it lacks the template .* add --chat_template FILE"):
            read(line)
        assert read(f"{line} --chat_template own.jinja").chat_template == str(tmp_path / "own.jinja")
    with pytest.raises(UserError, match="it lacks the template gemma3"):
        axolotl(chat_template="gemma3")
    assert axolotl("--chat_template own.jinja", chat_template="gemma3").chat_template == str(tmp_path / "own.jinja")
    fallback = "tokenizer_default_fallback_chatml"
    assert axolotl(chat_template=fallback).chat_template is None
    assert axolotl(chat_template=fallback, base_model=base_model).chat_template == "chatml"


@pytest.mark.parametrize(
    ("line", "refused", "advised"),
    [
        (FACTORY, "adapter_name_or_path: a,b", "adapter_name_or_path: b"),
        (FACTORY, "ignore_pad_token_for_loss: false", "ignore_pad_token_for_loss: true"),
        (FACTORY, "template: empty", "template: empty\nchat_template: none"),
        (FACTORY, "deepspeed: {scheduler: {type: WarmupLR}}", "deepspeed: {}\nlr_scheduler_type: constant"),
        (TRL, "deepspeed: {optimizer: {type: Lamb}}", "deepspeed: {optimizer: {type: AdamW}}"),
        (TRL, "accelerator_config: {split_batches: true}", "accelerator_config: {even_batches: true}\nbatch_size: 8"),
        (TRL, "max_prompt_length: 128", "max_prompt_length:"),
        (TRL, "datasets: [{path: a/b, data_files: c, split: test}]", "datasets: [{path: a/b, data_files: c}]"),
        (
            "--from axolotl --model m",
            "datasets: [{path: a/b, data_files: [c, d], split: 'train[:9]'}]",
            "datasets: [{path: a/b, data_files: c, split: 'train[:9]'}, {path: a/b, data_files: d}]",
        ),
        ("--from axolotl --model m", "liger_use_token_scaling: true", "liger_rope: true"),
        ("--from axolotl --model m", "chat_template: jinja", "chat_template: jinja\nchat_template_jinja: '{{ 1 }}'"),
    ],
)
def test_a_key_that_would_change_the_result_is_refused_by_name(read, line, refused, advised):
    with pytest.raises(UserError, match=f"run.yaml: {refused.partition(':')[0]} is .* cannot reproduce"):
        read(f"{line} run.yaml", refused)
    assert read(f"{line} run.yaml", advised).model


def test_a_deepspeed_file_is_read_for_its_schedule(read, axolotl, tmp_path):
    accelerate = "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}"
    readers = [
        lambda: axolotl(deepspeed="ds.json"),
        lambda: read(f"{TRL} --deepspeed ds.json"),
        lambda: read("--model m --accelerate_config run.yaml", accelerate),
    ]
    for reader in readers:
        (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2}}')
        assert reader().model
        (tmp_path / "ds.json").write_text('{"scheduler": {"type": "WarmupLR"}}')
        with pytest.raises(UserError, match="remove its `scheduler`"):
            reader()


@pytest.mark.parametrize("trainer", ["trl", "llama-factory", "run-fsdp-qlora"])
@pytest.mark.parametrize("key", ["use_cpu", "no_cuda"])
def test_use_cpu_hides_the_gpus_before_ranks_are_counted(read, monkeypatch, trainer, key):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)

    def step_size(use_cpu):
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
        flags = {name: Setting(value, name) for name, value in {"from": trainer, "model": "m", key: use_cpu}.items()}
        options = read_options([], flags, lambda _: 2 if os.environ["CUDA_VISIBLE_DEVICES"] else 1)
        return options.batch_size or options.batch_tokens

    assert step_size(False) == 2 * step_size(True)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.raises(UserError, match="uses a GPU already"):
        step_size(True)


def test_an_axolotl_config_with_listed_embeddings_trains(llama, tmp_path):
    config = {"base_model": str(llama), "adapter": "lora", "lora_target_linear": True, "max_steps": 1}
    config |= {"lora_target_modules": ["embed_tokens", "lm_head"], "wandb_project": "private", "wandb_mode": "disabled"}
    config |= {"datasets": [{"path": "rows.jsonl", "type": "chat_template"}]}
    write_rows(tmp_path / "rows.jsonl", [chat("Two and two?", "Four")])
    (tmp_path / "axolotl.yaml").write_text(safe_dump(config))
    run_cli("train", "--from", "axolotl", "axolotl.yaml", cwd=tmp_path)
    saved = json.loads((tmp_path / "model-out/adapter_config.json").read_text())
    assert {"embed_tokens", "lm_head", "q_proj", "down_proj"} <= set(saved["target_modules"])
    assert not (tmp_path / "model-out/wandb").exists()
