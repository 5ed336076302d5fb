"""What an objective is given, and what it returns.

An objective is made for one step, and gives each pack's sum of the loss and of the other metrics. Those of all packs
on all ranks add up to the result, however the step was cut.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from shardtune.config.options import Options
from shardtune.data.example import Example, TokenSequence
from shardtune.kernels.attention.segments import upload


@dataclass(frozen=True)
class Scores:
    """What the model makes of some examples. A pair's chosen sequence comes before its rejected one."""

    examples: Sequence[Example]
    # `[trained tokens]`, one sequence after another.
    token_logprobs: Tensor
    # `[sequences]`, if the objective has a reference.
    reference_logprobs: Tensor | None = None

    @cached_property
    def sequences(self) -> list[TokenSequence]:
        return [sequence for example in self.examples for sequence in example.sequences]

    @cached_property
    def logprobs(self) -> Tensor:
        """Each sequence's log-probability, `[sequences]`."""
        return self.sum_by_sequence(self.token_logprobs)

    @cached_property
    def logratios(self) -> Tensor:
        """Each sequence's log-probability less the reference's, `[sequences]`."""
        assert self.reference_logprobs is not None, "the objective's traits do not list the option `reference`"
        return self.logprobs - self.reference_logprobs

    @cached_property
    def token_counts(self) -> Tensor:
        """Each sequence's number of trained tokens, or 1 if it has none, `[sequences]`."""
        return upload([max(1, sequence.trained_tokens) for sequence in self.sequences], self.token_logprobs.device)

    def column(self, name: str) -> Tensor:
        """Return one of the sequences' `columns` at the trained tokens, `[trained tokens, ...]`."""
        values = np.concatenate([sequence.columns[name][sequence.trained_positions] for sequence in self.sequences])
        return upload(values, self.token_logprobs.device, torch.as_tensor(values).dtype)

    def sum_by_sequence(self, per_token: Tensor) -> Tensor:
        """Add up `[trained tokens]` values to `[sequences]`."""
        counts = [sequence.trained_tokens for sequence in self.sequences]
        owners = upload(np.arange(len(counts)).repeat(counts), per_token.device)
        return per_token.new_zeros(len(counts)).index_add(0, owners, per_token)


class Objective:
    """The loss of one step, whose `examples` are those of all ranks."""

    metrics: tuple[str, ...] = ("loss",)

    def __init__(self, options: Options, examples: Sequence[Example]) -> None:
        self.options, self.examples = options, examples

    @cached_property
    def trained_tokens(self) -> int:
        """The trained tokens of each example's first sequence, which of a pair is the chosen one. At least 1."""
        return max(1, sum(example.sequences[0].trained_tokens for example in self.examples))

    @property
    def denominator(self) -> int:
        """What each of the `sums` is divided by."""
        return self.trained_tokens if self.options.objective_traits.mean_over == "tokens" else len(self.examples)

    def extra_examples(self) -> list[Example]:
        """Return the examples that `look_ahead` will score, so that the reference can score them first."""
        return []

    def look_ahead(self, logratios: Callable[[list[Example]], Tensor]) -> None:
        """Work out what the whole step shares, before its first pack. `logratios` scores without a gradient."""

    def sums(self, scores: Scores) -> list[Tensor]:
        """Return one pack's sum of each of `metrics`."""
        raise NotImplementedError
