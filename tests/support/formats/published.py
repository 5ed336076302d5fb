"""Published configs, shrunk so that they keep what is irregular about them, with random weights in their formats.

A model keeps its first layers, as many as show every kind, so lists of layers and of skipped modules still apply.
Only sizes change. Old spellings, missing keys, RoPE settings and the quantization's settings stay as published.
"""

import json
import shutil

import torch
from transformers import AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from shardtune.base.skeleton import auto_class
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from tests.support import quantized
from tests.support.formats.layouts import encoded, one_by_one, quantized_twin
from tests.support.models import byte_tokenizer, randomize

_SIZES = {
    "vocab_size": 263,
    "vocab_size_per_layer_input": 263,
    **dict.fromkeys(["hidden_size", "out_hidden_size", "text_hidden_size", "intermediate_size_mlp"], 64),
    **dict.fromkeys(["intermediate_size", "dense_intermediate_size", "moe_shared_expert_intermediate_size"], 96),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "moe_latent_size"], 32),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "o_lora_rank", "head_dim", "attention_head_dim"], 32),
    **dict.fromkeys(["index_head_dim", "qk_head_dim", "shared_intermediate_size", "share_expert_dim"], 32),
    **dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "rotary_dim", "mamba_head_dim"], 16),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "ssm_state_size"], 16),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "mamba_num_heads"], 8),
    # Shorter than the examples.
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "chunk_size", "index_topk"], 8),
    **dict.fromkeys(["num_attention_heads", "linear_num_value_heads", "index_n_heads"], 4),
    **dict.fromkeys(["num_key_value_heads", "linear_num_key_heads", "n_group", "n_groups", "o_groups"], 2),
    **dict.fromkeys(["num_experts_per_tok", "experts_per_token", "top_k_experts", "num_heads"], 2),
    **dict.fromkeys(["num_global_key_value_heads", "topk_group", "depth"], 1),
    "global_head_dim": 64,
    "position_embedding_size": 16,
}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_BY_LAYER = ("layer_types", "mlp_layer_types", "indexer_types", "compress_ratios", "hybrid_override_pattern")
_BY_LAYER += ("layers_block_type", "moe_layer_freq", "hybrid_layer_pattern")


def _shrink(config):
    """Shrink one model of a config in place."""
    lists = {key: value for key in _BY_LAYER if isinstance(value := config.get(key), list | str)}
    kinds = list(zip(*lists.values(), strict=False))[: config.get("num_hidden_layers")]
    leading = max(config.get("first_k_dense_replace", 0), config.get("num_hash_layers", 0))
    # Llama 4 leaves RoPE out of every fourth layer without saying so.
    layers = max(4 if "attention_chunk_size" in config else 2, leading + 1, *(kinds.index(kind) + 1 for kind in kinds))
    has_one_key_a_head = config.get("num_key_value_heads", 0) == config.get("num_attention_heads")
    for key, value in config.items():
        if key in _SIZES and isinstance(value, int):
            config[key] = min(value, _SIZES[key])
        elif key.endswith(("token_id", "token_index")) and value is not None:
            config[key] = _TOKENS.get(key, 262)
    config |= {key: value[:layers] for key, value in lists.items()} | {"num_hidden_layers": layers}
    if has_one_key_a_head:
        config["num_key_value_heads"] = config["num_attention_heads"]
    if "kv_lora_rank" in config and "head_dim" in config:
        config["head_dim"] = config["qk_rope_head_dim"]
    if "mrope_section" in (config.get("rope_parameters") or {}):
        config["rope_parameters"]["mrope_section"] = [2, 1, 1]
    if "deepstack_visual_indexes" in config:
        config["deepstack_visual_indexes"] = []
    if "compress_ratios" in config:
        config |= {"compress_rate_hca": 8, "index_topk": 2}


def _shrunk_config(published):
    config = json.loads((published / "config.json").read_text())
    for part in (config.get("text_config") or config, config.get("vision_config")):
        if part:
            _shrink(part)
    if "text_config" in config:
        config |= {key: _TOKENS.get(key, 262) for key in config if key.endswith(("token_id", "token_index"))}
    settings = config.get("quantization_config") or {}
    if settings.get("weight_block_size"):
        # No divisor of most sizes, so that last blocks are short.
        settings["weight_block_size"] = [48, 48]
    return config


def _encoder(format, settings):
    """The outside library's encoder for what a config says a matrix is."""
    is_modelopt = "quant_algo" in settings
    if format.bits is None:
        return None
    if format.table == "integer":
        return quantized.FORMATS["ct-int4"][1]
    if format.has_row_scale:
        return quantized.modelopt("NVFP4")[1]
    if format.bits == 4:
        return quantized.deepseek_fp4()[1]
    if is_modelopt and settings.get("quant_method") != "fp8":
        return quantized.modelopt("MXFP8" if format.dtype.itemsize == 1 else "FP8")[1]
    return quantized.fp8((48, 48))[1]


def shrunk_model(published, folder):
    """The folders of a tiny model with the config in `published`, and of an fp32 model with the same values."""
    described = shutil.copytree(published, folder / "described", copy_function=shutil.copyfile)
    described.chmod(0o755)
    (described / "config.json").write_text(json.dumps(_shrunk_config(published)))
    source = ModelSource(Options(model=str(described)))
    has_tower = "vision_config" in source.plain_config and type(source.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    torch.manual_seed(0)
    model = (AutoModelForImageTextToText if has_tower else auto_class(source.config)).from_config(source.config)
    for name, table in model.named_buffers():
        # DeepSeek-V4's first layers look a token's experts up.
        if name.endswith("tid2eid"):
            table.copy_(torch.rand(len(table), _SIZES["n_routed_experts"]).argsort()[:, : table.shape[1]])
    randomize(model.float()).save_pretrained(dense := folder / "dense")
    byte_tokenizer().save_pretrained(dense)
    model, _ = quantized_twin(dense, None, _store(source, ModelSource(Options(model=str(dense))).open()))
    shutil.copytree(described, model, dirs_exist_ok=True)
    return model, dense


def _store(source, checkpoint):
    """A `store` for `quantized_twin` that follows the config of `source`."""
    settings = source.importer.config if source.importer else {}
    formats = {
        key: source.expected_format(matrix)
        for name, matrix in checkpoint.matrices.items()
        if name in checkpoint.origins
        for key in checkpoint.origins[name].keys
    }

    def store(key, tensor):
        if key not in formats or not (encode := _encoder(formats[key], settings)):
            return None
        if settings.get("quant_method") == "mxfp4":
            tensors, values = quantized.mxfp4()[1](tensor)
            return {key + suffix: part for suffix, part in tensors.items()}, values
        if tensor.ndim == 3:
            return one_by_one(lambda _: encode)(key, tensor)
        return encoded(key.removesuffix(".weight"), tensor, encode)

    return store
