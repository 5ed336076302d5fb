"""A run ends when a rank freezes, and only then."""

import os
import random
import re
import signal
import time

import pytest

from shardtune.launch.stalls import SIGNAL_GRACE_SECONDS, Report, StallClock
from tests.support.commands import PATCH, flags, read_metrics, run_cli, start_cli
from tests.support.devices import NEEDS_GPU, NEEDS_STAND_IN
from tests.support.interruptions import (
    assert_gone,
    checkpoint_steps,
    largest_difference,
    processes_of,
    steps_logged,
    wait_until,
)
from tests.support.launchers import srun

SECONDS = 4
LONG = {"max_steps": 5000, "save_steps": 5000, "nproc": 2, "stall_timeout": SECONDS}
SHORT_GRACE = """
from shardtune.launch import supervision
from shardtune.launch import stalls
supervision.SIGNAL_GRACE_SECONDS = stalls.SIGNAL_GRACE_SECONDS = 3
"""


def in_step_four(code, rank=1):
    """An environment under which one rank runs `code` before it computes step 4."""
    return {
        PATCH: f"""
import os, subprocess, sys, time
from hashlib import pbkdf2_hmac
from shardtune.training.trainer import Trainer
compute = Trainer.compute_gradients

def compute_gradients(trainer, step, examples):
    if step == 3 and trainer.ranks.rank == {rank}:
        {code}
    return compute(trainer, step, examples)

Trainer.compute_gradients = compute_gradients
"""
    }


def start_and_wait_for_steps(folder, options, env=None):
    command = start_cli("train", *flags(output_dir=folder, **options), env=env)
    wait_until(lambda: steps_logged(folder) >= 2, command)
    return command, processes_of(command)


@pytest.mark.parametrize("seed", range(30))
def test_the_clock_names_a_silent_or_idle_rank_after_the_timeout_and_no_sooner(seed):
    pick = random.Random(seed)
    size, timeout, frozen_at = pick.randint(2, 9), pick.randint(6, 60), pick.randint(1, 200)
    judge, frozen = pick.sample(range(size), 2)
    is_silent, is_signalled = pick.random() < 0.5, pick.random() < 0.3
    clock = StallClock(judge, size, timeout)
    for second in range(1, 400):
        # One rank does all the work, while the others wait for it.
        reports = {rank: Report(beats=second, waits=True, signal=15 * is_signalled) for rank in range(size)}
        worked = min(second, frozen_at)
        reports[frozen] = Report(beats=worked if is_silent else second, progress=worked, where="while working")
        if stall := clock.advance(reports, 1):
            break
    assert second == frozen_at + (min(timeout, SIGNAL_GRACE_SECONDS) if is_signalled else timeout)
    assert (stall.culprits, stall.silent) == ([frozen], [frozen] * is_silent)
    assert f"rank {frozen} " in stall.message and "while working" in stall.message


@pytest.mark.two_gpus
@pytest.mark.parametrize("frozen", [0, pytest.param(1, marks=pytest.mark.gpu)])
def test_a_stopped_rank_is_named_and_the_other_saves_the_adapter(tmp_path, options, frozen):
    stop = in_step_four("os.kill(os.getpid(), 19)", frozen)
    command, processes = start_and_wait_for_steps(tmp_path, options | LONG | {"max_steps": 8}, stop)
    result = command.wait(60)
    assert result.returncode == 1
    assert re.search(rf"no answer from rank {frozen} .* Last seen while .*\.py:\d+ .* Step 3 is saved", result.stderr)
    assert "Traceback" not in result.stderr
    assert_gone(processes)
    assert "after step 3" in run_cli("train", *flags(output_dir=tmp_path, **options, nproc=1)).stderr


def test_a_run_that_was_saved_by_one_rank_has_the_same_losses(tmp_path, options, unbroken):
    changes = LONG | {"max_steps": 8, "layout": "shard", "output_dir": tmp_path}
    run_cli("train", *flags(**options | changes), env=in_step_four("os.kill(os.getpid(), 19)", 0), check=False)
    assert "after step 3" in run_cli("train", *flags(**options | changes | {"stall_timeout": 300})).stderr
    assert largest_difference(read_metrics(tmp_path), read_metrics(unbroken), "loss") < 1e-4


