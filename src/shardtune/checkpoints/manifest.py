"""The checkpoint format, and reading it without a process group.

`checkpoint.json` lists every other file with its checksum. `state/` holds safetensors files of tensor shards, in the
layout that `torch.distributed.checkpoint.HuggingFaceStorageReader` reads. Nothing is pickled, so reading a stranger's
checkpoint runs no code.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open

from shardtune.errors import UserError

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
STATE = "state"
# The header entry in which PyTorch looks for the place of each shard in its tensor.
SHARDING_HEADER = "DCP_SHARDING_INFO"
OFFSETS = "saved_offsets"


class DamagedCheckpoint(UserError):
    """A checkpoint whose files are not the ones that were written."""


def is_checkpoint(folder: str | Path) -> bool:
    """Return whether shardtune wrote this folder as a checkpoint. It may be damaged."""
    return (Path(folder) / MANIFEST).is_file() or any(Path(folder).glob(f"{STATE}/model-*.safetensors"))


def checksum(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def json_checksum(value: Any) -> str:
    """Return a checksum of a JSON value that does not depend on the order of its keys."""
    return checksum(json.dumps(value, sort_keys=True).encode())


def manifest_text(fields: dict[str, Any]) -> str:
    """Return the text of `checkpoint.json`: `fields`, the format's version, and a checksum of both."""
    manifest = {"format_version": FORMAT_VERSION, **fields}
    return json.dumps(manifest | {"checksum": json_checksum(manifest)}, indent=1) + "\n"


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return a checkpoint's manifest. Raise `DamagedCheckpoint` if it is not the one that was written."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{folder} has checkpoint format {manifest['format_version']}, and this shardtune reads up to "
                f"{FORMAT_VERSION}. Upgrade shardtune."
            )
        if manifest.pop("checksum") == json_checksum(manifest):
            return manifest
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        pass
    except OSError as error:
        raise UserError(f"cannot read {folder / MANIFEST}: {error.strerror}.") from None
    raise DamagedCheckpoint(f"{folder} is damaged: {MANIFEST} is missing, cut short or altered.")


def verify_files(folder: Path, checksums: Iterable[tuple[str, str]]) -> None:
    """Raise `DamagedCheckpoint` unless each named file has its checksum."""
    for name, expected in checksums:
        try:
            if file_checksum(folder / name) != expected:
                raise DamagedCheckpoint(f"{folder} is damaged: {name} does not match its checksum.")
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{folder} is damaged: {name} is missing.") from None
        except OSError as error:
            raise UserError(f"cannot read {folder / name}: {error.strerror}.") from None


def read_checkpoint_weights(folder: str | Path) -> Mapping[str, torch.Tensor]:
    """Return the trained tensors, each put together from its shards when it is asked for."""
    folder = Path(folder)
    files = {name: sum_ for name, sum_ in read_manifest(folder)["files"].items() if name.startswith(f"{STATE}/model-")}
    verify_files(folder, files.items())
    return _Weights(folder / name for name in files)


class _Weights(Mapping[str, torch.Tensor]):
    """The whole tensors of a checkpoint, by name, over the files of their shards."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._shards: dict[str, list[tuple[Path, list[int]]]] = {}
        for path in paths:
            with safe_open(path, "pt") as file:
                for key, place in json.loads(file.metadata()[SHARDING_HEADER]).items():
                    self._shards.setdefault(key.removeprefix("model/"), []).append((path, place[OFFSETS]))

    def __getitem__(self, name: str) -> torch.Tensor:
        pieces = []
        for path, offsets in self._shards[name]:
            with safe_open(path, "pt") as file:
                shard = file.get_tensor(f"model/{name}")
            pieces.append((shard, [slice(at, at + size) for at, size in zip(offsets, shard.shape, strict=True)]))
        first = pieces[0][0]
        whole = first.new_empty([max(place[axis].stop for _, place in pieces) for axis in range(first.ndim)])
        for shard, place in pieces:
            whole[tuple(place)] = shard
        return whole

    def __contains__(self, name: object) -> bool:
        return name in self._shards

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._shards))

    def __len__(self) -> int:
        return len(self._shards)
