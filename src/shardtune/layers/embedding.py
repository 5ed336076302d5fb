"""The input embedding."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from shardtune.kernels.matmul import linear
from shardtune.kernels.settings import KernelSettings
from shardtune.kernels.tracing import peak_rounds
from shardtune.layers.overrides import overriding
from shardtune.layers.vocabulary import Slab, Vocabulary


class Embedding(Vocabulary):
    def __init__(
        self, original: nn.Embedding, slabs: nn.ModuleList, dtype: torch.dtype, settings: KernelSettings
    ) -> None:
        super().__init__(slabs, dtype, settings)
        self.num_embeddings, self.embedding_dim = self.tokens, self.width
        self.padding_idx, original.padding_idx = original.padding_idx, None
        del original.weight
        # Gemma and others scale the rows in a subclass, which is run on the rows that were looked up.
        self.run_original = None if type(original) is nn.Embedding else partial(_run_on_rows, original)
        # The subclass's other tensors become ours under the same names, and it goes on seeing them.
        for registry in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[registry].update(vars(original)[registry])
            vars(original)[registry] = vars(self)[registry]

    def forward(self, input_ids: Tensor) -> Tensor:
        """Return each token's row: `[...]` to `[..., width]`."""
        ids = input_ids.flatten()
        # FSDP2 frees a trained slab in the backward pass only if one of its inputs needs a gradient.
        is_trained = self.slabs[0].base is None and torch.is_grad_enabled()
        rows = torch.zeros(len(ids), self.width, dtype=self.dtype, device=ids.device, requires_grad=is_trained)
        for slab in peak_rounds(self.slabs):
            rows = slab(partial(self._look_up, ids), rows)
        if self.token_rows is not None:
            has_own_row, own_row = (ids[:, None] == self.token_ids).max(dim=1)
            rows = torch.where(has_own_row[:, None], embedding(own_row, self.token_rows).to(self.dtype), rows)
        if lora := self.active_lora:
            reduced = embedding(ids, lora.a.T, self.padding_idx)
            rows = rows + linear(reduced.to(self.dtype), lora.b * lora.scale)
        if self.padding_idx is not None and is_trained:
            rows = torch.where(ids[:, None] == self.padding_idx, rows.detach(), rows)
        if self.run_original:
            rows = self.run_original(rows)
        return rows.view(*input_ids.shape, -1).clone()

    def _look_up(self, ids: Tensor, slab: Slab, rows: Tensor) -> Tensor:
        """Return `rows`, `[tokens, width]`, with those of the tokens in this slab filled in."""
        nearest = (ids - slab.start).clamp(0, slab.rows - 1)
        if slab.base:
            found = slab.base.as_weight().take(nearest).decode(self.dtype, self.settings.compiled)
        else:
            found = embedding(nearest, slab.get_parameter("weight"))
        is_in_slab = nearest + slab.start == ids
        return torch.where(is_in_slab[:, None], found.to(self.dtype), rows)


def _run_on_rows(original: nn.Embedding, rows: Tensor) -> Tensor:
    """Run the model's own embedding class as if `rows` were its whole weight, and each were looked up once."""
    with overriding(original, weight=rows):
        return original(torch.arange(len(rows), device=rows.device))
