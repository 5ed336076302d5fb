"""From a Transformers model on the meta device to the model that trains. Nothing is allocated here."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shardtune.adapters.lora import Lora
from shardtune.adapters.tuning import Tuning, adaptable, is_plain_linear, module_path
from shardtune.base.matrices import Matrix, find_matrices
from shardtune.base.skeleton import meta_parameter
from shardtune.base.source import ModelSource
from shardtune.kernels.settings import EAGER, KernelSettings
from shardtune.layers.embedding import Embedding
from shardtune.layers.experts import ExpertProjection, has_swapped_factors, use_projections
from shardtune.layers.frozen import Frozen
from shardtune.layers.head import Head
from shardtune.layers.linear import FrozenLinear, TrainedLinear
from shardtune.layers.overrides import overriding
from shardtune.layers.vocabulary import cut_into_slabs
from shardtune.model.fusion import fuse_modules, is_fused
from shardtune.quant.weight import WeightFormat

Formats = Callable[[Matrix], WeightFormat]


def build_model(
    source: ModelSource, tuning: Tuning, dtype: torch.dtype, formats: Formats, settings: KernelSettings = EAGER
) -> PreTrainedModel:
    """Return the model on the meta device, with our layers and their adapters in place of its own.

    `formats` says how each matrix is stored: from the checkpoint's headers, or for a plan from its config.
    """

    def held_format(matrix: Matrix) -> WeightFormat:
        if tuning.vocabulary_from and matrix.role == "head":
            return WeightFormat(matrix.columns, dtype)
        format = formats(matrix)
        is_wider_than_used = format.bits is None and format.dtype.itemsize >= dtype.itemsize
        return replace(format, dtype=dtype) if is_wider_than_used else format

    model = source.skeleton(dtype)
    targets = {name: matrix for name, matrix in adaptable(model).items() if matrix and name in tuning.target_parameters}
    matrices = find_matrices(model) | targets
    _keep_ranks_in_step(model)
    wide = _kept_in_fp32(model)
    _choose_trained_parameters(model, tuning, wide)
    _replace_vocabulary(model, tuning, dtype, held_format, settings)
    holders = set()
    for matrix in matrices.values():
        path = matrix.name.rpartition(".")[0]
        if matrix.role == "head":
            continue
        if is_plain_linear(model.get_submodule(path)):
            _replace_linear(model, matrix, tuning, dtype, held_format, settings)
        elif not tuning.trains_whole(path) and (matrix.role != "router" or matrix.name in targets):
            _replace_parameter(model, matrix, tuning, held_format, settings)
            holders.add(path)
    for path in holders:
        use_projections(model, path)
    fuse_modules(model, settings)
    if dtype != torch.float32 and tuning.full:
        _widen_after_gathering(model, wide)
    elif dtype != torch.float32:
        _run_saved_modules_in_fp32(model, dtype)
    # Transformers' own fused attention leaves soft-capping out.
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    model.config._attn_implementation = "sdpa" if model._supports_sdpa and not capped else "eager"
    return model.train()


def _keep_ranks_in_step(model: PreTrainedModel) -> None:
    """Make every rank gather the same layers, and reduce the gradients of the same parameters."""
    for module in model.modules():
        if getattr(module, "layerdrop", 0):
            module.layerdrop = 0.0
        if isinstance(getattr(module, "experts", None), nn.ModuleList | nn.ModuleDict):
            module.register_forward_hook(_give_every_expert_a_gradient)


def _give_every_expert_a_gradient(block: Any, _: Any, output: Any) -> Any:
    first, *rest = output if isinstance(output, tuple) else (output,)
    corners = [parameter.flatten()[0] for parameter in block.experts.parameters() if parameter.requires_grad]
    if corners:
        first = first + (torch.stack(corners).sum() * 0).to(first.dtype)
    return (first, *rest) if isinstance(output, tuple) else first


def _kept_in_fp32(model: PreTrainedModel) -> set[str]:
    """Return the names of the tensors that 16 bits would spoil, such as the bias that picks DeepSeek's experts."""
    parts = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return {
        name
        for name, tensor in chain(model.named_parameters(remove_duplicate=False), model.named_buffers())
        if tensor.dtype == torch.float32 or (tensor.is_floating_point() and any(part in name for part in parts))
    }


def _choose_trained_parameters(model: PreTrainedModel, tuning: Tuning, wide: set[str]) -> None:
    """Set each parameter's `requires_grad` and dtype. Trained ones are fp32, as are the `wide` tensors."""
    replacements: dict[int, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        path, _, attribute = name.rpartition(".")
        # Some families hold that bias as a parameter, which has no gradient.
        is_fixed = tuning.full and parameter.ndim == 1 and not parameter.requires_grad
        trained = tuning.trains_whole(path) and parameter.is_floating_point() and not is_fixed
        dtype = torch.float32 if trained or name in wide else parameter.dtype
        replacement = meta_parameter(*parameter.shape, dtype=dtype, trained=trained)
        # As in PEFT, training one of two tied modules unties them.
        if tuning.full or tuning.ensure_weight_tying or not trained:
            replacement = replacements.setdefault(id(parameter), replacement)
        setattr(model.get_submodule(path), attribute, replacement)
    for name, buffer in list(model.named_buffers()):
        if name in wide:
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, buffer.float())


