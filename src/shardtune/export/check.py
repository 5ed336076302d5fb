"""The loss of an export beside the loss of the run that it came from."""

from pathlib import Path
from typing import Any

from shardtune.config.export_options import ExportOptions
from shardtune.config.options import Options
from shardtune.console import notice
from shardtune.data.prepare import prepare_data
from shardtune.errors import UserError
from shardtune.export.result import whole_model_options
from shardtune.parallel.launch import launch
from shardtune.train.run import run_evaluation


def check_options(run: Options, options: ExportOptions) -> Options | None:
    """What to evaluate, if anything. The data is read now, so that a missing file stops nothing halfway."""
    if not (options.check or (options.check is None and options.format == "compressed-tensors")):
        if given := sorted({"check_samples", "nproc"} & options.model_fields_set):
            raise UserError(f"--{given[0]} would have no effect without --check. Remove one or add the other.")
        return None
    changes: dict[str, Any] = {
        "nproc": options.nproc,
        "max_samples": min(options.check_samples, run.max_samples or options.check_samples),
        "eval_dataset": [],
        "val_size": 0,
        "dataset_weights": [],
    }
    if run.objective != "sft":
        # A merged model has no reference to be compared with, so the replies' own likelihood is reported.
        changes |= {"objective": "sft", "train_on": "last_reply"}
    checked = run.model_copy(update=changes)
    try:
        prepare_data(checked, None, checked.revision)
    except UserError as error:
        if options.check:
            raise UserError(f"--check needs the run's data. {error}") from None
        notice(f"The export's loss will not be reported, since the run's data cannot be read. {error}")
        return None
    return checked


def report_losses(run: Options, export: Path) -> None:
    trained, exported = (launch(run_evaluation, each)["loss"] for each in (run, whole_model_options(run, export)))
    print(f"run loss: {trained:.6f}\nexport loss: {exported:.6f} ({exported / trained - 1 if trained else 0:+.2%})")
