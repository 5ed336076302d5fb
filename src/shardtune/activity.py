"""What this process is doing, and whether it gets anywhere. `watch.py` compares that across the ranks.

Being alive is no progress, and on a GPU neither is a busy core: CUDA spins while it waits for a kernel.
"""

import contextlib
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

import psutil

# `shardtune data` marks progress too, and must not spend seconds on importing PyTorch.
if TYPE_CHECKING:
    import torch

# Less of a core than this is a loop that polls, and fewer bytes between two looks are the ranks' own signs of life.
_BUSY_SHARE = 0.05
_BUSY_BYTES = 2**18
_PACKAGE = str(Path(__file__).parent)
# A thread that stands still in one of these waits for other ranks or for its GPU, and in the others for a network.
_WAITING_FILES = ("/torch/", "/shardtune/parallel/gather.py")
_NETWORK_FILES = ("/socket.py", "/ssl.py", "/httpcore", "/huggingface_hub/")

_stage = "starting"
_is_bounded = False
_marks = 0
# Events on the GPU's stream, oldest first.
_queued_marks: deque["torch.cuda.Event"] = deque(maxlen=4096)
# By thread: what it is reading or writing.
_transfers: dict[threading.Thread, str] = {}

# A thread's calls as file, line and function, the innermost first.
Stack = tuple[tuple[str, int, str], ...]


def set_stage(stage: str) -> None:
    """Name what the run does from now on, in words that can follow "while"."""
    global _stage
    _stage = stage
    mark_progress()


def mark_progress(device: "torch.device | None" = None) -> None:
    """Count progress now and, on a GPU, again when it has done the work queued so far, which can be minutes later."""
    global _marks
    _marks += 1
    if device and device.type == "cuda":
        import torch

        _queued_marks.append(torch.cuda.current_stream(device).record_event())


@contextlib.contextmanager
def transferring(stage: str) -> Iterator[None]:
    """Count it as progress whenever this thread or a pool's thread wakes: a slow disk or network takes little CPU."""
    _transfers[threading.current_thread()] = stage
    try:
        yield
    finally:
        del _transfers[threading.current_thread()]


@contextlib.contextmanager
def bounded_wait() -> Iterator[None]:
    """Count the whole block as progress. It must have a time limit of its own."""
    global _is_bounded
    _is_bounded = True
    try:
        yield
    finally:
        _is_bounded = False


class Look(NamedTuple):
    """What a rank has done since it was last looked at."""

    has_progressed: bool
    # For a collective or for its GPU.
    waits: bool
    transfers: bool
    # As in "while computing step 3, at training/loop.py:60 in _step".
    where: str


