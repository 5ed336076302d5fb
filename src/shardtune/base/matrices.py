"""The weight matrices of a model: what can be quantized, sharded by rows and given an adapter."""

import re
from dataclasses import dataclass
from typing import Literal

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

Role = Literal["linear", "experts", "router", "head"]


@dataclass(frozen=True)
class Matrix:
    """A parameter seen as [outputs, inputs]. The rows of fused experts run expert by expert."""

    name: str
    rows: int
    columns: int
    experts: int = 0
    # The module holds it as [.., inputs, outputs].
    transposed: bool = False
    role: Role = "linear"

    @property
    def is_quantizable(self) -> bool:
        return self.role in ("linear", "experts")


def find_matrices(skeleton: PreTrainedModel) -> dict[str, Matrix]:
    """Return every linear layer's weight and every fused expert parameter, by parameter name."""
    head = skeleton.get_output_embeddings()
    routers = {inner for router in _routers(skeleton) for inner in router.modules()}
    matrices = []
    for path, module in skeleton.named_modules():
        if isinstance(module, nn.Linear | Conv1D):
            transposed = isinstance(module, Conv1D)
            rows, columns = module.weight.shape[::-1] if transposed else module.weight.shape
            role: Role = "head" if module is head else "router" if module in routers else "linear"
            matrices.append(Matrix(f"{path}.weight", rows, columns, 0, transposed, role))
        elif "Experts" in type(module).__name__ or hasattr(module, "is_transposed"):
            for name, parameter in module.named_parameters(path, recurse=False):
                if parameter.ndim == 3:
                    transposed = _holds_experts_transposed(module)
                    experts, rows, columns = (parameter.mT if transposed else parameter).shape
                    matrices.append(Matrix(name, experts * rows, columns, experts, transposed, "experts"))
    return {matrix.name: matrix for matrix in matrices}


def _routers(skeleton: nn.Module) -> list[nn.Module]:
    routers = []
    for parent in skeleton.modules():
        children = dict(parent.named_children())
        has_experts = any("expert" in name for name in children)
        for name, child in children.items():
            is_gate = has_experts and name in ("gate", "shared_expert_gate")
            if is_gate or name == "router" or re.search("Router|TopKGating", type(child).__name__):
                routers.append(child)
    return routers


def _holds_experts_transposed(module: nn.Module) -> bool:
    if hasattr(module, "is_transposed"):
        return bool(module.is_transposed)
    shapes = {name: parameter.shape for name, parameter in module.named_parameters(recurse=False)}
    if {"gate_up_proj", "down_proj"} <= shapes.keys():
        return shapes["gate_up_proj"][2] == 2 * shapes["down_proj"][1]
    return hasattr(module, "in_features")
