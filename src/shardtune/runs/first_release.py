"""Continue a run that shardtune 0.1.0 began, on the tokens that it began with.

That release had other defaults, and read some rows in other ways. The same command must still mean the same run.
"""

from collections.abc import Callable
from typing import Any

from shardtune.config.given import Setting
from shardtune.config.options import Options
from shardtune.config.run_file import FIRST_RELEASE_MEANINGS
from shardtune.config.stored_runs import carried_by_adapter
from shardtune.console import notice
from shardtune.data.prepare import Data
from shardtune.data.recovery import with_stored_tokens
from shardtune.errors import UserError
from shardtune.runs.identity import Identity, changed_options, is_from_first_release


def with_first_defaults(options: Options, saved: Identity | None) -> Options | None:
    """Return `options` as 0.1.0 would have read their command, if that began the `saved` run. Otherwise None."""
    if not saved or not is_from_first_release(saved):
        return None
    changes: dict[str, Any] = {
        name: value for name, value in FIRST_RELEASE_MEANINGS.items() if name not in options.model_fields_set
    }
    # An adapter brought neither of these along.
    carried = carried_by_adapter({"adapter": Setting(options.adapter, "adapter")})
    for name in carried.keys() & {"quantization", "system_prompt"}:
        if (
            getattr(options, name) == carried[name].value
            and saved["options"][name] == Options.model_fields[name].default
        ):
            changes[name] = saved["options"][name]
    earlier = options.model_copy(update=changes)
    return None if changed_options(saved, earlier) else earlier


def has_tokens_of(saved: Identity, data: Data) -> bool:
    """Return whether `data` has the training and evaluation tokens of the `saved` run."""
    found = [examples.fingerprint for examples in (data.train, *data.evals.values())]
    return found == [saved["content"]["dataset"], *saved["content"]["eval_dataset"]]


def with_first_tokens(prepare: Callable[[], Data], saved: Identity, options: Options) -> Data:
    """Return the `saved` run's tokens: from `prepare` if it still gives them, or else from the cache if it can."""
    train, evaluation = saved["content"]["dataset"], saved["content"]["eval_dataset"]
    settled = options.model_copy(update={name: saved["options"][name] for name in ("max_length", "revision")})
    try:
        data = prepare()
    except UserError:
        if not (stored := with_stored_tokens(None, train, evaluation, settled)):
            raise
    else:
        if has_tokens_of(saved, data) or not (stored := with_stored_tokens(data, train, evaluation, settled)):
            return data
    notice(
        "The data no longer gives the tokens with which shardtune 0.1.0 began this run, so it goes on with its own, "
        "from the cache. Choose another output_dir to train on the data as it is read now."
    )
    return stored
