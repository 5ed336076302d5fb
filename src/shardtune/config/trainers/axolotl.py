"""Axolotl."""

import re
from typing import Literal

from shardtune.config.given import as_list
from shardtune.config.options import option
from shardtune.config.trainers import common
from shardtune.config.trainers.axolotl_data import DataKeys, set_data
from shardtune.config.trainers.environment import direct_wandb, reports_to_wandb
from shardtune.config.trainers.table import OFF, Table, Translation, same_names
from shardtune.config.trainers.training_arguments import set_fsdp, set_resume

# The plugins that leave what is learned alone, by their package under `axolotl.integrations`. Any other is refused.
HARMLESS_PLUGINS = {
    "liger": common.OWN_KERNELS,
    "cut_cross_entropy": common.OWN_KERNELS,
    "kernels": common.OWN_KERNELS,
    "expert_parallel": common.PLANNED,
    "swanlab": common.OWN_LOGGING,
    "lm_eval": "it scores the result after training",
}


class AxolotlKeys(DataKeys):
    adapter: Literal["lora", "qlora", ""] | None = None
    lora_model_dir: str | None = None
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    lora_target_linear: bool = False
    special_tokens: dict[str, object] = {}  # noqa: RUF012
    sequence_len: int = option(512, "", ge=2)
    sample_packing: bool = False
    micro_batch_size: int = option(1, "", ge=1)
    gradient_accumulation_steps: int = option(1, "", ge=1)
    num_epochs: float = option(1, "", gt=0)
    evals_per_epoch: int | None = option(None, "", ge=0)
    saves_per_epoch: int | None = option(None, "", ge=0)
    optimizer: str = "adamw_torch_fused"
    bf16: Literal["auto"] | bool = "auto"
    fp16: bool = False
    gradient_checkpointing: Literal["offload", "offload_disk", "unsloth"] | bool | None = None
    resume_from_checkpoint: bool | str | None = None
    use_tensorboard: bool = False
    use_wandb: bool | None = None
    wandb_mode: Literal["online", "offline", "disabled", "dryrun", ""] = ""
    wandb_project: str = ""
    wandb_entity: str = ""
    wandb_run_id: str = ""
    plugins: list[str] = []  # noqa: RUF012
    deepspeed: object = None
    fsdp: bool | str | list[str] = False
    fsdp_config: object = None


def derive_axolotl(keys: AxolotlKeys, out: Translation) -> None:
    _check_plugins(keys.plugins, out)
    out.set(tune="lora" if keys.adapter else "full", num_train_epochs=keys.num_epochs, max_length=keys.sequence_len)
    out.set(adapter=keys.lora_model_dir)
    out.default(output_dir="model-out", lr_scheduler_type="cosine", save_total_limit=4)
    if keys.lora_target_linear:
        _target_all_linear(out)
    out.default(lora_target_modules=["q_proj", "v_proj"])
    bits = 4 if keys.load_in_4bit else 8 if keys.load_in_8bit else None
    if keys.adapter == "qlora" and not bits and "load_in_4bit" not in out.given:
        bits = 4
        out.differences.append("adapter qlora is taken to mean load_in_4bit")
    common.set_quantization(out, bits, "nf4", "load_in_4bit", "load_in_8bit")
    packed_to = keys.sequence_len if keys.sample_packing else None
    common.set_batch(out, keys.micro_batch_size, keys.gradient_accumulation_steps, packed_to)
    common.check_optimizer(out, "optimizer", keys.optimizer)
    if "warmup_steps" not in out.options:
        out.differences.append("the default warm-up is 3% of the run, without a cap of 100 steps")
    out.set(precision="fp16" if keys.fp16 else {"auto": "auto", True: "bf16", False: "fp32"}[keys.bf16])
    out.set(recompute=None if keys.gradient_checkpointing is None else bool(keys.gradient_checkpointing))
    _set_reporters(keys, out)
    if keys.rl:
        out.set(objective="dpo" if keys.rl == "ipo" else keys.rl, loss_type="ipo" if keys.rl == "ipo" else None)
        common.drop_dropout(out)
    set_resume(out, keys.resume_from_checkpoint)
    set_fsdp(out, keys.fsdp)
    _check_special_tokens(keys, out)
    common.check_deepspeed(out, "deepspeed")
    set_data(keys, out)
    _set_cadence(out, "save", keys.saves_per_epoch, keys.num_epochs)
    if str(out.get("val_size") or "").strip("0.") or out.get("eval_dataset"):
        _set_cadence(out, "eval", keys.evals_per_epoch, keys.num_epochs)
    else:
        out.set(eval_strategy="no")
        out.no_effect("there are no rows to evaluate on", "evals_per_epoch")


def _check_plugins(plugins: list[str], out: Translation) -> None:
    for plugin in plugins:
        package = re.match(r"axolotl\.integrations\.(\w+)\.", plugin)
        if not package or package[1] not in HARMLESS_PLUGINS:
            raise out.refusal("plugins", f"remove {plugin}, which may change what is learned")
        out.unused.setdefault(HARMLESS_PLUGINS[package[1]], []).append(f"plugins: {plugin.rpartition('.')[2]}")


