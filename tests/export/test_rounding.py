"""Updates too small for 16 bits, and weights too large for them."""

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from shardtune.errors import UserError
from shardtune.export.rounding import rounded
from tests.support.models import tiny_model
from tests.support.reference import load_base, load_peft
from tests.support.runs import export, peft_run


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_value_goes_to_a_neighbour_and_is_right_on_average(dtype):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(200, generator=generator) * 10 ** torch.linspace(-9, 4, 200)
    values = torch.cat([values, torch.tensor([0.0, 1.0, 1 - 1e-4, -1 - 1e-4, 65_000])])
    [draws] = rounded([values.expand(4000, -1)], dtype, "weight")
    low, high = draws.amin(0), draws.amax(0)
    assert ((high == low) | (high == low.nextafter(high))).all()
    step = (values.to(dtype).abs().nextafter(torch.tensor(torch.inf, dtype=dtype)) - values.to(dtype).abs()).double()
    # A mean of 4,000 draws has a standard deviation of at most 0.008 steps.
    assert ((draws.double().mean(0) - values).abs() <= 0.04 * step).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_values_that_the_type_holds_are_unchanged(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    pieces = [values, values[values.abs() < 1e9]]
    found = list(rounded([piece.float() for piece in pieces], dtype, "weight"))
    torch.testing.assert_close(found, pieces, rtol=0, atol=0, equal_nan=True)


def weights(model):
    return torch.cat([tensor.float().flatten() for _, tensor in sorted(model.state_dict().items())])


@pytest.mark.parametrize("format", ["merged", "gguf"])
@pytest.mark.parametrize(("dtype", "scheme", "alpha"), [(torch.bfloat16, "bf16", 0.04), (torch.float16, "fp16", 0.005)])
def test_a_small_update_is_kept_and_the_export_repeats(format, dtype, scheme, alpha, tmp_path):
    base = tiny_model(tmp_path / "base", dtype=dtype)
    run = peft_run(base, tmp_path / "run", lora_alpha=alpha)
    options = {"format": "gguf", "scheme": scheme} if format == "gguf" else {}
    first, second = (export(run, tmp_path / name, **options) for name in ("first", "second"))
    assert all(path.read_bytes() == (second / path.name).read_bytes() for path in first.iterdir())
    if format == "merged":
        model = AutoModelForCausalLM.from_pretrained(first)
        assert {tensor.dtype for tensor in load_file(first / "model.safetensors").values()} == {model.dtype} == {dtype}
    else:
        model = AutoModelForCausalLM.from_pretrained(first, gguf_file="model.gguf", dtype=torch.float32)
    start, trained = weights(load_base(base)), weights(load_peft(base, run).merge_and_unload())

    def kept(found):
        return float((found - start) @ (trained - start) / (trained - start).square().sum())

    assert kept(trained.to(dtype).float()) < 0.7
    assert kept(weights(model)) == pytest.approx(1, abs=0.03)


def test_a_weight_above_fp16s_largest_is_exported_whole(tmp_path):
    base, name = tiny_model(tmp_path / "base", dtype=torch.bfloat16), "model.layers.1.mlp.up_proj.weight"
    tensors = load_file(base / "model.safetensors")
    tensors[name][3, 5] = 2.0**24
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    run = peft_run(base, tmp_path / "run")
    with pytest.raises(UserError, match=r"too large for float16\. Use --scheme fp32"):
        export(run, tmp_path / "fp16", scheme="fp16")
    for scheme in (None, "fp32"):
        assert load_file(export(run, tmp_path / f"{scheme}", scheme=scheme) / "model.safetensors")[name][3, 5] == 2**24
    for scheme in (None, "q8_0"):
        file = gguf.GGUFReader(export(run, tmp_path / f"{scheme}.gguf", format="gguf", scheme=scheme))
        [tensor] = (tensor for tensor in file.tensors if tensor.name == "blk.1.ffn_up.weight")
        assert tensor.data[3, 5] == 2**24
