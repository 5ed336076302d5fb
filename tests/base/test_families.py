"""Families of models on two sharded ranks, against Transformers and PEFT on one example at a time."""

import pytest
import torch

from shardtune.adapters.choice import choose_tuning
from shardtune.base.families import _TABLE
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.errors import UserError
from shardtune.model.build import build_model
from tests.support.commands import run_ranks
from tests.support.families import tiny_config, tiny_family
from tests.support.first_step import assert_same_step, first_steps, load_reference, reference_step

PACKED = """llama mistral qwen2 qwen3 gemma2 gemma3 gemma4_text phi phi3 olmo2 granite cohere2 glm4 gpt2 gpt_neox
    dbrx mixtral qwen3_moe gpt_oss deepseek_v3""".split()  # noqa: SIM905
UNPACKED = "bloom falcon llama4_text".split()  # noqa: SIM905
# The rows have 11 to 23 tokens, so these limits fall among them.
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
VARIANTS = {
    "longrope": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16}, {}),
    "dynamic rope": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 40.0}, "max_position_embeddings": 14},
        {"max_length": 40},
    ),
    "scaling by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {}),
    "router logits": ("mixtral", {"output_router_logits": True}, {}),
    "layerdrop": ("opt", {"layerdrop": 0.9}, {}),
    "unused experts": ("qwen3_moe", {"num_experts": 64}, {"placement": {"shard_adapters": True}}),
    "full with unused experts": ("qwen3_moe", {"num_experts": 64}, {"tune": "full", "router_aux_loss_coef": 0}),
    "full with sinks": ("gpt_oss", {}, {"tune": "full", "router_aux_loss_coef": 0}),
    "full multimodal": ("gemma3", {}, {"tune": "full"}),
    "full conv1d": ("gpt2", {}, {"tune": "full"}),
}
CASES = {family: (family, {}, {}) for family in PACKED + UNPACKED} | VARIANTS


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    cases = {}
    for name, (family, changes, settings) in CASES.items():
        folder = tmp_path_factory.mktemp(family)
        cases[name] = {"model": tiny_family(folder / "model", family, **changes), "output": folder / "out", **settings}
    return dict(
        zip(cases, zip(cases.values(), run_ranks(2, first_steps, list(cases.values()))[0], strict=True), strict=True)
    )


@pytest.mark.parametrize("name", CASES)
def test_loss_and_gradient_match(results, name):
    case, step = results[name]
    assert "error" not in step, step["error"]
    folders = [case["output"]] if case.get("tune") else [case["model"], case["output"]]
    assert_same_step(step, reference_step(load_reference(*folders)))
    assert step["packed"] == (name not in UNPACKED)


def source_for(folder, family, **changes):
    tiny_config(family, **changes).save_pretrained(folder)
    options = Options(model=str(folder))
    return options, ModelSource(options)


def test_the_bias_that_picks_experts_stays_in_fp32(tmp_path):
    options, source = source_for(tmp_path, "deepseek_v3")
    model = build_model(source, choose_tuning(options, source)[0], torch.bfloat16, source.expected_format)
    assert {buffer.dtype for name, buffer in model.named_buffers() if "correction_bias" in name} == {torch.float32}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bert", {"is_decoder": False}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("llama", {"is_causal": False}),
        ("cpmant", {}),
    ],
)
def test_a_model_that_would_see_its_labels_is_refused(family, changes, tmp_path):
    with pytest.raises(UserError, match=f"{family} model.*its own label"):
        choose_tuning(*source_for(tmp_path, family, **changes))


def test_each_family_has_one_record():
    names = [name for _, row in _TABLE for name in row.split()]
    assert len(names) == len(set(names))
