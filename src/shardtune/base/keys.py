"""Which stored tensors make up each of a model's tensors, by Transformers' own conversion rules."""

import functools
from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from shardtune.errors import UserError
from shardtune.quant.lazy import LazyTensor, Stored

if TYPE_CHECKING:
    from transformers.core_model_loading import WeightConverter

# The stored keys that a converter takes, under each of its source patterns.
Inputs = dict[str, list[str]]


@dataclass(frozen=True)
class Origin:
    """A model's tensor is the elements of its parts, one part after another."""

    parts: list[Stored]
    keys: list[str]
    # Set unless the parts are the tensors of `keys`, whole and unchanged: all that is made from those tensors.
    converted_with: tuple[str, ...] = ()


def match_keys(model: PreTrainedModel, stored: dict[str, Stored]) -> dict[str, Origin]:
    """The origin of each tensor of the model that the checkpoint holds."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    targets = model.state_dict()
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    origins: dict[str, Origin] = {}
    to_convert: dict[str, Inputs] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, targets)
        if name not in targets and key in targets:
            name, pattern = key, None
        if name in targets and pattern is None:
            origins[name] = Origin([stored[key]], [key])
        elif name in targets:
            to_convert[name][pattern].append(key)
    for name, inputs in to_convert.items():
        converter = by_pattern[next(iter(inputs))]
        inputs = {pattern: inputs[pattern] for pattern in converter.source_patterns if pattern in inputs}
        try:
            origins |= _as_views(name, converter, inputs, stored, targets) or _computed(
                name, converter, inputs, stored, model
            )
        except (RuntimeError, ValueError, IndexError) as error:
            raise UserError(f"the stored tensors of {name} do not fit together ({error})") from None
    # As after `from_pretrained`: saving undoes the conversions that loading used.
    model._weight_conversions = [transform for transform in transforms if transform.was_used()]
    return origins


def _as_views(
    name: str, converter: "WeightConverter", inputs: Inputs, stored: dict[str, Stored], targets: dict[str, Tensor]
) -> dict[str, Origin] | None:
    """The conversions that only stack, split or transpose, which leave any run of rows readable by itself."""
    operations = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    keys = [key for group in inputs.values() for key in group]
    if operations == [("MergeModulelist", 0), ("Concatenate", 1)]:
        if len({len(group) for group in inputs.values()}) > 1:
            raise ValueError("an expert's tensor is missing")
        keys = [key for expert in zip(*inputs.values(), strict=True) for key in expert]
    elif operations in ([("Chunk", 0)], [("Split", 0)]) and len(converter.target_patterns) > 1:
        first, whole = converter.target_patterns[0], stored[keys[0]]
        names = tuple(name.replace(first, pattern) for pattern in converter.target_patterns)
        if not set(names) <= targets.keys():
            return None
        ends = torch.tensor([0] + [len(targets[name]) for name in names]).cumsum(0).tolist()
        if ends[-1] != whole.shape[0]:
            raise ValueError(f"{keys[0]} has {whole.shape[0]} rows, not {ends[-1]}")
        return {name: Origin([whole[ends[i] : ends[i + 1]]], keys, names) for i, name in enumerate(names)}
    elif operations == [("Transpose", None)] and isinstance(tensor := stored[keys[0]], LazyTensor):
        step = converter.operations[0]
        if not (step.check_dims and tensor.shape == targets[name].shape):
            return {name: Origin([tensor.transpose(step.dim0, step.dim1)], keys, (name,))}
    elif operations not in ([("MergeModulelist", 0)], [("Concatenate", 0)]):
        return None
    return {name: Origin([stored[key] for key in keys], keys)}


def _computed(
    name: str, converter: "WeightConverter", inputs: Inputs, stored: dict[str, Stored], model: PreTrainedModel
) -> dict[str, Origin]:
    """Any other conversion runs in Transformers, on whole tensors."""
    tensors = {key: stored[key] for group in inputs.values() for key in group}
    plain = {key: tensor for key, tensor in tensors.items() if isinstance(tensor, LazyTensor)}
    if len(plain) < len(tensors):
        raise UserError(f"{name} is rearranged while loading, which needs the model's 16-bit checkpoint")

    def convert(on_meta: bool = False) -> dict[str, Tensor]:
        fresh = deepcopy(converter)
        for pattern, keys in inputs.items():
            for key in keys:
                fresh.add_tensor(name, key, pattern, plain[key].meta if on_meta else plain[key].read())
        results = fresh.convert(name, model=model, config=model.config)
        return {target: value[0] if isinstance(value, list) else value for target, value in results.items()}

    def read(target: str) -> Tensor:
        return _latest(convert)[target]

    results = convert(on_meta=True)
    return {
        target: Origin([LazyTensor.computed(meta, functools.partial(read, target))], list(plain), tuple(results))
        for target, meta in results.items()
    }


@functools.lru_cache(maxsize=1)
def _latest(convert: Any) -> dict[str, Tensor]:
    """A tensor is read in many pieces, and should be converted once."""
    return convert()
