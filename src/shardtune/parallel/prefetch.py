"""Copies between the host and the device that overlap with arithmetic. On a CPU the same code runs, in order."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

# PyTorch rounds a pinned allocation up to a power of two, and keeps each size apart. Blocks of one size waste least.
HOST_BLOCK_BYTES = 2**23


class CopyStream:
    """A second stream, which meets the computing one once a layer.

    Memory that either stream has freed can then be reused after `meet`, with no event kept for each tensor.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = torch.get_device_module(device)
        self._stream = self._device.Stream()

    def meet(self) -> None:
        computing = self._device.current_stream()
        computing.wait_stream(self._stream)
        self._stream.wait_stream(computing)

    def copying(self) -> Any:
        return self._device.stream(self._stream)


def before_backward(output: Any, call: Callable[[], None]) -> None:
    """Call when the backward pass reaches the module that returned `output`."""
    from torch.utils._pytree import tree_leaves

    first = next((leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad), None)
    if first is not None:
        first.register_hook(lambda _: call())


def prefetch_from_host(chain: Sequence[nn.Module], offloaded: set[nn.Module], stream: CopyStream) -> None:
    """While a module of `chain` runs, copy the next one's weights, in the forward and in the backward pass.

    This is for groups of one rank, for which FSDP2's own prefetching does nothing.
    """

    def fetch(unit: nn.Module | None, *_: Any) -> None:
        stream.meet()
        if unit in offloaded:
            assert isinstance(unit, FSDPModule)
            with stream.copying(), torch.no_grad():
                unit.unshard()

    def fetch_in_backward(unit: nn.Module | None, _module: nn.Module, _inputs: Any, output: Any) -> None:
        before_backward(output, partial(fetch, unit))

    for before, unit, after in zip([None, *chain], chain, [*chain[1:], None], strict=False):
        if offloaded & {before, unit, after}:
            unit.register_forward_pre_hook(partial(fetch, after))
            unit.register_forward_hook(partial(fetch_in_backward, before))


class _HostCopy:
    def __init__(self, tensor: Tensor, blocks: list[Tensor]) -> None:
        self.allocate = partial(torch.empty, tensor.shape, dtype=tensor.dtype, device=tensor.device)
        self.blocks = blocks
        self.returned: Tensor | None = None


class InputOffload:
    """Keeps the saved inputs of consecutive layers on the host.

    An input leaves while its own layer runs, and returns during the backward pass of the layer after it.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pinned = CopyStream(device), device.type == "cuda"
        # One stream does all the copying, so a block is free as soon as its last copy is queued.
        self._free: list[Tensor] = []
        self._latest: Callable[[], _HostCopy | None] = lambda: None

    def run(self, layer: Callable[[Tensor], Any], hidden: Tensor, is_last: bool) -> Any:
        """Return `layer(hidden)`, with `hidden` kept in host memory until the backward pass.

        `layer` saves `hidden` and nothing else. The last layer's input would have to return at once, and stays.
        """
        previous, self._latest = self._latest, lambda: None
        # Held until the streams have met, since the copy reads it.
        hidden = hidden.contiguous()
        with nullcontext() if is_last else torch.autograd.graph.saved_tensors_hooks(self._leave, self._arrive):
            output = layer(hidden)
        self._stream.meet()
        before_backward(output, lambda: self._start_return(previous()))
        return output

    def _leave(self, tensor: Tensor) -> _HostCopy | Tensor:
        # PyTorch 2.11 saves an empty placeholder too. Fetching that would wait for the copy that has just begun.
        if not tensor.numel():
            return tensor
        pieces = _pieces(tensor.detach())
        copy = _HostCopy(tensor, [self._free.pop() if self._free else self._new_block() for _ in pieces])
        self._stream.meet()
        with self._stream.copying():
            for block, piece in zip(copy.blocks, pieces, strict=True):
                block[: len(piece)].copy_(piece, non_blocking=True)
        # Weak, so that an input is freed with its layer's backward pass and not with the whole graph.
        self._latest = weakref.ref(copy)
        return copy

    def _start_return(self, copy: _HostCopy | None) -> None:
        self._stream.meet()
        if copy and copy.returned is None:
            copy.returned = copy.allocate()
            with self._stream.copying():
                for block, piece in zip(copy.blocks, _pieces(copy.returned), strict=True):
                    piece.copy_(block[: len(piece)], non_blocking=True)
            self._free += copy.blocks

    def _arrive(self, copy: _HostCopy | Tensor) -> Tensor:
        if isinstance(copy, Tensor):
            return copy
        if copy.returned is None:
            self._start_return(copy)
            self._stream.meet()
        assert copy.returned is not None
        return copy.returned

    def _new_block(self) -> Tensor:
        return torch.empty(HOST_BLOCK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).view(torch.uint8).split(HOST_BLOCK_BYTES)
