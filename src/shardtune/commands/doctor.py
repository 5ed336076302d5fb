"""`shardtune doctor`: what this machine has, and whether shardtune can train on it."""

import os
import platform
import shutil
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement
from packaging.version import Version

from shardtune.config.options import Options
from shardtune.console import format_bytes, printable
from shardtune.errors import RunError, UserError
from shardtune.parallel.cluster import current_task
from shardtune.version import VERSION

NEWEST_TESTED = {"torch": (2, 13), "transformers": (5, 27)}
MEETING_SECONDS = 60


@dataclass(frozen=True)
class Finding:
    """One line of the report."""

    verdict: Literal["ok", "warning", "problem"]
    subject: str
    text: str


def examine_machine(options: Options) -> None:
    """Run every check and print its findings. Raise `RunError` if any is a problem."""
    task, problems = current_task(), 0
    node = f"{socket.gethostname()} " if task.local_size < task.world_size else ""
    for check in (check_versions, check_devices, check_memory, check_compiler, lambda: check_ranks(options)):
        findings: list[Finding] = []
        try:
            findings.extend(check())
        except UserError as error:
            findings.append(Finding("problem", "error", str(error)))
        except Exception as error:  # A broken installation is what this command is for.
            findings.append(Finding("problem", "error", f"{type(error).__name__}: {error}"))
        problems += sum(finding.verdict == "problem" for finding in findings)
        if task.local_rank == 0:
            for finding in findings:
                print(printable(f"{node}{finding.verdict:8}{finding.subject:17}{finding.text}"), flush=True)
    if problems and task.local_rank == 0:
        raise RunError(f"{socket.gethostname()} is not ready: see the {problems} line(s) marked `problem`.")


def check_versions() -> Iterator[Finding]:
    yield Finding("ok", "shardtune", f"{VERSION} on Python {platform.python_version()}")
    try:
        requirements = metadata.requires("shardtune") or []
    except metadata.PackageNotFoundError:
        requirements = list(NEWEST_TESTED)
        yield Finding("warning", "shardtune", "not installed, so the versions that it needs are not checked")
    for requirement in map(Requirement, requirements):
        if requirement.marker is None:
            try:
                installed = metadata.version(requirement.name)
            except metadata.PackageNotFoundError:
                installed = None
            finding = judge_version(requirement, installed)
            if finding.verdict != "ok" or requirement.name in NEWEST_TESTED:
                yield finding


def judge_version(requirement: Requirement, installed: str | None) -> Finding:
    """Return whether a package's installed version is allowed, and whether it is newer than any tested."""
    name = requirement.name
    if installed is None or not requirement.specifier.contains(Version(installed).base_version):
        return Finding("problem", name, f"{installed or 'not installed'}: run pip install '{requirement}'")
    if name not in NEWEST_TESTED:
        return Finding("ok", name, installed)
    oldest = ",".join(str(bound) for bound in requirement.specifier if bound.operator != "<")
    tested = f"tested: {oldest}, up to {'.'.join(map(str, NEWEST_TESTED[name]))}"
    is_newer = Version(installed).release[:2] > NEWEST_TESTED[name]
    return Finding("warning" if is_newer else "ok", name, f"{installed} ({tested})")


def check_devices() -> Iterator[Finding]:
    import torch

    from shardtune.parallel.devices import count_usable_gpus
    from shardtune.plan.hardware import cpu_has_bf16

    try:
        count = count_usable_gpus()
    except UserError as error:
        yield Finding("problem", "GPU", str(error))
        return
    if not count:
        precisions = "fp32, bf16" if cpu_has_bf16() else "fp32"
        yield Finding("ok", "CPU", f"{torch.get_num_threads()} thread(s): {precisions}")
        yield Finding("ok", "GPU", "none visible, so ranks run on the CPU")
    for index in range(count):
        gpu = torch.cuda.get_device_properties(index)
        name = f"{gpu.name}, {format_bytes(gpu.total_memory)}"
        yield judge_gpu(f"GPU {index}", name, 10 * gpu.major + gpu.minor, torch.cuda.get_arch_list())


def judge_gpu(subject: str, name: str, capability: int, built_for: list[str]) -> Finding:
    """Return whether this PyTorch can use a GPU, and in which precisions.

    `capability` is as in `sm_70`, and `built_for` is torch's list of such names.
    """
    from shardtune.parallel.devices import missing_kernels

    description = f"{name}, compute capability {capability / 10}"
    if problem := missing_kernels(capability, built_for):
        return Finding("problem", subject, f"{description}: {problem}")
    precisions = ["fp32", "fp16", *["bf16"] * (capability >= 80), *["fp8"] * (capability >= 89)]
    return Finding("ok", subject, f"{description}: {', '.join(precisions)}")


def check_memory() -> Iterator[Finding]:
    import psutil

    from shardtune.plan.hardware import free_host_bytes

    total = format_bytes(psutil.virtual_memory().total)
    usable = format_bytes(free_host_bytes())
    yield Finding("ok", "host memory", f"{usable} of {total} usable, within any container or Slurm limit")
    yield Finding("ok", "disk", f"{format_bytes(shutil.disk_usage('.').free)} free in this folder")
    if Path("/dev/shm").is_dir():
        size = shutil.disk_usage("/dev/shm").total
        advice = "; NCCL needs more for several GPUs: use docker run --shm-size 8g" if size < 2**30 else ""
        yield Finding("warning" if advice else "ok", "/dev/shm", format_bytes(size) + advice)


def check_compiler() -> Iterator[Finding]:
    import torch

    from shardtune.plan.hardware import can_compile

    if can_compile(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        yield Finding("ok", "compiler", "kernels can be compiled")
    else:
        needs = "g++, Python's headers (python3-dev) and, for a GPU, Triton and compute capability 8"
        yield Finding("warning", "compiler", f"kernels cannot be compiled, so training is slower. It takes {needs}")


def check_ranks(options: Options) -> Iterator[Finding]:
    """Start the ranks as a run would, and try an all-reduce over them."""
    from shardtune.launch.start import launch

    yield launch(_try_collective, options)


def _try_collective(options: Options) -> Finding:
    import torch

    from shardtune.launch.meeting import watched_ranks
    from shardtune.launch.stalls import name_ranks
    from shardtune.parallel.ranks import absent_ranks

    if absent := absent_ranks("doctor", MEETING_SECONDS):
        address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        return Finding("problem", "ranks", f"{name_ranks(absent)} did not reach {address} within {MEETING_SECONDS} s")
    with watched_ranks(options.stall_timeout) as (ranks, _):
        libraries = ", ".join(f"{name} {metadata.version(name)}" for name in NEWEST_TESTED)
        versions = set(ranks.gather(f"shardtune {VERSION}, {libraries}"))
        if len(versions) > 1:
            return Finding("problem", "ranks", f"the nodes have different versions: {'; '.join(sorted(versions))}")
        values = torch.ones(2**22, device=ranks.device)
        start = time.perf_counter()
        smallest = ranks.sum(values).min().item()
        took = f"{1000 * (time.perf_counter() - start):.0f} ms"
    if smallest != ranks.world_size:
        return Finding("problem", "ranks", "an all-reduce gave a wrong sum")
    return Finding("ok", "ranks", f"{ranks.world_size} on {ranks.device.type}; an all-reduce of 16 MiB took {took}")
