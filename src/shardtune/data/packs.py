"""A step's examples, dealt to the ranks by cost and laid out as packs without padding."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from shardtune.data.balance import PrefixTree, balanced_groups
from shardtune.data.example import IGNORED, Example, TokenSequence

# Attention may copy a shared prefix's keys for each sequence, so a pack's sequences, counted whole, are limited too.
MOST_SHARING = 4


def no_rope_scaling(length: int) -> Hashable:
    return None


@dataclass(frozen=True)
class Packing:
    """What the model allows."""

    # Attention can be kept inside each sequence of a pack. Otherwise a pack is one example, a sequence to a row.
    padding_free: bool = True
    shares_prefixes: bool = True
    # Where the longest position picks the rotary frequencies, only sequences of one rope_bucket can run together.
    rope_bucket: Callable[[int], Hashable] = no_rope_scaling


@dataclass(frozen=True)
class Pack:
    """The input of one forward pass, and how to read its output."""

    # `[rows, tokens]`. There is one row unless the model cannot isolate sequences.
    input_ids: np.ndarray
    positions: np.ndarray
    # For each segment, the pack's rows of its whole sequence, and how many of them are its own.
    paths: list[np.ndarray]
    own_counts: list[int]
    # Token `sources[k]` is to predict `labels[k]`, which counts for sequence `owners[j]`
    # wherever `predictions[j] == k`.
    sources: np.ndarray
    labels: np.ndarray
    predictions: np.ndarray
    owners: np.ndarray
    # The examples whose sequences the owners count through, in order. Empty on a rank without work.
    examples: list[int]
    sequence_count: int


def _inputs(sequence: TokenSequence, packing: Packing) -> np.ndarray:
    """The tokens that the loss can see: those before the last label."""
    if not packing.padding_free:
        # Sparse attention, for one, chooses its keys by the length of the sequence.
        return sequence.input_ids
    trained = np.flatnonzero(sequence.labels[1:] != IGNORED)
    needed = int(trained[-1]) + 1 if len(trained) else 1
    same_frequencies = packing.rope_bucket(needed) == packing.rope_bucket(len(sequence))
    return sequence.input_ids[:needed] if same_frequencies else sequence.input_ids


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _sorted_with_overlaps(inputs: list[np.ndarray], packing: Packing) -> tuple[list[int], list[int]]:
    """An order in which each sequence shares most with the one before it, and how much that is."""
    if not packing.shares_prefixes:
        return list(range(len(inputs))), [0] * len(inputs)
    order = sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes())
    return order, [0, *(_common_length(inputs[a], inputs[b]) for a, b in pairwise(order))]


def build_pack(examples: Sequence[Example], chosen: list[int], packing: Packing) -> Pack:
    sequences = [sequence for index in chosen for sequence in examples[index].sequences]
    inputs = [_inputs(sequence, packing) for sequence in sequences]
    if packing.padding_free:
        paths, own_counts = [np.empty(0, np.int64)] * len(inputs), {}
        previous, size = paths[0], 0
        for index, overlap in zip(*_sorted_with_overlaps(inputs, packing), strict=True):
            own = len(inputs[index]) - overlap
            previous = paths[index] = np.concatenate([previous[:overlap], np.arange(size, size + own)])
            size += own
            if own:
                own_counts[index] = own
        shape = (1, size)
    else:
        # Padding after a causal sequence does not change it.
        shape = (len(inputs), max(map(len, inputs)))
        paths = [row * shape[1] + np.arange(len(tokens)) for row, tokens in enumerate(inputs)]
        own_counts = {row: len(tokens) for row, tokens in enumerate(inputs)}

    input_ids, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    targets = []
    for owner, (sequence, tokens, path) in enumerate(zip(sequences, inputs, paths, strict=True)):
        input_ids.flat[path], positions.flat[path] = tokens, np.arange(len(path))
        trained = np.flatnonzero(sequence.labels[1:] != IGNORED)
        targets.append(np.stack([path[trained], sequence.labels[trained + 1], np.full(len(trained), owner)]))
    sources, labels, owners = np.concatenate(targets, axis=1)
    # Sequences that train on a shared prefix need its predictions once.
    distinct, predictions = np.unique(sources << 32 | labels, return_inverse=True)
    return Pack(
        input_ids,
        positions,
        [paths[index] for index in own_counts],
        list(own_counts.values()),
        distinct >> 32,
        distinct & 0xFFFFFFFF,
        predictions,
        owners,
        chosen,
        len(sequences),
    )


def filler_example(tokens: int, first_token: int = 0) -> Example:
    """Trains on `tokens` tokens of nothing in particular."""
    ids = np.zeros(tokens, np.int32)
    ids[0] = first_token
    return Example((TokenSequence(ids, ids),))


def _group(inputs: list[list[np.ndarray]], ranks: int, pack_tokens: int, packing: Packing) -> list[list[int]]:
    if not packing.padding_free:
        return [[index] for index in sorted(range(len(inputs)), key=lambda index: -sum(map(len, inputs[index])))]
    order, overlaps = _sorted_with_overlaps([tokens for example in inputs for tokens in example], packing)
    tree = PrefixTree([[len(tokens) for tokens in example] for example in inputs], order, overlaps)
    return balanced_groups(tree, ranks, pack_tokens, MOST_SHARING * pack_tokens)


def deal_packs(examples: Sequence[Example], rank: int, ranks: int, pack_tokens: int, packing: Packing) -> list[Pack]:
    """This rank's packs. Every rank gets the same number, so that all take part in every collective."""
    buckets = defaultdict(list)
    for index, example in enumerate(examples):
        buckets[packing.rope_bucket(max(map(len, example.sequences)))].append(index)
    groups = []
    for members in buckets.values():
        inputs = [[_inputs(sequence, packing) for sequence in examples[index].sequences] for index in members]
        groups += [[members[index] for index in group] for group in _group(inputs, ranks, pack_tokens, packing)]
    packs = [build_pack(examples, group, packing) for group in groups[rank::ranks]]
    if len(packs) * ranks < len(groups):
        # Two predictions, since a size of one would compile every kernel again.
        packs.append(replace(build_pack([filler_example(3)], [0], packing), examples=[]))
    return packs
