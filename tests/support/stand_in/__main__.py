"""Run a command on pretend GPUs. This Python must have PyTorch's CUDA 13 build, as `make gpu-simulated` sets it up.

.venv-cuda/bin/python -m tests.support.stand_in --gpus 2 --values python -m shardtune train ...
"""

import argparse
import os
import sys
from pathlib import Path

from tests.support.stand_in.build import build_library

ROOT = Path(__file__).resolve().parents[3]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--arch", type=int, default=90, help="the compute capability, as in sm_90")
    parser.add_argument("--mib", type=int, help="each GPU's memory; default: 81000, or 2500 with values")
    parser.add_argument("--values", action="store_true", help="compute every operator on the CPU, and detect races")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()

    folder = Path(sys.prefix, "stand-in")
    settings = {f"STAND_IN_{name.upper()}": getattr(arguments, name) for name in ("gpus", "arch", "mib", "values")}
    # The last of these holds the sitecustomize module that switches values on, in the ranks too.
    packages = [ROOT / "src", ROOT, ROOT / "tests/support/startup"]
    environment = os.environ | {name: str(int(value)) for name, value in settings.items() if value}
    environment |= {
        "LD_PRELOAD": str(build_library(folder)),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(str, packages)),
        # Code that was tuned by the stand-in's timings must not reach a real GPU's cache.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / f"inductor-{arguments.arch}"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }
    os.execvpe(arguments.command[0], arguments.command, environment)


if __name__ == "__main__":
    main()
