"""Weight files as lazy tensors. Values are read with `pread`: mapped pages would stay in the rank's memory."""

import functools
import itertools
import json
import os
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardtune.console import notice
from shardtune.errors import RunError, UserError
from shardtune.quant.lazy import LazyTensor

SAFETENSORS_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


def open_tensors(path: Path) -> dict[str, LazyTensor]:
    """Return the tensors of a safetensors or PyTorch file."""
    try:
        with path.open("rb") as file:
            if file.read(32).startswith(b"version https://git-lfs"):
                raise UserError(f"{path.name} is a Git LFS pointer, not the weights: run `git lfs pull`")
        return _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)
    except pickle.UnpicklingError:
        raise UserError(f"{path.name} is damaged, or holds code beside its tensors; that code is never run") from None
    except (SafetensorError, OSError, RuntimeError, EOFError) as error:
        raise UserError(f"{path.name} is damaged or incomplete ({error}); download or copy it again") from None


def _open_safetensors(path: Path) -> dict[str, LazyTensor]:
    # The library checks the header against the file's size, but does not tell the offsets.
    with safe_open(path, framework="numpy"), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return header_tensors(file.read(length), functools.partial(_read, path))


def header_tensors(header: bytes, read: Callable[[int, Tensor], Tensor]) -> dict[str, LazyTensor]:
    """Return the tensors that a safetensors header lists. `read(origin, view)` reads one that begins at that byte."""
    entries = json.loads(header)
    entries.pop("__metadata__", None)
    tensors = {}
    for key, entry in entries.items():
        if entry["dtype"] not in SAFETENSORS_DTYPES:
            raise UserError(f"the tensor {key} has the type {entry['dtype']}, which shardtune cannot read")
        meta = torch.empty(entry["shape"], dtype=SAFETENSORS_DTYPES[entry["dtype"]], device="meta")
        tensors[key] = LazyTensor(meta, functools.partial(read, 8 + len(header) + entry["data_offsets"][0]))
    return tensors


def _open_pickle(path: Path) -> dict[str, LazyTensor]:
    has_offsets = zipfile.is_zipfile(path)
    state = torch.load(path, map_location="meta" if has_offsets else "cpu", weights_only=True)
    if not isinstance(state, dict):
        raise UserError(f"{path.name} holds no dictionary of tensors")
    tensors = {key: value.detach() for key, value in state.items() if isinstance(value, Tensor)}
    if not has_offsets:
        notice(
            f"{path.name} predates PyTorch 1.6, so each rank reads it whole. Convert it to safetensors to avoid that."
        )
        return {key: LazyTensor.computed(tensor, tensor.detach) for key, tensor in tensors.items()}
    return {
        key: LazyTensor(meta, functools.partial(_read, path, meta.untyped_storage()._checkpoint_offset))  # type: ignore[arg-type]
        for key, meta in tensors.items()
    }


def _read(path: Path, origin: int, view: Tensor) -> Tensor:
    """Read a view of the storage that begins at byte `origin`, one call for each unbroken run of elements."""
    if not view.numel():
        return torch.empty(view.shape, dtype=view.dtype)
    axes = sorted(range(view.ndim), key=view.stride, reverse=True)
    in_file_order, size = view.permute(axes), view.dtype.itemsize
    outer = next(count for count in range(view.ndim + 1) if in_file_order[(0,) * count].is_contiguous())
    steps = [range(0, view.shape[axis] * view.stride(axis) * size, view.stride(axis) * size) for axis in axes[:outer]]
    data = torch.empty(view.numel() * size, dtype=torch.uint8)
    buffer, run = data.numpy().data, in_file_order.shape[outer:].numel() * size
    first = origin + int(view.storage_offset()) * size
    with path.open("rb", buffering=0) as file:
        for index, offsets in enumerate(itertools.product(*steps)):
            rest, position = buffer[index * run : (index + 1) * run], first + sum(offsets)
            while rest:
                if not (count := os.preadv(file.fileno(), [rest], position)):
                    raise RunError(f"{path} became shorter while it was being read")
                rest, position = rest[count:], position + count
    values = data.view(view.dtype).view(in_file_order.shape)
    return values.permute([axes.index(axis) for axis in range(view.ndim)]).contiguous()
