"""A run that its plan underestimates goes on with a leaner one, and has the same losses."""

import json
import os
import shutil

import pytest

import shardtune
from shardtune.plan.memory import UNTRACED_BYTES
from tests.support.commands import PATCH, flags, read_metrics, run_cli, run_ranks, start_cli, train
from tests.support.devices import NEEDS_GPU
from tests.support.interruptions import largest_difference
from tests.support.launchers import run_typed, srun
from tests.support.models import tiny_model, write_token_rows

LEANER = "goes on with a leaner plan"


# Several plans come before the first that recomputes.
RECOMPUTES, IS_RESTARTED = "trainer.placement.recompute_layers", "earlier_notes()"


def failing(rank, step, fits=IS_RESTARTED):
    """An environment under which a rank has no memory for its second layer in this step, unless the plan `fits`."""
    return {
        PATCH: f"""
import torch
from shardtune.parallel.restart import earlier_notes
from shardtune.training.trainer import Trainer
compute = Trainer.compute_gradients

def fail(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")

def compute_gradients(trainer, step, examples):
    if (trainer.ranks.rank, step + 1) == ({rank}, {step}) and not {fits}:
        trainer.prepared.model.model.layers[1].mlp.register_forward_hook(fail)
    return compute(trainer, step, examples)

Trainer.compute_gradients = compute_gradients
"""
    }


def assert_went_on(folder, output, unbroken):
    assert LEANER in output and "after step 3 of 8" in output and "Traceback" not in output, output
    assert largest_difference(read_metrics(folder), read_metrics(unbroken), "loss") < 1e-4


@pytest.mark.parametrize(("nproc", "rank", "fits"), [(1, 0, IS_RESTARTED), (2, 0, IS_RESTARTED), (2, 1, RECOMPUTES)])
def test_the_ranks_start_again_from_the_step_before(tmp_path, options, unbroken, nproc, rank, fits):
    arguments = flags(**options, nproc=nproc, layout="shard", output_dir=tmp_path)
    assert_went_on(tmp_path, run_cli("train", *arguments, env=failing(rank, 4, fits)).stderr, unbroken)


@pytest.mark.parametrize("edited", ["options", "data"])
def test_files_that_were_edited_meanwhile_do_not_replace_the_run(tmp_path, options, unbroken, edited):
    rows, file = shutil.copy(options["dataset"], tmp_path / "rows.jsonl"), tmp_path / "settings.yaml"
    own = {"dataset": rows, "output_dir": tmp_path / "out", "overwrite_output_dir": True}
    file.write_text("".join(f"{name}: {value}\n" for name, value in (options | own).items()))
    path, line = (file, "seed: 1") if edited == "options" else (rows, '{"input_ids": [3, 4], "labels": [3, 4]}')
    environment = failing(0, 4, fits=f"({IS_RESTARTED} or open({str(path)!r}, 'a').write({line!r}) < 0)")
    result = run_cli("train", file, env=environment, check=False)
    if edited == "options":
        assert_went_on(tmp_path / "out", result.stderr, unbroken)
    else:
        assert "the content of dataset has changed" in result.stderr and (tmp_path / "out/checkpoint-3").is_dir()


def test_over_two_nodes_of_srun(tmp_path, options, unbroken):
    arguments = flags(**options, layout="shard", output_dir=tmp_path)
    tasks = [start_cli("train", *arguments, "--nproc", 1, env=env | failing(1, 4)) for env in srun(2, 1)]
    results = [task.wait() for task in tasks]
    assert [result.returncode for result in results] == [0, 0], results
    assert_went_on(tmp_path, "".join(result.stderr for result in results), unbroken)


def test_under_torchrun(tmp_path, options, unbroken, monkeypatch):
    monkeypatch.setenv(PATCH, failing(1, 4)[PATCH])
    output = run_typed(f"torchrun --nproc_per_node 2 -m shardtune train {' '.join(flags(**options))}", tmp_path)
    assert_went_on(tmp_path / "out", output, unbroken)


def train_in_python(options, environment):
    exec(environment[PATCH], {})
    steps = []
    try:
        shardtune.train(**options, callback=lambda record: steps.append((record["step"], os.getpid())))
    except shardtune.UserError as error:
        return str(error)
    return steps


def test_a_notebook_goes_on_in_its_own_process(tmp_path, options, unbroken):
    (steps,) = run_ranks(1, train_in_python, options | {"output_dir": tmp_path}, failing(0, 4, RECOMPUTES))
    assert steps == [(step, steps[0][1]) for step in range(1, 9)]
    assert largest_difference(read_metrics(tmp_path), read_metrics(unbroken), "loss") < 1e-4


def test_when_no_leaner_plan_is_left_the_run_says_what_would_give_one(tmp_path, options):
    changes = {"output_dir": tmp_path, "recompute": False}
    (message,) = run_ranks(1, train_in_python, options | changes, failing(0, 4, RECOMPUTES))
    assert "No leaner plan is left" in message and "--recompute auto" in message
    assert (tmp_path / "checkpoint-3").is_dir()


HALVED_ESTIMATE = """
import dataclasses, torch
from shardtune.parallel import devices
from shardtune.plan.memory import Breakdown, Estimator
estimate, set_up_gpu = Estimator.estimate, devices.set_up_gpu

def halved(estimator, placement):
    memory = estimate(estimator, placement)
    return dataclasses.replace(memory, device=Breakdown(*(part // 2 for part in memory.device)))

def cap(device):
    set_up_gpu(device)
    torch.cuda.set_per_process_memory_fraction({cap} / torch.cuda.get_device_properties(device).total_memory)

Estimator.estimate, devices.set_up_gpu = halved, cap
"""


@pytest.mark.gpu
@NEEDS_GPU
@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=pytest.mark.two_gpus)])
def test_on_the_real_allocator_with_the_estimate_halved(tmp_path, nproc):
    model = tiny_model(tmp_path / "model", num_hidden_layers=6, intermediate_size=4096)
    rows = write_token_rows(tmp_path / "rows.jsonl", 16, shortest=120, longest=128)
    options = {"model": model, "dataset": rows, "batch_size": 8 * nproc, "max_steps": 2, "nproc": nproc}
    options |= {"precision": "fp32", "shuffle": False, "compile": False, "learning_rate": 1e-2}
    expected = train(tmp_path / "cpu", env={"CUDA_VISIBLE_DEVICES": ""}, **options)

    # A GPU with room for cuBLAS's work space and for 60% of what the fastest plan needs.
    fastest = json.loads(run_cli("plan", *flags(**options), "--json").stdout)["breakdown"]["device"]
    cap = 64 * 2**20 + int(0.6 * (sum(fastest.values()) - fastest["reserve"] - UNTRACED_BYTES))
    options |= {"gpu_memory": cap + fastest["reserve"], "output_dir": tmp_path / "gpu"}
    result = run_cli("train", *flags(**options), env={PATCH: HALVED_ESTIMATE.format(cap=cap)})
    assert LEANER in result.stderr
    assert largest_difference(read_metrics(tmp_path / "gpu"), expected, "loss") < 1e-4
