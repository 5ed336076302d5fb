"""Evaluation, the best model, stopping, and what a run reports."""

import contextlib
import json
import math
import os
import pty
import shutil
import signal
import time

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from shardtune.config.options import Options
from shardtune.errors import RunError
from shardtune.launch.signals import Stopped
from shardtune.parallel.placement import Placement
from shardtune.parallel.ranks import Ranks
from shardtune.reporting import plot
from shardtune.reporting.progress import ProgressDisplay
from shardtune.training.out_of_memory import explaining_memory
from shardtune.training.planning import Setup
from shardtune.training.run import run_training
from shardtune.training.trainer import Trainer
from tests.support.commands import flags, read_metrics, run_cli, run_ranks, train
from tests.support.interruptions import checkpoint_steps, in_python, results
from tests.support.models import token_rows, write_rows, write_token_rows


def loss_in_transformers(model, rows):
    """The summed loss over trained tokens, and their number."""
    counts = [sum(label != -100 for label in row["labels"][1:]) for row in rows]
    with torch.no_grad():
        losses = [model(**{key: torch.tensor([value]) for key, value in row.items()}).loss.item() for row in rows]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)), sum(counts)


@pytest.fixture
def overfitting(tmp_path, options):
    """Random rows, so that learning the training set soon raises the loss on any other."""
    held_out = write_token_rows(tmp_path / "held_out.jsonl", 5, seed=1)
    return options | {"eval_dataset": held_out, "eval_steps": 1, "learning_rate": 1e-2, "save_total_limit": 1}


def test_metrics_plot_and_card(unbroken, options):
    metrics = read_metrics(unbroken)
    assert [line["step"] for line in metrics] == list(range(1, 9))
    assert set(metrics[0]) == {
        *("step", "loss", "grad_norm", "learning_rate", "tokens", "trained_tokens", "seconds", "peak_memory_bytes")
    }
    assert sum(line["tokens"] for line in metrics[:4]) == sum(len(row["input_ids"]) for row in token_rows(14))
    assert (unbroken / "training_loss.png").read_bytes().startswith(b"\x89PNG")
    card = (unbroken / "README.md").read_text()
    assert yaml.safe_load(card.split("---\n")[1])["library_name"] == "peft"
    assert "learning_rate: 0.001" in card
    assert str(options["dataset"].parent) not in card


def test_each_evaluation_set_matches_transformers_with_fewer_rows_than_ranks(tmp_path, options):
    from peft import PeftModel

    sets = {"one": token_rows(1, seed=1), "four": token_rows(4, seed=2)}
    paths = ",".join(str(write_rows(tmp_path / f"{name}.jsonl", rows)) for name, rows in sets.items())
    metrics = train(tmp_path / "out", **options | {"max_steps": 5}, eval_dataset=paths, nproc=3, layout="shard")
    assert [line["step"] for line in metrics if "eval_loss" in line] == [4, 5]
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(options["model"]), tmp_path / "out")
    sums, counts = zip(*(loss_in_transformers(model, rows) for rows in sets.values()), strict=True)
    assert metrics[-1]["eval_loss"] == pytest.approx(sum(sums) / sum(counts), abs=1e-4)
    for name, total, count in zip(sets, sums, counts, strict=True):
        (loss,) = [value for key, value in metrics[-1].items() if key.startswith("eval_") and name in key]
        assert loss == pytest.approx(total / count, abs=1e-4)


def test_early_stopping_saves_the_best_step_and_evaluation_writes_nothing(tmp_path, overfitting):
    out = tmp_path / "out"
    metrics = train(out, **overfitting | {"max_steps": 60}, early_stopping_patience=3, load_best_model_at_end=True)
    best = min(metrics, key=lambda line: line["eval_loss"])
    assert len(metrics) == best["step"] + 3
    assert checkpoint_steps(out) == [best["step"], len(metrics)]
    (tmp_path / "empty").mkdir()
    inputs = flags(model=overfitting["model"], dataset=overfitting["eval_dataset"], adapter=out, precision="fp32")
    evaluated = json.loads(run_cli("eval", "--json", *inputs, cwd=tmp_path / "empty").stdout)
    assert evaluated["loss"] == pytest.approx(best["eval_loss"], abs=1e-5)
    assert not list((tmp_path / "empty").iterdir())


def stop_while_evaluating(options):
    def evaluate(*_):
        signal.raise_signal(signal.SIGTERM)
        time.sleep(60)

    Trainer.evaluate = evaluate
    with pytest.raises(Stopped, match="after step 1"):
        run_training(options)


def test_an_evaluation_cut_short_is_made_up_on_resume(tmp_path, overfitting):
    options = overfitting | {"max_steps": 3}
    run_ranks(
        1, stop_while_evaluating, in_python(tmp_path / "cut", options, eval_dataset=[str(options["eval_dataset"])])
    )
    assert "eval_loss" not in read_metrics(tmp_path / "cut")[0]
    assert results(train(tmp_path / "cut", **options)) == results(train(tmp_path / "whole", **options))


@pytest.mark.parametrize(
    ("changes", "saved"),
    [
        ({"save_strategy": "epoch"}, [4, 8]),
        ({"save_strategy": "no"}, []),
        ({"save_steps": 0.25, "save_total_limit": 2}, [6, 8]),
    ],
)
def test_when_checkpoints_are_saved(tmp_path, options, changes, saved):
    train(tmp_path, **{name: value for name, value in options.items() if name != "save_steps"} | changes)
    assert checkpoint_steps(tmp_path) == saved


