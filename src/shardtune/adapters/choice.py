"""What a run trains, from its options and the adapter that it starts from. No weight of the base is read."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedModel

from shardtune.adapters.names import PREFIX
from shardtune.adapters.peft_files import (
    CONFIG_FILE,
    join_slabs,
    read_adapter,
    vocabulary_paths,
    whole_tensors,
)
from shardtune.adapters.tuning import Tuning
from shardtune.base.families import check_family, check_vocabulary
from shardtune.base.source import ModelSource
from shardtune.checkpoints.manifest import is_checkpoint, read_checkpoint_weights
from shardtune.config.adapter_folder import adapter_folder
from shardtune.config.options import ModelOptions
from shardtune.config.resolve import ADAPTER_SHAPE
from shardtune.errors import UserError

_MODULE_OPTIONS = ("lora_target_modules", "lora_modules_to_save")


def choose_tuning(options: ModelOptions, source: ModelSource) -> tuple[Tuning, Mapping[str, Tensor]]:
    """Return the tuning, and the tensors of `adapter`."""
    check_family(source.config)
    skeleton = source.skeleton()
    check_vocabulary(skeleton)
    given = options.model_fields_set
    options = options.model_copy(update={name: source.module_names(getattr(options, name)) for name in _MODULE_OPTIONS})
    if options.adapter:
        tuning, tensors = _from_adapter(options.adapter, options, source, skeleton)
        if not tuning.full:
            _check_options_agree(options, given, tuning, skeleton)
    else:
        tuning, tensors = Tuning.from_options(options, skeleton), {}
    if tuning.use_dora and set(vocabulary_paths(skeleton)) & set(tuning.target_modules):
        raise UserError("use_dora cannot adapt the embedding or the head. Move them to lora_modules_to_save.")
    if tuning.use_dora and tuning.target_parameters:
        raise UserError(
            f"PEFT cannot load DoRA on experts or routers, such as {tuning.target_parameters[0]}. "
            "Leave use_dora out, or name only the attention layers in lora_target_modules."
        )
    return tuning, tensors


def _from_adapter(
    adapter: str, options: ModelOptions, source: ModelSource, skeleton: PreTrainedModel
) -> tuple[Tuning, dict[str, Tensor]]:
    folder = adapter_folder(adapter)
    if is_checkpoint(folder) and not (folder / CONFIG_FILE).exists():
        if options.tune != "full":
            raise UserError(f"adapter {adapter} is a checkpoint of full tuning. Add --tune full.")
        tensors = {PREFIX + name: tensor for name, tensor in join_slabs(read_checkpoint_weights(folder).items())}
        tuning = Tuning(full=True)
    elif options.tune == "full":
        raise UserError("tune full cannot start from a LoRA adapter. Merge it with `shardtune export`, and tune that.")
    else:
        tensors, config = read_adapter(folder, source)
        tuning = replace(Tuning.from_peft(config, tensors, skeleton), lora_dropout=options.lora_dropout)

    embedding, paths = skeleton.get_input_embeddings().weight, vocabulary_paths(skeleton)
    whole, (rows, width) = whole_tensors(tensors), embedding.shape
    stays_tied = tuning.ensure_weight_tying and embedding is skeleton.get_output_embeddings().weight
    for path in paths:
        if (weight := whole.get(f"{path}.weight")) is None:
            continue
        if weight.shape[1:] != (width,):
            raise UserError(f"adapter {adapter} is for another model: its {path} has shape {list(weight.shape)}.")
        # PEFT saves the frozen embedding and head when it has adapted or resized them, and loads them over the base's.
        if not tuning.trains_whole(paths[0] if stays_tied else path):
            tuning = replace(tuning, vocabulary_from=tuning.vocabulary_from or adapter)
        if len(weight) != rows:
            tuning = replace(tuning, vocab_size=tuning.vocab_size or len(weight))
    return tuning, tensors


def _check_options_agree(options: ModelOptions, given: set[str], tuning: Tuning, skeleton: PreTrainedModel) -> None:
    """Refuse an option that contradicts the adapter.

    The adapter's shape applies, so an option that asks for another would be ignored.
    """
    agrees = {name: getattr(options, name) == getattr(tuning, key) for name, key in ADAPTER_SHAPE.items()}
    paths = [path for path, _ in skeleton.named_modules()]
    asked_whole = replace(tuning, modules_to_save=options.lora_modules_to_save)
    agrees["lora_modules_to_save"] = all(asked_whole.trains_whole(path) == tuning.trains_whole(path) for path in paths)
    if "lora_target_modules" in given:
        asked = Tuning.from_options(options.model_copy(update={"lora_modules_to_save": []}), skeleton)
        targets = {path for path in (*asked.target_modules, *asked.target_parameters) if not tuning.trains_whole(path)}
        agrees["lora_target_modules"] = targets == {*tuning.target_modules, *tuning.target_parameters}
    for name, is_same in agrees.items():
        if name in given and not is_same:
            raise UserError(
                f"{name} is {getattr(options, name)}, but the adapter {options.adapter} has another, which applies. "
                f"Remove {name}, or start without the adapter."
            )
