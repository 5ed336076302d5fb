"""The merged model, loaded by Transformers alone, against PEFT and against the run's own evaluation."""

import json
import resource
import shutil
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardtune.errors import RunError, UserError
from tests.support.commands import run_cli, train
from tests.support.models import tiny_model, write_rows
from tests.support.quantized import quantized_model
from tests.support.reference import load_peft, mean_loss
from tests.support.runs import export, logits, peft_run

TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
ON_EXPERTS = {"target_modules": ["v_proj"], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
# The model, the adapter, and whether the result is tied.
VARIANTS = {
    "patterns": (TIED, {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {r"1\.self_attn\.q_proj": 20}}, True),
    "rslora": ({}, {"use_rslora": True}, False),
    "dora": ({}, {"use_dora": True}, False),
    "conv1d": ({"model_type": "gpt2"}, {"use_dora": True, "fan_in_fan_out": True}, True),
    "saved head": (TIED, {"modules_to_save": ["lm_head", "norm"]}, False),
    "saved embedding": (TIED, {"modules_to_save": ["embed_tokens"]}, False),
    "saved and tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "tied tokens": (TIED, {"trainable_token_indices": [10, 255, 3]}, True),
    "untied tokens": ({}, {"trainable_token_indices": {"embed_tokens": [10], "lm_head": [17, 4]}}, False),
    "tied head": (TIED, {"target_modules": ["lm_head", "q_proj"]}, False),
    "embedding": ({"model_type": "gemma2"}, {"target_modules": ["embed_tokens"]}, False),
    "experts": ({"model_type": "mixtral", **EXPERTS}, ON_EXPERTS | {"rank_pattern": {"gate_up_proj": 6}}, False),
    "experts and router": ({"model_type": "mixtral", **EXPERTS}, {}, False),
    "swapped experts": ({"model_type": "llama4_text", "intermediate_size_mlp": 48, **EXPERTS}, ON_EXPERTS, False),
    "transposed experts": ({"model_type": "gpt_oss", **EXPERTS}, ON_EXPERTS, False),
}
CHAT = [{"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "<think>Yes"}]}] * 2


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    return peft_run(llama, tmp_path_factory.mktemp("run"), {"quantization": "nf4"})


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_adapter_merges_to_pefts_logits(variant, tmp_path, monkeypatch):
    monkeypatch.setattr("shardtune.export.writer.PIECE_ELEMENTS", 3000)
    config, lora, is_tied = VARIANTS[variant]
    base = tiny_model(tmp_path / "base", **config)
    run = peft_run(base, tmp_path / "run", **lora)
    merged = AutoModelForCausalLM.from_pretrained(export(run, tmp_path / "merged"), attn_implementation="eager")
    torch.testing.assert_close(logits(merged), logits(load_peft(base, run)), rtol=0, atol=1e-4)
    assert merged.config.tie_word_embeddings == is_tied


@pytest.mark.parametrize("base", ["trained", "original"])
def test_the_base_is_the_decoded_or_the_original_one(base, run, llama, tmp_path):
    merged = AutoModelForCausalLM.from_pretrained(export(run, tmp_path / "merged", base=base))
    torch.testing.assert_close(logits(merged), logits(load_peft(llama, run, base == "trained")), rtol=0, atol=1e-4)


def test_the_original_of_a_quantized_checkpoint_must_be_named(tmp_path):
    quantized, dense = quantized_model(tmp_path, "awq")
    run = peft_run(dense, tmp_path / "run")
    (run / "run.yaml").write_text(f"model: {quantized}")
    with pytest.raises(UserError, match="--model"):
        export(run, tmp_path / "merged", base="original")
    merged = export(run, tmp_path / "merged", base="original", model=str(dense), scheme="bf16")
    assert AutoModelForCausalLM.from_pretrained(merged).dtype == torch.bfloat16


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_new_tokens_template_and_stop_tokens_come_out_as_trained(tune, tmp_path):
    base = tiny_model(tmp_path / "base", vocab_size=259, **TIED)
    run, data = tmp_path / "run", write_rows(tmp_path / "chat.jsonl", CHAT)
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<stop>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    options = {"added_tokens": "<think>,<stop>", "chat_template": template, "tune": tune, "learning_rate": 1e-2}
    metrics = train(
        run, model=base, dataset=data, eval_dataset=data, max_steps=2, save_steps=1, eval_steps=1, **options
    )
    rows = [json.loads(line) for line in run_cli("data", run / "run.yaml", "--json").stdout.splitlines()]
    for folder, step in ((run, metrics[1]), (run / "checkpoint-1", metrics[0])):
        merged = export(folder, tmp_path / f"merged{step['step']}")
        model, tokenizer = AutoModelForCausalLM.from_pretrained(merged), AutoTokenizer.from_pretrained(merged)
        assert mean_loss(model, rows).item() == pytest.approx(step["eval_loss"], abs=1e-4)
        assert tokenizer.apply_chat_template(CHAT[0]["messages"])["input_ids"] == rows[0]["input_ids"]
        assert tokenizer.convert_tokens_to_ids("<stop>") in model.generation_config.eos_token_id
        assert model.config.tie_word_embeddings


def test_nothing_is_replaced(run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt", run):
        with pytest.raises(UserError, match="exists already"):
            export(run, target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_empty_folder_is_filled_and_a_killed_exports_draft_removed(run, tmp_path):
    (tmp_path / ".shardtune-export/files").mkdir(parents=True)
    (tmp_path / ".shardtune-export/files/model-00001.partial").touch()
    names = {path.name for path in export(run, tmp_path).iterdir()}
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= names
    assert not any(name.startswith(".") or name.endswith(".partial") for name in names)


def test_the_draft_of_a_killed_export_to_another_name_is_removed(run, tmp_path):
    (tmp_path / ".shardtune-export-other/files").mkdir(parents=True)
    export(run, tmp_path / "merged")
    assert [path.name for path in tmp_path.iterdir()] == ["merged"]


@pytest.mark.parametrize("format", ["merged", "gguf"])
def test_a_full_disk_leaves_nothing(format, run, tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(RunError, match="cannot write"):
            export(run, tmp_path / "merged", format=format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "named"),
    [({"scheme": "int4"}, "no scheme int4"), ({"nproc": 2}, "--nproc"), ({"check": True}, "needs the run's data")],
)
def test_options_that_cannot_apply_are_refused_first(options, named, run, tmp_path):
    with pytest.raises(UserError, match=named):
        export(run, tmp_path / "merged", **options)
    assert not list(tmp_path.iterdir())


def test_a_run_without_a_result_or_with_another_base_is_refused(run, tmp_path):
    with pytest.raises(UserError, match="does not fit"):
        export(run, tmp_path / "merged", model=str(tiny_model(tmp_path / "other", intermediate_size=64)))
    shutil.copy(run / "run.yaml", tmp_path)
    (tmp_path / "checkpoint-7").mkdir()
    with pytest.raises(UserError, match="checkpoint-7"):
        export(tmp_path, tmp_path / "merged")
