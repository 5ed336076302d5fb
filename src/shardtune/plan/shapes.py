"""The matrices of a layer and of the head, from which a step's time is estimated."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from shardtune.layers.frozen import Frozen
from shardtune.layers.linear import Projection

_CHOSEN_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "top_k_experts", "moe_k")


@dataclass(frozen=True)
class Product:
    """One matrix. For experts, one expert's, which a token passes `uses` times."""

    name: str
    rows: int
    columns: int
    uses: int = 1
    experts: int = 0
    # Bytes that a pass reads, and whether it has to decode or cast them first.
    stored_bytes: int = 0
    decoded: bool = False

    @property
    def weights(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class LayerShape:
    products: tuple[Product, ...]
    # The width of all query heads together, or 0 in a layer without attention.
    attention_width: int
    trained_weights: int


@dataclass(frozen=True)
class HeadShape:
    width: int
    tokens: int
    slab_rows: int
    itemsize: int
    trained: bool


def head_shape(model: PreTrainedModel) -> HeadShape:
    head = model.get_output_embeddings()
    trained = any(parameter.requires_grad for parameter in head.parameters())
    return HeadShape(head.width, head.tokens, head.slabs[0].rows, head.dtype.itemsize, trained)


def layer_shape(layer: nn.Module, model: PreTrainedModel, head: HeadShape) -> LayerShape:
    products = _products(layer, _chosen_experts(model.config.get_text_config()), head.itemsize)
    attention_width = 0
    if any("Attention" in type(module).__name__ for module in layer.modules()):
        attention_width = next((product.columns for product in products if product.name.endswith("o_proj")), head.width)
    trained_weights = sum(parameter.numel() for parameter in layer.parameters() if parameter.requires_grad)
    return LayerShape(tuple(products), attention_width, trained_weights)


def _chosen_experts(config: Any) -> int:
    """Return how many experts a token goes to. Some families give one number for each layer."""
    chosen = next(filter(None, map(vars(config).get, _CHOSEN_EXPERTS)), 2)
    return max(chosen) if isinstance(chosen, list | tuple) else chosen


def _products(layer: nn.Module, chosen_experts: int, itemsize: int) -> list[Product]:
    products = []
    for path, module in layer.named_modules():
        if isinstance(base := getattr(module, "base", None), Frozen):
            experts, format = base.matrix.experts, base.format
            products.append(
                Product(
                    path,
                    base.rows // (experts or 1),
                    format.columns,
                    uses=min(chosen_experts, experts) or 1,
                    experts=experts,
                    stored_bytes=base.rows * format.row_bytes,
                    decoded=format.bits is not None or format.dtype.itemsize != itemsize,
                )
            )
        elif isinstance(module, Projection):
            size = module.out_features * module.in_features * itemsize
            products.append(Product(path, module.out_features, module.in_features, stored_bytes=size))
        elif "Experts" in type(module).__name__:
            for name, weight in module.named_parameters(path, recurse=False):
                if weight.ndim == 3:
                    experts, rows, columns = weight.shape
                    products.append(Product(name, rows, columns, chosen_experts, experts, weight.nbytes))
    return products
