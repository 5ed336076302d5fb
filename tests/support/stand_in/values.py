"""Give the pretend GPU values, and tell the race detector what each operator reads and writes.

Each operator runs twice: as CUDA, for its checks and the layout of its results, and then on the CPU over the same
memory, for the values. Under such a dispatch mode, shardtune's compiled kernels run eagerly.
"""

import ctypes

import torch
from torch.nn.attention.bias import CausalBias
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.support.stand_in.operators import compute, named_arguments

LIBRARY = ctypes.CDLL(None)
LIBRARY.stand_in_access.argtypes = ctypes.c_long, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
CPU = torch.device("cpu")
HOST_STREAM = -1

# The starts of the names of operators that compute no values, or that the library's copies already serve.
WITHOUT_VALUES = (
    *("empty", "new_empty", "set_", "resize_", "record_stream", "is_pinned", "_unsafe_view", "wait_tensor"),
    *("_local_scalar_dense", "_pin_memory", "_wrap_tensor", "_has_", "is_same_size", "_fused_sdp_choice"),
)
# CUDA's versions read back what their own kernels wrote, which here is nothing.
READ_BACK = ("equal", "allclose", "embedding_dense_backward", "histc", "multinomial")


def switch_on():
    """Give values to every operator that this thread calls from now on, and to its backward passes."""
    torch.backends.cudnn.enabled = False
    CausalBias.__new__ = _new_outside_modes
    # Printing switches modes off, and would size its work by values that no kernel wrote.
    show = torch.Tensor.__repr__
    torch.Tensor.__repr__ = lambda x, **_: show(on_host(x) if type(x) is torch.Tensor else x.detach().cpu())
    Values().__enter__()


def _new_outside_modes(kind, *_):
    with _disable_current_modes():
        return torch.Tensor.__new__(kind)


def on_host(value):
    """An argument as the CPU's operator takes it. A tensor keeps its memory."""
    if isinstance(value, torch.Tensor) and value.is_cuda:
        storage = value.untyped_storage()
        alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
        tensor = torch.empty(0, dtype=value.dtype).set_(alias, value.storage_offset(), value.shape, value.stride())
        # The gradient of a complex rotation, as in Llama 4, conjugates by a flag and not in memory.
        torch._C._set_conj(tensor, value.is_conj())
        return tensor
    if isinstance(value, torch.Generator) and value.device != CPU:
        return None
    return CPU if isinstance(value, torch.device) else value


class Values(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        # These wrappers come back here with the tensors that they hold.
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        devices = {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)}
        devices |= {leaf for leaf in leaves if isinstance(leaf, torch.device)}
        kinds = {device.type for device in devices}
        if "meta" in kinds or _is_traced(leaves) or _computes_nothing(operator):
            return operator(*args, **kwargs)

        # The library follows collectives, and copies between host and device, on their own streams.
        is_transfer = "c10d" in operator.namespace or (len(kinds) > 1 and "copy" in operator._opname)
        if not is_transfer:
            _note_arguments(operator, args, kwargs)
        if "cuda" not in kinds:
            return operator(*args, **kwargs)
        if _reads_back(operator, args):
            return _only_on_host(operator, args, kwargs, next(device for device in devices if device.type == "cuda"))

        results = operator(*args, **kwargs)
        values = compute(operator, *tree_map(on_host, (args, kwargs)))
        if not operator._schema.is_mutable and operator.namespace != "c10d":
            for result, value in zip(tree_leaves(results), tree_leaves(values), strict=False):
                if isinstance(result, torch.Tensor) and isinstance(value, torch.Tensor) and result.numel():
                    on_host(result).copy_(value if value.shape == result.shape else value.view_as(result))
            if not is_transfer:
                _note_access(results, True, operator)
        return results


def _is_traced(leaves):
    in_fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return in_fake_mode or any(type(leaf).__name__ == "FakeTensor" for leaf in leaves)


def _computes_nothing(operator):
    return operator.is_view or torch.Tag.inplace_view in operator.tags or operator._opname.startswith(WITHOUT_VALUES)


def _reads_back(operator, args):
    name = operator._opname
    if name.startswith("index") and any(getattr(index, "dtype", None) == torch.bool for index in tree_leaves(args[1])):
        return True
    return name in READ_BACK or (torch.Tag.dynamic_output_shape in operator.tags and name != "index")


def _only_on_host(operator, args, kwargs, device):
    """Wait for the device, as CUDA's version would, and compute on the CPU alone."""
    LIBRARY.cudaStreamSynchronize(ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(device.index)))
    values = compute(operator, *tree_map(on_host, (args, kwargs)))
    if operator._opname.endswith("_"):
        return args[0]
    return tree_map_only(torch.Tensor, lambda tensor: tensor.contiguous().to(device), values)


def _note_arguments(operator, args, kwargs):
    if operator._opname.endswith("_like") or operator._opname.startswith("new_"):
        return  # These take only a shape from their argument.
    given = named_arguments(operator, args, kwargs)
    for argument in operator._schema.arguments:
        _note_access(given.get(argument.name), bool(argument.alias_info and argument.alias_info.is_write), operator)


def _note_access(tensors, writes, operator):
    for tensor in tree_leaves(tensors):
        if isinstance(tensor, torch.Tensor) and tensor.numel() and tensor.layout == torch.strided:
            stream = torch._C._cuda_getCurrentRawStream(tensor.device.index) if tensor.is_cuda else HOST_STREAM
            span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            LIBRARY.stand_in_access(stream, tensor.data_ptr(), span * tensor.itemsize, writes)
            if LIBRARY.stand_in_races():
                raise RuntimeError(f"a race at or just before {operator}: see RACE on standard error")
