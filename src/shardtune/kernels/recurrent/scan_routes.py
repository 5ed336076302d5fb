"""The scan of a recurrent layer along each sequence of a pack: by flash-linear-attention (fla), or else in PyTorch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardtune.errors import is_out_of_device_memory
from shardtune.kernels.attention.segments import Segments, upload
from shardtune.kernels.custom_ops import outside_autocast_and_compile
from shardtune.kernels.recurrent.chunked_scan import ScanInputs, block_limits, chunked_scan
from shardtune.kernels.recurrent.chunks import EMPTY, Block, cut_into_blocks


def scan(inputs: ScanInputs, segments: Segments, delta_rule: bool) -> Tensor:
    """Return each token's output, `[tokens, heads, value size]`, by the fastest route.

    The state is zero at the start of each sequence, and a segment starts from the state of its shared prefix.
    """
    route = fla_scan if _fla_applies(inputs, delta_rule) else chunked_scan
    return route(inputs, segments, delta_rule)


def _fla_applies(inputs: ScanInputs, delta_rule: bool) -> bool:
    from torch._subclasses.fake_tensor import is_fake

    value = inputs.value
    # Triton cannot run on fake tensors, so a plan counts PyTorch's route, whose blocks are as long and in fp32.
    if not value.is_cuda or value.dtype == torch.float32 or is_fake(value):
        return False
    return fla_agrees(value.device, value.dtype, inputs.key.shape[1], inputs.state_shape, delta_rule)


@functools.cache
def fla_agrees(
    device: torch.device, dtype: torch.dtype, groups: int, state_shape: tuple[int, int, int], delta_rule: bool
) -> bool:
    """Return whether fla is installed, runs here, and gives the values and gradients of PyTorch's route on a pack."""
    try:
        _fla_kernel(delta_rule)
    except Exception:  # It is missing, or does not go with this Triton.
        return False
    heads, key_size, value_size = state_shape
    generator = torch.Generator().manual_seed(0)
    segments = Segments([np.arange(100), np.r_[:70, 100:130], np.arange(130, 150)], [100, 30, 20], device)

    def normal(*shape: int) -> Tensor:
        return torch.randn(150, *shape, generator=generator)

    vectors = [normal(groups, key_size), normal(groups, key_size), normal(heads, value_size)]
    # The decay is slow, so that a state that was lost or leaked would show.
    gates = [-0.05 * normal(heads).sigmoid(), normal(heads).sigmoid()]
    tensors = [vector.to(device, dtype) for vector in vectors] + [gate.to(device) for gate in gates]
    grad = normal(heads, value_size).to(device, dtype)

    def results(route: Callable[..., Tensor]) -> list[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        out = route(ScanInputs(*leaves), segments, delta_rule)
        return [part.float() for part in (out, *torch.autograd.grad(out, leaves, grad))]

    # The hooks keep this check out of a surrounding recomputation.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        try:
            found = results(fla_scan)
        except Exception as error:  # Triton's errors have no common class.
            if is_out_of_device_memory(error):
                raise
            return False
        pairs = zip(found, results(chunked_scan), strict=True)
        return all((theirs - ours).norm() < 0.03 * ours.norm() for theirs, ours in pairs)


def _fla_kernel(delta_rule: bool) -> Callable[..., tuple[Tensor, Tensor]]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    return chunk_gated_delta_rule if delta_rule else chunk_simple_gla


class _VarlenBlock(NamedTuple):
    """A block whose waves are each one call of fla, on their chunks laid end to end."""

    block: Block
    # The block's rows, wave after wave, and the inverse of that order.
    order: Tensor
    inverse: Tensor
    # Each wave's `cu_seqlens`.
    offsets: list[Tensor]


def _varlen_blocks(segments: Segments, block_chunks: int, block_tokens: int) -> list[_VarlenBlock]:
    def lay_out(block: Block) -> _VarlenBlock:
        rows = [np.arange(chunk.start, chunk.stop) for wave in block.waves for chunk in wave.chunks]
        order = np.concatenate(rows) - block.rows.start
        lengths = [[chunk.stop - chunk.start for chunk in wave.chunks] for wave in block.waves]
        offsets = [upload(np.cumsum([0, *counts]), segments.device) for counts in lengths]
        return _VarlenBlock(block, upload(order, segments.device), upload(order.argsort(), segments.device), offsets)

    # fla cuts chunks of its own, so ours can be as long as a block.
    return [lay_out(block) for block in cut_into_blocks(segments, block_tokens, block_chunks, block_tokens)]


@outside_autocast_and_compile
def fla_scan(inputs: ScanInputs, segments: Segments, delta_rule: bool) -> Tensor:
    """Run fla a block at a time. Going backward it holds a state for every 64 tokens, which the blocks bound."""
    layouts = segments.derived(_varlen_blocks, *block_limits(inputs))
    pieces = [tensor.split([len(layout.order) for layout in layouts]) for tensor in inputs]
    states, outputs = {EMPTY: inputs.value.new_zeros(inputs.state_shape, dtype=torch.float32)}, []
    for layout, *tensors in zip(layouts, *pieces, strict=True):
        tensors += [states[name] for name in (EMPTY, *layout.block.takes)]
        run = functools.partial(_fla_block, layout, delta_rule)
        out, *ends = checkpoint(run, *tensors, use_reentrant=False, preserve_rng_state=False)
        states.update(zip(layout.block.leaves, ends, strict=True))
        outputs.append(out)
    return torch.cat(outputs)


def _fla_block(layout: _VarlenBlock, delta_rule: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Return a block's output and the states that it leaves, from its inputs and the states that it takes."""
    block, count = layout.block, len(ScanInputs._fields)
    states = dict(zip((EMPTY, *block.takes), tensors[count:], strict=True))
    lengths = [sum(chunk.stop - chunk.start for chunk in wave.chunks) for wave in block.waves]
    pieces = [tensor.index_select(0, layout.order).split(lengths) for tensor in tensors[:count]]
    outputs = []
    for wave, offsets, *parts in zip(block.waves, layout.offsets, *pieces, strict=True):
        starts = torch.stack([states[chunk.parent] for chunk in wave.chunks])
        out, ends = _call_fla(ScanInputs(*parts), starts, offsets, delta_rule)
        states.update(zip(wave.ends, ends.unbind(), strict=False))
        outputs.append(out[0])
    return torch.cat(outputs).index_select(0, layout.inverse), *(states[name].clone() for name in block.leaves)


def _call_fla(inputs: ScanInputs, starts: Tensor, offsets: Tensor, delta_rule: bool) -> tuple[Tensor, Tensor]:
    """Return the output, `[1, tokens, heads, value size]`, and the state at the end of each sequence."""
    query, key, value, log_decay, strength = (tensor[None] for tensor in inputs)
    # Only newer versions take grouped heads, and only for the delta rule.
    query, key = (tensor.repeat_interleave(value.shape[2] // tensor.shape[2], dim=2) for tensor in (query, key))
    kernel = functools.partial(
        _fla_kernel(delta_rule), g=log_decay, initial_state=starts, output_final_state=True, cu_seqlens=offsets
    )
    if delta_rule:
        return kernel(query, key, value, beta=strength.to(value.dtype), use_qk_l2norm_in_kernel=True)
    return kernel(query, key, (value * strength[..., None]).to(value.dtype), scale=1.0)
