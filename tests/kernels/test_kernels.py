"""Each hand-written backward pass against autograd on the plain formula, eagerly and compiled."""

import random

import pytest
import torch
from torch.nn import functional

from shardtune.errors import UserError
from shardtune.kernels import eight_bit
from shardtune.kernels.loss import FrozenHeadLoss, LogitTransform, combine_slabs, score_trained_slab
from shardtune.kernels.low_rank import LowRank
from shardtune.kernels.matmul import linear
from shardtune.kernels.norm import rms_norm
from shardtune.kernels.projection import project
from shardtune.kernels.settings import KernelSettings
from shardtune.layers.frozen import Stacked
from shardtune.quant.weight import FrozenWeight, WeightFormat
from tests.support.devices import DEVICE

pytestmark = pytest.mark.gpu
CUBES = tuple(torch.linspace(-1, 1, 16).pow(3).tolist())


@pytest.fixture(params=[False, True], ids=["eager", "compiled"])
def compiled(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape):
    return torch.randn(shape, device=DEVICE).requires_grad_()


def assert_same_function(found, expected, leaves):
    grad = torch.randn_like(found)
    gradients = (torch.autograd.grad(out, leaves, grad) for out in (found, expected))
    for ours, theirs in [(found, expected), *zip(*gradients, strict=True)]:
        assert (ours - theirs).norm() <= 2e-5 * theirs.norm()


def random_weight(rows, format, order=None):
    codes = torch.randint(0, 2**format.bits, (rows, format.columns), dtype=torch.uint8, device=DEVICE)
    if format.table == "e4m3":
        codes[codes % 128 == 127] = 0
    scale = torch.rand(rows, format.groups, device=DEVICE)
    zero = torch.randint(0, 2**format.bits, scale.shape, device=DEVICE) if format.has_zero else None
    return FrozenWeight.from_codes(format, codes, scale, zero, order), codes, scale, zero


@pytest.mark.parametrize(
    "format",
    [
        *(WeightFormat(192, torch.float32, 4, group, CUBES) for group in (64, 3, 192)),
        WeightFormat(75, torch.float32, 3, 32, has_zero=True),
        WeightFormat(200, torch.float32, 8, 128, "e4m3"),
    ],
    ids=["table", "odd table", "wide table", "3-bit", "fp8"],
)
def test_decoding_is_exact(format, compiled):
    weight, codes, scale, zero = random_weight(37, format)
    group = torch.arange(format.columns, device=DEVICE) // format.group
    if format.table == "integer":
        values = codes.float() - zero[:, group]
    elif format.table == "e4m3":
        values = codes.cpu().view(torch.float8_e4m3fn).float().to(DEVICE)
    else:
        values = torch.tensor(format.table, device=DEVICE)[codes.long()]
    assert torch.equal(weight.decode(compiled=compiled), values * scale[:, group])


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("group", [1, 6, 16, 45])
def test_codes_of_any_width_survive_packing(bits, group):
    order = torch.randperm(45, device=DEVICE)
    weight, codes, _, _ = random_weight(5, WeightFormat(45, torch.float32, bits, group, reordered=True), order)
    assert torch.equal(weight.codes(), codes)


