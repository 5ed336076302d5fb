"""Stochastic rounding. Rounding to nearest sends every update below half a step back to the base's value."""

import zlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from shardtune.errors import UserError


class TooLargeError(UserError):
    """A weight that the type would store as infinity."""


def rounded(pieces: Iterable[Tensor], dtype: torch.dtype, name: str) -> Iterator[Tensor]:
    """A tensor's pieces in `dtype`. Each value goes to one of its two neighbours, and is right on average.

    The tensor's name is the seed, so an export repeats.
    """
    random = np.random.default_rng(zlib.crc32(name.encode()))
    for piece in pieces:
        if piece.dtype == dtype or dtype not in (torch.bfloat16, torch.float16):
            yield piece.to("cpu", dtype)
            continue
        exact = piece.to("cpu", torch.float32)
        nearest = exact.to(dtype)
        if nearest.isinf().any() and (lost := exact[nearest.isinf() & exact.isfinite()]).numel():
            kind = str(dtype).removeprefix("torch.")
            raise TooLargeError(f"{name} holds {lost[0]:g}, which is too large for {kind}.")
        # The bits of a float count its steps away from zero.
        excess = exact.abs() - nearest.abs()
        other = (nearest.view(torch.int16) + excess.sign().to(torch.int16)).view(dtype)
        step = (other.float() - nearest).abs_()
        chance = torch.from_numpy(random.random(exact.numel(), np.float32)).view(exact.shape)
        yield torch.where(step.mul_(chance) < excess.abs_(), other, nearest)
