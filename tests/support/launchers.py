"""Commands as a user types them, under the real `torchrun` and `accelerate launch`."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.commands import free_port

# Python imports this in every process. Just before a rank's first forward pass, it notes which weights the rank holds.
PROBE = """
import json, os, sys
if "RANK" in os.environ or sys.orig_argv[1].endswith("shardtune"):
    import torch
    from tests.support import lockstep

    lockstep.install()

    def measure(root, _):
        # The checks of single modules for fusing, and the planner's trace, come first.
        is_whole_model = hasattr(root, "packing") or hasattr(root, "generate")
        if not is_whole_model or any(weight.is_meta for weight in root.parameters()):
            return
        hook.remove()
        dtypes = sorted({str(weight.dtype) for weight in root.parameters()})
        weights = [weight for weight in root.parameters() if not weight.requires_grad] or list(root.parameters())
        held = sum(getattr(weight, "_local_tensor", weight).nbytes for weight in weights)
        whole = sum(weight.numel() * weight.element_size() for weight in weights)
        with open(f"{os.path.dirname(__file__)}/rank-{os.environ.get('RANK')}.json", "w") as file:
            json.dump({"held": held, "whole": whole, "dtypes": dtypes}, file)

    hook = torch.nn.modules.module.register_module_forward_pre_hook(measure)
exec(os.environ.get("SHARDTUNE_TEST_PATCH", ""), {})
"""


def start_typed(line, folder):
    (folder / "probe").mkdir(exist_ok=True)
    (folder / "probe/sitecustomize.py").write_text(PROBE)
    # The launchers' default port is fixed, and tests run side by side.
    port = free_port()
    line = line.replace("accelerate launch", f"accelerate launch --main_process_port {port}")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join([str(folder / "probe"), str(Path(__file__).parents[2])]),
        "PET_MASTER_PORT": str(port),
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
    }
    return subprocess.Popen(
        shlex.split(line), cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def output_of(process):
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def run_typed(line, folder):
    return output_of(start_typed(line, folder))


def assert_sharded(folder, ranks, at_most):
    """Every rank held about its share of a base of at most `at_most` bytes. Returns the types of the weights."""
    found = [json.loads(path.read_text()) for path in (folder / "probe").glob("rank-*.json")]
    assert len(found) == ranks
    for rank in found:
        assert rank["held"] < 1.1 * rank["whole"] / ranks and rank["whole"] <= at_most, rank
    return found[0]["dtypes"]


def srun(nodes, per_node, node_list="localhost,other"):
    """The environments that srun gives its tasks."""
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": node_list, "MASTER_PORT": free_port()}
    step |= {"SLURM_STEP_NUM_TASKS": nodes * per_node, "SLURM_STEP_TASKS_PER_NODE": f"{per_node}(x{nodes})"}
    tasks = [
        step | {"SLURM_PROCID": rank, "SLURM_NODEID": rank // per_node, "SLURM_LOCALID": rank % per_node}
        for rank in range(nodes * per_node)
    ]
    return [{name: str(value) for name, value in task.items()} for task in tasks]
