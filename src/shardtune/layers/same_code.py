"""Whether a module computes what a known one does.

Most families are generated from Llama's code or a close relative's. A module is replaced only where its `forward`,
and every function that it calls, is the same code as one of those, whatever its family or the version of Transformers.
"""

from functools import cache
from inspect import getclosurevars, isfunction, unwrap
from typing import Any

from torch import nn


@cache
def runs_as(kind: Any, known: Any, method: str = "forward") -> bool:
    return _is_same_code(getattr(kind, method, None), getattr(known, method), kind, known)


def _is_same_code(function: Any, reference: Any, kind: type, known: type) -> bool:
    function, reference = _undecorated(function), _undecorated(reference)
    if function is reference:
        return True
    if not (isfunction(function) and isfunction(reference)) or _instructions(function) != _instructions(reference):
        return False
    # Eager attention is named only as the default, which a pack never takes.
    names = set(reference.__code__.co_names) - {"eager_attention_forward"}
    return all(runs_as(kind, known, name) for name in names if isfunction(vars(known).get(name))) and all(
        _is_same_code(function.__globals__.get(name), reference.__globals__.get(name), kind, known) for name in names
    )


def _undecorated(function: Any) -> Any:
    # Where the `kernels` package is installed, Transformers wraps some functions in a module.
    if isinstance(function, nn.Module):
        function = getclosurevars(function.forward).nonlocals.get("func", function)
    return unwrap(function)


def _instructions(function: Any) -> tuple[Any, ...]:
    code = function.__code__
    constants = [None if constant == function.__doc__ else constant for constant in code.co_consts]
    return code.co_code, code.co_names, constants, function.__defaults__ and function.__defaults__[-1]
