"""accelerate's YAML file, the environment of `accelerate launch`, and the FSDP keys that other trainers borrow."""

import os
from typing import Literal

from shardtune.config.given import Setting, Settings, read_settings
from shardtune.config.options import option
from shardtune.config.trainers.common import OWN_CHECKPOINTS, OWN_KERNELS, OWN_LAUNCH, PLANNED, check_deepspeed
from shardtune.config.trainers.table import OFF, Keys, Table, Translation, apply_nested, nested

LAYOUTS = {
    "full_shard": "shard",
    "shard_grad_op": "shard",
    "no_shard": "replicate",
    "hybrid_shard": "hybrid",
    "hybrid_shard_zero2": "hybrid",
}
PRECISIONS = {"no": "fp32", "false": "fp32", "bf16": "bf16", "fp16": "fp16"}


class FsdpKeys(Keys):
    fsdp_sharding_strategy: str | None = None
    fsdp_reshard_after_forward: bool | str | None = None
    fsdp_offload_params: bool | None = None
    fsdp_activation_checkpointing: bool = False


def derive_fsdp(keys: FsdpKeys, out: Translation) -> None:
    layouts = LAYOUTS | {str(number): layout for number, layout in enumerate(LAYOUTS.values(), 1)}
    # Version 1 files may hold a strategy's name where version 2 has a boolean.
    named = (
        layouts.get(str(keys.fsdp_reshard_after_forward).lower()) if keys.fsdp_reshard_after_forward != "1" else None
    )
    if not named:
        out.no_effect(PLANNED, "fsdp_reshard_after_forward")
    strategy = (keys.fsdp_sharding_strategy or "none").lower().removeprefix("shardingstrategy.")
    if strategy not in (*layouts, "none"):
        raise out.refusal("fsdp_sharding_strategy", f"use one of {', '.join(LAYOUTS).upper()}")
    out.set(layout=named if strategy == "none" else layouts[strategy], offload=keys.fsdp_offload_params)
    out.set(recompute=keys.fsdp_activation_checkpointing or None)
    out.default(layout="shard")


FSDP = Table(
    FsdpKeys,
    derive_fsdp,
    renamed={"fsdp_cpu_offload": "fsdp_offload_params"},
    unused={
        "each layer is sharded and prefetched by itself, and each rank reads only its share": (
            "fsdp_version fsdp_auto_wrap_policy fsdp_transformer_layer_cls_to_wrap fsdp_min_num_params "
            "fsdp_backward_prefetch* fsdp_forward_prefetch fsdp_sync_module_states fsdp_use_orig_params "
            "fsdp_cpu_ram_efficient_loading fsdp_limit_all_gathers fsdp_ignored_modules fsdp_xla* "
            "fsdp_activation_checkpointing_offload fsdp_cpu_offload_pin_memory"
        ),
        OWN_CHECKPOINTS: "fsdp_state_dict_type fsdp_final_state_dict_type",
    },
)


class DeepSpeedKeys(Keys):
    zero_stage: int = 2
    offload_param_device: str = "none"
    deepspeed_config_file: str | None = None


def derive_deepspeed(keys: DeepSpeedKeys, out: Translation) -> None:
    check_deepspeed(out, "deepspeed_config_file")
    out.set(layout="shard" if keys.zero_stage == 3 else None, offload=keys.offload_param_device != "none" or None)


DEEPSPEED = Table(
    DeepSpeedKeys,
    derive_deepspeed,
    unused={PLANNED: "offload_* zero3_* deepspeed_*"},
    only={"auto|1|1.0": "gradient_accumulation_steps gradient_clipping"},
)


class AccelerateKeys(Keys):
    distributed_type: Literal["FSDP", "MULTI_GPU", "MULTI_CPU", "DEEPSPEED", "NO", "no"] = "NO"
    mixed_precision: str = "no"
    fp16: bool = False
    num_processes: int | None = option(None, "", ge=1)
    num_machines: int = option(1, "", ge=1)
    fsdp_config: dict[str, object] = {}  # noqa: RUF012
    deepspeed_config: dict[str, object] = {}  # noqa: RUF012


def derive_accelerate(keys: AccelerateKeys, out: Translation) -> None:
    if keys.mixed_precision.lower() not in PRECISIONS:
        raise out.refusal("mixed_precision", "use bf16, and `--matmul fp8` for 8-bit arithmetic")
    out.set(precision="fp16" if keys.fp16 else PRECISIONS[keys.mixed_precision.lower()])
    if keys.num_processes and keys.num_processes % keys.num_machines:
        raise out.refusal("num_processes", f"it must be a multiple of num_machines, which is {keys.num_machines}")
    out.set(nproc=keys.num_processes and keys.num_processes // keys.num_machines)
    out.set(nodes=keys.num_machines if keys.num_machines > 1 else None)
    if keys.distributed_type == "FSDP":
        apply_nested(FSDP, nested(out.given["fsdp_config"], "fsdp_") if keys.fsdp_config else {}, out)
    elif keys.distributed_type == "DEEPSPEED":
        apply_nested(DEEPSPEED, nested(out.given["deepspeed_config"]) if keys.deepspeed_config else {}, out)
    elif keys.distributed_type.startswith("MULTI"):
        out.set(layout="replicate")


ACCELERATE = Table(
    AccelerateKeys,
    derive_accelerate,
    unused={
        OWN_LAUNCH: "compute_environment debug downcast_bf16 enable_cpu_affinity main_training_function "
        "rdzv_backend same_network tpu_* ipex_config mpirun_config command*",
        OWN_KERNELS: "dynamo_*",
    },
    only={OFF: "megatron_lm_config parallelism_config fp8_config"},
)
# These say where to run, which is not one of a run's options.
PLACE = ("machine_rank", "main_process_ip", "main_process_port", "gpu_ids", "use_cpu")


def read_accelerate_file(path: str, out: Translation) -> dict[str, str]:
    """Translate the file, and return the environment that `accelerate launch` would start this node with."""
    settings = {key: setting for key, setting in read_settings(path).items() if setting.value is not None}
    place = {key: str(settings.pop(key).value) for key in PLACE if key in settings}
    apply_nested(ACCELERATE, settings, out)
    environment = {}
    if place.get("use_cpu", "").lower() == "true":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    elif place.get("gpu_ids", "all") != "all":
        environment["CUDA_VISIBLE_DEVICES"] = "".join(c for c in place["gpu_ids"] if c not in "[]' ")
    if "nodes" in out.options:
        environment |= {
            "SHARDTUNE_NODE": "1",
            "RANK": place.get("machine_rank", "0"),
            "WORLD_SIZE": str(out.options["nodes"].value),
            "LOCAL_WORLD_SIZE": "1",
            "MASTER_PORT": place.get("main_process_port", "29500"),
        }
        if "main_process_ip" in place:
            environment["MASTER_ADDR"] = place["main_process_ip"]
    return environment


def read_accelerate_environment() -> Settings:
    """Return what `accelerate launch` asks of the processes that it starts."""
    settings = {}
    if precision := os.environ.get("ACCELERATE_MIXED_PRECISION"):
        settings["mixed_precision"] = Setting(precision, "ACCELERATE_MIXED_PRECISION")
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        fsdp = {key: os.environ[key.upper()] for key in FsdpKeys.model_fields if key.upper() in os.environ}
        settings["distributed_type"] = Setting("FSDP", "ACCELERATE_USE_FSDP")
        settings["fsdp_config"] = Setting(fsdp, "accelerate's fsdp_config")
    out = Translation()
    if settings:
        ACCELERATE.apply(settings, out)
    return out.options
