"""What the data stage hands to training."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

IGNORED = -100


@dataclass(frozen=True)
class TokenSequence:
    """Token ids, and for each the id itself where it is trained or `IGNORED`. Labels are not shifted."""

    input_ids: np.ndarray
    labels: np.ndarray
    # Further values for each token, `[tokens, ...]`, which an objective reads at the trained ones.
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def trained_positions(self) -> np.ndarray:
        # Nothing predicts the first token.
        return np.flatnonzero(self.labels[1:] != IGNORED) + 1

    @property
    def trained_tokens(self) -> int:
        return len(self.trained_positions)


@dataclass(frozen=True)
class Example:
    """One sequence, with a verdict for labelled rows, or the chosen and the rejected sequence of a pair."""

    sequences: tuple[TokenSequence, ...]
    desirable: bool | None = None
