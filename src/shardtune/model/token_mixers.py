"""The modules in which tokens meet outside the attention function, and which of them can take a pack.

A recurrent layer can, once its own code has agreed by numbers with one of the forward passes in `layers/recurrent.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from shardtune.kernels.recurrent.gated_norm import GatedNorm
from shardtune.kernels.settings import EAGER
from shardtune.layers.attention import CACHE_ARGUMENTS
from shardtune.layers.qwen4 import run_indexer, run_ngram_layer
from shardtune.layers.recurrent import Mixer, gated_delta_net, mamba2, run_recurrent, short_convolution
from shardtune.model.equivalence import Fuse, agree, argument_names, is_linear, small_copy

_WIDTH, _LENGTH, _STATE_SIZE = 16, 7, 4
# With larger inputs, the rounding of Transformers' own sums of decays would pass the tolerance.
_INPUT_SCALES = (1e-2, 1.0, 5.0)
_RECURRENT_ARGUMENTS = {"hidden_states", "attention_mask", "cache_params", "seq_idx"}


def mixes_tokens(module: nn.Module) -> bool:
    """Return whether `module` is an indexer, or has a convolution of its own as each kind of recurrent layer does."""
    return hasattr(module, "index_qk_proj") or any(isinstance(child, nn.Conv1d) for child in module.children())


def check_mixer(module: Any) -> Fuse | None:
    """Return how to fuse a module that `mixes_tokens`, or None if none of our forward passes does what it does."""
    if hasattr(module, "index_qk_proj"):
        return (lambda indexer, _: partial(run_indexer, indexer)) if _picks_every_key(module) else None
    names = [name for name in argument_names(module) if name not in CACHE_ARGUMENTS]
    if names == ["hidden_states", "input_ids", "conv_mask"]:
        # This runs the module's own code, so there is nothing to compare.
        return lambda layer, _: partial(run_ngram_layer, layer)
    return _check_recurrent(module) if set(names) <= _RECURRENT_ARGUMENTS else None


def _picks_every_key(indexer: Any) -> bool:
    """Return whether, in a sequence as long as its budget, the indexer picks all the keys that each query may see."""
    small = small_copy(indexer, {"index_qk_proj": (_WIDTH, indexer.index_qk_proj.out_features)})
    small.token_budget = length = 3 * indexer.compress_ratio
    angles = torch.randn(1, length, 2, dtype=torch.float32)
    picked = small(
        hidden_states=torch.randn(1, length, _WIDTH, dtype=torch.float32),
        position_embeddings=(angles.cos(), angles.sin()),
        # The number of tokens before each place.
        attention_mask=torch.arange(length + 1)[None],
    )
    expected = [set(range(query + 1)) for query in range(length)]
    return [{key for key in keys if key >= 0} for keys in picked[0].tolist()] == expected


def _check_recurrent(module: Any) -> Fuse | None:
    mixers: Sequence[Mixer]
    if hasattr(module, "num_v_heads"):
        small = _small_mixer(module)
        norm = GatedNorm(module.num_v_heads, module.norm.variance_epsilon, gate_first=False, activation="silu")
        mixers = [partial(gated_delta_net, norm=kind) for kind in (norm, norm._replace(activation="sigmoid"))]
    elif hasattr(module, "ssm_state_size"):
        small, mixers = _small_mamba2(module), [partial(mamba2, norm=norm) for norm in _mamba2_norms(module)]
    else:
        small, mixers = _small_mixer(module), [short_convolution]
    mixer = next((mixer for mixer in mixers if _agrees(small, mixer)), None)
    return None if mixer is None else lambda module, settings: partial(run_recurrent, module, mixer, settings)


def _mamba2_norms(module: Any) -> list[GatedNorm | None]:
    """Return the norms that the layer may have. They differ by family, by config and by version of Transformers."""
    if not hasattr(getattr(module, "norm", None), "weight"):
        return [None]
    choices = product(dict.fromkeys((module.n_groups, 1)), (True, False))
    return [GatedNorm(groups, module.norm.variance_epsilon, gate_first, "silu") for groups, gate_first in choices]


def _small_mixer(module: Any) -> Any:
    """Return a random copy that takes and gives `_WIDTH` values a token."""
    shapes = {name: (_WIDTH, child.out_features) for name, child in module.named_children() if is_linear(child)}
    small = small_copy(module, shapes | {"out_proj": (module.out_proj.in_features, _WIDTH)})
    # The layer's number only picks its place in a cache.
    small.layer_idx = None
    if hasattr(small, "A_log"):
        # A state that lasts for some tokens.
        small.A_log.data.sub_(2)
    return small


def _small_mamba2(module: Any) -> Any:
    """Return a `_small_mixer` with a small state and chunks too, or Transformers' code would take gigabytes."""
    small = _small_mixer(module)
    small.ssm_state_size, small.chunk_size = _STATE_SIZE, 4
    small.conv_dim = channels = small.intermediate_size + 2 * small.n_groups * _STATE_SIZE
    small.conv1d.weight = nn.Parameter(small.conv1d.weight[:channels])
    if small.conv1d.bias is not None:
        small.conv1d.bias = nn.Parameter(small.conv1d.bias[:channels])
    outputs = small.intermediate_size + channels + small.num_heads
    small.in_proj = nn.Linear(_WIDTH, outputs, bias=small.in_proj.bias is not None, dtype=torch.float32)
    if hasattr(small, "mup_vector"):
        small.mup_vector = torch.rand(1, 1, outputs, dtype=torch.float32) + 0.5
    return small


def _agrees(small: nn.Module, mixer: Mixer) -> bool:
    # Padding on the left, which the later tokens must not see.
    mask = torch.ones(len(_INPUT_SCALES), _LENGTH, dtype=torch.int64)
    mask[1, 0] = 0

    def results(forward: Callable[..., Tensor], x: Tensor) -> list[Tensor]:
        return [forward(hidden_states=x, attention_mask=mask)]

    fused = partial(run_recurrent, small, mixer, EAGER)
    with _without_warnings():
        return agree(partial(results, small), partial(results, fused), (_LENGTH, _WIDTH), _INPUT_SCALES)


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Keep Transformers from warning that its code is slow, since training will not run it."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
