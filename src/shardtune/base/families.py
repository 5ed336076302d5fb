"""What is known about each family of models. A family that is not listed runs as it is, one example a pack."""

from collections.abc import Hashable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from shardtune.data.packs import Packing
from shardtune.errors import UserError


def _names(text: str) -> set[str]:
    return set(text.split())


# Text models whose tokens meet only in the attention function, under a causal mask or a sliding window, and whose
# positions come only from `position_ids`.
PACKABLE = _names("""
    afmoe apertus apertus1p5_text arcee aria_text axk1 aya_vision beam biogpt bitnet cohere cohere2 cohere2_moe
    cohere2_vision cohere_compass_text cwm dbrx deepseek_v2 deepseek_v3 diffllama dots1 ergo ernie4_5 ernie4_5_moe
    exaone exaone4 exaone_moe flex_olmo flint gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4 gemma4_text
    gemma4_unified gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss granite
    granite_swa granitemoe granitemoe_swa granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax
    idefics3 internlm3 internvl iquestcoder jais2 jetmoe kolibri1 laguna llama llava longcat_flash mellum
    mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 ministral ministral3 mistral mistral3 mixtral modernbert-decoder
    nanochat olmo olmo2 olmo3 olmoe opt param2moe persimmon phi phi3 phi4_multimodal phimoe qwen2 qwen2_5_vl
    qwen2_5_vl_text qwen2_moe qwen2_vl qwen2_vl_text qwen3 qwen3_moe qwen3_vl qwen3_vl_moe qwen3_vl_moe_text
    qwen3_vl_text sarvam_mla sarvam_moe seed_oss smollm3 smolvlm solar_open starcoder2 vaultgemma youtu
""")
# Their activations pass fp16's range, so a GPU without bf16 runs them in fp32.
_OVERFLOWING_FP16 = _names("""
    gemma2 gemma3 gemma3_text gemma3n gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm4 gpt_oss
    qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text
""")
# Attention over a pack has no dropout beside sinks or a soft cap.
_WITH_SINKS = {"flint", "gpt_oss", "granite_swa", "granitemoe_swa", "mimo_v2_flash"}
# Causal only with `is_decoder`.
_ENCODERS = _names("""
    bert bert-generation big_bird camembert data2vec-text electra ernie megatron-bert rembert roberta
    roberta-prelayernorm roc_bert roformer xlm-roberta xlm-roberta-xl xmod
""")
_NOT_CAUSAL = "a token sees later ones, so it would see its own label"
_DRAFTER = "it drafts tokens from another model's states"
REFUSED = {
    "cpmant": _NOT_CAUSAL,
    "xlnet": _NOT_CAUSAL,
    "shieldgemma2": "it is a classifier",
    "emu3": "its checkpoints do not have the tensor names of its text model",
    "xlstm": "Transformers cannot run it in 16 bits",
    "prophetnet": "it predicts several tokens from each position",
    "reformer": "its reversible layers have a backward pass of their own",
    "rwkv": "it rescales its weights in place whenever it is evaluated",
    "gemma4_assistant": _DRAFTER,
    "gemma4_unified_assistant": _DRAFTER,
    **dict.fromkeys(
        _names("blip-2 idefics instructblip instructblipvideo kosmos-2"), "it needs an image with every text"
    ),
}

# Layers on which PEFT cannot load an adapter. Mamba's fused kernel skips `out_proj`; PEFT misreads the other names.
WITHOUT_ADAPTERS = {
    **dict.fromkeys(_names("falcon_h1 falcon_mamba mamba mamba2 nemotron_h"), "out_proj"),
    **dict.fromkeys(_names("inkling2 inkling2_loop inkling2_loop_text inkling2_text"), "weight_proj"),
    "laguna": "shared_experts",
}


def check_family(config: PreTrainedConfig) -> None:
    """Refuse a model that would not be trained correctly."""
    text = config.get_text_config()
    reason = REFUSED.get(config.model_type) or REFUSED.get(text.model_type)
    if not reason and (switch := _bidirectional_switch(text)):
        reason = f"with {switch} = {getattr(text, switch)!r} in config.json, {_NOT_CAUSAL}"
    if reason:
        raise UserError(f"shardtune cannot train this {config.model_type} model: {reason}.")


def check_vocabulary(skeleton: PreTrainedModel) -> None:
    embedding, head = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    is_plain = isinstance(embedding, nn.Embedding) and isinstance(head, nn.Linear)
    if not (is_plain and {name for name, _ in head.named_parameters()} <= {"weight", "bias"}):
        family = skeleton.config.model_type
        raise UserError(f"shardtune cannot train this {family} model: it has no plain embedding and head.")


def _bidirectional_switch(config: PreTrainedConfig) -> str | None:
    switches = {
        "is_causal": getattr(config, "is_causal", True) is False,
        "causal": getattr(config, "causal", True) is False,
        "is_decoder": config.model_type in _ENCODERS and not config.is_decoder,
        # Its router mixes the scores of different tokens.
        "is_moe": config.model_type == "doge" and config.is_moe,
        # Gemma 4 also has "vision", which leaves text causal.
        "use_bidirectional_attention": getattr(config, "use_bidirectional_attention", None) in (True, "all"),
    }
    return next((name for name, is_set in switches.items() if is_set), None)


def packing_for(config: PreTrainedConfig, share_prefixes: bool) -> Packing:
    text = config.get_text_config()
    parameters = getattr(text, "rope_parameters", None) or {}
    # One set of parameters, or one for each type of layer.
    ropes = [rope for rope in (parameters, *parameters.values()) if isinstance(rope, dict) and "rope_type" in rope]

    def rope_bucket(length: int) -> Hashable:
        return tuple(_rope_bucket(rope, text, length) for rope in ropes)

    is_unusual = text.model_type in _WITH_SINKS or getattr(text, "attn_logit_softcapping", None)
    padding_free = config.model_type in PACKABLE and text.model_type in PACKABLE
    padding_free = padding_free and not (is_unusual and getattr(text, "attention_dropout", 0))
    return Packing(padding_free, padding_free and share_prefixes, rope_bucket)


def _rope_bucket(rope: dict[str, Any], config: PreTrainedConfig, length: int) -> Hashable:
    if rope["rope_type"] == "dynamic":
        return max(length, config.max_position_embeddings)
    if rope["rope_type"] == "longrope" or "long_mscale" in rope:
        return length > rope["original_max_position_embeddings"]
    return None


def overflows_fp16(config: PreTrainedConfig) -> bool:
    return bool(_OVERFLOWING_FP16 & {config.model_type, config.get_text_config().model_type})


def has_dropout(config: PreTrainedConfig) -> bool:
    settings = config.get_text_config().to_dict().items()
    return any(("drop" in name or "jitter" in name) and isinstance(value, float) and value for name, value in settings)
