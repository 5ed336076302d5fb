"""Frozen parameters that a module multiplies by itself, with their adapters: fused experts, above all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, embedding
from torch.utils.checkpoint import checkpoint

from shardtune.adapters.tuning import Tuning
from shardtune.base.matrices import Matrix
from shardtune.layers.frozen import Frozen, meta_parameter
from shardtune.layers.routing import Batch, Routing, routed_product
from shardtune.quant.weight import FrozenWeight

# Experts decoded together. On a CPU they should stay in the cache; on a GPU they should hide the launches.
_CPU_BATCH_WEIGHTS = 2**21
_GPU_BATCH_WEIGHTS = 2**25


def has_swapped_factors(matrix: Matrix, holder: nn.Module) -> bool:
    """Where a module does not say that its experts are transposed (Llama 4), PEFT's `B @ A` is `[inputs, outputs]`."""
    return matrix.transposed and not hasattr(holder, "is_transposed")


class ExpertProjection(nn.Module):
    """One matrix of every expert. The adapter has PEFT's layout: expert `e` uses `A[e*r:(e+1)*r]` and `B[:, e::E]`."""

    def __init__(self, base: Frozen, dtype: torch.dtype) -> None:
        super().__init__()
        self.base, self.dtype = base, dtype
        self.experts = max(1, base.matrix.experts)
        self.out_features = base.matrix.rows // self.experts
        self.lora_A: nn.Parameter | None = None

    def add_adapter(self, tuning: Tuning, name: str, holder: nn.Module) -> None:
        rank, sizes = tuning.rank(name), (self.base.matrix.columns, self.out_features)
        self.is_swapped = has_swapped_factors(self.base.matrix, holder)
        inputs, outputs = sizes[::-1] if self.is_swapped else sizes
        self.lora_A, self.lora_B = (
            meta_parameter(self.experts * rank, inputs),
            meta_parameter(outputs, rank * self.experts),
        )
        self.scale, self.lora_dropout = tuning.scale(name), tuning.lora_dropout

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        x = x.to(self.dtype)
        frozen = partial(self._decode_batch, self.base.as_weight(), routing.experts)
        if self.lora_A is None:
            return routed_product(x, routing, frozen, self.out_features)
        # An unused expert's slice still gets a gradient, of zeros, so every rank reduces the same tensors.
        a, b = (factor.to(self.dtype).index_select(0, routing.experts) for factor in self._factors())
        dropped = dropout(x, self.lora_dropout) if self.lora_dropout and self.training else None
        return routed_product(x, routing, frozen, self.out_features, a, b, dropped)

    def dense(self) -> Tensor:
        """The whole parameter with its adapter added, in the shape that its module expects."""
        weight = self._decode(self.base.as_weight(), self.base.order)
        if self.lora_A is not None:
            a, b = self._factors()
            weight = torch.baddbmm(weight, b.to(self.dtype), a.to(self.dtype))
        weight = weight.mT if self.base.matrix.transposed else weight
        return weight if self.base.matrix.experts else weight[0]

    def _factors(self) -> tuple[Tensor, Tensor]:
        assert self.lora_A is not None
        a = self.lora_A.unflatten(0, (self.experts, -1))
        b = self.lora_B.unflatten(1, (-1, self.experts)).permute(2, 0, 1) * self.scale
        return (b.mT, a.mT) if self.is_swapped else (a, b)

    def _decode_batch(self, weight: FrozenWeight, used: Tensor, batch: Batch) -> Tensor:
        def pick(tensor: Tensor) -> Tensor:
            by_expert = tensor.unflatten(0, (self.experts, -1))
            if len(batch.experts) == 1:
                return by_expert[batch.experts[0]]
            return by_expert.index_select(0, used[batch.places]).flatten(0, 1)

        picked = FrozenWeight(weight.format, {name: pick(tensor) for name, tensor in weight.tensors.items()})
        return self._decode(picked, None if weight.order is None else pick(weight.order))

    def _decode(self, weight: FrozenWeight, order: Tensor | None) -> Tensor:
        stored = weight.decode_stored(self.dtype).unflatten(0, (-1, self.out_features))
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
    weights = _CPU_BATCH_WEIGHTS if chosen.is_cpu else _GPU_BATCH_WEIGHTS
    return Routing(chosen, first.experts, max(1, weights // (first.out_features * first.base.matrix.columns)))


def run_experts(experts: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """The forward pass of Transformers' experts interface."""
    up_name = "gate_up_proj" if experts.has_gate else "up_proj"
    routing = _route(getattr(experts, up_name), chosen)

    def projection(name: str, x: Tensor) -> Tensor:
        out = getattr(experts, name)(x, routing)
        return out + embedding(routing.row_owners, getattr(experts, f"{name}_bias")) if experts.has_bias else out

    inner = projection(up_name, routing.spread(hidden))
    out = projection("down_proj", experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner))
    if getattr(experts, "has_post_expert_norm", False):
        out = experts._apply_post_expert_norm(out, routing.row_owners)
    # Shares in fp32 would make an fp32 copy of every row.
    return (routing.collect(out) * shares.to(out.dtype)[..., None]).sum(dim=1).to(hidden.dtype)


def _run_llama4_block(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4's own block sends every token to every expert, as zeros where the router did not choose it."""
    hidden, experts = hidden.flatten(0, -2), block.experts
    scores, logits = block.router(hidden)
    shares, chosen = scores.topk(block.top_k)
    routing = _route(experts.gate_up_proj, chosen)
    scaled = routing.spread(hidden) * shares.flatten()[routing.row_slots, None]
    gate, up = experts.gate_up_proj(scaled, routing).chunk(2, dim=1)
    routed = routing.collect(experts.down_proj(up * experts.act_fn(gate), routing)).sum(dim=1)
    return block.shared_expert(hidden) + routed, logits


def _run_dense(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Any other module runs its own code on whole weights, which the backward pass decodes again."""
    dense = {name: child.dense() for name, child in module.named_children() if isinstance(child, ExpertProjection)}
    with hiding(module, dense):
        return forward(*args, **kwargs)


@contextmanager
def hiding(module: nn.Module, tensors: dict[str, Tensor]) -> Iterator[None]:
    """Let `tensors` stand in for the module's parameters or children of the same names."""
    vars(module).update(tensors)
    try:
        yield
    finally:
        for name in tensors:
            del vars(module)[name]
