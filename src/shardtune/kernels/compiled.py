"""Element-wise kernels, written once in PyTorch and run eagerly or through `torch.compile`."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from shardtune.kernels.cpu import block_sizes
from shardtune.kernels.tracing import current_trace, peak_rounds

P = ParamSpec("P")
R = TypeVar("R")

# A kernel is compiled for each dtype, width and weight format that it meets, which can pass the default of 8.
_MOST_VARIANTS = 256
_MOST_REPLAYS = 1024


def row_chunks(matrix: Tensor, compiled: bool) -> Sequence[slice]:
    """Return the runs of rows to give a kernel at a time.

    Compiled code takes all rows at once. Eager code makes several fp32 copies of its input, so it gets less.
    """
    elements = block_sizes(matrix).eager_kernel
    rows = max(1, len(matrix) if compiled else elements // max(1, matrix.shape[1]))
    return peak_rounds([slice(start, start + rows) for start in range(0, max(1, len(matrix)), rows)])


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
    """A function under `torch.compile`, whose choice of code is remembered for each set of shapes and strides.

    That choice takes longer than a small kernel takes to run, and every layer would make the same one.
    """

    def __init__(self, function: Callable[..., Any], axes: Sequence[int]) -> None:
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_VARIANTS)
        self._function, self._axes = function, axes
        self._choose_and_run = torch.compile(function, fullgraph=True, dynamic=False, backend=self._generate)
        self._replays: dict[tuple[Any, ...], _Replay] = {}
        # Its `call` is the code that this thread last ran, with its inputs and outputs.
        self._latest = threading.local()

    def __call__(self, *args: Any) -> Any:
        layouts = tuple((a.shape, a.stride(), a.dtype, a.device) if isinstance(a, Tensor) else a for a in args)
        needs_gradient = torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in args)
        if not needs_gradient and (replay := self._replays.get(layouts)):
            return replay(args)
        from torch.utils._python_dispatch import is_in_torch_dispatch_mode

        # `torch.compile` would compile nothing here, which with `fullgraph` is an error.
        if torch._dynamo.config.disable or is_in_torch_dispatch_mode():
            return self._function(*args)
        args = tuple(self._marked(argument) for argument in args)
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
        parts = result if isinstance(result, tuple) else (result,)
        results = [made.index(id(part)) for part in parts if part is not None]
        if len(self._replays) >= _MOST_REPLAYS:
            self._replays.clear()
        sources = [(arguments[id(value)], None) if isinstance(value, Tensor) else (None, value) for value in inputs]
        self._replays[layouts] = _Replay(code, sources, results)


class Kernel(Generic[P, R]):
    """An element-wise function, called as `function.variant(compiled)(...)`.

    The `axes` of its matrices can vary without compiling it again.
    """

    def __init__(self, function: Callable[P, R], axes: Sequence[int] = (0,)) -> None:
        self.eager, self._axes = function, axes

    def variant(self, compiled: bool) -> Callable[P, R]:
        """Return the compiled or the eager code. A caller that is itself being compiled takes the eager code in."""
        if not compiled or torch.compiler.is_dynamo_compiling():
            return self.eager
        if trace := current_trace.get():
            return partial(trace.run_fused, self.eager)
        return self._compiled

    @cached_property
    def _compiled(self) -> Callable[..., R]:
        return _Compiled(self.eager, self._axes)


def kernel_varying(*axes: int) -> Callable[[Callable[P, R]], Kernel[P, R]]:
    """Return a decorator that makes a `Kernel` whose matrices vary along `axes`."""
    return partial(Kernel, axes=axes)
