"""Progress and notices, on standard error."""

import os
import re
import sys

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match.group())[1:-1], text)


def notice(message: str, on_any_rank: bool = False) -> None:
    """Tell the user once, however many ranks call this. `on_any_rank` is for what only this rank knows."""
    if on_any_rank or os.environ.get("RANK", "0") == "0":
        print(printable(message), file=sys.stderr, flush=True)


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.0f} MiB"
