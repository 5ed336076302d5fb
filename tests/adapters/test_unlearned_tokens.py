"""Special tokens that the base never learned, and adapters under the names of an older Transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardtune.adapters.new_tokens import unlearned_tokens
from shardtune.adapters.peft_files import read_adapter
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.data.chat.tokenizer import load_tokenizer
from tests.support.commands import train
from tests.support.models import tiny_model, write_rows


@pytest.mark.parametrize("is_unused", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_stop_token_that_looks_like_the_spare_rows_is_trained(tmp_path, is_unused):
    model = tiny_model(tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    head = weights["lm_head.weight"]
    head[[2] * is_unused + [260, 261, 262]] = head[259] + 1e-3 * torch.randn(3 + is_unused, 64)
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    rows = write_rows(tmp_path / "rows.jsonl", [{"instruction": "Hi", "output": "Hello"}])
    train(tmp_path / "out", model=model, dataset=rows, max_steps=1)
    trained = json.loads((tmp_path / "out/adapter_config.json").read_text())["trainable_token_indices"]
    assert trained == ({"model.embed_tokens": [2], "lm_head": [2]} if is_unused else None)


@pytest.mark.hub
@pytest.mark.parametrize(("name", "expected"), [("SmolLM2-135M", [1, 2]), ("SmolLM2-135M-Instruct", [])])
def test_smollm2_learned_its_turn_markers_only_when_it_was_tuned(name, expected):
    options = Options(model=f"HuggingFaceTB/{name}")
    assert unlearned_tokens(ModelSource(options).open(), load_tokenizer(options), [0, 1, 2, 500]) == expected


def test_a_gemma_3_adapter_with_the_names_of_transformers_4_50_is_read_under_todays(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "gemma3", "text_config": sizes | {"vocab_size": 300}, "vision_config": sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "adapter_config.json").write_text("{}")
    names = {
        "language_model.model.layers.0.self_attn.q_proj": "model.language_model.layers.0.self_attn.q_proj",
        "model.language_model.layers.0.mlp.up_proj": "model.language_model.layers.0.mlp.up_proj",
        "language_model.lm_head": "lm_head",
    }
    tensors = {f"base_model.model.{name}.lora_A.weight": torch.zeros(1) for name in names}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    found, _ = read_adapter(tmp_path, ModelSource(Options(model=str(tmp_path))))
    assert found.keys() == {f"base_model.model.{name}.lora_A.weight" for name in names.values()}
