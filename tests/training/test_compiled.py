import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters

import shardtune
from tests.support.commands import flags, read_metrics, run_cli, run_ranks, train
from tests.support.models import write_token_rows


@pytest.mark.gpu
def test_compiled_kernels_give_the_eager_losses(llama, tmp_path):
    data = write_token_rows(tmp_path / "rows.jsonl", 24, longest=200)
    options = {"model": llama, "dataset": data, "quantization": "nf4", "batch_size": 3, "num_train_epochs": 1}
    options |= {"precision": "bf16", "shuffle": False, "learning_rate": 2e-3}
    result = run_cli("train", *flags(**options, output_dir=tmp_path / "compiled", compile=True))
    compiled, eager = read_metrics(tmp_path / "compiled"), train(tmp_path / "eager", **options, compile=False)
    for name in ("loss", "grad_norm"):
        assert [step[name] for step in compiled] == pytest.approx([step[name] for step in eager], rel=0.01)
    assert "Warning" not in result.stderr


def count_graphs(options):
    counts = []
    shardtune.train(**options, callback=lambda _: counts.append(counters["stats"]["unique_graphs"]))
    return counts


def test_new_lengths_compile_nothing_new(llama, tmp_path):
    data = write_token_rows(tmp_path / "rows.jsonl", 24, shortest=10, longest=200)
    options = {"model": llama, "dataset": data, "output_dir": tmp_path / "out", "quantization": "nf4", "compile": True}
    [counts] = run_ranks(1, count_graphs, options | {"precision": "bf16", "batch_size": 2, "num_train_epochs": 1})
    assert len(counts) == 12
    assert counts[-1] == counts[0] > 0


NORMALIZE = """
import torch
from shardtune.kernels.norm import rms_norm
x, weight = torch.randn(9, 64), torch.randn(64)
found = rms_norm(x, weight, 1e-5, compiled=True)
torch.testing.assert_close(found, torch.nn.functional.rms_norm(x, [64], weight, 1e-5))
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs two vector widths")
def test_cpus_of_two_kinds_can_share_the_cache(tmp_path):
    for capability in ("avx512", "avx2"):
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "ATEN_CPU_CAPABILITY": capability}
        subprocess.run([sys.executable, "-c", NORMALIZE], env=environment, check=True)
