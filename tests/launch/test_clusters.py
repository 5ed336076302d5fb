import os
import pty
import subprocess
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from shardtune.commands.doctor import judge_gpu, judge_version
from shardtune.parallel.cluster import Task, adopt_slurm_step, current_task, first_host, ranks_to_start, tasks_per_node
from tests.support.commands import flags, free_port, read_metrics, run_cli, start_cli, train
from tests.support.launchers import output_of, run_typed, srun, start_typed
from tests.support.models import write_token_rows


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    """A run's flags, and its losses in one process."""
    folder = tmp_path_factory.mktemp("alone")
    rows = write_token_rows(folder / "rows.jsonl", 16)
    options = {"model": llama, "dataset": rows, "quantization": "nf4", "max_steps": 3, "learning_rate": 1e-2}
    options |= {"precision": "fp32", "shuffle": False}
    return flags(**options), pytest.approx([line["loss"] for line in train(folder / "out", **options)], abs=1e-4)


def losses(folder):
    return [line["loss"] for line in read_metrics(folder)]


def test_two_torchruns_give_one_nodes_losses(run, tmp_path):
    launcher = f"torchrun --nnodes 2 --nproc_per_node 1 --master_addr 127.0.0.1 --master_port {free_port()}"
    command = f"-m shardtune train {' '.join(run[0])} --layout shard --output_dir out"
    for node in [start_typed(f"{launcher} --node_rank {rank} {command}", tmp_path) for rank in range(2)]:
        output_of(node)
    assert losses(tmp_path / "out") == run[1]


@pytest.mark.parametrize(("per_node", "more"), [(2, "--layout shard"), (1, "--nproc 2 --layout hybrid")])
def test_srun_over_two_nodes(run, tmp_path, per_node, more):
    tasks = [start_cli("train", *run[0], *more.split(), env=env, cwd=tmp_path) for env in srun(2, per_node)]
    results = [task.wait() for task in tasks]
    assert [result.returncode for result in results] == [0] * len(tasks), results
    assert losses(tmp_path / "out") == run[1]
    assert sum("Saved the adapter" in result.stderr for result in results) == 1


@pytest.mark.parametrize(("mistake", "message"), [("--lora_r 0", "--lora_r is"), ("--dataset none.json", "none.json")])
def test_ranks_of_a_launcher_report_a_mistake_once(run, tmp_path, mistake, message):
    tasks = [start_cli("train", *run[0], *mistake.split(), env=env, cwd=tmp_path) for env in srun(1, 3)]
    results = [task.wait() for task in tasks]
    assert 2 in {result.returncode for result in results}
    [line] = "".join(result.stderr for result in results).splitlines()
    assert message in line


ENDS_ON_A_COLLECTIVE = """
import sys, torch
from shardtune.parallel.ranks import join_ranks
ranks = join_ranks()
kept_alive_as_by_a_model = torch.distributed.group.WORLD
sys.setswitchinterval(10)
assert ranks.sum(torch.ones(1)).item() == 4
"""


def test_a_script_that_ends_on_a_collective_exits_cleanly(tmp_path):
    (tmp_path / "script.py").write_text(ENDS_ON_A_COLLECTIVE)
    assert "terminate called" not in run_typed("torchrun --standalone --nproc_per_node 4 script.py", tmp_path)


def test_slurm_variables(monkeypatch):
    assert [first_host(text) for text in ("a", "a,b", "n[07-09,12],m", "r[1,3]n[2-4]")] == ["a", "a", "n07", "r1n2"]
    assert tasks_per_node("2(x3),1") == [2, 2, 2, 1]
    # A batch script has these, though nothing has started its tasks.
    monkeypatch.setattr(os, "environ", {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "7"})
    assert (ranks_to_start(4), current_task()) == (4, Task())
    ports = set()
    for rank, environment in enumerate(srun(2, 2, "gpu[03-04]")):
        del environment["MASTER_PORT"]
        monkeypatch.setattr(os, "environ", environment)
        adopt_slurm_step()
        assert (ranks_to_start(4), current_task()) == (1, Task(rank, 4, rank % 2, 2))
        ports.add((environment["MASTER_ADDR"], environment["MASTER_PORT"]))
    assert ports == {("gpu03", "20112")}


@pytest.mark.parametrize(("stdin", "is_rank"), [("terminal", False), ("pipe", True)])
def test_the_shell_of_srun_pty_is_no_rank_but_a_step_started_from_it_has_ranks(monkeypatch, stdin, is_rank):
    ends = pty.openpty() if stdin == "terminal" else os.pipe()[::-1]
    with subprocess.Popen(["sleep", "60"], stdin=ends[1]) as task:
        monkeypatch.setattr(os, "environ", srun(1, 4)[0] | {"SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": str(task.pid)})
        found = ranks_to_start(2), current_task()
        task.kill()
    assert found == ((1, Task(0, 4, 0, 4)) if is_rank else (2, Task()))


@pytest.mark.parametrize(("status", "requeued"), [(138, "requeue 7\n"), (0, ""), (2, "")])
def test_the_sbatch_example_requeues_only_a_saved_run(status, requeued):
    script = (Path(__file__).parents[2] / "examples/train.sbatch").read_text()
    commands = f'srun() {{ return {status}; }}; scontrol() {{ echo "$@"; }}; SLURM_JOB_ID=7\n{script}'
    result = subprocess.run(["bash", "-c", commands], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, requeued)


@pytest.mark.hub
def test_a_fetched_run_works_offline_and_pins_its_revision(tmp_path):
    rows = write_token_rows(tmp_path / "rows.jsonl", 1, longest=8)
    options = flags(
        model="HuggingFaceTB/SmolLM2-135M-Instruct", dataset=rows, max_steps=1, lora_target_modules="q_proj"
    )
    snapshot = Path(run_cli("fetch", *options).stdout.strip())
    assert (snapshot / "model.safetensors").is_file()
    # The hub's client reads HF_HUB_OFFLINE when it is imported, so this needs a new interpreter.
    run_typed(f"shardtune train {' '.join(options)}", tmp_path)
    assert yaml.safe_load((tmp_path / "out/run.yaml").read_text())["revision"] == snapshot.name


def test_doctor_tries_a_collective_over_the_launchers_ranks():
    first, second = (task.wait() for task in [start_cli("doctor", env=env) for env in srun(1, 2)])
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stdout
    assert all(word in first.stdout for word in ("torch", "transformers", "host memory", "compiler", "2 on "))


def test_doctor_judges_versions_and_gpus():
    torch = Requirement("torch>=2.11")
    verdicts = [judge_version(torch, found).verdict for found in (None, "2.9.1", "2.11.0a0+git1", "2.13.1+cpu", "3.0")]
    assert verdicts == ["problem", "problem", "ok", "ok", "warning"]
    cuda_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
    assert "cu126" in judge_gpu("GPU", "V100", 70, cuda_13).text
    assert "cu130" in judge_gpu("GPU", "B200", 100, ["sm_70", "sm_80", "sm_90a"]).text
    assert judge_gpu("GPU", "V100", 70, ["sm_70", "sm_80"]).text.endswith(": fp32, fp16")
    assert judge_gpu("GPU", "L4", 89, cuda_13).text.endswith("bf16, fp8")
