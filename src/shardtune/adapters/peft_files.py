"""Reading PEFT's adapter files, and describing an adapter in their terms."""

import json
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from shardtune.adapters.names import (
    LORA_B,
    PREFIX,
    TOKEN_ROWS,
    adapted_module,
    is_lora,
    is_token_rows,
    logical_name,
    name_in_base,
    peft_key,
    split_key,
)
from shardtune.adapters.qwen1_names import adapter_from_original
from shardtune.adapters.tuning import Adapter, Tuning, has_suffix, module_path
from shardtune.base.matrices import find_matrices
from shardtune.base.source import ModelSource
from shardtune.checkpoints.manifest import is_checkpoint, read_checkpoint_weights
from shardtune.config.adapter_folder import adapter_folder
from shardtune.errors import UserError

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

# Ours alone. A checkpoint's config has them, and an adapter's does not.
PRIVATE_SETTINGS = ("vocab_size", "vocabulary_from")


def join_slabs(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Pass tensors through, and give the slabs of the embedding and the head, joined, at the end."""
    slabs: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        if logical_name(name) == name:
            yield name, tensor
        else:
            slabs[logical_name(name)][int(name.split(".")[-2])] = tensor
    for name in list(slabs):
        parts = slabs.pop(name)
        yield name, torch.cat([parts.pop(index) for index in sorted(parts)])


def peft_tensors(trained: Iterable[tuple[str, Tensor]], target_parameters: list[str]) -> dict[str, Tensor]:
    return {peft_key(name, target_parameters): tensor for name, tensor in join_slabs(trained)}


def peft_config(tuning: Tuning, source: ModelSource) -> dict[str, Any]:
    skeleton = source.skeleton()
    settings = {name: value for name, value in asdict(tuning).items() if name != "full"}
    saved = [path for path, _ in skeleton.named_modules() if has_suffix(path, tuning.modules_to_save)]
    matrices = find_matrices(skeleton)
    targets = [matrices.get(f"{path}.weight") for path in tuning.target_modules]
    return settings | {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.name,
        "revision": source.revision,
        "inference_mode": True,
        "bias": "none",
        "lora_alpha": int(tuning.lora_alpha) if tuning.lora_alpha % 1 == 0 else tuning.lora_alpha,
        "fan_in_fan_out": any(matrix and matrix.transposed for matrix in targets),
        "target_modules": _shortest_names(tuning.target_modules, skeleton, source),
        "target_parameters": tuning.target_parameters or None,
        "modules_to_save": _shortest_names(saved, skeleton, source) or None,
        "trainable_token_indices": tuning.trainable_token_indices or None,
        # PEFT refuses to load an adapter on experts whose config has dropout, which only training uses.
        "lora_dropout": 0.0 if tuning.target_parameters else tuning.lora_dropout,
    }


def _shortest_names(paths: list[str], skeleton: PreTrainedModel, source: ModelSource) -> list[str]:
    """Return `q_proj` where that means these modules and no others, and full paths otherwise."""
    names = sorted({path.rpartition(".")[2] for path in paths})
    # Short names would also match a vision tower's layers, and PEFT takes them to mean fused experts too.
    has_lookalikes = source.config.get_text_config() is not source.config or any(
        matrix.experts and has_suffix(name, names) for name, matrix in find_matrices(skeleton).items()
    )
    matched = {path for path, _ in skeleton.named_modules() if has_suffix(path, names)}
    return names if matched == set(paths) and not has_lookalikes else paths


def read_adapter(name: str | Path, source: ModelSource | None = None) -> Adapter:
    """Return the tensors and config of a PEFT adapter or of a checkpoint, under the names of the model that is trained.

    Without `source`, an adapter saved for a first-generation Qwen keeps that model's names.
    """
    folder = adapter_folder(name)
    try:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        if not isinstance(config, dict):
            raise ValueError(f"{CONFIG_FILE} is not a JSON object")
        if is_checkpoint(folder):
            tensors = peft_tensors(read_checkpoint_weights(folder).items(), config["target_parameters"] or [])
            if origin := config.get("vocabulary_from"):
                tensors = read_adapter(origin, source)[0] | tensors
            return tensors, config
        if (old := folder / "adapter_model.bin").is_file() and not (folder / WEIGHTS_FILE).is_file():
            tensors = torch.load(old, "cpu", weights_only=True)
        else:
            tensors = load_file(folder / WEIGHTS_FILE)
    except (OSError, ValueError, RuntimeError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
        raise UserError(
            f"adapter {name} cannot be read ({error}). It needs {CONFIG_FILE} and {WEIGHTS_FILE}."
        ) from None
    if not source:
        return tensors, config
    if source.is_qwen1:
        tensors, config = adapter_from_original(tensors, config)
    return _under_current_names(tensors, source.skeleton()), config


def _under_current_names(tensors: dict[str, Tensor], skeleton: PreTrainedModel) -> dict[str, Tensor]:
    """Rename modules that Transformers has since moved, as from Gemma 3's `language_model.model`, by its own rules."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [rule for rule in get_model_conversion_mapping(skeleton) if isinstance(rule, WeightRenaming)]
    modules = {path for path, _ in skeleton.named_modules()}

    def rename(key: str) -> str:
        path, rest = split_key(key)
        moved = rename_source_key(f"{path}.weight", renamings, [])[0].removesuffix(".weight")
        return PREFIX + moved + rest if path not in modules and moved in modules else key

    return {rename(key): tensor for key, tensor in tensors.items()}


def _adds_to_base(key: str) -> bool:
    return is_lora(key) or is_token_rows(key)


def whole_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors that replace the base's, by their names in the base."""
    # A trained copy comes last, and so wins over the frozen original.
    keys = sorted((key for key in tensors if not _adds_to_base(key)), key=len, reverse=True)
    return {name_in_base(key): tensors[key] for key in keys}


def vocabulary_paths(model: PreTrainedModel) -> list[str]:
    return [module_path(model, module) for module in (model.get_input_embeddings(), model.get_output_embeddings())]


def starting_values(
    model: PreTrainedModel, tuning: Tuning, tensors: Mapping[str, Tensor], adapter: str
) -> dict[str, Tensor]:
    """Return an adapter's tensors under our names. Every one must have a place, and every adapter of ours a value."""
    shapes: dict[str, list[int]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            shapes.setdefault(logical_name(name), [0, *parameter.shape[1:]])[0] += len(torch.atleast_1d(parameter))
    vocabulary = vocabulary_paths(model)
    values, unused = whole_tensors(tensors), {key for key in tensors if _adds_to_base(key)}
    for name, shape in shapes.items():
        if (key := peft_key(name, tuning.target_parameters)) in tensors:
            values[name] = tensors[key]
            unused.discard(key)
            found = list(torch.atleast_1d(tensors[key]).shape)
            # Tokens may have been added since.
            may_grow = name.rpartition(".")[0] in vocabulary and not is_lora(name)
            if found[1:] != shape[1:] or found[0] > shape[0] or (found[0] < shape[0] and not may_grow):
                raise UserError(f"adapter {adapter} is for another model: {key} has shape {found}, not {shape}.")
        elif not is_token_rows(name):
            raise UserError(f"adapter {adapter} lacks the tensor {key}.")
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head.slabs is embedding.slabs and f"{vocabulary[1]}.weight" in values:
        values.setdefault(f"{vocabulary[0]}.weight", values[f"{vocabulary[1]}.weight"])
    if head.token_rows is embedding.token_rows:
        unused.discard(peft_key(f"{vocabulary[1]}.{TOKEN_ROWS}", []))
    places = shapes.keys() | model.state_dict().keys() | {f"{path}.weight" for path in vocabulary}
    unused |= {PREFIX + name for name in values.keys() - places}
    # `all-linear` in PEFT also wraps a vision tower, which text leaves as it started.
    b_keys = [key for key in unused if key == peft_key(f"{adapted_module(key)}.{LORA_B}", [])]
    idle = {adapted_module(key) for key in b_keys if not tensors[key].any()}
    is_multimodal = model.config.get_text_config() is not model.config
    if misplaced := sorted(key for key in unused if not (is_multimodal and adapted_module(key) in idle)):
        raise UserError(f"adapter {adapter} is for another model: this one has no place for {misplaced[0]}.")
    return values
