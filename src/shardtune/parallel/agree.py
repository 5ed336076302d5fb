"""Give every rank the same value, or the same error, so that all of them take the same branch.

Whatever is drawn at random, read from a clock or a disk, or measured must pass through here before a branch on it
decides which collective comes next.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from shardtune.config.options import Options
from shardtune.errors import UserError
from shardtune.parallel.ranks import Ranks

T = TypeVar("T")

# Paths, whose content is compared instead, limits that the plan takes the least of, and what only rank 0 reads.
_MAY_DIFFER = {
    *("model", "adapter", "dataset", "eval_dataset", "dataset_dir", "chat_template", "gpu_memory", "host_memory"),
    *("output_dir", "overwrite_output_dir", "resume_from_checkpoint", "report_to", "run_name"),
}


def raise_any(errors: Iterable[Exception | None]) -> None:
    for error in errors:
        if error:
            raise error


def on_every_rank(ranks: Ranks, function: Callable[[], T]) -> T:
    """Call `function` everywhere, and return the first rank's result."""
    result = error = None
    try:
        result = function()
    except UserError as raised:
        error = raised
    results, errors = zip(*ranks.gather((result if ranks.is_first else None, error)), strict=True)
    raise_any(errors)
    return results[0]


def on_first_rank(ranks: Ranks, function: Callable[[], T]) -> T:
    return cast(T, on_every_rank(ranks, function if ranks.is_first else lambda: None))


def require_same_options(options: Options, ranks: Ranks) -> None:
    """Refuse ranks that were given different options, as when one node has an older copy of the YAML file."""
    first, *others = ranks.gather(options.model_dump(mode="json", exclude=_MAY_DIFFER))
    for rank, own in enumerate(others, 1):
        for name, value in first.items():
            if own.get(name) != value:
                raise UserError(
                    f"{name} is {value!r:.200} on rank 0 and {own.get(name)!r:.200} on rank {rank}. "
                    "Give every rank the same options."
                )
