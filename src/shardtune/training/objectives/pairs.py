"""What the objectives on pairs of a chosen and a rejected reply have in common."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from shardtune.training.objectives.interface import Objective, Scores


class PairObjective(Objective):
    metrics = ("loss", "rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")

    def sums(self, scores: Scores) -> list[Tensor]:
        loss, rewards = self.loss_and_rewards(scores)
        chosen, rejected = by_side(rewards.detach())
        wins = (chosen > rejected).sum().to(rewards.dtype)
        return [loss, chosen.sum(), rejected.sum(), (chosen - rejected).sum(), wins]

    def loss_and_rewards(self, scores: Scores) -> tuple[Tensor, Tensor]:
        """Return the pack's sum of the loss, and each sequence's reward, `[sequences]`."""
        raise NotImplementedError

    def preference_loss(self, margins: Tensor) -> Tensor:
        """Return the sum of `-log sigmoid(margin)`, with `label_smoothing` as the weight of the opposite verdict."""
        smoothing = self.options.label_smoothing
        return (-(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)).sum()

    def chosen_nll(self, scores: Scores) -> Tensor:
        """Return the pack's part of the chosen replies' loss per token, as a sum to be divided by the step's pairs."""
        chosen, _ = by_side(scores.logprobs)
        return -chosen.sum() * len(self.examples) / self.trained_tokens


def by_side(per_sequence: Tensor) -> tuple[Tensor, Tensor]:
    """Split `[sequences]` values into the chosen and the rejected ones, each `[pairs]`."""
    return per_sequence[0::2], per_sequence[1::2]
