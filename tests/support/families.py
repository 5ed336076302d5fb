"""A tiny random model of any family in Transformers, made by shrinking its default config."""

import dataclasses
import re

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from shardtune.base.skeleton import auto_class
from tests.support.models import byte_tokenizer, randomize

MOST_PARAMETERS = 5_000_000
# The first pattern that matches the whole name of an integer setting gives its value.
_INTEGERS = {
    r"pad_token_id|pad_index": 0,
    r"bos_token_id|bos_index|decoder_start_token_id": 1,
    r"eos_token_id|eos_index": 2,
    r".*token_(id|index)": 262,
    r".*vocab_size(_per_layer_input)?": 263,
    r".*(positions?|position_embeddings|seq_len|seq_length|context_length|n_ctx)": 128,
    r".*window(_size)?|attention_chunk_size|index_topk": 5,
    r".*chunk_size": 8,
    r"(vision_|text_|out_)?hidden_size(_global)?": 64,
    r"adapter_(in_dim|input_size|out_dim)|codebook_dim|d_model|n_embd|dim": 64,
    r"(word_)?emb(ed)?(_proj)?_dim|embedding_(size|dim)": 64,
    r".*(intermediate(_size)?|ffn_dim|ffn_hidden_size|n_inner|d_ff|dff|d_inner|ff_dim)(_mlp)?": 48,
    r".*(key_value|kv)_(n_)?heads?": 2,
    r".*heads?": 4,
    r".*(rope_head_dim|rotary_dim)": 8,
    r".*(head_dim|head_size|d_head|kv_channels|_rank)": 16,
    r".*(experts_per_tok(en)?|top_k(_experts)?|moe_topk|moe_k|selected_experts)": 2,
    r".*shared_experts?|topk_group|first_k_dense_replace|num_dense_layers|.*n_groups": 1,
    r".*experts|zero_expert_num": 4,
    r"n_group": 2,
    r"(num_(hidden_)?|n_|decoder_|encoder_)layers?|depth|num_blocks": 2,
    r"num_nextn_predict_layers|.*mtp.*layers|num_kv_shared_layers": 0,
}
_UNCHANGED = r".*(theta|base|image_size|patch_size|scalar|_freq)"
# Switches that are off by default, and values that show at this size.
_SHOWING = {
    "is_decoder": True,
    "use_sliding_window": True,
    "max_window_layers": 1,
    "sliding_window": 5,
    "attn_logit_softcapping": 0.5,
    "final_logit_softcapping": 2.0,
    "logits_scaling": 2.0,
    "logit_scale": 0.5,
    "lm_head_multiplier": 0.5,
}
# Settings that some families leave empty and cannot do without.
_REQUIRED = {
    "head_dim": 16,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_GEMMA_PAIRS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_BY_FAMILY = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [4, 2, 2]}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 48, "moe_top_k": 2},
    },
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 3,
        "layer_types": None,
    },
    "dots3_note_text": {
        f"swa_{name}": size
        for name, size in {
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "q_lora_rank": 16,
            "kv_lora_rank": 16,
        }.items()
    },
    "chameleon": {"vocabulary_map": {"<image>": 261}},
    **{
        f"{family}_text": {"rope_parameters": _ROPE | {"mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}}
        for family in ("glm4v", "glm4v_moe", "glm_ocr", "paddleocr_vl", "qwen2_5_omni", "qwen2_5_vl", "qwen2_vl")
    },
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gemma3n_text": _GEMMA_PAIRS | {"intermediate_size": 48, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
    "gemma4_text": _GEMMA_PAIRS
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2},
    "granitemoehybrid": _MAMBA | {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "hrm_text": {"H_cycles": 1, "L_cycles": 2, "num_layers_per_stack": 1, "num_hidden_layers": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "index_num_heads": 1,
        "index_layers": None,
        "kv_source_layers": None,
        "layer_types": None,
        "num_hidden_layers": 5,
    },
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8, "num_layers": 1},
    "mistral4": {"rope_parameters": None},
    "mamba2": {"head_dim": 32},
    "qwen4_exp_text": _INDEXER,
    "qwen4_moe_text": _INDEXER,
    "qwen4_text": _INDEXER,
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zamba2": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def _integer(name, value):
    for pattern, small in _INTEGERS.items():
        if re.fullmatch(pattern, name):
            return small if value > 0 or "token" in name else value
    return value if value <= 32 or re.fullmatch(_UNCHANGED, name) else 32


def _layers_kept(settings, count):
    """One layer of each kind, and the last."""
    lists = [value for value in settings.values() if isinstance(value, list | tuple) and len(value) == count]
    kinds = [repr([values[layer] for values in lists]) for layer in range(count)]
    kept = sorted(map(kinds.index, set(kinds)))[:4]
    return kept if len(kept) > 1 and kinds[kept[-1]] == kinds[-1] else [*kept, count - 1]


def _shrunk(config):
    fields = {field.name for field in dataclasses.fields(config)} - set(PreTrainedConfig.__dataclass_fields__)
    stored = {config.attribute_map.get(name, name): name for name in sorted(fields)}
    settings = {stored[name]: value for name, value in vars(config).items() if name in stored}
    depth = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    count = settings.get(depth) if isinstance(settings.get(depth), int) else None
    kept = _layers_kept(settings, count) if count else []
    for name, value in settings.items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = {"model_type": value.model_type} | _shrunk(value)
        elif name == depth and count:
            settings[name] = len(kept)
        elif value is None and name in _REQUIRED:
            settings[name] = _REQUIRED[name]
        elif name in _SHOWING:
            settings[name] = _SHOWING[name]
        elif isinstance(value, list | tuple) and len(value) == count:
            settings[name] = [_integer(name, value[k]) if type(value[k]) is int else value[k] for k in kept]
        elif isinstance(value, list) and name.endswith("token_id"):
            settings[name] = 2
        elif type(value) is int:
            settings[name] = _integer(name, value)
        elif name == "rope_parameters" and value and "mrope_section" in value:
            settings[name] = value | {"mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
        elif type(value) is float and re.search("drop|jitter", name):
            settings[name] = 0.0
    if "kv_lora_rank" in settings:
        settings |= {"num_key_value_heads": 4} | {name: None for name in ("head_dim", "qk_head_dim") if name in fields}
        settings = {name: value for name, value in settings.items() if value is not None}
    return settings | _BY_FAMILY.get(config.model_type, {})


def tiny_config(family, **changes):
    """`changes` apply to the text model."""
    kind = CONFIG_MAPPING[family]
    settings = _shrunk(kind())
    (settings.get("text_config") or settings).update(changes)
    # The decoder of BART and its like, saved alone.
    alone = {"is_encoder_decoder": False} if kind in MODEL_FOR_CAUSAL_LM_MAPPING and kind().is_encoder_decoder else {}
    return kind(**settings | alone)


def tiny_family(folder, family, **changes):
    config = tiny_config(family, **changes)
    # Published checkpoints of these hold the towers too.
    is_multimodal = config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind = AutoModelForImageTextToText if is_multimodal else auto_class(config)
    with torch.device("meta"):
        size = kind.from_config(config).num_parameters()
    assert size < MOST_PARAMETERS, f"{size:,} parameters"
    torch.manual_seed(0)
    randomize(kind.from_config(config, dtype=torch.float32)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
