"""A pack of given sizes, to be traced."""

from dataclasses import dataclass, replace

import numpy as np

from shardtune.data.example import Example, TokenSequence
from shardtune.data.packs import Pack, Packing, build_pack


@dataclass(frozen=True)
class PackSizes:
    tokens: int
    # Keys that attention reads, which counts a shared prefix for each of its sequences.
    key_tokens: int
    longest_sequence: int
    sequences: int

    def scaled_to(self, tokens: int) -> "PackSizes":
        """Return the sizes of a pack of `tokens` that has as many sequences, in the same proportions."""
        key_tokens, longest = (-(-size * tokens // self.tokens) for size in (self.key_tokens, self.longest_sequence))
        return replace(self, tokens=tokens, key_tokens=key_tokens, longest_sequence=longest)


def sample_pack(sizes: PackSizes, padding_free: bool) -> Pack:
    """Return a pack that reaches all of `sizes` at once, as nearly as one can, and trains on every token."""
    if not padding_free:
        rows = [np.zeros(max(2, sizes.tokens // sizes.sequences), np.int32)] * sizes.sequences
    else:
        # A sequence's last token is only a label, and takes no place in the pack.
        rows = [np.append(tokens, np.int32(0)) for tokens in _sequences(sizes)]
    examples = [Example((TokenSequence(row, row),)) for row in rows]
    return build_pack(examples, list(range(len(examples))), Packing(padding_free, shares_prefixes=padding_free))


def _sequences(sizes: PackSizes) -> list[np.ndarray]:
    """Return one long sequence, and others that share the rest of the tokens evenly and start as the long one does."""
    others = min(sizes.sequences, sizes.tokens) - 1
    if not others:
        return [np.zeros(sizes.tokens, np.int32)]
    first = min(sizes.longest_sequence, sizes.tokens - others)
    prefix = np.zeros(min(first - 1, -(-(sizes.key_tokens - sizes.tokens) // others)), np.int32)
    endings = np.array_split(np.empty(sizes.tokens - first), others)
    return [
        np.zeros(first, np.int32),
        *(np.append(prefix, np.full(len(ending), token, np.int32)) for token, ending in enumerate(endings, 1)),
    ]
