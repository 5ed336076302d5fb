"""What a model holds, counted on the meta device and grouped as FSDP2 will group it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from torch import nn

from shardtune.adapters.choice import choose_tuning
from shardtune.adapters.peft_files import vocabulary_paths
from shardtune.adapters.tuning import Tuning
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.data.prepare import Data
from shardtune.layers.frozen import Frozen
from shardtune.layers.vocabulary import Slab
from shardtune.model.assembly import DTYPES
from shardtune.model.build import build_model, count_parameters
from shardtune.model.decoder import decoder_layers
from shardtune.model.fusion import FusionReport, report_fusion
from shardtune.parallel.placement import SMALLEST_SHARDED
from shardtune.parallel.shard import shared_parameters
from shardtune.plan.shapes import HeadShape, LayerShape, head_shape, layer_shape


class TensorSpec(NamedTuple):
    """A parameter or a buffer, as FSDP2 sees it: it is sharded by rows."""

    rows: int
    row_bytes: int
    trained: bool
    # Whole on every rank, whatever the placement.
    replicated: bool


class ShardBytes(NamedTuple):
    """A rank's bytes of one group."""

    frozen: int
    trained: int
    # Offloaded, as allocated. Gradients are the same size as `trained_pinned`; moments are not pinned.
    frozen_pinned: int
    trained_pinned: int
    trained_offloaded: int
    # What FSDP2 makes whole for the length of a call. Trained parameters are counted in fp32.
    frozen_gathered: int
    trained_gathered: int


@dataclass(frozen=True)
class Inventory:
    tuning: Tuning
    itemsize: int
    # Layers that hold the same tensors are of one kind. `layers` has each one's index in `kinds` and `shapes`.
    layers: list[int]
    kinds: list[tuple[TensorSpec, ...]]
    shapes: list[LayerShape]
    slabs: list[tuple[TensorSpec, ...]]
    root: tuple[TensorSpec, ...]
    head: HeadShape
    parameters: int
    trainable: int
    vocabulary_paths: Sequence[str]
    fusion: FusionReport

    def gathered_bytes(self, share: ShardBytes) -> int:
        """Return a group's gathered bytes. Full tuning gathers its fp32 weights in the precision of the run."""
        return share.frozen_gathered + share.trained_gathered // (4 // self.itemsize if self.tuning.full else 1)


def _may_train_token_rows(options: Options, source: ModelSource, data: Data | None) -> bool:
    """Return whether the run may train rows of the embedding and the head.

    Only the weights tell whether a special token's row was ever learned, so any but the base's own EOS may need it.
    """
    if options.added_tokens or not data:
        return bool(options.added_tokens)
    # The tokenizer's EOS follows the chat template, so it may be one that the base has never seen.
    ends = getattr(source.config.get_text_config(), "eos_token_id", None)
    special = data.tokenizer.added_tokens_decoder.keys() - set(ends if isinstance(ends, list) else [ends])
    return not special.isdisjoint(data.trained_token_ids.tolist())


def take_inventory(options: Options, source: ModelSource, data: Data | None = None) -> Inventory:
    """Build the run's model on the meta device, and return what it holds."""
    tuning, _ = choose_tuning(options, source)
    dtype = DTYPES[options.precision]
    model = build_model(source, tuning, dtype, source.planned_format)
    modules = decoder_layers(model)
    shared, counted = shared_parameters(modules), set()

    def specs(unit: nn.Module) -> tuple[TensorSpec, ...]:
        found = []
        for module in unit.modules():
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None and id(tensor) not in counted:
                    counted.add(id(tensor))
                    rows = max(1, tensor.shape[0]) if tensor.ndim else 1
                    large = isinstance(module, Frozen) or tensor.numel() >= SMALLEST_SHARDED
                    shards = (
                        isinstance(tensor, nn.Parameter) and (large or tensor.requires_grad) and tensor not in shared
                    )
                    found.append(TensorSpec(rows, tensor.nbytes // rows, tensor.requires_grad, not shards))
        return tuple(found)

    head = head_shape(model, _may_train_token_rows(options, source, data))
    layers = [specs(layer) for layer in modules]
    slabs = [specs(module) for module in model.modules() if isinstance(module, Slab)]
    examples = dict(zip(layers, modules, strict=True))
    kinds, shapes = list(examples), [layer_shape(layer, model, head.width) for layer in examples.values()]
    indices = [kinds.index(tensors) for tensors in layers]
    return Inventory(
        tuning,
        dtype.itemsize,
        indices,
        kinds,
        shapes,
        slabs,
        specs(model),
        head,
        *count_parameters(model),
        vocabulary_paths(model),
        report_fusion(modules),
    )


@cache
def shard_bytes(
    group: tuple[TensorSpec, ...], ranks: int, shards_trained: bool, offloaded: bool, pinned: bool
) -> ShardBytes:
    """Return one rank's bytes of an FSDP2 group that is sharded over `ranks`."""
    # Each pair is the frozen tensors' bytes and the trained ones'.
    device, host, gathered, trained_offloaded = [0, 0], [0, 0], [0, 0], 0
    for rows, row_bytes, trained, replicated in group:
        managed = not replicated and (shards_trained if trained else ranks > 1 or offloaded)
        size = (-(-rows // ranks) if managed else rows) * row_bytes
        gathered[trained] += size * ranks * managed
        if managed and offloaded:
            host[trained] += pinned_size(size) if pinned else size
            trained_offloaded += size * trained
        else:
            device[trained] += size
    return ShardBytes(device[0], device[1], host[0], host[1], trained_offloaded, gathered[0], gathered[1])


def pinned_size(size: int) -> int:
    """Return `size` rounded up to a power of two, as PyTorch rounds each pinned allocation."""
    return 1 << (size - 1).bit_length() if size else 0
