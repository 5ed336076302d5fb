"""Where each rank posts its latest report for the others. Unlike a collective, it works while a rank is frozen."""

import os
from pathlib import Path
from typing import Protocol

import torch.distributed as dist

from shardtune.parallel.cluster import Task

BOARD_FILES = "board-*"
SLOT_BYTES = 4096


class Board(Protocol):
    """A slot for each rank's latest report, which all ranks can read."""

    def exchange(self, report: bytes) -> list[bytes]:
        """Post this rank's report, and return every rank's latest, or blanks for one that has posted none."""
        ...


class FileBoard:
    """A board in a file, for ranks that shardtune started on one node. Their store would grow with every report."""

    def __init__(self, folder: Path, name: str, task: Task) -> None:
        self._path, self._task = folder / BOARD_FILES.replace("*", name), task
        self._path.touch()

    def exchange(self, report: bytes) -> list[bytes]:
        with self._path.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), report.ljust(SLOT_BYTES)[:SLOT_BYTES], self._task.rank * SLOT_BYTES)
            return [os.pread(file.fileno(), SLOT_BYTES, rank * SLOT_BYTES) for rank in range(self._task.world_size)]


class StoreBoard:
    """A board in the TCP store. An exchange blocks while the process that keeps the store is frozen."""

    def __init__(self, store: dist.Store, name: str, task: Task) -> None:
        # A connection serves one thread at a time, and the main thread may be waiting on the original.
        self._store = store.clone()  # type: ignore[attr-defined]
        self._keys = [f"shardtune/board/{name}/{rank}" for rank in range(task.world_size)]
        self._own_key = self._keys[task.rank]
        for key in self._keys:
            self._store.append(key, "")  # Reading a missing key would wait for it.

    def exchange(self, report: bytes) -> list[bytes]:
        if folder := os.environ.get("SHARDTUNE_LAUNCH"):
            # This node's launcher learns from such a file that its ranks live.
            Path(folder, BOARD_FILES.replace("*", "node")).touch()
        self._store.set(self._own_key, report)
        return self._store.multi_get(self._keys)
