"""What only a data set as a whole can tell about one of its rows."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from shardtune.data.rows.choices import possible_firsts
from shardtune.data.rows.fields import Fields
from shardtune.data.rows.labels import Meaning, meaning_of_labels


class DatasetScan:
    """Answers questions about a data set as a whole.

    Each question reads `rows` from the start, once, when a row first raises it. Most data sets raise none.
    """

    def __init__(self, rows: Callable[[], Iterable[Fields]]) -> None:
        self._rows = rows
        self._meanings: dict[str, Meaning] = {}

    @cached_property
    def first_options(self) -> set[int | None]:
        """The numbers that the answers may count a row's options from, as `possible_firsts` gives them."""
        return possible_firsts(self._rows())

    def meaning_of(self, false_label: Any) -> Meaning:
        """Return whether this false label rejects a reply, or is one of the data set's classes."""
        if (key := str(false_label)) not in self._meanings:
            self._meanings[key] = meaning_of_labels(self._rows(), false_label)
        return self._meanings[key]
