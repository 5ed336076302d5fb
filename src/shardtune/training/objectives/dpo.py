"""Direct preference optimization, and IPO, with an optional SFT term on the chosen replies."""

from torch import Tensor

from shardtune.training.objectives.interface import Scores
from shardtune.training.objectives.pairs import PairObjective, by_side


class Dpo(PairObjective):
    def loss_and_rewards(self, scores: Scores) -> tuple[Tensor, Tensor]:
        beta = self.options.beta
        rewards = beta * scores.logratios
        if self.options.loss_type == "ipo":
            chosen, rejected = by_side(scores.logratios / scores.token_counts)
            loss = ((chosen - rejected - 1 / (2 * beta)) ** 2).sum()
        else:
            chosen, rejected = by_side(rewards)
            loss = self.preference_loss(chosen - rejected)
        return loss + self.options.rpo_alpha * self.chosen_nll(scores), rewards


OBJECTIVE = Dpo
