"""Each label's log-probability, from one slab of the vocabulary at a time, with no `[tokens, vocabulary]` tensor.

The label's logit is kept apart from the others: `log p = -softplus(logsumexp(others) - label)`. A confident
prediction then has a small gradient by construction, not as the difference of two rounded terms.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.utils.checkpoint import checkpoint

from shardtune.kernels.compiled import Kernel
from shardtune.kernels.cpu import block_sizes
from shardtune.kernels.matmul import linear, matmul
from shardtune.kernels.tracing import peak_rounds

# Finite, so that a slab whose only row is the label gives a weight of zero and not NaN.
_ABSENT = -1e30


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: `cap * tanh(scale * x / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def apply(self, raw: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return the logits, and their derivative divided by `scale`."""
        if self.cap is None:
            return raw * self.scale, 1.0
        bent = torch.tanh(raw * (self.scale / self.cap))
        return bent * self.cap, 1 - bent * bent


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    tokens = max(256, block_sizes(hidden).logits // len(weight))
    # A single row would be compiled anew, so it joins the chunk before it.
    starts = range(0, len(hidden) - (len(hidden) > 1), tokens)
    return [slice(start, stop) for start, stop in pairwise([*starts, len(hidden)])]


def _label_logits(products: Tensor, columns: Tensor, bias: Tensor | None) -> Tensor:
    """Return the raw logit of each label that is in this slab, and 0 for the rest."""
    inside = columns.clamp(0, products.shape[1] - 1)
    picked = products.gather(1, inside).float()
    return torch.where(inside == columns, picked if bias is None else picked + bias[inside], 0)


def _others(
    products: Tensor, columns: Tensor, bias: Tensor | None, transform: LogitTransform
) -> tuple[Tensor, Tensor | float]:
    logits, slope = transform.apply(products.float() if bias is None else products.float() + bias)
    every_column = torch.arange(products.shape[1], device=products.device, dtype=torch.float32)
    return torch.where(every_column == columns.float(), _ABSENT, logits), slope


@Kernel
def _summarize(
    products: Tensor, columns: Tensor, bias: Tensor | None, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    """Return the logsumexp of this slab's logits without the label, and the label's raw logit, each `[tokens, 1]`."""
    others, _ = _others(products, columns, bias, transform)
    return others.logsumexp(dim=1, keepdim=True), _label_logits(products, columns, bias)


@Kernel
def _weigh(
    products: Tensor, columns: Tensor, bias: Tensor | None, transform: LogitTransform
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return what `_summarize` does, the other tokens' softmax weights before their division, and its divisor."""
    logits, slope = _others(products, columns, bias, transform)
    peak = logits.amax(dim=1, keepdim=True)
    weights = torch.exp(logits - peak)
    total = weights.sum(dim=1, keepdim=True)
    return peak + total.log(), _label_logits(products, columns, bias), (weights * slope).to(products.dtype), total


@Kernel
def _blend(mean_row: Tensor, slab_sum: Tensor, total: Tensor, slab_share: Tensor) -> None:
    mean_row.add_((slab_sum * total.reciprocal() - mean_row) * slab_share)


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, value: Tensor, direction: Tensor, size: Tensor) -> Tensor:
        ctx.save_for_backward(direction, size)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        direction, size = ctx.saved_tensors
        return (direction * (grad[:, None] * size)).to(direction.dtype), None, None, None


class FrozenHeadLoss:
    """The log-probabilities of `labels`, `[tokens]`, given `hidden`, `[tokens, width]`, under a frozen head.

    It finds the gradient in the same pass, so that each slab is gathered and decoded once and multiplied twice.
    The gradient of `log p` is `(1 - p) * (the label's row - the mean of the other rows under their softmax)`.
    """

    def __init__(self, hidden: Tensor, labels: Tensor, transform: LogitTransform, compiled: bool = False) -> None:
        self.hidden, self.labels, self.transform, self.compiled = hidden, labels[:, None], transform, compiled
        self.others = hidden.new_full((len(hidden), 1), _ABSENT, dtype=torch.float32)
        self.label_logit = torch.zeros_like(self.others)
        if hidden.requires_grad:
            self.mean_row = torch.zeros_like(hidden, dtype=torch.float32)
            self.label_row = torch.zeros_like(hidden)

    @torch.no_grad()
    def add_slab(self, weight: Tensor, bias: Tensor | None, start: int) -> None:
        """Take in the head's rows from `start` on: `weight` is `[rows, width]`."""
        weigh, blend = _weigh.variant(self.compiled), _blend.variant(self.compiled)
        summarize = _summarize.variant(self.compiled)
        for rows in peak_rounds(_chunks(self.hidden, weight)):
            columns = self.labels[rows] - start
            products = matmul(self.hidden[rows], weight.T)
            if self.hidden.requires_grad:
                others, label_logit, weights, total = weigh(products, columns, bias, self.transform)
                blend(self.mean_row[rows], matmul(weights, weight), total, torch.sigmoid(others - self.others[rows]))
                inside = columns.clamp(0, len(weight) - 1)
                self.label_row[rows].addcmul_(
                    weight.index_select(0, inside[:, 0]), (inside == columns).to(weight.dtype)
                )
            else:
                others, label_logit = summarize(products, columns, bias, self.transform)
            self.others[rows] = torch.logaddexp(self.others[rows], others)
            self.label_logit[rows] += label_logit

    def logprobs(self) -> Tensor:
        """Return each label's log-probability, `[tokens]`, once every slab has been added."""
        label_logit, slope = self.transform.apply(self.label_logit)
        log_odds_against = self.others - label_logit
        value = -softplus(log_odds_against)[:, 0]
        if not self.hidden.requires_grad:
            return value
        direction = self.label_row.mul_(slope).sub_(self.mean_row)
        return _KnownGradient.apply(self.hidden, value, direction, log_odds_against.sigmoid() * self.transform.scale)


def score_trained_slab(
    hidden: Tensor,
    labels: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    start: int,
    transform: LogitTransform,
    compiled: bool = False,
) -> Tensor:
    """Return one slab's `[tokens, 2]` summary for `combine_slabs`: the other tokens' logsumexp, and the label's logit.

    The backward pass computes the logits again.
    """

    def summary(hidden: Tensor, columns: Tensor) -> Tensor:
        return torch.cat(_summarize.variant(compiled)(linear(hidden, weight), columns, bias, transform), dim=1)

    return torch.cat(
        [
            checkpoint(summary, hidden[rows], labels[rows, None] - start, use_reentrant=False, preserve_rng_state=False)
            for rows in _chunks(hidden, weight)
        ]
    )


def combine_slabs(summaries: list[Tensor], transform: LogitTransform) -> Tensor:
    """Return each label's log-probability, `[tokens]`, from every slab's summary."""
    others, label_logits = torch.stack(summaries).unbind(2)
    return -softplus(others.logsumexp(dim=0) - transform.apply(label_logits.sum(dim=0))[0])