class Observer:
    """Looks at the thread that made it, from another thread."""

    def __init__(self, device: "torch.device") -> None:
        self._thread, self._device = threading.current_thread(), device
        self._process = psutil.Process()
        self._looked_at = time.monotonic()
        self._marks = -1
        self._stacks: dict[int, Stack] = {}
        self._totals: dict[str, float] = {}

    def look(self) -> Look:
        """Return what the watched thread has done since the last call, and where it is now."""
        transfers, now = dict(_transfers), time.monotonic()
        busy_seconds, self._looked_at = _BUSY_SHARE * (now - self._looked_at), now
        background = {thread for thread in threading.enumerate() if _is_background(thread)} - {self._thread, *transfers}
        stacks = _stacks_of_threads({thread.ident for thread in background})
        has_moved, self._stacks = stacks != self._stacks, stacks
        is_busy = self._growth("own CPU", _cpu_seconds(self._thread)) > busy_seconds
        own_stack = stacks.get(self._thread.ident or 0, ())
        spins = is_busy and not has_moved and self._may_wait_for_gpu(own_stack)
        is_receiving = bool(transfers) or any(_is_in(stack, _NETWORK_FILES) for stack in stacks.values())
        has_progressed = (
            self._has_new_marks()
            or has_moved
            or _is_bounded
            or (is_busy and not spins)
            or (is_receiving and self._growth("transfers' CPU", self._transfer_seconds(transfers)) != 0)
            or self._growth("bytes", self._bytes_moved()) > _BUSY_BYTES
            or self._growth("children's CPU", self._children_seconds()) > busy_seconds
        )
        thread, stage = next(iter(transfers.items()), (self._thread, _stage))
        stack = stacks.get(thread.ident or 0, ())
        waits = spins or _is_in(stack, _WAITING_FILES)
        return Look(has_progressed, waits, bool(transfers), f"while {stage}, at {_describe(stack)}")

    def _may_wait_for_gpu(self, stack: Stack) -> bool:
        """Return whether a busy thread may only be spinning for its GPU.

        Our code and PyTorch's compute little on the host. The user's does, as long as the GPU has nothing queued.
        """
        if self._device.type != "cuda":
            return False
        import torch

        return _is_in(stack, (_PACKAGE, *_WAITING_FILES)) or not torch.cuda.default_stream(self._device).query()

    def _growth(self, name: str, total: float) -> float:
        """Return by how much the total of this name has grown since it was last given."""
        before, self._totals[name] = self._totals.get(name, 0), total
        return total - before

    def _has_new_marks(self) -> bool:
        is_new, self._marks = _marks != self._marks, _marks
        while _queued_marks and _queued_marks[0].query():
            _queued_marks.popleft()
            is_new = True
        return is_new

    def _transfer_seconds(self, transfers: dict[threading.Thread, str]) -> float:
        """Return the CPU time of the threads that transfer, and of thread pools, whose threads are not daemons."""
        pools = {thread for thread in threading.enumerate() if not thread.daemon}
        if transfers:
            pools.discard(self._thread)  # It may be spinning for the GPU beside a checkpoint's writer.
        return math.fsum(map(_cpu_seconds, pools | transfers.keys()))

    def _bytes_moved(self) -> int:
        """Return bytes written anywhere, and bytes read from storage. Some sandboxes do not count them."""
        with contextlib.suppress(psutil.Error, AttributeError, ValueError):
            counters = self._process.io_counters()
            return counters.write_chars + counters.read_bytes
        return 0

    def _children_seconds(self) -> float:
        """Return the CPU time of the processes that this one started, such as compilers."""
        own = self._process.cpu_times()
        seconds = own.children_user + own.children_system
        for child in self._process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                times = child.cpu_times()
                seconds += times.user + times.system + times.children_user + times.children_system
        return seconds


def _stacks_of_threads(left_out: set[int | None]) -> dict[int, Stack]:
    """Return each other thread's calls. No frame is kept, since that would keep its tensors."""

    def calls(top: FrameType) -> Stack:
        return tuple((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walk_stack(top))

    return {thread: calls(top) for thread, top in sys._current_frames().items() if thread not in left_out}


def _is_in(stack: Stack, files: tuple[str, ...]) -> bool:
    """Return whether the path of the innermost call's file contains one of `files`."""
    return bool(stack) and any(part in stack[0][0] for part in files)


def _is_background(thread: threading.Thread) -> bool:
    """Return whether it is a daemon that Python started.

    A GPU's backward pass runs in one of PyTorch's, named `Dummy-N`.
    """
    return thread.daemon and not thread.name.startswith("Dummy-")


def _cpu_seconds(thread: threading.Thread) -> float:
    """Return a thread's CPU time, to the nanosecond."""
    # Linux's id of that clock. `time.pthread_getcpuclockid` gives the same, but crashes if the thread has just ended.
    with contextlib.suppress(OSError):
        return time.clock_gettime(~(thread.native_id or 0) << 3 | 6)
    return 0


def _describe(stack: Stack) -> str:
    """Return the innermost call and, if that is another's code, the call of ours that led there."""
    calls = [*stack[:1], *[call for call in stack if call[0].startswith(_PACKAGE)][:1]]
    places = (f"{'/'.join(Path(file).parts[-2:])}:{line} in {function}" for file, line, function in calls)
    return ", called from ".join(dict.fromkeys(places)) or "an unknown place"
