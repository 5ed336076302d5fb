"""First-generation Qwen, run as the Qwen2 that it is equal to, without its repository's code."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtune.adapters.tuning import PREFIX, Adapter, Tuning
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
_THIRDS = ("q_proj", "k_proj", "v_proj")
# What the last part of a module's original name stands for.
_QWEN2_MODULES = {
    "c_attn": list(_THIRDS),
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


def _rename(key: str, to_original: bool = False) -> str:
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
        key = _rename(key)
        if ".c_attn." not in key:
            tensors[key] = tensor
            continue
        rows = tensor.shape[0] // 3
        for index, third in enumerate(_THIRDS):
            tensors[key.replace("c_attn", third)] = tensor[index * rows : (index + 1) * rows]
    return tensors


def qwen2_modules(names: list[str]) -> list[str]:
    renamed = []
    for name in names:
        full = _rename(f"{name}.").removesuffix(".")
        in_layer = [full.replace("c_attn", third) for third in _THIRDS] if full != name else [name]
        renamed += _QWEN2_MODULES.get(name, in_layer)
    return list(dict.fromkeys(renamed))


def _original_modules(names: list[str]) -> list[str]:
    # `c_proj` is the name of two modules, so it stands for them only if both are meant.
    meant = {old: news for old, news in _QWEN2_MODULES.items() if old != "c_proj" or set(news) <= set(names)}
    originals = {new: old for old, news in reversed(meant.items()) for new in news}
    fused = (re.sub(r"[qkv]_proj$", "c_attn", name) for name in names)
    return list(dict.fromkeys(originals.get(name) or _rename(f"{name}.", to_original=True)[:-1] for name in fused))


def adapter_to_original(tensors: dict[str, Tensor], config: dict[str, Any], weight: Callable[[str], Tensor]) -> Adapter:
    """Adapters on a layer's q, k and v become one block-diagonal adapter on `c_attn`."""
    tensors, scales = dict(tensors), _scales(tensors, config)
    for attention in {module.rpartition(".")[0] for module in scales if module.endswith(_THIRDS)}:
        thirds = [f"{attention}.{third}" for third in _THIRDS]
        present = {module: scales.pop(module) for module in thirds if module in scales}
        scale = scales[f"{attention}.c_attn"] = next(iter(present.values()))
        ups = {module: tensors.pop(_key(module, "B")) * (own / scale) for module, own in present.items()}
        absent = next(iter(ups.values()))[:, :0]
        tensors[_key(f"{attention}.c_attn", "A")] = torch.cat([tensors.pop(_key(module, "A")) for module in present])
        tensors[_key(f"{attention}.c_attn", "B")] = torch.block_diag(*(ups.get(module, absent) for module in thirds))
        if config.get("use_dora"):
            # A row without an adapter stays as it is when its magnitude is its norm.
            magnitudes = [
                tensors.pop(_key(module, "m")) if module in present else weight(f"{module}.weight").float().norm(dim=1)
                for module in thirds
            ]
            tensors[_key(f"{attention}.c_attn", "m")] = torch.cat(magnitudes)
    if whole := [key for key in tensors if re.search(r"\.[qkv]_proj\.", key)]:
        raise UserError(f"{whole[0]} has no place in a first-generation Qwen, which fuses q, k and v in c_attn.")
    return _renamed_adapter(tensors, config, scales, to_original=True)


def adapter_from_original(tensors: dict[str, Tensor], config: dict[str, Any]) -> Adapter:
    tensors, config = _renamed_adapter(tensors, config, _scales(tensors, config), to_original=False)
    scales = _scales(tensors, config)
    for module in [module for module in scales if module.endswith(".c_attn")]:
        scale, down, ups = scales.pop(module), tensors.pop(_key(module, "A")), tensors.pop(_key(module, "B")).chunk(3)
        magnitude = tensors.pop(_key(module, "m"), None)
        used = torch.stack([up.any(dim=0) for up in ups])
        # A block-diagonal adapter comes apart again. In any other, q, k and v each start from a copy of A.
        if not (used.sum(dim=0) == 1).all():
            used.fill_(True)
        for index, third in enumerate(module.replace("c_attn", third) for third in _THIRDS):
            if used[index].any():
                scales[third] = scale
                tensors[_key(third, "A")], tensors[_key(third, "B")] = down[used[index]], ups[index][:, used[index]]
                if magnitude is not None:
                    tensors[_key(third, "m")] = magnitude.chunk(3)[index].clone()
    return _renamed_adapter(tensors, config, scales, to_original=False)


def _key(module: str, part: str) -> str:
    return f"{PREFIX}{module}.lora_" + ("magnitude_vector" if part == "m" else f"{part}.weight")


def _scales(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, float]:
    names = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
    tuning = Tuning(**{name: config[name] for name in names if config.get(name)})
    modules = [re.fullmatch(rf"{PREFIX}(.*)\.lora_A\.weight", key) for key in tensors]
    return {module[1]: tuning.scale(module[1]) for module in modules if module}


def _renamed_adapter(
    tensors: dict[str, Tensor], config: dict[str, Any], scales: dict[str, float], to_original: bool
) -> Adapter:
    """The adapter under the other names, with a config that gives each module its rank and scale."""
    tensors = {_rename(key, to_original): tensor for key, tensor in tensors.items()}
    scales = {_rename(f"{module}.", to_original)[:-1]: scale for module, scale in scales.items()}
    ranks = {module: len(tensors[_key(module, "A")]) for module in scales}
    power = 0.5 if config.get("use_rslora") else 1
    alphas = {module: round(scale * ranks[module] ** power, 10) for module, scale in scales.items()}
    translate = _original_modules if to_original else qwen2_modules
    config = config | {
        "rank_pattern": _pattern(ranks, config["r"]),
        "alpha_pattern": _pattern(alphas, config["lora_alpha"]),
    }
    for name in ("target_modules", "modules_to_save"):
        if isinstance(config.get(name), list):
            config[name] = translate(config[name])
    if isinstance(tokens := config.get("trainable_token_indices"), dict):
        config["trainable_token_indices"] = {translate([name])[0]: indices for name, indices in tokens.items()}
    return tensors, config


def _pattern(values: dict[str, Any], default: Any) -> dict[str, Any]:
    """The exceptions to `default`. Modules that are alike wherever they occur go by their last name."""
    short, seen = {module: module.rpartition(".")[2] for module in values}, defaultdict(set)
    for module, value in values.items():
        seen[short[module]].add(value)
    return {
        short[module] if len(seen[short[module]]) == 1 else module: value
        for module, value in values.items()
        if value != default
    }
