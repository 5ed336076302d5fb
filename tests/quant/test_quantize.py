"""Quantizing while loading, against bitsandbytes."""

import random

import pytest
import torch

from shardtune.quant.quantize import quantize_rows
from shardtune.quant.weight import FrozenWeight

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def quantize_in_pieces(kind, weight, cuts):
    def read(start, stop):
        return weight[start:stop].to(DEVICE)

    spans = zip([0, *cuts], [*cuts, len(weight)], strict=True)
    return FrozenWeight.concatenate([quantize_rows(kind, read, weight.shape[1], *span) for span in spans])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_codes_equal_bitsandbytes_however_the_rows_are_cut(kind, dtype):
    functional = pytest.importorskip("bitsandbytes.functional")
    generator = random.Random(0)
    torch.manual_seed(0)
    for rows, columns in [
        (700, 512),
        (9, 7),
        *((generator.randint(4, 90), generator.randint(2, 300)) for _ in range(12)),
    ]:
        weight = (torch.randn(rows, columns) * 0.02).to(dtype)
        weight[rows // 2] = 0
        packed, state = functional.quantize_4bit(weight, quant_type=kind)
        codes = torch.cat([packed >> 4, packed & 15], dim=1).flatten()[: weight.numel()].view(rows, columns)
        ours = quantize_in_pieces(kind, weight, sorted(generator.sample(range(1, rows), 3)))
        assert torch.equal(ours.codes().cpu(), codes)
        assert torch.equal(
            ours.decode().cpu(),
            (state.code[codes.int()].flatten() * state.absmax.repeat_interleave(64)[: codes.numel()]).view(
                rows, columns
            ),
        )


@pytest.mark.gpu
def test_int8_rounds_each_row_to_127_steps():
    weight = torch.randn(37, 101, generator=torch.Generator().manual_seed(0))
    weight[5] = 0
    absmax = weight.abs().amax(1, keepdim=True)
    expected = (127 * weight / absmax).nan_to_num().round() * absmax / 127
    torch.testing.assert_close(quantize_in_pieces("int8", weight, [4, 20]).decode().cpu(), expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_weights_next_to_a_midpoint_get_bitsandbytes_codes(kind):
    functional = pytest.importorskip("bitsandbytes.functional")
    table = functional.get_4bit_type(kind, device="cpu").sort().values
    midpoints = (table[:-1] + table[1:])[:, None] / 2
    weight = torch.cat([midpoints + torch.arange(-31, 32) * step for step in (1e-9, 3e-8, 4e-6)])
    weight = torch.nn.functional.pad(weight, (0, 1), value=1.0)
    packed, _ = functional.quantize_4bit(weight, quant_type=kind)
    codes = torch.cat([packed >> 4, packed & 15], dim=1).view(weight.shape)
    assert torch.equal(quantize_in_pieces(kind, weight, []).codes().cpu(), codes)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_spoils_only_its_block(value):
    weight = torch.ones(3, 64)
    weight[1, 7] = value
    assert quantize_in_pieces("nf4", weight, []).decode().isfinite().all(dim=1).tolist() == [True, False, True]
