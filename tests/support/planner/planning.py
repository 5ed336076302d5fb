"""The shapes of public models, and plans for them."""

import json
from dataclasses import replace

from shardtune.commands.plan import make_plan
from shardtune.config.options import Options


def _llama(hidden, intermediate, layers, heads, key_heads, vocabulary, **more):
    return {
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": False,
    } | more


LLAMA_2_7B = _llama(4096, 11008, 32, 32, 32, 32000, dtype="float16")
CODE_LLAMA_7B = _llama(4096, 11008, 32, 32, 32, 32016)
LLAMA_8B = _llama(4096, 14336, 32, 32, 8, 128256)
LLAMA_70B = _llama(8192, 28672, 80, 64, 8, 128256)
LLAMA_405B = _llama(16384, 53248, 126, 128, 8, 128256)
QWEN3_30B_A3B = _llama(2048, 6144, 48, 32, 4, 151936, model_type="qwen3_moe", head_dim=128) | {
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
GPT_OSS_20B = _llama(2880, 2880, 24, 64, 8, 201088, model_type="gpt_oss", head_dim=64, sliding_window=128) | {
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    },
}
# Keys of 192 values and values of 128, which flash attention does not take.
DEEPSEEK_V2_LITE = _llama(2048, 10944, 27, 16, 16, 102400, model_type="deepseek_v2", first_k_dense_replace=1) | {
    **{"q_lora_rank": None, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"moe_intermediate_size": 1408, "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6},
}
QWEN_72B_INT4 = {
    "model_type": "qwen",
    "fp16": True,
    "hidden_size": 8192,
    "intermediate_size": 49152,
    "kv_channels": 128,
    "layer_norm_epsilon": 1e-6,
    "no_bias": True,
    "num_attention_heads": 64,
    "num_hidden_layers": 80,
    "rotary_emb_base": 1000000,
    "seq_length": 32768,
    "vocab_size": 152064,
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
}


def published(folder, name, layers=None):
    """A published config from the test data's `folder`, cut to its first `layers` if that is given."""
    config = json.loads((folder / "published" / name / "config.json").read_text())
    text = config.get("text_config", config)
    if layers:
        text["num_hidden_layers"] = layers
        for key in {"layer_types", "hybrid_override_pattern"} & text.keys():
            text[key] = text[key][:layers]
    return config


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def plan_for(folder, config, placement=None, **options):
    """`placement` overrides fields of the planner's choice."""
    plan = make_plan(Options(model=str(write_config(folder, config)), **options).resolved())
    return replace(plan, placement=replace(plan.placement, **placement or {}))
