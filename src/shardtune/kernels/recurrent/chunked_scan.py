"""The scan of Gated DeltaNet and of Mamba2, in PyTorch, a chunk of tokens at a time.

Each head has a state of `[key size, value size]`. A token decays it, writes to it, and reads from it:

    state = exp(log_decay) * state
    state = state + strength * outer(key, value)                    Mamba2
    state = state + strength * outer(key, value - key @ state)      the delta rule
    output = query @ state

For a whole chunk, either rule is three lines of matrix products, whose `_Terms` do not depend on the state:

    written = value - erase @ start
    output = read @ start + scores @ written
    end = kept * start + write.T @ written

The backward pass keeps the inputs and the states between blocks of chunks, and computes each block again.

The products may be in bf16. The decays, the triangular system and the state that is carried on are always fp32.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardtune.kernels.attention.segments import Segments, upload
from shardtune.kernels.cpu import block_sizes
from shardtune.kernels.custom_ops import first_derivative_only, outside_autocast_and_compile
from shardtune.kernels.recurrent.chunks import EMPTY, Block, cut_into_blocks
from shardtune.kernels.tracing import peak_rounds

_NORM_EPSILON = 1e-6
_NARROWEST_BF16_KEY = 64
# A smaller factor changes no sum, and its products would be subnormal, which some CPUs take 100 times longer over.
_LEAST_LOG_DECAY = -40.0
# About one state is kept for each block, so this bounds the memory of models with large states.
_FEWEST_BLOCK_CHUNKS = 8
# Chunks are padded to a multiple of this, so that few matmul shapes are ever set up.
_LENGTH_MULTIPLE = 16


class ScanInputs(NamedTuple):
    """Each token's part in the scan. The heads fall evenly into groups, which share their queries and keys."""

    # `[tokens, groups, key size]`. The delta rule normalizes both, and divides the query by the root of its size.
    query: Tensor
    key: Tensor
    # `[tokens, heads, value size]`.
    value: Tensor
    # `[tokens, heads]`.
    log_decay: Tensor
    strength: Tensor

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value.shape[1], self.key.shape[2], self.value.shape[2]


def _matmul_dtype(inputs: ScanInputs, delta_rule: bool) -> torch.dtype:
    """Return bf16 where its rounding moves each gradient by under about 0.5%: for the delta rule with wide keys.

    A state can pass fp16's range.
    """
    is_accurate = delta_rule and inputs.key.shape[2] >= _NARROWEST_BF16_KEY
    return torch.bfloat16 if inputs.value.dtype == torch.bfloat16 and is_accurate else torch.float32