@pytest.mark.parametrize("activation", [None, "silu", "gelu_tanh"])
@pytest.mark.parametrize("tokens", [5, 700])
def test_projection(activation, tokens):
    format = WeightFormat(123, torch.float32, 4, 32, offset=8)
    weights = [random_weight(250, format)[0], random_weight(31, format, torch.randperm(123, device=DEVICE))[0]]
    source, a, b = leaf(tokens, 246 if activation else 123), leaf(3, 123), leaf(31, 3)
    x = source
    if activation:
        gate, up = source.chunk(2, dim=1)
        x = (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")) * up
    expected = x @ torch.cat([weights[0].decode(), weights[1].decode() + 0.7 * b @ a]).T
    found = project(source.clone(), weights, [LowRank(a, b, 0.7, 250)], activation)
    assert_same_function(found, expected, [source, a, b])


@pytest.mark.parametrize("seed", range(16))
def test_adapters_of_any_ranks_share_an_input(seed):
    pick = random.Random(seed)
    x, base = leaf(7, 33), torch.randn(80, 33, device=DEVICE)
    merged, adapters = base.clone(), []
    for start in sorted(pick.sample([0, 20, 40, 60], pick.randint(1, 4))):
        rank, rows = pick.choice([1, 5, 16, 70]), pick.randint(1, 20)
        adapters.append(LowRank(leaf(rank, 33), leaf(rows, rank), pick.uniform(0.1, 3), start))
        merged[start : start + rows] += adapters[-1].scale * adapters[-1].b @ adapters[-1].a
    leaves = [x, *(factor for adapter in adapters for factor in adapter[:2])]
    assert_same_function(project(x, [FrozenWeight.from_values(base)], adapters), x @ merged.T, leaves)


def test_a_retained_graph_gives_its_gradient_again(compiled):
    source, weight = leaf(40, 64), torch.randn(9, 32, device=DEVICE)
    loss = project(
        source.clone(), [FrozenWeight.from_values(weight)], activation="silu", settings=KernelSettings(compiled)
    ).sum()
    [expected] = torch.autograd.grad((functional.silu(source[:, :32]) * source[:, 32:] @ weight.T).sum(), source)
    for retain_graph in (True, True, False):
        torch.testing.assert_close(torch.autograd.grad(loss, source, retain_graph=retain_graph)[0], expected)


def test_a_compiled_kernel_follows_each_calls_values_and_layout(compiled):
    pick = random.Random(0)
    for _ in range(30):
        rows, epsilon, strided = pick.choice([2, 9, 32]), pick.choice([1e-5, 0.5]), pick.random() < 0.5
        x, weight = leaf(rows, 64)[:, 32:] if strided else leaf(rows, 32), leaf(32)
        found = rms_norm(x, weight, epsilon, compiled=compiled)
        assert_same_function(found, functional.rms_norm(x, [32], weight, epsilon), [x, weight])


@pytest.mark.parametrize("seed", range(24))
def test_a_weight_gives_the_same_product_in_tiles(seed, monkeypatch):
    pick = random.Random(seed)
    monkeypatch.setattr("shardtune.kernels.projection.TILE_BYTES", 2 ** pick.randint(12, 18))
    rows, columns = pick.randint(1, 400), pick.randint(1, 700)
    group = pick.choice([1, 6, 32, 128, columns])
    format = WeightFormat(columns, torch.float32, pick.choice([2, 3, 4, 8]), group, has_zero=pick.random() < 0.5)
    first, second = (random_weight(rows, format)[0] for _ in range(2))
    ordered = random_weight(rows, format, torch.randperm(columns, device=DEVICE))[0]
    plain = FrozenWeight.from_values(torch.randn(rows, columns, device=DEVICE).bfloat16())
    x = leaf(9, columns)
    expected = x @ torch.cat([weight.decode() for weight in (first, second, ordered, plain)]).T
    assert_same_function(project(x, [Stacked([first, second]), ordered, plain]), expected, [x])


def test_no_decoded_weight_is_saved_for_the_backward_pass():
    weight = random_weight(256, WeightFormat(256, torch.float32, 4, 64, offset=8))[0]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda x: x):
        project(leaf(3, 256), [weight], [LowRank(leaf(2, 256), leaf(256, 2), 1.0)])
    assert sorted(saved) == [(2, 256), (3, 2), (3, 256), (256, 2)]


def test_trained_linear():
    x, weight = leaf(301, 257), leaf(263, 257)
    assert_same_function(linear(x, weight), x @ weight.T, [x, weight])


@pytest.mark.parametrize("offset", [0, 1])
def test_norm(offset):
    x, weight = leaf(5, 3, 123), leaf(123)
    expected = functional.rms_norm(x, [123], weight + offset, 1e-5)
    assert_same_function(rms_norm(x, weight, 1e-5, offset), expected, [x, weight])


def test_loss_over_slabs(compiled):
    transform = LogitTransform(0.5, 4.0)
    hidden, head, bias = leaf(23, 17), leaf(41, 17), leaf(41)
    labels = torch.cat([torch.tensor([0, 40]), torch.randint(0, 41, (21,))]).to(DEVICE)
    logits = 4 * torch.tanh(0.5 * (hidden @ head.T + bias) / 4)
    expected = -functional.cross_entropy(logits, labels, reduction="none")
    # The last slab's only row is a label.
    slabs = [(head[start : start + 40], bias[start : start + 40], start) for start in (0, 40)]
    frozen = FrozenHeadLoss(hidden, labels, transform, compiled)
    for slab in slabs:
        frozen.add_slab(*slab)
    grad = torch.randn(23, device=DEVICE)
    for found, leaves in (
        (frozen.logprobs(), [hidden]),
        (
            combine_slabs(
                [score_trained_slab(hidden, labels, *slab, transform, compiled) for slab in slabs], transform
            ),
            [hidden, head, bias],
        ),
    ):
        torch.testing.assert_close(found, expected)
        theirs = torch.autograd.grad(expected, leaves, grad, retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(found, leaves, grad), theirs)


@pytest.mark.parametrize("name", eight_bit.FORMATS)
def test_eight_bit_products_are_close(name):
    try:
        eight_bit.check_hardware(name, DEVICE)
    except UserError as error:
        pytest.skip(str(error))
    left = (torch.randn(50, 64) * torch.rand(50, 1)).to(DEVICE)
    for right in (torch.randn(64, 96, device=DEVICE), torch.randn(96, 64, device=DEVICE).T):
        error = eight_bit.eight_bit_matmul(left, right, eight_bit.FORMATS[name]) - left @ right
        assert error.norm() < {"int8": 0.015, "fp8": 0.06}[name] * (left @ right).norm()
