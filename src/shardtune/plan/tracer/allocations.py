"""Counting the bytes of the meta tensors that are alive."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardtune.kernels.tracing import current_trace
from shardtune.plan.tracer.device import AsOnDevice, workspace_bytes
from shardtune.plan.tracer.meta_operators import MetaOperators, allocate, layouts_of, signature, tensors_in

# CUDA's allocator rounds each size up to a multiple of this.
_BLOCK_BYTES = 512


class TooManyOperators(Exception):
    """A trace would take too long, since the model's code loops over its tokens."""


class Usage:
    """The bytes that one part of a trace has allocated and not freed."""

    def __init__(self) -> None:
        self.live = self.peak = 0
        # The parameters' gradients so far, which are not in `live`, and the peak if they stay on the device.
        self.gradients = self.peak_with_gradients = 0
        self._sizes: dict[weakref.ref[Any], int] = {}

    def add(self, tensor: Tensor) -> None:
        """Count a new tensor until its memory is freed."""
        storage = tensor.untyped_storage()
        size = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
        self._sizes[weakref.ref(storage, self._remove)] = size
        self.live += size
        self.reach(self.live)

    def reach(self, size: int) -> None:
        """Raise the peaks, if `size` passes them."""
        self.peak = max(self.peak, size)
        self.peak_with_gradients = max(self.peak_with_gradients, size + self.gradients)

    def restart_peak(self) -> int:
        """Return the peak so far, and start the next from what is alive."""
        peak, self.peak, self.peak_with_gradients = self.peak, self.live, self.live
        return peak

    def _remove(self, storage: weakref.ref[Any]) -> None:
        self.live -= self._sizes.pop(storage)


class AllocationCounter:
    """Makes the meta device stand for a CPU or for a GPU of one `capability`, and counts what is allocated on it."""

    def __init__(self, capability: int | None) -> None:
        self.capability = capability
        self.usage: Usage | None = None
        self._operators = MetaOperators()
        self._fused_layouts: dict[Hashable, Any] = {}
        self._operators_left = 0

    @contextmanager
    def tracing(self, most_operators: int) -> Iterator[None]:
        """Run the body as a trace. It raises `TooManyOperators` after that many."""
        from torch.utils._python_dispatch import TorchDispatchMode

        dispatch = self._dispatch

        class Counting(TorchDispatchMode):
            def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                return dispatch(operator, args, kwargs or {})

        self._operators_left = most_operators
        token = current_trace.set(self)
        try:
            with Counting(), AsOnDevice(self.capability):
                yield
        finally:
            current_trace.reset(token)

    @contextmanager
    def counting_in(self, usage: Usage | None) -> Iterator[None]:
        """Count the body's new tensors in `usage`, or nowhere."""
        before, self.usage = self.usage, usage
        try:
            yield
        finally:
            self.usage = before

    def run_fused(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, and count only its results, which is all that compiled code allocates."""
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args)):
            # What the compiler would save for the backward pass is unknown, and no more than eager code saves.
            return function(*args)
        key = function, signature(args)
        if key not in self._fused_layouts:
            with self.counting_in(None):
                self._fused_layouts[key] = layouts_of(function(*args))
        return allocate(self._fused_layouts[key])

    def _dispatch(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._operators_left -= 1
        if self._operators_left < 0:
            raise TooManyOperators
        result, is_new = self._operators.run(operator, args, kwargs)
        if is_new and self.usage is not None:
            for tensor in tensors_in(result):
                self.usage.add(tensor)
            if workspace := workspace_bytes(operator, args, result):
                self.usage.reach(self.usage.live + workspace)
        return result
