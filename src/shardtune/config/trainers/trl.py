"""TRL's `sft`, `dpo`, `kto` and `orpo` scripts, and the run_fsdp_qlora.py script that is built on them."""

import os
from pathlib import Path
from typing import Literal

from shardtune.config.given import Setting, as_list
from shardtune.config.options import option
from shardtune.config.trainers import common
from shardtune.config.trainers import training_arguments as base
from shardtune.config.trainers.environment import WANDB_VARIABLES, direct_wandb, reports_to_wandb, show_gpus
from shardtune.config.trainers.table import OFF, Table, Translation, joined, nested, same_names
from shardtune.errors import UserError


class SftKeys(base.TrainingKeys):
    logging_steps: float = 10
    max_length: int | None = option(1024, "", ge=2)
    packing: bool = False
    dataset_text_field: str = "text"
    completion_only_loss: bool = True
    assistant_only_loss: bool = False


class TrlKeys(SftKeys):
    use_peft: bool = False
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = "nf4"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "float32"
    dataset_name: str | None = None
    dataset_test_split: str = "test"
    datasets: object = None
    loss_type: list[str] = []  # noqa: RUF012
    env: dict[str, str] = {}  # noqa: RUF012


def derive_trl(keys: TrlKeys, out: Translation) -> None:
    objective = out.get("objective") or "sft"
    out.default(learning_rate=2e-5 if objective == "sft" else 1e-6, output_dir="trainer_output")
    out.default(tune="lora" if keys.use_peft or out.get("adapter") else "full")
    out.default(lora_dropout=0.05, lora_target_modules=["q_proj", "v_proj"])
    # An explicit `max_length: null` keeps whole examples.
    unlimited = "max_length" in out.given and out.given["max_length"].value is None
    out.set(max_length=None if unlimited else keys.max_length)
    if "CUDA_VISIBLE_DEVICES" in keys.env:
        show_gpus(out, "env", keys.env["CUDA_VISIBLE_DEVICES"])
    base.derive_training(keys, out, keys.max_length if keys.packing else None)
    _read_environment(keys.env, out)
    stored = {"bfloat16": "bf16", "float16": "fp16"}.get(keys.dtype)
    if "precision" in out.options or keys.bf16 is None or not stored:
        out.no_effect("the base is kept as stored, and bf16 or fp16 sets the arithmetic", "dtype", "torch_dtype")
    out.default(precision="bf16" if keys.bf16 is None else stored)
    if keys.load_in_4bit and keys.load_in_8bit:
        raise out.refusal("load_in_8bit", "load_in_4bit is set too, so remove one of the two")
    bits = 4 if keys.load_in_4bit else 8 if keys.load_in_8bit else None
    common.set_quantization(out, bits, keys.bnb_4bit_quant_type, "load_in_4bit", "load_in_8bit")
    _set_datasets(keys, out)
    _set_objective(keys, out, objective)


def _read_environment(variables: dict[str, str], out: Translation) -> None:
    wandb = {name: value for name, value in variables.items() if name in WANDB_VARIABLES}
    if variables.get("WANDB_DISABLED", "").lower() in ("1", "on", "yes", "true"):
        wandb["WANDB_MODE"] = "disabled"
    direct_wandb(out, wandb)
    # Leaving it out would send the run to the public server, and taking it would send the user's key to the file's.
    server = variables.get("WANDB_BASE_URL")
    if server and reports_to_wandb(out) and server != os.environ.get("WANDB_BASE_URL"):
        raise UserError(f"{out.given['env'].origin} sets WANDB_BASE_URL. Set it in the environment too, or remove it.")
    if others := sorted(variables.keys() - {*WANDB_VARIABLES, "WANDB_DISABLED", "CUDA_VISIBLE_DEVICES"}):
        out.unused.setdefault(common.FROM_ENVIRONMENT, []).extend(f"env.{name}" for name in others)


def _set_datasets(keys: TrlKeys, out: Translation) -> None:
    common.read_as_datasets_does(out, text_prompts="raw")
    if "chat_template_path" in out.given:
        out.differences.append("with chat_template_path, a text prompt and completion go through it too")
    if keys.datasets:
        names = []
        for entry in keys.datasets if isinstance(keys.datasets, list) else [keys.datasets]:
            found = {key: s.value for key, s in nested(Setting(entry, out.given["datasets"].origin)).items()}
            if "path" not in found or found.keys() - {"path", "split", "data_files"}:
                raise out.refusal("datasets", "give each entry a path, and at most a split and data_files")
            if files := as_list(found.get("data_files", [])):
                if not all(isinstance(name, str) for name in files):
                    raise out.refusal("datasets", "give data_files as a name or a list of names")
                names += common.data_file_sources(out, "datasets", str(found["path"]), files, found.get("split"))
            else:
                names.append(f"{found['path']}:{found['split']}" if "split" in found else found["path"])
        out.set(dataset=names)
        out.no_effect("datasets overrides it", "dataset_name")
    elif keys.dataset_name:
        out.set(dataset=[keys.dataset_name])
    if keys.dataset_name and out.get("eval_strategy") != "no" and not out.get("val_size"):
        out.set(eval_dataset=[f"{keys.dataset_name}:{keys.dataset_test_split}"])
    else:
        out.no_effect("it is not evaluated on", "dataset_test_split")