@pytest.mark.parametrize("gamma", [-1, 85])
def test_a_decay_that_reverses_or_raises_the_rate_is_refused(tmp_path, options, gamma):
    schedule = {"lr_scheduler_type": "epoch_decay", "lr_scheduler_kwargs": f"gamma={gamma}"}
    result = run_cli("train", *flags(output_dir=tmp_path, **options, **schedule), check=False)
    assert result.returncode == 2
    assert "gamma must be" in result.stderr


def test_the_best_model_needs_evaluation_data(tmp_path, options):
    result = run_cli("train", *flags(output_dir=tmp_path, load_best_model_at_end=True, **options), check=False)
    assert result.returncode == 2
    assert "load_best_model_at_end" in result.stderr


@pytest.mark.parametrize(("max_steps", "logged"), [(2, 2), (50, 5)])
def test_nan_is_reported_and_stops_the_run(tmp_path, options, max_steps, logged):
    model = shutil.copytree(options["model"], tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"][0] = math.nan
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    changes = {"model": model, "max_steps": max_steps, "output_dir": tmp_path / "out"}
    result = run_cli("train", *flags(**options | changes), check=False)
    assert result.returncode == 1
    assert "loss NaN" in result.stderr
    assert "NaN or infinite since step 1" in result.stderr
    assert [math.isnan(line["loss"]) for line in read_metrics(tmp_path / "out")] == [True] * logged
    assert not list((tmp_path / "out").glob("*.safetensors"))


def test_a_run_that_ends_on_nan_says_so(tmp_path, options):
    result = run_cli("train", *flags(**options | {"output_dir": tmp_path, "max_steps": 3, "learning_rate": 1e30}))
    assert "The last 2 step(s) were NaN or infinite" in result.stderr


def run_out_of_memory(options):
    def allocate(record):
        if record["step"] == 3:
            torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(RunError) as raised:
        run_training(options, allocate)
    return str(raised.value)


def test_running_out_of_memory_gives_the_plan_and_a_way_out(tmp_path, options):
    (message,) = run_ranks(1, run_out_of_memory, in_python(tmp_path, options, recompute=False))
    plan = json.loads((tmp_path / "checkpoint-2" / "checkpoint.json").read_text())["setup"]["plan"]
    for part in (plan, "in use at the peak", "--recompute auto", "--host_memory"):
        assert part in message


@pytest.mark.parametrize(
    "message", ["CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"]
)
def test_other_allocators_failures_are_explained_too(message):
    setup, ranks = Setup({}, "fp32", Placement(), "the plan"), Ranks(0, 1, 0, 1, torch.device("cpu"))
    with pytest.raises(RunError, match="the plan"), explaining_memory(setup, Options(), ranks):
        raise RuntimeError(message)


def test_tensorboard_gets_every_step(tmp_path, options):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    metrics = train(tmp_path, **options, report_to="tensorboard")
    (logs,) = (tmp_path / "tensorboard").iterdir()
    logged = EventAccumulator(str(logs)).Reload().Scalars("train/loss")
    assert [(event.step, event.value) for event in logged] == [(m["step"], pytest.approx(m["loss"])) for m in metrics]


def test_wandb_gets_every_step_and_no_secret_is_written(tmp_path, options):
    pytest.importorskip("wandb")
    private = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")}
    secrets = {"HF_TOKEN": "hf_" + "a1" * 17, "WANDB_API_KEY": "b2" * 20}
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"} | private | secrets
    out = tmp_path / "out"
    result = run_cli("train", *flags(output_dir=out, report_to="wandb", run_name="my-run", **options), env=environment)
    assert "has failed" not in result.stderr
    (log,) = out.glob("wandb/offline-run-*/*.wandb")
    assert b"my-run" in log.read_bytes()
    assert all(f"{line['loss']:.12f}"[:10].encode() in log.read_bytes() for line in read_metrics(out))
    written = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert not any(secret.encode() in written for secret in secrets.values())


def test_a_terminal_gets_a_bar_and_a_log_gets_plain_lines(capsys, monkeypatch):
    record = {"step": 1, "loss": 2.5, "grad_norm": 1.0, "tokens": 3000, "seconds": 2.0, "peak_memory_bytes": 2**31}
    line = "step 1/31  loss 2.5000  1,500 tokens/s  2.00 GiB  0:01:00 left"
    ProgressDisplay(0, 31).show(record)
    assert capsys.readouterr().err == line + "\n"
    screen, terminal = pty.openpty()
    with os.fdopen(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr("sys.stderr", stream)
        patch.setenv("TERM", "xterm")
        patch.setenv("COLUMNS", "100")
        display = ProgressDisplay(0, 31)
        display.show(record)
        display.close()
    shown = b""
    with contextlib.suppress(OSError):  # How Linux says that the terminal's other end is closed.
        while piece := os.read(screen, 2**16):
            shown += piece
    os.close(screen)
    assert line in shown.decode()
    assert "━" in shown.decode()


def test_the_plot_has_a_panel_for_each_preference_metric(tmp_path, monkeypatch):
    from matplotlib.figure import Figure

    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    rewards = {f"rewards/{name}": 0.5 for name in ("chosen", "rejected", "margins", "accuracies")}
    records = [{"step": step, "loss": math.nan if step == 2 else 1 / step} | rewards for step in (1, 2, 3)]
    plot.plot_history(records, tmp_path / "plot.png")
    panels = {axes.get_title(): axes.lines for axes in figures[0].axes}
    assert {title: len(lines) for title, lines in panels.items()} == {
        "loss": 1,
        "rewards": 2,
        "reward margin": 1,
        "accuracy": 1,
    }
    assert list(panels["loss"][0].get_xdata()) == [1, 3]
