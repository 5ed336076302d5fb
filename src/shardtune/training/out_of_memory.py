"""When memory runs out in spite of the plan: go on with a leaner one, or explain why that cannot be done."""

import contextlib
import dataclasses
import gc
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from shardtune.config.options import Options
from shardtune.console import format_bytes
from shardtune.errors import RunError, is_out_of_device_memory
from shardtune.launch.watch import Watch
from shardtune.parallel.placement import Placement
from shardtune.parallel.ranks import Ranks
from shardtune.parallel.restart import earlier_notes, is_own_process
from shardtune.plan.hardware import peak_memory_bytes
from shardtune.training.planning import RESUMES_ON_OTHER_HARDWARE, Setup, Shortfall, lifted_restrictions

T = TypeVar("T")


class OutOfDeviceMemory(RunError):
    """The error to show if no leaner plan can be tried, and what the next attempt needs to know if one can."""

    def __init__(self, message: str, shortfall: Shortfall) -> None:
        super().__init__(message)
        self.shortfall = shortfall


def with_leaner_plans(attempt: Callable[[list[Shortfall]], T], ranks: Ranks, watch: Watch) -> T:
    """Call `attempt` with the plans that have run out of device memory so far, until it returns or none is left.

    shardtune's own processes start again, and so come back here. A user's script or notebook must not, so there a lone
    rank tries again in place, and several ranks cannot.
    """
    shortfalls = [
        Shortfall(Placement(**note["placement"]), note["description"], note["had_begun"]) for note in earlier_notes()
    ]
    while True:
        try:
            return attempt(shortfalls)
        except OutOfDeviceMemory as error:
            if ranks.world_size > 1 and not is_own_process():
                raise
            shortfalls.append(error.shortfall)
        if is_own_process():
            watch.restart_ranks(dataclasses.asdict(shortfalls[-1]))
        release_memory(ranks.device)


def release_memory(device: torch.device) -> None:
    """Free a model that nothing refers to, so that the next plan finds its memory. Its hooks form cycles."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()


@contextlib.contextmanager
def explaining_memory(
    setup: Setup, options: Options, ranks: Ranks, has_begun: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    """Report a failed allocation with the plan that did not foresee it."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_host = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        if not on_host and not is_out_of_device_memory(error):
            raise
        used = f"{format_bytes(peak_memory_bytes(ranks.device))} in use at the peak"
        # After any other failure, the GPU may not answer.
        if ranks.device.type == "cuda" and isinstance(error, torch.OutOfMemoryError):
            free, total = torch.cuda.mem_get_info(ranks.device)
            used += f", and {format_bytes(free)} of {format_bytes(total)} free"
        what = f"rank {ranks.rank} ran out of {'host' if on_host else 'GPU'} memory, with {used}."
        remedy = _remedy(options, setup.placement, ranks, on_device=not on_host)
        message = f"{what} The plan was:\n{setup.plan}\n{remedy} {RESUMES_ON_OTHER_HARDWARE}"
        if on_host:
            raise RunError(message) from None
        raise OutOfDeviceMemory(message, Shortfall(setup.placement, what, has_begun())) from None


def _remedy(options: Options, placement: Placement, ranks: Ranks, on_device: bool) -> str:
    changes = lifted_restrictions(options, placement, ranks, on_device)
    changes.append(f"a lower --{'gpu' if on_device else 'host'}_memory, so that the plan leaves more room")
    changes.append(f"a --pack_tokens below {placement.pack_tokens} if every example is shorter")
    return f"Try {', '.join(changes)}, or a lower --max_length."
