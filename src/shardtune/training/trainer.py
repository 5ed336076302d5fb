"""One step of training or evaluation on the examples given, whatever the model, the layout and the objective."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import xxhash
from torch import Tensor

from shardtune.base.families import uses_dropout
from shardtune.config.options import Options
from shardtune.data.example import Example
from shardtune.data.packs import Pack, build_pack, deal_packs, filler_example
from shardtune.kernels.attention.segments import upload
from shardtune.model.assembly import Prepared
from shardtune.model.packed import PackedModel
from shardtune.parallel.placement import Placement
from shardtune.parallel.shard import reshard
from shardtune.training.balancing import Balancing, StepBalance
from shardtune.training.objectives import objective_class
from shardtune.training.objectives.interface import Objective, Scores
from shardtune.training.optimizer import Optimizer
from shardtune.training.reference import Reference


class Evaluator:
    """Scores examples with a loaded model. Every method is collective, and takes the examples of all ranks."""

    def __init__(self, options: Options, prepared: Prepared, placement: Placement, reference: Reference) -> None:
        assert isinstance(prepared.root, PackedModel)
        self.options, self.prepared, self.placement, self.reference = options, prepared, placement, reference
        self.model, self.ranks = prepared.root.eval(), prepared.ranks
        self.objective_class = objective_class(options.objective)

    def evaluate(self, batches: Iterable[Sequence[Example]]) -> dict[str, float]:
        """Return the mean of each of the objective's metrics over all `batches`, and their `trained_tokens`."""
        names = self.objective_class.metrics
        sums = torch.zeros(len(names), dtype=torch.float64, device=self.ranks.device)
        denominator = trained_tokens = 0
        with self._evaluating():
            for examples in batches:
                objective = self._objective_for(examples)
                sums += self._run_packs(objective, None)
                denominator += objective.denominator
                trained_tokens += _trained_tokens(examples)
        means = (self.ranks.sum(sums) / denominator).tolist()
        return dict(zip(names, means, strict=True)) | {"trained_tokens": trained_tokens}

    def compute_logprobs(self, examples: Sequence[Example]) -> Tensor:
        """Return every sequence's log-probability, `[sequences]`, on every rank and without a gradient."""
        starts = np.cumsum([0, *(len(example.sequences) for example in examples)])
        logprobs = torch.zeros(int(starts[-1]), dtype=torch.float64, device=self.ranks.device)
        with self._evaluating():
            for pack in self._packs(examples):
                scores = Scores([examples[index] for index in pack.examples], self.model(pack))
                if places := [place for index in pack.examples for place in range(starts[index], starts[index + 1])]:
                    logprobs.index_copy_(0, upload(places, self.ranks.device), scores.logprobs)
        return self.ranks.sum(logprobs)

    def _packs(self, examples: Sequence[Example]) -> list[Pack]:
        ranks = self.ranks
        return deal_packs(examples, ranks.rank, ranks.world_size, self.placement.pack_tokens, self.model.packing)

    def _objective_for(self, examples: Sequence[Example]) -> Objective:
        objective = self.objective_class(self.options, examples)
        objective.look_ahead(lambda extra: self.compute_logprobs(extra) - self._reference_logprobs(extra))
        return objective

    def _run_packs(self, objective: Objective, loss_factor: float | None, balance: StepBalance | None = None) -> Tensor:
        """Return this rank's sum of each metric. With `loss_factor`, also accumulate the gradient of that multiple."""
        totals = torch.zeros(len(objective.metrics), dtype=torch.float64, device=self.ranks.device)
        needs_reference = self.options.objective_traits.needs_reference
        packs = self._packs(objective.examples)
        if balance and len(packs) > 1:
            with self._evaluating():
                for pack in packs[1:]:
                    balance.count_ahead(pack)
        for pack in packs:
            token_logprobs, aux_loss = balance.forward(pack) if balance else (self.model(pack), None)
            if examples := [objective.examples[index] for index in pack.examples]:
                reference = self._reference_logprobs(examples) if needs_reference else None
                sums = objective.sums(Scores(examples, token_logprobs, reference))
                totals += torch.stack(sums).detach()
                loss = sums[0]
            else:
                # A filler, whose only purpose is to take part in the collectives.
                loss = token_logprobs.sum() * 0
            if aux_loss is not None:
                loss = loss + aux_loss * objective.denominator
            if loss_factor is not None:
                (loss * loss_factor).backward()
        return totals

    def _reference_logprobs(self, examples: Sequence[Example]) -> Tensor:
        values = np.array([self.reference[sequence] for example in examples for sequence in example.sequences])
        return upload(values, self.ranks.device, torch.float64)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        was_training = self.model.training
        self.model.eval()
        with torch.no_grad():
            yield
        self.model.train(was_training)
        reshard(self.model)


