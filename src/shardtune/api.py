"""The Python interface. Each function imports what it needs, so that `import shardtune` is instant."""

import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardtune.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from shardtune.config.options import Options

Record = dict[str, Any]
# What `load` takes beside the model's own options. The rest belong to a loop, which the caller writes.
LOAD_OPTIONS = (
    *("precision", "matmul", "seed", "chat_template", "max_length"),
    *("layout", "offload", "recompute", "compile", "gpu_memory", "host_memory", "stall_timeout"),
)


def train(
    config: str | os.PathLike[str] | None = None,
    /,
    *,
    callback: Callable[[Record], object] | None = None,
    **options: Any,
) -> Record:
    """Run `shardtune train` with these options, over an optional YAML file, and return the last step's metrics.

    `dataset` and `eval_dataset` may be rows in memory. `from_` stands for `--from`.
    `callback` gets each step's metrics in this process; under a launcher, on rank 0 only.
    """
    rows, eval_rows = (_take_rows(options, name) for name in ("dataset", "eval_dataset"))
    resolved = _read_options(options, config)
    if rows is None and not resolved.dataset:
        raise UserError("no data is given. Pass dataset= with a file, a hub name or a list of rows.")
    from shardtune.launch.start import launch
    from shardtune.parallel.cluster import ranks_to_start
    from shardtune.training.run import run_training

    if callback is None or ranks_to_start(resolved.nproc) == 1:
        return launch(run_training, resolved, callback, rows, eval_rows)
    # The callback stays here, with the variables it closes over. Rank 0 sends it the records through a file.
    with tempfile.NamedTemporaryFile() as relay:

        def deliver() -> None:
            while (line := relay.readline()).endswith(b"\n"):
                callback(json.loads(line))
            relay.seek(-len(line), os.SEEK_CUR)

        send = functools.partial(_append_record, relay.name)
        return launch(run_training, resolved, send, rows, eval_rows, meanwhile=deliver)


def load(model: str | os.PathLike[str], *, wait_seconds: float = 60, **options: Any) -> "PreTrainedModel":
    """Return the sharded model, with adapters unless `tune="full"`, for a loop of your own. Every rank calls this.

    It starts the process group if there is none. `max_length` is the most tokens in one forward pass, for the plan.
    """
    from shardtune.activity import transferring
    from shardtune.base.source import ModelSource
    from shardtune.config.options import ModelOptions
    from shardtune.export.trained import route_save_pretrained
    from shardtune.launch.meeting import watch_own_loop
    from shardtune.model.assembly import load_model
    from shardtune.plan.choose import plan_run
    from shardtune.plan.hardware import choose_precision

    resolved = _read_options(options | {"model": model})
    if unused := [name for name in options if name not in (*ModelOptions.model_fields, *LOAD_OPTIONS)]:
        raise UserError(f"{unused[0]} has no effect on shardtune.load(), which only builds the model. Remove it.")
    _require_every_rank("shardtune.load()", wait_seconds)
    ranks = watch_own_loop(resolved.stall_timeout)
    with transferring("reading the model's config"):
        source = ModelSource(resolved)
    resolved = resolved.settled(
        precision=choose_precision(resolved, source.config, ranks.device),
        # The caller's batches are unknown, so leave them as much memory as possible.
        layout="shard" if resolved.layout == "auto" else resolved.layout,
        max_length=resolved.max_length or min(2048, source.context_length or 2048),
    )
    loaded = load_model(resolved, source, plan_run(resolved, source, None, ranks).placement, ranks)
    # A recomputed layer would add to the cache twice. `generate` has its own setting, and keeps its cache.
    loaded.config.use_cache = loaded.config.get_text_config().use_cache = False
    route_save_pretrained(loaded, save)
    return loaded


def save(model: "PreTrainedModel", folder: str | os.PathLike[str], *, wait_seconds: float = 60) -> None:
    """Write the adapter, or the whole model after `tune="full"`, of a model from `load`. Every rank calls this."""
    from shardtune.export.trained import save_trained

    _require_every_rank("shardtune.save()", wait_seconds)
    save_trained(model, Path(folder))


def _read_options(options: dict[str, Any], config: str | os.PathLike[str] | None = None) -> "Options":
    from shardtune.config.given import Setting
    from shardtune.config.read import read_options
    from shardtune.parallel.cluster import count_ranks

    settings = {"from" if name == "from_" else name: Setting(value, name) for name, value in options.items()}
    return read_options([], settings | ({"config": Setting(config, "config")} if config else {}), count_ranks)


def _take_rows(options: dict[str, Any], name: str) -> Iterable[Record] | None:
    """Remove the option and return its rows, unless it names files."""
    value = options.get(name)
    if value is None or isinstance(value, str | os.PathLike):
        return None
    if isinstance(value, dict) or not isinstance(value, Iterable):
        raise UserError(f"{name} is a {type(value).__name__}. Pass a path, a list of rows, or one split of a data set.")
    # A generator can be neither read twice nor sent to other ranks.
    rows = value if hasattr(value, "__len__") else list(value)
    if isinstance(rows, list | tuple) and rows and all(isinstance(row, str | os.PathLike) for row in rows):
        options[name] = rows
        return None
    del options[name]
    return rows


def _append_record(path: str, record: Record) -> None:
    with Path(path).open("a") as file:
        print(json.dumps(record), file=file)


def _require_every_rank(call: str, seconds: float) -> None:
    from shardtune.parallel.ranks import absent_ranks

    if absent_ranks(call, seconds):
        raise UserError(
            f"{call} was called on this rank, and after {seconds:g} s not on all of them. Each rank holds a part of "
            "the model, so every rank must make this call: take it out of `if rank == 0:`. "
            "If the other ranks are only slow, pass a larger wait_seconds."
        )
