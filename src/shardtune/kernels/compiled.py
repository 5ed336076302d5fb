"""One switch between eager and compiled element-wise kernels."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves

P = ParamSpec("P")
R = TypeVar("R")

# A kernel is compiled for each dtype, width and weight format that it meets, which can pass the default of 8.
_MOST_VARIANTS = 256
_MOST_REPLAYS = 1024
_enabled = False


def set_compiled(enabled: bool) -> None:
    """Choose once for a run: eager and compiled code differ in the last bits."""
    global _enabled
    _enabled = enabled


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Run kernels uncompiled, for work that is done once."""
    was_enabled = _enabled
    set_compiled(False)
    try:
        yield
    finally:
        set_compiled(was_enabled)


def eager_pieces(matrix: Tensor) -> list[slice]:
    """Runs of rows to give a kernel at a time. Eager code makes several fp32 copies of its input, so it gets less."""
    elements = 2**18 if matrix.is_cpu else 2**23
    rows = max(1, len(matrix) if _enabled else elements // max(1, matrix.shape[1]))
    return [slice(start, start + rows) for start in range(0, max(1, len(matrix)), rows)]


class _Replay(NamedTuple):
    """The call that `torch.compile` made of its generated code, to be made again on tensors of the same layouts."""

    code: Callable[..., Sequence[Tensor]]
    # For each input, the place of the kernel's argument that it is, or else its value: a size.
    inputs: Sequence[tuple[int | None, Any]]
    # The places of the kernel's results among the code's outputs.
    results: list[int]

    def __call__(self, args: Sequence[Any]) -> Any:
        outputs = self.code(*[size if place is None else args[place] for place, size in self.inputs])
        results = tuple(outputs[place] for place in self.results)
        return results[0] if len(results) == 1 else results or None


class _Compiled:
    """`torch.compile` takes longer to choose its code than a small kernel takes to run.

    Every layer calls a kernel with the same shapes, so that choice is made once for them all.
    """

    def __init__(self, function: Callable[..., Any], axes: Sequence[int]) -> None:
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_VARIANTS)
        self._function, self._axes = function, axes
        self._choose_and_run = torch.compile(function, fullgraph=True, dynamic=False, backend=self._generate)
        self._replays: dict[tuple[Any, ...], _Replay] = {}
        # Its `call` is the code that this thread last ran, with its inputs and outputs.
        self._latest = threading.local()

    def __call__(self, args: Sequence[Any]) -> Any:
        layouts = tuple((a.shape, a.stride(), a.dtype, a.device) if isinstance(a, Tensor) else a for a in args)
        needs_gradient = torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in args)
        if not needs_gradient and (replay := self._replays.get(layouts)):
            return replay(args)
        # `torch.compile` would compile nothing here, which with `fullgraph` is an error.
        if torch._dynamo.config.disable or is_in_torch_dispatch_mode():
            return self._function(*args)
        args = [self._marked(argument) for argument in args]
        # Kernels name their dtypes, and a caller's autocast would only compile them twice.
        with torch._C._DisableAutocast():
            result = self._choose_and_run(*args)
        if (call := vars(self._latest).pop("call", None)) and not needs_gradient:
            self._remember(layouts, args, result, *call)
        return result

    def _marked(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        # Whether an argument needs a gradient, or is a view, must not select another variant.
        tensor = argument if torch.is_grad_enabled() and argument.requires_grad else argument.detach()
        if tensor.ndim > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, self._axes)
        return tensor

    def _generate(self, graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        # PyTorch's cache does not tell CPUs apart, and code for another vector width gives wrong values.
        tag = torch.compiler.config.cache_key_tag + torch.backends.cpu.get_cpu_capability()
        with torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
            code = torch._dynamo.lookup_backend("inductor")(graph, example_inputs)

        def run(*inputs: Any) -> Any:
            outputs = code(*inputs)
            self._latest.call = code, inputs, outputs
            return outputs

        return run

    def _remember(self, layouts: Any, args: Sequence[Any], result: Any, code: Any, inputs: Any, outputs: Any) -> None:
        arguments = {id(argument): place for place, argument in enumerate(args) if isinstance(argument, Tensor)}
        made = [id(output) for output in outputs]
        results = [made.index(id(part)) for part in tree_leaves(result) if part is not None]
        if len(self._replays) >= _MOST_REPLAYS:
            self._replays.clear()
        sources = [(arguments[id(value)], None) if isinstance(value, Tensor) else (None, value) for value in inputs]
        self._replays[layouts] = _Replay(code, sources, results)


def kernel_varying(*axes: int) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compile a function when compiling is on. The `axes` of its matrices can vary without compiling again."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        compiled = functools.cache(lambda: _Compiled(function, axes))

        @functools.wraps(function)
        def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
            # A caller that is itself being compiled takes the function in.
            if _enabled and not torch.compiler.is_dynamo_compiling():
                return compiled()(args, **kwargs)
            return function(*args, **kwargs)

        return dispatch

    return decorate


kernel = kernel_varying(0)