def _set_objective(keys: TrlKeys, out: Translation, objective: str) -> None:
    losses = {"sft": ("nll", "chunked_nll"), "dpo": ("sigmoid", "ipo"), "kto": ("kto",)}.get(objective, ())
    if len(keys.loss_type) > 1 or set(keys.loss_type) - set(losses):
        raise out.refusal("loss_type", f"--objective {objective} takes {' or '.join(losses) or 'none'}")
    out.set(train_separators=True)
    if objective == "sft":
        whole = "completion" if keys.completion_only_loss else "all"
        out.set(train_on="replies" if keys.assistant_only_loss else whole)
        out.differences.append("a row of plain text over max_length is split into several examples, not cut")
        out.set(columns=None if keys.dataset_text_field == "text" else {"text": keys.dataset_text_field})
        return
    out.set(loss_type=keys.loss_type[0] if objective == "dpo" and keys.loss_type else None)
    common.drop_dropout(out)
    if objective == "orpo":
        out.differences.append("ORPO's likelihood term covers the reply, and not the prompt")
    if objective == "kto":
        out.set(shuffle=False if "train_sampling_strategy" not in out.given else None)
        out.differences.append("KTO's KL term is taken over the whole step, not over one device's batch")


UNUSED = joined(
    base.UNUSED,
    {
        common.OWN_DATA_PATH: "dataset_num_proc dataset_batch_size padding_free pad_to_multiple_of pad_token "
        "padding_value eval_packing packing_strategy dataset_streaming streaming num_of_sequences chars_per_token",
        common.OWN_KERNELS: "attn_implementation",
        common.PLANNED: "activation_offloading gradient_checkpointing_use_reentrant",
        common.OWN_LAUNCH: "ignore_bias_buffers",
        common.EXACT_SCALES: "use_bnb_nested_quant bnb_4bit_quant_storage",
        "the reference's log-probabilities are always computed once and cached": "precompute_ref_*",
        "it belongs to a method that is off": "ref_model_mixup_alpha ref_model_sync_steps discopop_tau "
        "f_alpha_divergence_coef",
    },
)
ONLY = joined(
    base.ONLY,
    {
        OFF: "model_init_kwargs dataset_kwargs eos_token lora_target_parameters shuffle_dataset "
        "loss_weights ld_alpha use_weighting sync_ref_model reference_free generate_during_eval "
        "is_encoder_decoder max_prompt_length max_completion_length max_target_length",
        "true": "disable_dropout",
        "keep_start": "truncation_mode",
        "reverse_kl": "f_divergence_type",
        "causal_lm": "lora_task_type",
    },
)
TRL = Table(
    TrlKeys,
    derive_trl,
    base.RENAMED
    | same_names("lora_r lora_alpha lora_dropout lora_target_modules lora_modules_to_save use_rslora use_dora")
    | same_names("rpo_alpha router_aux_loss_coef")
    | {
        "model_name_or_path": "model",
        "model_revision": "revision",
        "torch_dtype": "dtype",
        "max_seq_length": "max_length",
        "dataset_train_split": "dataset_split",
        "dataset_config_name": "dataset_config",
        "test_split_size": "val_size",
        "chat_template_path": "chat_template",
    },
    UNUSED,
    ONLY,
)

HUMAN_ASSISTANT_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'system' %}{{ message.content }}"
    "{% elif message.role == 'user' %}{{ '\\n\\nHuman: ' + message.content + eos_token }}"
    "{% elif message.role == 'assistant' %}{{ '\\n\\nAssistant: ' + message.content + eos_token }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}{{ '\\n\\nAssistant: ' }}{% endif %}"
)


class ScriptKeys(base.TrainingKeys):
    dataset_path: str | None = None
    max_seq_length: int = option(512, "", ge=2)


def derive_script(keys: ScriptKeys, out: Translation) -> None:
    out.set(lora_r=16, lora_alpha=8, lora_dropout=0.05, chat_template=HUMAN_ASSISTANT_TEMPLATE, train_on="all")
    out.set(max_length=keys.max_seq_length)
    common.read_as_datasets_does(out)
    if "max_seq_len" in out.given:
        out.differences.append(f"max_seq_len {keys.max_seq_length} applies, though the script drops it and uses 512")
    base.derive_training(keys, out, keys.max_seq_length)
    common.set_quantization(out, 4, "nf4")
    out.differences.append("an example over the maximum length is cut, not continued in the next pack")
    if keys.dataset_path:
        out.set(dataset=[str(Path(keys.dataset_path, "train_dataset.json"))])
        if out.get("eval_strategy") != "no":
            out.set(eval_dataset=[str(Path(keys.dataset_path, "test_dataset.json"))])


RUN_FSDP_QLORA = Table(
    ScriptKeys,
    derive_script,
    base.RENAMED | {"model_id": "model", "max_seq_len": "max_seq_length"},
    base.UNUSED,
    base.ONLY,
    # The script loads its model in it.
    precision="bf16",
)
