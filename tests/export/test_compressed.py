"""The compressed-tensors export, as Transformers and the compressed-tensors library load it."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from tests.support.commands import run_cli
from tests.support.models import tiny_model, token_rows, write_rows
from tests.support.reference import load_peft, mean_loss
from tests.support.runs import export, peft_run

ROWS = token_rows(6)


# The best 16 even levels leave an error of 10.7% in normal weights; 255 levels and e4m3 leave about 0.6% and 2.7%.
@pytest.mark.parametrize(("scheme", "error"), [("int4", 0.11), ("int8", 0.008), ("fp8", 0.03)])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_weights_are_close_and_transformers_gives_the_reported_loss(family, scheme, error, tmp_path):
    config = {"num_local_experts": 3, "intermediate_size": 96} if family == "mixtral" else {"tie_word_embeddings": True}
    base = tiny_model(tmp_path / "base", family, **config)
    options = {"dataset": [str(write_rows(tmp_path / "rows.jsonl", ROWS))]}
    run, folder = peft_run(base, tmp_path / "run", options, target_modules=["q_proj", "o_proj"]), tmp_path / "export"
    output = run_cli("export", run, "--to", folder, "--format", "compressed-tensors", "--scheme", scheme).stdout
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    # Transformers 5.17 rounds FP8 experts to bf16 whatever the model's type.
    is_rounded = (family, scheme) == ("mixtral", "fp8") and transformers.__version__.startswith("5.17")
    reported = float(output.splitlines()[1].split()[2])
    assert reported == pytest.approx(mean_loss(model, ROWS).item(), abs=1e-3 if is_rounded else 1e-4)
    checkpoint = ModelSource(Options(model=str(folder))).open()
    for name, weight in load_peft(base, run).merge_and_unload().state_dict().items():
        assert (checkpoint.tensor(name) - weight).norm() <= error * weight.norm(), name
    assert checkpoint.format(checkpoint.matrices["model.layers.0.self_attn.q_proj.weight"]).bits == int(scheme[-1])


def test_a_16_bit_base_with_a_blank_row(tmp_path):
    base = tiny_model(tmp_path / "base", dtype=torch.float16)
    model = AutoModelForCausalLM.from_pretrained(base)
    model.model.layers[0].mlp.up_proj.weight.data[3] = 0
    model.save_pretrained(base)
    run = peft_run(base, tmp_path / "run", target_modules=["q_proj"])
    folder = export(run, tmp_path / "export", format="compressed-tensors", check=False)
    weight = ModelSource(Options(model=str(folder))).open().tensor("model.layers.0.mlp.up_proj.weight")
    assert weight.isfinite().all()
    assert not weight[3].any()


@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8"])
def test_a_small_update_to_a_base_in_the_same_format_is_kept(scheme, tmp_path):
    dense, options = tiny_model(tmp_path / "dense", intermediate_size=512), {"check": False, "scheme": scheme}
    base = export(peft_run(dense, tmp_path / "first"), tmp_path / "base", format="compressed-tensors", **options)
    run = peft_run(dense, tmp_path / "run", lora_alpha=0.05 if scheme == "int8" else 0.3)
    (run / "run.yaml").write_text(f"model: {base}")
    exact = export(run, tmp_path / "exact", scheme="fp32")
    again = export(run, tmp_path / "again", format="compressed-tensors", **options)
    checkpoints = [ModelSource(Options(model=str(folder))).open() for folder in (base, exact, again)]
    start, trained, found = (
        torch.cat([checkpoint.tensor(name).flatten() for name in checkpoint.matrices]) for checkpoint in checkpoints
    )
    assert (found - start) @ (trained - start) / (trained - start).square().sum() == pytest.approx(1, abs=0.1)
