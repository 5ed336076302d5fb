import numpy as np
import pytest
import torch

from shardtune.kernels.attention.routes import attend, attention_by_sequence, flash_agrees
from shardtune.kernels.attention.segments import Segments
from shardtune.kernels.attention.tiled import ScoreOptions, tiled_attention
from tests.support.devices import DEVICE
from tests.support.models import branching_pack

pytestmark = pytest.mark.gpu


def by_definition(query, key, value, pack, options, sinks):
    visible = torch.zeros(len(query), len(query), dtype=torch.bool)
    for path in pack.paths:
        band = torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (options.window or len(path)))
        visible[path[:, None], path] = band
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * options.scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.masked_fill(~visible.to(DEVICE), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=2)[..., : len(query)], value)


def check(route, seed, options, has_sinks=False, dtype=torch.float32, tolerance=1e-5):
    pack = branching_pack(seed)
    torch.manual_seed(seed)
    shapes = [(pack.input_ids.size, heads, 16) for heads in (6, 2, 2)] + [(6,)] * has_sinks
    leaves = [torch.randn(shape).to(DEVICE, dtype).requires_grad_() for shape in shapes]
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    found = route(*leaves[:3], Segments(pack.paths, pack.own_counts, DEVICE), options, *leaves[3:])
    expected = by_definition(*exact[:3], pack, options, exact[3] if has_sinks else None)
    grad = torch.randn_like(found)
    pairs = zip(
        torch.autograd.grad(found, leaves, grad), torch.autograd.grad(expected, exact, grad.double()), strict=True
    )
    for ours, theirs in [(found, expected), *pairs]:
        assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("window", [None, 5, 100])
@pytest.mark.parametrize("route", [tiled_attention, attention_by_sequence])
def test_each_route_attends_within_a_sequence(route, window, seed):
    check(route, seed, ScoreOptions(0.3, window))


@pytest.mark.parametrize("seed", range(4))
def test_soft_capping_and_sinks(seed):
    check(attend, seed, ScoreOptions(0.3, 20 if seed % 2 else None, softcap=2.0), has_sinks=True)


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_route_chosen_for_half_precision(dtype, window):
    check(attend, 1, ScoreOptions(0.25, window), dtype=dtype, tolerance=0.02)


@pytest.mark.skipif(
    DEVICE.type != "cuda" or torch.cuda.get_device_capability() < (8, 0), reason="needs flash attention"
)
def test_flash_attention_is_used_where_the_gpu_has_it():
    assert flash_agrees(DEVICE, torch.bfloat16, 32, 8, 128)


def test_fp16_products_may_pass_its_range_before_they_are_scaled():
    query = torch.full((9, 1, 64), 40.0, device=DEVICE).half()
    value = torch.arange(9.0, device=DEVICE).half()[:, None, None].expand(9, 1, 64)
    out = tiled_attention(query, query, value, Segments([np.arange(9)], [9], DEVICE), ScoreOptions(64**-0.5))
    # Each product is 102,400. All are equal, so a token gets the mean of the values up to its own.
    torch.testing.assert_close(out, value / 2, atol=0.01, rtol=0)


def test_a_shared_prefix_gets_its_gradient_in_one_rounding():
    paths = [np.r_[:8, 8 + sequence] for sequence in range(256)]
    segments = Segments(paths, [9] + [1] * 255, DEVICE)
    torch.manual_seed(0)
    key = torch.zeros(264, 2, 16, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    grad = (1 + torch.randn(256 * 9, 2, 16)).bfloat16()
    segments.along_paths(key).backward(grad.to(DEVICE))
    exact = grad.double().view(256, 9, 2, 16)[:, :8].sum(dim=0)
    torch.testing.assert_close(key.grad[:8].cpu().double(), exact, atol=0, rtol=2**-8)


def test_the_check_of_flash_attention_passes_a_lack_of_memory_on(monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("shardtune.kernels.attention.routes.flash_attention", run_out)
    with pytest.raises(torch.OutOfMemoryError):
        flash_agrees(DEVICE, torch.bfloat16, 3, 1, 24)
