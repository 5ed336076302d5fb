"""Transformers' `TrainingArguments`, on which TRL, LLaMA-Factory and run_fsdp_qlora.py build."""

from shardtune.config.given import as_bool, as_list
from shardtune.config.options import TRACKERS, option
from shardtune.config.trainers import common
from shardtune.config.trainers.accelerate import FSDP, LAYOUTS
from shardtune.config.trainers.environment import show_gpus
from shardtune.config.trainers.table import OFF, Keys, Translation, apply_nested, from_json, nested, same_names
from shardtune.errors import UserError


class TrainingKeys(Keys):
    per_device_train_batch_size: int = option(8, "", ge=1)
    gradient_accumulation_steps: int = option(1, "", ge=1)
    max_steps: int = -1
    warmup_steps: float = 0
    warmup_ratio: float = option(0, "", ge=0, lt=1)
    optim: str = "adamw_torch"
    bf16: bool | None = None
    fp16: bool = False
    logging_steps: float = 500
    report_to: list[str] = []  # noqa: RUF012
    resume_from_checkpoint: bool | str | None = None
    train_sampling_strategy: str = "random"
    use_cpu: bool = False
    fsdp: bool | str | list[str] = False
    fsdp_config: object = None
    deepspeed: object = None
    accelerator_config: object = None


RENAMED = same_names(
    "output_dir overwrite_output_dir learning_rate lr_scheduler_type lr_scheduler_kwargs num_train_epochs "
    "weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm seed save_strategy save_steps save_total_limit "
    "eval_strategy eval_steps load_best_model_at_end run_name trust_remote_code"
) | {
    "evaluation_strategy": "eval_strategy",
    "gradient_checkpointing": "recompute",
    "activation_checkpointing": "recompute",
    "no_cuda": "use_cpu",
}
UNUSED = {
    common.PLANNED: "per_device_eval_batch_size auto_find_batch_size eval_accumulation_steps "
    "gradient_checkpointing_kwargs activation_checkpointing_kwargs torch_empty_cache_steps use_cache",
    common.OWN_KERNELS: "tf32 torch_compile* use_liger* liger_kernel_config half_precision_backend "
    "bf16_full_eval fp16_full_eval full_determinism",
    common.OWN_DATA_PATH: "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers "
    "dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order remove_unused_columns "
    "label_names length_column_name group_by_length",
    common.OWN_LOGGING: "logging_* log_* disable_tqdm include_* skip_memory_metrics debug project trackio_* "
    "prediction_loss_only eval_do_concat_batches eval_use_gather_object batch_eval_metrics",
    common.OWN_LAUNCH: "ddp_* local_rank",
    common.OWN_CHECKPOINTS: "save_only_model save_on_each_node save_safetensors enable_jit_checkpoint "
    "restore_callback_states_from_checkpoint",
    common.NO_UPLOAD: "push_to_hub* hub_*",
    "the command decides": "do_train do_eval",
    "the loss is always the mean over a step's trained tokens": "average_tokens_across_devices",
    "evaluation follows eval_strategy alone": "eval_on_start eval_delay",
    "`seed` orders the data": "data_seed",
}
ONLY = {
    OFF: "label_smoothing_factor neftune_noise_alpha optim_args optim_target_modules dataloader_drop_last "
    "ignore_data_skip do_predict predict_with_generate greater_is_better parallelism_config",
    "eval_loss|loss": "metric_for_best_model",
}


def derive_training(keys: TrainingKeys, out: Translation, packed_to: int | None = None) -> None:
    if keys.use_cpu:
        show_gpus(out, "use_cpu" if "use_cpu" in out.given else "no_cuda", "")
    common.set_batch(out, keys.per_device_train_batch_size, keys.gradient_accumulation_steps, packed_to)
    common.check_optimizer(out, "optim", keys.optim)
    if keys.bf16 and keys.fp16:
        raise UserError("bf16 and fp16 are both set. Remove one of the two.")
    out.set(precision="fp16" if keys.fp16 else "bf16" if keys.bf16 else None)
    out.set(max_steps=keys.max_steps if keys.max_steps > 0 else None)
    if keys.warmup_steps:
        out.no_effect("warmup_steps overrides it", "warmup_ratio")
    warmup = out.given.get("warmup_steps" if keys.warmup_steps else "warmup_ratio")
    out.options |= {"warmup_steps": warmup} if warmup else {}
    out.default(warmup_steps=0, learning_rate=5e-5, save_total_limit=0, save_strategy="steps", save_steps=500)
    out.default(eval_strategy="no")
    if out.get("eval_strategy") == "steps" and not out.get("eval_steps"):
        out.set(eval_steps=keys.logging_steps)
    else:
        out.no_effect(common.OWN_LOGGING, "logging_steps")
    if keys.train_sampling_strategy == "sequential":
        out.set(shuffle=False)
    elif keys.train_sampling_strategy != "random":
        out.no_effect(common.OWN_DATA_PATH, "train_sampling_strategy")
    common.check_deepspeed(out, "deepspeed")
    if keys.accelerator_config:
        _check_accelerator(out)
    set_resume(out, keys.resume_from_checkpoint)
    _set_reporters(out, keys.report_to)
    set_fsdp(out, keys.fsdp)


def _check_accelerator(out: Translation) -> None:
    config = nested(from_json(out.given["accelerator_config"]))
    if "split_batches" in config and as_bool(config["split_batches"]):
        raise out.refusal("accelerator_config", "remove split_batches, and give a step's examples with --batch_size")
    out.no_effect(common.OWN_DATA_PATH, "accelerator_config")


def set_resume(out: Translation, checkpoint: bool | str | None) -> None:
    if str(checkpoint).lower() in ("true", "false", "none"):
        out.no_effect("the same command always resumes", "resume_from_checkpoint")
    else:
        out.set(resume_from_checkpoint=checkpoint)


def _set_reporters(out: Translation, names: list[str]) -> None:
    out.set(report_to=[name for name in names if name in TRACKERS])
    if others := sorted(set(names) - {*TRACKERS, "none"}):
        out.differences.append(f"metrics can go to {' and '.join(TRACKERS)}, and not to {', '.join(others)}")


def set_fsdp(out: Translation, fsdp: bool | str | list[str]) -> None:
    words = " ".join(map(str, as_list(fsdp))).lower().split()
    if unknown := set(words) - {*LAYOUTS, "offload", "auto_wrap", "true", "false"}:
        raise out.refusal("fsdp", f"remove {', '.join(sorted(unknown))}")
    if config := out.given.get("fsdp_config"):
        apply_nested(FSDP, nested(from_json(config), "fsdp_"), out)
    out.set(layout=next((LAYOUTS[word] for word in words if word in LAYOUTS), "shard" if "true" in words else None))
    out.set(offload="offload" in words or None)