class Trainer(Evaluator):
    """An `Evaluator` with an optimizer. A step is `compute_gradients` and then `apply_gradients`."""

    def __init__(
        self,
        options: Options,
        prepared: Prepared,
        placement: Placement,
        reference: Reference,
        balancing: Balancing | None,
    ) -> None:
        super().__init__(options, prepared, placement, reference)
        self.balancing = balancing
        self.model.train(uses_dropout(options, prepared.source.config))
        self.optimizer = Optimizer(prepared.model, options, self.ranks)
        # Whether the last step's gradient passed fp16's range.
        self.overflowed = False

    def compute_gradients(self, step: int, examples: Sequence[Example]) -> dict[str, float]:
        """Find the gradient of the examples' loss, and return the step's metrics. Nothing in `state` changes."""
        loss_scale = self.optimizer.loss_scale
        self.optimizer.zero_gradients()
        balance = StepBalance(self.balancing, self.model, self.ranks) if self.balancing else None
        with self._seeded(step):
            objective = self._objective_for(examples)
            own_sums = self._run_packs(objective, loss_scale / objective.denominator, balance)
        own_squared_norm = self.optimizer.reduce_gradients()
        *sums, squared_norm = self.ranks.sum(torch.cat([own_sums, own_squared_norm[None]])).tolist()

        metrics = {name: total / objective.denominator for name, total in zip(objective.metrics, sums, strict=True)}
        if balance:
            metrics["aux_loss"] = float(self.ranks.sum(balance.own_loss))
            metrics["loss"] += balance.balancing.coefficient * metrics["aux_loss"]
        self._grad_norm = math.sqrt(squared_norm) / loss_scale
        self.overflowed = loss_scale > 1 and math.isfinite(metrics["loss"]) and not math.isfinite(self._grad_norm)
        tokens = sum(len(sequence) for example in examples for sequence in example.sequences)
        return metrics | {"grad_norm": self._grad_norm, "tokens": tokens, "trained_tokens": _trained_tokens(examples)}

    def apply_gradients(self, learning_rate: float) -> None:
        """Update the trained parameters. Not collective."""
        self.optimizer.update(learning_rate, self._grad_norm)

    def trainable(self) -> dict[str, Tensor]:
        """Return the trained parameters by name. Not collective."""
        return {name: parameter.detach() for name, parameter in self.optimizer.parameters.items()}

    def state(self) -> dict[str, dict[str, Tensor]]:
        """Return the live tensors that a checkpoint holds, under names that no layout changes. Not collective."""
        return {"model": self.trainable(), "optimizer": self.optimizer.state}

    def try_pack(self, lengths: Sequence[int], token_ids: int) -> None:
        """Run sequences of these lengths forward and backward, to no effect. Their ids are below `token_ids`."""
        examples = [filler_example(max(2, length), index % token_ids) for index, length in enumerate(lengths)]
        with self._seeded(0):
            (self.model(build_pack(examples, list(range(len(examples))), self.model.packing)).sum() * 0).backward()

    @contextmanager
    def _seeded(self, step: int) -> Iterator[None]:
        """Make dropout depend on the step alone, so a checkpoint needs no random state. The caller's is put back."""
        seed = xxhash.xxh32_intdigest(f"{self.options.seed} {step} {self.ranks.rank}".encode())
        gpus = [self.ranks.device] if self.ranks.device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
            yield


def _trained_tokens(examples: Sequence[Example]) -> int:
    return sum(sequence.trained_tokens for example in examples for sequence in example.sequences)
