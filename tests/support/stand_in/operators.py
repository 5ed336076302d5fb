"""An operator's result on the CPU, for those that only CUDA has or that take other arguments there."""

from itertools import pairwise

import torch
from torch.utils._pytree import tree_leaves

# Where a causal mask touches the score matrix, numbered as the memory-efficient kernel numbers it.
NOT_CAUSAL, UPPER_LEFT, LOWER_RIGHT = range(3)


def named_arguments(operator, args, kwargs):
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs


def compute(operator, args, kwargs):
    """`operator` on host tensors. Only the leading results need be returned, and in any floating-point type."""
    name = operator._opname
    if "attention" in name or "varlen_attn" in name:
        return _fused_attention(name, named_arguments(operator, args, kwargs))
    if name == "_scaled_mm":
        left, right, left_scale, right_scale = args[:4]
        return left.float() @ right.float() * left_scale * right_scale
    if name in ("_softmax", "_log_softmax") and args[2]:  # From 16 bits straight to fp32.
        return operator(args[0].float(), args[1], False)
    if name.endswith("softmax_backward_data"):
        return operator(*args[:3], args[0].dtype)
    if name.startswith("native_layer_norm"):  # CUDA keeps the mean and the deviation in fp32.
        return operator(*(value.float() if isinstance(value, torch.Tensor) else value for value in args))
    if name == "log_sigmoid_backward":  # The CPU's needs a buffer that CUDA's forward pass leaves empty.
        return args[0] * torch.sigmoid(-args[1])
    if name == "histc":  # Only CUDA counts integers.
        return operator(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    if name == "_fused_rms_norm_backward":
        return torch._decomp.decomposition_table[operator](*args)

    result = operator(*args, **kwargs | ({"pin_memory": False} if "pin_memory" in kwargs else {}))
    if operator.namespace == "c10d":
        torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()
    if operator.namespace == "_c10d_functional":
        return torch.ops._c10d_functional.wait_tensor(result)
    return result


def _fused_attention(name, given):
    """The output of one of PyTorch's attention kernels or, of its backward pass, the three gradients."""
    query, key, value, scale = given["query"], given["key"], given["value"], given.get("scale")
    grad = next((tensor for argument, tensor in given.items() if argument.startswith("grad_out")), None)
    if name.startswith("_scaled_dot_product"):
        corner = LOWER_RIGHT if "flash" in name else UPPER_LEFT
        causal = corner if given.get("is_causal") else NOT_CAUSAL
        return _attention(query, key, value, grad, scale, causal, given.get("attn_bias"))

    # The other kernels have the tokens before the heads.
    query, key, value, grad = (None if part is None else part.transpose(-3, -2) for part in (query, key, value, grad))
    if name.startswith("_efficient"):
        results = _attention(query, key, value, grad, scale, given["custom_mask_type"], given["bias"])
    else:
        sequences = []
        for own, path in zip(_slices(given["cu_seq_q"]), _slices(given["cu_seq_k"]), strict=True):
            tensors = query[:, own], key[:, path], value[:, path], None if grad is None else grad[:, own]
            sequences.append(_attention(*tensors, scale, LOWER_RIGHT, window=given["window_size"][0]))
        results = [torch.cat(parts, dim=1) for parts in zip(*sequences, strict=True)]
    return [result.transpose(-3, -2) for result in results]


def _slices(offsets):
    return [slice(start, stop) for start, stop in pairwise(offsets.tolist())]


def _attention(query, key, value, grad, scale, causal, bias=None, window=-1):
    """Attention on `[..., heads, tokens, size]` in fp32, or with `grad` its gradients, written out by hand."""
    repeats, scale = query.shape[-3] // key.shape[-3], scale or query.shape[-1] ** -0.5
    query = query.float()
    key, value = (tensor.float().repeat_interleave(repeats, -3) for tensor in (key, value))
    scores = query @ key.mT * scale + (0 if bias is None else bias)
    if causal:
        diagonal = key.shape[-2] - query.shape[-2] if causal == LOWER_RIGHT else 0
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(diagonal)
        if window >= 0:
            visible = visible.triu(diagonal - window)
        scores = scores.masked_fill(~visible, -torch.inf)
    weights = scores.softmax(-1).nan_to_num()
    if grad is None:
        return [weights @ value]

    def summed_over_repeats(tensor):
        return tensor.unflatten(-3, (-1, repeats)).sum(-3)

    grad_weights = grad.float() @ value.mT
    grad_scores = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True)) * scale
    grad_key, grad_value = grad_scores.mT @ query, weights.mT @ grad.float()
    return [grad_scores @ key, summed_over_repeats(grad_key), summed_over_repeats(grad_value)]
