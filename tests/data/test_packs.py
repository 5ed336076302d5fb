import random
import time

import numpy as np
import pytest

from shardtune.data.example import Example, TokenSequence
from shardtune.data.packs import MOST_SHARING, Packing, deal_packs


def sequence(ids, prompt=1):
    return TokenSequence(np.array(ids), np.array([-100] * prompt + ids[prompt:]))


def random_examples(generator):
    def one():
        ids = [generator.randrange(2) for _ in range(generator.randint(2, 30))]
        return TokenSequence(np.array(ids), np.array([token if generator.random() < 0.5 else -100 for token in ids]))

    size = generator.choice([1, 2])
    return [Example(tuple(one() for _ in range(size))) for _ in range(generator.randint(1, 14))]


def predictions_of(part):
    return sorted(
        (part.input_ids[:place].tolist(), label) for place, label in enumerate(part.labels) if place and label >= 0
    )


@pytest.mark.parametrize("seed", range(60))
def test_every_label_is_predicted_once_from_its_own_context(seed):
    generator = random.Random(seed)
    examples, ranks, limit = random_examples(generator), generator.randint(1, 4), generator.choice([10, 40, 500])
    packing = generator.choice(
        [Packing(), Packing(True, False), Packing(False, False), Packing(rope_bucket=lambda n: n > 12)]
    )
    dealt = [deal_packs(examples, rank, ranks, limit, packing) for rank in range(ranks)]
    assert len({len(packs) for packs in dealt}) == 1
    packs = [pack for packs in dealt for pack in packs if pack.examples]
    assert sorted(index for pack in packs for index in pack.examples) == list(range(len(examples)))
    for pack in packs:
        assert len(pack.examples) == 1 or pack.input_ids.size <= limit
        assert len({packing.rope_bucket(max(map(len, examples[index].sequences))) for index in pack.examples}) == 1
        context = {row: path[: place + 1] for path in pack.paths for place, row in enumerate(path)}
        assert all(pack.position_ids.flat[row] == len(path) - 1 for row, path in context.items())
        parts = [part for index in pack.examples for part in examples[index].sequences]
        ends = np.cumsum([part.trained_tokens for part in parts])
        for part, own in zip(parts, np.split(pack.token_predictions, ends[:-1]), strict=True):
            rows, labels = pack.prediction_rows[own], pack.prediction_labels[own]
            found = [
                (pack.input_ids.flat[context[row]].tolist(), label) for row, label in zip(rows, labels, strict=True)
            ]
            assert sorted(found) == predictions_of(part)


def test_a_shared_prefix_is_held_once_and_nothing_after_the_last_label():
    prefix = list(range(100))
    examples = [Example((sequence([*prefix, first, 7, 8], 101),)) for first in (1, 2, 3)]
    examples.append(Example((TokenSequence(np.arange(200, 250), np.array([-100, 201] + [-100] * 48)),)))
    (pack,) = deal_packs(examples, 0, 1, 200, Packing())
    assert pack.input_ids.size == 100 + 3 * 2 + 1


def test_ranks_get_equal_work():
    examples = [Example((sequence([first] * (length + 1)),)) for first, length in enumerate([90, 10, 50, 40, 30, 20])]
    assert [deal_packs(examples, rank, 2, 999, Packing())[0].input_ids.size for rank in range(2)] == [120, 120]


def dealt_by_trying_every_pack(inputs, ranks, limit):
    """The rule, with a pack as the set of its prefixes: largest first, each to the pack that it leaves smallest."""
    prefixes = [{tuple(ids[: end + 1]) for end in range(len(ids))} for ids in inputs]
    rounds = 1
    while True:
        packs, held = [[] for _ in range(rounds * ranks)], [set() for _ in range(rounds * ranks)]
        for index in sorted(range(len(inputs)), key=lambda index: -len(inputs[index])):
            choices = [
                (len(held[place] | prefixes[index]), place)
                for place, pack in enumerate(packs)
                if sum(len(inputs[member]) for member in [*pack, index]) <= MOST_SHARING * limit or not pack
            ]
            choices = [(size, place) for size, place in choices if size <= limit or not packs[place]]
            if not choices:
                break
            place = min(choices)[1]
            packs[place].append(index)
            held[place] |= prefixes[index]
        else:
            return sorted(sorted(pack) for pack in packs if pack)
        rounds += 1 + rounds // 8


@pytest.mark.parametrize("seed", range(40))
def test_each_example_goes_where_it_costs_least(seed):
    generator = random.Random(seed)
    starts = [[first] * generator.randint(1, 25) for first in range(generator.randint(1, 3))]
    inputs = [generator.choice(starts) + generator.choices([0, 1], k=generator.randrange(6)) for _ in range(40)]
    examples = [Example((sequence([*ids, 0]),)) for ids in inputs]
    ranks, limit = generator.randint(1, 3), generator.choice([12, 35, 80])
    packs = [pack for rank in range(ranks) for pack in deal_packs(examples, rank, ranks, limit, Packing())]
    assert sorted(pack.examples for pack in packs if pack.examples) == dealt_by_trying_every_pack(inputs, ranks, limit)


def test_the_time_to_deal_follows_the_number_of_examples():
    generator = random.Random(0)
    ids = ([7] * 20 + generator.choices(range(50), k=generator.randint(5, 100)) for _ in range(16_384))
    examples = [Example((sequence(tokens),)) for tokens in ids]

    def seconds(count):
        started = time.thread_time()
        deal_packs(examples[:count], 0, 8, 512, Packing())
        return time.thread_time() - started

    # Linear growth gives 16, and growth as n^1.5 gives 64.
    assert min(seconds(16_384) for _ in range(2)) < 45 * min(seconds(1024) for _ in range(2))
