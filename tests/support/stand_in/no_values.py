"""Answer for the places where shardtune reads values from the device, so that it can step on a GPU that has none."""

import weakref
from unittest.mock import patch

import numpy as np
import torch

from shardtune.kernels.attention import routes
from shardtune.kernels.loss import LogitTransform
from shardtune.layers import experts

_SMALL_BYTES = 2**18


def answer_for_the_device():
    """Patch this process for good."""
    check, route, pin = routes.flash_agrees, experts._route, torch.Tensor.pin_memory
    random = np.random.default_rng(0)

    def flash_agrees(*case):
        check(*case)  # For its launches and its memory.
        return torch.cuda.get_device_capability() >= (8, 0)

    def route_unevenly(first, chosen):
        """The busiest expert gets about four times the mean, as in trained models."""
        if chosen.is_meta:
            return route(first, chosen)
        # A layer that is recomputed must choose as it did before.
        draws = np.random.default_rng(seeds.setdefault(first, random.integers(2**32)))
        scores = draws.gumbel(size=(len(chosen), first.experts)) + draws.normal(0, 0.7, first.experts)
        return route(first, _OnHost(np.argsort(-scores)[:, : chosen.shape[1]].copy(), chosen.device))

    def pin_without_copying(tensor):
        """Pages that nothing touches take no memory."""
        return pin(tensor) if tensor.nbytes < _SMALL_BYTES else torch.empty_like(tensor, pin_memory=True)

    seeds = weakref.WeakKeyDictionary()
    patch.object(routes, "flash_agrees", flash_agrees).start()
    patch.object(experts, "_route", route_unevenly).start()
    patch.object(torch.Tensor, "pin_memory", pin_without_copying).start()
    patch("shardtune.model.packed.PackedModel._identify_transform", lambda *_: LogitTransform()).start()


class _OnHost:
    """A router's choices that seem to be on `device`. Without values, a large copy to it and back would lose them."""

    is_cpu = is_meta = False

    def __init__(self, choices, device):
        self._choices, self.shape, self.device = torch.from_numpy(choices), choices.shape, device
        self.numel, self.flatten = self._choices.numel, self._choices.flatten
