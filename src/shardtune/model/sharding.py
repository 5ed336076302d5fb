"""Which parameters FSDP2 holds. A run and its plan both go by these two functions."""

from collections import Counter

from torch import nn
from transformers import PreTrainedModel

from shardtune.layers.frozen import Frozen
from shardtune.model.decoder import decoder_layers

# Frozen norms, biases and routers have fewer weights than this, and are not worth a gather.
_SMALLEST_SHARDED = 2**20


def shardable_parameters(model: PreTrainedModel) -> set[nn.Parameter]:
    """Return the parameters that some placement would shard. Every rank keeps the others whole."""
    bases = {parameter for base in model.modules() if isinstance(base, Frozen) for parameter in base.parameters()}
    using_layers = Counter(parameter for layer in decoder_layers(model) for parameter in layer.parameters())

    def is_shardable(parameter: nn.Parameter) -> bool:
        # No group can hold a parameter that several layers use.
        if using_layers[parameter] > 1:
            return False
        if parameter.requires_grad:
            return parameter.ndim > 0
        return parameter in bases or parameter.numel() >= _SMALLEST_SHARDED

    return set(filter(is_shardable, model.parameters()))


def is_sharded(trained: bool, offloaded: bool, shard_ranks: int, shards_trained: bool) -> bool:
    """Return whether FSDP2 holds a shardable parameter. `offloaded` says whether its layer is kept on the host."""
    if trained:
        return shards_trained
    # On one rank, FSDP2 would only copy a frozen weight from one place on the device to another.
    return shard_ranks > 1 or offloaded
