"""Faster forward passes for a model's own norms and MLPs. `model/fusion.py` decides which modules get them."""

from typing import Any

from torch import Tensor

from shardtune.kernels.activation import Activation
from shardtune.kernels.norm import rms_norm
from shardtune.kernels.settings import KernelSettings
from shardtune.layers.linear import can_fuse, project_together


def run_norm(norm: Any, epsilon: float, offset: int, settings: KernelSettings, *args: Tensor, **kwargs: Any) -> Tensor:
    """Normalize the last axis of the one argument, and multiply it by `norm.weight + offset`."""
    (x,) = args or kwargs.values()
    return rms_norm(x, norm.weight, epsilon, offset, settings.compiled)


def run_mlp(mlp: Any, activation: Activation, *args: Tensor, **kwargs: Any) -> Tensor:
    """Return `down_proj(activation(gate_proj(x)) * up_proj(x))` of the one argument, `[..., width]`."""
    (x,) = args or kwargs.values()
    if not can_fuse([mlp.gate_proj, mlp.up_proj, mlp.down_proj]):
        return type(mlp).forward(mlp, x)
    gate_up = project_together(x.reshape(-1, x.shape[-1]), [mlp.gate_proj, mlp.up_proj])
    return project_together(gate_up, [mlp.down_proj], activation).view(*x.shape[:-1], -1)
