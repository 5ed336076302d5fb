"""Forward passes that take a pack through Qwen4's sparse attention and its n-gram embeddings.

A call without `pack` runs the module's own code.
"""

from typing import Any

import torch
from torch import Tensor

from shardtune.layers.attention import PackInputs


def run_indexer(indexer: Any, *args: Any, pack: PackInputs | None = None, **kwargs: Any) -> Tensor:
    """Return the keys that sparse attention picks for each query, or for a pack an empty `[1, 0, 0]`.

    A pack holds only sequences within the indexer's budget, of which it picks every key. Its attention is then dense.
    """
    if pack is None:
        return type(indexer).forward(indexer, *args, **kwargs)
    return torch.empty(1, 0, 0, dtype=torch.int32, device=pack.segments.device)


def run_ngram_layer(
    layer: Any, hidden_states: Tensor, input_ids: Tensor, *args: Any, pack: PackInputs | None = None, **kwargs: Any
) -> Tensor:
    """Run the layer's own code on each whole sequence of a pack, and return `[1, tokens, width]`."""
    if pack is None:
        return type(layer).forward(layer, hidden_states, input_ids, *args, **kwargs)
    segments, outputs = pack.segments, []
    hidden = segments.along_paths(hidden_states.squeeze(0)).split(segments.key_counts)
    ids = input_ids.squeeze(0).index_select(0, segments.keys).split(segments.key_counts)
    for states, tokens, count in zip(hidden, ids, segments.query_counts, strict=True):
        outputs.append(type(layer).forward(layer, states[None], tokens[None], *args, **kwargs)[:, -count:])
    return torch.cat(outputs, dim=1)
