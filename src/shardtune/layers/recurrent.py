"""Forward passes for the layers that carry a state from token to token: Gated DeltaNet, Mamba2 and LFM2's convolution.

Each takes `[tokens, width]` and keeps the sequences of a pack apart. `model/token_mixers.py` decides which modules
get them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from shardtune.kernels.attention.segments import Segments
from shardtune.kernels.recurrent.chunked_scan import ScanInputs
from shardtune.kernels.recurrent.convolution import convolve
from shardtune.kernels.recurrent.gated_norm import GatedNorm, gated_norm
from shardtune.kernels.recurrent.scan_routes import scan
from shardtune.kernels.settings import KernelSettings
from shardtune.layers.attention import CACHE_ARGUMENTS
from shardtune.layers.linear import can_fuse, project_together

# With any of these, a call continues earlier ones or marks its sequences in Transformers' own way.
_ARGUMENTS_FOR_OWN_CODE = (*CACHE_ARGUMENTS, "cache_params", "seq_idx", "cu_seq_lens_q")


class MixerCall(NamedTuple):
    """What a recurrent layer needs to know of one call, beside its input."""

    segments: Segments
    compiled: bool
    # `[tokens, 1]`: zero for padding, in a batch that has some.
    mask: Tensor | None = None


Mixer = Callable[[Any, Tensor, MixerCall], Tensor]


def run_recurrent(module: Any, mixer: Mixer, settings: KernelSettings, *args: Any, **kwargs: Any) -> Tensor:
    """Run `mixer` as the module's forward pass, on a pack or on an ordinary `[batch, length, width]`.

    A call that this does not cover, such as one with a cache, runs the module's own code.
    """
    pack, mask = kwargs.get("pack"), kwargs.get("attention_mask")
    if pack is None:
        is_unusual = len(args) > 1 or (mask is not None and mask.ndim != 2)
        if is_unusual or any(kwargs.get(name) is not None for name in _ARGUMENTS_FOR_OWN_CODE):
            return type(module).forward(module, *args, **kwargs)
    hidden = args[0] if args else kwargs["hidden_states"]
    batch, length, _ = hidden.shape
    x = hidden.flatten(0, 1)
    if pack is not None:
        call = MixerCall(pack.segments, settings.compiled)
    else:
        segments = Segments(list(np.arange(batch * length).reshape(batch, length)), [length] * batch, x.device)
        call = MixerCall(segments, settings.compiled, None if mask is None else mask.reshape(-1, 1).to(x.dtype))
    return mixer(module, _masked(x, call), call).unflatten(0, (batch, length))


def _masked(x: Tensor, call: MixerCall) -> Tensor:
    return x if call.mask is None else x * call.mask.to(x.dtype)


def _project(x: Tensor, layers: Sequence[Any]) -> Sequence[Tensor]:
    if can_fuse(layers):
        return project_together(x, layers).split([layer.out_features for layer in layers], dim=1)
    return [layer(x) for layer in layers]


def gated_delta_net(module: Any, x: Tensor, call: MixerCall, norm: GatedNorm) -> Tensor:
    """Run the Gated DeltaNet of Qwen3-Next and its successors."""
    if hasattr(module, "in_proj_qkvz"):
        mixed, gate, strength, rate = _project_by_group(module, x)
    else:
        # Apart from the narrow two, which a checkpoint often leaves unquantized.
        mixed, gate = _project(x, [module.in_proj_qkv, module.in_proj_z])
        strength, rate = _project(x, [module.in_proj_b, module.in_proj_a])
    mixed = convolve(mixed, module.conv1d.weight, module.conv1d.bias, call.segments, True, call.compiled)
    query, key, value = mixed.split([module.key_dim, module.key_dim, module.value_dim], dim=1)
    inputs = ScanInputs(
        query=query.unflatten(1, (module.num_k_heads, -1)),
        key=key.unflatten(1, (module.num_k_heads, -1)),
        value=value.unflatten(1, (module.num_v_heads, -1)),
        log_decay=-module.A_log.float().exp() * softplus(rate.float() + module.dt_bias),
        strength=strength.float().sigmoid(),
    )
    out = scan(inputs, call.segments, delta_rule=True).flatten(1)
    return module.out_proj(gated_norm(out, gate, module.norm.weight, norm, call.compiled))


def _project_by_group(module: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the outputs of Qwen3.5's four projections from Qwen3-Next's two, which interleave them by key head."""
    groups = module.num_k_heads
    wide, narrow = (layer(x).unflatten(1, (groups, -1)) for layer in (module.in_proj_qkvz, module.in_proj_ba))
    sizes = [module.key_dim // groups] * 2 + [module.value_dim // groups] * 2
    *mixed, gate = (part.flatten(1) for part in wide.split(sizes, dim=2))
    strength, rate = (part.flatten(1) for part in narrow.chunk(2, dim=2))
    return torch.cat(mixed, dim=1), gate, strength, rate


def mamba2(module: Any, x: Tensor, call: MixerCall, norm: GatedNorm | None) -> Tensor:
    """Run a Mamba2 layer. Its `C`, `B` and `dt` are the scan's query, key and strength."""
    if hasattr(module, "mup_vector"):
        # Falcon-H1 scales the projection's input, and each part of its output.
        projected = (module.in_proj(x * module.ssm_in_multiplier) * module.mup_vector.flatten()).to(x.dtype)
    else:
        projected = module.in_proj(x)
    inner, state = module.intermediate_size, module.n_groups * module.ssm_state_size
    gate, mixed, rate = projected.split([inner, inner + 2 * state, module.num_heads], dim=1)
    mixed = convolve(mixed, module.conv1d.weight, module.conv1d.bias, call.segments, True, call.compiled)
    value, key, query = _masked(mixed, call).split([inner, state, state], dim=1)
    time_step = softplus(rate.float() + module.dt_bias).clamp(*module.time_step_limit)
    inputs = ScanInputs(
        query=query.unflatten(1, (module.n_groups, -1)),
        key=key.unflatten(1, (module.n_groups, -1)),
        value=value.unflatten(1, (module.num_heads, -1)),
        log_decay=-module.A_log.float().exp() * time_step,
        strength=time_step,
    )
    out = scan(inputs, call.segments, delta_rule=False)
    out = torch.addcmul(out, inputs.value, module.D.to(out.dtype)[:, None]).flatten(1).to(gate.dtype)
    out = out * silu(gate) if norm is None else gated_norm(out, gate, module.norm.weight, norm, call.compiled)
    return module.out_proj(out)


def short_convolution(module: Any, x: Tensor, call: MixerCall) -> Tensor:
    """Run LFM2's convolution, which has a gate on either side."""
    gate_in, gate_out, value = module.in_proj(x).chunk(3, dim=1)
    mixed = convolve(gate_in * value, module.conv.weight, module.conv.bias, call.segments, False, call.compiled)
    return module.out_proj(gate_out * mixed)
