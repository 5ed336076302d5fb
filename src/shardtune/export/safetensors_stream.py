"""Sharded safetensors files, written a piece of a tensor at a time. The library needs a whole file in memory."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from shardtune.base.weight_files import SAFETENSORS_DTYPES

_DTYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}
# Kept free at the start of a file for the header, which is known last.
_HEADER_BYTES = 2**16


class _Shard:
    """One safetensors file that is being written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        self.header_bytes = 128
        self.data_bytes = 0
        self._file: BinaryIO = path.open("wb")
        self._file.seek(_HEADER_BYTES)
        self._odd_sized: list[tuple[str, Tensor]] = []

    def add(self, key: str, shape: Sequence[int], dtype: torch.dtype, pieces: Iterable[Tensor]) -> None:
        size = math.prod(shape) * dtype.itemsize
        self.header_bytes += len(json.dumps([key, list(shape)])) + 80
        self.data_bytes += size
        if size % 8:
            # The format allows no padding, so these go last, where they cannot misalign the others.
            values = torch.cat([piece.to("cpu", dtype).flatten() for piece in pieces])
            self._odd_sized.append((key, values.view(tuple(shape))))
        else:
            self._write(key, shape, dtype, pieces)

    def close(self) -> None:
        with self._file as file:
            for key, tensor in sorted(self._odd_sized, key=lambda item: -item[1].dtype.itemsize):
                self._write(key, tensor.shape, tensor.dtype, [tensor])
            header = json.dumps(self.header, separators=(",", ":")).encode().ljust(_HEADER_BYTES - 8)
            file.seek(0)
            file.write(len(header).to_bytes(8, "little") + header)

    def _write(self, key: str, shape: Sequence[int], dtype: torch.dtype, pieces: Iterable[Tensor]) -> None:
        start = self._file.tell() - _HEADER_BYTES
        for piece in pieces:
            self._file.write(piece.detach().to("cpu", dtype).contiguous().view(-1).view(torch.uint8).numpy().data)
        stop = self._file.tell() - _HEADER_BYTES
        assert stop - start == math.prod(shape) * dtype.itemsize, f"the pieces of {key} do not fill {shape}"
        self.header[key] = {"dtype": _DTYPE_NAMES[dtype], "shape": list(shape), "data_offsets": [start, stop]}


class SafetensorsStream:
    """Writes `model.safetensors`, or numbered shards and their index."""

    def __init__(self, folder: Path, shard_bytes: int = 5 * 10**9) -> None:
        self._folder = folder
        self._shard_bytes = shard_bytes
        self._shards: list[_Shard] = []

    def add(self, key: str, tensor: Tensor) -> None:
        self.add_pieces(key, tensor.shape, tensor.dtype, [tensor])

    def add_pieces(self, key: str, shape: Sequence[int], dtype: torch.dtype, pieces: Iterable[Tensor]) -> None:
        """Write a tensor whose elements `pieces` hold in order, starting a new shard if this one is full."""
        shard = self._shards[-1] if self._shards else None
        if (
            shard is None
            or shard.data_bytes + math.prod(shape) * dtype.itemsize > self._shard_bytes
            or shard.header_bytes + len(key) + 256 > _HEADER_BYTES
        ):
            if shard:
                shard.close()
            shard = _Shard(self._folder / f"model-{len(self._shards) + 1:05}.partial")
            self._shards.append(shard)
        shard.add(key, shape, dtype, pieces)

    def close(self) -> None:
        """Finish the last shard, give all their final names, and write the index if there are several."""
        self._shards[-1].close()
        if len(self._shards) == 1:
            self._shards[0].path.replace(self._folder / "model.safetensors")
            return
        files: dict[str, str] = {}
        for shard in self._shards:
            name = f"{shard.path.stem}-of-{len(self._shards):05}.safetensors"
            shard.path.replace(self._folder / name)
            files |= {key: name for key in shard.header if key != "__metadata__"}
        index = {"metadata": {"total_size": sum(shard.data_bytes for shard in self._shards)}, "weight_map": files}
        (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
