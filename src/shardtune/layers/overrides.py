"""Changing a module's attributes for the length of one call."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def overriding(module: nn.Module, **attributes: object) -> Iterator[None]:
    """Let `attributes` stand in for the module's own methods, parameters or children of the same names."""
    own = vars(module)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
