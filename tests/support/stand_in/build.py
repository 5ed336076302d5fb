"""Build the library that takes the place of the CUDA driver, the runtime, NVML, cuBLAS and NCCL."""

import re
import subprocess
import sysconfig
from pathlib import Path

SOURCES = sorted(Path(__file__).with_name("library").iterdir())
PACKAGES = Path(sysconfig.get_path("purelib"))
CUDA_HEADERS = PACKAGES / "nvidia/cu13/include"
INCLUDES = [f"-I{CUDA_HEADERS}", f"-I{PACKAGES / 'triton/backends/nvidia/include'}"]

REPLACED = re.compile(r"__cuda|cuda[A-Z]|cu[A-Z]|cublas|nccl|nvml")
# The real NCCL answers these without a GPU.
KEPT = {"ncclGetVersion", "ncclGetErrorString", "ncclGetLastError"}
# PyTorch looks these up by name, so they are in no symbol table.
NVML = {
    *("nvmlInit", "nvmlInit_v2", "nvmlDeviceGetHandleByPciBusId_v2", "nvmlSystemGetCudaDriverVersion_v2"),
    *("nvmlDeviceGetNvLinkRemoteDeviceType", "nvmlDeviceGetNvLinkRemotePciInfo_v2"),
}


def build_library(folder):
    """Return the library's path in `folder`, and compile it first if a source has changed."""
    library = folder / "libcuda.so.1"
    newest_source = max(path.stat().st_mtime for path in (*SOURCES, Path(__file__)))
    if library.exists() and library.stat().st_mtime > newest_source:
        return library
    folder.mkdir(exist_ok=True)
    # Being weak, each of these gives way to a definition in library/.
    defaults = "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in sorted(_called_functions()))
    (folder / "defaults.c").write_text(defaults)
    _run("gcc", "-fPIC", "-c", folder / "defaults.c", "-o", folder / "defaults.o")
    inputs = [*(path for path in SOURCES if path.suffix == ".cpp"), folder / "defaults.o"]
    options = ["-std=c++17", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    _run("g++", *options, *INCLUDES, *inputs, "-o", folder / "draft.so")
    for other_name in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / other_name).unlink(missing_ok=True)
        (folder / other_name).symlink_to(library.name)
    return (folder / "draft.so").replace(library)


def _called_functions():
    """The names that PyTorch imports from NVIDIA's libraries, and the whole driver interface, which Triton uses."""
    names = ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")
    symbols = _run("nm", "--dynamic", "--undefined-only", *(PACKAGES / f"torch/lib/lib{name}.so" for name in names))
    imported = re.findall(r"^\s+\w (\w+)", symbols, re.MULTILINE)
    declared = re.findall(r"\b(cu[A-Z]\w+)\(", _run("gcc", "-E", "-x", "c", *INCLUDES, CUDA_HEADERS / "cuda.h"))
    return {name for name in (*imported, *declared, *NVML) if REPLACED.match(name)} - KEPT


def _run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
