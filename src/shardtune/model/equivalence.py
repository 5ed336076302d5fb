"""Checking by numbers that two forward passes compute the same, on a small copy of a module with random weights."""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardtune.kernels.settings import KernelSettings
from shardtune.layers.linear import Projection

# Returns the forward pass for a module like the one that was checked.
Fuse = Callable[[nn.Module, KernelSettings], Callable[..., Any]]

# One input of each size. The small one shows a norm's epsilon, and the large ones a clamp.
INPUT_SCALES = (1e-3, 1.0, 30.0, 1e4)
_TOLERANCE = 2e-5
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def is_linear(module: object) -> bool:
    return isinstance(module, Projection | nn.Linear)


def argument_names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]


def describe(module: Any) -> Hashable:
    """Return a value that is equal for modules that differ only in their weights and their layer's number."""
    if is_linear(module):
        return module.in_features, module.out_features, module.bias is None
    attributes = [
        (name, _value_or_identity(value))
        for name, value in vars(module).items()
        if name not in _MODULE_INTERNALS and name != "layer_idx"
    ]
    shapes = [(name, parameter.shape) for name, parameter in module.named_parameters(recurse=False)]
    buffers = [id(buffer) for buffer in module.buffers(recurse=False)]
    children = [(name, describe(child)) for name, child in module.named_children()]
    return type(module), *attributes, *shapes, *buffers, *children


def _value_or_identity(value: object) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_value_or_identity, value))
    if isinstance(value, dict):
        # The `kernels` library gives each module wrappers of its own, which would make every layer differ.
        parts = (type(part) if isinstance(part, nn.Module) else part for part in value.values())
        return tuple(value), tuple(map(_value_or_identity, parts))
    return value if isinstance(value, bool | int | float | str) else id(value)


def small_copy(module: nn.Module, linear_shapes: Mapping[str, tuple[int, int]]) -> Any:
    """Return a copy in training mode, with random fp32 weights and linear layers of these `(inputs, outputs)`.

    It has no `layer_idx`, so code that differs by layer fails, and one check can stand for every layer.
    """
    small: Any = copy.copy(module)
    vars(small).update(vars(nn.Module()))
    vars(small).pop("layer_idx", None)
    for name, parameter in module._parameters.items():
        # An absent bias is registered too, as None.
        random = None if parameter is None else nn.Parameter(torch.randn(parameter.shape, dtype=torch.float32))
        small.register_parameter(name, random)
    for name, buffer in module.named_buffers(recurse=False):
        small.register_buffer(name, buffer)
    for name, child in module.named_children():
        if name in linear_shapes:
            small.add_module(name, nn.Linear(*linear_shapes[name], bias=child.bias is not None, dtype=torch.float32))
        elif is_linear(child):
            raise ValueError(f"{name} is one more linear layer")
        else:
            small.add_module(name, small_copy(child, {}))
    return small


@contextmanager
def checking() -> Iterator[None]:
    """Run on the CPU with gradients and a fixed seed, whatever the caller has set, and leave its random state alone."""
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        yield


def agree(
    original: Callable[[Tensor], Sequence[Tensor]],
    fused: Callable[[Tensor], Sequence[Tensor]],
    shape: Sequence[int],
    scales: Sequence[float] = INPUT_SCALES,
) -> bool:
    """Return whether both functions give the same tensors and gradient for inputs of `[len(scales), *shape]`."""
    x = torch.stack([scale * torch.randn(*shape, dtype=torch.float32) for scale in scales]).requires_grad_()
    expected, found = original(x), fused(x)
    if [tensor.shape for tensor in expected] != [tensor.shape for tensor in found]:
        return False
    directions = [torch.randn_like(tensor) for tensor in expected]
    expected, found = ([*tensors, *torch.autograd.grad(tensors, x, directions)] for tensors in (expected, found))
    for theirs, ours in zip(expected, found, strict=True):
        error, size = (ours - theirs).flatten(1).norm(dim=1), theirs.flatten(1).norm(dim=1)
        if not (error <= _TOLERANCE * size).all():
            return False
    return True
