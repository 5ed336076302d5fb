"""A step's examples, dealt to the ranks by cost and laid out as packs without padding."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardtune.data.balance import PrefixTree, balanced_groups
from shardtune.data.example import Example, TokenSequence

# Attention may copy a shared prefix's keys for each sequence, so a pack's sequences, counted whole, are limited too.
MOST_SHARING = 4


def no_rope_scaling(length: int) -> Hashable:
    return None


@dataclass(frozen=True)
class Packing:
    """How a model lets its examples be laid out."""

    # Attention can be kept inside each sequence of a pack. Otherwise a pack is one example, a sequence to a row.
    padding_free: bool = True
    shares_prefixes: bool = True
    # Where the longest position picks the rotary frequencies, only lengths of one bucket can run together.
    rope_bucket: Callable[[int], Hashable] = no_rope_scaling
    # An example with a longer sequence gets a pack of its own. Sparse attention is dense up to this length.
    longest_packed: int | None = None

    def one_example_a_pack(self) -> "Packing":
        return replace(self, padding_free=False, shares_prefixes=False)

    def for_length(self, length: int) -> "Packing":
        """Return the packing of examples whose longest sequence has `length` tokens."""
        return self if self.longest_packed is None or length <= self.longest_packed else self.one_example_a_pack()

    # Also run the tokens that no label sees, for a loss that counts every token.
    keeps_every_token: bool = False


@dataclass(frozen=True)
class Pack:
    """The input of one forward pass, and how to read its output. A "row" is a token's place in the flattened input."""

    # `[batch, length]`. The batch is 1 if the pack is padding-free.
    input_ids: np.ndarray
    position_ids: np.ndarray
    # For each segment, the rows of its whole sequence, and how many of them are its own and not a shared prefix.
    paths: list[np.ndarray]
    own_counts: list[int]
    # For each row, the number of sequences that it is a token of. 0 is padding.
    row_uses: np.ndarray
    # The distinct predictions: row `prediction_rows[k]` is to predict token `prediction_labels[k]`.
    prediction_rows: np.ndarray
    prediction_labels: np.ndarray
    # For each trained token, one sequence after another, the `k` of its prediction.
    token_predictions: np.ndarray
    # The places, among the step's examples, of those whose sequences these are. Empty on a rank without work.
    examples: list[int]
    padding_free: bool = True


class _Layout(NamedTuple):
    """Where a pack's sequences lie."""

    shape: tuple[int, int]
    # Each sequence's rows.
    paths: list[np.ndarray]
    # In the order of the rows, the number of each sequence that has rows of its own, and how many.
    own_counts: dict[int, int]


def deal_packs(examples: Sequence[Example], rank: int, ranks: int, pack_tokens: int, packing: Packing) -> list[Pack]:
    """Return this rank's packs. Every rank gets the same number, so that all take part in every collective."""
    buckets = defaultdict(list)
    for index, example in enumerate(examples):
        length = max(map(len, example.sequences))
        buckets[packing.for_length(length), packing.rope_bucket(length)].append(index)
    groups = []
    for (their_packing, _), members in buckets.items():
        inputs = [
            [_needed_tokens(sequence, their_packing) for sequence in examples[index].sequences] for index in members
        ]
        for group in _group_into_packs(inputs, ranks, pack_tokens, their_packing):
            groups.append([members[place] for place in group])
    packs = [build_pack(examples, group, packing) for group in groups[rank::ranks]]
    if len(packs) * ranks < len(groups):
        # Two predictions, since a size of one would compile every kernel again.
        packs.append(replace(build_pack([filler_example(3)], [0], packing), examples=[]))
    return packs


