"""The configs of published models: their frozen bytes at full size, and a step of a few of them when shrunk.

`python -m benchmarks.checks.published_configs` takes that step for all of them.
"""

import re

import pytest
import torch

from shardtune.adapters.choice import choose_tuning
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.errors import UserError
from shardtune.model.build import build_model
from tests.support.commands import run_ranks
from tests.support.first_step import assert_same_step, first_steps, load_reference, reference_step
from tests.support.formats.published import shrunk_model

# Bits a weight, with its share of the scales.
FP8, NVFP4, MXFP4 = 8, 4 + 8 / 16, 4 + 8 / 32
LINEAR, EXPERTS = r"layers.*_proj", r"\.experts\."
# What each config says of its layers, read by eye. The first pattern that matches holds, and the rest has 16 bits.
STORED = {
    "MiniMaxAI--MiniMax-M2.5": {LINEAR: FP8},
    "Qwen--Qwen3-32B-FP8-Static-PerTensor": {LINEAR: FP8},
    "deepseek-ai--DeepSeek-V3": {LINEAR: FP8},
    "deepseek-ai--DeepSeek-V4-Flash": {EXPERTS: MXFP4, "compressor": 16, LINEAR: FP8},
    "moonshotai--Kimi-K2-Instruct": {LINEAR: FP8},
    "nvidia--DeepSeek-V3.1-NVFP4": {r"mlp.*_proj|o_proj": NVFP4},
    "nvidia--GLM-5.1-NVFP4": {EXPERTS: NVFP4},
    "nvidia--Gemma-4-31B-IT-NVFP4": {r"mlp.*_proj": NVFP4},
    "nvidia--Llama-3.1-70B-Instruct-FP8": {LINEAR: FP8},
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4": {LINEAR: NVFP4},
    "nvidia--Qwen3.6-27B-NVFP4": {r"lm_head|mlp.*_proj": NVFP4, LINEAR: FP8},
    "nvidia--Qwen3.6-35B-A3B-NVFP4": {r"lm_head|mlp.*_proj": NVFP4, LINEAR: FP8},
    "openai--gpt-oss-120b": {r"experts.*_proj$": MXFP4},
    "openai--gpt-oss-20b": {r"experts.*_proj$": MXFP4},
    "zai-org--GLM-5-FP8": {LINEAR: FP8},
    "google--gemma-4-26B-A4B": {},
}
TRAINED = ["google--gemma-4-26B-A4B", "nvidia--Qwen3.6-35B-A3B-NVFP4", "moonshotai--Kimi-K2-Instruct"]


def frozen_bytes(source):
    options = Options(model=source.name)
    model = build_model(source, choose_tuning(options, source)[0], torch.bfloat16, source.planned_format)
    return sum(parameter.nbytes for parameter in model.parameters() if not parameter.requires_grad)


@pytest.mark.parametrize("name", STORED)
def test_the_frozen_bytes_are_within_5_percent_of_the_stored_ones(name, shared_data):
    source, stored = ModelSource(Options(model=str(shared_data / "published" / name))), 0
    for key, parameter in source.skeleton().named_parameters():
        bits = next((bits for pattern, bits in STORED[name].items() if re.search(pattern, key)), 16)
        stored += parameter.numel() * bits / 8
    assert frozen_bytes(source) == pytest.approx(stored, rel=0.05)


def test_kimi_k3_is_planned_without_its_code_but_not_run(shared_data, capsys):
    source = ModelSource(Options(model=str(shared_data / "published/moonshotai--Kimi-K3")))
    # By its config. Attention has five projections of 96 heads of 128 in 69 layers, and three in the 24 latent ones.
    experts, shared, latent = 92 * 896 * 3 * 3584 * 3072, 92 * 2 * 3 * 7168 * 3072, 92 * 2 * 7168 * 3584
    attention, vocabulary = (69 * 5 + 24 * 3) * 7168 * 96 * 128, 2 * 163840 * 7168
    stored = experts * MXFP4 / 8 + 2 * (shared + latent + attention + vocabulary)
    assert frozen_bytes(source) == pytest.approx(stored, rel=0.05)
    assert "nearly the same size" in capsys.readouterr().err
    with pytest.raises(UserError, match="trust_remote_code"):
        source.download()


def test_shrunk_configs_train_as_in_transformers_and_peft(shared_data, tmp_path):
    folders = [shrunk_model(shared_data / "published" / name, tmp_path / name) for name in TRAINED]
    cases = [{"model": model, "output": model.with_name("out")} for model, _ in folders]
    for case, step, (_, dense) in zip(cases, run_ranks(2, first_steps, cases)[0], folders, strict=True):
        assert "error" not in step, step["error"]
        assert_same_step(step, reference_step(load_reference(dense, case["output"])))
