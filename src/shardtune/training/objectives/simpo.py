"""Simple preference optimization: a reply's reward is its mean log-probability, so no reference is needed."""

from torch import Tensor

from shardtune.training.objectives.interface import Scores
from shardtune.training.objectives.pairs import PairObjective, by_side


class Simpo(PairObjective):
    def loss_and_rewards(self, scores: Scores) -> tuple[Tensor, Tensor]:
        rewards = self.options.beta * scores.logprobs / scores.token_counts
        chosen, rejected = by_side(rewards)
        return self.preference_loss(chosen - rejected - self.options.simpo_gamma), rewards


OBJECTIVE = Simpo