def block_limits(inputs: ScanInputs) -> tuple[int, int]:
    """Return the most chunks and the most tokens of a block."""
    sizes, (heads, key_size, value_size) = block_sizes(inputs.value), inputs.state_shape
    # With small heads, a chunk's own matrices are larger than its state.
    elements = heads * max(key_size, sizes.scan_chunk) * max(value_size, sizes.scan_chunk)
    chunks = max(_FEWEST_BLOCK_CHUNKS, sizes.scan_states // elements)
    return chunks, chunks * sizes.scan_chunk


@outside_autocast_and_compile
def chunked_scan(inputs: ScanInputs, segments: Segments, delta_rule: bool) -> Tensor:
    """Return each token's output, `[tokens, heads, value size]`."""
    blocks = segments.derived(_padded_blocks, block_sizes(inputs.value).scan_chunk, *block_limits(inputs))
    return _Scan.apply(blocks, delta_rule, *inputs)


class _PaddedBlock:
    """A block as a batch of equally long chunks, wave after wave. A short chunk repeats its last token."""

    def __init__(self, block: Block, device: torch.device) -> None:
        self.rows, self.waves, self.takes, self.leaves = block
        starts, stops, _ = np.array([chunk for wave in block.waves for chunk in wave.chunks]).T[:, :, None]
        rows = starts + np.arange(-(-(stops - starts).max() // _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE)
        is_token = rows < stops
        self.shape = rows.shape
        self._sources = upload(np.minimum(rows, stops - 1).ravel(), device)
        self._places = upload(np.flatnonzero(is_token)[rows[is_token].argsort()], device)
        self._is_padding = upload(~is_token.ravel(), device, torch.bool)

    def gather(self, tensor: Tensor, dtype: torch.dtype, pad_with_zeros: bool = False) -> Tensor:
        """Return a copy of the block's part of `[tokens, heads, size]`, as `[chunks, heads, length, size]`."""
        rows = tensor.index_select(0, self._sources)
        if pad_with_zeros:
            rows.masked_fill_(self._is_padding[:, None, None], 0)
        by_head = rows.unflatten(0, self.shape).transpose(1, 2)
        return by_head.new_empty(by_head.shape, dtype=dtype).copy_(by_head)

    def gather_inputs(self, inputs: ScanInputs, dtype: torch.dtype) -> ScanInputs:
        """Return the block's inputs, in which padding neither decays the state nor writes to it."""
        gates = (
            self.gather(gate[:, :, None], torch.float32, pad_with_zeros=True)
            for gate in (inputs.log_decay, inputs.strength)
        )
        vectors = (self.gather(tensor, dtype) for tensor in (inputs.query, inputs.key, inputs.value))
        return ScanInputs(*vectors, *gates)

    def scatter(self, batch: Tensor, out: Tensor) -> None:
        """Write `batch`, laid out as `gather` returns it, to the block's rows of `out`."""
        chunks, length = self.shape
        by_token = batch.reshape(chunks, out.shape[1], length, -1).transpose(1, 2)
        rows = out.new_empty(by_token.shape).copy_(by_token).view(-1, *out.shape[1:])
        torch.index_select(rows, 0, self._places, out=out[self.rows])

    def wave_places(self, heads: int) -> list[tuple[slice, slice]]:
        """Return where each wave lies along `chunks * heads`, and where its chunks lie whose end is needed."""
        places, start = [], 0
        for wave in self.waves:
            stop = start + heads * len(wave.chunks)
            places.append((slice(start, stop), slice(start, start + heads * len(wave.ends))))
            start = stop
        return places


def _padded_blocks(segments: Segments, *limits: int) -> list[_PaddedBlock]:
    return [_PaddedBlock(block, segments.device) for block in cut_into_blocks(segments, *limits)]


class _Terms(NamedTuple):
    """A matrix for each chunk and head. The module's docstring says how they are used."""

    # `[chunks * heads, length, key size]`.
    read: Tensor
    write: Tensor
    # `[chunks * heads, length, length]`.
    scores: Tensor
    # `[chunks * heads, 1, 1]`, in fp32.
    kept: Tensor
    # Shaped like `read`. Only the delta rule has it.
    erase: Tensor | None = None


def _decay(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(min=_LEAST_LOG_DECAY).exp()


def _terms(batch: ScanInputs, delta_rule: bool) -> _Terms:
    """Return the terms of a gathered block, with operations that autograd can follow."""
    # All are `[chunks, groups, heads of a group or 1, length, size or 1]`.
    query, key = batch.query.unsqueeze(2), batch.key.unsqueeze(2)
    log_decay, strength = (gate.unflatten(1, (key.shape[1], -1)) for gate in (batch.log_decay, batch.strength))
    # In fp32, a small difference of two large sums would depend on where the chunk starts.
    total = log_decay.double().cumsum(dim=3)
    between = _decay((total - total.mT).float().tril()).tril()
    since_start, until_end = _decay(total.float()), _decay((total[..., -1:, :] - total).float())
    scores, kept = query @ key.mT * between, since_start[..., -1:, :]
    if not delta_rule:
        terms = [query * since_start, key * (until_end * strength), scores * strength.mT, kept]
        return _Terms(*(term.flatten(0, 2) for term in terms))

    # The norms scale the small matrices, which spares passes over the queries and keys.
    overlaps = key @ key.mT
    key_scale = torch.rsqrt(overlaps.diagonal(dim1=3, dim2=4).unsqueeze(4).float() + _NORM_EPSILON)
    query_scale = torch.rsqrt((query * query).sum(dim=4, keepdim=True).float() + _NORM_EPSILON) * query.shape[4] ** -0.5
    # A token also erases what the chunk's earlier tokens wrote under a similar key, which is a triangular system.
    system = overlaps * between * (strength * key_scale * key_scale.mT)
    solved = torch.linalg.solve_triangular(system, strength.squeeze(4).diag_embed(), upper=False, unitriangular=True)
    mixing = solved * key_scale
    # Scaled in fp32, since the gradient of the decay is a sum whose terms partly cancel.
    read, erase = query.float() * (query_scale * since_start), key.float() * (key_scale * since_start)
    dtype = key.dtype
    write = (mixing * until_end).to(dtype).mT @ key
    terms = [read.to(dtype), write, ((scores * query_scale) @ mixing).to(dtype), kept, erase.to(dtype)]
    return _Terms(*(term.flatten(0, 2) for term in terms))


def _joined(states: list[Tensor]) -> Tensor:
    return states[0] if len(states) == 1 else torch.cat(states)


def _advance(
    block: _PaddedBlock, terms: _Terms, value: Tensor, earlier: dict[int, Tensor]
) -> tuple[Tensor, Tensor, dict[int, Tensor]]:
    """Carry the `earlier` states through a block, and overwrite its gathered `value`.

    Return each chunk's `start` and `written`, and the states in which chunks end.
    """
    heads, written = value.shape[1], value.flatten(0, 1)
    starts = written.new_empty(len(written), *earlier[EMPTY].shape[1:])
    states = {name: earlier[name] for name in (EMPTY, *block.takes)}
    for wave, (whole, continued) in zip(block.waves, block.wave_places(heads), strict=True):
        parents = [states[chunk.parent] for chunk in wave.chunks]
        start = torch.cat(parents, out=starts[whole])
        if terms.erase is not None:
            written[whole].baddbmm_(terms.erase[whole], start, alpha=-1)
        if wave.ends:
            ends = (terms.write[continued].mT @ written[continued]).float()
            ends.addcmul_(_joined(parents[: len(wave.ends)]), terms.kept[continued])
            states.update(zip(wave.ends, ends.split(heads), strict=True))
    return starts, written, states


def _retreat(
    block: _PaddedBlock, terms: _Terms, starts: Tensor, written: Tensor, grad: Tensor, grad_states: dict[int, Tensor]
) -> tuple[_Terms, Tensor]:
    """Return the gradients of a block's terms and values, from `grad`, that of its gathered output.

    `grad_states` loses the gradients of the states that the block leaves, and gains those of the states that it takes.
    """
    heads, grad = grad.shape[1], grad.flatten(0, 1)
    grad_written, grad_starts = terms.scores.mT @ grad, terms.read.mT @ grad
    grad_write, grad_kept = grad.new_zeros(terms.write.shape), terms.kept.new_zeros(terms.kept.shape)
    for wave, (whole, continued) in zip(block.waves[::-1], block.wave_places(heads)[::-1], strict=True):
        if wave.ends:
            grad_end = _joined([grad_states.pop(name) for name in wave.ends])
            rounded = grad_end.to(grad.dtype)
            grad_written[continued].baddbmm_(terms.write[continued], rounded)
            torch.bmm(written[continued], rounded.mT, out=grad_write[continued])
            grad_kept[continued] = (grad_end * starts[continued]).sum(dim=(1, 2), keepdim=True)
        if terms.erase is not None:
            grad_starts[whole].baddbmm_(terms.erase[whole].mT, grad_written[whole], alpha=-1)
        grad_parents = grad_starts[whole].float()
        if wave.ends:
            grad_parents[: len(grad_end)].addcmul_(grad_end, terms.kept[continued])
        for chunk, grad_start in zip(wave.chunks, grad_parents.split(heads), strict=True):
            if chunk.parent in grad_states:
                grad_states[chunk.parent].add_(grad_start)
            elif chunk.parent != EMPTY:
                # A view that outlived the block would keep all its states alive.
                grad_states[chunk.parent] = grad_start.clone() if chunk.parent in block.takes else grad_start
    grad_erase = None if terms.erase is None else (grad_written @ starts.mT).neg_()
    return _Terms(grad @ starts.mT, grad_write, grad @ written.mT, grad_kept, grad_erase), grad_written


def _block_output(block: _PaddedBlock, inputs: ScanInputs, delta_rule: bool, states: dict[int, Tensor]) -> Tensor:
    """Return a block's gathered output, and add the states that it leaves to `states`."""
    batch = block.gather_inputs(inputs, _matmul_dtype(inputs, delta_rule))
    terms = _terms(batch, delta_rule)
    starts, written, ends = _advance(block, terms, batch.value, states)
    states.update({name: ends[name].clone() for name in block.leaves})
    return (terms.read @ starts).baddbmm_(terms.scores, written)


def _block_gradients(
    block: _PaddedBlock,
    inputs: ScanInputs,
    delta_rule: bool,
    states: dict[int, Tensor],
    grad: Tensor,
    grad_states: dict[int, Tensor],
) -> ScanInputs:
    """Compute a block again, and return the gradients of its gathered inputs."""
    batch = block.gather_inputs(inputs, _matmul_dtype(inputs, delta_rule))
    leaves = [tensor.requires_grad_() for tensor in (batch.query, batch.key, batch.log_decay, batch.strength)]
    with torch.enable_grad():
        terms = _terms(batch, delta_rule)
    starts, written, _ = _advance(block, terms, batch.value, states)
    grad = block.gather(grad, written.dtype, pad_with_zeros=True)
    grad_terms, grad_value = _retreat(block, terms, starts, written, grad, grad_states)
    outputs, grad_outputs = ([term for term in group if term is not None] for group in (terms, grad_terms))
    grad_query, grad_key, *grad_gates = torch.autograd.grad(outputs, leaves, grad_outputs)
    return ScanInputs(grad_query, grad_key, grad_value, *grad_gates)


def _computed_blocks(blocks: Sequence[_PaddedBlock]) -> set[_PaddedBlock]:
    """Return all the blocks, or in a trace the largest. The others then only allocate the states between them."""
    return set(peak_rounds(blocks[::-1], size=lambda block: math.prod(block.shape)))


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blocks: Sequence[_PaddedBlock], delta_rule: bool, *tensors: Tensor) -> Tensor:
        inputs = ScanInputs(*tensors)
        out = inputs.value.new_empty(inputs.value.shape)
        states = {EMPTY: out.new_zeros(inputs.state_shape, dtype=torch.float32)}
        computed = _computed_blocks(blocks)
        for block in blocks:
            if block in computed:
                block.scatter(_block_output(block, inputs, delta_rule, states), out)
            else:
                states |= {name: torch.empty_like(states[EMPTY]) for name in block.leaves}
        ctx.blocks, ctx.delta_rule, ctx.state_names = blocks, delta_rule, list(states)
        ctx.save_for_backward(*inputs, *states.values())
        return out

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ScanInputs._fields)
        inputs, states = ScanInputs(*saved[:count]), dict(zip(ctx.state_names, saved[count:], strict=True))
        totals = [tensor.new_empty(tensor.shape) for tensor in inputs]
        grad_states: dict[int, Tensor] = {}
        computed = _computed_blocks(ctx.blocks)
        for block in reversed(ctx.blocks):
            if block not in computed:
                for name in block.leaves:
                    del grad_states[name]
                grad_states |= {name: torch.empty_like(states[EMPTY]) for name in block.takes}
                continue
            parts = _block_gradients(block, inputs, ctx.delta_rule, states, grad, grad_states)
            for part, total in zip(parts, totals, strict=True):
                block.scatter(part, total)
        return None, None, *totals
