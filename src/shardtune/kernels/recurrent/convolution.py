"""A short causal convolution of each channel by itself, along each sequence of a pack. It saves only its input."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from shardtune.kernels.attention.segments import Segments, upload
from shardtune.kernels.compiled import Kernel, row_chunks
from shardtune.kernels.custom_ops import first_derivative_only, outside_autocast_and_compile


def _shifted(x: Tensor, taps: int, looks_back: bool) -> list[Tensor]:
    """Return, in fp32, the rows that each tap multiplies. The last tap has a row itself, and zeros lie beyond `x`."""
    padded = pad(x, (0, 0, taps - 1, 0) if looks_back else (0, 0, 0, taps - 1)).float()
    views = [padded[tap : tap + len(x)] for tap in range(taps)]
    return views if looks_back else views[::-1]


def _weighted_sum(x: Tensor, weight: Tensor, bias: Tensor | None, looks_back: bool = True) -> Tensor:
    first, *others = _shifted(x, len(weight), looks_back)
    total = first * weight[0] if bias is None else torch.addcmul(bias, first, weight[0])
    for tap, rows in enumerate(others, start=1):
        total.addcmul_(rows, weight[tap])
    return total


@Kernel
def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, activate: bool) -> Tensor:
    total = _weighted_sum(x, weight, bias)
    return (silu(total) if activate else total).to(x.dtype)


@Kernel
def _gradient_before_silu(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.aten.silu_backward(grad.float(), _weighted_sum(x, weight, bias)).to(grad.dtype)


@Kernel
def _input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    return _weighted_sum(grad, weight, None, looks_back=False).to(grad.dtype)


@Kernel
def _weight_gradient(grad: Tensor, x: Tensor, taps: int) -> Tensor:
    """Return the gradient of the weight. `grad` belongs to the last rows of `x`."""
    wide = grad.float()
    return torch.stack([(rows[len(x) - len(grad) :] * wide).sum(dim=0) for rows in _shifted(x, taps, True)])


def _overlapping_chunks(x: Tensor, before: int, after: int, compiled: bool) -> Iterator[tuple[slice, slice, slice]]:
    """Yield each run of rows, the same run with its neighbours, and the place of the first within the second."""
    for rows in row_chunks(x, compiled):
        start = max(0, rows.start - before)
        yield rows, slice(start, rows.stop + after), slice(rows.start - start, rows.stop - start)


class _Convolution(torch.autograd.Function):
    """Convolves the rows of `x` as one sequence. `weight` is `[taps, channels]` in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activate: bool, compiled: bool) -> Tensor:
        ctx.activate, ctx.compiled = activate, compiled
        ctx.save_for_backward(x, weight, bias)
        if compiled:
            return _convolve.variant(compiled)(x, weight, bias, activate)
        out = x.new_empty(x.shape)
        for rows, around, own in _overlapping_chunks(x, len(weight) - 1, 0, compiled):
            out[rows] = _convolve.eager(x[around], weight, bias, activate)[own]
        return out

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        compiled, taps = ctx.compiled, len(weight)
        grad_x = x.new_empty(x.shape)
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for rows, around, own in _overlapping_chunks(x, taps - 1, taps - 1, compiled):
            grad_sum = grad[around].contiguous()
            if ctx.activate:
                grad_sum = _gradient_before_silu.variant(compiled)(grad_sum, x[around], weight, bias)
            grad_x[rows] = _input_gradient.variant(compiled)(grad_sum, weight)[own]
            if grad_weight is not None:
                grad_weight += _weight_gradient.variant(compiled)(grad_sum[own], x[around][: own.stop], taps)
            if grad_bias is not None:
                grad_bias += grad_sum[own].sum(dim=0, dtype=torch.float32)
        return grad_x, grad_weight, grad_bias, None, None


class _Seams(NamedTuple):
    """The first rows of each later segment, whose earlier tokens are not the rows above them."""

    rows: Tensor
    # The distinct rows that they read.
    sources: Tensor
    # A short sequence in which each follows its earlier tokens, as places in `sources`. One past those is a zero.
    sequence: Tensor
    # Where `rows` are in that sequence.
    places: Tensor


def _find_seams(segments: Segments, reach: int) -> _Seams:
    zero = sum(segments.query_counts)
    sequence: list[int] = []
    places: list[int] = []
    for path, count in zip(segments.paths[1:], segments.query_counts[1:], strict=True):
        shared = len(path) - count
        own = path[shared : shared + reach].tolist()
        sequence += [zero] * (reach - shared) + path[max(0, shared - reach) : shared].tolist() + own
        places += range(len(sequence) - len(own), len(sequence))
    sources = np.setdiff1d(sequence, [zero])
    fields = np.array(sequence)[places], sources, np.searchsorted(sources, sequence), places
    return _Seams(*(upload(field, segments.device) for field in fields))


@outside_autocast_and_compile
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, segments: Segments, activate: bool, compiled: bool = False
) -> Tensor:
    """Return the convolution of `x`, `[tokens, channels]`, and with `activate` its SiLU.

    `weight` is `[channels, 1, taps]`, as `nn.Conv1d` has it. The pack is convolved as one sequence, and then the few
    rows that looked across the start of a segment are replaced.
    """
    weight, bias = weight.squeeze(1).T.float().contiguous(), None if bias is None else bias.float()
    out = _Convolution.apply(x, weight, bias, activate, compiled)
    if len(segments.paths) == 1 or len(weight) == 1:
        return out
    seams = segments.derived(_find_seams, len(weight) - 1)
    # In fp32, since the gradients of all the branches of a prefix add up here.
    sequence = pad(x.index_select(0, seams.sources).float(), (0, 0, 0, 1)).index_select(0, seams.sequence)
    mended = _Convolution.apply(sequence, weight, bias, activate, False).index_select(0, seams.places)
    return out.index_copy_(0, seams.rows, mended.to(out.dtype))
