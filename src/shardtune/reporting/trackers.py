"""Send the metrics to TensorBoard and Weights & Biases, from a thread, so that neither can slow or stop a run."""

import importlib.util
import os
import queue
import threading
from collections.abc import Iterable
from pathlib import Path

from shardtune.config.options import Options
from shardtune.console import notice
from shardtune.errors import UserError
from shardtune.runs.history import Record


def check_trackers(options: Options) -> None:
    """Refuse a tracker whose package is missing, before the run loads anything."""
    for name in SENDERS.keys() & options.report_to:
        if importlib.util.find_spec(name) is None:
            raise UserError(f"report_to {name} needs a package that is not installed: pip install {name}")
    if options.run_name and "wandb" not in options.report_to:
        notice("run_name has no effect: report_to does not include wandb.")


class Tracker:
    """Runs the function `SENDERS[name]` in a thread, and feeds it the records through a queue."""

    def __init__(self, name: str, options: Options, run_id: str, first_step: int) -> None:
        self._queue: queue.SimpleQueue[Record | None] = queue.SimpleQueue()

        def serve() -> None:
            try:
                SENDERS[name](iter(self._queue.get, None), options, run_id, first_step)
            except Exception as error:
                notice(f"report_to {name} has failed, and the run goes on without it: {error}")

        self._thread = threading.Thread(target=serve, name=f"shardtune-{name}", daemon=True)
        self._thread.start()

    def add(self, record: Record) -> None:
        self._queue.put(record)

    def close(self, seconds: float) -> None:
        """End the stream of records, and wait up to `seconds` for the tracker to finish."""
        self._queue.put(None)
        self._thread.join(seconds)


def _scalars(record: Record) -> dict[str, float]:
    """Return a step's metrics under Transformers' names, so that runs of both line up."""
    return {
        key.replace("eval_", "eval/", 1) if key.startswith("eval_") else f"train/{key}": float(value)
        for key, value in record.items()
        if key != "step"
    }


def _to_tensorboard(records: Iterable[Record], options: Options, run_id: str, first_step: int) -> None:
    from torch.utils.tensorboard import SummaryWriter

    # `purge_step` hides the steps that a killed run logged after its last checkpoint.
    folder = Path(options.output_dir, "tensorboard", run_id)
    with SummaryWriter(str(folder), purge_step=first_step, flush_secs=10) as writer:
        for record in records:
            for name, value in _scalars(record).items():
                writer.add_scalar(name, value, record["step"])


def _to_wandb(records: Iterable[Record], options: Options, run_id: str, first_step: int) -> None:
    import wandb

    run = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "shardtune"),
        name=options.run_name,
        id=os.environ.get("WANDB_RUN_ID", run_id),
        resume="allow",
        dir=options.output_dir,
        config=options.model_dump(mode="json"),
        # The machine's details include the command line, where another trainer's flags may carry a token.
        settings=wandb.Settings(console="off", x_disable_meta=True, x_disable_machine_info=True, disable_git=True),
    )
    run.define_metric("*", step_metric="train/global_step")
    for record in records:
        run.log(_scalars(record) | {"train/global_step": record["step"]})
    run.finish()


SENDERS = {"tensorboard": _to_tensorboard, "wandb": _to_wandb}
