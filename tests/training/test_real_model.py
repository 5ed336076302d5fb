import json

import pytest
import torch
from peft import PeftModel

from tests.support.commands import flags, run_cli, train
from tests.support.models import write_rows
from tests.support.reference import load_base, log_probability, mean_loss

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tokenized(**options):
    return [json.loads(line) for line in run_cli("data", *flags(model=MODEL, **options), "--json").stdout.splitlines()]


@pytest.mark.hub
def test_the_adapter_lowers_the_loss_on_unseen_rows_when_peft_loads_it(shared_data, tmp_path):
    rows = json.loads((shared_data / "alpaca_rasbt.json").read_text())
    seen, unseen = write_rows(tmp_path / "seen.jsonl", rows[:96]), write_rows(tmp_path / "unseen.jsonl", rows[-16:])
    train(
        tmp_path / "out", model=MODEL, dataset=seen, quantization="nf4", nproc=2, num_train_epochs=1, precision="auto"
    )

    examples = tokenized(dataset=unseen)
    model = PeftModel.from_pretrained(load_base(MODEL), tmp_path / "out")
    with torch.no_grad():
        after = mean_loss(model, examples).item()
        with model.disable_adapter():
            before = mean_loss(model, examples).item()
    print(f"loss on unseen rows: {before:.3f} before, {after:.3f} after")
    assert after < 0.9 * before


@pytest.mark.slow
@pytest.mark.hub
def test_dpo_raises_the_preference_accuracy_on_unseen_rows(shared_data, tmp_path):
    rows = [
        row
        for row in json.loads((shared_data / "preference_rasbt.json").read_text())
        if row["chosen"] != row["rejected"]
    ]
    seen, unseen = write_rows(tmp_path / "seen.jsonl", rows[:240]), write_rows(tmp_path / "unseen.jsonl", rows[-64:])
    options = {"objective": "dpo", "num_train_epochs": 1, "learning_rate": 6e-4, "precision": "auto"}
    train(tmp_path / "out", model=MODEL, dataset=seen, quantization="nf4", **options)

    pairs = tokenized(dataset=unseen, objective="dpo")
    model = PeftModel.from_pretrained(load_base(MODEL), tmp_path / "out")

    def score(pair, side):
        return log_probability(model, {name: pair[f"{side}_{name}"] for name in ("input_ids", "labels")})

    def margins():
        return torch.stack([score(pair, "chosen") - score(pair, "rejected") for pair in pairs])

    with torch.no_grad():
        after = margins()
        with model.disable_adapter():
            before = margins()
    likelier_before, likelier_after, rewarded = (won.float().mean() for won in (before > 0, after > 0, after > before))
    print(
        f"chosen is likelier: {likelier_before:.0%} before, {likelier_after:.0%} after; reward accuracy {rewarded:.0%}"
    )
    assert likelier_after > likelier_before
    assert rewarded > 0.7
