"""Real processes, forked from a server that has already paid for importing PyTorch and Transformers."""

import json
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from subprocess import CompletedProcess

import psutil

from tests.support import lockstep

STARTUP = Path(__file__).with_name("startup")
# Python code in this variable runs at the start of the command and of every rank.
PATCH = "SHARDTUNE_TEST_PATCH"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.launcher.api",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.modeling_llama",
        "huggingface_hub.hf_file_system",
        "matplotlib.figure",
        "matplotlib.backends.backend_agg",
        "rich.progress",
        "pytest",
        "tests.support.lockstep",
        "tests.support.startup.preload",
    ]
)


def _as_at_startup():
    """Do in a forked process what `startup/sitecustomize.py` does in a new one, and have new ranks find that file."""
    sys.path.append(str(STARTUP))
    lockstep.install()
    exec(os.environ.get(PATCH, ""), {})


def _run_main(arguments, environment, cwd, folder):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = ["shardtune", *arguments]
    _as_at_startup()
    from shardtune.cli import main

    sys.exit(main())


class Command:
    """A running `shardtune` command."""

    def __init__(self, arguments, env=None, cwd=None):
        self.arguments = [str(argument) for argument in arguments]
        self._output = tempfile.TemporaryDirectory()
        self._folder = Path(self._output.name)
        (self._folder / "stdout").touch()
        (self._folder / "stderr").touch()
        environment = dict(os.environ) | (env or {})
        self.process = _context.Process(
            target=_run_main, args=(self.arguments, environment, cwd or Path.cwd(), self._folder)
        )
        self.process.start()
        self.pid = self.process.pid

    def wait(self, timeout=300):
        self.process.join(timeout)
        hung = self.process.is_alive()
        if hung:
            launcher = psutil.Process(self.pid)
            for process in [*launcher.children(recursive=True), launcher]:
                process.kill()
        stdout, stderr = ((self._folder / name).read_text() for name in ("stdout", "stderr"))
        assert not hung, f"still running after {timeout} s:\n{stderr}"
        return CompletedProcess(self.arguments, self.process.exitcode, stdout, stderr)


def start_cli(*arguments, env=None, cwd=None):
    return Command(arguments, env, cwd)


def run_cli(*arguments, env=None, cwd=None, check=True):
    result = Command(arguments, env, cwd).wait()
    assert not check or result.returncode == 0, result.stderr
    return result


def flags(**options):
    return [str(word) for name, value in options.items() for word in (f"--{name}", value)]


def read_metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def train(output_dir, env=None, **options):
    """Train in fp32, on one rank and in file order unless told otherwise, and return the metrics."""
    defaults = {"output_dir": output_dir, "precision": "fp32", "shuffle": False, "nproc": 1}
    run_cli("train", *flags(**defaults | options), env=env)
    return read_metrics(output_dir)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run_rank(environment, call):
    os.environ.update(environment)
    _as_at_startup()
    # Only now, since importing the function's module may open the GPUs that the environment hides.
    function, arguments = pickle.loads(call)
    return function(*arguments)


def run_ranks(count, function, *arguments):
    """Call a module-level function in `count` processes with a launcher's environment, and return their results."""
    shared = dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    with ProcessPoolExecutor(count, _context, max_tasks_per_child=1) as pool:
        ranks = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        futures = [pool.submit(_run_rank, environment, pickle.dumps((function, arguments))) for environment in ranks]
        return [future.result() for future in futures]
