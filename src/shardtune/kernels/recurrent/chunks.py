"""Cutting a pack into chunks for a scan, and the order in which they can run. It is all decided on the host.

A state is named by the row of the last token that it has seen.
"""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from shardtune.kernels.attention.segments import Segments

# The name of the state before a sequence's first token, which is zero.
EMPTY = -1


class Chunk(NamedTuple):
    """Consecutive rows of one segment, inside which no other sequence branches off."""

    start: int
    stop: int
    # The state that it starts from.
    parent: int


class Wave(NamedTuple):
    """Chunks that do not depend on each other, and so run as one batch."""

    chunks: list[Chunk]
    # The states in which its first chunks end. No chunk starts from the end of the others.
    ends: list[int]


class Block(NamedTuple):
    """Consecutive chunks, which are worked on together. Only the states between blocks are kept."""

    rows: slice
    waves: list[Wave]
    # The states that it takes from earlier blocks, and those that it leaves for later ones.
    takes: list[int]
    leaves: list[int]


def cut_into_blocks(segments: Segments, chunk_tokens: int, block_chunks: int, block_tokens: int) -> list[Block]:
    """Return the pack's blocks in the order of its rows, in which every state is made before it is used."""
    groups: list[list[Chunk]] = []
    for chunk in _cut_into_chunks(segments, chunk_tokens):
        if not groups or len(groups[-1]) == block_chunks or chunk.stop - groups[-1][0].start > block_tokens:
            groups.append([])
        groups[-1].append(chunk)
    last_use = {chunk.parent: chunk.start for group in groups for chunk in group}
    return [_as_block(group, last_use) for group in groups]


def _cut_into_chunks(segments: Segments, chunk_tokens: int) -> list[Chunk]:
    """Cut wherever a segment starts or another branches off, and cut what lies between into equal parts."""
    parents, start = {}, 0
    for path, count in zip(segments.paths, segments.query_counts, strict=True):
        parents[start] = int(path[-count - 1]) if len(path) > count else EMPTY
        start += count
    cuts = sorted({*parents, *(parent + 1 for parent in parents.values()), start})
    chunks = []
    for first, last in pairwise(cuts):
        parts = -(-(last - first) // chunk_tokens)
        for start, stop in pairwise(first + (last - first) * part // parts for part in range(parts + 1)):
            chunks.append(Chunk(start, stop, parents.get(start, start - 1)))
    return chunks


def _as_block(chunks: list[Chunk], last_use: dict[int, int]) -> Block:
    """Sort `chunks` into waves. `last_use` has, for each state, the first row of the last chunk that starts from it."""
    rows = slice(chunks[0].start, chunks[-1].stop)
    wave_of_state: dict[int, int] = {}
    members = defaultdict(list)
    for chunk in chunks:
        wave = wave_of_state[chunk.stop - 1] = wave_of_state.get(chunk.parent, -1) + 1
        members[wave].append(chunk)
    waves = []
    for group in members.values():
        group.sort(key=lambda chunk: chunk.stop - 1 not in last_use)
        waves.append(Wave(group, [chunk.stop - 1 for chunk in group if chunk.stop - 1 in last_use]))
    takes = sorted({chunk.parent for chunk in chunks if EMPTY < chunk.parent < rows.start})
    leaves = [state for state in wave_of_state if last_use.get(state, 0) >= rows.stop]
    return Block(rows, waves, takes, leaves)
