"""One rank of a planned GPU run, on fake tensors: the real build, shard and step code, with every allocation counted.

A build of PyTorch without CUDA cannot fake it, so `cpu:1` stands for the GPU and `cpu` for the host.
"""

import contextlib
import weakref
from collections import Counter
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed.tensor import DTensor
from torch.nn.functional import scaled_dot_product_attention
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from shardtune.base.families import packing_for
from shardtune.base.source import ModelSource
from shardtune.data.packs import build_pack, filler_example
from shardtune.kernels.loss import LogitTransform
from shardtune.model.assembly import DTYPES, assemble
from shardtune.model.fusion import fuse_modules
from shardtune.parallel.mesh import ParallelDims
from shardtune.parallel.ranks import Ranks
from shardtune.training.optimizer import Optimizer

DEVICE = torch.device("cpu", 1)


@contextlib.contextmanager
def first_of_ranks(plan, device):
    """Rank 0 of the plan's machine, whose collectives do nothing."""
    machine = plan.estimator.machine
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=machine.ranks)
    try:
        yield Ranks(0, machine.ranks, 0, machine.node_ranks, device)
    finally:
        dist.destroy_process_group()


def build(plan, ranks):
    """The sharded model, allocated and not filled."""
    options, tuning = plan.estimator.options, plan.estimator.inventory.tuning
    source = ModelSource(options)
    packing = packing_for(source.config, share_prefixes=True)
    _, root = assemble(
        source, tuning, source.expected_format, DTYPES[options.precision], plan.placement, ranks, packing
    )
    # Reading this from the model needs values.
    root.transform = LogitTransform()
    return root


def take_step(plan, root, optimizer, lengths=None):
    """A step of the plan's largest packs, or of packs of these `lengths`. A third would hold what the second does."""
    workload, tokens = plan.estimator.workload, plan.estimator.pack_size(plan.placement)
    lengths = lengths or [min(workload.sequence, tokens - start) for start in range(0, tokens, workload.sequence)]
    examples = [filler_example(length, first_token) for first_token, length in enumerate(lengths)]
    optimizer.zero_gradients()
    accumulates = tokens < workload.heaviest and (plan.placement.shard_adapters or plan.estimator.inventory.tuning.full)
    for _ in range(1 + accumulates):
        root(build_pack(examples, list(range(len(examples))), root.packing)).sum().backward()
    optimizer.reduce_gradients()
    optimizer.update(1e-4, grad_norm=2.0)


