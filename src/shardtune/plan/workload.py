"""The size of a run's steps: measured on the data, or assumed from the options."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from shardtune.config.options import Options
from shardtune.data.packs import Packing, build_pack
from shardtune.data.prepare import Data
from shardtune.data.steps import Steps

# For a run whose length is unknown.
_ASSUMED_STEPS = 1000
# The first steps stand for the run. A heavier one later on is cut into more packs, and needs no more memory.
_SAMPLED_EXAMPLES = 20_000


@dataclass(frozen=True)
class Workload:
    steps: int
    # Tokens on the busiest rank: in the heaviest step, and in a step on average.
    heaviest: int
    average: float
    # No pack is smaller than the longest example. Evaluation may meet a longer one, without a backward pass.
    longest: int
    longest_evaluated: int
    # The longest sequence, and the length of the sequence that an average token is in.
    sequence: int
    context: float
    # Whether examples can share a pack. If not, the packs of the busiest rank.
    packable: bool
    examples: float
    # The most sequences that a rank has in a step, and the tokens of the shortest.
    sequences: int
    shortest: int
    # The tokens of a pack's sequences, counted whole, over those of the pack, which holds a shared prefix once.
    sharing: float = 1.0
    # Whether `heaviest` holds for every step of the run.
    exact: bool = True
    training: bool = True
    # The caller's own loop gets logits, and ordinary attention.
    own_loop: bool = False


def assumed_workload(options: Options, length: int, packing: Packing, ranks: int, training: bool) -> Workload:
    tokens = length * options.objective_traits.sequences_per_example
    examples = -(-(options.batch_size or max(1, (options.batch_tokens or 0) // tokens)) // ranks)
    step = examples * tokens
    steps = options.max_steps or _ASSUMED_STEPS
    sizes = step, step, tokens, tokens, length, length
    return Workload(steps, *sizes, packing.padding_free, examples, step // length, length, training=training)


def own_loop_workload(length: int, training: bool) -> Workload:
    sizes = length, length, length, length, length, length
    return Workload(0, *sizes, False, 1, 1, length, exact=False, training=training, own_loop=True)


def measured_workload(options: Options, data: Data, packing: Packing, ranks: int, training: bool) -> Workload:
    lengths = data.train.lengths
    if not packing.padding_free and options.objective_traits.sequences_per_example == 2:
        lengths = 2 * data.train.sequence_lengths
    steps: Steps | list[list[int]] = [list(range(min(len(lengths), 512)))]
    if training:
        steps = Steps(data.train, options)
    sampled = [steps[step] for step in range(min(len(steps), max(1, _SAMPLED_EXAMPLES // len(steps[0]))))]
    loads = [_busiest(lengths[indices].tolist(), ranks) for indices in sampled]
    examples = [data.train[index] for index in sampled[loads.index(max(loads))][:64]]
    pack = build_pack(examples, list(range(len(examples))), packing)
    # Packs leave out the tokens that no label sees, so the trainer may deal a step a little differently.
    slack = 1.03 if len(sampled[0]) > ranks > 1 and lengths.min() < lengths.max() else 1
    everything = [data.train, *data.evals.values()]
    sequence = max(int(part.sequence_lengths.max()) for part in everything)
    evaluated = max(int(part.lengths.max()) for part in everything)
    return Workload(
        steps=len(steps) if training else -(-len(lengths) // len(steps[0])),
        heaviest=max(int(max(loads) * slack), int(lengths.max())),
        average=sum(loads) / len(loads),
        longest=int(lengths.max()),
        longest_evaluated=min(2 * evaluated, data.max_length)
        if options.objective_traits.crosses_examples
        else evaluated,
        sequence=sequence,
        context=float(lengths.astype(float) @ data.train.sequence_lengths / lengths.sum()),
        packable=packing.padding_free,
        examples=sum(-(-len(indices) // ranks) for indices in sampled) / len(sampled),
        sequences=-(-max(map(len, sampled)) // ranks) * options.objective_traits.sequences_per_example,
        shortest=max(1, int(data.train.sequence_lengths.min())),
        sharing=sum(map(len, pack.paths)) / pack.input_ids.size,
        exact=len(sampled) == len(steps) and packing.rope_bucket(1) == packing.rope_bucket(sequence),
        training=training,
    )


def _busiest(lengths: Sequence[int], ranks: int) -> int:
    """Return the most tokens on a rank when each example, longest first, goes to the rank with the fewest."""
    loads = [0] * ranks
    for length in sorted(lengths, reverse=True):
        heapq.heapreplace(loads, loads[0] + length)
    return max(loads)
