"""Record which base an adapter was trained on, tensor by tensor, and refuse another."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
import xxhash

from shardtune.activity import mark_progress
from shardtune.base.hub import read_json_object
from shardtune.base.source import ModelSource
from shardtune.base.weight_files import open_tensors
from shardtune.config.adapter_folder import adapter_folder
from shardtune.errors import UserError
from shardtune.quant.lazy import LazyTensor

BASE_FILE = "base_model.json"
# Runs of values that are read of each tensor, evenly spaced from its start to its end. Reading all would take as long
# as loading the model on one rank. Stored hashes depend on these numbers.
_RUNS, _RUN_VALUES = 4, 256

# A hash for each tensor, by its name in the files.
Samples = dict[str, str]


def sample_tensors(paths: Iterable[Path]) -> Samples:
    """Hash a sample of every tensor in these weight files. How the tensors are spread over files does not matter."""
    return {name: _hash_sample(tensor) for path in paths for name, tensor in open_tensors(path).items()}


def _hash_sample(tensor: LazyTensor) -> str:
    mark_progress()
    digest = xxhash.xxh3_64(f"{tensor.shape} {tensor.dtype}".encode())
    # Only a PyTorch file can hold a transposed tensor.
    values = tensor.view(-1) if tensor.meta.is_contiguous() else tensor[(0,) * (len(tensor.shape) - 1)]
    last_start = max(0, values.shape[0] - _RUN_VALUES)
    for start in sorted({last_start * run // (_RUNS - 1) for run in range(_RUNS)}):
        digest.update(values[start : start + _RUN_VALUES].read().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def write_base_file(samples: Samples, folder: Path) -> None:
    (folder / BASE_FILE).write_text(json.dumps({"tensors": samples}, sort_keys=True) + "\n")


def check_base(adapter: str, source: ModelSource) -> None:
    """Raise if `adapter` says which base it was trained on, and `source` has other weights."""
    path = adapter_folder(adapter) / BASE_FILE
    if not path.is_file():
        return
    trained_on, found = read_json_object(path).get("tensors", {}), sample_tensors(source.weight_files())
    if changed := sorted(name for name in trained_on.keys() | found.keys() if trained_on.get(name) != found.get(name)):
        raise UserError(
            f"model {source.name} is not the base that {adapter} was trained on: {len(changed):,} of its tensors "
            f"differ, {changed[0]} among them. Name that base with --model. To put the adapter on another base all "
            f"the same, use a copy of it without {BASE_FILE}."
        )
