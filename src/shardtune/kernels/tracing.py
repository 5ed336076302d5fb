"""What the kernels do differently while the planner traces them on meta tensors, which have shapes and no values."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import torch

T = TypeVar("T")

# A round's tensors may live on into the next, so a loop's peak takes two rounds to show.
_PEAK_ROUNDS = 2


class Trace(Protocol):
    # Of the GPU that the meta device stands for, as in `sm_80`. It is None for a CPU.
    capability: int | None

    def run_fused(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, and count only its results, which is all that compiled code allocates."""


current_trace: ContextVar[Trace | None] = ContextVar("current_trace", default=None)


def peak_rounds(rounds: Sequence[T], size: Callable[[T], int] | None = None) -> Sequence[T]:
    """Return all the `rounds` of a loop, or in a trace only the largest, so that its time does not grow with the loop.

    It is for loops whose rounds keep nothing of their own. Without `size`, the first rounds are the largest.
    """
    if current_trace.get() is None:
        return rounds
    largest_first = sorted(rounds, key=size, reverse=True) if size else list(rounds)
    return largest_first[:_PEAK_ROUNDS]


def gpu_capability(device: torch.device) -> int:
    """Return the compute capability of `device` as in `sm_80`, or 0 if it is not a GPU and stands for none."""
    if trace := current_trace.get():
        return trace.capability or 0
    return _measured_capability(device) if device.type == "cuda" else 0


@functools.cache
def _measured_capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
