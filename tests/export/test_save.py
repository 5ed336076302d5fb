"""`shardtune.save` and `save_pretrained` write a whole model, or refuse and change nothing."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import shardtune
from tests.support.commands import run_ranks
from tests.support.models import tiny_model
from tests.support.reference import load_peft
from tests.support.runs import logits, peft_run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def save_everywhere(base, tune, used, refused):
    model = shardtune.load(base, tune=tune, precision="fp32")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.02)
    for folder in refused:
        with pytest.raises(shardtune.UserError, match="Choose another folder"):
            shardtune.save(model, folder)
    with pytest.raises(shardtune.UserError, match=r"shardtune\.save"):
        model.save_pretrained(used, state_dict={})
    shardtune.save(model, used)
    model.save_pretrained(used.with_name("pretrained"))
    return logits(model).tolist()


@pytest.mark.parametrize(("tune", "ranks"), [("full", 2), ("lora", 1)])
def test_a_save_replaces_its_own_kind_and_nothing_else(tune, ranks, tmp_path):
    base, other = tiny_model(tmp_path / "kept/base"), tiny_model(tmp_path / "kept/other", seed=1)
    run = peft_run(base, tmp_path / "kept/run")
    adapter = shutil.copytree(run, tmp_path / "kept/adapter", ignore=shutil.ignore_patterns("run.yaml"))
    used = tmp_path / "used"
    if tune == "full":
        AutoModelForCausalLM.from_pretrained(other).save_pretrained(used, max_shard_size="100KB")
    else:
        shutil.copytree(adapter, used)
    (used / "notes.txt").write_text("mine")
    before = contents(tmp_path / "kept")
    refused = [base, run, adapter if tune == "full" else other, used / "notes.txt"]
    expected = torch.tensor(run_ranks(ranks, save_everywhere, base, tune, used, refused)[0])
    assert contents(tmp_path / "kept") == before
    for folder in (used, tmp_path / "pretrained"):
        model = AutoModelForCausalLM.from_pretrained(folder) if tune == "full" else load_peft(base, folder)
        torch.testing.assert_close(logits(model), expected, rtol=0, atol=1e-4)
    names = [{path.name for path in folder.iterdir()} for folder in (used, tmp_path / "pretrained")]
    assert names[0] - names[1] <= {"notes.txt", "README.md"}
    assert (used / "notes.txt").read_text() == "mine"
