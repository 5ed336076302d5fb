"""The examples of each optimizer step, fixed by the seed and the data alone."""

import math
import sys
from bisect import bisect_right
from functools import lru_cache

import numpy as np

from shardtune.config.options import Options
from shardtune.data.token_cache import Examples
from shardtune.errors import UserError

# Under `batch_tokens`, the length of a run is known only by laying out each of its epochs.
_MOST_COUNTED_EPOCHS = 100_000


class Steps:
    """The run's optimizer steps as a sequence: `steps[n]` is the list of positions in `examples` of step n, from 0."""

    def __init__(self, examples: Examples, options: Options) -> None:
        self._examples, self._options = examples, options
        self._layout = lru_cache(maxsize=2)(self._lay_out)
        # Under `batch_tokens`, epochs differ in their number of steps: this has the first step of each reached so far.
        self._firsts = [0, len(self._layout(0)[1]) - 1]
        self._count = options.max_steps or self._steps_in(options.num_train_epochs)
        if self._count > sys.maxsize:
            name = "max_steps" if options.max_steps else "num_train_epochs"
            raise UserError(f"{name} makes more than {sys.maxsize:.1e} steps, which cannot be counted. Lower it.")

    def _steps_in(self, epochs: float) -> int:
        if self._options.batch_tokens and epochs > _MOST_COUNTED_EPOCHS:
            raise UserError(
                f"num_train_epochs is {epochs:g}, and with batch_tokens the limit is {_MOST_COUNTED_EPOCHS:,}. "
                "Give max_steps instead."
            )
        count = self._first_step(int(epochs))
        if epochs % 1:
            # Rounded first, since 2.1 % 1 is a little over a tenth.
            count += max(1, math.ceil(round(epochs % 1 * (self._first_step(int(epochs) + 1) - count), 6)))
        return count

    def _first_step(self, epoch: int) -> int:
        if not self._options.batch_tokens:
            return epoch * self._firsts[1]
        while len(self._firsts) <= epoch:
            self._firsts.append(self._firsts[-1] + len(self._layout(len(self._firsts) - 1)[1]) - 1)
        return self._firsts[epoch]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, step: int) -> list[int]:
        if not 0 <= step < self._count:
            raise IndexError(step)
        epoch = self.epoch(step)
        order, bounds = self._layout(epoch)
        position = step - self._first_step(epoch)
        return order[bounds[position] : bounds[position + 1]].tolist()

    def epoch(self, step: int) -> int:
        """Return the epoch that a step belongs to. Both count from 0."""
        if not self._options.batch_tokens:
            return step // self._firsts[1]
        while self._firsts[-1] <= step:
            self._first_step(len(self._firsts))
        return bisect_right(self._firsts, step) - 1

    @property
    def has_several_epochs(self) -> bool:
        """Whether the run goes past its first epoch.

        Unlike the last step's `epoch`, this lays out no further epoch.
        """
        return self._count > self._firsts[1]

    def ends_epoch(self, step: int) -> bool:
        return self.epoch(step + 1) != self.epoch(step)

    def _lay_out(self, epoch: int) -> tuple[np.ndarray, list[int]]:
        """Return the epoch's examples in order, and where its steps begin and end."""
        options, count = self._options, len(self._examples)
        order = self._mix(epoch) if options.dataset_weights else np.arange(count)
        if options.shuffle:
            order = np.random.default_rng([options.seed, epoch]).permutation(order)
        if not options.batch_tokens:
            return order, [*range(0, len(order), options.batch_size or 8), len(order)]
        before = np.concatenate([[0], np.cumsum(self._examples.lengths[order])])
        ends = np.searchsorted(before, before + options.batch_tokens, side="right") - 1
        bounds = [0]
        while bounds[-1] < len(order):
            bounds.append(max(bounds[-1] + 1, int(ends[bounds[-1]])))
        return order, bounds

    def _mix(self, epoch: int) -> np.ndarray:
        """Return each data set's share of the epoch, evenly interleaved.

        None repeats an example before it has used all.
        """
        weights = np.array(self._options.dataset_weights)
        edges = np.rint(np.cumsum([0, *weights]) / weights.sum() * len(self._examples)).astype(int)
        drawn, places = [], []
        for source, share in enumerate(np.maximum(np.diff(edges), weights > 0)):
            members = np.flatnonzero(self._examples.sources == source)
            if share and not len(members):
                raise UserError(f"dataset_weights: data set {source + 1} has a weight, but no example is left of it.")
            if share:
                if self._options.shuffle:
                    members = np.random.default_rng([self._options.seed, source, 1]).permutation(members)
                drawn.append(members[(epoch * share + np.arange(share)) % len(members)])
                places.append((np.arange(share) + 0.5) / share)
        return np.concatenate(drawn)[np.argsort(np.concatenate(places), kind="stable")]
