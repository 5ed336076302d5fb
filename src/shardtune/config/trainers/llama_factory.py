"""LLaMA-Factory: the flags of 0.6 and the YAML of 0.9, with the defaults of 0.9."""

from typing import Literal

from shardtune.config.given import as_list
from shardtune.config.options import option
from shardtune.config.trainers import common
from shardtune.config.trainers import training_arguments as base
from shardtune.config.trainers.table import OFF, Table, Translation, joined, same_names


def _plain_template(system: str, user: str, assistant: str) -> str:
    turns = zip(("system", "user", "assistant"), (system, user, assistant), strict=True)
    branches = "".join(f"{{% if message.role == '{role}' %}}{{{{ {text} }}}}{{% endif %}}" for role, text in turns)
    return f"{{% for message in messages %}}{{% set text = message.content %}}{branches}{{% endfor %}}"


# Their name, to our `chat_template` and their default system prompt.
TEMPLATES = {
    "qwen": ("chatml", "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    "chatml": ("chatml", None),
    "llama3": ("llama3", None),
    "default": (
        _plain_template(
            r"'System: ' + text + eos_token + '\n'",
            r"'Human: ' + text + eos_token + '\nAssistant:'",
            r"text + eos_token + '\n'",
        ),
        None,
    ),
    "alpaca": (
        _plain_template("text", r"'### Instruction:\n' + text + '\n\n### Response:\n'", r"text + eos_token + '\n\n'"),
        "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n",
    ),
}


class FactoryKeys(base.TrainingKeys):
    stage: Literal["sft", "pt", "dpo", "kto"] = "sft"
    finetuning_type: Literal["lora", "full"] = "lora"
    lora_rank: int = option(8, "", ge=1)
    lora_target: list[str] = ["all"]  # noqa: RUF012
    quantization_bit: int | None = None
    quantization_type: Literal["nf4", "fp4"] = "nf4"
    template: str | None = None
    add_tokens: list[str] = []  # noqa: RUF012
    add_special_tokens: list[str] = []  # noqa: RUF012
    cutoff_len: int = option(2048, "", ge=2)
    train_on_prompt: bool = False
    mask_history: bool = False
    packing: bool | None = None
    neat_packing: bool = False
    mix_strategy: Literal["concat", "interleave_under", "interleave_over"] = "concat"
    disable_shuffling: bool = False
    disable_gradient_checkpointing: bool | None = None
    pure_bf16: bool = False
    pref_loss: Literal["sigmoid", "ipo", "orpo", "simpo"] = "sigmoid"


def derive_factory(keys: FactoryKeys, out: Translation) -> None:
    out.set(tune=keys.finetuning_type, max_length=keys.cutoff_len, shuffle=False if keys.disable_shuffling else None)
    out.options |= {"lora_r": out.given["lora_rank"]} if "lora_rank" in out.given else {}
    out.default(lora_r=keys.lora_rank, lora_alpha=2 * keys.lora_rank)
    out.set(lora_target_modules=["all-linear"] if keys.lora_target == ["all"] else keys.lora_target)
    out.default(dataset_dir="data")
    common.read_as_datasets_does(out)
    out.set(added_tokens=keys.add_tokens + keys.add_special_tokens or None)
    if "adapter_name_or_path" in out.given and len(as_list(out.given["adapter_name_or_path"].value)) > 1:
        raise out.refusal("adapter_name_or_path", "name one adapter, and merge the others with `shardtune export`")
    packs = keys.neat_packing or (keys.stage == "pt" if keys.packing is None else keys.packing)
    base.derive_training(keys, out, keys.cutoff_len if packs and keys.stage in ("sft", "pt") else None)
    if keys.disable_gradient_checkpointing is not None:
        out.set(recompute=not keys.disable_gradient_checkpointing)
    if keys.pure_bf16:
        out.set(precision="bf16")
        out.differences.append("with pure_bf16, trained weights still have an fp32 copy")
    if keys.quantization_bit not in (None, 4, 8):
        raise out.refusal("quantization_bit", "use 4 or 8")
    common.set_quantization(out, keys.quantization_bit, keys.quantization_type, "quantization_bit", "quantization_type")
    if keys.mix_strategy != "concat":
        out.differences.append("data sets are mixed by interleave_probs within an epoch of the usual length")
    if keys.stage == "pt":
        out.no_effect("plain text has no turns", "template", "train_on_prompt", "mask_history")
    else:
        _set_turns(keys, out)
    _set_objective(keys, out)


def _set_turns(keys: FactoryKeys, out: Translation) -> None:
    out.set(overlong="cut_turns", train_separators=True)
    out.set(train_on="all" if keys.train_on_prompt else "last_reply" if keys.mask_history else None)
    if keys.template in TEMPLATES:
        template, system_prompt = TEMPLATES[keys.template]
        out.default(chat_template=template, system_prompt=system_prompt)
    elif out.get("chat_template"):
        out.no_effect("chat_template overrides it", "template")
    elif keys.template == "empty":
        raise out.refusal("template", "add --chat_template none, which joins the text too, but trains an EOS after it")
    elif keys.template:
        common.stand_in_for_template(out, "template", keys.template)


def _set_objective(keys: FactoryKeys, out: Translation) -> None:
    out.default(router_aux_loss_coef=0.0)
    if keys.stage == "dpo":
        is_dpo = keys.pref_loss in ("sigmoid", "ipo")
        out.set(objective="dpo" if is_dpo else keys.pref_loss, loss_type=keys.pref_loss if is_dpo else None)
    else:
        out.set(objective="kto" if keys.stage == "kto" else None)
        out.no_effect(f"stage is {keys.stage}", "pref_loss", "dpo_loss")
    if keys.stage in ("dpo", "kto"):
        common.drop_dropout(out)
    # The reference there is the model with its adapter switched off, even an adapter that was trained before.
    if out.get("adapter") and out.get("objective") in ("dpo", "kto"):
        out.set(reference="base")


LLAMA_FACTORY = Table(
    FactoryKeys,
    derive_factory,
    base.RENAMED
    | same_names(
        "dataset eval_dataset dataset_dir max_samples val_size lora_alpha lora_dropout loraplus_lr_ratio "
        "use_rslora use_dora"
    )
    | {
        "model_name_or_path": "model",
        "model_revision": "revision",
        "adapter_name_or_path": "adapter",
        "additional_target": "lora_modules_to_save",
        "new_special_tokens": "add_special_tokens",
        "default_system": "system_prompt",
        "split": "dataset_split",
        "interleave_probs": "dataset_weights",
        "early_stopping_steps": "early_stopping_patience",
        "pref_beta": "beta",
        "dpo_beta": "beta",
        "orpo_beta": "beta",
        "dpo_loss": "pref_loss",
        "simpo_gamma": "simpo_gamma",
        "moe_aux_loss_coef": "router_aux_loss_coef",
        "dpo_label_smoothing": "label_smoothing",
        "kto_chosen_weight": "desirable_weight",
        "kto_rejected_weight": "undesirable_weight",
    },
    joined(
        base.UNUSED,
        {
            common.OWN_DATA_PATH: "overwrite_cache preprocessing_* streaming buffer_size use_fast_tokenizer "
            "data_shared_file_system sortish_sampler",
            common.OWN_KERNELS: "flash_attn use_unsloth* enable_liger_kernel use_v1_kernels",
            common.PLANNED: "low_cpu_mem_usage use_reentrant_gc quantization_device_map offload_folder",
            common.OWN_LOGGING: "print_param_status compute_accuracy use_swanlab swanlab_* profile* "
            "enable_torch_profiler",
            common.FP32_TRAINABLES: "upcast_layernorm upcast_lmhead_output",
            common.EXACT_SCALES: "double_quantization",
            common.FROM_ENVIRONMENT: "cache_dir hf_hub_token ms_hub_token om_hub_token",
            common.TEXT_ONLY: "freeze_vision_tower freeze_multi_modal_projector image_* video_* audio_* media_dir "
            "crop_to_patches use_audio_in_video",
            "the loss is always plotted": "plot_loss",
            "each data set is always reported by itself": "eval_on_each_dataset",
            "the vocabulary grows when added tokens need it": "resize_vocab",
            "it belongs to a method that is off": "galore_* apollo_* badam_* ppo_* oft_* pissa_iter "
            "freeze_trainable_* freeze_extra_modules loraplus_lr_embedding reward_model_* module_dropout kt_* fp8_* "
            "hyper_parallel_args asft_alpha eaft_alpha init_special_tokens",
            "it belongs to generation or export": "infer_* vllm_* sglang_* export_* generation_* eval_num_beams "
            "use_kv_cache do_sample temperature top_p top_k num_beams max_new_tokens repetition_penalty "
            "length_penalty skip_special_tokens",
            common.OWN_LAUNCH: "ray_* master_addr master_port",
        },
    ),
    joined(
        base.ONLY,
        {
            OFF: "rope_scaling shift_attn mixture_of_depths train_from_scratch "
            "split_special_tokens adapter_folder create_new_adapter pissa_init pissa_convert tokenized_path "
            "tool_format preserve_thinking pref_ftx dpo_ftx pref_bco_weight ld_alpha ref_model* reward_model "
            "use_galore use_apollo use_badam use_llama_pro use_adam_mini use_muon use_mca use_kt use_dft_loss "
            "use_hyper_parallel new_special_tokens_config "
            "use_asft_loss use_eaft_loss freeze_language_model fp8",
            "bnb|bitsandbytes": "quantization_method",
            "true": "enable_thinking ignore_pad_token_for_loss",
        },
    ),
)
