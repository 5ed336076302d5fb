"""What is used is what was trained: a run brings its base, quantization, template and system prompt."""

import json
import os
import re
import shutil

import huggingface_hub
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import shardtune
from shardtune.adapters.base_check import sample_tensors
from shardtune.config import adapter_folder
from shardtune.config.options import Options
from shardtune.runs.resume import pinned_inputs
from tests.support.commands import flags, read_metrics, run_cli, run_ranks, train
from tests.support.models import tiny_model, token_rows, write_rows
from tests.support.reference import load_base, load_peft, log_probability, write_adapter

CHATS = [
    {"messages": [{"role": "user", "content": f"{n} + {n}?"}, {"role": "assistant", "content": str(2 * n)}]}
    for n in range(6)
]
TRAINED_WITH = {"quantization": "nf4", "system_prompt": 'Say ```"it"```.', "chat_template": "llama3"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished run on its own copy of a base, with the same rows for training and for evaluation."""
    folder = tmp_path_factory.mktemp("using")
    rows = write_rows(folder / "rows.jsonl", CHATS)
    options = {
        "model": tiny_model(folder / "model", intermediate_size=128),
        "dataset": rows,
        "eval_dataset": rows,
        "learning_rate": 1e-2,
    }
    train(folder / "out", **options, **TRAINED_WITH, max_steps=3, save_steps=3)
    return folder / "out"


def evaluate(*arguments):
    result = run_cli("eval", *arguments, "--json", "--precision", "fp32")
    return json.loads(result.stdout)["loss"], result.stderr


@pytest.mark.parametrize("name", ["", "run.yaml", "checkpoint-3", pytest.param("adapter", marks=pytest.mark.gpu)])
def test_eval_scores_what_the_run_trained_and_says_so(run, name):
    arguments = flags(adapter=run, dataset=run.parent / "rows.jsonl") if name == "adapter" else [run / name]
    loss, said = evaluate(*arguments)
    assert loss == pytest.approx(read_metrics(run)[-1]["eval_loss"], abs=1e-4)
    assert f"in nf4 with the adapter {run}" in said


@pytest.mark.parametrize("override", [{"quantization": "none"}, {"system_prompt": ""}], ids=str)
def test_an_option_overrides_what_the_run_brings(run, override):
    through_adapter = evaluate(*flags(adapter=run, dataset=run.parent / "rows.jsonl", **override))[0]
    assert evaluate(run, *flags(**override))[0] == pytest.approx(through_adapter, abs=1e-6)
    assert through_adapter != pytest.approx(read_metrics(run)[-1]["eval_loss"], abs=1e-3)


@pytest.mark.parametrize(
    "prompts", [{"chat_template": "none"}, {"chat_template": "alpaca", "text_prompts": "raw"}], ids=str
)
def test_eval_joins_text_prompts_as_the_run_did(llama, tmp_path, prompts):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "1 + 1 =", "completion": " 2"}])
    (step,) = train(tmp_path / "out", model=llama, dataset=rows, eval_dataset=rows, max_steps=1, **prompts)
    assert evaluate(tmp_path / "out")[0] == pytest.approx(step["eval_loss"], abs=1e-5)


def test_a_new_run_starts_where_its_adapter_ended(run, tmp_path):
    metrics = train(tmp_path, adapter=run, dataset=run.parent / "rows.jsonl", max_steps=1, nproc=2)
    assert metrics[0]["loss"] == pytest.approx(read_metrics(run)[-1]["eval_loss"], abs=1e-4)
    assert yaml.safe_load((tmp_path / "run.yaml").read_text())["system_prompt"] == TRAINED_WITH["system_prompt"]


def test_the_cards_code_gives_the_reply_of_chat(run, capsys):
    code = re.search(r"^(`{3,})python\n(.*?)^\1$", (run / "README.md").read_text(), re.DOTALL | re.MULTILINE)[2]
    scope = {}
    exec(code.replace("path/to/this/folder", str(run)).replace("max_new_tokens=64", "max_new_tokens=6"), scope)
    assert scope["messages"][0] == {"role": "system", "content": TRAINED_WITH["system_prompt"]}
    assert scope["model"].config.quantization_config.bnb_4bit_quant_type == "nf4"
    replied = run_cli("chat", run, "--prompt", "Hello", "--max_new_tokens", 6).stdout
    assert shardtune.console.printable(capsys.readouterr().out) == replied


def test_every_tensor_is_sampled_however_the_files_are_cut(llama, tmp_path):
    weights = load_file(llama / "model.safetensors")
    whole = sample_tensors([llama / "model.safetensors"])
    for name, tensor in weights.items():
        save_file({name: -tensor}, tmp_path / "one.safetensors")
        torch.save({key: value for key, value in weights.items() if key != name}, tmp_path / "rest.bin")
        changed = sample_tensors([tmp_path / "one.safetensors", tmp_path / "rest.bin"])
        assert [key for key in whole if whole[key] != changed[key]] == [name]


def test_a_changed_base_is_refused_wherever_it_is_used(run, tmp_path):
    moved = shutil.copytree(run.parent / "model", tmp_path / "moved")
    assert evaluate(run, "--model", moved)[0] == pytest.approx(read_metrics(run)[-1]["eval_loss"], abs=1e-4)
    weights = load_file(moved / "model.safetensors")
    weights["model.layers.1.input_layernorm.weight"] *= -1
    save_file(weights, moved / "model.safetensors", {"format": "pt"})
    rows = run.parent / "rows.jsonl"
    for command in (
        ["eval", run],
        ["chat", run, "--prompt", "Hello"],
        ["export", run / "checkpoint-3", "--to", tmp_path / "merged"],
        ["train", *flags(adapter=run, dataset=rows, output_dir=tmp_path / "next")],
    ):
        result = run_cli(*command, "--model", moved, check=False)
        assert result.returncode == 2 and "layers.1.input_layernorm" in result.stderr, result.stderr
    copy = shutil.copytree(run, tmp_path / "copy")
    resumed = run_cli("train", copy / "run.yaml", *flags(model=moved, output_dir=copy), check=False)
    assert "holds a different run" in resumed.stderr
    # The message's advice.
    (copy / "base_model.json").unlink()
    evaluate(*flags(adapter=copy, model=moved, dataset=rows))


def test_a_hub_adapter_is_pinned_to_the_commit_that_the_run_began_with(tmp_path, monkeypatch):
    def download(name, revision=None, **_):
        return tmp_path / (revision or "moved-on")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(adapter_folder, "_snapshot", adapter_folder._snapshot.__wrapped__)
    options = Options(model="base", adapter="someone/adapter")
    assert pinned_inputs(options, None)[0]["adapter"] == "someone/adapter@moved-on"
    saved = {"options": {"model": "base", "revision": None, "adapter": "someone/adapter@first"}, "began": "2026-01-01"}
    resumed = pinned_inputs(options, saved)[0]["adapter"]
    assert adapter_folder.adapter_folder(resumed) == tmp_path / "first"


def test_the_reference_may_be_the_base_without_the_adapter(llama, tmp_path):
    good, bad = token_rows(2)
    pair = {f"{side}_{name}": ids for side, row in (("chosen", good), ("rejected", bad)) for name, ids in row.items()}
    adapter = write_adapter(llama, tmp_path / "adapter")
    options = {"model": llama, "adapter": adapter, "dataset": write_rows(tmp_path / "rows.jsonl", [pair])}
    (step,) = train(tmp_path / "out", **options, objective="dpo", reference="base", max_steps=1, nproc=2)
    gain = log_probability(load_peft(llama, adapter), good) - log_probability(load_base(llama), good)
    assert step["rewards/chosen"] == pytest.approx(0.1 * gain.item(), abs=1e-4)


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_eval_compares_a_preference_run_with_the_reference_that_it_had(llama, tmp_path, tune):
    good, bad = token_rows(2)
    pair = {f"{side}_{name}": ids for side, row in (("chosen", good), ("rejected", bad)) for name, ids in row.items()}
    rows, out = write_rows(tmp_path / "rows.jsonl", [pair]), tmp_path / "out"
    start = {"adapter": write_adapter(llama, tmp_path / "adapter")} if tune == "lora" else {"tune": "full"}
    options = {"model": llama, "dataset": rows, "eval_dataset": rows, "objective": "dpo", "learning_rate": 1e-3}
    last = train(out, **options, **start, max_steps=2)[-1]
    margin = json.loads(run_cli("eval", out, "--json").stdout)["rewards/margins"]
    assert margin == pytest.approx(last["eval_rewards/margins"], abs=1e-4) and margin > 0.01
    if tune == "full":
        assert "Give it as --model" in run_cli("eval", "--adapter", out, "--dataset", rows, check=False).stderr


def test_an_adapter_makes_no_room_for_tokens_that_have_no_row(tmp_path):
    model = tiny_model(tmp_path / "model", vocab_size=200)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5, 230, 7], "labels": [5, 230, 7]}])
    result = run_cli("eval", *flags(adapter=write_adapter(model, tmp_path / "adapter"), dataset=rows), check=False)
    assert result.returncode == 2 and "token id 230" in result.stderr


def use_two_models_and_train(model, rows, folder):
    ids = torch.tensor([token_rows(1, shortest=30)[0]["input_ids"]])
    first = shardtune.load(model, precision="fp32", compile=False)
    before = first(input_ids=ids).logits
    shardtune.model.assembly.check_hardware = lambda *_: None
    shardtune.load(model, precision="fp32", compile=False, matmul="int8")
    state = torch.get_rng_state()
    shardtune.train(model=model, dataset=rows, output_dir=folder, max_steps=2, lora_dropout=0.1)
    is_state_kept = torch.equal(state, torch.get_rng_state())
    shardtune.load(model, precision="fp32", compile=False, matmul="int8")
    return torch.equal(before, first(input_ids=ids).logits), is_state_kept


def test_models_and_runs_in_one_process_leave_each_other_alone(llama, rows, tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
    assert run_ranks(1, use_two_models_and_train, llama, rows, tmp_path) == [(True, True)]