def _target_all_linear(out: Translation) -> None:
    """Target every linear layer.

    The listed modules get adapters too. A projection is among the linear layers, if the model has it at all.
    """
    listed = as_list(out.given["lora_target_modules"].value) if "lora_target_modules" in out.given else []
    # Beside lora_target_linear, Axolotl takes a regular expression for a name, which nothing has.
    others = [name for name in listed if re.fullmatch(r"[\w.]+", str(name)) and not str(name).endswith("_proj")]
    out.set(lora_target_modules=["all-linear", *others])
    if not others:
        out.no_effect("lora_target_linear names every linear layer", "lora_target_modules")


def _set_reporters(keys: AxolotlKeys, out: Translation) -> None:
    use_wandb = bool(keys.wandb_project) if keys.use_wandb is None else keys.use_wandb
    out.set(report_to=["tensorboard"] * keys.use_tensorboard + ["wandb"] * use_wandb)
    names = ("wandb_project", "wandb_entity", "wandb_run_id", "wandb_mode")
    if not reports_to_wandb(out):
        out.no_effect("W&B is off", *names)
    direct_wandb(out, {name.upper(): getattr(keys, name) for name in names if getattr(keys, name)})


def _set_cadence(out: Translation, kind: str, per_epoch: int | None, epochs: float) -> None:
    if per_epoch and per_epoch > 1 and per_epoch * epochs > 1:
        out.default(**{f"{kind}_steps": 1 / (per_epoch * epochs)})
    out.default(**{f"{kind}_strategy": "steps" if out.get(f"{kind}_steps") else "epoch"})


def _check_special_tokens(keys: AxolotlKeys, out: Translation) -> None:
    others = {name: token for name, token in keys.special_tokens.items() if name != "pad_token"}
    stored = out.model_file("tokenizer_config.json") if others else {}
    for name, token in others.items():
        own = stored.get(name)
        if token != (own.get("content") if isinstance(own, dict) else own):
            raise out.refusal("special_tokens", f"remove {name}; the template's end-of-turn token is trained as it is")
    out.no_effect("nothing is padded, and the other tokens are the tokenizer's own", "special_tokens")


AXOLOTL = Table(
    AxolotlKeys,
    derive_axolotl,
    same_names(
        "output_dir trust_remote_code lora_r lora_alpha lora_dropout lora_target_modules lora_modules_to_save "
        "loraplus_lr_ratio max_steps seed learning_rate lr_scheduler_kwargs warmup_steps weight_decay adam_beta1 "
        "adam_beta2 adam_epsilon max_grad_norm save_strategy save_steps save_total_limit eval_strategy eval_steps "
        "load_best_model_at_end early_stopping_patience"
    )
    | {
        "base_model": "model",
        "revision_of_model": "revision",
        "peft_use_dora": "use_dora",
        "peft_use_rslora": "use_rslora",
        "tokens": "added_tokens",
        "val_set_size": "val_size",
        "lr_scheduler": "lr_scheduler_type",
        "warmup_ratio": "warmup_steps",
        "evaluation_strategy": "eval_strategy",
        "wandb_name": "run_name",
        "rl_beta": "beta",
        "dpo_beta": "beta",
        "orpo_alpha": "beta",
        "dpo_label_smoothing": "label_smoothing",
        "kto_desirable_weight": "desirable_weight",
        "kto_undesirable_weight": "undesirable_weight",
    },
    {
        common.PLANNED: "eval_batch_size gradient_checkpointing_kwargs activation_offloading fsdp_version "
        "gpu_memory_limit lora_on_cpu low_cpu_mem_usage",
        common.OWN_KERNELS: "tf32 flash_attention flash_attn_* xformers_attention sdp_attention flex_attention "
        "attn_implementation torch_compile* liger_* cut_cross_entropy lora_*_kernel",
        common.OWN_DATA_PATH: "dataset_prepared_path dataset_processes dataset_num_proc pad_to_sequence_len "
        "eval_sample_packing sample_packing_* group_by_length dataloader_num_workers dataloader_pin_memory "
        "dataloader_prefetch_factor remove_unused_columns",
        common.OWN_LOGGING: "logging_steps debug eval_table_size eval_max_new_tokens loss_watchdog_* "
        "include_tokens_per_second wandb_watch",
        common.OWN_LAUNCH: "local_rank ddp_*",
        common.OWN_CHECKPOINTS: "save_safetensors save_only_model save_first_step auto_resume_from_checkpoints",
        common.FROM_ENVIRONMENT: "hf_use_auth_token",
        common.NO_UPLOAD: "hub_* wandb_log_model",
        "config.json says which model it is": "model_type tokenizer_type tokenizer_use_fast is_*_derived_model "
        "lora_fan_in_fan_out gptq",
        "Axolotl puts it into no row either: --system_prompt does": "default_system_message",
        "an unknown key is always refused": "strict",
    },
    {
        OFF: "neftune_noise_alpha relora* unfrozen_parameters s2_attention rope_scaling pretraining_dataset fp8 "
        "liger_use_token_scaling"
    },
)
