"""Make ranks check that they enter the same collective from the same place.

Ranks that take different branches otherwise hang, or exchange values that only happen to fit.
"""

import functools
import inspect
import os
import sys
import traceback
from importlib.util import find_spec

import torch
import torch.distributed as dist

PACKAGE = find_spec("shardtune").origin.removesuffix("__init__.py")
COLLECTIVES = (
    *("all_reduce", "broadcast", "barrier", "all_gather_into_tensor", "reduce_scatter_tensor"),
    *("all_gather_single", "reduce_scatter_single"),  # From PyTorch 2.13.
    *("all_gather_object", "gather_object", "scatter_object_list", "broadcast_object_list"),
)
# These only pass a call on, so its place is in their caller.
HELPERS = ("ranks.py", "agree.py")
# A function and its caller. Further out, ranks may differ: only the first is inside the code that writes a model.
DEPTH = 2
PLACE_BYTES = 256


@functools.cache
def install():
    for name in vars(dist).keys() & COLLECTIVES:
        setattr(dist, name, _checked(name, getattr(dist, name)))


def _checked(name, collective):
    signature = inspect.signature(collective)

    @functools.wraps(collective)
    def call(*args, **kwargs):
        group = signature.bind(*args, **kwargs).arguments.get("group")
        if dist.get_world_size(group) > 1 and "gloo" in dist.get_backend(group):
            _compare(f"{name} from {_place()}", group)
        return collective(*args, **kwargs)

    return call


def _place():
    lines = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        path = frame.f_code.co_filename
        if path.startswith(PACKAGE) and not path.endswith(HELPERS):
            lines.append(f"{path.removeprefix(PACKAGE)}:{line}")
    return " in ".join(lines[:DEPTH])


def _compare(place, group):
    own = torch.frombuffer(bytearray(place.encode().ljust(PLACE_BYTES)), dtype=torch.uint8)
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, own, group)
    places = [tensor.numpy().tobytes().decode().strip() for tensor in everyone]
    if len(set(places)) > 1:
        listed = "".join(f"\n  rank {rank}: {place}" for rank, place in enumerate(places))
        print(f"the ranks are out of step:{listed}", file=sys.stderr, flush=True)
        # An exception could be caught, and taken for a failed checkpoint.
        os._exit(70)
