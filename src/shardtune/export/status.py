"""How far an export has come."""

import math
import time
from collections.abc import Iterator

from shardtune.console import notice
from shardtune.export.merge import TrainedModel

_LINE_SECONDS = 10


def tracked(model: TrainedModel) -> Iterator[str]:
    """Yield the model's tensor names, and print a line of progress now and then."""
    sizes = {name: math.prod(model.shape(name)) for name in model.names}
    done, last_line = 0, time.monotonic()
    for name, size in sizes.items():
        yield name
        done += size
        if time.monotonic() - last_line > _LINE_SECONDS:
            last_line = time.monotonic()
            notice(f"Exported {done / sum(sizes.values()):.0%} of the weights.")
