"""The cache of reference log-probabilities."""

import json

import numpy as np
import pytest
import torch

from shardtune.data.example import Example, TokenSequence
from shardtune.parallel.ranks import Ranks
from shardtune.training import reference
from tests.support.commands import flags, run_cli, train
from tests.support.models import token_rows, write_rows
from tests.support.reference import assert_same_steps

ALONE = Ranks(0, 1, 0, 1, torch.device("cpu"))
EXAMPLES = [Example((TokenSequence(np.array([1, token]), np.array([1, token])),)) for token in range(300)]


def fill(folder, most=None):
    """Check the values, and return how many had to be computed."""
    scored = []

    def score(batch):
        if most and len(scored) >= most:
            raise InterruptedError
        scored.extend(batch)
        return torch.tensor([-float(example.sequences[0].labels[1]) for example in batch])

    filled = reference.Reference()
    filled.fill(EXAMPLES, score, folder, ALONE)
    assert [filled[example.sequences[0]] for example in EXAMPLES] == list(range(0, -300, -1))
    return len(scored)


def test_an_interrupted_pass_continues(tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "_SAVE_SECONDS", 0)
    with pytest.raises(InterruptedError):
        fill(tmp_path, most=256)
    assert [fill(tmp_path), fill(tmp_path)] == [44, 0]


@pytest.mark.parametrize("size", [0, 20, 1000])
def test_a_truncated_cache_is_computed_again(tmp_path, size):
    fill(tmp_path)
    (cache,) = tmp_path.iterdir()
    cache.write_bytes(cache.read_bytes()[:size])
    assert fill(tmp_path) == 300


@pytest.mark.parametrize("place", [0, 16, 1000, -1])
def test_a_cache_with_one_wrong_bit_is_computed_again(tmp_path, place):
    fill(tmp_path)
    (cache,) = tmp_path.iterdir()
    content = bytearray(cache.read_bytes())
    content[place] ^= 1
    cache.write_bytes(content)
    assert [fill(tmp_path), fill(tmp_path)] == [300, 0]


def pairs(count, seed):
    sides = zip(token_rows(count, seed), token_rows(count, seed + 1), strict=True)
    return [
        {f"{side}_{key}": row[key] for side, row in zip(("chosen", "rejected"), pair, strict=True) for key in row}
        for pair in sides
    ]


def test_a_finished_run_keeps_no_cache_and_evaluates_from_its_run_file(llama, tmp_path):
    data = {name: write_rows(tmp_path / f"{name}.jsonl", pairs(3, 2 * seed)) for seed, name in enumerate("ab")}
    out = tmp_path / "out"
    steps = train(out, model=llama, objective="dpo", dataset=data["a"], eval_dataset=data["b"], max_steps=2)
    assert not list(out.glob(".shardtune-reference-*"))
    result = json.loads(run_cli("eval", out / "run.yaml", *flags(adapter=out), "--json").stdout)
    assert result["eval_loss"] == pytest.approx(steps[-1]["eval_loss"], abs=1e-5)


@pytest.mark.gpu
def test_a_run_resumes_with_the_reference_that_it_started_from(llama, tmp_path):
    pairs = zip(token_rows(4, seed=1), token_rows(4, seed=2), strict=True)
    sides = ("chosen", "rejected")
    rows = [{f"{side}_{key}": row[key] for side, row in zip(sides, pair, strict=True) for key in row} for pair in pairs]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    schedule = {"max_steps": 3, "learning_rate": 2e-3}
    options = {
        "model": llama,
        "dataset": data,
        "eval_dataset": data,
        "objective": "dpo",
        "batch_size": 2,
        "save_steps": 1,
    }
    whole = train(tmp_path / "whole", **options, **schedule, save_total_limit=0)
    resumed = train(tmp_path / "resumed", **options, **schedule, resume_from_checkpoint=tmp_path / "whole/checkpoint-1")
    assert_same_steps(resumed, whole)
    assert resumed[-1]["eval_loss"] == pytest.approx(whole[-1]["eval_loss"], abs=1e-5)

    judged = flags(model=llama, dataset=data, objective="dpo", adapter=tmp_path / "whole", precision="fp32")
    assert json.loads(run_cli("eval", *judged, "--json").stdout)["loss"] == pytest.approx(
        whole[-1]["eval_loss"], abs=1e-4
    )
