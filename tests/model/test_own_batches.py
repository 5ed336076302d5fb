"""The model from `shardtune.load` on the kinds of batch that people pass, against Transformers and PEFT."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import shardtune
from tests.support.commands import run_ranks
from tests.support.families import tiny_family
from tests.support.reference import load_peft, write_adapter

IDS = torch.randint(3, 259, (3, 11), generator=torch.Generator().manual_seed(0))
BATCHES = {
    "whole rows": {"input_ids": IDS},
    "shorter than the window": {"input_ids": IDS[:2, :4]},
    "padded": {"input_ids": IDS, "attention_mask": (torch.arange(11) < torch.tensor([[11], [4], [8]])).long()},
    "packed": {"input_ids": IDS[:2], "position_ids": torch.stack([torch.arange(11) % 4, torch.arange(11) % 7])},
}


def run_batches(model):
    model.train()
    with torch.inference_mode():
        model(**BATCHES["whole rows"], use_cache=False)
    results = {}
    for name, batch in BATCHES.items():
        model.zero_grad()
        # Nothing that padding predicts is defined.
        real = batch.get("attention_mask", batch["input_ids"]) > 0
        output = model(**batch, labels=batch["input_ids"].masked_fill(~real, -100), use_cache=False)
        output.loss.backward()
        norms = sorted(float(parameter.grad.norm()) for parameter in model.parameters() if parameter.requires_grad)
        results[name] = output.logits[real].flatten().tolist(), norms
    return results


def run_ours(folder, adapter, precision):
    return run_batches(shardtune.load(folder, adapter=adapter, precision=precision))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "mistral", "gemma3_text"])
def test_logits_and_gradients_match(family, precision, tolerance, tmp_path):
    folder = tiny_family(tmp_path / "model", family)
    adapter = write_adapter(folder, tmp_path / "adapter")
    [found] = run_ranks(1, run_ours, folder, adapter, precision)
    for name, expected in run_batches(load_peft(folder, adapter)).items():
        for ours, theirs in zip(map(torch.tensor, found[name]), map(torch.tensor, expected), strict=True):
            assert (ours - theirs).norm() < tolerance * theirs.norm(), name


def hooked_projections(folder):
    model, seen = shardtune.load(folder, precision="fp32"), []
    plain = model(IDS).logits
    for name in ("self_attn.k_proj", "mlp.up_proj"):
        module = model.get_submodule(f"model.layers.0.{name}")
        module.register_forward_hook(lambda _module, _inputs, output: seen.append(output.shape[:-1]))
    torch.testing.assert_close(model(IDS).logits, plain)
    return seen


def test_a_hook_on_a_projection_sees_the_batch(llama):
    assert run_ranks(1, hooked_projections, llama) == [[IDS.shape, IDS.shape]]


def gradient(model, call=None, **backward):
    model.zero_grad()
    (model if call is None else call)(IDS, labels=IDS).loss.backward(**backward)
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad]).detach()


def errors_under_a_callers_settings(folder, adapter, compile):
    model = shardtune.load(folder, adapter=adapter, quantization="nf4", precision="fp32", compile=compile)
    found = {}
    with FlopCounterMode(display=False):
        found["counted"] = gradient(model)
    torch.set_default_dtype(torch.float64)
    found["default dtype"] = gradient(model)
    torch.set_default_dtype(torch.float32)
    expected = gradient(model)
    with torch.autocast("cpu", torch.bfloat16):
        found["autocast"] = gradient(model)
    found["create_graph"] = gradient(model, create_graph=True)
    found["compiled"] = gradient(model, torch.compile(model, backend="aot_eager"))
    return {name: float((value - expected).norm() / expected.norm()) for name, value in found.items()}


@pytest.mark.parametrize("compile", [False, True])
def test_a_callers_settings_keep_the_gradient(llama, tmp_path, compile):
    [errors] = run_ranks(1, errors_under_a_callers_settings, llama, write_adapter(llama, tmp_path), compile)
    # Transformers' own attention does follow autocast.
    assert errors.pop("autocast") < 0.05
    assert max(errors.values()) < 1e-4, errors


@torch.no_grad()
def share_of_a_small_update_that_shows(folder):
    torch.manual_seed(0)
    layer = shardtune.load(folder, use_dora=True, precision="bf16").get_submodule("model.layers.0.mlp.up_proj")
    layer.lora_magnitude_vector.mul_(1 + 0.02 * torch.randn(layer.out_features))
    x = torch.randn(4096, layer.in_features).bfloat16()
    before = layer(x).float()
    layer.lora_B.normal_()
    layer.lora_B.mul_(3e-4 * before.std() / (layer.lora.scale * x.float() @ layer.lora_A.T @ layer.lora_B.T).std())
    update = layer.lora.scale * x.float() @ layer.lora_A.T @ layer.lora_B.T
    return float(((layer(x) - before) * update).sum() / update.square().sum())


def test_bf16_does_not_round_doras_updates_away(llama):
    assert run_ranks(1, share_of_a_small_update_that_shows, llama) == [pytest.approx(1, abs=0.1)]
