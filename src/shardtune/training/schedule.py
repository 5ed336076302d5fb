"""The learning rate as a function of the step, so that a checkpoint needs no state for it."""

import math
from collections.abc import Callable

import torch

from shardtune.config.options import TrainingOptions
from shardtune.data.steps import Steps
from shardtune.errors import UserError

# Rounded down, since the first step of a warm-up has a rate of zero and a short run cannot spare one.
_DEFAULT_WARMUP_SHARE = 0.03


def warmup_steps(options: TrainingOptions, total: int) -> int:
    given = options.warmup_steps
    if given is None:
        return math.floor(_DEFAULT_WARMUP_SHARE * total)
    return math.ceil(given * total) if given < 1 else int(given)


def learning_rates(options: TrainingOptions, steps: Steps) -> Callable[[int], float]:
    from transformers.optimization import get_scheduler

    peak, kind, arguments = options.learning_rate, options.lr_scheduler_type, dict(options.lr_scheduler_kwargs)
    assert peak is not None
    try:
        if kind == "epoch_decay":
            gamma = float(arguments.pop("gamma", 0.85))
            if not 0 < gamma <= 1:
                raise ValueError("gamma must be above 0 and at most 1")
            if not arguments:
                return lambda step: peak * gamma ** steps.epoch(step)
        if arguments and kind in ("epoch_decay", "constant", "constant_with_warmup", "linear"):
            raise ValueError("it takes no such argument")
        holder = torch.optim.SGD([torch.zeros(1)], lr=peak)
        factor = get_scheduler(kind, holder, warmup_steps(options, len(steps)), len(steps), arguments).lr_lambdas[0]
        factor(len(steps) - 1)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"lr_scheduler_type {kind} with lr_scheduler_kwargs {options.lr_scheduler_kwargs}: {error}"
        ) from None
    return lambda step: peak * factor(step)
