"""Odds ratio preference optimization: supervised tuning on the chosen replies, plus a term for their odds."""

import torch
from torch import Tensor

from shardtune.training.objectives.interface import Scores
from shardtune.training.objectives.pairs import PairObjective, by_side


class Orpo(PairObjective):
    def loss_and_rewards(self, scores: Scores) -> tuple[Tensor, Tensor]:
        beta = self.options.beta
        mean_logprobs = scores.logprobs / scores.token_counts
        # A reply that is certain to the last bit would have infinite odds.
        log_odds = mean_logprobs - torch.log(-torch.expm1(mean_logprobs.clamp(max=-1e-12)))
        chosen, rejected = by_side(log_odds)
        return self.chosen_nll(scores) + beta * self.preference_loss(chosen - rejected), beta * mean_logprobs


OBJECTIVE = Orpo
