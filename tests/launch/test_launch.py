import os
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch

from shardtune.config.options import Options
from shardtune.errors import RunError, UserError
from shardtune.launch.start import _private_folder, launch
from shardtune.parallel.ranks import join_ranks
from tests.support.commands import _context, run_ranks
from tests.support.launchers import srun


def add_ranks(options):
    ranks = join_ranks()
    listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}
    return ranks.sum(torch.tensor(ranks.rank + 1)).item(), ranks.gather(os.getpid()), listening


def fail_on_last_rank(options, how):
    ranks = join_ranks()
    ranks.gather(0)
    if ranks.rank == 2:
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise {"mistake": UserError, "bug": KeyError}[how]("the first error")
    if ranks.rank == 1:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)
    ranks.gather(0)


def wait_for_signal(options, folder):
    ranks = join_ranks()
    got = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda number, _: got.append(number))
    (folder / f"pid-{os.getpid()}").touch()
    while len(got) < 3:
        time.sleep(0.01)
    (folder / f"got-{ranks.rank}").write_text(" ".join(map(str, sorted(got))))


def fork_ranks(function, nproc, *arguments):
    for name in ("RANK", "WORLD_SIZE"):
        os.environ.pop(name, None)
    try:
        return launch(function, Options(nproc=nproc), *arguments, fork=True)
    except UserError as error:
        return error, psutil.Process().children()


def start_waiting(folder):
    launcher = _context.Process(target=fork_ranks, args=(wait_for_signal, 2, folder))
    launcher.start()
    while len(found := list(Path(folder).glob("pid-*"))) < 2:
        assert launcher.is_alive()
        time.sleep(0.02)
    return launcher, [psutil.Process(int(path.name[4:])) for path in found]


def test_forked_ranks_meet_on_loopback():
    [(total, pids, listening)] = run_ranks(1, fork_ranks, add_ranks, 3)
    assert (total, len(set(pids))) == (6, 3)
    assert listening <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("mistake", UserError, "the first error"),
        ("bug", RunError, "KeyError: 'the first error'"),
        ("kill", RunError, "rank 2 was killed by SIGKILL"),
    ],
)
def test_the_first_failure_stops_every_rank(how, kind, words):
    [(error, children)] = run_ranks(1, fork_ranks, fail_on_last_rank, 3, how)
    assert type(error) is kind
    assert words in str(error)
    assert children == []


def test_signals_reach_every_rank(tmp_path):
    launcher, _ = start_waiting(tmp_path)
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGTERM):
        os.kill(launcher.pid, number)
    launcher.join(60)
    assert launcher.exitcode == 0
    assert [(tmp_path / f"got-{rank}").read_text() for rank in range(2)] == ["2 10 15"] * 2


def test_the_folder_of_a_killed_launcher_goes_and_a_live_ones_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("shardtune-killed/launcher.lock", "shardtune-someone-elses/notes"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    with _private_folder() as first, _private_folder() as second:
        assert set(tmp_path.iterdir()) == {first, second, tmp_path / "shardtune-someone-elses"}


def add_ranks_under_srun(environments):
    os.environ.update(environments[int(os.environ.pop("RANK"))])
    return add_ranks(None)


def test_one_nodes_srun_listens_on_loopback():
    assert run_ranks(2, add_ranks_under_srun, srun(1, 2))[0][2] == {"127.0.0.1"}


def test_ranks_die_with_a_killed_launcher(tmp_path):
    launcher, ranks = start_waiting(tmp_path)
    launcher.kill()
    _, left = psutil.wait_procs(ranks, timeout=5)
    assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in left)
