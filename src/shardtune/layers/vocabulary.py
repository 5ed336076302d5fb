"""The embedding and the head, cut into slabs of tokens so that neither is ever gathered whole."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, embedding

from shardtune.adapters.tuning import Tuning
from shardtune.base.matrices import Matrix
from shardtune.kernels.loss import FrozenHeadLoss, LogitTransform, combine_slabs, score_trained_slab
from shardtune.kernels.matmul import linear
from shardtune.kernels.projection import project
from shardtune.layers.frozen import Frozen, meta_parameter
from shardtune.quant.weight import WeightFormat

# Checkpoints store trained slabs by name, so this is part of their format.
SLAB_WEIGHTS = 2**25


class Slab(nn.Module):
    """Consecutive rows of the vocabulary. FSDP2 gathers them for the length of a call."""

    def __init__(self, matrix: Matrix, format: WeightFormat | None, start: int, rows: int) -> None:
        super().__init__()
        self.matrix, self.start, self.rows = matrix, start, rows
        self.base = Frozen(matrix, format, start, rows) if format else None
        self.weight = None if format else meta_parameter(rows, matrix.columns)

    def forward(self, use: Callable[["Slab", Any], Any], argument: Any) -> Any:
        return use(self, argument)

    def values(self, dtype: torch.dtype) -> Tensor:
        """Trained rows are left in their own dtype, so that the backward pass keeps no copy of them."""
        return self.base.as_weight().decode(dtype) if self.base else self.get_parameter("weight")


def cut_into_slabs(matrix: Matrix, format: WeightFormat | None, tokens: int) -> nn.ModuleList:
    """Slabs for `tokens` rows, frozen in `format` or else trained."""
    count = -(-tokens * matrix.columns // SLAB_WEIGHTS)
    step = -(-tokens // count // 64) * 64
    return nn.ModuleList(Slab(matrix, format, start, min(step, tokens - start)) for start in range(0, tokens, step))


class _Vocabulary(nn.Module):
    width: int
    # A list of `Slab`s.
    slabs: Any
    token_ids: Tensor
    _place: Tensor

    def __init__(self, slabs: nn.ModuleList, dtype: torch.dtype) -> None:
        super().__init__()
        self.slabs, self.dtype = slabs, dtype
        self.tokens, self.width = sum(slab.rows for slab in self.slabs), self.slabs[0].matrix.columns
        self.token_rows: nn.Parameter | None = None
        # Buffers stay on the device when the slabs are offloaded.
        self.register_buffer("_place", torch.empty(0, device="cpu"), persistent=False)

    def train_tokens(self, ids: list[int], rows: nn.Parameter | None = None) -> None:
        """Replace these tokens' frozen rows by trained ones."""
        self.token_list = ids
        self.token_rows = meta_parameter(len(ids), self.width) if rows is None else rows
        self.register_buffer("token_ids", torch.tensor(ids, device="cpu"), persistent=False)

    @property
    def weight(self) -> Tensor:
        """The right shape, dtype and device for the models that ask, and NaN for any that would use the values."""
        return self._place.new_full((), torch.nan, dtype=self.dtype).expand(self.tokens, self.width)


class Embedding(_Vocabulary):
    def __init__(self, original: nn.Embedding, slabs: nn.ModuleList, dtype: torch.dtype) -> None:
        super().__init__(slabs, dtype)
        self.num_embeddings, self.embedding_dim = self.tokens, self.width
        self.padding_idx, original.padding_idx = original.padding_idx, None
        del original.weight
        # Gemma and others scale the rows in a subclass, which is run on the rows that were looked up.
        self.run_original = None if type(original) is nn.Embedding else partial(_run_on_rows, original)
        # Its other tensors keep their names, as ours.
        for registry in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[registry].update(vars(original)[registry])
            vars(original)[registry] = vars(self)[registry]
        self.lora_embedding_A: nn.Parameter | None = None

    def add_adapter(self, tuning: Tuning, path: str) -> None:
        rank, self.scale = tuning.rank(path), tuning.scale(path)
        self.lora_embedding_A, self.lora_embedding_B = (
            meta_parameter(rank, self.tokens),
            meta_parameter(self.width, rank),
        )

    def forward(self, input_ids: Tensor) -> Tensor:
        ids = input_ids.flatten()
        # FSDP2 frees a trained slab in the backward pass only if one of its inputs needs a gradient.
        trained = self.slabs[0].base is None and torch.is_grad_enabled()
        rows = torch.zeros(len(ids), self.width, dtype=self.dtype, device=ids.device, requires_grad=trained)
        for slab in self.slabs:
            rows = slab(partial(self._look_up, ids), rows)
        if self.token_rows is not None:
            found, which = (ids[:, None] == self.token_ids).max(dim=1)
            rows = torch.where(found[:, None], embedding(which, self.token_rows).to(self.dtype), rows)
        if self.lora_embedding_A is not None:
            reduced = embedding(ids, self.lora_embedding_A.T, self.padding_idx)
            rows = rows + linear(reduced.to(self.dtype), self.lora_embedding_B * self.scale)
        if self.padding_idx is not None and trained:
            rows = torch.where(ids[:, None] == self.padding_idx, rows.detach(), rows)
        if self.run_original:
            rows = self.run_original(rows)
        return rows.view(*input_ids.shape, -1).clone()

    def _look_up(self, ids: Tensor, slab: Slab, rows: Tensor) -> Tensor:
        inside = (ids - slab.start).clamp(0, slab.rows - 1)
        if slab.base:
            found = slab.base.as_weight().take(inside).decode(self.dtype)
        else:
            found = embedding(inside, slab.values(self.dtype))
        return torch.where((inside + slab.start == ids)[:, None], found.to(self.dtype), rows)


