"""FSDP2's all-gather on CPU ranks."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class GatherByBroadcasts:
    """Gathers by one broadcast from each rank, with the methods of FSDP2's private `AllGather`.

    Gloo's own all-gather copies everything through a second buffer, and takes two to four times as long.
    """

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        parts = output_tensor.view(torch.uint8).view(group.size(), -1)
        # Nothing is copied when the input already is this part, as FSDP2 arranges.
        parts[group.rank()].copy_(input_tensor.view(torch.uint8))
        sent = [dist.broadcast(part, group=group, group_src=rank, async_op=True) for rank, part in enumerate(parts)]
        for work in sent:
            work.wait()
