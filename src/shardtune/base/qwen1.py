"""First-generation Qwen, run as the Qwen2 that it is equal to, without its repository's code."""

import re
from typing import Any

from shardtune.errors import UserError
from shardtune.quant.lazy import Stored

_OUTER = {"transformer.wte": "model.embed_tokens", "transformer.ln_f": "model.norm"}
_IN_LAYER = {
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "attn.c_attn": "self_attn.c_attn",
    "attn.c_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.up_proj",
    "mlp.w2": "mlp.gate_proj",
    "mlp.c_proj": "mlp.down_proj",
}
QKV = ("q_proj", "k_proj", "v_proj")
# What the last part of a module's original name stands for.
QWEN2_MODULES = {
    "c_attn": list(QKV),
    "c_proj": ["o_proj", "down_proj"],
    "attn.c_proj": ["o_proj"],
    "mlp.c_proj": ["down_proj"],
    "w1": ["up_proj"],
    "w2": ["gate_proj"],
    "wte": ["embed_tokens"],
    "ln_1": ["input_layernorm"],
    "ln_2": ["post_attention_layernorm"],
    "ln_f": ["norm"],
}


def qwen2_config(original: dict[str, Any]) -> dict[str, Any]:
    for key, needed in {"no_bias": True, "rotary_pct": 1, "scale_attn_weights": True, "visual": None}.items():
        if original.get(key, needed) != needed:
            raise UserError(f"a first-generation Qwen with {key}: {original[key]} has no equal among Qwen2 models")
    dtype = "bfloat16" if original.get("bf16") else "float16" if original.get("fp16") else None
    return {
        "model_type": "qwen2",
        "architectures": ["Qwen2ForCausalLM"],
        "dtype": dtype or original.get("dtype") or original.get("torch_dtype") or "bfloat16",
        **{key: original[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")},
        "num_key_value_heads": original["num_attention_heads"],
        "head_dim": original.get("kv_channels", 128),
        "intermediate_size": original["intermediate_size"] // 2,
        "rms_norm_eps": original.get("layer_norm_epsilon", 1e-6),
        "rope_theta": float(original.get("rotary_emb_base", 10000)),
        # Beyond this length the original rescales its attention and RoPE, which Qwen2 does not.
        "max_position_embeddings": original.get("seq_length") or original.get("max_position_embeddings", 8192),
        "attention_dropout": original.get("attn_dropout_prob", 0.0),
        "tie_word_embeddings": original.get("tie_word_embeddings", False),
    }


def rename_key(key: str, to_original: bool = False) -> str:
    """Return a tensor's name in Qwen2, or with `to_original` its name in the first-generation checkpoint."""
    layers = ("transformer.h", "model.layers")[:: -1 if to_original else 1]
    outer, inner = ({v: k for k, v in table.items()} if to_original else table for table in (_OUTER, _IN_LAYER))
    for old, new in outer.items():
        key = key.replace(f"{old}.", f"{new}.")
    for old, new in inner.items():
        key = re.sub(rf"{layers[0]}\.(\d+)\.{old}\.", rf"{layers[1]}.\1.{new}.", key)
    return key


def qwen2_tensors(stored: dict[str, Stored]) -> dict[str, Stored]:
    tensors = {}
    for key, tensor in stored.items():
        key = rename_key(key)
        if ".c_attn." not in key:
            tensors[key] = tensor
            continue
        rows = tensor.shape[0] // 3
        for index, third in enumerate(QKV):
            tensors[key.replace("c_attn", third)] = tensor[index * rows : (index + 1) * rows]
    return tensors


def qwen2_modules(names: list[str]) -> list[str]:
    renamed = []
    for name in names:
        full = rename_key(f"{name}.").removesuffix(".")
        in_layer = [full.replace("c_attn", third) for third in QKV] if full != name else [name]
        renamed += QWEN2_MODULES.get(name, in_layer)
    return list(dict.fromkeys(renamed))
