"""The ranks as a mesh with named axes, and what a tensor's place on its own mesh says about its shards."""

import math
from dataclasses import asdict, dataclass

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class ParallelDims:
    """The size of each axis of the mesh, the outermost first. Neighbouring ranks differ in the last."""

    # Copies of the sharded model, and the ranks that hold one copy between them.
    dp_replicate: int
    dp_shard: int

    @classmethod
    def of(cls, world_size: int, shard_ranks: int) -> "ParallelDims":
        return cls(dp_replicate=world_size // shard_ranks, dp_shard=shard_ranks)

    def build_mesh(self, device: torch.device) -> DeviceMesh:
        """Return the mesh of all ranks. Collective.

        Axes of one rank are left out, as each would cost a process group, but FSDP2 always needs `dp_shard`.
        """
        axes = {name: size for name, size in asdict(self).items() if size > 1 or name == "dp_shard"}
        return init_device_mesh(device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))


def local(tensor: Tensor) -> Tensor:
    """Return this rank's rows, sharing their memory."""
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def local_rows(tensor: Tensor) -> tuple[int, int]:
    """Return the range of rows that this rank holds."""
    start, stop = 0, len(tensor)
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        for axis, placement in enumerate(tensor.placements):
            if placement.is_shard(0):
                rows = math.ceil((stop - start) / mesh.size(axis))
                start = min(start + rows * mesh.get_local_rank(axis), stop)
                stop = min(start + rows, stop)
    return start, stop


def shard_copies(tensor: DTensor) -> int:
    """Return how many ranks of the tensor's mesh hold each of its shards."""
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if placement.is_replicate())


def gathered(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the whole tensor, on the host. Every rank must call this."""
    tensor = tensor.detach()
    return (tensor.to(device).full_tensor() if isinstance(tensor, DTensor) else tensor).cpu()  # type: ignore[attr-defined]
