"""What an objective declares about itself, so that the data, the plan and the step never ask for its name."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ObjectiveTraits:
    # What an example is: replies to imitate, a chosen and a rejected reply, or one reply with a true or false label.
    rows: Literal["replies", "pairs", "labelled"]
    # The options that only some objectives read. Giving any other of those is an error.
    options: tuple[str, ...] = ()
    # What the loss is a mean over.
    mean_over: Literal["tokens", "examples"] = "examples"
    # As in TRL, preferences are learned without dropout, which would blur their small differences.
    dropout: bool = False
    # It also scores each prompt with the reply of another example of the same step.
    crosses_examples: bool = False

    @property
    def needs_reference(self) -> bool:
        return "reference" in self.options

    @property
    def is_preference(self) -> bool:
        """Whether it learns from verdicts on a conversation's last reply."""
        return self.rows != "replies"

    @property
    def sequences_per_example(self) -> int:
        return 2 if self.rows == "pairs" else 1
