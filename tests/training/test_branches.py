"""Each option that branches on a result, on two ranks and down both branches, against the same run on one rank.

Ranks that took different branches would fail at their next collective: see `tests/support/lockstep.py`.
"""

import math
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.commands import PATCH, flags, read_metrics, run_cli, start_cli, train
from tests.support.interruptions import checkpoint_steps, largest_difference
from tests.support.launchers import srun
from tests.support.models import write_token_rows
from tests.support.reference import assert_same_adapter

pytestmark = pytest.mark.two_gpus
SHARDED = {"nproc": 2, "layout": "shard"}
BEST = {"eval_steps": 1, "load_best_model_at_end": True, "learning_rate": 1e-2}


@pytest.fixture
def held_out(tmp_path):
    """Random rows, on which learning the training set soon raises the loss."""
    return write_token_rows(tmp_path / "held_out.jsonl", 5, seed=1)


def on_one_and_two_ranks(folder, options):
    one, two = train(folder / "one", **options), train(folder / "two", **options | SHARDED)
    assert largest_difference(one, two, "loss") < 1e-4
    return two


def best_step(metrics):
    return min(metrics, key=lambda line: line["eval_loss"])["step"]


def damage(checkpoint):
    """Cut short the file that the second rank checks."""
    path = sorted(checkpoint.glob("state/*"))[-1]
    path.write_bytes(path.read_bytes()[:-8])


@pytest.mark.parametrize("is_last", [True, pytest.param(False, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tune", ["lora", "full"])
def test_the_best_step_is_saved(tmp_path, options, held_out, tune, is_last):
    rows = options["dataset"] if is_last else held_out
    options = options | BEST | {"eval_dataset": rows, "tune": tune, "max_steps": 6, "batch_size": 14}
    metrics = train(tmp_path / "out", **options | SHARDED)
    assert (best_step(metrics) == 6) == is_last
    saved = {"adapter": tmp_path / "out"} if tune == "lora" else {"model": tmp_path / "out"}
    printed = run_cli("eval", *flags(**{"model": options["model"]} | saved, dataset=rows, precision="fp32", nproc=1))
    assert float(printed.stdout.split()[1]) == pytest.approx(metrics[best_step(metrics) - 1]["eval_loss"], abs=1e-4)


def test_a_damaged_best_checkpoint_gives_way_to_the_next_best(tmp_path, options, held_out):
    options = options | BEST | SHARDED | {"eval_dataset": held_out, "save_steps": 1}
    metrics = train(tmp_path / "whole", **options)
    best, second, *_ = (line["step"] for line in sorted(metrics, key=lambda line: line["eval_loss"]))
    assert best < 7
    for step in range(1, 8):
        shutil.copytree(tmp_path / "whole" / f"checkpoint-{step}", tmp_path / "out" / f"checkpoint-{step}")
    damage(tmp_path / "out" / f"checkpoint-{best}")
    result = run_cli("train", *flags(**options, output_dir=tmp_path / "out"))
    assert f"Saved the adapter of step {second}," in result.stderr


@pytest.mark.parametrize("stops", [True, False])
def test_early_stopping(tmp_path, options, held_out, stops):
    changes = {"eval_dataset": held_out, "early_stopping_patience": 2 if stops else 12, "max_steps": 12}
    metrics = on_one_and_two_ranks(tmp_path, options | BEST | changes)
    assert len(metrics) == (best_step(metrics) + 2 if stops else 12) and best_step(metrics) < 10
    assert_same_adapter(tmp_path / "two", tmp_path / "one")


NAN_ON_SECOND_RANK = """
import math, os
from shardtune.training.trainer import Trainer
compute, run_packs = Trainer.compute_gradients, Trainer._run_packs

def compute_gradients(trainer, step, examples):
    trainer.is_poisoned = os.environ["RANK"] == "1" and step + 1 in {steps}
    return compute(trainer, step, examples)

Trainer.compute_gradients = compute_gradients
Trainer._run_packs = lambda trainer, *args: run_packs(trainer, *args) * (math.nan if trainer.is_poisoned else 1)
"""


@pytest.mark.parametrize(("failing", "status", "logged"), [((3, 4), 0, 8), ((2, 3, 4, 5, 6), 1, 6)])
def test_nan_on_one_rank(tmp_path, options, failing, status, logged):
    patch = {PATCH: NAN_ON_SECOND_RANK.format(steps=failing)}
    result = run_cli("train", *flags(**options | SHARDED, output_dir=tmp_path), env=patch, check=False)
    assert result.returncode == status, result.stderr
    assert [math.isnan(line["loss"]) for line in read_metrics(tmp_path)] == [s in failing for s in range(1, logged + 1)]
    assert checkpoint_steps(tmp_path) == [step for step in range(2, logged + 1, 2) if step not in failing]


@pytest.mark.gpu
def test_steps_that_overflow_and_steps_that_do_not(tmp_path, options):
    model = shutil.copytree(options["model"], tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"] *= 300
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    metrics = train(tmp_path / "out", **options | SHARDED | {"model": model, "precision": "fp16", "max_steps": 12})
    assert metrics[0].get("overflowed") and not metrics[-1].get("overflowed")
    assert all(math.isfinite(line["grad_norm"]) != line.get("overflowed", False) for line in metrics)


@pytest.mark.parametrize(
    ("damaged", "words"),
    [
        pytest.param((), "after step 4", marks=pytest.mark.gpu),
        ((4,), "after step 2"),
        ((2, 4), "starts from its first step"),
    ],
)
def test_resuming(unfinished, unbroken, options, damaged, words):
    for step in damaged:
        damage(unfinished / f"checkpoint-{step}")
    command = flags(**options | SHARDED, output_dir=unfinished)
    assert words in run_cli("train", *command).stderr
    assert largest_difference(read_metrics(unfinished), read_metrics(unbroken), "loss") < 1e-4
    assert "already finished" in run_cli("train", *command).stderr


def run_with_each(folder, options, *changes, env=None):
    tasks = zip(srun(1, len(changes)), changes, strict=True)
    commands = [start_cli("train", *flags(**options | own, output_dir=folder), env=e | (env or {})) for e, own in tasks]
    return [command.wait(60) for command in commands]


def test_ranks_with_different_options_are_refused(tmp_path, options):
    results = run_with_each(tmp_path, options, {}, {"seed": 43})
    assert "seed is 42 on rank 0 and 43 on rank 1" in "".join(result.stderr for result in results)
    assert 2 in {result.returncode for result in results}


def test_ranks_with_different_memory_make_one_plan(tmp_path, options, unbroken):
    results = run_with_each(tmp_path, options, {}, {"gpu_memory": "2MiB"})
    assert [result.returncode for result in results] == [0, 0], results
    assert "(2 MiB) caps" in results[0].stderr
    assert largest_difference(read_metrics(tmp_path), read_metrics(unbroken), "loss") < 1e-4


OWN_RUN_ID = """
from shardtune.runs.checkpoint_store import CheckpointStore
load_best = CheckpointStore.load_best
CheckpointStore.load_best = lambda store, run_id, *rest: load_best(store, run_id * store._ranks.is_first, *rest)
"""


def test_the_tests_notice_ranks_that_are_out_of_step(tmp_path, options, held_out):
    changes = BEST | SHARDED | {"eval_dataset": held_out, "output_dir": tmp_path / "out"}
    result = start_cli("train", *flags(**options | changes), env={PATCH: OWN_RUN_ID}).wait(60)
    assert "the ranks are out of step" in result.stderr
