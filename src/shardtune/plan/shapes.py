"""The widths that decide a layer's activations and arithmetic, read from its modules."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from shardtune.kernels.attention.routes import flash_takes
from shardtune.layers.frozen import Frozen
from shardtune.layers.linear import FrozenLinear, Projection
from shardtune.model.fusion import is_fused

_MIXING = re.compile("attn|attention|mixer|mamba|conv|temporal")
# These are written as several operations, each of which saves its input. So is the gate of gpt-oss's experts.
_STEPWISE_ACTIVATIONS = ("NewGELU", "FastGELU", "QuickGELU", "BloomGelu", "AccurateGELU", "XIELU", "GptOssExperts")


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
    # Columns that share a scale, and so are decoded together.
    group: int = 1
    trained: bool = False
    rank: int = 0
    dropout: bool = False
    dora: bool = False

    @property
    def weights(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class LayerShape:
    width: int
    # The matrices of attention, or whatever else mixes tokens, and those of the MLP.
    mixing: tuple[Product, ...]
    feed_forward: tuple[Product, ...]
    # Summed widths of the norms' inputs: ours save the input, and the others several fp32 tensors.
    fused_norms: int
    other_norms: int
    fused_mlp: bool
    stepwise_activation: bool
    dropouts: int
    # Whether the MLP can be run in chunks.
    has_mlp: bool
    heads: int
    queries: int
    keys: int
    # Whether flash attention takes heads of this layer's sizes.
    flash_heads: bool
    # Attention has soft-capping or sinks, or a window: the fused kernels of a GPU lack some of these.
    scored: bool
    window: int | None
    attention_dropout: bool
    # In a pass of the model's own attention, the score matrix is written out.
    eager_attention: bool
    # Values in a token's recurrent state, for a layer that has one.
    state: int


@dataclass(frozen=True)
class HeadShape:
    width: int
    tokens: int
    slab_rows: int
    trained: bool
    # A slab is copied before it is used: to decode it, to cast it, or to join its adapter to it.
    copied: bool


def head_shape(model: PreTrainedModel, has_new_tokens: bool) -> HeadShape:
    head = model.get_output_embeddings()
    slab = head.slabs[0]
    decoded = bool(slab.base) and (slab.base.format.bits is not None or slab.base.format.dtype != head.dtype)
    trained = has_new_tokens or any(parameter.requires_grad for parameter in head.parameters())
    return HeadShape(head.width, head.tokens, slab.rows, trained, decoded or head.lora is not None)


def layer_shape(layer: nn.Module, model: PreTrainedModel, width: int) -> LayerShape:
    config = model.config.get_text_config()
    products = _products(layer, config, model.get_output_embeddings().dtype.itemsize)
    mixing = tuple(product for product in products if _MIXING.search(product.name))
    heads = _setting(config, "num_attention_heads") or 1
    queries = mixing[-1].columns if mixing else width
    queries = next((product.columns for product in mixing if product.name.endswith("o_proj")), queries)
    keys = queries * (_setting(config, "num_key_value_heads") or heads) // heads
    # Latent attention's keys are wider than its values.
    key_size = sum(_setting(config, f"qk_{part}_head_dim") or 0 for part in ("nope", "rope")) or queries // heads
    norms = {True: 0, False: 0}
    for path, module in layer.named_modules():
        if "Norm" in type(module).__name__:
            name = path.rpartition(".")[2]
            norms[is_fused(module)] += {"q_norm": queries, "k_norm": keys}.get(name, width)
    kinds = [type(module).__name__ for module in layer.modules()]
    has_sinks = any(name.endswith("sinks") for name, _ in layer.named_parameters())
    recurrent = any(hasattr(module, "A_log") for module in layer.modules())
    return LayerShape(
        width=width,
        mixing=mixing,
        feed_forward=tuple(product for product in products if product not in mixing),
        fused_norms=norms[True],
        other_norms=norms[False],
        fused_mlp=is_fused(getattr(layer, "mlp", None)),
        stepwise_activation=any(kind.startswith(_STEPWISE_ACTIVATIONS) for kind in kinds),
        dropouts=sum(isinstance(module, nn.Dropout) and module.p > 0 for module in layer.modules()),
        has_mlp=isinstance(getattr(layer, "mlp", None), nn.Module),
        heads=heads,
        queries=queries,
        keys=keys,
        flash_heads=flash_takes(key_size, queries // heads),
        scored=has_sinks or bool(getattr(config, "attn_logit_softcapping", None)),
        window=_setting(config, "sliding_window"),
        attention_dropout=bool(_setting(config, "attention_dropout", "attn_pdrop")),
        eager_attention=model.config._attn_implementation == "eager",
        state=queries * (_setting(config, "state_size", "mamba_d_state", "ssm_state_size") or 16) * recurrent,
    )


def _setting(config: Any, *names: str) -> int | None:
    """Return the first of these that the config has. Some families give one value for each layer."""
    value = next(filter(None, (getattr(config, name, None) for name in names)), None)
    return max(filter(None, value), default=None) if isinstance(value, list | tuple) else value


def _products(layer: nn.Module, config: Any, itemsize: int) -> list[Product]:
    chosen = _setting(config, "num_experts_per_tok", "moe_topk", "top_k_experts", "moe_k") or 2
    products = []
    for path, module in layer.named_modules():
        base, lora = getattr(module, "base", None), getattr(module, "lora", None)
        if isinstance(base, Frozen):
            experts, format = base.matrix.experts, base.format
            products.append(
                Product(
                    path,
                    base.rows // (experts or 1),
                    format.columns,
                    uses=min(chosen, experts) or 1,
                    experts=experts,
                    stored_bytes=base.rows * format.row_bytes,
                    decoded=format.bits is not None or format.dtype.itemsize != itemsize,
                    group=format.group,
                    rank=lora.rank if lora else 0,
                    dropout=isinstance(module, FrozenLinear) and bool(lora and lora.dropout),
                    dora=bool(lora and lora.is_dora),
                )
            )
        elif isinstance(module, Projection):
            size = module.out_features * module.in_features * itemsize
            products.append(Product(path, module.out_features, module.in_features, stored_bytes=size, trained=True))
        elif "Experts" in type(module).__name__:
            for name, weight in module.named_parameters(path, recurse=False):
                if weight.ndim == 3:
                    experts, rows, columns = (weight.mT if getattr(module, "is_transposed", False) else weight).shape
                    products.append(Product(name, rows, columns, chosen, experts, weight.nbytes, trained=True))
    return products
