"""From a resolved run to a trainer that is ready for its first step. Every function here is collective."""

import contextlib
import gc
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from shardtune.activity import set_stage
from shardtune.adapters.choice import choose_tuning
from shardtune.adapters.lora import lora_disabled
from shardtune.base.families import packing_of_run
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.data.example import Example
from shardtune.data.packs import Packing
from shardtune.data.prepare import Data
from shardtune.errors import UserError
from shardtune.model.assembly import Prepared, prepare_model
from shardtune.model.decoder import mark_each_layer
from shardtune.training.balancing import choose_balancing
from shardtune.training.evaluation import in_batches
from shardtune.training.objectives import objective_class
from shardtune.training.reference import Reference, is_base_the_reference, reference_options
from shardtune.training.resolution import Run
from shardtune.training.trainer import Evaluator, Trainer

_CPU_STEPS_WORTH_A_TRIAL = 50


def load_evaluator(run: Run) -> Evaluator:
    """Load the run's model for evaluation, and score its reference."""
    reference = _score_other_reference(run)
    evaluator = _load_frozen(run, run.options, run.source, reference)
    score_reference(evaluator, run, None)
    return evaluator


def load_trainer(run: Run, token_rows: list[int] | None = None) -> Trainer:
    """Load the run's model for training, and try its largest pack. `score_reference` comes next.

    `token_rows` is for a resumed run: the tokens whose rows it has trained so far.
    """
    assert run.steps is not None
    balancing = choose_balancing(run.options, run.source)
    reference = _score_other_reference(run)
    packing = packing_of_run(run.options, run.source.config, is_training=True)
    if balancing:
        packing = replace(packing, keeps_every_token=True)
    prepared = _load(run, run.options, run.source, packing, run.data.trained_token_ids, token_rows)
    trainer = Trainer(run.options, prepared, run.placement, reference, balancing)
    if run.ranks.device.type != "cpu" or len(run.steps) >= _CPU_STEPS_WORTH_A_TRIAL:
        _try_largest_pack(trainer, run.data)
    return trainer


def score_reference(evaluator: Evaluator, run: Run, cache_folder: Path | None) -> None:
    """Score what the reference still lacks with the run's own model, which must still be as the run starts."""
    if not run.options.objective_traits.needs_reference:
        return
    set_stage("scoring the reference")
    without_adapter = is_base_the_reference(run.options, run.is_training)
    with lora_disabled(evaluator.model) if without_adapter else contextlib.nullcontext():
        evaluator.reference.fill(_examples_of(run), evaluator.compute_logprobs, cache_folder, run.ranks)


def _score_other_reference(run: Run) -> Reference:
    """Return the reference's scores if that is another model, which is freed before the run's own is loaded."""
    reference = Reference()
    if run.options.objective_traits.needs_reference and (
        other := reference_options(run.options, run.is_training, run.source)
    ):
        scorer = _load_frozen(run, other, ModelSource(other), reference)
        set_stage("scoring the reference")
        reference.fill(_examples_of(run), scorer.compute_logprobs, None, run.ranks)
        del scorer
        gc.collect()
    return reference


def _load_frozen(run: Run, options: Options, source: ModelSource, reference: Reference) -> Evaluator:
    packing = packing_of_run(options, source.config, is_training=False)
    return Evaluator(options, _load(run, options, source, packing), run.placement, reference)


def _load(
    run: Run,
    options: Options,
    source: ModelSource,
    packing: Packing,
    trained_ids: Iterable[int] = (),
    token_rows: list[int] | None = None,
) -> Prepared:
    _check_token_ids(options, source, run.data)
    tokenizer = run.data.tokenizer
    prepared = prepare_model(options, source, run.placement, run.ranks, tokenizer, packing, trained_ids, token_rows)
    mark_each_layer(prepared.model, run.ranks.device)
    return prepared


def _examples_of(run: Run) -> Iterator[Example]:
    """Yield every example that the run will score."""
    steps, data = run.steps, run.data
    # Later epochs bring nothing new, unless their steps cross other examples with each other.
    if steps is None or (steps.has_several_epochs and not run.options.objective_traits.crosses_examples):
        batches = in_batches(data.train)
    else:
        batches = ([data.train[index] for index in steps[step]] for step in range(len(steps)))
    objective = objective_class(run.options.objective)
    for batch in chain(batches, *map(in_batches, data.evals.values())):
        yield from (*batch, *objective(run.options, batch).extra_examples())


def _try_largest_pack(trainer: Trainer, data: Data) -> None:
    """Run a pack as large as any to come, to meet the limit of memory now and not on the second day."""
    set_stage("trying the largest pack")
    tokens, length = int(data.train.lengths.max()), int(data.train.sequence_lengths.max())
    if trainer.model.packing.padding_free:
        tokens = max(tokens, trainer.placement.pack_tokens)
    trainer.try_pack([min(length, tokens - start) for start in range(0, tokens, length)], data.largest_token_id + 1)


def _check_token_ids(options: Options, source: ModelSource, data: Data) -> None:
    """Refuse data with a token that the model, its adapter and `added_tokens` have no row for."""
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
