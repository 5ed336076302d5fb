"""After which steps a run evaluates and saves."""

import math

from shardtune.config.options import Options
from shardtune.console import notice
from shardtune.data.steps import Steps
from shardtune.errors import UserError

SAVE_SECONDS = 15 * 60
# What Transformers takes for `save_steps` and `eval_steps`.
DEFAULT_INTERVAL = 500


class Intervals:
    def __init__(self, options: Options, steps: Steps, has_evaluation_data: bool) -> None:
        self._options, self._steps = options, steps
        self._evaluates = has_evaluation_data and options.eval_strategy != "no"
        self.save_seconds = SAVE_SECONDS if options.save_strategy == "time" else math.inf
        for name in ("load_best_model_at_end", "early_stopping_patience"):
            if getattr(options, name) and not self._evaluates:
                raise UserError(f"{name} needs data to evaluate on. Give eval_dataset or val_size.")
        if options.eval_steps and not has_evaluation_data:
            notice("eval_steps has no effect: there is no eval_dataset or val_size.")

    def evaluates_after(self, step: int) -> bool:
        if not self._evaluates or step == 0:
            return False
        return step == len(self._steps) or self._is_due(step, self._options.eval_strategy, self._options.eval_steps)

    def saves_after(self, step: int, is_best: bool) -> bool:
        options = self._options
        only_timed = options.save_strategy == "time" and not options.save_steps
        if is_best and (options.load_best_model_at_end or only_timed):
            return True
        return not only_timed and self._is_due(step, options.save_strategy, options.save_steps)

    def _is_due(self, step: int, strategy: str | None, interval: float | None) -> bool:
        if strategy == "epoch":
            return self._steps.ends_epoch(step - 1)
        interval = interval or DEFAULT_INTERVAL
        return strategy != "no" and step % math.ceil(interval * len(self._steps) if interval < 1 else interval) == 0
