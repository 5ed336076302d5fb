"""Decorators for operations with a backward pass of their own."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.autograd.function import once_differentiable

P = ParamSpec("P")
R = TypeVar("R")


def outside_autocast_and_compile(function: Callable[P, R]) -> Callable[P, R]:
    """Keep a caller's autocast, which would mix dtypes, and `torch.compile`, which can lose gradients in 2.11, out."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with torch._C._DisableAutocast():
            return function(*args, **kwargs)

    # Unlike `torch.compiler.disable`, this does not import the compiler for the commands that never call it.
    return torch._disable_dynamo(call)


def first_derivative_only(backward: Callable[..., R]) -> Callable[..., R]:
    """A second derivative is an error, since it would be incomplete."""
    return once_differentiable(outside_autocast_and_compile(backward))
