"""Running PyTorch's operators on meta tensors, quickly.

PyTorch works out most results' shapes in Python, at up to a millisecond a call. A trace makes the same calls again and
again, so each answer is remembered.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

META = torch.device("meta")


class Layout(NamedTuple):
    """All that a meta tensor is."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in nested tuples and lists."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in tensors_in(part)]
    return []


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Return `value` with `function` applied to each tensor in its nested tuples and lists."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, part) for part in value)
    return value


def signature(value: Any) -> tuple[Any, ...]:
    """Return a value that is equal for arguments that give results of equal layouts."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, tuple | list):
        return tuple([signature(part) for part in value])
    # The type of a number can change a result's dtype, and Python takes 1 and 1.0 for equal.
    return type(value), value


def layouts_of(result: Any) -> Any:
    return map_tensors(lambda tensor: Layout(tensor.shape, tensor.stride(), tensor.dtype), result)


def allocate(layouts: Any) -> Any:
    """Return new meta tensors for what `layouts_of` returned."""
    if isinstance(layouts, Layout):
        return torch.empty_strided(layouts.shape, layouts.strides, dtype=layouts.dtype, device=META)
    if isinstance(layouts, tuple | list):
        return type(layouts)(allocate(part) for part in layouts)
    return layouts


class _Traits(NamedTuple):
    # Its result shares the memory of an argument.
    aliases: bool
    # It changes only the values of its first argument, or of `out`, and returns that.
    overwrites: bool


@functools.cache
def _traits(operator: Any) -> _Traits:
    schema = operator._schema
    aliases = any(result.alias_info for result in schema.returns) or schema.name == "aten::_unsafe_view"
    changes_layout = torch.Tag.inplace_view in operator.tags
    return _Traits(aliases, aliases and schema.is_mutable and len(schema.returns) == 1 and not changes_layout)


class MetaOperators:
    """Runs operators, and remembers the layouts of their results."""

    def __init__(self) -> None:
        self._layouts: dict[Hashable, Any] = {}

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        """Return the operator's result, and whether that is newly allocated on the meta device."""
        aliases, overwrites = _traits(operator)
        if overwrites:
            target = kwargs.get("out", args[0])
            # An empty `out` is resized.
            if target.is_meta and target.numel():
                return target, False
        if aliases:
            return operator(*args, **kwargs), False
        inputs = tensors_in(args)
        device = kwargs.get("device")
        if not (any(tensor.is_meta for tensor in inputs) if device is None else device == META):
            return operator(*args, **kwargs), False

        key = operator, signature(args), signature(tuple(kwargs.items()))
        if key not in self._layouts:
            self._layouts[key] = layouts_of(_work_out(operator, map_tensors(_to_meta, args), kwargs))
        return allocate(self._layouts[key]), True


def _to_meta(tensor: Tensor) -> Tensor:
    """Return `tensor` on the meta device. A model may make a small tensor on the host, and mix it with the others."""
    return tensor if tensor.is_meta else allocate(layouts_of(tensor))


def _work_out(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the operator's result. Element-wise ones, which are most, take a short cut past PyTorch's Python code."""
    inputs = tensors_in(args)
    if torch.Tag.pointwise in operator.tags or operator is torch.ops.aten._to_copy.default:
        largest = max(inputs, key=Tensor.numel)
        if largest.is_contiguous() and all(_broadcasts(tensor, largest) for tensor in inputs):
            # One real element of each input shows the result's dtype.
            samples = map_tensors(lambda tensor: torch.ones([1] * tensor.ndim, dtype=tensor.dtype, device="cpu"), args)
            sample = operator(*samples, **{name: value for name, value in kwargs.items() if name != "device"})
            return map_tensors(lambda part: torch.empty(largest.shape, dtype=part.dtype, device=META), sample)
    return operator(*args, **kwargs)


def _broadcasts(tensor: Tensor, target: Tensor) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(target.shape), strict=False)
    return tensor.ndim <= target.ndim and all(size in (1, wanted) for size, wanted in sizes)
