"""What a real rank takes from the machine while it trains, as the kernel counts it."""

import threading
from pathlib import Path
from typing import NamedTuple

import psutil


class Footprint(NamedTuple):
    # Resident memory, and how much of it is neither a file's nor there from the start.
    peak: int
    added_private: int
    read: int


def _status(name):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(f"{name}:"))
    return int(line.split()[1]) * 1024


def measure_training(options):
    """For `run_ranks`."""
    from shardtune.training.run import run_training

    before, read_before = _status("RssAnon"), psutil.Process().io_counters().read_chars
    private, finished = [before], threading.Event()

    def watch():
        while not finished.wait(0.02):
            private.append(_status("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    run_training(options)
    finished.set()
    # The kernel's own high-water mark catches a peak between two looks.
    most = max(*private, _status("VmHWM") - _status("RssFile") - _status("RssShmem"))
    return Footprint(_status("VmHWM"), most - before, psutil.Process().io_counters().read_chars - read_before)
