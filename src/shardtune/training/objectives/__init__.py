"""The objectives, one to a file. `config/options.py` lists them, each with its traits."""

import importlib

from shardtune.training.objectives.interface import Objective


def objective_class(name: str) -> type[Objective]:
    """Return the class that the objective's file names as `OBJECTIVE`."""
    return importlib.import_module(f"{__name__}.{name}").OBJECTIVE
