"""Every option, declared once. Flags, YAML keys, `--help` and the reference page derive from these classes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ByteSize, ConfigDict, Field, create_model

from shardtune.config.objective_traits import ObjectiveTraits

Switch = Literal["auto"] | bool

# Each is the name of its package, and of the folder that it may write in `output_dir`.
TRACKERS = ("tensorboard", "wandb")
# Each has its loss in the file of its name in `training/objectives/`.
OBJECTIVES = {
    "sft": ObjectiveTraits("replies", mean_over="tokens", dropout=True),
    "dpo": ObjectiveTraits("pairs", ("reference", "beta", "loss_type", "label_smoothing", "rpo_alpha")),
    "orpo": ObjectiveTraits("pairs", ("beta",)),
    "simpo": ObjectiveTraits("pairs", ("beta", "simpo_gamma", "label_smoothing")),
    "kto": ObjectiveTraits(
        "labelled", ("reference", "beta", "desirable_weight", "undesirable_weight"), crosses_examples=True
    ),
}


def option(default: Any, description: str, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


class _Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)


class ModelOptions(_Group):
    """Model"""

    model: str = option("", "A hub name or a local folder.")
    revision: str | None = option(None, "The hub branch, tag or commit of the model.")
    trust_remote_code: bool = option(False, "Run Python code from the model's repository.")
    quantization: Literal["none", "nf4", "fp4", "int8"] = option(
        "none", "Quantize the base while loading. `none` uses it as stored, which may be quantized already."
    )
    tune: Literal["lora", "full"] = option("lora", "Train adapters, or every weight.")
    adapter: str | None = option(
        None, "A run, checkpoint or PEFT adapter (`NAME@REVISION` on the hub) to start from. Its shape applies."
    )
    lora_r: int = option(16, "LoRA's rank, r: the inner size of each adapter.", ge=1)
    lora_alpha: float = option(32, "Adapters are scaled by alpha / r.", gt=0)
    lora_dropout: float = option(0.0, "Dropout on the adapters' input.", ge=0, lt=1)
    lora_target_modules: list[str] = option(
        ["all-linear"],
        "Modules that get adapters, by name or regular expression. `all-linear` leaves out the head and routers.",
    )
    lora_modules_to_save: list[str] = option([], "Modules trained whole, beside the adapters.")
    use_rslora: bool = option(False, "Scale adapters by alpha / sqrt(r).")
    use_dora: bool = option(False, "Train each output's magnitude apart from its direction (DoRA).")
    added_tokens: list[str] = option([], "Special tokens to add to the vocabulary. Their embeddings are trained.")


class DataOptions(_Group):
    """Data"""

    dataset: list[str] = option([], "Files, folders, globs, hub data sets or names from `dataset_info.json`.")
    dataset_weights: list[float] = option([], "Each data set's share of an epoch. Default: every row once.")
    dataset_dir: str | None = option(None, "The folder that holds LLaMA-Factory's `dataset_info.json`.")
    dataset_split: str = option("train", "The split of a hub or `save_to_disk` data set. `NAME:SPLIT` overrides it.")
    dataset_config: str | None = option(None, "The configuration (subset) of a hub data set.")
    eval_dataset: list[str] = option([], "Data sets to evaluate on, each reported by itself.")
    val_size: float = option(0, "Rows set aside for evaluation: a share below 1, or a count.", ge=0)
    max_samples: int | None = option(None, "Use only the first rows of each data set.", ge=1)
    encoding: str | None = option(None, "Of the data files. Default: UTF-8, or what a byte-order mark says.")
    text_unit: Literal["file", "line"] = option("file", "What one document of a text file is.")
    columns: dict[str, str] = option(
        {}, "Your columns, or patterns of them, as in `prompt={question}\\n{options},completion=Best Answer`."
    )
    other_columns: Literal["infer", "unused"] = option(
        "infer", "Find the role of columns such as options, a passage, reasoning or a label, or leave them unused."
    )
    chat_template: str | None = option(
        None, "A Jinja file, Jinja text, a built-in name, or `none` to join text as it is. Default: the model's own."
    )
    text_prompts: Literal["template", "raw"] = option(
        "template", "Whether a text prompt and completion go through the template. Conversations always do."
    )
    system_prompt: str | None = option(None, "A system turn for conversations that have none.")
    train_on: Literal["replies", "last_reply", "all", "completion"] = option(
        "replies", "The tokens to train. `completion` is TRL's rule: a row's completion if it has one, else all."
    )
    train_separators: bool = option(False, "Also train what follows a reply's end-of-turn token, such as a newline.")
    max_length: int | None = option(None, "The most tokens in an example. Default: the model's context.", ge=2)
    overlong: Literal["cut", "drop", "cut_turns"] = option(
        "cut", "An example over `max_length` loses its end, is dropped, or is cut turn by turn as in LLaMA-Factory."
    )
    shuffle: bool = option(True, "Shuffle each epoch. `false` keeps the file's order.")


class TrainingOptions(_Group):
    """Training"""

    objective: Literal[*OBJECTIVES] = option("sft", "What to optimize.")  # type: ignore[valid-type]
    beta: float = option(
        0.1, "DPO and KTO: the pull towards the reference. ORPO: the odds ratio's weight. SimPO: the scale.", gt=0
    )
    reference: str = option(
        "start", "DPO and KTO compare with: the model at the `start`, its `base`, or a named adapter or model."
    )
    loss_type: Literal["sigmoid", "ipo"] = option("sigmoid", "The DPO loss.")
    label_smoothing: float = option(0.0, "DPO and SimPO: the share of preferences assumed to be wrong.", ge=0, lt=0.5)
    rpo_alpha: float = option(0.0, "DPO: the weight of an SFT loss on the chosen replies, added to its own.", ge=0)
    simpo_gamma: float = option(0.5, "SimPO: the margin by which the chosen reply should win.", ge=0)
    desirable_weight: float = option(1.0, "KTO: the weight of desirable rows.", ge=0)
    undesirable_weight: float = option(1.0, "KTO: the weight of undesirable rows.", ge=0)
    router_aux_loss_coef: float | None = option(
        None,
        "The weight of the experts' load-balancing loss. Default: the model's if routers are trained, else 0.",
        ge=0,
    )
    batch_size: int | None = option(
        None, "Examples in one optimizer step, over all ranks. Gradient accumulation is automatic. Default: 8.", ge=1
    )
    batch_tokens: int | None = option(None, "Tokens in one optimizer step, instead of `batch_size`.", ge=1)
    num_train_epochs: float = option(3, "Passes over the data.", gt=0)
    max_steps: int | None = option(None, "Optimizer steps. Overrides `num_train_epochs`.", ge=1)
    learning_rate: float | None = option(
        None, "The peak rate. Default: 2e-4 for LoRA and 2e-5 for full tuning; a tenth of that for preferences.", ge=0
    )
    loraplus_lr_ratio: float = option(1.0, "The rate of the adapters' B matrices over the rest (LoRA+).", gt=0)
    lr_scheduler_type: Literal[
        "linear",
        "cosine",
        "cosine_with_restarts",
        "cosine_with_min_lr",
        "polynomial",
        "constant",
        "constant_with_warmup",
        "inverse_sqrt",
        "warmup_stable_decay",
        "epoch_decay",
    ] = option("linear", "A Transformers schedule, or `epoch_decay`, which multiplies the rate by `gamma` each epoch.")
    lr_scheduler_kwargs: dict[str, Annotated[int | float | str, Field(union_mode="left_to_right")]] = option(
        {}, "The schedule's arguments, as in `min_lr=1e-5`."
    )
    warmup_steps: float | None = option(
        None, "Warm-up steps, or below 1 a share of the run. Default: 3% of the run, rounded down.", ge=0
    )
    weight_decay: float = option(0.0, "AdamW's decay. Norms and biases have none.", ge=0)
    adam_beta1: float = option(0.9, "AdamW's first beta.", ge=0, lt=1)
    adam_beta2: float = option(0.999, "AdamW's second beta.", ge=0, lt=1)
    adam_epsilon: float = option(1e-8, "AdamW's epsilon.", gt=0)
    max_grad_norm: float = option(1.0, "Clip the gradient to this norm. 0 turns clipping off.", ge=0)
    seed: int = option(42, "Fixes the order of the data, the initial adapters and dropout.", ge=0)
    precision: Literal["auto", "bf16", "fp16", "fp32"] = option(
        "auto", "The arithmetic. `auto` takes the fastest that the hardware and the model can run."
    )
    matmul: Literal["default", "int8", "fp8"] = option(
        "default", "Multiply by the frozen base in 8 bits: faster, and changes the result slightly."
    )

    @property
    def objective_traits(self) -> ObjectiveTraits:
        return OBJECTIVES[self.objective]


class HardwareOptions(_Group):
    """Hardware (these change speed and memory, never the result)"""

    nproc: int | None = option(None, "Processes (ranks) to start here. Default: every visible GPU, else 1.", ge=1)
    layout: Literal["auto", "replicate", "shard", "hybrid"] = option(
        "auto", "A copy of the base on each rank, one copy over all ranks, or one copy on each node."
    )
    offload: Switch = option("auto", "Keep weights in host memory until they are used.")
    recompute: Switch = option("auto", "Gradient checkpointing: recompute activations in the backward pass.")
    pack_tokens: int | None = option(None, "Tokens in one forward pass on one rank. Default: planned.", ge=1)
    share_prefixes: bool = option(True, "Compute tokens that start several examples once, where that is exact.")
    compile: Switch = option("auto", "Compile the element-wise kernels. `auto` does when the run is long enough.")
    gpu_memory: ByteSize | None = option(None, "The memory of one GPU, as in `24GiB`. Default: what is free.")
    host_memory: ByteSize | None = option(None, "The memory of one node. Default: what is free.")
    stall_timeout: float = option(300, "Seconds that ranks may wait for one that shows no progress.", ge=1)
    gpus: int | None = option(None, "`plan`: GPUs in each node of the machine described.", ge=1)
    nodes: int | None = option(None, "`plan`: nodes in the cluster described.", ge=1)
    gpu_type: str | None = option(None, "`plan`: the GPU described, as in `A100-80GB`.")


class OutputOptions(_Group):
    """Output"""

    output_dir: str = option("out", "Where the adapter, metrics and checkpoints go.")
    overwrite_output_dir: bool = option(False, "Replace a different or finished run in `output_dir`.")
    resume_from_checkpoint: str | None = option(None, "The checkpoint to resume. Default: the newest whole one.")
    save_strategy: Literal["time", "steps", "epoch", "no"] | None = option(
        None, "When to checkpoint. Default: every 15 minutes, and every `save_steps` if given."
    )
    save_steps: float | None = option(None, "Steps between checkpoints, or below 1 a share of the run.", gt=0)
    save_total_limit: int = option(2, "Checkpoints to keep, beside the best. 0 keeps all.", ge=0)
    eval_strategy: Literal["steps", "epoch", "no"] | None = option(
        None, "When to evaluate. Default: every `eval_steps` if given, else each epoch."
    )
    eval_steps: float | None = option(None, "Steps between evaluations, or below 1 a share of the run.", gt=0)
    load_best_model_at_end: bool = option(False, "Save the weights with the lowest evaluation loss.")
    early_stopping_patience: int | None = option(None, "Stop after this many evaluations without a gain.", ge=1)
    report_to: list[Literal[*TRACKERS, "none"]] = option([], "Where else to send the metrics.")  # type: ignore[valid-type]
    run_name: str | None = option(None, "The run's name in Weights & Biases.")


class Options(OutputOptions, HardwareOptions, TrainingOptions, DataOptions, ModelOptions):
    """The options of one run."""

    def resolved(self) -> Self:
        """Refuse contradictions, and fill in the defaults that depend on other options."""
        from shardtune.config.resolve import resolve

        return self.model_copy(update=resolve(self))

    def settled(self, **values: Any) -> Self:
        """Return a copy with values that only the model, the data or the machine can tell, such as `precision`."""
        return self.model_copy(update=values)


# Built by a call because `from` is a keyword. These are translated away, so a run does not have them.
_SOURCES: dict[str, Any] = {
    "from": (
        Literal["trl", "llama-factory", "llama-recipes", "axolotl", "run-fsdp-qlora"] | None,
        option(None, "Read the flags and YAML as that trainer does, with its defaults. Our own options still work."),
    ),
    "accelerate_config": (str | None, option(None, "An accelerate YAML file: ranks, layout, offload and precision.")),
}
SourceOptions = create_model("SourceOptions", __base__=_Group, __doc__="Other trainers", **_SOURCES)

RUN_GROUPS = (ModelOptions, DataOptions, TrainingOptions, HardwareOptions, OutputOptions, SourceOptions)