def test_sharded_weights_keep_their_last_checkpoint_when_a_rank_is_stopped(tmp_path, options):
    changes = LONG | {"tune": "full", "layout": "shard", "save_steps": 2, "output_dir": tmp_path}
    stop = in_step_four("time.sleep(1); os.kill(os.getpid(), 19)")
    result = start_cli("train", *flags(**options | changes), env=stop).wait(60)
    assert (result.returncode, checkpoint_steps(tmp_path)) == (1, [2])
    assert "after step 2 could not be saved" in result.stderr


@pytest.mark.parametrize(
    ("code", "changes"),
    [
        ("time.sleep(3600)", {"tune": "full", "layout": "shard"}),
        ("while True: time.sleep(0.05)", {}),
        ("time.sleep(3600)", {"nproc": 1}),
    ],
    ids=["sharded", "polling", "alone"],
)
def test_a_rank_that_lives_but_is_stuck_is_named_with_its_line(tmp_path, options, code, changes):
    rank = (LONG | changes)["nproc"] - 1
    arguments = flags(**options | LONG | changes, output_dir=tmp_path)
    result = start_cli("train", *arguments, env=in_step_four(code, rank)).wait(60)
    assert (result.returncode, checkpoint_steps(tmp_path)) == (1, [3])
    assert re.search(rf"no progress on rank {rank} .* while training step 4, at .* in compute_gradients", result.stderr)


@pytest.mark.gpu
@NEEDS_STAND_IN
def test_a_kernel_that_never_ends_is_a_stall_though_the_host_spins(tmp_path, options):
    hang = in_step_four("os.environ['STAND_IN_HUNG_KERNEL'] = '1'", 0)
    result = start_cli("train", *flags(**options | LONG | {"nproc": 1}, output_dir=tmp_path), env=hang).wait(90)
    assert (result.returncode, checkpoint_steps(tmp_path)) == (1, [3])
    assert "for its GPU" in result.stderr and "while training step 4" in result.stderr


@pytest.mark.parametrize("frozen", [0, 1])
def test_under_srun_the_frozen_rank_is_killed_even_if_it_keeps_the_store(tmp_path, options, frozen):
    arguments = flags(**options | LONG, output_dir=tmp_path)
    stop = in_step_four("os.kill(os.getpid(), 19)", frozen)
    tasks = [start_cli("train", *arguments, env=env | stop) for env in srun(1, 2)]
    results = [task.wait(60) for task in tasks]
    assert (results[frozen].returncode, results[1 - frozen].returncode) == (-signal.SIGKILL, 1)
    assert f"no answer from rank {frozen}" in results[1 - frozen].stderr
    assert checkpoint_steps(tmp_path) == [3]


def test_a_rank_that_never_arrives_is_named(tmp_path, options):
    impatient = {PATCH: "from shardtune.launch import meeting; meeting.START_SECONDS = 1"}
    arguments = flags(**options, stall_timeout=2, output_dir=tmp_path)
    result = start_cli("train", *arguments, env=srun(1, 2)[0] | impatient).wait(60)
    assert result.returncode == 1 and "rank 1 did not arrive within 2 s" in result.stderr


SLOW_INPUTS = """
import socket, threading, time
from concurrent.futures import ThreadPoolExecutor
from shardtune.base.source import ModelSource

def trickle(source, download=ModelSource.download):
    sender, receiver = socket.socketpair()
    send = lambda: [(time.sleep(0.5), sender.send(b".")) for _ in range(14)]
    threading.Thread(target=send, daemon=True).start()
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: [receiver.recv(1) for _ in range(14)]).result()
    return download(source)

ModelSource.download = trickle
"""
# For 7 s each: calls into a kernel from one line, and a compiler in a process of its own.
SLOW_KERNEL = "for _ in iter(lambda end=time.time() + 7: time.time() > end, True): pbkdf2_hmac('md5', b'', b'', 10**6)"
SLOW_COMPILER = "subprocess.run(['timeout', '7', 'sh', '-c', 'while :; do :; done'])"


