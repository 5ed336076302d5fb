"""Adapters for a first-generation Qwen, which trains as a Qwen2, converted to and from its own modules."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtune.adapters.names import LORA_A, LORA_B, MAGNITUDE, adapted_module, peft_key
from shardtune.adapters.tuning import Adapter, Tuning
from shardtune.base.qwen1 import QKV, QWEN2_MODULES, qwen2_modules, rename_key
from shardtune.errors import UserError


def _original_modules(names: list[str]) -> list[str]:
    # `c_proj` is the name of two modules, so it stands for them only if both are meant.
    meant = {old: news for old, news in QWEN2_MODULES.items() if old != "c_proj" or set(news) <= set(names)}
    originals = {new: old for old, news in reversed(meant.items()) for new in news}
    fused = (re.sub(r"[qkv]_proj$", "c_attn", name) for name in names)
    return list(dict.fromkeys(originals.get(name) or rename_key(f"{name}.", to_original=True)[:-1] for name in fused))


def adapter_to_original(tensors: dict[str, Tensor], config: dict[str, Any], weight: Callable[[str], Tensor]) -> Adapter:
    """Return the adapter under a first-generation Qwen's names.

    Adapters on a layer's q, k and v become one block-diagonal adapter on `c_attn`.
    """
    tensors, scales = dict(tensors), _scales(tensors, config)
    for attention in {module.rpartition(".")[0] for module in scales if module.endswith(QKV)}:
        thirds = [f"{attention}.{third}" for third in QKV]
        present = {module: scales.pop(module) for module in thirds if module in scales}
        scale = scales[f"{attention}.c_attn"] = next(iter(present.values()))
        ups = {module: tensors.pop(_key(module, LORA_B)) * (own / scale) for module, own in present.items()}
        absent = next(iter(ups.values()))[:, :0]
        tensors[_key(f"{attention}.c_attn", LORA_A)] = torch.cat(
            [tensors.pop(_key(module, LORA_A)) for module in present]
        )
        tensors[_key(f"{attention}.c_attn", LORA_B)] = torch.block_diag(*(ups.get(module, absent) for module in thirds))
        if config.get("use_dora"):
            # A row without an adapter stays as it is when its magnitude is its norm.
            magnitudes = [
                tensors.pop(_key(module, MAGNITUDE))
                if module in present
                else weight(f"{module}.weight").float().norm(dim=1)
                for module in thirds
            ]
            tensors[_key(f"{attention}.c_attn", MAGNITUDE)] = torch.cat(magnitudes)
    if whole := [key for key in tensors if re.search(r"\.[qkv]_proj\.", key)]:
        raise UserError(f"{whole[0]} has no place in a first-generation Qwen, which fuses q, k and v in c_attn.")
    return _renamed_adapter(tensors, config, scales, to_original=True)


def adapter_from_original(tensors: dict[str, Tensor], config: dict[str, Any]) -> Adapter:
    tensors, config = _renamed_adapter(tensors, config, _scales(tensors, config), to_original=False)
    scales = _scales(tensors, config)
    for module in [module for module in scales if module.endswith(".c_attn")]:
        scale, down, ups = (
            scales.pop(module),
            tensors.pop(_key(module, LORA_A)),
            tensors.pop(_key(module, LORA_B)).chunk(3),
        )
        magnitude = tensors.pop(_key(module, MAGNITUDE), None)
        used = torch.stack([up.any(dim=0) for up in ups])
        # A block-diagonal adapter comes apart again. In any other, q, k and v each start from a copy of A.
        if not (used.sum(dim=0) == 1).all():
            used.fill_(True)
        for index, third in enumerate(module.replace("c_attn", third) for third in QKV):
            if used[index].any():
                scales[third] = scale
                tensors[_key(third, LORA_A)], tensors[_key(third, LORA_B)] = (
                    down[used[index]],
                    ups[index][:, used[index]],
                )
                if magnitude is not None:
                    tensors[_key(third, MAGNITUDE)] = magnitude.chunk(3)[index].clone()
    return _renamed_adapter(tensors, config, scales, to_original=False)


def _key(module: str, attribute: str) -> str:
    return peft_key(f"{module}.{attribute}", [])


def _scales(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, float]:
    names = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
    tuning = Tuning(**{name: config[name] for name in names if config.get(name)})
    modules = [adapted_module(key) for key in tensors if key == _key(adapted_module(key), LORA_A)]
    return {module: tuning.scale(module) for module in modules}


def _renamed_adapter(
    tensors: dict[str, Tensor], config: dict[str, Any], scales: dict[str, float], to_original: bool
) -> Adapter:
    """Return the adapter under the other names, with a config that gives each module its rank and scale."""
    tensors = {rename_key(key, to_original): tensor for key, tensor in tensors.items()}
    scales = {rename_key(f"{module}.", to_original)[:-1]: scale for module, scale in scales.items()}
    ranks = {module: len(tensors[_key(module, LORA_A)]) for module in scales}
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
    """Return the exceptions to `default`. Modules that are alike wherever they occur go by their last name."""
    short, seen = {module: module.rpartition(".")[2] for module in values}, defaultdict(set)
    for module, value in values.items():
        seen[short[module]].add(value)
    return {
        short[module] if len(seen[short[module]]) == 1 else module: value
        for module, value in values.items()
        if value != default
    }
