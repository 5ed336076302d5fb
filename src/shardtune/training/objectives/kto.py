"""Kahneman-Tversky optimization, on single replies that are labelled desirable or not."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from shardtune.data.example import IGNORED, Example, TokenSequence
from shardtune.kernels.attention.segments import upload
from shardtune.training.objectives.interface import Objective, Scores


class Kto(Objective):
    metrics = ("loss", "rewards/chosen", "rewards/rejected", "rewards/margins", "kl")

    def extra_examples(self) -> list[Example]:
        """Return each prompt with the reply of the example before it. The KL term is estimated on these."""
        sequences = [example.sequences[0] for example in self.examples]
        longest = self.options.max_length
        return [Example((_crossed(sequences[k], sequences[k - 1], longest),)) for k in range(len(sequences))]

    def look_ahead(self, logratios: Callable[[list[Example]], Tensor]) -> None:
        # One row alone has no other reply to be crossed with, and its own would cancel its reward.
        self.kl = logratios(self.extra_examples()).mean().clamp(min=0) * (len(self.examples) > 1)

    def sums(self, scores: Scores) -> list[Tensor]:
        options, logratios = self.options, scores.logratios
        is_desirable = upload([bool(example.desirable) for example in scores.examples], logratios.device, torch.bool)
        advantage = options.beta * (logratios - self.kl)
        losses = torch.where(
            is_desirable,
            options.desirable_weight * (-advantage).sigmoid(),
            options.undesirable_weight * advantage.sigmoid(),
        )
        # Each reward is a mean over the rows with its label, so this undoes the division by all rows.
        rewards = options.beta * logratios.detach() * len(self.examples)
        desirable_rows = sum(bool(example.desirable) for example in self.examples)
        chosen = (rewards * is_desirable).sum() / max(1, desirable_rows)
        rejected = (rewards * ~is_desirable).sum() / max(1, len(self.examples) - desirable_rows)
        return [losses.sum(), chosen, rejected, chosen - rejected, self.kl * len(is_desirable)]


def _crossed(prompt: TokenSequence, reply: TokenSequence, longest: int | None) -> TokenSequence:
    """Return the prompt of one sequence followed by the reply of another."""
    prompt_end, reply_start = (int(np.argmax(sequence.labels != IGNORED)) for sequence in (prompt, reply))
    return TokenSequence(
        np.concatenate([prompt.input_ids[:prompt_end], reply.input_ids[reply_start:]])[:longest],
        np.concatenate([prompt.labels[:prompt_end], reply.labels[reply_start:]])[:longest],
    )


OBJECTIVE = Kto
