"""Modules are fused where their own code agrees with ours, and only there."""

import pytest
import torch
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm

import shardtune
from shardtune.commands.plan import make_plan
from shardtune.config.options import Options
from tests.support.commands import run_ranks
from tests.support.families import tiny_config, tiny_family
from tests.support.first_step import assert_same_step, first_step, load_reference, reference_step

IDS = torch.randint(3, 259, (2, 11), generator=torch.Generator().manual_seed(0))


def plan_for(folder, family, **changes):
    tiny_config(family, **changes).save_pretrained(folder)
    return make_plan(Options(model=str(folder), max_length=16).resolved())


def fused_kinds(plan):
    names = plan.as_json()["fused_modules"]
    return {kind for kind in ("Norm", "MLP", "Attention") if any(name.endswith(kind) for name in names)}


EVERYTHING = {"Norm", "MLP", "Attention"}


@pytest.mark.parametrize(
    ("family", "changes", "kinds"),
    [
        *((name, {}, EVERYTHING) for name in ("llama", "qwen2", "qwen3", "mistral", "granite", "olmo2", "qwen3_vl")),
        *((name, {}, EVERYTHING) for name in ("gemma", "gemma2", "gemma3_text")),
        # These rotate neighbouring columns, and not halves.
        *((name, {}, {"Norm", "MLP"}) for name in ("helium", "ernie4_5")),
        # It scales its queries only at far positions.
        ("ministral3", {}, {"Norm", "MLP"}),
        ("olmo", {}, {"MLP", "Attention"}),
        ("olmo", {"clip_qkv": 8.0}, {"MLP"}),
        ("llama", {"hidden_act": "gelu"}, {"Norm", "Attention"}),
        ("gpt2", {}, set()),
    ],
)
def test_which_modules_are_fused(family, changes, kinds, tmp_path):
    assert fused_kinds(plan_for(tmp_path, family, **changes)) == kinds


def test_the_plan_names_what_is_fused_and_what_is_not(tmp_path):
    text = plan_for(tmp_path, "llama", hidden_act="gelu", num_hidden_layers=3).describe()
    assert "Fused: 3 LlamaAttention, 6 LlamaRMSNorm. Running their own code: 3 LlamaMLP." in text


def clamped_mlp(limit):
    return lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=limit)) * self.up_proj(x))


def changes_to_llama():
    """For each change: what to patch, and the kind of module that must then run its own code."""
    norm, attention, rotate_half = LlamaRMSNorm.forward, LlamaAttention.forward, modeling_llama.rotate_half

    def halved_in_one_layer(self, *args, **kwargs):
        out, weights = attention(self, *args, **kwargs)
        return out * (0.5 if self.layer_idx == 1 else 1), weights

    def detached_gate(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)).detach() * self.up_proj(x))

    return {
        "clamp": (LlamaMLP, "forward", clamped_mlp(0.05), "MLP"),
        "far clamp": (LlamaMLP, "forward", clamped_mlp(1000), "MLP"),
        "gradient": (LlamaMLP, "forward", detached_gate, "MLP"),
        "decorator": (LlamaRMSNorm, "forward", lambda self, x: 1.01 * norm(self, x), "Norm"),
        "helper": (modeling_llama, "rotate_half", lambda x: -rotate_half(x), "Attention"),
        "one layer": (LlamaAttention, "forward", halved_in_one_layer, "Attention"),
    }


def results_under_each_change(folder, scratch):
    results = {}
    for name, (owner, attribute, changed, kind) in changes_to_llama().items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, attribute, changed)
            logits = shardtune.load(folder, precision="fp32")(IDS).logits
            error = float((logits - load_reference(folder)(IDS).logits).abs().max().detach())
            step = first_step(folder, scratch / name)
            unfused = EVERYTHING - fused_kinds(make_plan(Options(model=str(folder), max_length=16).resolved()))
            results[name] = error, unfused == {kind}, step, reference_step(load_reference(folder, scratch / name))
    return results


def test_a_change_to_llamas_code_is_followed(tmp_path):
    [results] = run_ranks(1, results_under_each_change, tiny_family(tmp_path / "model", "llama"), tmp_path)
    for name, (error, only_that_kind_is_unfused, step, expected) in results.items():
        assert error < 1e-5 and only_that_kind_is_unfused, name
        assert_same_step(step, expected)
