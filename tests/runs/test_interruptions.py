"""Runs that are killed, signalled or starved. None may hang, lose a saved step or leave a process behind."""

import ctypes
import os
import signal
import threading
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import psutil
import pytest

from shardtune.launch.signals import Stopped
from shardtune.training import intervals
from shardtune.training.run import run_training
from tests.support.commands import PATCH, flags, read_metrics, run_cli, run_ranks, start_cli, train
from tests.support.interruptions import (
    assert_gone,
    checkpoint_steps,
    in_python,
    is_saving,
    kill_and_resume,
    largest_difference,
    processes_of,
    results,
    short_epochs,
    start_training,
    steps_logged,
    wait_until,
)

# Long enough to be interrupted, and short enough to end by itself if the test is.
LONG = {"max_steps": 5000, "nproc": 2, "save_total_limit": 2}


def test_killed_and_resumed_on_other_rank_counts_it_has_the_same_losses(tmp_path, llama, rows):
    options = short_epochs(llama, rows, kills=3)
    unbroken = train(tmp_path / "unbroken", **options | {"shuffle": True})
    killed, _ = kill_and_resume(tmp_path / "killed", options, kills=3, rank_counts=(2, 3, 1), seed=0)
    assert largest_difference(killed, unbroken, "loss") < 1e-4
    assert not is_saving(tmp_path / "killed")


def test_on_the_same_ranks_it_is_bit_identical_with_dropout(tmp_path, llama, rows):
    options = short_epochs(llama, rows, kills=1) | {"lora_dropout": 0.2, "nproc": 2, "layout": "shard"}
    unbroken = train(tmp_path / "unbroken", **options | {"shuffle": True})
    killed, _ = kill_and_resume(tmp_path / "killed", options, kills=1, rank_counts=(2,), seed=0)
    assert results(killed) == results(unbroken)
    adapters = {(tmp_path / run / "adapter_model.safetensors").read_bytes() for run in ("killed", "unbroken")}
    assert len(adapters) == 1


@pytest.mark.parametrize(
    ("number", "target"),
    [(signal.SIGTERM, "launcher"), (signal.SIGUSR1, "last rank"), (signal.SIGINT, "all"), (signal.SIGHUP, "all")],
)
def test_a_signal_saves_the_last_finished_step(tmp_path, options, number, target):
    command = start_training(tmp_path, **options | LONG | {"save_steps": 5000})
    wait_until(lambda: steps_logged(tmp_path) >= 2, command)
    processes = processes_of(command)
    for process in {"launcher": processes[:1], "last rank": processes[-1:], "all": processes}[target]:
        process.send_signal(number)
    result = command.wait(60)
    last = len(read_metrics(tmp_path))
    assert result.returncode == 128 + number
    assert checkpoint_steps(tmp_path) == [last]
    assert result.stderr.count(f"stopped by {number.name} after step {last}") == 1
    assert "Traceback" not in result.stderr
    assert_gone(processes)


CLOSES_STDERR_AT_STEP_3 = """
import os
from shardtune.reporting import progress
progress.LINE_SECONDS, show = 0, progress.ProgressDisplay.show

def show_to_a_closed_pipe(display, record):
    if record["step"] == 3:
        reader, writer = os.pipe()
        os.dup2(writer, 2)
        os.close(reader)
    show(display, record)

progress.ProgressDisplay.show = show_to_a_closed_pipe
"""


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_closed_pipe_saves_the_last_finished_step(tmp_path, options, nproc):
    arguments = flags(**options | LONG | {"save_steps": 5000, "nproc": nproc}, output_dir=tmp_path)
    result = run_cli("train", *arguments, env={PATCH: CLOSES_STDERR_AT_STEP_3}, check=False)
    assert result.returncode == 128 + signal.SIGPIPE
    assert checkpoint_steps(tmp_path) == [len(read_metrics(tmp_path))]