def _run_on_rows(original: nn.Embedding, rows: Tensor) -> Tensor:
    vars(original)["weight"] = rows
    rows = original(torch.arange(len(rows), device=rows.device))
    del original.weight
    return rows


class Head(_Vocabulary):
    def __init__(self, slabs: nn.ModuleList, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__(slabs, dtype)
        self.out_features, self.in_features = self.tokens, self.width
        self.bias = bias
        self.lora_A: nn.Parameter | None = None
        # While set, it gets the hidden states and answers in place of the logits.
        self.intercept: Callable[[Tensor], Tensor] | None = None

    def add_adapter(self, tuning: Tuning, path: str) -> None:
        rank, self.scale, self.lora_dropout = tuning.rank(path), tuning.scale(path), tuning.lora_dropout
        self.lora_A, self.lora_B = meta_parameter(rank, self.width), meta_parameter(self.tokens, rank)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.intercept:
            return self.intercept(hidden)

        def logits(slab: Slab, x: Tensor) -> Tensor:
            if slab.base and not self._is_adapted(slab):
                return project(x, [slab.base.as_weight()], narrow=slab.base.matmul_dtype)
            return linear(x, self._slab_weight(slab))

        x = self._input(hidden.reshape(-1, self.width))
        # Shaped before they are joined, since FSDP2 warns of an output that is a view.
        out = torch.cat([slab(logits, x).view(*hidden.shape[:-1], slab.rows) for slab in self.slabs], dim=-1)
        return out if self.bias is None else out + self.bias.to(self.dtype)

    def log_probabilities(self, hidden: Tensor, labels: Tensor, transform: LogitTransform) -> Tensor:
        x = self._input(hidden)
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.parameters()):

            def summary(slab: Slab, x: Tensor) -> Tensor:
                return score_trained_slab(x, labels, self._slab_weight(slab), self._bias(slab), slab.start, transform)

            return combine_slabs([slab(summary, x) for slab in self.slabs], transform)

        def add(slab: Slab, loss: FrozenHeadLoss) -> None:
            loss.add_slab(self._slab_weight(slab).to(self.dtype), self._bias(slab), slab.start)

        loss = FrozenHeadLoss(x, labels, transform)
        for slab in self.slabs:
            slab(add, loss)
        return loss.log_probabilities()

    def _input(self, hidden: Tensor) -> Tensor:
        """An adapter becomes more columns of the input and of the weight, so the loss needs no case for it."""
        x = hidden.to(self.dtype)
        if self.lora_A is None:
            return x
        return torch.cat([x, linear(dropout(x, self.lora_dropout, self.training), self.lora_A * self.scale)], dim=1)

    def _trained_tokens(self, slab: Slab) -> list[int]:
        ids = [] if self.token_rows is None else self.token_list
        return [index for index, token in enumerate(ids) if 0 <= token - slab.start < slab.rows]

    def _is_adapted(self, slab: Slab) -> bool:
        return self.lora_A is not None or bool(self._trained_tokens(slab))

    def _slab_weight(self, slab: Slab) -> Tensor:
        weight = slab.values(self.dtype)
        if self.token_rows is not None and (own := self._trained_tokens(slab)):
            weight = weight.index_copy(0, self.token_ids[own] - slab.start, self.token_rows[own].to(weight.dtype))
        if self.lora_A is not None:
            weight = torch.cat([weight, self.lora_B[slab.start : slab.start + slab.rows].to(weight.dtype)], dim=1)
        return weight

    def _bias(self, slab: Slab) -> Tensor | None:
        return None if self.bias is None else self.bias[slab.start : slab.start + slab.rows].float()
