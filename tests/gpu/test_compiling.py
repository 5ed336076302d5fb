"""Every kernel through Inductor, Triton and ptxas, for the GPU at hand. It needs no values.

Under the stand-in with values, kernels run eagerly, so `make gpu-simulated` runs this file without them.
"""

import importlib
import os
import pkgutil

import numpy as np
import pytest
import torch

import shardtune.kernels
from shardtune.kernels import eight_bit
from shardtune.kernels.activation import gated, gated_backward_
from shardtune.kernels.attention.segments import Segments
from shardtune.kernels.attention.tiled import ScoreOptions, tiled_attention
from shardtune.kernels.compiled import Kernel, _Compiled
from shardtune.kernels.decode import decode_groups
from shardtune.kernels.loss import FrozenHeadLoss, LogitTransform
from shardtune.kernels.norm import rms_norm
from shardtune.kernels.recurrent.convolution import convolve
from shardtune.kernels.recurrent.gated_norm import GatedNorm, gated_norm
from shardtune.kernels.rotary import rotate
from tests.support.devices import DEVICE, NEEDS_GPU

pytestmark = [pytest.mark.gpu, NEEDS_GPU, pytest.mark.skipif("STAND_IN_VALUES" in os.environ, reason="runs eagerly")]
TABLE = tuple(np.linspace(-1, 1, 16).tolist())


@pytest.fixture
def dtype():
    return torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16


def call_every_kernel(dtype):
    def leaf(*shape):
        return torch.ones(shape, dtype=dtype, device=DEVICE, requires_grad=True)

    codes, scale = torch.zeros(96, 48, dtype=torch.uint8, device=DEVICE), torch.ones(96, 1, device=DEVICE)
    for bits, table, zero in ((4, TABLE, 0), (4, "integer", scale), (3, "integer", 4), (8, "e4m3", 0)):
        decode_groups(codes, scale, zero, bits, table, dtype, compiled=True)

    rms_norm(leaf(40, 64), leaf(64), 1e-5, compiled=True).sum().backward()
    query, key = rotate(leaf(40, 4, 16), leaf(40, 2, 16), leaf(40, 16).detach(), leaf(40, 16).detach(), compiled=True)
    segments = Segments([np.arange(40)], [40], DEVICE)
    tiled_attention(query, key, key, segments, ScoreOptions(0.25, 9, 30.0), leaf(4), compiled=True).sum().backward()
    mixed = convolve(leaf(40, 64), leaf(64, 1, 4), leaf(64), segments, activate=True, compiled=True)
    gated_norm(mixed, leaf(40, 64), leaf(16), GatedNorm(4, 1e-6, False, "silu"), compiled=True).sum().backward()

    labels = torch.zeros(40, dtype=torch.int64, device=DEVICE)
    for hidden in (leaf(40, 64), leaf(40, 64).detach()):
        FrozenHeadLoss(hidden, labels, LogitTransform(cap=30.0), compiled=True).add_slab(leaf(96, 64), None, 0)

    with torch.no_grad():
        for activation in ("silu", "gelu_tanh"):
            gate_up = leaf(40, 128).detach()
            gated_backward_(gated(gate_up, activation, compiled=True), gate_up, activation, compiled=True)
        for name, narrow in eight_bit.FORMATS.items():
            if name == "int8" or torch.cuda.get_device_capability() >= divmod(eight_bit.LEAST_CAPABILITY[name], 10):
                eight_bit.eight_bit_matmul(leaf(48, 64), leaf(96, 64).T, narrow, compiled=True)


def declared_kernels():
    names = [found.name for found in pkgutil.walk_packages(shardtune.kernels.__path__, "shardtune.kernels.")]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    return {value.eager for value in values if isinstance(value, Kernel)}


def test_every_kernel_compiles(dtype, monkeypatch):
    ran, call = set(), _Compiled.__call__

    def noting(kernel, *args):
        result = call(kernel, *args)
        # Only code that Inductor generated is replayed.
        ran.update([kernel._function] if kernel._replays else [])
        return result

    monkeypatch.setattr(_Compiled, "__call__", noting)
    call_every_kernel(dtype)
    assert ran == declared_kernels()


@pytest.mark.parametrize(("bits", "table"), [(4, TABLE), (4, "integer"), (8, "e4m3")], ids=["table", "integer", "fp8"])
def test_decoding_allocates_only_its_result(bits, table, dtype):
    codes, scale = torch.zeros(2**16, 32, dtype=torch.uint8, device=DEVICE), torch.ones(2**16, 1, device=DEVICE)
    decode_groups(codes, scale, 0, bits, table, dtype, compiled=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    weights = decode_groups(codes, scale, 0, bits, table, dtype, compiled=True)
    assert torch.cuda.max_memory_allocated() - before == weights.nbytes