@pytest.mark.parametrize(
    "env",
    [{PATCH: SLOW_INPUTS}, in_step_four(SLOW_KERNEL), in_step_four(SLOW_COMPILER)],
    ids=["download", "step", "compile"],
)
def test_slow_work_on_one_rank_is_no_stall(tmp_path, options, env):
    run_cli("train", *flags(**options, nproc=2, stall_timeout=3, output_dir=tmp_path), env=env)
    assert len(read_metrics(tmp_path)) == 8


@pytest.mark.gpu
@NEEDS_GPU
def test_computing_on_the_host_of_an_idle_gpu_is_no_stall(tmp_path, options):
    run_cli("train", *flags(**options, nproc=1, stall_timeout=3, output_dir=tmp_path), env=in_step_four(SLOW_KERNEL, 0))
    assert len(read_metrics(tmp_path)) == 8


def test_a_job_that_is_suspended_as_a_whole_goes_on(tmp_path, options):
    command, processes = start_and_wait_for_steps(tmp_path, options | LONG)
    for process in processes:
        process.suspend()
    time.sleep(SECONDS + 1)
    logged, resumed_at = steps_logged(tmp_path), time.monotonic()
    for process in processes:
        process.resume()
    wait_until(lambda: steps_logged(tmp_path) > logged + 2 and time.monotonic() > resumed_at + 2, command)
    processes[0].terminate()
    assert command.wait(60).returncode == 128 + signal.SIGTERM


@pytest.mark.parametrize("frozen", [1, 2])
def test_sigterms_grace_ends_a_run_with_frozen_ranks(tmp_path, options, frozen):
    command, processes = start_and_wait_for_steps(
        tmp_path, options | LONG | {"stall_timeout": 300}, {PATCH: SHORT_GRACE}
    )
    for process in processes[-frozen:]:
        process.suspend()
    processes[0].terminate()
    assert command.wait(30).returncode == 128 + signal.SIGTERM
    assert_gone(processes)
    assert len(checkpoint_steps(tmp_path)) == (frozen == 1)


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_second_ctrl_c_does_not_wait_for_the_checkpoint(tmp_path, options, nproc):
    never_saves = (
        "import time\nfrom shardtune.runs import checkpoint_store\n"
        "checkpoint_store.write_checkpoint = lambda *_: time.sleep(3600)"
    )
    changes = {"stall_timeout": 300, "nproc": nproc}
    command, processes = start_and_wait_for_steps(tmp_path, options | LONG | changes, {PATCH: never_saves})
    for _ in range(2):
        time.sleep(1)
        assert command.process.is_alive()
        os.killpg(command.pid, signal.SIGINT)
    result = command.wait(15)
    assert result.returncode == 128 + signal.SIGINT and result.stderr.count("second Ctrl-C") == 1
    assert_gone(processes)


OWN_LOOP = """
import socket, sys, threading, time, torch, shardtune
model = shardtune.load({model!r}, stall_timeout=4, compile=False)
is_first = torch.distributed.get_rank() == 0
time.sleep(5)  # Nobody waits for anybody.
if is_first:  # The other waits for a slow download.
    sender, receiver = socket.socketpair()
    threading.Thread(target=lambda: [(time.sleep(0.3), sender.send(b".")) for _ in range(20)], daemon=True).start()
    receiver.makefile("rb").read(20)
torch.distributed.all_reduce(torch.zeros(1))
print("past the pauses", file=sys.stderr)
ids = torch.tensor([[3, 4]], device=model.device)
loss = model(input_ids=ids, labels=ids).loss
clip = lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
for name, call in [("backward", loss.backward), ("clip", clip)]:
    time.sleep(3600 * (name == {before!r} and not is_first))
    call()
"""


@pytest.mark.two_gpus
@pytest.mark.parametrize("before", [pytest.param("backward", marks=pytest.mark.gpu), "clip"])
def test_an_own_loop_ends_only_when_a_rank_waits_for_a_frozen_one(llama, before):
    script = {PATCH: OWN_LOOP.format(model=str(llama), before=before)}
    tasks = [start_cli(env=env | script) for env in srun(1, 2)]
    results = [task.wait(90) for task in tasks]
    assert [result.returncode for result in results] == [1, 1]
    assert "past the pauses" in results[0].stderr
    assert "no progress on rank 1" in "".join(result.stderr for result in results)