class Allocations(TorchDispatchMode):
    """The bytes of live storage, on the device and on the host."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self._known = Counter(), Counter(), {}
        self.pins = True
        self._inside_kernel = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = function(*args, **(kwargs or {}))
        if not self._inside_kernel:
            self._note(result)
        return result

    def _note(self, result):
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self._known:
                    self._known[id(storage)] = ["device" if tensor.device == DEVICE else "host", 0]
                    weakref.finalize(storage, self._forget, id(storage))
                    self.resized(id(storage), storage.nbytes())

    def resized(self, key, size):
        if entry := self._known.get(key):
            place, before = entry
            if place == "device":
                size = -(-size // 512) * 512
            elif self.pins and size:
                size = 1 << (size - 1).bit_length()
            self.live[place] += size - before
            self.peak[place] = max(self.peak[place], self.live[place])
            entry[1] = size

    def _forget(self, key):
        self.resized(key, 0)
        del self._known[key]

    def as_one_kernel(self, function, _axes):
        """Stands in for compiled code: a fused kernel allocates its results and nothing else."""

        results = {}

        def fused(*args):
            if torch.is_grad_enabled() and any(getattr(argument, "requires_grad", False) for argument in args):
                return function(*args)
            key = tuple((each.shape, each.dtype) if isinstance(each, torch.Tensor) else each for each in args)
            if key not in results:
                with patch.object(self, "_inside_kernel", True):
                    results[key] = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), function(*args))
            return tree_map_only(torch.Tensor, lambda tensor: torch.empty_like(tensor, device=DEVICE), results[key])

        return fused


class FlashAttention(torch.autograd.Function):
    """Allocates what FlashAttention 2 does, work space included."""

    @staticmethod
    def forward(ctx, query, key, value, sequences):
        ctx.spare_rows = 128 * sequences
        out = torch.empty_like(query, memory_format=torch.contiguous_format)
        ctx.save_for_backward(query, key, value, out, query.new_empty(query.shape[:2], dtype=torch.float32))
        return out

    @staticmethod
    def backward(ctx, grad):
        query, key, value, _, _ = ctx.saved_tensors
        work = [grad.contiguous(), query.new_empty(len(query) + ctx.spare_rows, *query.shape[1:], dtype=torch.float32)]
        if key.shape[1] < query.shape[1]:
            work.append(query.new_empty(2, len(key), *query.shape[1:]))
        return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value), None


def _gpu_routes(plan, allocations):
    """Make the kernels and FSDP2 take `DEVICE` for a GPU."""
    resize, tensor, swap = torch.UntypedStorage.resize_, torch.tensor, torch.utils.swap_tensors

    def resized(storage, size):
        allocations.resized(id(storage), size)
        return resize(storage, size)

    def flash(query, key, value, segments, _):
        key, value = segments.along_paths(key), segments.along_paths(value)
        return FlashAttention.apply(query, key, value, len(segments.query_counts))

    def efficient(query, key, value, mask, _dropout, **settings):
        """A GPU's kernel draws its dropout again in the backward pass, where a CPU's would keep the scores."""
        return scaled_dot_product_attention(query, key, value, mask, **settings)

    capability = plan.estimator.machine.gpu.capability
    return [
        patch("torch.distributed.fsdp._fully_shard._fully_shard._get_device_from_mesh", lambda _: DEVICE),
        patch.object(FakeTensor, "is_cpu", property(lambda tensor: tensor.device.index is None), create=True),
        patch("shardtune.kernels.attention.routes.gpu_capability", lambda _: capability),
        patch("shardtune.kernels.attention.routes.flash_agrees", lambda *_: True),
        patch("shardtune.kernels.attention.routes.flash_attention", flash),
        patch.object(torch.UntypedStorage, "resize_", resized),
        patch("torch.tensor", lambda *args, device=None, **kwargs: tensor(*args, **kwargs).to(device=device)),
        # `Module._apply` swaps every fake parameter, even with itself, and cannot swap an allocated one.
        patch("torch.utils.swap_tensors", lambda old, new: old.is_meta and swap(old, new)),
        # Known values would be computed for real, which loses the device's index.
        patch("torch._subclasses.fake_tensor.CONSTANT_NUMEL_LIMIT", 0),
        patch("torch._VF.dropout", lambda x, p, train: torch.native_dropout(x, p, True)[0] if p and train else x),
        patch("shardtune.kernels.attention.routes.scaled_dot_product_attention", efficient),
        patch.object(ParallelDims, "build_mesh", unset_fake_temporarily()(ParallelDims.build_mesh)),
        # Which modules are fused is decided by their values.
        patch("shardtune.model.build.fuse_modules", unset_fake_temporarily()(fuse_modules)),
        patch("shardtune.kernels.compiled._Compiled", allocations.as_one_kernel),
    ]


def simulate(plan):
    """One rank's peak bytes: `device` and `host`. Call it once in a process, which keeps its compiled kernels."""
    allocations = Allocations()
    with first_of_ranks(plan, DEVICE) as ranks, contextlib.ExitStack() as stack:
        for context in (*_gpu_routes(plan, allocations), FakeTensorMode(allow_non_fake_inputs=True), allocations):
            stack.enter_context(context)
        root = build(plan, ranks)
        with patch.object(allocations, "pins", False):
            # The scale of an fp16 loss is a value to read, and takes no memory.
            optimizer = Optimizer(root.model, plan.estimator.options.settled(precision="bf16"), ranks)
        # DTensor works out its shapes on whole fake tensors, which no real run allocates.
        allocations.peak = allocations.live.copy()
        take_step(plan, root, optimizer)
    return allocations.peak
