from collections import Counter

import pytest

from shardtune.config.options import Options
from shardtune.data.steps import Steps
from shardtune.errors import UserError
from tests.support.chats import prepare
from tests.support.models import token_rows, write_token_rows


@pytest.fixture(scope="module")
def examples(llama):
    return prepare(llama, token_rows(10)).train


def test_file_order_and_a_short_last_step(examples):
    steps = Steps(examples, Options(batch_size=4, shuffle=False, max_steps=4))
    assert list(steps) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9], [0, 1, 2, 3]]
    assert [(steps.epoch(k), steps.ends_epoch(k)) for k in range(4)] == [(0, False), (0, False), (0, True), (1, False)]


@pytest.mark.parametrize(("epochs", "count"), [(0.01, 1), (1, 10), (2.1, 21), (2.55, 26)])
def test_a_part_of_an_epoch_is_rounded_up(examples, epochs, count):
    assert len(Steps(examples, Options(batch_size=1, num_train_epochs=epochs))) == count


@pytest.mark.parametrize("batch", [{"batch_size": 3}, {"batch_tokens": 70}, {"batch_tokens": 1}])
def test_each_epoch_is_a_new_order_of_every_example(examples, batch):
    steps = Steps(examples, Options(**batch))
    epochs = [[index for k in range(len(steps)) if steps.epoch(k) == epoch for index in steps[k]] for epoch in range(3)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(10))] * 3
    assert len(set(map(tuple, epochs))) == 3
    assert list(reversed(Steps(examples, Options(**batch)))) == list(steps)[::-1]
    assert list(Steps(examples, Options(seed=1, **batch))) != list(steps)
    assert all(len(step) == 1 or examples.lengths[step].sum() <= batch.get("batch_tokens", 999) for step in steps)


@pytest.mark.parametrize("shuffle", [False, True])
def test_weights_set_the_shares_and_every_row_gets_its_turn(llama, tmp_path, shuffle):
    paths = [write_token_rows(tmp_path / f"{count}.jsonl", count) for count in (15, 5)]
    examples = prepare(llama, dataset=paths).train
    steps = Steps(examples, Options(dataset_weights=[1, 3], batch_size=20, shuffle=shuffle))
    assert [sum(index >= 15 for index in step) for step in steps] == [15, 15, 15]
    assert Counter(index for step in steps for index in step) == {index: 9 if index >= 15 else 1 for index in range(20)}
    with pytest.raises(UserError, match="one weight for each of the 2"):
        prepare(llama, dataset=paths, dataset_weights=[1])


@pytest.mark.timeout(20)
@pytest.mark.parametrize("batch", [{"batch_size": 3}, {"batch_tokens": 70}])
def test_a_billion_steps_cost_nothing_until_they_are_taken(examples, batch):
    endless, short = Steps(examples, Options(max_steps=10**9, **batch)), Steps(examples, Options(**batch))
    assert len(endless) == 10**9
    assert endless.has_several_epochs and not Steps(examples, Options(num_train_epochs=1, **batch)).has_several_epochs
    assert [endless[step] for step in reversed(range(len(short)))] == list(reversed(short))


@pytest.mark.timeout(20)
def test_a_billion_epochs(examples):
    steps = Steps(examples, Options(num_train_epochs=1e9, batch_size=4))
    assert (len(steps), len(steps[len(steps) - 1]), steps.epoch(len(steps) - 1)) == (3 * 10**9, 2, 10**9 - 1)
    with pytest.raises(UserError, match="Give max_steps instead"):
        Steps(examples, Options(num_train_epochs=1e9, batch_tokens=70))
    with pytest.raises(UserError, match="max_steps makes more than"):
        Steps(examples, Options(max_steps=10**30))
