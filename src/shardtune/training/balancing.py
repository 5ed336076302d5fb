"""The load-balancing loss of a mixture of experts, over a whole step so that no layout can change it.

It is `experts * sum(share of tokens sent to e * mean probability of e)` over all routers and all tokens, as in
Transformers. The shares have no gradient, but belong to the whole step, so they are counted before any backward pass.
"""

import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from shardtune.adapters.choice import choose_tuning
from shardtune.adapters.tuning import Tuning
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.console import notice
from shardtune.data.packs import Pack
from shardtune.errors import UserError
from shardtune.kernels.attention.segments import upload
from shardtune.model.packed import PackedModel
from shardtune.parallel.ranks import Ranks


@dataclass(frozen=True)
class Balancing:
    """A model's balancing loss."""

    coefficient: float
    experts: int
    top_k: int
    # The path of each router, and the place of the logits among its outputs.
    routers: dict[str, int]


def choose_balancing(options: Options, source: ModelSource) -> Balancing | None:
    """Return the run's balancing loss. By default it has its family's if the routers are trained, and else none."""
    asked, config = options.router_aux_loss_coef, source.config.get_text_config()
    coefficient = getattr(config, "router_aux_loss_coef", None) if asked is None else asked
    if not coefficient:
        return None
    skeleton = source.skeleton()
    routers = _find_routers(skeleton)
    if asked is None and not any(map(partial(_is_trained, choose_tuning(options, source)[0]), routers)):
        return None
    if routers and (top_k := getattr(config, "num_experts_per_tok", None)):
        first_router = skeleton.get_submodule(next(iter(routers)))
        experts = len(next(weight for weight in first_router.parameters() if weight.ndim == 2))
        balancing = Balancing(coefficient, experts, top_k, routers)
        if _agrees_with_the_family(balancing, skeleton):
            return balancing
    reason = f"{options.model} has no load-balancing loss that shardtune can compute"
    if asked is not None:
        raise UserError(f"router_aux_loss_coef is {asked}, and {reason}. Remove it.")
    notice(f"The routers are trained without router_aux_loss_coef: {reason}.")
    return None


def _find_routers(skeleton: PreTrainedModel) -> dict[str, int]:
    """Return the modules whose outputs Transformers would record as `router_logits`."""
    models = [module for module in skeleton.modules() if isinstance(module, PreTrainedModel)]
    recorders = [model.can_record_outputs.get("router_logits") for model in models]
    return {
        path: recorder.index
        for recorder in recorders
        if getattr(recorder, "target_class", None)
        for path, module in skeleton.named_modules()
        if isinstance(module, recorder.target_class) and (recorder.layer_name or "") in path
    }


def _is_trained(tuning: Tuning, router: str) -> bool:
    targets = (*tuning.target_modules, *tuning.target_parameters)
    return tuning.trains_whole(router) or any(f"{target}.".startswith(f"{router}.") for target in targets)


def _agrees_with_the_family(balancing: Balancing, skeleton: PreTrainedModel) -> bool:
    """Return whether the family's own function gives our loss for random logits of two routers."""
    function = getattr(sys.modules[type(skeleton).__module__], "load_balancing_loss_func", None)
    logits = 3 * torch.randn(2, 9, balancing.experts, generator=torch.Generator().manual_seed(0))
    weights = torch.ones(18)
    counts = _count_choices(logits.flatten(0, 1), weights, balancing.top_k)
    ours = balancing.experts * counts @ _sum_probabilities(logits.flatten(0, 1), weights) / len(weights) ** 2
    try:
        return bool(function and torch.isclose(function(tuple(logits), balancing.experts, balancing.top_k), ours))
    except (TypeError, ValueError, RuntimeError):  # It takes other arguments.
        return False


def _count_choices(logits: Tensor, weights: Tensor, top_k: int) -> Tensor:
    """Return the weight of the tokens that choose each expert: `[tokens, experts]` and `[tokens]` to `[experts]`."""
    chosen = logits.detach().topk(top_k).indices.flatten()
    return weights.new_zeros(logits.shape[1]).index_add_(0, chosen, weights.repeat_interleave(top_k))


def _sum_probabilities(logits: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sum of each expert's probability: `[tokens, experts]` and `[tokens]` to `[experts]`."""
    return weights @ logits.float().softmax(dim=1)


class StepBalance:
    """The balancing loss of one step. Call `count_ahead` on all packs but the first, then `forward` on each."""

    def __init__(self, balancing: Balancing, model: PackedModel, ranks: Ranks) -> None:
        self.balancing, self._model, self._ranks = balancing, model, ranks
        # This rank's part of the loss so far, without its coefficient.
        self.own_loss = torch.zeros((), dtype=torch.float64, device=ranks.device)
        self._counts = torch.zeros(balancing.experts, dtype=torch.float64, device=ranks.device)
        # What a unit of each expert's probability adds to the loss, once the whole step has been counted.
        self._slopes: Tensor | None = None

    def count_ahead(self, pack: Pack) -> None:
        """Count a later pack's choices of experts, at the cost of one more forward pass."""
        _, router_logits, weights = self._run(pack)
        self._count(router_logits, weights)

    def forward(self, pack: Pack) -> tuple[Tensor, Tensor]:
        """Return the model's output, and the pack's part of the loss times its coefficient."""
        token_logprobs, router_logits, weights = self._run(pack)
        if self._slopes is None:
            self._count(router_logits, weights)
            counts = self._ranks.sum(self._counts)
            routed_tokens = counts.sum() / self.balancing.top_k
            self._slopes = self.balancing.experts * counts / routed_tokens**2
        # Recomputed, so that only the logits are kept until the backward pass.
        sums = [checkpoint(_sum_probabilities, logits, weights, use_reentrant=False) for logits in router_logits]
        loss = torch.stack(sums).double().sum(dim=0) @ self._slopes
        self.own_loss += loss.detach()
        return token_logprobs, self.balancing.coefficient * loss

    def _count(self, router_logits: list[Tensor], weights: Tensor) -> None:
        for logits in router_logits:
            self._counts += _count_choices(logits, weights, self.balancing.top_k)

    def _run(self, pack: Pack) -> tuple[Tensor, list[Tensor], Tensor]:
        """Return the model's output, each router's `[rows, experts]` logits, and the number of tokens in each row."""
        # An MLP that runs in chunks calls its router once for each.
        chunks: dict[nn.Module, list[Tensor]] = defaultdict(list)

        def record(index: int, router: nn.Module, _: Any, output: Any) -> None:
            logits = output[index] if isinstance(output, tuple) else output
            chunks[router].append(logits.view(len(pack.input_ids), -1, self.balancing.experts))

        hooks = [
            self._model.model.get_submodule(path).register_forward_hook(partial(record, index))
            for path, index in self.balancing.routers.items()
        ]
        try:
            token_logprobs = self._model(pack)
        finally:
            for hook in hooks:
                hook.remove()
        # A filler stands for no tokens.
        weights = upload(pack.row_uses * bool(pack.examples), self._ranks.device, torch.float32)
        return token_logprobs, [torch.cat(parts, dim=1).flatten(0, 1) for parts in chunks.values()], weights
