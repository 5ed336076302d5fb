"""`shardtune eval`."""

import json

from shardtune.config.options import Options
from shardtune.console import printable
from shardtune.launch.start import launch
from shardtune.parallel.cluster import current_task
from shardtune.training.run import run_evaluation


def show_evaluation(options: Options, as_json: bool) -> None:
    """Evaluate on every rank, and print the metrics from the first."""
    result = launch(run_evaluation, options, fork=True)
    if current_task().rank == 0:
        lines = (printable(f"{name}: {value}") for name, value in result.items())
        print(json.dumps(result) if as_json else "\n".join(lines))
