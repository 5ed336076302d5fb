"""What is known about each family of models. A family that is not listed runs as it is, one example a pack."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from shardtune.config.options import Options
from shardtune.data.packs import Packing
from shardtune.errors import UserError


@dataclass(frozen=True)
class Family:
    """What the models of one `model_type` can do."""

    # Tokens meet only in the attention function, under a causal mask or a sliding window, and in recurrent layers of
    # the kinds in `layers/recurrent.py`. Positions come only from `position_ids`. A pack then needs no padding.
    padding_free: bool = False
    # Activations pass fp16's range, so a GPU without bf16 runs it in fp32.
    overflows_fp16: bool = False
    # Attention has sinks, beside which a pack cannot have attention dropout.
    has_sinks: bool = False
    # It is causal only with `is_decoder`.
    is_encoder: bool = False
    # The name of layers on which PEFT cannot load an adapter.
    without_adapters: str | None = None
    # Why it cannot be trained.
    refusal: str | None = None


_NOT_CAUSAL = "a token sees later ones, so it would see its own label"
# Each `model_type` stands in one row.
_TABLE: list[tuple[Family, str]] = [
    (
        Family(padding_free=True),
        """
        afmoe apertus apertus1p5_text arcee aria_text axk1 aya_vision beam biogpt bitnet cohere cohere2 cohere2_moe
        cohere2_vision cohere_compass_text cwm dbrx deepseek_v2 deepseek_v3 diffllama dots1 ergo ernie4_5 ernie4_5_moe
        exaone exaone4 exaone_moe flex_olmo gemma glm glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox granite
        granitemoe granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax idefics3 internlm3
        internvl iquestcoder jais2 jetmoe kolibri1 llama llava longcat_flash mellum minicpm3 minicpm5_moe minimax_m2
        ministral ministral3 mistral mistral3 mixtral modernbert-decoder nanochat olmo olmo2 olmo3 olmoe opt param2moe
        persimmon phi phi3 phi4_multimodal phimoe qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_moe qwen2_vl qwen2_vl_text
        qwen3 qwen3_moe qwen3_vl qwen3_vl_moe qwen3_vl_moe_text qwen3_vl_text sarvam_mla sarvam_moe seed_oss smollm3
        smolvlm solar_open starcoder2 vaultgemma youtu
        """,
    ),
    (
        Family(padding_free=True, overflows_fp16=True),
        "gemma2 gemma3 gemma3_text gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm4",
    ),
    (Family(padding_free=True, has_sinks=True), "flint granite_swa granitemoe_swa mimo_v2_flash"),
    (Family(padding_free=True, has_sinks=True, overflows_fp16=True), "gpt_oss"),
    (Family(overflows_fp16=True), "gemma3n"),
    # Hybrids of attention and recurrent layers.
    (Family(padding_free=True), "bamba granitemoehybrid lfm2 lfm2_moe lfm2_vl qwen3_next"),
    (Family(padding_free=True), "qwen4 qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text"),
    (Family(padding_free=True, overflows_fp16=True), "qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text"),
    # Mamba's fused kernel skips `out_proj`.
    (Family(padding_free=True, without_adapters="out_proj"), "falcon_h1 nemotron_h"),
    (Family(without_adapters="out_proj"), "falcon_mamba mamba mamba2"),
    # PEFT misreads these names.
    (Family(without_adapters="weight_proj"), "inkling2 inkling2_loop inkling2_loop_text inkling2_text"),
    (Family(padding_free=True, without_adapters="shared_experts"), "laguna"),
    (
        Family(is_encoder=True),
        """
        bert bert-generation big_bird camembert data2vec-text electra ernie megatron-bert rembert roberta
        roberta-prelayernorm roc_bert roformer xlm-roberta xlm-roberta-xl xmod
        """,
    ),
    (Family(refusal=_NOT_CAUSAL), "cpmant xlnet"),
    (Family(refusal="it is a classifier"), "shieldgemma2"),
    (Family(refusal="its checkpoints do not have the tensor names of its text model"), "emu3"),
    (Family(refusal="Transformers cannot run it in 16 bits"), "xlstm"),
    (Family(refusal="it predicts several tokens from each position"), "prophetnet"),
    (Family(refusal="its reversible layers have a backward pass of their own"), "reformer"),
    (Family(refusal="it rescales its weights in place whenever it is evaluated"), "rwkv"),
    (Family(refusal="it drafts tokens from another model's states"), "gemma4_assistant gemma4_unified_assistant"),
    (Family(refusal="it needs an image with every text"), "blip-2 idefics instructblip instructblipvideo kosmos-2"),
]
_FAMILIES = {name: record for record, names in _TABLE for name in names.split()}


def family(model_type: str) -> Family:
    return _FAMILIES.get(model_type, Family())


def check_family(config: PreTrainedConfig) -> None:
    """Refuse a model that would not be trained correctly."""
    text = config.get_text_config()
    reason = family(config.model_type).refusal or family(text.model_type).refusal
    if not reason and (switch := _bidirectional_switch(text)):
        reason = f"with {switch} = {getattr(text, switch)!r} in config.json, {_NOT_CAUSAL}"
    if reason:
        raise UserError(f"shardtune cannot train this {config.model_type} model: {reason}.")


def check_vocabulary(skeleton: PreTrainedModel) -> None:
    """Refuse a model whose embedding or head cannot be cut into slabs."""
    embedding, head = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    is_plain = isinstance(embedding, nn.Embedding) and isinstance(head, nn.Linear)
    if not (is_plain and {name for name, _ in head.named_parameters()} <= {"weight", "bias"}):
        name = skeleton.config.model_type
        raise UserError(f"shardtune cannot train this {name} model: it has no plain embedding and head.")


def _bidirectional_switch(config: PreTrainedConfig) -> str | None:
    switches = {
        "is_causal": getattr(config, "is_causal", True) is False,
        "causal": getattr(config, "causal", True) is False,
        "is_decoder": family(config.model_type).is_encoder and not config.is_decoder,
        # Its router mixes the scores of different tokens.
        "is_moe": config.model_type == "doge" and config.is_moe,
        # Gemma 4 also has "vision", which leaves text causal.
        "use_bidirectional_attention": getattr(config, "use_bidirectional_attention", None) in (True, "all"),
    }
    return next((name for name, is_set in switches.items() if is_set), None)


def packing_for(config: PreTrainedConfig, share_prefixes: bool) -> Packing:
    """Return how this model's examples may be laid out in a pack."""
    text = config.get_text_config()
    parameters = getattr(text, "rope_parameters", None) or {}
    # One set of parameters, or one for each type of layer.
    ropes = [rope for rope in (parameters, *parameters.values()) if isinstance(rope, dict) and "rope_type" in rope]

    def rope_bucket(length: int) -> Hashable:
        return tuple(_rope_bucket(rope, text, length) for rope in ropes)

    is_unusual = family(text.model_type).has_sinks or getattr(text, "attn_logit_softcapping", None)
    padding_free = family(config.model_type).padding_free and family(text.model_type).padding_free
    padding_free = padding_free and not (is_unusual and getattr(text, "attention_dropout", 0))
    # Beyond its budget, Qwen4's indexer breaks ties between keys in a way that depends on the sequence's length.
    longest_packed = getattr(text, "indexer_budget", None)
    return Packing(padding_free, padding_free and share_prefixes, rope_bucket, longest_packed)


def _rope_bucket(rope: dict[str, Any], config: PreTrainedConfig, length: int) -> Hashable:
    """Return a value that is equal for lengths that get the same rotary frequencies."""
    if rope["rope_type"] == "dynamic":
        return max(length, config.max_position_embeddings)
    if rope["rope_type"] == "longrope" or "long_mscale" in rope:
        return length > rope["original_max_position_embeddings"]
    return None


def overflows_fp16(config: PreTrainedConfig) -> bool:
    return family(config.model_type).overflows_fp16 or family(config.get_text_config().model_type).overflows_fp16


def uses_dropout(options: Options, config: PreTrainedConfig) -> bool:
    """Return whether a training step draws dropout, in the adapters or in the model itself."""
    settings = config.get_text_config().to_dict().items()
    rates = [value for name, value in settings if ("drop" in name or "jitter" in name) and isinstance(value, float)]
    return options.objective_traits.dropout and any([options.lora_dropout, *rates])


def packing_of_run(options: Options, config: PreTrainedConfig, is_training: bool) -> Packing:
    """Return a run's packing. Under dropout no prefix is shared, since each example must draw its own."""
    return packing_for(config, options.share_prefixes and not (is_training and uses_dropout(options, config)))
