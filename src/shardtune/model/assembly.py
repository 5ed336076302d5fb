"""The straight line from options to a model that is ready to train: choose, build, shard, load."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from shardtune.activity import set_stage, transferring
from shardtune.adapters.base_check import check_base
from shardtune.adapters.choice import choose_tuning
from shardtune.adapters.new_tokens import unlearned_tokens, with_new_tokens
from shardtune.adapters.peft_files import starting_values
from shardtune.adapters.tuning import Tuning
from shardtune.base.matrices import Matrix
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.console import notice
from shardtune.data.chat.tokenizer import load_tokenizer
from shardtune.data.packs import Packing
from shardtune.errors import UserError
from shardtune.kernels.cpu import heap_for, tune_host_memory
from shardtune.kernels.eight_bit import FORMATS, check_hardware
from shardtune.kernels.settings import KernelSettings
from shardtune.layers.vocabulary import Slab
from shardtune.model.build import Formats, build_model
from shardtune.model.decoder import decoder_layers, limit_heap, save_activation_memory
from shardtune.model.load import load_weights
from shardtune.model.packed import PackedModel
from shardtune.model.sharding import is_sharded, shardable_parameters
from shardtune.parallel.placement import Placement
from shardtune.parallel.ranks import Ranks
from shardtune.parallel.shard import offloaded_units, shard_model
from shardtune.quant.weight import WeightFormat

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Prepared:
    """A loaded model, and what saving it needs."""

    model: PreTrainedModel
    # What to call, and the root of FSDP2's groups.
    root: nn.Module
    source: ModelSource
    tuning: Tuning
    tokenizer: PreTrainedTokenizerBase
    ranks: Ranks


def assemble(
    source: ModelSource,
    tuning: Tuning,
    formats: Formats,
    dtype: torch.dtype,
    placement: Placement,
    ranks: Ranks,
    packing: Packing | None,
    matmul: str = "default",
) -> tuple[PreTrainedModel, nn.Module]:
    """Return the sharded model, allocated but not filled, and its root: a `PackedModel` if `packing` is given."""
    settings = KernelSettings(placement.compile, FORMATS.get(matmul))
    model = build_model(source, tuning, dtype, formats, settings)
    root = PackedModel(model, packing, ranks.device, settings) if packing else model
    # After `PackedModel`, whose change to the last layer must be recomputed with it.
    save_activation_memory(model, placement)
    slabs = [module for module in model.modules() if isinstance(module, Slab)]
    replicated = _replicated(model, slabs, tuning, placement)
    shard_model(root, decoder_layers(model), slabs, replicated, placement, ranks, dtype if tuning.full else None)
    return model, root


def _replicated(model: PreTrainedModel, slabs: list[Slab], tuning: Tuning, placement: Placement) -> set[nn.Parameter]:
    """Return the parameters that FSDP2 leaves alone."""
    units = offloaded_units(decoder_layers(model), slabs, placement)
    offloaded = {parameter for unit in units for parameter in unit.parameters()}
    shards_trained = tuning.full or placement.shard_adapters
    return set(model.parameters()) - {
        parameter
        for parameter in shardable_parameters(model)
        if is_sharded(parameter.requires_grad, parameter in offloaded, placement.shard_ranks, shards_trained)
    }


def prepare_model(
    options: Options,
    source: ModelSource,
    placement: Placement,
    ranks: Ranks,
    tokenizer: PreTrainedTokenizerBase,
    packing: Packing | None = None,
    trained_ids: Iterable[int] = (),
    unlearned: list[int] | None = None,
) -> Prepared:
    """Build, shard and load the model. Collective.

    Special tokens among `trained_ids` that the base never learned get trained rows, unless `unlearned` names them.
    """
    if options.matmul != "default":
        check_hardware(options.matmul, ranks.device)
    set_stage("loading the model")
    with transferring("downloading the model"):
        tuning, adapter = choose_tuning(options, source)
        if ranks.local_rank == 0:
            source.download()
            if options.adapter:
                check_base(options.adapter, source)
    ranks.gather(None)
    checkpoint = source.open()
    added = tokenizer.convert_tokens_to_ids(options.added_tokens)
    if unlearned is None:
        unlearned = ranks.gather(unlearned_tokens(checkpoint, tokenizer, trained_ids))[0]
    tuning = with_new_tokens(tuning, checkpoint.skeleton, tokenizer, added, unlearned)

    def formats(matrix: Matrix) -> WeightFormat:
        is_embedding = matrix.name not in checkpoint.matrices
        return (
            WeightFormat(matrix.columns, checkpoint.dtype(matrix.name)) if is_embedding else checkpoint.format(matrix)
        )

    heap = heap_for(placement.shard_ranks > 1, placement.pack_tokens)
    if ranks.device.type == "cpu":
        tune_host_memory(placement.reuse_memory, heap)
    model, root = assemble(
        source, tuning, formats, DTYPES[options.precision], placement, ranks, packing, options.matmul
    )
    if isinstance(root, PackedModel):
        _require_same_packing(root.packing, ranks)
    if options.matmul != "default" and any(matrix.experts for matrix in checkpoint.matrices.values()):
        notice(f"matmul {options.matmul} has no effect on the experts, whose batched products have no 8-bit kernel.")
    if ranks.device.type == "cpu" and placement.reuse_memory:
        limit_heap([*decoder_layers(model), *model.get_output_embeddings().slabs], heap.most_idle)
    given = starting_values(model, tuning, adapter, options.adapter) if options.adapter else {}
    load_weights(model, checkpoint, given, options.seed, ranks)
    return Prepared(model, root, source, tuning, tokenizer, ranks)


def _require_same_packing(packing: Packing, ranks: Ranks) -> None:
    """Refuse ranks that would cut a step differently. Each has checked by itself whether its layers can be packed."""
    if len(set(ranks.gather(packing.padding_free))) > 1:
        raise UserError(
            "the model's layers can be packed on some ranks and not on others. "
            "Give every node the same versions of shardtune, PyTorch and Transformers."
        )


def load_model(options: Options, source: ModelSource, placement: Placement, ranks: Ranks) -> PreTrainedModel:
    """Return a model for the user's own loop. FSDP2 holds its trained parameters, so `backward` averages gradients."""
    placement = replace(placement, shard_adapters=placement.shard_adapters or ranks.world_size > 1)
    prepared = prepare_model(options, source, placement, ranks, load_tokenizer(options, source.revision))
    prepared.model.shardtune = prepared
    _fix_device(prepared.model, ranks.device)
    set_stage("in your own loop")
    return prepared.model


def _fix_device(model: PreTrainedModel, device: torch.device) -> None:
    """Make `model.device` the place for inputs. Transformers reports its first parameter's, which may be offloaded."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and any(weight.device != device for weight in module.parameters()):
            kind = type(module)
            # A property cannot be set on an instance, and the class is shared with other models.
            module.__class__ = type(kind.__name__, (kind,), {"device": device, "__module__": kind.__module__})
