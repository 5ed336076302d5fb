"""Evaluating whole data sets."""

from collections.abc import Iterator, Mapping

from shardtune.activity import set_stage
from shardtune.data.example import Example
from shardtune.data.token_cache import Examples
from shardtune.runs.history import Record
from shardtune.training.trainer import Evaluator

# Fixed, since KTO's loss depends on which examples are evaluated together.
_BATCH_EXAMPLES = 512


def in_batches(examples: Examples) -> Iterator[list[Example]]:
    for start in range(0, len(examples), _BATCH_EXAMPLES):
        yield [examples[index] for index in range(start, min(start + _BATCH_EXAMPLES, len(examples)))]


def evaluate_all(evaluator: Evaluator, data_sets: Mapping[str, Examples]) -> Record:
    """Return `eval_loss` and the objective's metrics over all `data_sets` and, if there are several, over each."""
    set_stage("evaluating")
    results = {name: evaluator.evaluate(in_batches(examples)) for name, examples in data_sets.items()}
    tokens = {name: result.pop("trained_tokens") for name, result in results.items()}
    examples = {name: len(data_sets[name]) for name in results}
    weights = tokens if evaluator.options.objective_traits.mean_over == "tokens" else examples
    metrics: Record = {}
    for name, result in results.items():
        share = weights[name] / sum(weights.values())
        for key, value in result.items():
            metrics[f"eval_{key}"] = metrics.get(f"eval_{key}", 0) + share * value
            if len(results) > 1:
                metrics[f"eval_{name}_{key}"] = value
    return metrics
