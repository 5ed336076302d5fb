"""Tokens laid out by expert, so that experts with about as many tokens are multiplied in one call."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardtune.kernels.attention.segments import upload
from shardtune.kernels.custom_ops import first_derivative_only, outside_autocast_and_compile

# An expert's tokens are padded to a multiple of this, so that few matmul shapes are ever set up.
_ROW_STEP = 16
# An expert with a smaller share of the first one's tokens starts a new group.
_LEAST_FILL = 0.75
# A trace has no values, so it gives the busiest expert this many times the idlest one's tokens. That is about four
# times the mean, and pads the groups as uneven routing does.
_ASSUMED_IMBALANCE = 40


class ExpertGroup(NamedTuple):
    """Experts that get the same number of rows, and so are multiplied in one call."""

    experts: list[int]
    # Their places in `Routing.experts`, and their rows.
    places: slice
    rows: slice

    def view(self, tensor: Tensor) -> Tensor:
        """Return the group's part of a `[rows, width]` tensor as `[experts, rows of one expert, width]`."""
        return tensor[self.rows].view(len(self.experts), -1, tensor.shape[1])


class Routing:
    """The rows on which the experts work, for a router's `chosen` experts, `[tokens, choices]`.

    A slot is one choice of one token. Each expert that has slots gets a run of rows, the busiest first: one row for
    each slot, then spare rows that repeat the last.
    """

    def __init__(self, chosen: Tensor, experts: int, largest_group: int) -> None:
        slot_experts = _read_choices(chosen, experts)
        slot_counts = np.bincount(slot_experts, minlength=experts)
        busiest_first = np.argsort(-slot_counts, kind="stable")[: np.count_nonzero(slot_counts)]
        self.groups, row_counts = _group_experts(busiest_first, slot_counts[busiest_first], largest_group)

        row_experts = busiest_first.repeat(row_counts)
        first_rows = row_counts.cumsum() - row_counts
        place_in_expert = np.arange(len(row_experts)) - first_rows.repeat(row_counts)
        is_spare = place_in_expert >= slot_counts[row_experts]

        slots_by_expert = np.argsort(slot_experts, kind="stable")
        first_slots = slot_counts.cumsum() - slot_counts
        nth_slot = np.minimum(place_in_expert, slot_counts[row_experts] - 1)
        row_slots = slots_by_expert[first_slots[row_experts] + nth_slot]
        slot_rows = np.empty(len(slot_experts), np.int64)
        slot_rows[row_slots[~is_spare]] = np.flatnonzero(~is_spare)

        # The experts that have rows, and for each row its expert and its slot.
        self.experts = upload(busiest_first, chosen.device)
        self.row_experts = upload(row_experts, chosen.device)
        self.row_slots = upload(row_slots, chosen.device)
        # `[tokens, choices]`: each slot's row.
        self.slot_rows = upload(slot_rows, chosen.device).view(chosen.shape)

    @outside_autocast_and_compile
    def dispatch(self, tokens: Tensor) -> Tensor:
        """Copy each token to its experts' rows: `[tokens, width]` to `[rows, width]`."""
        return _Dispatch.apply(tokens, self)

    def combine(self, rows: Tensor) -> Tensor:
        """Return each slot's row: `[rows, width]` to `[tokens, choices, width]`. Spare rows get no gradient."""
        return rows.index_select(0, self.slot_rows.flatten()).view(*self.slot_rows.shape, -1)


def _read_choices(chosen: Tensor, experts: int) -> np.ndarray:
    """Return each slot's expert, on the host. This is the layer's one wait for the device."""
    from torch._subclasses.fake_tensor import is_fake

    if chosen.is_meta or is_fake(chosen):
        ends = np.geomspace(_ASSUMED_IMBALANCE, 1, experts).cumsum()
        slot_counts = np.diff(np.rint(ends / ends[-1] * chosen.numel()), prepend=0)
        return np.arange(experts).repeat(slot_counts.astype(np.int64))
    return chosen.flatten().cpu().numpy()


def _group_experts(
    experts: np.ndarray, slot_counts: np.ndarray, largest_group: int
) -> tuple[list[ExpertGroup], np.ndarray]:
    """Cut `experts`, the busiest first, into groups. Return those, and the number of rows that each expert gets."""
    row_counts = -(-slot_counts // _ROW_STEP) * _ROW_STEP
    groups = []
    start = first_row = 0
    while start < len(experts):
        height = int(row_counts[start])
        is_full_enough = row_counts[start : start + largest_group] >= _LEAST_FILL * height
        stop = start + int(np.count_nonzero(is_full_enough))
        row_counts[start:stop] = height
        end_row = first_row + (stop - start) * height
        groups.append(ExpertGroup(experts[start:stop].tolist(), slice(start, stop), slice(first_row, end_row)))
        start, first_row = stop, end_row
    return groups, row_counts


class _Dispatch(torch.autograd.Function):
    """`index_select` of each row's token. Its own gradient would add in 16 bits, and on a GPU in no fixed order."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, routing: Routing) -> Tensor:
        ctx.routing = routing
        choices = routing.slot_rows.shape[1]
        return tokens.index_select(0, routing.row_slots // choices)

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.routing.combine(grad).sum(dim=1), None
