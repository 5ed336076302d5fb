"""Every field of a placement, on real ranks, against Transformers and PEFT."""

import dataclasses

import pytest
import torch

from shardtune.config.options import Options
from shardtune.parallel.placement import Placement
from shardtune.training.evaluation import in_batches
from shardtune.training.schedule import learning_rates
from shardtune.training.startup import load_trainer
from tests.support.commands import run_ranks
from tests.support.first_step import run_with
from tests.support.models import tiny_model, token_rows, write_rows
from tests.support.reference import assert_same_steps, load_base, load_peft, reference_run, write_adapter

ROWS = token_rows(9, prefix=5)
SCHEDULE = {"batch_size": 6, "max_steps": 3, "learning_rate": 1e-3, "warmup_steps": 0}
LEANEST = {
    "recompute_layers": 4,
    "offload_layers": 4,
    "offload_vocabulary": True,
    "offload_activations": True,
    "mlp_tokens": 16,
    "pack_tokens": 50,
}
MIXED = {"recompute_layers": 3, "offload_layers": 2, "offload_activations": True, "shard_adapters": True}
PLACEMENTS = {
    1: [
        LEANEST,
        MIXED,
        {"mlp_tokens": 7, "recompute_layers": 1, "reuse_memory": False},
    ],
    4: [
        {"shard_ranks": 1},
        {"shard_ranks": 1} | MIXED,
        {"shard_ranks": 2, "keep_gathered": True, "recompute_layers": 2},
        {"shard_ranks": 2, "shard_adapters": True} | LEANEST,
        {"shard_ranks": 4} | MIXED,
    ],
}


def train_with_each(options, placements):
    runs = []
    for fields in placements:
        run = run_with(options, Placement(**fields))
        trainer, rate = load_trainer(run), learning_rates(options, run.steps)
        runs.append([])
        for step in range(len(run.steps)):
            metrics = trainer.compute_gradients(step, [run.data.train[index] for index in run.steps[step]])
            trainer.apply_gradients(rate(step))
            runs[-1].append(metrics | {"learning_rate": rate(step)})
            if step == 0:
                # A forward pass alone must leave nothing behind for the next step.
                trainer.evaluate(in_batches(run.data.train))
    return runs


def test_the_cases_set_every_field():
    used = {name for cases in PLACEMENTS.values() for fields in cases for name in fields}
    # tests/training/test_compiled.py has the first, and the second takes no part in a step.
    assert used | {"compile", "stage_checkpoints"} == {field.name for field in dataclasses.fields(Placement)}


@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.gpu), 4])
def test_every_placement_gives_the_reference_losses(tune, ranks, tmp_path, monkeypatch):
    if ranks > 1:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    model = tiny_model(tmp_path / "model", num_hidden_layers=4, tie_word_embeddings=tune == "full")
    options = {"model": str(model), "dataset": [str(write_rows(tmp_path / "rows.jsonl", ROWS))], "tune": tune}
    if tune == "lora":
        options |= {"adapter": str(write_adapter(model, tmp_path / "adapter")), "quantization": "nf4"}
    reference = load_base(model) if tune == "full" else load_peft(model, options["adapter"], nf4=True)
    expected = reference_run(reference, ROWS, **SCHEDULE)
    resolved = Options(**options, **SCHEDULE, precision="fp32", shuffle=False).resolved()
    for found in run_ranks(ranks, train_with_each, resolved, PLACEMENTS[ranks])[0]:
        assert_same_steps(found, expected)


def gathered_while_each_layer_runs(folder):
    import shardtune

    model = shardtune.load(folder, offload=True, recompute=True, precision="fp32")
    layers, seen = model.model.layers, []

    def note(*_):
        weights = [layer.mlp.up_proj.base.values for layer in layers]
        seen.append([index for index, weight in enumerate(weights) if type(weight) is torch.nn.Parameter])

    for layer in layers:
        layer.input_layernorm.register_forward_hook(note)
    ids = torch.tensor([ROWS[0]["input_ids"]], device="cuda" if torch.cuda.is_available() else "cpu")
    model(input_ids=ids, labels=ids).loss.backward()
    note()
    return seen


@pytest.mark.gpu
def test_a_lone_rank_has_the_next_offloaded_layer_before_it_needs_it(tmp_path):
    (seen,) = run_ranks(1, gathered_while_each_layer_runs, tiny_model(tmp_path, num_hidden_layers=3))
    forward, backward = [[0, 1], [1, 2], [2]], [[1, 2], [0, 1], [0]]
    assert seen == [*forward, *backward, []]
