"""Where meta tensors would behave unlike those of a real device: PyTorch's fused kernels, and reading values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardtune.kernels.attention.routes import flash_takes

# Flash attention's backward pass pads each sequence's queries by this many rows.
_FLASH_SPARE_ROWS = 128


def workspace_bytes(operator: Any, args: tuple[Any, ...], result: Any) -> int:
    """Return the bytes that one of PyTorch's operators allocates and frees again while it runs."""
    if operator is torch.ops.aten.sum.dim_IntList and result.itemsize == 2 and args[0].nbytes >= 2**31:
        # CUDA sums in pieces what 32-bit offsets cannot reach, and keeps the partial sums in fp32.
        return 4 * result.numel()
    if operator.namespace == "torch_attn" and "backward" in operator.name():
        return _flash_workspace_bytes(args)
    return 0


def _flash_workspace_bytes(backward_arguments: tuple[Any, ...]) -> int:
    grad, query, key, _, _, _, query_offsets, *_ = backward_arguments
    tokens, heads, size = query.shape
    padded_tokens = tokens + _FLASH_SPARE_ROWS * (len(query_offsets) - 1)
    # Flash attention sums the queries' gradient in fp32, beside one more number for each row and head.
    workspace = 4 * padded_tokens * heads * (size + 1)
    if key.shape[1] < heads:
        # It finds the gradients of the keys and values for each query head apart.
        workspace += 2 * len(key) * heads * size * key.itemsize
    return workspace if grad.is_contiguous() else workspace + grad.nbytes


class _FusedAttention(torch.autograd.Function):
    """Allocates what PyTorch's fused attention kernels do, for `[batch, heads, length, size]` inputs."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, on_gpu: bool) -> Tensor:
        batch, heads, length, _ = query.shape
        out = query.new_empty(batch, length, heads, value.shape[3]).transpose(1, 2)
        ctx.on_gpu = on_gpu
        ctx.save_for_backward(query, key, value, bias, out, query.new_empty(batch, heads, length, dtype=torch.float32))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *_ = ctx.saved_tensors
        workspace = [grad.transpose(1, 2).contiguous()]
        if ctx.on_gpu:
            workspace.append(torch.empty_like(query, dtype=torch.float32))
            if key.shape[1] < query.shape[1]:
                workspace.append(key.new_empty(2, len(key), query.shape[1], *key.shape[2:]))
        return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value), None, None


class AsOnDevice(TorchFunctionMode):
    """Makes meta tensors take the routes of a GPU of this `capability`, or with None those of a CPU."""

    def __init__(self, capability: int | None) -> None:
        super().__init__()
        self._capability = capability
        replacements: dict[Any, Callable[..., Any]] = {Tensor.all: _all, torch.all: _all}
        replacements[functional.scaled_dot_product_attention] = self._attend
        if capability is None:
            replacements[Tensor.is_cpu.__get__] = lambda _: True  # type: ignore[attr-defined]
        else:
            replacements[functional.dropout] = _drop_on_gpu
        for read in (Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.item):
            replacements[read] = _reading_zero(read)
        self._replacement_for = replacements.get

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replacement_for(function, function)(*args, **(kwargs or {}))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        **settings: Any,
    ) -> Tensor:
        """Run a fused kernel where PyTorch has one. On the meta device it would always write out the scores."""
        if self._capability is None:
            is_fused = not dropout_p and key.shape[-1] == value.shape[-1]
        elif settings.get("enable_gqa") and key.shape[1] < query.shape[1]:
            # Only flash attention takes grouped heads.
            is_fused = attn_mask is None and flash_takes(self._capability, query.dtype, key.shape[-1], value.shape[-1])
        else:
            is_fused = True
        if not is_fused or query.ndim != 4:
            return functional.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, **settings)
        bias = None if attn_mask is None else attn_mask.to(query.dtype)
        return _FusedAttention.apply(query, key, value, bias, self._capability is not None)


def _drop_on_gpu(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Apply dropout as a GPU does, with a mask of one byte a value."""
    return torch.native_dropout(x, p, True)[0] if p and training else x


def _reading_zero(read: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """Return `read`, but taking a meta tensor for zero. Models read values to look for rare cases, such as images."""
    return lambda tensor: read(torch.zeros((), dtype=tensor.dtype, device="cpu") if tensor.is_meta else tensor)


def _all(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return `tensor.all(...)`, but true of a whole meta tensor. Models ask this to confirm the usual case."""
    if tensor.is_meta and not args and not kwargs:
        return torch.ones((), dtype=torch.bool, device="cpu")
    return tensor.all(*args, **kwargs)
