"""The rules that involve more than one option."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardtune.config.options import OBJECTIVES, Options
from shardtune.errors import UserError

ADAPTER_SHAPE = {"lora_r": "r", "lora_alpha": "lora_alpha", "use_rslora": "use_rslora", "use_dora": "use_dora"}
FIXED_BY_ADAPTER = (*ADAPTER_SHAPE, "lora_target_modules", "lora_modules_to_save")
LORA_OPTIONS = (*FIXED_BY_ADAPTER, "lora_dropout", "loraplus_lr_ratio")
_NOT_PATHS = {("chat_template", "none"), ("reference", "start"), ("reference", "base")}
SCHEDULES_WITHOUT_WARMUP = ("constant", "epoch_decay")
_LEARNING_RATES = {
    "lora": {"supervised": 2e-4, "preference": 2e-5},
    "full": {"supervised": 2e-5, "preference": 2e-6},
}


def resolve(options: Options) -> dict[str, Any]:
    """Return the values to fill in. Resolving the result again changes nothing."""
    if not options.model:
        raise UserError("no model is given. Add --model with a hub name or a local folder.")
    for names, reason in without_effect(options):
        for name in names:
            if is_given(options, name):
                value = getattr(options, name)
                raise UserError(f"{name} {value} would have no effect {reason}. Remove one of the two.")
    _check_needs(options)
    return _defaults(options) | _absolute_paths(options) | _adapter_shape(options)


def is_given(options: Options, name: str) -> bool:
    return name in options.model_fields_set and getattr(options, name) not in (None, [], {}, 0)


def without_effect(options: Options) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield groups of options that would do nothing beside the others, each with the reason."""
    if options.tune == "full":
        yield LORA_OPTIONS, "with tune full, which trains no adapters"
    of_any_objective = dict.fromkeys(name for traits in OBJECTIVES.values() for name in traits.options)
    unread = tuple(name for name in of_any_objective if name not in options.objective_traits.options)
    yield unread, f"with objective {options.objective}"
    if options.loss_type == "ipo":
        yield ("label_smoothing",), "with loss_type ipo"
    if options.batch_tokens:
        yield ("batch_size",), "beside batch_tokens"
    if options.lr_scheduler_type in SCHEDULES_WITHOUT_WARMUP:
        yield ("warmup_steps",), f"with lr_scheduler_type {options.lr_scheduler_type}, which has no warm-up"
    if options.save_strategy in ("epoch", "no"):
        yield ("save_steps",), f"with save_strategy {options.save_strategy}"
    if options.eval_strategy in ("epoch", "no"):
        yield ("eval_steps",), f"with eval_strategy {options.eval_strategy}"


def _check_needs(options: Options) -> None:
    for name in ("load_best_model_at_end", "early_stopping_patience"):
        if is_given(options, name) and options.eval_strategy == "no":
            raise UserError(f"{name} needs evaluation, and eval_strategy is no. Remove one of the two.")
    for name in ("save_steps", "eval_steps", "warmup_steps", "val_size"):
        value = getattr(options, name) or 0
        if value > 1 and value % 1:
            raise UserError(f"{name} is {value}. Give a whole number, or a share below 1.")
    for name in ("gpu_memory", "host_memory"):
        value = getattr(options, name)
        if value is not None and value < 1000:
            raise UserError(f"{name} is {int(value)} bytes. Add the unit, as in {int(value) or 24}GiB.")
    if options.tune == "full" and options.quantization != "none":
        raise UserError(f"tune full cannot train a base with quantization {options.quantization}. Use tune lora.")
    if options.tune == "full" and options.matmul != "default":
        raise UserError(f"matmul {options.matmul} applies to a frozen base, and tune full has none. Use tune lora.")
    if options.dataset_weights and len(options.dataset_weights) != len(options.dataset):
        counts = f"{len(options.dataset_weights)} dataset_weights for {len(options.dataset)} data set(s)"
        raise UserError(f"there are {counts}. Give one weight for each.")
    if options.dataset_weights and min(options.dataset_weights) <= 0:
        raise UserError(f"dataset_weights is {options.dataset_weights}. Each weight must be above 0.")
    if not options.lora_target_modules:
        raise UserError("lora_target_modules is empty. Name some modules, or all-linear.")


def _defaults(options: Options) -> dict[str, Any]:
    kind = "preference" if options.objective_traits.is_preference else "supervised"
    defaults = {
        "learning_rate": _LEARNING_RATES[options.tune][kind],
        "batch_size": None if options.batch_tokens else 8,
        # Otherwise it stays open until the number of steps is known.
        "warmup_steps": 0 if options.lr_scheduler_type in SCHEDULES_WITHOUT_WARMUP else None,
        "save_strategy": "time",
        "eval_strategy": "steps" if options.eval_steps else "epoch",
    }
    return {name: value for name, value in defaults.items() if getattr(options, name) is None}


def _absolute_paths(options: Options) -> dict[str, Any]:
    """Return the local paths made absolute, so that `run.yaml` means the same from any folder."""
    paths: dict[str, Any] = {"output_dir": _absolute(options.output_dir)}
    for name in ("model", "adapter", "dataset_dir", "chat_template", "resume_from_checkpoint", "reference"):
        value = getattr(options, name)
        if value and (name, value) not in _NOT_PATHS:
            paths[name] = _absolute_if_local(value)
    # A name in dataset_info.json may also be the name of a folder here.
    if not options.dataset_dir:
        for name in ("dataset", "eval_dataset"):
            paths[name] = [_absolute_if_local(value) for value in getattr(options, name)]
    return paths


# Not pathlib: `resolve` follows the hub cache's links, and `exists` raises on a template's text.
def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


def _absolute_if_local(value: str) -> str:
    return _absolute(value) if os.path.exists(_absolute(value)) else value  # noqa: PTH110


def _adapter_shape(options: Options) -> dict[str, Any]:
    if not options.adapter or options.tune == "full":
        return {}
    try:
        stored = json.loads(Path(_absolute(options.adapter), "adapter_config.json").read_bytes())
    except (OSError, ValueError):
        return {}  # On the hub, or broken: loading it says which.
    return {name: stored[key] for name, key in ADAPTER_SHAPE.items() if isinstance(stored, dict) and key in stored}