def _replace_vocabulary(
    model: PreTrainedModel, tuning: Tuning, dtype: torch.dtype, formats: Formats, settings: KernelSettings
) -> None:
    old_embedding, old_head = model.get_input_embeddings(), model.get_output_embeddings()
    paths = module_path(model, old_embedding), module_path(model, old_head)

    def slabs(path: str, weight: Tensor) -> nn.ModuleList:
        matrix = Matrix(f"{path}.weight", weight.shape[0], weight.shape[1], role="head")
        return cut_into_slabs(
            matrix, None if weight.requires_grad else formats(matrix), tuning.vocab_size or len(weight)
        )

    tied = old_head.weight is old_embedding.weight
    embedding = Embedding(old_embedding, slabs(paths[0], old_embedding.weight), dtype, settings)
    bias = old_head.bias
    if tuning.vocab_size:
        model.config.get_text_config().vocab_size = model.vocab_size = tuning.vocab_size
        if bias is not None:
            bias = meta_parameter(tuning.vocab_size, dtype=bias.dtype, trained=bias.requires_grad)
    head = Head(embedding.slabs if tied else slabs(paths[1], old_head.weight), bias, dtype, settings)
    if paths[0] in tuning.target_modules:
        embedding.lora = Lora(embedding, tuning, paths[0], embedding.tokens, embedding.width, is_embedding=True)
    if paths[1] in tuning.target_modules:
        head.lora = Lora(head, tuning, paths[1], head.width, head.tokens)
    modules: list[Embedding | Head] = [embedding, head]
    for path, module in zip(paths, modules, strict=True):
        ids = tuning.trainable_token_indices.get(path)
        if module is head and tied and embedding.token_rows is not None and ids in (None, embedding.token_list):
            head.train_tokens(embedding.token_list, embedding.token_rows)
        elif ids:
            module.train_tokens(ids)
        model.set_submodule(path, module)


def _replace_linear(
    model: PreTrainedModel,
    matrix: Matrix,
    tuning: Tuning,
    dtype: torch.dtype,
    formats: Formats,
    settings: KernelSettings,
) -> None:
    path = matrix.name.removesuffix(".weight")
    original = model.get_submodule(path)
    weight, bias = original.weight, original.bias
    if matrix.role == "router" and path not in tuning.target_modules:
        return
    if weight.requires_grad:
        model.set_submodule(path, TrainedLinear(matrix, weight, bias, dtype))
        return
    layer = FrozenLinear(Frozen(matrix, formats(matrix)), bias, dtype, settings)
    if path in tuning.target_modules:
        layer.lora = Lora(layer, tuning, path, layer.in_features, layer.out_features)
    model.set_submodule(path, layer)


def _replace_parameter(
    model: PreTrainedModel, matrix: Matrix, tuning: Tuning, formats: Formats, settings: KernelSettings
) -> None:
    """Replace a matrix that its module multiplies by itself, such as fused experts or a router."""
    path, _, attribute = matrix.name.rpartition(".")
    holder = model.get_submodule(path)
    # A router may be kept in fp32.
    dtype, is_swapped = getattr(holder, attribute).dtype, has_swapped_factors(matrix, holder)
    projection = ExpertProjection(Frozen(matrix, formats(matrix)), dtype, is_swapped, settings)
    if matrix.name in tuning.target_parameters:
        inputs, outputs = projection.in_features, projection.out_features
        if is_swapped:
            inputs, outputs = outputs, inputs
        projection.lora = Lora(projection, tuning, matrix.name, inputs, outputs, projection.experts)
    delattr(holder, attribute)
    setattr(holder, attribute, projection)


def _widen_after_gathering(model: PreTrainedModel, wide: set[str]) -> None:
    """Cast the `wide` parameters back to fp32 for each call, since full tuning gathers them all in 16 bits."""

    def run(module: nn.Module, forward: Callable[..., Any], names: list[str], *args: Any, **kwargs: Any) -> Any:
        with overriding(module, **{name: getattr(module, name).float() for name in names}):
            return forward(*args, **kwargs)

    for path, module in model.named_modules():
        names = [name for name, _ in module.named_parameters(recurse=False) if f"{path}.{name}" in wide]
        # The caller of a linear layer may follow the dtype of its weight.
        if names and not _is_ours(module) and not isinstance(module, nn.Linear):
            module.forward = partial(run, module, module.forward, names)


def _is_ours(module: nn.Module) -> bool:
    return type(module).__module__.startswith("shardtune.") or is_fused(module)


def _run_saved_modules_in_fp32(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Run in fp32 each module that is trained beside a 16-bit base. Our own cast their parameters instead."""
    from torch.utils._pytree import tree_map_only

    def cast(values: object, dtype: torch.dtype) -> object:
        return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, values)

    for module in model.modules():
        if not _is_ours(module) and any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
            module.register_forward_pre_hook(lambda _, inputs: cast(inputs, torch.float32))
            module.register_forward_hook(lambda _, inputs, output: cast(output, dtype))


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """Return the number of all parameters, adapters included, and of the trained ones."""
    bases = [module for module in model.modules() if isinstance(module, Frozen)]
    carriers = {parameter for base in bases for parameter in base.parameters()}
    others = [parameter for parameter in model.parameters() if parameter not in carriers]
    total = sum(base.rows * base.format.columns for base in bases) + sum(parameter.numel() for parameter in others)
    return total, sum(parameter.numel() for parameter in others if parameter.requires_grad)
