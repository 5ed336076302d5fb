"""Frozen parameters that a module multiplies by itself, with their adapters: fused experts, above all."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint

from shardtune.adapters.lora import Adaptable, Lora, factors_by_expert
from shardtune.base.matrices import Matrix
from shardtune.kernels.cpu import block_sizes
from shardtune.kernels.settings import KernelSettings
from shardtune.layers.frozen import Frozen
from shardtune.layers.grouped_matmul import grouped_matmul
from shardtune.layers.overrides import overriding
from shardtune.layers.routing import ExpertGroup, Routing
from shardtune.quant.weight import FrozenWeight


def has_swapped_factors(matrix: Matrix, holder: nn.Module) -> bool:
    """Return whether PEFT's `B @ A` is `[inputs, outputs]`: where a module does not say that it is transposed."""
    return matrix.transposed and not hasattr(holder, "is_transposed")


class ExpertProjection(Adaptable):
    """One frozen matrix of every expert, such as all their down projections."""

    def __init__(self, base: Frozen, dtype: torch.dtype, is_swapped: bool, settings: KernelSettings) -> None:
        super().__init__()
        self.base, self.dtype, self.is_swapped, self.settings = base, dtype, is_swapped, settings
        self.experts = max(1, base.matrix.experts)
        self.in_features, self.out_features = base.matrix.columns, base.matrix.rows // self.experts

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        """Multiply each row of `x`, laid out by `routing`, by its expert: `[rows, inputs]` to `[rows, outputs]`."""
        x, lora = x.to(self.dtype), self.active_lora
        decode = partial(self._decode_group, self.base.as_weight(), routing.experts)
        if lora is None:
            return grouped_matmul(x, routing, decode, self.out_features)
        # An unused expert's slice still gets a gradient, of zeros, so every rank reduces the same tensors.
        a, b = (factor.to(self.dtype).index_select(0, routing.experts) for factor in self._scaled_factors(lora))
        return grouped_matmul(x, routing, decode, self.out_features, a, b, lora.drop(x) if lora.drops_inputs else None)

    def dense(self) -> Tensor:
        """Return the whole parameter with its adapter added, in the shape that its module expects."""
        weight = self._decode(self.base.as_weight(), self.base.order)
        if lora := self.active_lora:
            a, b = self._scaled_factors(lora)
            weight = torch.baddbmm(weight, b.to(self.dtype), a.to(self.dtype))
        weight = weight.mT if self.base.matrix.transposed else weight
        return weight if self.base.matrix.experts else weight[0]

    def _scaled_factors(self, lora: Lora) -> tuple[Tensor, Tensor]:
        return factors_by_expert(lora.a, lora.b * lora.scale, self.experts, self.is_swapped)

    def _decode_group(self, weight: FrozenWeight, used: Tensor, group: ExpertGroup) -> Tensor:
        """Return the matrices of the group's experts, `[experts, outputs, inputs]`."""

        def pick(tensor: Tensor) -> Tensor:
            by_expert = tensor.unflatten(0, (self.experts, -1))
            if len(group.experts) == 1:
                return by_expert[group.experts[0]]
            return by_expert.index_select(0, used[group.places]).flatten(0, 1)

        picked = FrozenWeight(weight.format, {name: pick(tensor) for name, tensor in weight.tensors.items()})
        return self._decode(picked, None if weight.order is None else pick(weight.order))

    def _decode(self, weight: FrozenWeight, order: Tensor | None) -> Tensor:
        stored = weight.decode_stored(self.dtype, self.settings.compiled).unflatten(0, (-1, self.out_features))
        return stored if order is None else stored.gather(2, order.argsort().unsqueeze(-2).expand_as(stored))


def use_projections(model: nn.Module, path: str) -> None:
    """Give the module at `path`, some of whose parameters have become `ExpertProjection`s, a forward pass for them."""
    module = model.get_submodule(path)
    if hasattr(module, "has_gate"):
        module.forward = partial(run_experts, module)
    elif type(module).__name__ == "Llama4TextExperts":
        block = model.get_submodule(path.rpartition(".")[0])
        block.forward = partial(_run_llama4_block, block)
    else:
        module.forward = partial(checkpoint, _run_dense, module, module.forward, use_reentrant=False)


def _route(first: ExpertProjection, chosen: Tensor) -> Routing:
    weights = block_sizes(chosen).expert_weights
    return Routing(chosen, first.experts, max(1, weights // (first.out_features * first.base.matrix.columns)))


def run_experts(experts: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Return each token's weighted sum over its experts, as Transformers' experts interface does.

    `hidden` is `[tokens, width]`. `chosen` and `shares` are the router's `[tokens, choices]` experts and weights.
    """
    up_name = "gate_up_proj" if experts.has_gate else "up_proj"
    routing = _route(getattr(experts, up_name), chosen)

    def projection(name: str, x: Tensor) -> Tensor:
        out = getattr(experts, name)(x, routing)
        return out + embedding(routing.row_experts, getattr(experts, f"{name}_bias")) if experts.has_bias else out

    inner = projection(up_name, routing.dispatch(hidden))
    out = projection("down_proj", experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner))
    if getattr(experts, "has_post_expert_norm", False):
        out = experts._apply_post_expert_norm(out, routing.row_experts)
    # Shares in fp32 would make an fp32 copy of every row.
    return (routing.combine(out) * shares.to(out.dtype)[..., None]).sum(dim=1).to(hidden.dtype)


def _run_llama4_block(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Run Llama 4's block on the chosen experts alone. Its own code sends every token to every expert."""
    hidden, experts = hidden.flatten(0, -2), block.experts
    scores, logits = block.router(hidden)
    shares, chosen = scores.topk(block.top_k)
    routing = _route(experts.gate_up_proj, chosen)
    scaled = routing.dispatch(hidden) * shares.flatten()[routing.row_slots, None]
    gate, up = experts.gate_up_proj(scaled, routing).chunk(2, dim=1)
    routed = routing.combine(experts.down_proj(up * experts.act_fn(gate), routing)).sum(dim=1)
    return block.shared_expert(hidden) + routed, logits


def _run_dense(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run any other module's own code on whole weights, which the backward pass decodes again."""
    dense = {name: child.dense() for name, child in module.named_children() if isinstance(child, ExpertProjection)}
    with overriding(module, **dense):
        return forward(*args, **kwargs)
