"""Decorators for operations with a backward pass of their own."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.autograd.function import once_differentiable

P = ParamSpec("P")
R = TypeVar("R")


def outside_autocast_and_compile(function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` with a caller's autocast and `torch.compile` turned off.

    Autocast would mix dtypes, and tracing can lose gradients in PyTorch 2.11.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with torch._C._DisableAutocast():
            return function(*args, **kwargs)

    # Unlike `torch.compiler.disable`, this does not import the compiler for the commands that never call it.
    return getattr(torch, "_disable_dynamo", torch.compiler.disable)(call)


def first_derivative_only(backward: Callable[..., R]) -> Callable[..., R]:
    """Make differentiating `backward` an error, since a second derivative would be incomplete."""
    return once_differentiable(outside_autocast_and_compile(backward))
