"""Models whose `model_type` Transformers lacks, but whose code or shapes it has under another name."""

from typing import Any

from transformers import CONFIG_MAPPING

# The same computation under the same tensor names. MiMo's further layers only draft tokens.
_SAME_MODEL = {"kimi_k2": "deepseek_v3", "mimo": "qwen2", "minimax_m3": "minimax_m3_vl_text"}


def as_known_model(config: dict[str, Any], trust_remote_code: bool) -> dict[str, Any]:
    """Return the config under the `model_type` of the Transformers model that it equals, or else as it is.

    A config that brings no code is taken to be the class that it names, as servers take it.
    """
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    model_type = str(config.get("model_type"))
    # Kimi K2's own code cannot train, and its tokenizer needs the trust all the same.
    runs_own_code = trust_remote_code and config.get("auto_map") and model_type != "kimi_k2"
    if model_type in CONFIG_MAPPING or runs_own_code:
        return config
    classes = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    named = [] if config.get("auto_map") else config.get("architectures") or []
    known = _SAME_MODEL.get(model_type) or next((kind for kind, name in classes.items() if [name] == named), None)
    return config | {"model_type": known, "architectures": [classes[known]]} if known in classes else config


def of_like_size(config: dict[str, Any]) -> dict[str, Any] | None:
    """Return the config of a Transformers model with nearly the same weights, to plan with but never to run.

    Kimi K3 is Kimi Linear with experts that work on a narrower state, and with gates and projections that are under
    a hundredth of its weights. Experts that are as much shallower as they are wider hold as many weights.
    """
    if config.get("model_type") != "kimi_k3" or "kimi_linear" not in CONFIG_MAPPING:
        return None
    text = config["text_config"]
    narrowing = text["hidden_size"] / (text.get("routed_expert_hidden_size") or text["hidden_size"])
    return text | {
        "hidden_act": "silu",
        "moe_intermediate_size": round(text["moe_intermediate_size"] / narrowing),
        "num_shared_experts": round(text["num_shared_experts"] * narrowing),
    }
