"""Waiting for a cache entry that another process is filling: announced, and only while that process gets on."""

import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from shardtune.console import notice
from shardtune.errors import RunError

_LOOK_SECONDS = 1
_HUB_MESSAGE = re.compile(r"Still waiting to acquire lock on (.+) \(elapsed")


class _Wait:
    """A wait for another process's lock. `sign_of_life` returns something that changes while that process works."""

    def __init__(self, lock: Path, work: str, patience: float, sign_of_life: Callable[[], object]) -> None:
        self._lock, self._work, self._patience, self._sign_of_life = lock, work, patience, sign_of_life
        self._last_sign, self._changed_at = sign_of_life(), time.monotonic()
        notice(f"Waiting for another process, which is {work} and holds {lock}.", on_any_rank=True)

    def check(self) -> None:
        """Raise `RunError` if the holder has shown no sign of life for `patience` seconds."""
        if (sign := self._sign_of_life()) != self._last_sign:
            self._last_sign, self._changed_at = sign, time.monotonic()
        elif time.monotonic() - self._changed_at > self._patience:
            raise RunError(
                f"the process that is {self._work} has made no progress for {self._patience:g} s (stall_timeout). "
                f"Resume it or end it. `fuser {self._lock}` on its machine shows which it is"
            )


@contextlib.contextmanager
def holding(lock: Path, work: str, patience: float) -> Iterator[None]:
    """Hold a file lock for `work`, as in "tokenizing the same data", and show waiters that this process lives."""
    pulse, file_lock, wait = lock.with_suffix(".pulse"), FileLock(lock), None
    while True:
        try:
            file_lock.acquire(timeout=_LOOK_SECONDS)
            break
        except Timeout:
            wait = wait or _Wait(lock, work, patience, lambda: _modified([pulse]))
            wait.check()
    done = threading.Event()

    def beat() -> None:
        with contextlib.suppress(OSError):
            while not done.wait(_LOOK_SECONDS / 2):
                pulse.touch()
            pulse.unlink(missing_ok=True)

    threading.Thread(target=beat, name="shardtune-lock", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        file_lock.release()


@contextlib.contextmanager
def watching_hub_locks(patience: float) -> Iterator[None]:
    """Announce a wait for one of the hub cache's locks, and end it if the download makes no progress.

    The hub's client waits for ever, and says so only in a log that is off.
    """
    logger, waits = logging.getLogger("huggingface_hub.utils._fixes"), {}

    def hear(record: logging.LogRecord) -> bool:
        if not (match := _HUB_MESSAGE.match(record.getMessage())):
            return record.levelno > logging.INFO
        lock = Path(match[1])  # CACHE/.locks/REPOSITORY/FILE.lock
        blobs = lock.parents[2] / lock.parent.name / "blobs"
        if blobs not in waits:
            waits[blobs] = _Wait(lock, "downloading the same model", patience, lambda: _modified(list(blobs.glob("*"))))
        waits[blobs].check()
        return False

    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addFilter(hear)
    try:
        yield
    finally:
        logger.removeFilter(hear)
        logger.setLevel(level)


def _modified(paths: list[Path]) -> int:
    """Return when the latest of these files was written."""
    times = [0]
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            times.append(path.stat().st_mtime_ns)
    return max(times)
