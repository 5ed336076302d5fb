"""Which stored tensors make up each of a model's tensors, by Transformers' own conversion rules."""

import functools
import re
from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from shardtune.errors import UserError
from shardtune.quant.importers.module_names import spellings
from shardtune.quant.lazy import LazyMatrix, LazyTensor, Stored

if TYPE_CHECKING:
    from transformers.core_model_loading import WeightConverter

# The stored keys that a converter takes, under each of its source patterns.
Inputs = dict[str, list[str]]
# Quantizers know only linear layers, so they store fused experts one by one. The second spelling is Unsloth's.
_ONE_EXPERT = (
    re.compile(r"(?P<holder>.*)\.(?P<expert>\d+)\.(?P<part>gate|up|gate_up|down)_proj\.(?P<kind>weight|bias)"),
    re.compile(r"(?P<holder>.*)\.(?P<part>gate_up|down)_projs\.(?P<expert>\d+)\.(?P<kind>weight|bias)"),
)


@dataclass(frozen=True)
class Origin:
    """A model's tensor is the elements of its parts, one part after another."""

    parts: list[Stored]
    keys: list[str]
    # Set unless the parts are the tensors of `keys`, whole and unchanged: all that is made from those tensors.
    converted_with: tuple[str, ...] = ()
    # The parts are linear layers' weights, [outputs, inputs], however the module holds the tensor.
    is_by_output: bool = False


def match_keys(model: PreTrainedModel, stored: dict[str, Stored]) -> dict[str, Origin]:
    """Return the origin of each tensor of the model that the checkpoint holds."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    targets = model.state_dict()
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    origins: dict[str, Origin] = {}
    to_convert: dict[str, Inputs] = defaultdict(lambda: defaultdict(list))
    unplaced = []

    def rename(key: str) -> tuple[str, str | None]:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, targets)
        return (key, None) if name not in targets and key in targets else (name, pattern)

    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename(key)
        if name not in targets:
            unplaced.append(key)
        elif pattern is None:
            origins[name] = Origin([stored[key]], [key])
        else:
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
    for usual_key, keys in _under_usual_keys(unplaced).items():
        name, _ = rename(usual_key)
        if name in targets and name not in origins:
            holder = model.get_submodule(name.rpartition(".")[0])
            if ".gate_proj." in keys[0] and not getattr(holder, "is_concatenated", True):
                raise UserError(f"{name} takes its gate and up rows in turn, and the files hold them apart ({keys[0]})")
            parts = [stored[key] for key in keys]
            origins[name] = Origin(parts, keys, (name,), is_by_output=targets[name].ndim == 3)
    # As after `from_pretrained`: saving undoes the conversions that loading used.
    model._weight_conversions = [transform for transform in transforms if transform.was_used()]
    return origins


def _under_usual_keys(keys: list[str]) -> dict[str, list[str]]:
    """Return the keys of layouts that quantizers invent, in order, under the key that the 16-bit checkpoint has."""
    found: dict[str, list[tuple[tuple[int, bool], str]]] = defaultdict(list)
    for key in keys:
        if match := next(filter(None, (pattern.fullmatch(key) for pattern in _ONE_EXPERT)), None):
            fused = "down_proj" if match["part"] == "down" else "gate_up_proj"
            usual_key = f"{match['holder']}.{fused}" + ("_bias" if match["kind"] == "bias" else "")
            found[usual_key].append(((int(match["expert"]), match["part"] == "up"), key))
        elif ".router.linear." in key:
            found[key.replace(".router.linear.", ".router.")].append(((0, False), key))
    return {usual_key: [key for _, key in sorted(places)] for usual_key, places in found.items()}


class StoredNames:
    """Tells what a checkpoint, and so its `quantization_config`, may call one of a model's matrices."""

    def __init__(self, model: PreTrainedModel) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        undoing = [step.reverse_transform() for step in get_model_conversion_mapping(model, add_legacy=False)[::-1]]
        # Loading converts after it renames, so undoing it converts first.
        self._undoing = sorted(undoing, key=lambda step: not isinstance(step, WeightConverter))

    def __call__(self, name: str, is_experts: bool) -> list[str]:
        """Return the module names for the parameter `name`, its own first. Fused experts also get their first's."""
        key = name
        for step in self._undoing:
            key, _ = step.rename_source_key(key)
        keys = [name, key.replace("*", "0")]
        if is_experts:
            holder, _, attribute = name.rpartition(".")
            keys.append(f"{holder}.0.{attribute.replace('gate_up', 'up')}")
        return list(dict.fromkeys(each for key in keys for each in spellings(key.removesuffix(".weight"))))


def _as_views(
    name: str, converter: "WeightConverter", inputs: Inputs, stored: dict[str, Stored], targets: dict[str, Tensor]
) -> dict[str, Origin] | None:
    """Return the conversions that only stack, split or transpose, which leave any run of rows readable by itself."""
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
    elif operations == [("Concatenate", 1)] and targets[name].ndim == 3:
        # A stack of all gates, and one of all up projections.
        experts = len(targets[name])
        parts = [_one_expert(stored[key], expert, experts) for expert in range(experts) for key in keys]
        return {name: Origin(parts, keys, (name,))}
    elif operations == [("Transpose", None)]:
        step, tensor = converter.operations[0], stored[keys[0]]
        shape = tensor.stacked_shape if isinstance(tensor, LazyMatrix) else tensor.shape
        if isinstance(tensor, LazyMatrix) and targets[name].ndim < 3:
            return None
        if not (step.check_dims and shape == targets[name].shape):
            swapped = tensor.transpose() if isinstance(tensor, LazyMatrix) else tensor.transpose(step.dim0, step.dim1)
            return {name: Origin([swapped], keys, (name,))}
    elif operations not in ([("MergeModulelist", 0)], [("Concatenate", 0)]):
        return None
    return {name: Origin([stored[key] for key in keys], keys)}


def _one_expert(stack: Stored, expert: int, experts: int) -> Stored:
    if stack.shape[0] % experts or (isinstance(stack, LazyTensor) and stack.shape[0] != experts):
        raise ValueError(f"a stack of shape {list(stack.shape)} does not hold {experts} experts")
    rows = stack.shape[0] // experts
    return stack[expert] if isinstance(stack, LazyTensor) else stack[expert * rows : (expert + 1) * rows]


def _computed(
    name: str, converter: "WeightConverter", inputs: Inputs, stored: dict[str, Stored], model: PreTrainedModel
) -> dict[str, Origin]:
    """Return the result of any other conversion, which Transformers runs on whole tensors."""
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
    """Return `convert()`, and keep the last result, since a tensor is read in many pieces."""
    return convert()