def build_pack(examples: Sequence[Example], chosen: list[int], packing: Packing) -> Pack:
    """Lay out the examples at the places `chosen` as one pack."""
    sequences = [sequence for index in chosen for sequence in examples[index].sequences]
    packing = packing.for_length(max(map(len, sequences)))
    inputs = [_needed_tokens(sequence, packing) for sequence in sequences]
    layout = _as_prefix_tree(inputs, packing) if packing.padding_free else _as_padded_batch(inputs)

    input_ids, position_ids = np.zeros(layout.shape, np.int64), np.zeros(layout.shape, np.int64)
    rows, labels = [], []
    for sequence, tokens, path in zip(sequences, inputs, layout.paths, strict=True):
        input_ids.flat[path] = tokens
        position_ids.flat[path] = np.arange(len(path))
        trained = sequence.trained_positions
        rows.append(path[trained - 1])
        labels.append(sequence.labels[trained])

    # Sequences that train on a shared prefix need its predictions once. Each row and label become one number.
    predictions = np.concatenate(rows) << 32 | np.concatenate(labels)
    distinct, token_predictions = np.unique(predictions, return_inverse=True)
    return Pack(
        input_ids=input_ids,
        position_ids=position_ids,
        paths=[layout.paths[index] for index in layout.own_counts],
        own_counts=list(layout.own_counts.values()),
        row_uses=np.bincount(np.concatenate(layout.paths), minlength=input_ids.size),
        prediction_rows=distinct >> 32,
        prediction_labels=distinct & 0xFFFFFFFF,
        token_predictions=token_predictions,
        examples=chosen,
        padding_free=packing.padding_free,
    )


def filler_example(tokens: int, first_token: int = 0) -> Example:
    """Return an example that trains on `tokens` tokens of nothing in particular."""
    ids = np.zeros(tokens, np.int32)
    ids[0] = first_token
    return Example((TokenSequence(ids, ids),))


def _needed_tokens(sequence: TokenSequence, packing: Packing) -> np.ndarray:
    """Return the tokens that the loss can see: those before the last label."""
    # Sparse attention, for one, chooses its keys by the length of the sequence.
    if packing.keeps_every_token or not packing.padding_free:
        return sequence.input_ids
    trained = sequence.trained_positions
    needed = int(trained[-1]) if len(trained) else 1
    has_same_frequencies = packing.rope_bucket(needed) == packing.rope_bucket(len(sequence))
    return sequence.input_ids[:needed] if has_same_frequencies else sequence.input_ids


def _as_prefix_tree(inputs: list[np.ndarray], packing: Packing) -> _Layout:
    """Lay the sequences end to end, each without the prefix that it shares with the one before."""
    previous_path = np.empty(0, np.int64)
    paths, own_counts = [previous_path] * len(inputs), {}
    size = 0
    for index, shared in zip(*_sorted_with_overlaps(inputs, packing), strict=True):
        own = len(inputs[index]) - shared
        paths[index] = previous_path = np.concatenate([previous_path[:shared], np.arange(size, size + own)])
        size += own
        if own:
            own_counts[index] = own
    return _Layout((1, size), paths, own_counts)


def _as_padded_batch(inputs: list[np.ndarray]) -> _Layout:
    """Give each sequence a line of the batch. Padding after a causal sequence does not change it."""
    length = max(map(len, inputs))
    paths = [index * length + np.arange(len(tokens)) for index, tokens in enumerate(inputs)]
    return _Layout((len(inputs), length), paths, dict(enumerate(map(len, inputs))))


def _sorted_with_overlaps(inputs: list[np.ndarray], packing: Packing) -> tuple[list[int], list[int]]:
    """Return an order in which each sequence shares most with the one before it, and how many tokens that is."""
    if not packing.shares_prefixes:
        return list(range(len(inputs))), [0] * len(inputs)
    order = sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes())
    return order, [0, *(_common_length(inputs[a], inputs[b]) for a, b in pairwise(order))]


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _group_into_packs(
    inputs: list[list[np.ndarray]], ranks: int, pack_tokens: int, packing: Packing
) -> list[list[int]]:
    """Return the examples of each pack, as places in `inputs`, which has each example's sequences."""
    if not packing.padding_free:
        largest_first = sorted(range(len(inputs)), key=lambda index: -sum(map(len, inputs[index])))
        return [[index] for index in largest_first]
    order, overlaps = _sorted_with_overlaps([tokens for example in inputs for tokens in example], packing)
    tree = PrefixTree([[len(tokens) for tokens in example] for example in inputs], order, overlaps)
    return balanced_groups(tree, ranks, pack_tokens, MOST_SHARING * pack_tokens)
