"""llama-recipes, later named llama-cookbook."""

from typing import Literal

from shardtune.config.options import option
from shardtune.config.trainers import common
from shardtune.config.trainers.accelerate import LAYOUTS
from shardtune.config.trainers.table import OFF, Keys, Table, Translation, same_names

SAMSUM = "knkarthick/samsum"
SAMSUM_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{% if message.role == 'user' %}"
    "{{ 'Summarize this dialog:\\n' + message.content + '\\n---\\nSummary:\\n' }}"
    "{% else %}{{ message.content + eos_token }}{% endif %}{% endfor %}"
)


class RecipesKeys(Keys):
    use_peft: bool = False
    batch_size_training: int = option(4, "", ge=1)
    gradient_accumulation_steps: int = option(1, "", ge=1)
    max_train_step: int = option(0, "", ge=0)
    gamma: float = option(0.85, "", gt=0)
    gradient_clipping: bool = False
    gradient_clipping_threshold: float = 1.0
    batching_strategy: Literal["packing", "padding"] = "packing"
    context_length: int = option(4096, "", ge=2)
    dataset: str = "samsum_dataset"
    data_path: str | None = None
    quantization: bool | str = False
    quant_type: Literal["fp4", "nf4"] = "fp4"
    mixed_precision: bool = True
    use_fp16: bool = False
    pure_bf16: bool = False
    enable_fsdp: bool = False
    sharding_strategy: str = "FULL_SHARD"
    hsdp: bool = False
    run_validation: bool = True
    use_wandb: bool = False


def derive_recipes(keys: RecipesKeys, out: Translation) -> None:
    out.set(tune="lora" if keys.use_peft else "full", max_length=keys.context_length)
    out.default(lora_r=8, lora_dropout=0.05, lora_target_modules=["q_proj", "v_proj"], learning_rate=1e-4)
    if out.get("lr_scheduler_type") in (None, "epoch_decay"):
        out.set(lr_scheduler_type="epoch_decay", lr_scheduler_kwargs={"gamma": keys.gamma})
    else:
        out.no_effect("lr_scheduler_type overrides it", "gamma")
    out.set(max_grad_norm=keys.gradient_clipping_threshold if keys.gradient_clipping else 0)
    if not keys.gradient_clipping:
        out.no_effect("gradient_clipping is off", "gradient_clipping_threshold")
    packed_to = keys.context_length if keys.batching_strategy == "packing" else None
    common.set_batch(out, keys.batch_size_training, keys.gradient_accumulation_steps, packed_to)
    out.differences.append("the loss is the mean over a step's trained tokens, not over its micro-batches")
    # Their cap counts micro-batches.
    out.set(max_steps=-(-keys.max_train_step // keys.gradient_accumulation_steps) or None)
    if keys.max_train_step:
        out.differences.append("max_train_step sets the run's length, even beyond num_epochs")
    out.set(report_to=["wandb"] if keys.use_wandb else None)
    if "dist_checkpoint_root_folder" in out.given:
        out.default(output_dir=out.given["dist_checkpoint_root_folder"].value)
    _set_hardware(keys, out)
    _set_data(keys, out)


def _set_hardware(keys: RecipesKeys, out: Translation) -> None:
    if keys.pure_bf16:
        out.set(precision="bf16")
        out.no_effect("pure_bf16 overrides it", "use_fp16")
        out.differences.append("with pure_bf16, trained weights still have an fp32 copy")
    else:
        out.set(precision="fp16" if keys.use_fp16 else "bf16" if keys.mixed_precision else "fp32")
    strategy = keys.sharding_strategy.lower().removeprefix("shardingstrategy.")
    if strategy not in LAYOUTS:
        raise out.refusal("sharding_strategy", f"use one of {', '.join(LAYOUTS).upper()}")
    if keys.enable_fsdp:
        out.set(layout="hybrid" if keys.hsdp else LAYOUTS[strategy])
    else:
        out.no_effect("enable_fsdp is off", "sharding_strategy", "hsdp")
    asked = str(keys.quantization).lower()
    if asked in ("4bit", "8bit", "true"):
        common.set_quantization(out, 4 if asked == "4bit" else 8, keys.quant_type, "quantization")
    elif asked != "false":
        out.options["quantization"] = out.given["quantization"]


def _set_data(keys: RecipesKeys, out: Translation) -> None:
    validates = keys.run_validation
    if keys.dataset in ("samsum_dataset", "alpaca_dataset"):
        common.read_as_datasets_does(out)
    if keys.dataset == "samsum_dataset":
        out.set(dataset=[SAMSUM], eval_dataset=[f"{SAMSUM}:validation"] if validates else None)
        out.set(chat_template=SAMSUM_TEMPLATE, columns={"prompt": "dialogue", "completion": "summary"})
        out.uses_default_data = "dataset" not in out.given
        out.no_effect("samsum_dataset comes from the hub", "data_path")
    elif keys.dataset == "alpaca_dataset":
        if not keys.data_path:
            raise out.refusal("dataset", "add --data_path with the file")
        out.set(dataset=[keys.data_path], chat_template="alpaca", val_size=0.05)
        out.differences.append("the 5% of rows set aside are drawn by the seed, not taken from the start")
    elif keys.dataset.endswith("_dataset"):
        raise out.refusal("dataset", "use samsum_dataset, alpaca_dataset or the path of a data file")
    else:
        out.options["dataset"] = out.given["dataset"]
        validates = validates and bool(out.get("eval_dataset") or out.get("val_size"))
    out.set(eval_strategy="epoch" if validates else "no", load_best_model_at_end=validates)


LLAMA_RECIPES = Table(
    RecipesKeys,
    derive_recipes,
    same_names("output_dir lora_alpha lora_dropout weight_decay seed")
    | {
        "model_name": "model",
        "r": "lora_r",
        "target_modules": "lora_target_modules",
        "num_epochs": "num_train_epochs",
        "lr": "learning_rate",
        "from_peft_checkpoint": "adapter",
        "fsdp_cpu_offload": "offload",
        "fsdp_activation_checkpointing": "recompute",
    },
    {
        common.PLANNED: "val_batch_size low_cpu_fsdp one_gpu sharding_group_size replica_group_size",
        common.OWN_KERNELS: "use_fast_kernels compute_dtype",
        common.OWN_DATA_PATH: "num_workers_dataloader",
        common.OWN_LOGGING: "save_metrics flop_counter* use_profiler profiler_dir",
        common.OWN_CHECKPOINTS: "checkpoint_type save_optimizer save_model dist_checkpoint_folder",
        common.EXACT_SCALES: "use_double_quant quant_storage",
        "results go to output_dir, and here only if that is not given": "dist_checkpoint_root_folder",
    },
    {
        OFF: "freeze_layers freeze_llm_only tokenizer_name max_eval_step inference_mode",
        "lora": "peft_method",
        "adamw": "optimizer",
        "none": "bias",
        "causal_lm": "task_type",
    },
)
