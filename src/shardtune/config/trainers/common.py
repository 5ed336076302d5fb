"""Rules that several trainers share."""

import os
import re

from shardtune.config.trainers.table import Translation, from_json, nested

PLANNED = "the planner decides"
OWN_KERNELS = "shardtune has its own kernels"
OWN_DATA_PATH = "data is tokenized once, cached by content, and never padded"
OWN_LOGGING = "every step is logged to metrics.jsonl"
OWN_LAUNCH = "shardtune sets up the ranks itself"
OWN_CHECKPOINTS = "checkpoints are always sharded and resume on any number of ranks"
FP32_TRAINABLES = "trained weights and the statistics of norms are always fp32"
FROM_ENVIRONMENT = "set it in the environment, as with HF_TOKEN, HF_HOME and WANDB_PROJECT"
NO_UPLOAD = "shardtune uploads nothing: use `hf upload`"
EXACT_SCALES = "scales are stored exactly, at 4.25 bits a weight"
TEXT_ONLY = "only text is trained"

ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit", "adamw")
ADAMW_8BIT = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")


def read_as_datasets_does(out: Translation, text_prompts: str = "template") -> None:
    """Set the options that read data as the other trainer does.

    Other trainers load data with `datasets`, where a line of text is a row, and read only the columns they name.
    """
    out.set(text_prompts=text_prompts, text_unit="line", other_columns="unused")


def set_batch(out: Translation, per_device: int, accumulation: int, packed_to: int | None = None) -> None:
    """Set the size of a step.

    A step holds what it holds there. With packing, that is a number of tokens.
    """
    if out.get("batch_size") or out.get("batch_tokens"):
        sizes = ("per_device_train_batch_size", "batch_size_training", "micro_batch_size")
        out.no_effect("batch_size or batch_tokens overrides it", *sizes, "gradient_accumulation_steps")
        return
    sequences = per_device * accumulation * out.world_size()
    if packed_to:
        out.set(batch_tokens=sequences * packed_to)
        out.differences.append(
            f"a step is {sequences * packed_to} tokens of whole examples, and no attention crosses packed examples"
        )
    else:
        out.set(batch_size=sequences)


def set_quantization(out: Translation, bits: int | None, four_bit_type: str, *keys: str) -> None:
    if not bits:
        return
    if out.model_file("config.json").get("quantization_config") or out.model_file("quantize_config.json"):
        out.no_effect("the checkpoint is quantized already and is used as stored", *keys)
    elif bits == 8:
        out.set(quantization="int8")
        out.differences.append("int8 quantizes the weights only, and activations stay in floating point")
    else:
        out.set(quantization=four_bit_type)


def check_optimizer(out: Translation, key: str, name: str) -> None:
    if name in ADAMW_8BIT:
        out.differences.append(f"{name} becomes AdamW with fp32 moments")
    elif name not in ADAMW:
        raise out.refusal(key, "the optimizer is AdamW, so use adamw_torch")


def drop_dropout(out: Translation) -> None:
    out.no_effect("dropout is off in preference tuning", "lora_dropout")
    out.options.pop("lora_dropout", None)


def check_deepspeed(out: Translation, key: str) -> None:
    """Refuse a DeepSpeed file that would change the result.

    A DeepSpeed file's own optimizer and scheduler replace the trainer's. The rest of it places the weights.
    """
    setting = out.given.get(key)
    if not setting or not isinstance(setting.value, dict | str):
        return
    if isinstance(text := setting.value, str) and not text.startswith("{") and not os.path.isfile(text):  # noqa: PTH113
        out.no_effect("there is no such file, and the planner decides", key)
        return
    config = nested(from_json(setting))
    if "scheduler" in config:
        raise out.refusal(key, "remove its `scheduler`, and name the schedule with --lr_scheduler_type")
    optimizer = nested(config["optimizer"]).get("type") if "optimizer" in config else None
    if optimizer and str(optimizer.value).lower() not in ("adam", "adamw"):
        raise out.refusal(key, "the optimizer is AdamW, so remove its `optimizer`")
    out.no_effect(PLANNED, key)


def data_file_sources(out: Translation, key: str, path: str, files: list[str], split: str | None) -> list[str]:
    """Return our names for `load_dataset(path, data_files=files, split=split)`, where `path` may be on the hub."""
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) and not os.path.exists(path):  # noqa: PTH110
        files = [f"hf://datasets/{path}/{name}" for name in files]
    if split in (None, "train"):
        return files
    if not str(split).startswith("train["):
        raise out.refusal(key, f"data_files have only the split train, so remove split {split}")
    if len(files) > 1:
        raise out.refusal(key, f"split {split} slices several data_files as one, so give each file its own entry")
    return [f"{files[0]}:{split}"]


def may_have_template(out: Translation) -> bool:
    """Return False only where the model's files show that it has no chat template, and no adapter can bring one."""
    tokenizer = out.model_file("tokenizer_config.json")
    if not tokenizer or tokenizer.get("chat_template") or out.get("adapter"):
        return True
    return any(map(out.model_path, ("chat_template.jinja", "chat_template.json")))


def stand_in_for_template(out: Translation, key: str, name: str) -> None:
    """For a template that shardtune lacks, accept the model's own, if that is the one that the name refers to."""
    if not may_have_template(out):
        raise out.refusal(key, f"it lacks the template {name}, and the model has none, so add --chat_template FILE")
    model_type = str(out.model_file("config.json").get("model_type") or "")
    model_name = re.sub(r"[\W_]", "", str(out.get("model")).lower())
    # As in `qwen3_nothink` for the model_type qwen3_moe, or `deepseekr1` for DeepSeek-R1-Distill-Llama-8B.
    if _family(model_type) not in name.lower() and _family(name) not in model_name:
        raise out.refusal(
            key,
            f"it lacks the template {name}, which is not a {model_type} model's. "
            "Remove it to use the model's own, or add --chat_template FILE",
        )
    out.differences.append(f"the model's own chat template stands in for {name}; `shardtune data` shows the tokens")


def _family(name: str) -> str:
    return re.split(r"[^a-z]", name.lower())[0]
