"""A Transformers model without its weights."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from shardtune.errors import UserError


def auto_class(config: PreTrainedConfig) -> Any:
    """Return the class that users load this model with."""
    if not getattr(config, "is_encoder_decoder", False):
        for candidate in (AutoModelForCausalLM, AutoModelForImageTextToText):
            if type(config) in candidate._model_mapping:
                return candidate
    raise UserError(f"{config.model_type} is not a causal language model")


def build_skeleton(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    from transformers.initialization import no_init_weights

    with torch.device("meta"), no_init_weights():
        model = auto_class(config).from_config(deepcopy(config), dtype=dtype, attn_implementation="eager")
    model.tie_weights()
    if model.config.get_text_config() is not model.config:
        _remove_towers(model)
    _fill_buffers(model, model)
    return model


def build_remote_skeleton(config: PreTrainedConfig, dtype: torch.dtype, revision: str | None) -> PreTrainedModel:
    """Return the model of a repository's own code, with its parameters on the meta device.

    That code computes its buffers only in its constructors, so those run on the CPU.
    """
    from transformers.dynamic_module_utils import get_class_from_dynamic_module
    from transformers.initialization import no_init_weights

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    reference = config.auto_map["AutoModelForCausalLM"]
    model_class = get_class_from_dynamic_module(reference, config.name_or_path, revision=revision)
    with register_module_parameter_registration_hook(to_meta), no_init_weights():  # type: ignore[arg-type]
        model = model_class._from_config(deepcopy(config), dtype=dtype, attn_implementation="eager")
    model.tie_weights()
    return model


def _remove_towers(model: PreTrainedModel) -> None:
    """Drop what stands beside the language model and its head."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    parent = model
    while parent is not decoder:
        children = dict(parent.named_children())
        for name, child in children.items():
            # Gemma 3n looks up some of its token ids in an `embedding` of each modality.
            is_needed = {decoder, head} & set(child.modules()) or hasattr(child, "embedding")
            if list(child.parameters()) and not is_needed:
                setattr(parent, name, None)
        parent = next(child for child in children.values() if decoder in child.modules())


def _fill_buffers(module: nn.Module, owner: PreTrainedModel) -> None:
    """Compute the buffers that no checkpoint holds, as `from_pretrained` does."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    for child in module.children():
        _fill_buffers(child, owner)
    names = [name for name in module._non_persistent_buffers_set if module._buffers.get(name) is not None]
    for name in names:
        module._buffers[name] = torch.zeros_like(getattr(module, name), device="cpu")
    # Some families fill a buffer from the initializer of a module above it.
    if any(not buffer.is_meta for buffer in module.buffers()):
        owner._init_weights(module)


def meta_parameter(*shape: int, dtype: torch.dtype = torch.float32, trained: bool = True) -> nn.Parameter:
    """Return a parameter that has no memory yet."""
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=trained)
