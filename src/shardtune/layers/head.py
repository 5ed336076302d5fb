"""The output head: logits for a user's own loop, and the labels' log-probabilities without them for the trainer."""

import torch
from torch import Tensor, nn

from shardtune.kernels.loss import FrozenHeadLoss, LogitTransform, combine_slabs, score_trained_slab
from shardtune.kernels.matmul import linear
from shardtune.kernels.projection import project
from shardtune.kernels.settings import KernelSettings
from shardtune.kernels.tracing import peak_rounds
from shardtune.layers.vocabulary import Slab, Vocabulary


class Head(Vocabulary):
    def __init__(
        self, slabs: nn.ModuleList, bias: nn.Parameter | None, dtype: torch.dtype, settings: KernelSettings
    ) -> None:
        super().__init__(slabs, dtype, settings)
        self.out_features, self.in_features = self.tokens, self.width
        self.bias = bias

    def forward(self, hidden: Tensor) -> Tensor:
        """Return the logits: `[..., width]` to `[..., vocabulary]`."""
        x = self._input(hidden.reshape(-1, self.width))
        # Shaped before they are joined, since FSDP2 warns of an output that is a view.
        parts = [slab(self._slab_logits, x).view(*hidden.shape[:-1], slab.rows) for slab in self.slabs]
        logits = torch.cat(parts, dim=-1)
        return logits if self.bias is None else logits + self.bias.to(self.dtype)

    def compute_logprobs(self, hidden: Tensor, labels: Tensor, transform: LogitTransform) -> Tensor:
        """Return the log-probability of each of `labels`, `[tokens]`, given `hidden`, `[tokens, width]`."""
        x = self._input(hidden)
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.parameters()):
            return self._logprobs_of_trained_head(x, labels, transform)
        return self._logprobs_of_frozen_head(x, labels, transform)

    def _logprobs_of_trained_head(self, x: Tensor, labels: Tensor, transform: LogitTransform) -> Tensor:
        def summarize(slab: Slab, x: Tensor) -> Tensor:
            weight, bias = self._slab_weight(slab), self._slab_bias(slab)
            return score_trained_slab(x, labels, weight, bias, slab.start, transform, self.settings.compiled)

        return combine_slabs([slab(summarize, x) for slab in self.slabs], transform)

    def _logprobs_of_frozen_head(self, x: Tensor, labels: Tensor, transform: LogitTransform) -> Tensor:
        def add(slab: Slab, loss: FrozenHeadLoss) -> None:
            loss.add_slab(self._slab_weight(slab).to(self.dtype), self._slab_bias(slab), slab.start)

        loss = FrozenHeadLoss(x, labels, transform, self.settings.compiled)
        for slab in peak_rounds(self.slabs):
            slab(add, loss)
        return loss.logprobs()

    def _slab_logits(self, slab: Slab, x: Tensor) -> Tensor:
        if slab.base and not self.active_lora and not self._token_rows_in(slab):
            return project(x, [slab.base.as_weight()], settings=self.settings)
        return linear(x, self._slab_weight(slab))

    def _input(self, hidden: Tensor) -> Tensor:
        """Return `hidden`, and beside it its product with the adapter's `a`: `[tokens, width + rank]`.

        `_slab_weight` has the adapter's `b` in the same columns, so the loss needs no case for an adapter.
        """
        x, lora = hidden.to(self.dtype), self.active_lora
        if lora is None:
            return x
        return torch.cat([x, linear(lora.drop(x), lora.a * lora.scale)], dim=1)

    def _slab_weight(self, slab: Slab) -> Tensor:
        """Return a slab's rows with what is trained in them, `[rows, width + rank]`."""
        if slab.base:
            weight = slab.base.as_weight().decode(self.dtype, self.settings.compiled)
        else:
            # Left in its own dtype, so that the backward pass keeps no copy of it.
            weight = slab.get_parameter("weight")
        if self.token_rows is not None and (own := self._token_rows_in(slab)):
            weight = weight.index_copy(0, self.token_ids[own] - slab.start, self.token_rows[own].to(weight.dtype))
        if lora := self.active_lora:
            weight = torch.cat([weight, lora.b[slab.start : slab.start + slab.rows].to(weight.dtype)], dim=1)
        return weight

    def _slab_bias(self, slab: Slab) -> Tensor | None:
        return None if self.bias is None else self.bias[slab.start : slab.start + slab.rows].float()

    def _token_rows_in(self, slab: Slab) -> list[int]:
        """Return the places in `token_rows` of this slab's tokens."""
        ids = [] if self.token_rows is None else self.token_list
        return [place for place, token in enumerate(ids) if slab.start <= token < slab.start + slab.rows]
