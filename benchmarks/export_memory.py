"""The private memory and CPU time of an export: python benchmarks/export_memory.py MODEL [export flags]

MODEL is a 16-bit checkpoint, such as one from random_checkpoint.py. It gets a random adapter on an NF4 base.
The export is written to the temporary folder, and removed.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

from shardtune.adapters.names import peft_key
from shardtune.adapters.peft_files import CONFIG_FILE, WEIGHTS_FILE, peft_config
from shardtune.adapters.tuning import Tuning, adaptable
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.config.run_file import write_run_file


def write_run(model, folder):
    options = Options(model=model, quantization="nf4").resolved()
    source = ModelSource(options)
    tuning, matrices = Tuning.from_options(options, source.skeleton()), adaptable(source.skeleton())
    tensors = {}
    for path in (*tuning.target_modules, *tuning.target_parameters):
        matrix = matrices[path]
        experts = max(matrix.experts, 1)
        rank = experts * tuning.rank(path)
        for factor, shape in (("A", (rank, matrix.columns)), ("B", (matrix.rows // experts, rank))):
            tensors[peft_key(f"{path}.lora_{factor}", tuning.target_parameters)] = 0.01 * torch.randn(shape)
    save_file(tensors, folder / WEIGHTS_FILE)
    (folder / CONFIG_FILE).write_text(json.dumps(peft_config(tuning, source)))
    write_run_file(options, folder / "run.yaml")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        run, peak = Path(name), 0
        write_run(arguments.model, run)
        process = subprocess.Popen([sys.executable, "-m", "shardtune", "export", run, "--to", run / "export", *flags])
        while process.poll() is None:
            memory = psutil.Process(process.pid).memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.01)
        assert process.returncode == 0
        size = sum(path.stat().st_size for path in (run / "export").iterdir())
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"wrote {size / 2**30:.2f} GiB in {usage.ru_utime + usage.ru_stime:.0f} s of CPU time; "
        f"peak private memory {peak / 2**30:.2f} GiB, peak resident {usage.ru_maxrss / 2**20:.2f} GiB"
    )


if __name__ == "__main__":
    main()
