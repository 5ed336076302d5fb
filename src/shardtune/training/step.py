"""One step of training or evaluation, whatever the model, the layout and the objective."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from shardtune.activity import set_stage
from shardtune.adapters.base_check import sample_tensors, write_base_file
from shardtune.adapters.choice import choose_tuning
from shardtune.adapters.peft_files import peft_config
from shardtune.base.families import has_dropout, packing_for
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.data.example import Example
from shardtune.data.packs import Pack, build_pack, deal_packs, filler_example
from shardtune.data.prepare import Data
from shardtune.data.steps import Steps
from shardtune.data.token_cache import Examples
from shardtune.errors import UserError
from shardtune.export.tokenizer_files import save_tokenizer
from shardtune.export.trained import save_prepared, write_adapter_config
from shardtune.export.writer import write_generation_config
from shardtune.kernels.attention.segments import upload
from shardtune.model.assembly import prepare_model
from shardtune.model.build import count_parameters
from shardtune.model.decoder import mark_each_layer
from shardtune.parallel.agree import on_first_rank
from shardtune.parallel.placement import Placement
from shardtune.parallel.ranks import Ranks
from shardtune.parallel.shard import reshard
from shardtune.training.objectives import OBJECTIVES, Objective, Scores
from shardtune.training.optimizer import Optimizer
from shardtune.training.reference import Reference, reference_options
from shardtune.training.schedule import learning_rates

# Fixed, since KTO's loss depends on which examples are evaluated together.
_EVALUATION_EXAMPLES = 512
_CPU_STEPS_WORTH_A_TRIAL = 50


class Engine:
    """Every method is collective unless it says otherwise."""

    def __init__(
        self,
        options: Options,
        source: ModelSource,
        data: Data,
        steps: Steps | None,
        placement: Placement,
        ranks: Ranks,
        unlearned: list[int] | None = None,
        is_reference: bool = False,
    ) -> None:
        """`unlearned` is for a resumed run: the tokens whose rows it has trained so far.

        With `is_reference`, this model is only there to score the examples for another.
        """
        self.options = options = options.model_copy(update={"max_length": data.max_length})
        self.data, self.steps, self.placement, self.ranks = data, steps, placement, ranks
        self.objective = OBJECTIVES[options.objective]
        self.reference = Reference()
        if (
            self.objective.needs_reference
            and not is_reference
            and (other := reference_options(options, is_training=bool(steps)))
        ):
            base = Engine(other, ModelSource(other), data, None, placement, ranks, is_reference=True)
            base.begin(None)
            self.reference = base.reference
            del base
            gc.collect()
        self.overflowed = False
        if steps:
            self._learning_rate = learning_rates(options, steps)
        # As in TRL, preferences are learned without dropout, which would blur their small differences.
        self._uses_dropout = bool(steps) and (bool(options.lora_dropout) or has_dropout(source.config))
        self._uses_dropout &= options.objective == "sft"
        self.packing = packing_for(source.config, options.share_prefixes and not self._uses_dropout)
        _check_token_ids(options, source, data)
        trained_ids = data.trained_token_ids if steps else ()
        self.prepared = prepare_model(
            options, source, placement, ranks, data.tokenizer, self.packing, trained_ids, unlearned
        )
        self.model = self.prepared.root.train(self._uses_dropout)
        mark_each_layer(self.prepared.model, ranks.device)
        self.parameter_counts = count_parameters(self.model)
        if steps:
            self.optimizer = Optimizer(self.prepared.model, options, ranks)
            self._adapter_config = None if options.tune == "full" else peft_config(self.prepared.tuning, source)
            # Now, since the files may change while the run goes on.
            self._base_samples = on_first_rank(ranks, lambda: sample_tensors(source.weight_files()))

    def begin(self, cache_folder: Path | None) -> None:
        """Call once, while the model is still as the run starts."""
        if self.steps and (self.ranks.device.type != "cpu" or len(self.steps) >= _CPU_STEPS_WORTH_A_TRIAL):
            set_stage("trying the largest pack")
            with self._seeded(0):
                self._try_largest_pack()
        if self.objective.needs_reference:
            set_stage("scoring the reference")
            self.reference.fill(self._examples_of_the_run(), self._score, cache_folder, self.ranks)

    def compute_gradients(self, step: int, indices: Sequence[int]) -> dict[str, float]:
        """Changes nothing that a checkpoint holds."""
        examples = [self.data.train[index] for index in indices]
        self.optimizer.zero_gradients()
        with self._seeded(step):
            objective = self._objective_for(examples)
            shares = self._run_packs(objective, self.optimizer.loss_scale / objective.weight())
        *totals, squared_norm = self.ranks.sum(torch.cat([shares, self.optimizer.reduce_gradients()[None]])).tolist()
        metrics = {name: total / objective.weight() for name, total in zip(objective.metrics, totals, strict=True)}
        self._grad_norm = math.sqrt(squared_norm) / self.optimizer.loss_scale
        self.overflowed = (
            self.optimizer.loss_scale > 1 and math.isfinite(metrics["loss"]) and not math.isfinite(self._grad_norm)
        )
        tokens = sum(len(sequence) for example in examples for sequence in example.sequences)
        return metrics | {"grad_norm": self._grad_norm, "tokens": tokens, "trained_tokens": _trained_tokens(examples)}

    def apply_gradients(self, step: int) -> float:
        """Not collective. Returns the learning rate."""
        rate = self._learning_rate(step)
        self.optimizer.update(rate, self._grad_norm)
        return rate

    def evaluate(self, examples: Examples) -> dict[str, float]:
        totals = torch.zeros(len(self.objective.metrics), dtype=torch.float64, device=self.ranks.device)
        weight = trained_tokens = 0
        with self._evaluating():
            for batch in _in_batches(examples):
                objective = self._objective_for(batch)
                totals += self._run_packs(objective, None)
                weight, trained_tokens = weight + objective.weight(), trained_tokens + _trained_tokens(batch)
        means = (self.ranks.sum(totals) / weight).tolist()
        return dict(zip(self.objective.metrics, means, strict=True)) | {"trained_tokens": trained_tokens}

    def trainable(self) -> dict[str, Tensor]:
        """Not collective."""
        return {name: parameter.detach() for name, parameter in self.optimizer.parameters.items()}

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The live tensors that a checkpoint holds, under names that no layout changes. Not collective."""
        return {"model": self.trainable(), "optimizer": self.optimizer.state}

    def save_model(self, folder: Path) -> None:
        save_prepared(self.prepared, folder, self.data.stop_token_ids)
        if self._adapter_config and self.ranks.is_first:
            write_base_file(self._base_samples, folder)

    def save_description(self, folder: Path) -> None:
        """What reading a checkpoint as an adapter needs. Not collective."""
        if self._adapter_config:
            write_adapter_config(self._adapter_config, folder)
            write_base_file(self._base_samples, folder)
        save_tokenizer(self.data.tokenizer, folder, self.prepared.source)
        write_generation_config(self.prepared.source, folder, self.data.stop_token_ids)

    def _packs(self, examples: Sequence[Example]) -> list[Pack]:
        return deal_packs(examples, self.ranks.rank, self.ranks.world_size, self.placement.pack_tokens, self.packing)

    def _objective_for(self, examples: Sequence[Example]) -> Objective:
        objective = self.objective(self.options, examples)
        objective.look_ahead(lambda extra: self._score(extra) - self._reference_values(extra))
        return objective

    def _run_packs(self, objective: Objective, loss_factor: float | None) -> Tensor:
        """This rank's share of each metric. With `loss_factor`, the gradients are accumulated too."""
        totals = torch.zeros(len(objective.metrics), dtype=torch.float64, device=self.ranks.device)
        for pack in self._packs(objective.examples):
            log_probability = self.model(pack)
            if pack.examples:
                shares = objective.shares(self._scores(log_probability, [objective.examples[k] for k in pack.examples]))
                totals += torch.stack(shares).detach()
            if loss_factor is not None:
                (shares[0] * loss_factor if pack.examples else log_probability.sum() * 0).backward()
        return totals

    def _scores(self, log_probability: Tensor, examples: list[Example]) -> Scores:
        owned = [(example, sequence) for example in examples for sequence in example.sequences]
        return Scores(
            log_probability,
            upload([max(1, sequence.trained_tokens) for _, sequence in owned], self.ranks.device),
            log_probability - self._reference_values(examples) if self.objective.needs_reference else log_probability,
            upload([bool(example.desirable) for example, _ in owned], self.ranks.device, torch.bool),
        )

    def _reference_values(self, examples: Sequence[Example]) -> Tensor:
        values = np.array([self.reference[sequence] for example in examples for sequence in example.sequences])
        return upload(values, self.ranks.device, torch.float64)

    def _score(self, examples: Sequence[Example]) -> Tensor:
        """Every sequence's log-probability, on every rank."""
        starts = np.cumsum([0, *(len(example.sequences) for example in examples)])
        values = torch.zeros(int(starts[-1]), dtype=torch.float64, device=self.ranks.device)
        with self._evaluating():
            for pack in self._packs(examples):
                log_probability = self.model(pack)
                if places := [place for index in pack.examples for place in range(starts[index], starts[index + 1])]:
                    values.index_copy_(0, upload(places, self.ranks.device), log_probability)
        return self.ranks.sum(values)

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

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        was_training = self.model.training
        self.model.eval()
        with torch.no_grad():
            yield
        self.model.train(was_training)
        reshard(self.model)

    def _examples_of_the_run(self) -> Iterator[Example]:
        steps = self.steps
        # Later epochs bring nothing new, except KTO's pairs of one example's prompt and another's reply.
        if steps and steps.has_several_epochs and self.options.objective != "kto":
            steps = None
        evaluated = [*self.data.evals.values(), *([] if steps else [self.data.train])]
        batches = ([self.data.train[index] for index in steps[step]] for step in range(len(steps))) if steps else ()
        for batch in chain(batches, *map(_in_batches, evaluated)):
            yield from (*batch, *self.objective(self.options, batch).extra_examples())

    def _try_largest_pack(self) -> None:
        """Meet the limit of memory now, not on the second day."""
        longest, length = int(self.data.train.lengths.max()), int(self.data.train.sequence_lengths.max())
        room = max(longest, self.placement.pack_tokens if self.packing.padding_free else 0)
        lengths = [min(length, room - start) for start in range(0, room, length)]
        ids = self.data.largest_token_id + 1
        examples = [filler_example(max(2, tokens), index % ids) for index, tokens in enumerate(lengths)]
        (self.model(build_pack(examples, list(range(len(examples))), self.packing)).sum() * 0).backward()


def _in_batches(examples: Examples) -> Iterator[list[Example]]:
    for start in range(0, len(examples), _EVALUATION_EXAMPLES):
        yield [examples[index] for index in range(start, min(start + _EVALUATION_EXAMPLES, len(examples)))]


def _trained_tokens(examples: Sequence[Example]) -> int:
    return sum(sequence.trained_tokens for example in examples for sequence in example.sequences)


def _check_token_ids(options: Options, source: ModelSource, data: Data) -> None:
    rows = source.config.get_text_config().vocab_size
    if data.largest_token_id >= rows and options.adapter:
        tuning, _ = choose_tuning(options, source)
        rows = max([tuning.vocab_size or rows, *(1 + max(ids) for ids in tuning.trainable_token_indices.values())])
    rows = max([rows, *(1 + token for token in data.tokenizer.convert_tokens_to_ids(options.added_tokens))])
    if data.largest_token_id >= rows:
        raise UserError(
            f"the data has token id {data.largest_token_id}, and {options.model} has only {rows} tokens. "
            "Tokenize it with this model's tokenizer, or name new tokens in added_tokens."
        )
