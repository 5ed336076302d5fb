"""Choose a rank's device, and refuse a GPU that this PyTorch cannot train on."""

import ctypes
import functools
import os
import re
import warnings
from pathlib import Path

import torch

from shardtune.errors import UserError
from shardtune.parallel.cluster import Task, started_by_srun

_USE_THE_CPU = "To run on the CPU, set CUDA_VISIBLE_DEVICES= (empty)."
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def claim_device(task: Task) -> torch.device:
    """Return this rank's GPU, ready to train on, or the CPU if the machine has no GPU or the user hid them."""
    count = count_usable_gpus()
    if not count:
        return torch.device("cpu")
    # With --gpus-per-task, Slurm shows each task its own GPU and no other.
    has_own_gpu = count == 1 and started_by_srun()
    if task.local_size > count and not has_own_gpu:
        raise UserError(
            f"{task.local_size} ranks were started on a node with {count} visible GPU(s). "
            f"Start one rank for each GPU. {_USE_THE_CPU}"
        )
    device = torch.device("cuda", task.local_rank % count)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # PyTorch's own, about missing kernels.
        gpu = torch.cuda.get_device_properties(device)
    if problem := missing_kernels(10 * gpu.major + gpu.minor, torch.cuda.get_arch_list()):
        raise UserError(
            f"GPU {device.index} is a {gpu.name}, of compute capability {gpu.major}.{gpu.minor}: {problem}. "
            f"{_USE_THE_CPU}"
        )
    set_up_gpu(device)
    return device


def count_usable_gpus() -> int:
    """Return how many GPUs PyTorch can open. Raise if it can open none, though the machine has one that is not hidden.

    PyTorch only warns of that, and a run would then take weeks on the CPU.
    """
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        if torch.cuda.is_available():
            return torch.cuda.device_count()
        # CUDA reads the list up to its first invalid entry, and -1 is the customary one.
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip() in ("", "-1")
        if is_hidden or not (_driver_has_gpu() or bus_has_gpu()):
            return 0
        raise UserError(f"this machine has an NVIDIA GPU, but {_why_unusable()} {_USE_THE_CPU}")


def missing_kernels(capability: int, built_for: list[str]) -> str | None:
    """Say which build to install, unless one for `built_for` (as in `sm_80`) runs on a GPU of `capability` (80)."""
    codes = [(arch.split("_")[0], int(arch.split("_")[1].rstrip("af"))) for arch in built_for if "_" in arch]
    # Machine code runs within its major version. PTX, listed as `compute`, runs on anything newer.
    runs = any(code <= capability and (kind == "compute" or code // 10 == capability // 10) for kind, code in codes)
    if runs or not codes:
        return None
    build = "CUDA 12.6 build (cu126)" if capability < 100 else "CUDA 13.0 build (cu130)"
    return f"torch {torch.__version__} has no kernels for it. Install PyTorch's {build}"


def set_up_gpu(device: torch.device) -> None:
    """Make `device` the current one, and set PyTorch up for packs, whose lengths differ from one to the next."""
    torch.cuda.set_device(device)
    # cuDNN's attention builds a plan for each new length, which takes up to a second.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        _prefer_expandable_segments()


@functools.cache
def _prefer_expandable_segments() -> None:
    """Let the allocator grow its segments, since those of fixed size would fragment."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        # A new stream has no cached memory, so this asks the driver.
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.empty(1, device="cuda")
    except RuntimeError:  # Some virtual GPUs lack its calls for this.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


def bus_has_gpu(devices: Path = Path("/sys/bus/pci/devices")) -> bool:
    """Return whether an NVIDIA GPU is plugged in, which shows without a driver and from inside a container."""
    return any(
        vendor.read_text().startswith(_NVIDIA_VENDOR) and vendor.with_name("class").read_text()[:4] == _DISPLAY_CLASS
        for vendor in devices.glob("*/vendor")
    )


def _driver_has_gpu() -> bool:
    """Return whether NVML, the library behind `nvidia-smi`, sees a GPU.

    It does under WSL too, which has none on its bus.
    """
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    count = ctypes.c_uint(0)
    return nvml.nvmlInit_v2() == 0 and nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)) == 0 and count.value > 0


def _why_unusable() -> str:
    installed = f"torch {torch.__version__}"
    if not torch.version.cuda:
        return f"{installed} is not a CUDA build. Install PyTorch's CUDA 13.0 build (cu130), or for a V100 cu126."
    reason = ""
    try:
        torch.cuda.init()
    except RuntimeError as error:
        reason = str(error)
    if old := re.search(r"too old \(found version (\d+)\)", reason):
        major, minor = divmod(int(old[1]) // 10, 100)
        # A build runs on any driver of its major version.
        other_build = ", or install PyTorch's CUDA 12.6 build (cu126)" if major == 12 else ""
        return (
            f"its driver is too old: it is for CUDA {major}.{minor}, and {installed} needs CUDA {torch.version.cuda}. "
            f"Update the driver{other_build}."
        )
    return (
        f"{installed} cannot open it ({reason.partition('. ')[0]}). Check that nvidia-smi works here, that the "
        "container or job was given a GPU (docker run --gpus all, srun --gpus 1), "
        "and that CUDA_VISIBLE_DEVICES names it."
    )
