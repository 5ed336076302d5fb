"""A hub model's tensors before their download: names, types and shapes, from ranged reads of the files' headers."""

import functools
import re
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from huggingface_hub import errors, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from torch import Tensor

from shardtune.base.hub import ModelFiles, weight_file_names
from shardtune.base.weight_files import header_tensors
from shardtune.config.hub_errors import REQUEST_ERRORS
from shardtune.quant.lazy import LazyTensor

# For all requests together.
_SECONDS = 6
_PARALLEL_READS = 32
# Most headers end within this many bytes, and so take one request.
_FIRST_BYTES = 2**17
# The limit of the safetensors library.
_LONGEST_HEADER = 10**8
# The small tensors that importers read to tell a matrix's shape and format.
_DESCRIPTION = re.compile(r"(.*)\.(weight\.quant_(state\..*|map)|weight_(shape|format|g_idx)|g_idx)")


class HeadersUnavailableError(Exception):
    """The hub was slow, failed or ignored a range. The download will tell whether that matters."""


def hub_tensors(name: str, files: ModelFiles) -> dict[str, LazyTensor]:
    """Return the tensors of a hub model in safetensors files, to check and to plan with but not to load."""
    reader = _RangeReader(name, files.revision)
    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        tensors = reader.open("model.safetensors")
        if not tensors:
            index = files.find("model.safetensors.index.json")
            shards = list(pool.map(reader.open, weight_file_names(index))) if index else []
            if not shards or not all(shards):
                raise HeadersUnavailableError
            tensors = {key: tensor for shard in shards for key, tensor in shard.items()}
        examples = _examples(tensors)
        keys = list(dict.fromkeys(examples.values()))
        values = dict(zip(keys, pool.map(lambda key: tensors[key].read(), keys), strict=True))
    return tensors | {key: LazyTensor.computed(values[like], values[like].detach) for key, like in examples.items()}


def _examples(tensors: dict[str, LazyTensor]) -> dict[str, str]:
    """Return for each describing tensor the first of its kind, which stands for it and so saves a request.

    Tensors are of one kind if their keys differ only in numbers and their matrices are stored in the same shape.
    """
    firsts: dict[tuple[object, ...], str] = {}
    examples = {}
    for key in sorted(tensors):
        if match := _DESCRIPTION.fullmatch(key):
            codes = (tensors.get(f"{match[1]}.{name}") for name in ("weight", "weight_packed", "qweight"))
            kind = (re.sub(r"\.\d+\.", "..", key), *(tensor and tensor.shape for tensor in codes))
            examples[key] = firsts.setdefault(kind, key)
    return examples


class _RangeReader:
    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        self._deadline = time.monotonic() + _SECONDS

    def open(self, filename: str) -> dict[str, LazyTensor]:
        """Return the tensors of one file, or none if there is no such file."""
        data = self._bytes(filename, 0, _FIRST_BYTES, self._deadline - time.monotonic())
        if not data:
            return {}
        end = 8 + int.from_bytes(data[:8], "little")
        if len(data) < end <= _LONGEST_HEADER:
            data += self._bytes(filename, len(data), end, self._deadline - time.monotonic())
        try:
            return header_tensors(data[8:end], functools.partial(self._read, filename))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise HeadersUnavailableError from error

    def _read(self, filename: str, origin: int, view: Tensor) -> Tensor:
        if not view.numel():
            return torch.empty(view.shape, dtype=view.dtype)
        span = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        start, length = origin + int(view.storage_offset()) * view.itemsize, span * view.itemsize
        data = self._bytes(filename, start, start + length, _SECONDS)
        if len(data) != length:
            raise HeadersUnavailableError
        return torch.frombuffer(bytearray(data), dtype=view.dtype).as_strided(view.shape, view.stride()).contiguous()

    def _bytes(self, filename: str, start: int, stop: int, seconds: float) -> bytes:
        """Return bytes `[start, stop)` of a file, or those of them that exist."""
        if seconds <= 0:
            raise HeadersUnavailableError
        url = hf_hub_url(self._name, filename, revision=self._revision)
        headers = build_hf_headers() | {"range": f"bytes={start}-{stop - 1}", "accept-encoding": "identity"}
        try:
            with get_session().stream("GET", url, headers=headers, timeout=seconds, follow_redirects=True) as response:
                hf_raise_for_status(response)
                # Any other status would be followed by the whole file.
                if response.status_code != 206:
                    raise HeadersUnavailableError
                return response.read()
        except errors.RemoteEntryNotFoundError:
            return b""
        except REQUEST_ERRORS as error:
            raise HeadersUnavailableError from error
