"""Progress and notices, on standard error."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A run that nobody can follow any more saves and stops.
stderr_is_closed = threading.Event()


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match.group())[1:-1], text)


def notice(message: str, on_any_rank: bool = False) -> None:
    """Tell the user once, however many ranks call this. `on_any_rank` is for what only this rank knows."""
    if on_any_rank or os.environ.get("RANK", "0") == "0":
        with surviving_closed_stderr():
            print(printable(message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def surviving_closed_stderr() -> Iterator[None]:
    """Set `stderr_is_closed` if a write fails, as when `| tee` has ended, and drop all later output."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        stderr_is_closed.set()


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.0f} MiB"
