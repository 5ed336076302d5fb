"""What a model holds, counted on the meta device and grouped as FSDP2 will group it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from shardtune.adapters.choice import choose_tuning
from shardtune.adapters.peft_files import vocabulary_paths
from shardtune.adapters.tuning import Tuning
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.data.prepare import Data
from shardtune.kernels.eight_bit import FORMATS
from shardtune.kernels.settings import KernelSettings
from shardtune.layers.vocabulary import Slab
from shardtune.model.assembly import DTYPES
from shardtune.model.build import build_model, count_parameters
from shardtune.model.decoder import decoder_layers
from shardtune.model.fusion import FusionReport, report_fusion
from shardtune.model.packed import leaking_mixers
from shardtune.model.sharding import is_sharded, shardable_parameters
from shardtune.plan.activations import Activations
from shardtune.plan.shapes import HeadShape, LayerShape, head_shape, layer_shape
from shardtune.plan.tracer.passes import Tracer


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
    # Layers that hold the same tensors and run the same code are of one kind.
    # `layers` has each one's index in `kinds` and `shapes`.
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
    # Whether a layer would let examples see each other, so that each needs a pack to itself.
    leaks: bool
    activations: Activations

    @property
    def frozen_bytes(self) -> int:
        """Return the bytes of one whole copy of the frozen tensors."""
        groups = [*(self.kinds[kind] for kind in self.layers), *self.slabs, self.root]
        return sum(spec.rows * spec.row_bytes for group in groups for spec in group if not spec.trained)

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
    settings = KernelSettings(matmul_dtype=FORMATS.get(options.matmul))
    model = build_model(source, tuning, dtype, source.planned_format, settings)
    layers = decoder_layers(model)
    shardable, counted = shardable_parameters(model), set()

    def specs(unit: nn.Module) -> tuple[TensorSpec, ...]:
        """Return the tensors of `unit` that no unit before it had."""
        found = []
        for module in unit.modules():
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None and id(tensor) not in counted:
                    counted.add(id(tensor))
                    rows = max(1, tensor.shape[0]) if tensor.ndim else 1
                    found.append(TensorSpec(rows, tensor.nbytes // rows, tensor.requires_grad, tensor not in shardable))
        return tuple(found)

    descriptions = [(specs(layer), _describe_code(layer, index, model)) for index, layer in enumerate(layers)]
    examples = dict(zip(descriptions, layers, strict=True))
    kinds = list(map(list(examples).index, descriptions))
    slabs = [specs(module) for module in model.modules() if isinstance(module, Slab)]
    root = specs(model)
    parameters, trainable = count_parameters(model)
    _make_like_a_step(model, tuning, dtype, _may_train_token_rows(options, source, data))
    head = head_shape(model)
    shapes = [layer_shape(layer, model, head) for layer in examples.values()]
    return Inventory(
        tuning=tuning,
        itemsize=dtype.itemsize,
        layers=kinds,
        kinds=[tensors for tensors, _ in examples],
        shapes=shapes,
        slabs=slabs,
        root=root,
        head=head,
        parameters=parameters,
        trainable=trainable,
        vocabulary_paths=vocabulary_paths(model),
        fusion=report_fusion(layers),
        leaks=bool(leaking_mixers(model)),
        activations=Activations(Tracer(model, kinds, settings), shapes, head),
    )


def _describe_code(layer: nn.Module, index: int, model: PreTrainedModel) -> Hashable:
    """Return a value that is equal for layers whose modules have the same classes and switches, such as a window."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    description: list[Any] = [*layer_types[index : index + 1]]
    for module in layer.modules():
        description.append(type(module))
        for name, value in vars(module).items():
            is_layer_number = type(value) is int and ("layer" in name or "idx" in name)
            if isinstance(value, int | str) and not is_layer_number:
                description.append((name, value))
    return tuple(description)


def _make_like_a_step(model: PreTrainedModel, tuning: Tuning, dtype: torch.dtype, trains_token_rows: bool) -> None:
    """Give the model what it has only during a step, for the tracer."""
    if tuning.full:
        # FSDP2 gathers the fp32 weights in the precision of the run.
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.to(dtype)
    head = model.get_output_embeddings()
    if trains_token_rows and not any(parameter.requires_grad for parameter in head.parameters()):
        head.train_tokens([0])


@cache
def shard_bytes(
    group: tuple[TensorSpec, ...], ranks: int, shards_trained: bool, offloaded: bool, pinned: bool
) -> ShardBytes:
    """Return one rank's bytes of an FSDP2 group that is sharded over `ranks`."""
    # Each pair is the frozen tensors' bytes and the trained ones'.
    device, host, gathered, trained_offloaded = [0, 0], [0, 0], [0, 0], 0
    for rows, row_bytes, trained, replicated in group:
        managed = not replicated and is_sharded(trained, offloaded, ranks, shards_trained)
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
