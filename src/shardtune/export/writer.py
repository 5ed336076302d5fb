"""A Transformers model folder, written a piece at a time under the keys of the base's own checkpoint."""

import json
import math
import shutil
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardtune.base.source import SIDE_FILES, ModelSource
from shardtune.export.rounding import rounded
from shardtune.export.safetensors_stream import SafetensorsStream
from shardtune.quant.lazy import LazyMatrix

# Elements handled at once: little memory, and few enough calls that Python's share of the time is small.
PIECE_ELEMENTS = 2**22


def row_ranges(rows: int, row_elements: int, first: int = 0) -> list[tuple[int, int]]:
    """Cut `rows` rows, counted from `first`, into `(start, stop)` ranges of about `PIECE_ELEMENTS` elements."""
    step = max(PIECE_ELEMENTS // max(row_elements, 1), 1)
    return [(first + start, first + min(start + step, rows)) for start in range(0, rows, step)]


class ModelWriter:
    """Writes a Transformers folder.

    Takes tensors under the skeleton's names. Servers expect the published keys, such as one for each expert.
    """

    def __init__(self, source: ModelSource, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.stream = SafetensorsStream(folder)
        self.checkpoint = source.open()
        self._source = source
        self.folder = folder
        self._waiting: dict[str, Tensor] = {}

    def add(self, name: str, shape: Sequence[int], dtype: torch.dtype, pieces: Iterable[Tensor]) -> None:
        """Write the tensor `name`, whose elements `pieces` hold in order, under the base's own keys."""
        origin = self.checkpoint.origins.get(name)
        if origin and origin.converted_with:
            # Transformers undoes such a conversion on whole tensors, once all that it made are there.
            flat = torch.cat([piece.flatten() for piece in rounded(pieces, dtype, name)])
            self._waiting[name] = flat.view(tuple(shape))
            if self._waiting.keys() >= set(origin.converted_with):
                from transformers.core_model_loading import revert_weight_conversion

                group = {name: self._waiting.pop(name) for name in origin.converted_with}
                for key, tensor in revert_weight_conversion(self.checkpoint.skeleton, group).items():
                    self.stream.add(key, tensor)
            return
        elements = Elements(pieces)
        for key, part_shape in self.stored_parts(name, shape):
            self.add_stored(name, key, part_shape, dtype, elements.take(math.prod(part_shape)))

    def stored_parts(self, name: str, shape: Sequence[int]) -> list[tuple[str, Sequence[int]]]:
        """Return the key and shape of each stored tensor that makes up `name`, such as one for each expert."""
        origin = self.checkpoint.origins.get(name)
        if origin is None:
            return [(name, shape)]
        if len(origin.parts) == 1 and origin.parts[0].shape != tuple(shape)[1:]:
            return [(origin.keys[0], shape)]
        return [(key, part.shape) for key, part in zip(origin.keys, origin.parts, strict=True)]

    def add_stored(
        self, name: str, key: str, shape: Sequence[int], dtype: torch.dtype, pieces: Iterable[Tensor]
    ) -> None:
        """Write one of the stored tensors that make up `name`."""
        self.stream.add_pieces(key, shape, dtype, rounded(pieces, dtype, key))

    def close(self, dtype: torch.dtype, stop_token_ids: Iterable[int] = (), **changes: Any) -> None:
        """Copy what was not trained, such as a vision tower, and write the configs. `changes` are config fields."""
        for key, stored in self.checkpoint.unused.items():
            if isinstance(stored, LazyMatrix):
                pieces = (stored[start:stop].read().decode() for start, stop in row_ranges(*stored.shape))
                self.stream.add_pieces(key, stored.shape, dtype, pieces)
            else:
                self.stream.add(key, stored.read())
        self.stream.close()
        _write_json(self.folder / "config.json", self.config(dtype, changes))
        files = self._source.files
        code = files.folder.glob("*.py") if self._source.has_remote_code else []
        for path in [*filter(None, map(files.find, SIDE_FILES)), *code]:
            shutil.copyfile(path, self.folder / path.name)
        write_generation_config(self._source, self.folder, stop_token_ids)

    def config(self, dtype: torch.dtype, changes: dict[str, Any]) -> dict[str, Any]:
        """Return the base's `config.json` with this `dtype` and these `changes`."""
        config = deepcopy(self._source.plain_config)
        text = config.get("text_config") or config
        text |= changes
        for part in (config, *(value for key, value in config.items() if key.endswith("_config") and value)):
            if part is config or (isinstance(part, dict) and part.keys() & {"dtype", "torch_dtype"}):
                # Older servers read only the second name.
                part["dtype"] = part["torch_dtype"] = str(dtype).removeprefix("torch.")
        if "tie_word_embeddings" in changes:
            config["tie_word_embeddings"] = changes["tie_word_embeddings"]
        return config


class Elements:
    """Cuts a stream of tensors anew, by counts of elements."""

    def __init__(self, pieces: Iterable[Tensor]) -> None:
        self._pieces = iter(pieces)
        self._rest = torch.empty(0)

    def take(self, count: int) -> Iterator[Tensor]:
        """Yield the next `count` elements, as flat pieces."""
        while count:
            if not len(self._rest):
                self._rest = next(self._pieces).flatten()
            piece, self._rest = self._rest[:count], self._rest[count:]
            count -= len(piece)
            yield piece


def save_full_model(
    source: ModelSource,
    tensors: Iterable[tuple[str, Tensor]],
    folder: Path | str,
    vocab_size: int | None = None,
    stop_token_ids: Iterable[int] = (),
) -> None:
    """Write whole tensors, named as in the skeleton. Those that are not given are copied from the base."""
    writer = ModelWriter(source, Path(folder))
    checkpoint = writer.checkpoint
    remaining, dtypes = dict.fromkeys(checkpoint.tied.values()), []
    for name, tensor in tensors:
        if (name := checkpoint.tied[name]) in remaining:
            del remaining[name]
            dtypes.append((tensor.numel(), tensor.dtype))
            writer.add(name, tensor.shape, tensor.dtype, [tensor])
    for name in remaining:
        writer.add(name, checkpoint.shape(name), checkpoint.dtype(name), [checkpoint.tensor(name)])
    _, dtype = max(dtypes, key=lambda entry: entry[0], default=(0, source.dtype))
    writer.close(dtype, stop_token_ids, **({"vocab_size": vocab_size} if vocab_size else {}))


def generation_config(source: ModelSource, stop_token_ids: Iterable[int] = ()) -> dict[str, Any]:
    """Return the base's settings for generation, stopping also at the tokens that end a trained turn."""
    text_config = source.config.get_text_config()
    special = {key: getattr(text_config, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = special | (source.files.read_json("generation_config.json") or {})
    # With this flag Transformers would replace the settings by those of config.json.
    config.pop("_from_model_config", None)
    stops = config["eos_token_id"]
    stops = [stops] if isinstance(stops, int) else stops or []
    config["eos_token_id"] = list(dict.fromkeys([*map(int, stop_token_ids), *stops])) or None
    return {key: value for key, value in config.items() if value is not None}


def write_generation_config(source: ModelSource, folder: Path | str, stop_token_ids: Iterable[int] = ()) -> None:
    _write_json(Path(folder) / "generation_config.json", generation_config(source, stop_token_ids))


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
