"""Stochastic rounding. Rounding to nearest sends every update below half a step back to the base's value."""

import zlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from shardtune.errors import UserError

# The mean squared error of rounding to nearest, in squared steps, for values that have nothing to do with the levels.
_USUAL_ERROR = 1 / 12


class TooLargeError(UserError):
    """A weight that the type would store as infinity."""


def seeded(name: str) -> np.random.Generator:
    """Return the random generator for a tensor's rounding. Its name is the seed, so an export repeats."""
    return np.random.default_rng(zlib.crc32(name.encode()))


def rounded(pieces: Iterable[Tensor], dtype: torch.dtype, name: str) -> Iterator[Tensor]:
    """Yield a tensor's pieces in `dtype`. Each value goes to one of its two neighbours, and is right on average."""
    random = seeded(name)
    for piece in pieces:
        if piece.dtype == dtype or dtype not in (torch.bfloat16, torch.float16):
            yield piece.to("cpu", dtype)
            continue
        exact = piece.to("cpu", torch.float32)
        if dtype == torch.bfloat16 and exact.norm().isfinite():
            # A faster way: bf16 is the upper half of fp32, so noise in the lower half carries at the right rate.
            noise = torch.from_numpy(random.integers(2**16, size=exact.shape, dtype=np.int32))
            yield noise.add_(exact.view(torch.int32)).bitwise_right_shift_(16).to(torch.int16).view(dtype)
            continue
        nearest, other, chance = _neighbours(exact, dtype)
        if nearest.isinf().any() and (lost := exact[nearest.isinf() & exact.isfinite()]).numel():
            kind = str(dtype).removeprefix("torch.")
            raise TooLargeError(f"{name} holds {lost[0]:g}, which is too large for {kind}.")
        yield torch.where(_draw(chance, random), other, nearest)


def rounded_codes(groups: Tensor, dtype: torch.dtype, random: np.random.Generator) -> Tensor:
    """Return scaled weights, with a group along the last axis, as the codes of a quantized format.

    The nearest code has half the squared error, and loses the update only where the base had these very levels. Only
    such a group is rounded stochastically: one where that adds no more than the usual error.
    """
    nearest, other, chance = _neighbours(groups, dtype)
    squared_steps = (other.float() - nearest.float()).square_()
    chance *= ((chance * (1 - chance) - _USUAL_ERROR) * squared_steps).sum(-1, keepdim=True) < 0
    return torch.where(_draw(chance, random), other, nearest)


def _neighbours(exact: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return the nearest value of `dtype`, the one on the other side, and the share of the way to that one."""
    if dtype.is_floating_point:
        nearest, bits = exact.to(dtype), torch.int16 if dtype.itemsize == 2 else torch.int8
        # The bits of a float count its steps away from zero.
        other = (nearest.view(bits) + (exact.abs() - nearest.float().abs()).sign_().to(bits)).view(dtype)
    else:
        nearest = exact.round().to(dtype)
        other = nearest + (exact - nearest).sign_().to(dtype)
    start = nearest.float()
    return nearest, other, (exact - start).div_(other.float() - start).nan_to_num_(0)


def _draw(chance: Tensor, random: np.random.Generator) -> Tensor:
    """Return a mask in which each element is true with its `chance`."""
    return torch.from_numpy(random.random(chance.numel(), np.float32)).view(chance.shape) < chance
