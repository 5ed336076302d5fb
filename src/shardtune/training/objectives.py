"""The objectives, each a small function of its sequences' log-probabilities.

An objective is made for one step, and gives each pack's share of that step's loss and metrics. The shares of all
packs on all ranks add up to the result, however the step was cut.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from shardtune.config.options import Options
from shardtune.data.example import IGNORED, Example, TokenSequence

_REWARDS = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")


@dataclass(frozen=True)
class Scores:
    """One value for each sequence of a pack. A pair's chosen sequence comes before its rejected one."""

    log_probability: Tensor
    trained_tokens: Tensor
    # The log-probability less the reference's, where the objective has a reference.
    gain: Tensor
    desirable: Tensor


class Objective:
    metrics: tuple[str, ...] = ("loss",)
    needs_reference = False

    def __init__(self, options: Options, examples: Sequence[Example]) -> None:
        self.options, self.examples = options, examples

    def extra_examples(self) -> list[Example]:
        """Examples that are scored before the step, without a gradient, for `look_ahead`."""
        return []

    def look_ahead(self, gains: Callable[[list[Example]], Tensor]) -> None:
        pass

    def weight(self) -> int:
        """What the loss is a mean over, so that several steps' results can be averaged."""
        return len(self.examples)

    def shares(self, scores: Scores) -> list[Tensor]:
        """The pack's part of each of `metrics`, before the division by `weight`."""
        raise NotImplementedError


class Sft(Objective):
    def weight(self) -> int:
        return max(1, sum(example.sequences[0].trained_tokens for example in self.examples))

    def shares(self, scores: Scores) -> list[Tensor]:
        return [-scores.log_probability.sum()]


def _reward_sums(rewards: Tensor) -> list[Tensor]:
    chosen, rejected = rewards.detach().view(-1, 2).T
    return [chosen.sum(), rejected.sum(), (chosen - rejected).sum(), (chosen > rejected).sum().to(rewards.dtype)]


class Dpo(Objective):
    metrics = ("loss", *_REWARDS)
    needs_reference = True

    def shares(self, scores: Scores) -> list[Tensor]:
        beta, smoothing = self.options.beta, self.options.label_smoothing
        if self.options.loss_type == "ipo":
            chosen, rejected = (scores.gain / scores.trained_tokens).view(-1, 2).T
            losses = (chosen - rejected - 1 / (2 * beta)) ** 2
        else:
            chosen, rejected = (beta * scores.gain).view(-1, 2).T
            losses = -(1 - smoothing) * logsigmoid(chosen - rejected) - smoothing * logsigmoid(rejected - chosen)
        return [losses.sum(), *_reward_sums(beta * scores.gain)]


class Orpo(Objective):
    metrics = ("loss", *_REWARDS)

    def shares(self, scores: Scores) -> list[Tensor]:
        means = scores.log_probability / scores.trained_tokens
        # A reply that is certain to the last bit would have infinite odds.
        chosen, rejected = (means - torch.log(-torch.expm1(means.clamp(max=-1e-12)))).view(-1, 2).T
        chosen_tokens = max(1, sum(example.sequences[0].trained_tokens for example in self.examples))
        likelihood = scores.log_probability[::2].sum() * len(self.examples) / chosen_tokens
        loss = -likelihood - self.options.beta * logsigmoid(chosen - rejected).sum()
        return [loss, *_reward_sums(self.options.beta * means)]


class Kto(Objective):
    metrics = ("loss", *_REWARDS[:3], "kl")
    needs_reference = True

    def extra_examples(self) -> list[Example]:
        """Each prompt with the reply of the example before it."""
        sequences = [example.sequences[0] for example in self.examples]
        longest = self.options.max_length
        return [Example((_crossed(sequences[k], sequences[k - 1], longest),)) for k in range(len(sequences))]

    def look_ahead(self, gains: Callable[[list[Example]], Tensor]) -> None:
        # One row alone has no other reply to be crossed with, and its own would cancel its reward.
        self.kl = gains(self.extra_examples()).mean().clamp(min=0) * (len(self.examples) > 1)

    def shares(self, scores: Scores) -> list[Tensor]:
        options, desirable = self.options, scores.desirable
        advantage = options.beta * (scores.gain - self.kl)
        losses = torch.where(
            desirable,
            options.desirable_weight * (-advantage).sigmoid(),
            options.undesirable_weight * advantage.sigmoid(),
        )
        rewards = options.beta * scores.gain.detach() * len(self.examples)
        wanted = sum(bool(example.desirable) for example in self.examples)
        chosen = (rewards * desirable).sum() / max(1, wanted)
        rejected = (rewards * ~desirable).sum() / max(1, len(self.examples) - wanted)
        return [losses.sum(), chosen, rejected, chosen - rejected, self.kl * len(desirable)]


def _crossed(prompt: TokenSequence, reply: TokenSequence, longest: int | None) -> TokenSequence:
    prompt_end, reply_start = (int(np.argmax(sequence.labels != IGNORED)) for sequence in (prompt, reply))
    return TokenSequence(
        np.concatenate([prompt.input_ids[:prompt_end], reply.input_ids[reply_start:]])[:longest],
        np.concatenate([prompt.labels[:prompt_end], reply.labels[reply_start:]])[:longest],
    )


OBJECTIVES: dict[str, type[Objective]] = {"sft": Sft, "dpo": Dpo, "orpo": Orpo, "kto": Kto}
