"""What every importer provides, and the steps that several share."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from shardtune.errors import UserError
from shardtune.quant.importers.module_names import ModuleList, Names
from shardtune.quant.lazy import LazyMatrix, LazyTensor, Stored
from shardtune.quant.weight import WeightFormat


class Module:
    """The stored tensors that share one prefix. Taking a tensor removes it from the checkpoint's list."""

    def __init__(self, name: str, tensors: dict[str, Any]) -> None:
        self.name = name
        self._tensors = tensors

    def has(self, suffix: str) -> bool:
        return self.name + suffix in self._tensors

    def dtype(self, suffix: str) -> torch.dtype | None:
        return self._tensors[self.name + suffix].dtype if self.has(suffix) else None

    def take(self, suffix: str, *shape: int | None, dtype: torch.dtype | None = None) -> LazyTensor:
        """Take one stored tensor and check it. `None` in `shape` stands for any size, and no shape for any shape."""
        key = self.name + suffix
        if key not in self._tensors:
            raise UserError(f"the tensor {key} is missing")
        tensor: LazyTensor = self._tensors.pop(key)
        sizes_agree = all(want in (None, size) for want, size in zip(shape, tensor.shape, strict=False))
        if shape and (len(shape) != len(tensor.shape) or not sizes_agree):
            needed = ", ".join("any" if size is None else str(size) for size in shape)
            raise UserError(f"the tensor {key} has shape {list(tensor.shape)}, where its format needs [{needed}]")
        if dtype not in (None, tensor.dtype):
            raise UserError(f"the tensor {key} is {tensor.dtype}, where its format needs {dtype}")
        return tensor


class Importer(ABC):
    """Rearranges one checkpoint format into frozen weights. The constructor refuses the layouts it cannot read."""

    # What the user calls this format. For NF4, FP4 and int8, the value of `quantization` that agrees with it.
    name: str
    # The endings of the keys that mark a quantized matrix.
    markers: tuple[str, ...]
    # The keys of the config that list the modules which stay in floating point.
    skip_keys: tuple[str, ...] = ("modules_to_not_convert",)

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self.skipped = ModuleList(entry for key in self.skip_keys for entry in config.get(key) or ())

    @abstractmethod
    def expected_format(self, names: Names, columns: int, dtype: torch.dtype) -> WeightFormat | None:
        """Return a module's format by the config alone, or None if it is left in floating point."""

    def names_head(self, names: Names) -> bool:
        """Return whether the config asks for the head to be quantized, which no library does unasked."""
        return False

    @abstractmethod
    def matrix(self, module: Module) -> LazyMatrix: ...

    def is_quantized(self, module: Module) -> bool:
        return True

    def key(self, module: Module) -> str:
        """Return the key that the matrix would have in floating point."""
        return module.name + ".weight"

    def gather(self, tensors: dict[str, LazyTensor]) -> dict[str, Stored]:
        """Replace the tensors of each quantized matrix by that matrix."""
        stored: dict[str, Stored] = dict(tensors)
        for key in tensors:
            if marker := next((marker for marker in self.markers if key.endswith(marker)), None):
                module = Module(key.removesuffix(marker), stored)
                if self.is_quantized(module):
                    name = self.key(module)
                    stored[name] = self.matrix(module)
        return stored


def unsupported(layout: str) -> UserError:
    return UserError(
        f"its weights are stored as {layout}, a layout that shardtune cannot read. Use the model's 16-bit checkpoint "
        "with --quantization nf4, or one in bitsandbytes, GPTQ, AWQ, compressed-tensors, FP8, NVFP4 or MXFP4 form"
    )


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def group_width(group_size: int | None, columns: int) -> int:
    return group_size if group_size and 0 < group_size < columns else columns


def activation_order(groups: Tensor, group: int, key: str) -> Tensor | None:
    """Return the column order that puts each group's inputs together, or None if they are together already."""
    in_order = torch.arange(len(groups), dtype=groups.dtype) // group
    if torch.equal(groups, in_order):
        return None
    sorted_groups, order = groups.sort(stable=True)
    if not torch.equal(sorted_groups, in_order):
        raise UserError(f"the tensor {key} does not give each group {group} inputs")
    return order


def read_block_scales(scales: LazyTensor, block_rows: int, start: int, stop: int) -> Tensor:
    """Return one row of scales for each of the weight's rows `[start, stop)`, of which `block_rows` share one."""
    first = start // block_rows
    blocks = scales[first : ceil_div(stop, block_rows)].read()
    return blocks if block_rows == 1 else blocks[torch.arange(start, stop) // block_rows - first]