def test_under_nohup_a_hangup_changes_nothing(tmp_path, options):
    nohup = {PATCH: "import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)"}
    command = start_cli("train", *flags(**options | LONG | {"max_steps": 40}, output_dir=tmp_path), env=nohup)
    wait_until(lambda: steps_logged(tmp_path) >= 2, command)
    os.killpg(command.pid, signal.SIGHUP)
    assert command.wait(60).returncode == 0


def train_until_stuck(options):
    """After step 3 the first rank never returns from native code, and so the others never leave a collective."""

    def stick(record):
        if record["step"] == 3:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
            mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
            libc.pthread_mutex_lock(mutex)
            libc.pthread_mutex_lock(mutex)

    run_training(options, stick)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_does_not_wait_for_a_kernel_or_a_collective(tmp_path, options, unbroken, ranks):
    with pytest.raises(BrokenProcessPool):
        run_ranks(ranks, train_until_stuck, in_python(tmp_path, options))
    assert checkpoint_steps(tmp_path) == [2, 3]
    assert largest_difference(train(tmp_path, **options), read_metrics(unbroken), "loss") < 1e-4


def interrupt_and_go_on(options):
    def interrupt(record):
        if record["step"] == 3:
            signal.raise_signal(signal.SIGINT)
            threading.Event().wait(60)

    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(Stopped, match="after step 3"):
        run_training(options, interrupt)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return run_training(options)


def test_a_python_process_survives_ctrl_c_and_can_continue(tmp_path, options, unbroken):
    (last,) = run_ranks(1, interrupt_and_go_on, in_python(tmp_path, options))
    assert last["step"] == 8
    assert results(read_metrics(tmp_path)) == results(read_metrics(unbroken))


def train_with_short_timer(options):
    intervals.SAVE_SECONDS = 0.05

    def linger(record):
        while record["step"] == 3 and not Path(options.output_dir, "checkpoint-3").exists():
            threading.Event().wait(0.01)

    run_training(options, linger)


def test_the_timer_saves_while_the_loop_is_busy(tmp_path, options, unbroken):
    run_ranks(2, train_with_short_timer, in_python(tmp_path / "timed", options, save_steps=None))
    resumed = train(tmp_path / "resumed", **options, resume_from_checkpoint=tmp_path / "timed" / "checkpoint-3")
    assert largest_difference(resumed, read_metrics(unbroken), "loss") < 1e-4


def test_a_killed_rank_ends_the_run_and_frees_the_folder(tmp_path, options):
    command = start_training(tmp_path, **options | LONG)
    wait_until(lambda: checkpoint_steps(tmp_path), command)
    processes = processes_of(command)
    rival = run_cli("train", *flags(output_dir=tmp_path, **options | LONG | {"nproc": 1}), check=False)
    processes[-1].kill()
    result = command.wait(60)
    assert (rival.returncode, result.returncode) == (2, 1)
    assert "in use by another run" in rival.stderr
    assert "rank 1 was killed by SIGKILL" in result.stderr
    assert_gone(processes)
    assert len(train(tmp_path, **options, overwrite_output_dir=True)) == 8


def test_a_full_disk_is_named_and_leaves_earlier_checkpoints_whole(tmp_path, options):
    command = start_training(tmp_path, **options | LONG)
    wait_until(lambda: checkpoint_steps(tmp_path), command)
    processes = processes_of(command)
    # The kernel refuses this rank's writes part of the way through a file, as a full disk does.
    processes[-1].rlimit(psutil.RLIMIT_FSIZE, (20_000, 20_000))
    result = command.wait(60)
    assert result.returncode == 1
    assert result.stderr.count("cannot write") == 1
    assert "Traceback" not in result.stderr
    assert_gone(processes)
    assert not is_saving(tmp_path)
    newest = checkpoint_steps(tmp_path)[-1]
    resumed = start_training(tmp_path, **options | LONG | {"nproc": 1})
    wait_until(lambda: checkpoint_steps(tmp_path)[-1] > newest, resumed)
    os.kill(resumed.pid, signal.SIGTERM)
    result = resumed.wait(60)
    assert f"Resuming from {tmp_path}/checkpoint-{newest}," in result.stderr
    assert result.returncode == 128 + signal.SIGTERM
