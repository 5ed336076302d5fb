"""Filling a sharded model. Each rank reads only its own rows, a piece at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
import xxhash
from torch import Tensor, nn
from transformers import PreTrainedModel

from shardtune.activity import mark_progress
from shardtune.adapters.lora import initial_factor
from shardtune.adapters.names import MAGNITUDE, TOKEN_ROWS, is_lora, logical_name
from shardtune.base.pretrained import Checkpoint
from shardtune.layers.frozen import Frozen
from shardtune.layers.linear import FrozenLinear
from shardtune.layers.vocabulary import Slab
from shardtune.parallel.mesh import local, local_rows
from shardtune.parallel.ranks import Ranks

_PIECE_WEIGHTS = 2**22
# A new token starts at the mean of this many rows, which is close to the mean of all and needs no rank to read all.
_MEAN_ROWS = 2048

# Rows `[start, stop)` of one tensor.
ReadRows = Callable[[int, int], Tensor]


def _pieces(start: int, stop: int, row_size: int) -> Iterator[tuple[int, int]]:
    """Cut a range of rows into pieces that are read at a time. Each counts as progress, however slow the disk."""
    step = max(1, _PIECE_WEIGHTS // max(1, row_size))
    for first in range(start, stop, step):
        mark_progress()
        yield first, min(first + step, stop)


@torch.no_grad()
def load_weights(
    model: PreTrainedModel, checkpoint: Checkpoint, given: Mapping[str, Tensor], seed: int, ranks: Ranks
) -> None:
    """Fill this rank's part of every parameter and buffer. Collective.

    `given` holds values to use in place of the checkpoint's, with slabs joined as in `logical_name`.
    """
    stored = partial(stored_rows, checkpoint, given)
    bases = [module for module in model.modules() if isinstance(module, Frozen)]
    for base in bases:
        if base.matrix.role == "head" and base.format.bits is None:
            _fill(base.get_parameter("values"), partial(stored, base.matrix.name), base.start)
        else:
            _fill_frozen(base, checkpoint, ranks.device)
    filled = {parameter for base in bases for parameter in base.parameters()}
    for name, parameter in model.named_parameters():
        if parameter not in filled:
            path, _, attribute = name.rpartition(".")
            module = model.get_submodule(path)
            offset = module.start if isinstance(module, Slab) else 0
            if parameter.ndim == 0:
                parameter.copy_(given[name] if name in given else checkpoint.tensor(name))
            elif attribute == TOKEN_ROWS:
                _fill(parameter, partial(_slice, _token_rows(module.token_list, path, given.get(name), stored)))
            elif is_lora(name) and name not in given:
                _fill(parameter, partial(_slice, _new_adapter(module, name, parameter.shape, seed, ranks)))
            else:
                _fill(parameter, partial(stored, logical_name(name)), offset)
    for name in checkpoint.skeleton.state_dict().keys() & dict(model.named_buffers()).keys():
        model.get_buffer(name).copy_(given[name] if name in given else checkpoint.tensor(name))


def _slice(whole: Tensor, start: int, stop: int) -> Tensor:
    return whole[start:stop]


def _fill(parameter: Tensor, rows: ReadRows, offset: int = 0) -> None:
    (first, last), shard = local_rows(parameter), local(parameter)
    for start, stop in _pieces(first, last, math.prod(parameter.shape[1:])):
        shard[start - first : stop - first] = rows(offset + start, offset + stop)


def _fill_frozen(base: Frozen, checkpoint: Checkpoint, device: torch.device) -> None:
    parameters = dict(base.named_parameters())
    shards = {name: local(parameter) for name, parameter in parameters.items()}
    first, last = (base.start + row for row in local_rows(next(iter(parameters.values()))))
    stored_last = max(first, min(last, base.matrix.rows))
    target = base.as_weight(shards).tensors
    for start, stop in _pieces(first, stored_last, base.format.columns):
        if base.matrix.name in checkpoint.matrices:
            piece = checkpoint.matrix_rows(base.matrix, start, stop, device).tensors
        else:
            piece = {"values": checkpoint.tensor_rows(base.matrix.name, start, stop)}
        for name, tensor in piece.items():
            target[name][start - first : stop - first] = tensor
    # Rows of added tokens in a quantized head, which trained rows replace.
    for shard in shards.values():
        shard[stored_last - first :] = 0
    if base.order is not None:
        base.order.copy_(checkpoint.order(base.matrix))  # type: ignore[arg-type]


def _new_adapter(module: nn.Module, name: str, shape: torch.Size, seed: int, ranks: Ranks) -> Tensor:
    """Return the first value of an adapter's parameter, which depends on the seed and its name alone."""
    attribute = name.rpartition(".")[2]
    if attribute == MAGNITUDE:
        assert isinstance(module, FrozenLinear)
        return _row_norms(module.base, ranks)
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(f"{seed} {name}".encode()))
    return initial_factor(attribute, shape, generator)


def _token_rows(tokens: list[int], path: str, given: Tensor | None, stored: Callable[..., Tensor]) -> Tensor:
    """Return the first values of trained token rows.

    An adapter that is continued has the first rows, and tokens may have been added since.
    """
    rows = [] if given is None else list(given.split(1))
    return torch.cat([*rows, *(stored(f"{path}.weight", token, token + 1) for token in tokens[len(rows) :])])


def stored_rows(checkpoint: Checkpoint, given: Mapping[str, Tensor], name: str, start: int, stop: int) -> Tensor:
    """Return rows `[start, stop)` of a tensor, from `given` or else the checkpoint.

    Rows past the last, which added tokens have, start at the mean row.
    """
    read = partial(_slice, given[name]) if name in given else partial(checkpoint.tensor_rows, name)
    rows = read(start, stop)
    if len(rows) == stop - start:
        return rows
    mean = read(0, _MEAN_ROWS).float().mean(dim=0, keepdim=True)
    return torch.cat([rows, mean.expand(stop - start - len(rows), *mean.shape[1:])])


def _row_norms(base: Frozen, ranks: Ranks) -> Tensor:
    parameters = dict(base.named_parameters())
    first, last = local_rows(next(iter(parameters.values())))
    shards = {name: local(parameter).to(ranks.device) for name, parameter in parameters.items()}
    weight = base.as_weight(shards)
    # Each row's norm, and how many ranks hold that row.
    norms = torch.zeros(2, base.rows, dtype=torch.float64, device=ranks.device)
    for start, stop in _pieces(first, last, base.format.columns):
        norms[0, start:stop], norms[1, start:stop] = weight.rows(start - first, stop - first).decode().norm(dim=1), 1
    return torch.div(*ranks.sum(norms)).float()
