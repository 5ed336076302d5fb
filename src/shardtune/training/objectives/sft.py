"""Supervised fine-tuning: the cross-entropy of the trained tokens."""

from torch import Tensor

from shardtune.training.objectives.interface import Objective, Scores


class Sft(Objective):
    def sums(self, scores: Scores) -> list[Tensor]:
        return [-scores.token_logprobs.sum()]


OBJECTIVE = Sft
