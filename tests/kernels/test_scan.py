"""The kernels of recurrent layers, against their definitions on one sequence at a time."""

import functools

import numpy as np
import pytest
import torch
from torch.nn.functional import conv1d, pad, silu

from shardtune.kernels import cpu
from shardtune.kernels.attention.segments import Segments
from shardtune.kernels.recurrent import scan_routes
from shardtune.kernels.recurrent.chunked_scan import ScanInputs, chunked_scan
from shardtune.kernels.recurrent.convolution import convolve
from shardtune.kernels.recurrent.gated_norm import GatedNorm, gated_norm
from tests.support.devices import DEVICE
from tests.support.models import branching_pack

pytestmark = pytest.mark.gpu

CPU = torch.device("cpu")
RULES = pytest.mark.parametrize("delta_rule", [True, False], ids=["delta rule", "mamba2"])


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a pack of a hundred tokens cross many chunks and blocks."""
    sizes = cpu._CPU_BLOCKS._replace(eager_kernel=100, scan_states=0, scan_chunk=4)
    monkeypatch.setattr(cpu, "_CPU_BLOCKS", sizes)
    monkeypatch.setattr(cpu, "_GPU_BLOCKS", sizes)


def short_pack(seed):
    pack = branching_pack(seed, tails=(2, 3, 4, 9, 45), most=9)
    return pack, Segments(pack.paths, pack.own_counts, DEVICE)


def by_sequence(function, pack, *tensors):
    ends = [
        function(*(tensor[path] for tensor in tensors))[-count:]
        for path, count in zip(pack.paths, pack.own_counts, strict=True)
    ]
    return torch.cat(ends)


def assert_agree(ours, theirs, tensors, tolerance=2e-5, dtype=torch.float32):
    """Compare the output and every gradient with those of `theirs` in fp64."""
    leaves = [tensor.detach().to(DEVICE, dtype).requires_grad_() for tensor in tensors]
    exact = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
    found, expected = ours(*leaves), theirs(*exact)
    grad = torch.randn(found.shape).to(dtype)
    found = [found, *torch.autograd.grad(found, leaves, grad.to(DEVICE))]
    expected = [expected, *torch.autograd.grad(expected, exact, grad.double())]
    for own, other in zip(found, expected, strict=True):
        assert (own.cpu() - other).norm() <= tolerance * other.norm()


def token_by_token(query, key, value, log_decay, strength, delta_rule, state=0):
    query, key = (tensor.repeat_interleave(value.shape[1] // key.shape[1], dim=1) for tensor in (query, key))
    if delta_rule:
        query, key = (tensor / (tensor.square().sum(dim=2, keepdim=True) + 1e-6).sqrt() for tensor in (query, key))
        query = query / query.shape[2] ** 0.5
    outputs = []
    for q, k, v, g, b in zip(query[..., None], key[..., None], value[:, :, None], log_decay, strength, strict=True):
        state = state * g.exp()[:, None, None]
        state = state + b[:, None, None] * k * (v - delta_rule * (k * state).sum(dim=1, keepdim=True))
        outputs.append((q * state).sum(dim=1))
    return torch.stack(outputs), state


def scan_tensors(tokens, seed, key_size):
    torch.manual_seed(seed)
    # The first head hardly forgets, and the last forgets at once.
    log_decay = -torch.rand(tokens, 4) * torch.tensor([0.02, 0.3, 3, 300])
    vectors = torch.randn(tokens, 2, key_size), torch.randn(tokens, 2, key_size), torch.randn(tokens, 4, key_size - 1)
    return *vectors, log_decay, torch.rand(tokens, 4)


def check_scan(route, seed, delta_rule, key_size=6, **precision):
    pack, segments = short_pack(seed)
    assert_agree(
        lambda *tensors: route(ScanInputs(*tensors), segments, delta_rule),
        functools.partial(by_sequence, lambda *tensors: token_by_token(*tensors, delta_rule)[0], pack),
        scan_tensors(pack.input_ids.size, seed, key_size),
        **precision,
    )


@RULES
@pytest.mark.parametrize("seed", range(4))
def test_scan_follows_each_sequence(seed, delta_rule, small_blocks):
    check_scan(chunked_scan, seed, delta_rule)


@RULES
@pytest.mark.parametrize("key_size", [6, 128])
def test_scan_in_bf16(delta_rule, key_size):
    check_scan(chunked_scan, 0, delta_rule, key_size, tolerance=5e-3, dtype=torch.bfloat16)


def test_scan_keeps_little_more_than_its_inputs():
    tokens, saved = 2048, []
    vectors = [torch.randn(tokens, 4, 128, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    inputs = ScanInputs(*vectors, -torch.rand(tokens, 4), torch.rand(tokens, 4))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
        chunked_scan(inputs, Segments([np.arange(tokens)], [tokens], CPU), delta_rule=True)
    assert 1 < sum(saved) / sum(tensor.nbytes for tensor in inputs) < 1.1


def like_fla(delta_rule, q, k, v, g, beta=None, scale=None, *, initial_state, cu_seqlens, **switches):
    """What fla 0.5.2 documents for `chunk_gated_delta_rule` and `chunk_simple_gla`."""
    assert switches == {"output_final_state": True} | ({"use_qk_l2norm_in_kernel": True} if delta_rule else {})
    assert (scale, beta is None) == ((None, False) if delta_rule else (1.0, True))
    assert q.shape[:3] == v.shape[:3] == (1, cu_seqlens[-1], g.shape[2])
    tensors = q, k, v, g, beta if delta_rule else torch.ones_like(g)
    pieces = [tensor[0].float().split(cu_seqlens.diff().tolist()) for tensor in tensors]
    results = [token_by_token(*parts, delta_rule, state) for *parts, state in zip(*pieces, initial_state, strict=True)]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs)[None].to(v.dtype), torch.stack(states)


@RULES
def test_the_calls_of_fla_add_up_to_the_scan(delta_rule, small_blocks, monkeypatch):
    monkeypatch.setattr(scan_routes, "_fla_kernel", lambda rule: functools.partial(like_fla, rule))
    check_scan(scan_routes.fla_scan, 0, delta_rule)


@pytest.mark.parametrize("fault", [None, "forgets its state", "raises"])
def test_fla_is_used_only_if_it_agrees(fault, monkeypatch):
    def kernel(*tensors, initial_state, **arguments):
        if fault == "raises":
            raise NotImplementedError
        return like_fla(True, *tensors, initial_state=initial_state * (fault is None), **arguments)

    monkeypatch.setattr(scan_routes, "_fla_kernel", lambda _: kernel)
    assert scan_routes.fla_agrees.__wrapped__(CPU, torch.bfloat16, 1, (2, 8, 8), True) == (fault is None)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@RULES
def test_an_installed_fla_agrees(delta_rule):
    pytest.importorskip("fla")
    assert scan_routes.fla_agrees(DEVICE, torch.bfloat16, 2, (4, 128, 128), delta_rule)


@pytest.mark.parametrize(
    ("seed", "taps", "activate"), [(0, 4, True), (1, 3, False), (2, 4, True), (5, 1, True), (6, 5, False)]
)
def test_convolution_follows_each_sequence(seed, taps, activate, small_blocks):
    pack, segments = short_pack(seed)
    torch.manual_seed(seed)

    def one_sequence(weight, bias, x):
        out = conv1d(pad(x.T, (taps - 1, 0)), weight, bias, groups=len(weight)).T
        return silu(out) if activate else out

    assert_agree(
        lambda x, weight, bias: convolve(x, weight, bias, segments, activate),
        lambda x, weight, bias: by_sequence(functools.partial(one_sequence, weight, bias), pack, x),
        [torch.randn(pack.input_ids.size, 12), torch.randn(12, 1, taps), torch.randn(12)],
    )


def test_compiled_kernels_agree_with_eager_ones():
    pack, segments = short_pack(0)
    torch.manual_seed(0)
    shapes = [(pack.input_ids.size, 64), (32, 1, 4), (32,), (16,)]
    leaves = [torch.randn(shape).to(DEVICE).requires_grad_() for shape in shapes]

    def results(compiled):
        projected, taps, bias, weight = leaves
        x, gate = projected.chunk(2, dim=1)
        mixed = convolve(x, taps, bias, segments, True, compiled)
        out = gated_norm(mixed, gate, weight, GatedNorm(2, 1e-6, False, "silu"), compiled)
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    for found, expected in zip(results(True), results(False), strict=True):
        assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("gate_first", [True, False])
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gated_norm(gate_first, activation, small_blocks):
    def by_definition(x, gate, weight):
        opened = getattr(torch.nn.functional, activation)(gate)
        normalized = torch.rms_norm((x * opened if gate_first else x).view(20, 3, 4), [4], weight, 0.1).flatten(1)
        return normalized if gate_first else normalized * opened

    torch.manual_seed(0)
    ours = functools.partial(gated_norm, kind=GatedNorm(3, 0.1, gate_first, activation))
    assert_agree(ours, by_definition, [torch.randn(20, 12), torch.randn(20, 12), torch.randn(4)])
