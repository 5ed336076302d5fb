"""Faster norms and MLPs that compute what the originals do."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from shardtune.kernels.activation import Activation
from shardtune.kernels.norm import rms_norm
from shardtune.layers.linear import can_fuse, project_together
from shardtune.layers.same_code import runs_as

_ACTIVATIONS: dict[str, Activation] = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}
# What is added to the weight before it multiplies the normalized input.
_NORM_OFFSETS: dict[Any, int] = {LlamaRMSNorm: 0, Olmo2RMSNorm: 0, Gemma3RMSNorm: 1}


class RMSNorm(nn.Module):
    def __init__(self, original: Any, offset: int) -> None:
        super().__init__()
        self.weight, self.offset = original.weight, offset
        self.epsilon = original.eps if hasattr(original, "eps") else original.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.epsilon, self.offset)


class GatedMLP(nn.Module):
    def __init__(self, original: Any, activation: Activation) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = original.gate_proj, original.up_proj, original.down_proj
        self.act_fn, self.activation = original.act_fn, activation

    def forward(self, x: Tensor) -> Tensor:
        if not can_fuse([self.gate_proj, self.up_proj, self.down_proj]):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        gate_up = project_together(x.reshape(-1, x.shape[-1]), [self.gate_proj, self.up_proj])
        return project_together(gate_up, [self.down_proj], self.activation).view(*x.shape[:-1], -1)


def replace_module(model: nn.Module, path: str, fused: nn.Module) -> None:
    """A parameter that `forward` does not use may be used from outside, so its module stays."""
    if len(list(fused.parameters())) == len(list(model.get_submodule(path).parameters())):
        model.set_submodule(path, fused)


def fuse_modules(model: PreTrainedModel) -> None:
    for path, module in list(model.named_modules(remove_duplicate=False)):
        kind: Any = type(module)
        offsets = [offset for known, offset in _NORM_OFFSETS.items() if runs_as(kind, known)]
        if offsets and module.weight.ndim == 1:
            replace_module(model, path, RMSNorm(module, offsets[0]))
        elif runs_as(kind, LlamaMLP) and (activation := _ACTIVATIONS.get(type(module.act_fn).__name__)):
            replace_module(model, path, GatedMLP(module, activation))
