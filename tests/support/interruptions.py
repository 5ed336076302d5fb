"""Watch a running command, and kill it at random moments. Shared by the tests and the benchmarks."""

import contextlib
import random
import time

import psutil

from shardtune.config.options import Options
from shardtune.files import SCRATCH
from tests.support.commands import flags, read_metrics, run_cli, start_cli


def start_training(folder, **options):
    return start_cli("train", *flags(output_dir=folder, **options))


def in_python(folder, options, **changes):
    paths = {"model": str(options["model"]), "dataset": [str(options["dataset"])], "output_dir": str(folder)}
    return Options(**options | paths | changes).resolved()


def steps_logged(folder):
    with contextlib.suppress(FileNotFoundError):
        return (folder / "metrics.jsonl").read_bytes().count(b"\n")
    return 0


def checkpoint_steps(folder):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in folder.glob("checkpoint-*[0-9]"))


def is_saving(folder):
    return any(path.is_dir() for path in folder.glob(f"{SCRATCH}*-*"))


def results(metrics):
    """What must not depend on interruptions: everything but time and memory."""
    return [{key: line[key] for key in line.keys() - {"seconds", "peak_memory_bytes"}} for line in metrics]


def wait_until(condition, command, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert command.process.is_alive(), f"the command ended too early:\n{command.wait().stderr}"
        if time.monotonic() > deadline:
            command.wait(0)
        time.sleep(0.003)


def processes_of(command):
    """The launcher, then its ranks in order."""
    launcher = psutil.Process(command.pid)
    return [launcher, *sorted(launcher.children(recursive=True), key=lambda process: process.pid)]


def assert_gone(processes):
    def is_running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 10
    while any(map(is_running, processes)):
        assert time.monotonic() < deadline, f"left behind: {list(filter(is_running, processes))}"
        time.sleep(0.01)


def kill_once(folder, options, choices):
    """Run until a random moment, end every process with SIGKILL, and return whether a save was under way."""
    newest = max(checkpoint_steps(folder), default=0)
    moment, goal = choices.choice(["start", "step", "step", "save", "save"]), newest + choices.randint(2, 5)
    ledger = folder / ".shardtune.json"
    stamp = ledger.stat().st_mtime_ns if ledger.exists() else None
    stale = set(folder.glob(f"{SCRATCH}*"))
    command = start_training(folder, **options)
    wait_until(lambda: ledger.exists() and ledger.stat().st_mtime_ns != stamp, command)
    processes = processes_of(command)
    if moment != "start":
        wait_until(lambda: max(checkpoint_steps(folder), default=0) > newest and steps_logged(folder) >= goal, command)
    if moment == "save":
        wait_until(lambda: is_saving(folder), command)
    time.sleep(choices.uniform(0, 0.01))
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert command.wait().returncode == -9
    assert_gone(processes)
    return is_saving(folder) and set(folder.glob(f"{SCRATCH}*")) != stale


def kill_and_resume(folder, options, kills, rank_counts, seed):
    """Kill a run `kills` times, on each rank count in turn, and finish it. Return its metrics and the saves broken."""
    choices = random.Random(seed)
    lives = [options | {"nproc": rank_counts[life % len(rank_counts)]} for life in range(kills + 1)]
    broken_saves = sum(kill_once(folder, life, choices) for life in lives[:-1])
    run_cli("train", *flags(output_dir=folder, **lives[-1]))
    return read_metrics(folder), broken_saves


def short_epochs(model, dataset, kills):
    """Options under which a run crosses many epoch boundaries, saves often, and outlasts its kills."""
    training = {"batch_size": 4, "max_steps": 20 + 8 * kills, "learning_rate": 1e-3, "precision": "fp32"}
    return {"model": model, "dataset": dataset, "quantization": "nf4", "save_steps": 2, "compile": False} | training


def largest_difference(first, second, key):
    assert [line["step"] for line in first] == [line["step"] for line in second] == list(range(1, len(first) + 1))
    return max(abs(one[key] - other[key]) for one, other in zip(first, second, strict=True))
