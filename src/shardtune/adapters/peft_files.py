"""PEFT's adapter files, and the names that our trained parameters have in them."""

import json
import pickle
import re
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
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from shardtune.adapters.names import logical_name
from shardtune.adapters.qwen1_names import adapter_from_original
from shardtune.adapters.tuning import PREFIX, Adapter, Tuning, has_suffix, module_path
from shardtune.base.matrices import find_matrices
from shardtune.base.source import ModelSource
from shardtune.checkpoints.manifest import is_checkpoint, read_checkpoint_weights
from shardtune.config.adapter_folder import adapter_folder
from shardtune.errors import UserError

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_SUFFIXES = {
    "lora_A": "lora_A.weight",
    "lora_B": "lora_B.weight",
    "token_rows": "token_adapter.trainable_tokens_delta",
}

# Ours alone. A checkpoint's config has them, and an adapter's does not.
PRIVATE_SETTINGS = ("vocab_size", "vocabulary_from")
# What PEFT's wrappers add to the name of a module's own weight or bias.
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|original_module|modules_to_save)(?=\.)")

_AFTER_THE_MODULE = re.compile(r"(?=\.(?:lora_|token_adapter|base_layer|modules_to_save|weight$|bias$)|$)")


def peft_key(name: str, target_parameters: list[str]) -> str:
    """The key in the adapter file for one of our trained parameters."""
    path, _, attribute = logical_name(name).rpartition(".")
    if path in target_parameters:
        # PEFT wraps a module once for each of its adapted parameters, the first innermost.
        holder = path.rpartition(".")[0]
        siblings = [target for target in target_parameters if target.rpartition(".")[0] == holder]
        path = holder + ".base_layer" * (len(siblings) - 1 - siblings.index(path))
    return f"{PREFIX}{path}.{_SUFFIXES.get(attribute, attribute)}"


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
    """`q_proj` where that means these modules and no others, and full paths otherwise."""
    names = sorted({path.rpartition(".")[2] for path in paths})
    # Short names would also match a vision tower's layers, and PEFT takes them to mean fused experts too.
    has_lookalikes = source.config.get_text_config() is not source.config or any(
        matrix.experts and has_suffix(name, names) for name, matrix in find_matrices(skeleton).items()
    )
    matched = {path for path, _ in skeleton.named_modules() if has_suffix(path, names)}
    return names if matched == set(paths) and not has_lookalikes else paths


def read_adapter(name: str | Path, source: ModelSource | None = None) -> Adapter:
    """The tensors and config of a PEFT adapter or of a checkpoint, under the names of the model that is trained.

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
    renamings = [rule for rule in get_model_conversion_mapping(skeleton) if isinstance(rule, WeightRenaming)]
    modules = {path for path, _ in skeleton.named_modules()}

    def rename(key: str) -> str:
        path, rest = _AFTER_THE_MODULE.split(key, maxsplit=1)
        path = path.removeprefix(PREFIX)
        moved = rename_source_key(f"{path}.weight", renamings, [])[0].removesuffix(".weight")
        return PREFIX + moved + rest if path not in modules and moved in modules else key

    return {rename(key): tensor for key, tensor in tensors.items()}


def whole_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that replace the base's, by their names in the base."""
    # A trained copy comes last, and so wins over the frozen original.
    keys = sorted((key for key in tensors if not re.search(r"\.lora_|tokens_delta", key)), key=len, reverse=True)
    return {_WRAPPERS.sub("", key).removeprefix(PREFIX): tensors[key] for key in keys}


def vocabulary_paths(model: PreTrainedModel) -> list[str]:
    return [module_path(model, module) for module in (model.get_input_embeddings(), model.get_output_embeddings())]


def starting_values(
    model: PreTrainedModel, tuning: Tuning, tensors: Mapping[str, Tensor], adapter: str
) -> dict[str, Tensor]:
    """An adapter's tensors under our names. Every one must have a place, and every adapter of ours a value."""
    shapes: dict[str, list[int]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            shapes.setdefault(logical_name(name), [0, *parameter.shape[1:]])[0] += len(torch.atleast_1d(parameter))
    vocabulary = vocabulary_paths(model)
    values, unused = whole_tensors(tensors), {key for key in tensors if re.search(r"\.lora_|tokens_delta", key)}
    for name, shape in shapes.items():
        if (key := peft_key(name, tuning.target_parameters)) in tensors:
            values[name] = tensors[key]
            unused.discard(key)
            found = list(torch.atleast_1d(tensors[key]).shape)
            # Tokens may have been added since.
            may_grow = name.rpartition(".")[0] in vocabulary and ".lora_" not in name
            if found[1:] != shape[1:] or found[0] > shape[0] or (found[0] < shape[0] and not may_grow):
                raise UserError(f"adapter {adapter} is for another model: {key} has shape {found}, not {shape}.")
        elif not name.endswith(".token_rows"):
            raise UserError(f"adapter {adapter} lacks the tensor {key}.")
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head.slabs is embedding.slabs and f"{vocabulary[1]}.weight" in values:
        values.setdefault(f"{vocabulary[0]}.weight", values[f"{vocabulary[1]}.weight"])
    if head.token_rows is embedding.token_rows:
        unused.discard(peft_key(f"{vocabulary[1]}.token_rows", []))
    places = shapes.keys() | model.state_dict().keys() | {f"{path}.weight" for path in vocabulary}
    unused |= {PREFIX + name for name in values.keys() - places}
    # `all-linear` in PEFT also wraps a vision tower, which text leaves as it started.
    idle = {key.partition(".lora_")[0] for key in unused if ".lora_B" in key and not tensors[key].any()}
    is_multimodal = model.config.get_text_config() is not model.config
    if misplaced := sorted(key for key in unused if not (is_multimodal and key.partition(".lora_")[0] in idle)):
        raise UserError(f"adapter {adapter} is for another model: this one has no place for {misplaced[0]}.")
    return values
