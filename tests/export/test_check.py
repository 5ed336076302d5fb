"""`export --check`: which rows it scores, and its exit status."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.commands import PATCH, run_cli, train
from tests.support.models import tiny_model, token_rows, write_rows
from tests.support.reference import load_peft, mean_loss
from tests.support.runs import peft_run

# Stands for a defect in the writer.
SPOIL_THE_HEAD = """
from shardtune.export.merge import TrainedModel
pieces = TrainedModel.pieces
TrainedModel.pieces = lambda self, name: (piece * (5 if "head" in name else 1) for piece in pieces(self, name))
"""


def losses(result):
    return [float(line.split()[2]) for line in result.stdout.splitlines()]


def test_check_reports_both_losses(llama, tmp_path):
    rows = token_rows(6)
    options = {"quantization": "nf4", "dataset": [str(write_rows(tmp_path / "rows.jsonl", rows))]}
    run = peft_run(llama, tmp_path / "run", options)
    output = run_cli("export", run, "--to", tmp_path / "merged", "--check", "--base", "original")
    assert losses(output) == pytest.approx(
        [mean_loss(load_peft(llama, run, nf4), rows).item() for nf4 in (True, False)], abs=1e-4
    )


def test_the_export_is_scored_as_it_loads_on_the_evaluation_rows(tmp_path):
    base, held_out = tiny_model(tmp_path / "base", dtype=torch.bfloat16), token_rows(5, seed=1)
    files = {"dataset": token_rows(6), "eval_dataset": held_out}
    options = {name: [str(write_rows(tmp_path / f"{name}.jsonl", rows))] for name, rows in files.items()}
    run = peft_run(base, tmp_path / "run", options)
    result = run_cli("export", run, "--to", tmp_path / "merged", "--check", "--check_samples", 4)
    models = load_peft(base, run), AutoModelForCausalLM.from_pretrained(tmp_path / "merged").float()
    assert losses(result) == pytest.approx([mean_loss(model, held_out[:4]).item() for model in models], abs=1e-5)
    assert not list(tmp_path.rglob(".shardtune-*"))


def test_the_rows_that_val_size_set_aside_are_scored(llama, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", token_rows(12))
    metrics = train(tmp_path / "run", model=llama, dataset=data, val_size=3, max_steps=1)
    result = run_cli("export", tmp_path / "run", "--to", tmp_path / "merged", "--check", "--check_samples", 4)
    assert losses(result) == pytest.approx([metrics[-1]["eval_loss"]] * 2, abs=1e-4)


@pytest.mark.parametrize(("defect", "format"), [("nan", "merged"), ("head", "merged"), ("head", "gguf")])
def test_a_broken_export_exits_with_1(defect, format, llama, tmp_path):
    run = peft_run(llama, tmp_path / "run", {"dataset": [str(write_rows(tmp_path / "rows.jsonl", token_rows(4)))]})
    if defect == "nan":
        tensors = load_file(run / "adapter_model.safetensors")
        save_file({key: tensor * torch.nan for key, tensor in tensors.items()}, run / "adapter_model.safetensors")
    patch = {PATCH: SPOIL_THE_HEAD} if defect == "head" else {}
    result = run_cli("export", run, "--to", tmp_path / "out", "--format", format, "--check", env=patch, check=False)
    assert result.returncode == 1
    assert "the export is broken" in result.stderr
    assert "Traceback" not in result.stderr
