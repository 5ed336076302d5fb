"""The trained model's tensors: the base with what was trained folded in, a piece at a time."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor

from shardtune.adapters.lora import factors_by_expert
from shardtune.adapters.names import (
    EMBEDDING_A,
    EMBEDDING_B,
    LORA_A,
    LORA_B,
    MAGNITUDE,
    TOKEN_ROWS,
    is_lora,
    logical_name,
    peft_key,
    split_key,
)
from shardtune.adapters.peft_files import vocabulary_paths
from shardtune.adapters.tuning import Tuning
from shardtune.base.matrices import Matrix
from shardtune.base.source import ModelSource
from shardtune.checkpoints.manifest import read_checkpoint_weights
from shardtune.errors import UserError
from shardtune.export.writer import row_ranges
from shardtune.layers.experts import has_swapped_factors
from shardtune.model.load import stored_rows


@dataclass(frozen=True)
class _Edit:
    """What changes one tensor of the base, in this order: the name of its replacement, and keys of the adapter."""

    whole: str | None
    token_rows: str | None
    lora_a: str | None
    lora_b: str | None
    magnitude: str | None


class TrainedModel:
    """The base with a run's training folded in, read a piece at a time. `names` are the tensors to store.

    `adapter` has PEFT's keys, and `whole` replaces tensors of the base by name. Both may be empty.
    """

    def __init__(
        self, source: ModelSource, tuning: Tuning, adapter: Mapping[str, Tensor], whole: Mapping[str, Tensor]
    ) -> None:
        self.source, self.checkpoint = source, source.open()
        self._tuning, self._adapter, self._whole = tuning, adapter, whole
        self._embedding, self._head = vocabulary_paths(self.checkpoint.skeleton)
        self.vocab_size = tuning.vocab_size or self.checkpoint.shape(f"{self._embedding}.weight")[0]
        tied, twins = self.checkpoint.tied, defaultdict(list)
        for name, first in tied.items():
            if not self._is_trained_apart(name):
                twins[first].append(name)
        self._edits = {
            name: self._edit(name, [name] if self._is_trained_apart(name) else twins[first])
            for name, first in tied.items()
        }
        used = {key for edit in self._edits.values() for key in astuple(edit)}
        stray = [key for key in adapter if is_lora(key) and key not in used] + [key for key in whole if key not in tied]
        if stray:
            raise self._misfit(f"it has no place for {stray[0]}")
        # A tensor that was tied needs a copy of its own once it differs from its twin.
        self.names = [name for name in tied if tied[name] == name or self._edits[name] != self._edits[tied[name]]]
        for name in self.names:
            self._factors(name)

    @property
    def config_changes(self) -> dict[str, Any]:
        """The fields of `config.json` that training changed."""
        is_untied = any(self.checkpoint.tied[name] != name for name in self.names)
        changes: dict[str, Any] = {"tie_word_embeddings": False} if is_untied else {}
        return changes | ({"vocab_size": self.vocab_size} if self._tuning.vocab_size else {})

    @property
    def trained_token_ids(self) -> set[int]:
        """The tokens whose own rows were trained."""
        return {token for tokens in self._tuning.trainable_token_indices.values() for token in tokens}

    def shape(self, name: str) -> tuple[int, ...]:
        shape = self.checkpoint.shape(name)
        return (self.vocab_size, *shape[1:]) if self._tuning.vocab_size and self._is_vocabulary(name) else shape

    def pieces(self, name: str) -> Iterator[Tensor]:
        """Yield the tensor's elements in order. Pieces of a matrix that is not transposed are runs of its rows."""
        edit, shape, matrix = self._edits[name], self.shape(name), self.checkpoint.matrices.get(name)
        given = {name: self._whole[edit.whole]} if edit.whole else {}
        # Added tokens may give the embedding and the head more rows.
        fixed_axes = slice(1, None) if self._is_vocabulary(name) else slice(None)
        if given and given[name].shape[fixed_axes] != shape[fixed_axes]:
            raise self._misfit(f"{edit.whole} has shape {list(given[name].shape)}")
        if not shape:
            yield given[name] if given else self.checkpoint.tensor(name)
        elif given or matrix is None or not (matrix.is_quantizable and self._needs_decoding(matrix)):
            for start, stop in row_ranges(shape[0], math.prod(shape[1:])):
                yield self._edited(name, stored_rows(self.checkpoint, given, name, start, stop), start)
        else:
            rows = matrix.rows // max(matrix.experts, 1)
            for first in range(0, matrix.rows, rows):
                pieces = (
                    self._edited(name, self.checkpoint.matrix_rows(matrix, start, stop).decode(), start)
                    for start, stop in row_ranges(rows, matrix.columns, first)
                )
                yield from [torch.cat(list(pieces)).T] if matrix.transposed else pieces

    def _needs_decoding(self, matrix: Matrix) -> bool:
        return bool(self._edits[matrix.name].lora_a or self.checkpoint.format(matrix).bits)

    def _is_vocabulary(self, name: str) -> bool:
        return name.rpartition(".")[0] in (self._embedding, self._head)

    def _is_trained_apart(self, name: str) -> bool:
        """Return whether this tensor was trained apart from those tied to it.

        As in PEFT, training one of two tied modules unties them, unless the tuning keeps them together.
        """
        tuning = self._tuning
        return tuning.trains_whole(name.rpartition(".")[0]) and not (tuning.full or tuning.ensure_weight_tying)

    def _path(self, name: str) -> str:
        """Return what the tuning calls the adapter of this tensor."""
        return name if name in self._tuning.target_parameters else name.removesuffix(".weight")

    def _edit(self, name: str, twins: list[str]) -> _Edit:
        """Return what changes the tensor `name`. What replaces one of its tied `twins` replaces it too."""

        def key(attribute: str, name: str = name) -> str | None:
            key = peft_key(f"{self._path(name)}.{attribute}", self._tuning.target_parameters)
            return key if key in self._adapter else None

        whole = next((twin for twin in twins if twin in self._whole), None)
        token_rows = next(filter(None, (key(TOKEN_ROWS, twin) for twin in twins)), None)
        lora_a, lora_b = key(LORA_A) or key(EMBEDDING_A), key(LORA_B) or key(EMBEDDING_B)
        return _Edit(whole, token_rows, lora_a, lora_b, key(MAGNITUDE))

    def _factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        """Return `[experts, rank, inputs]` and `[experts, outputs, rank]`, with one expert for any other layer."""
        edit, matrix = self._edits[name], self.checkpoint.matrices.get(name)
        if not (edit.lora_a or edit.lora_b):
            return None
        experts, rank = max(matrix.experts if matrix else 0, 1), self._tuning.rank(self._path(name))
        rows, columns = self.shape(name)[-2:]
        if matrix and matrix.transposed:
            rows, columns = columns, rows
        holder = self.checkpoint.skeleton.get_submodule(name.rpartition(".")[0])
        # PEFT's `B @ A` is [inputs, outputs] for an embedding, and for some families' experts.
        is_swapped = self._path(name) == self._embedding or (
            matrix and matrix.experts and has_swapped_factors(matrix, holder)
        )
        if is_swapped:
            rows, columns = columns, rows
        for key, shape in ((edit.lora_a, (experts * rank, columns)), (edit.lora_b, (rows, rank * experts))):
            if key is None or self._adapter[key].shape != shape:
                raise self._misfit(f"{name} needs a factor of shape {list(shape)}")
        a, b = self._adapter[str(edit.lora_a)], self._adapter[str(edit.lora_b)]
        return factors_by_expert(a, b, experts, bool(is_swapped))

    def _misfit(self, reason: str) -> UserError:
        return UserError(f"the adapter does not fit {self.source.name}: {reason}.")

    def _edited(self, name: str, values: Tensor, start: int) -> Tensor:
        """Return the rows from `start` with trained tokens, LoRA's update and DoRA's magnitude applied.

        For a matrix, `values` are rows of one expert in the [outputs, inputs] orientation.
        """
        edit, stop = self._edits[name], start + len(values)
        if edit.token_rows:
            path, _ = split_key(edit.token_rows)
            rows = self._adapter[edit.token_rows]
            tokens = torch.tensor(self._tuning.trainable_token_indices[path])
            inside = (tokens >= start) & (tokens < stop)
            values = values.float().index_copy(0, tokens[inside] - start, rows[inside].float())
        if factors := self._factors(name):
            down, up = factors
            expert, first = divmod(start, up.shape[1])
            up, scale = up[expert, first : first + len(values)], self._tuning.scale(self._path(name))
            values = values.float().addmm(up.float(), down[expert].float(), alpha=scale)
        if edit.magnitude:
            norms = values.norm(dim=1, keepdim=True).clamp(min=1e-30)
            values *= self._adapter[edit.magnitude][start:stop, None] / norms
        return values


class FullCheckpoint(Mapping[str, Tensor]):
    """The weights in a checkpoint of full tuning, each read when it is asked for."""

    def __init__(self, folder: str) -> None:
        self._weights = read_checkpoint_weights(folder)
        self._slabs: dict[str, list[str]] = {}
        for name in sorted(self._weights, key=lambda name: (len(name), name)):
            self._slabs.setdefault(logical_name(name), []).append(name)

    def __getitem__(self, name: str) -> Tensor:
        slabs = [self._weights[slab] for slab in self._slabs[name]]
        return slabs[0] if len(slabs) == 1 else torch.cat(slabs)

    def __contains__(self, name: object) -> bool:
        return name in self._slabs

    def __iter__(self) -> Iterator[str]:
        return iter(self._slabs)

    def __len__(self) -> int:
        return len(self._slabs)
