"""The token cache under damage, changing files and many data sets, and finding a run's own tokens in it."""

import json
import os

import numpy as np
import psutil
import pytest

from shardtune.config.options import Options
from shardtune.data import sources, token_cache
from shardtune.data.recovery import with_stored_tokens
from shardtune.errors import UserError
from tests.support.chats import chat, prepare, texts
from tests.support.models import token_rows, write_rows


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/data"


def contents(examples):
    return [(part.input_ids.tolist(), part.labels.tolist()) for example in examples for part in example.sequences]


def flip_a_bit(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", [token_cache.TOKENS, token_cache.INDEX, token_cache.SUMMARY])
def test_one_wrong_bit_anywhere_rebuilds_the_entry(llama, cache, capsys, name):
    rows = token_rows(5)
    expected = contents(prepare(llama, rows).train)
    (path,) = cache.glob(f"*/{name}")
    whole = path.read_bytes()
    for place in np.random.default_rng(0).integers(len(whole), size=6):
        flip_a_bit(path, place)
        assert contents(prepare(llama, rows).train) == expected
        assert path.read_bytes() == whole
        assert "are damaged" in capsys.readouterr().err
    path.unlink()
    assert contents(prepare(llama, rows).train) == expected


@pytest.mark.parametrize("restored", [False, True])
@pytest.mark.parametrize("cut_in_a_row", [False, True])
def test_a_file_that_is_rewritten_meanwhile_is_never_cached(llama, tmp_path, monkeypatch, restored, cut_in_a_row):
    path = write_rows(tmp_path / "a.jsonl", token_rows(20))
    whole, status, read_file = path.read_bytes(), path.stat(), sources.read_file

    def read_while_rewritten(*arguments):
        path.write_bytes(whole[: whole.index(b"\n") + (9 if cut_in_a_row else 0)])
        try:
            yield from read_file(*arguments)
        finally:
            if restored:
                path.write_bytes(whole)
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    with monkeypatch.context() as patch:
        patch.setattr(sources, "read_file", read_while_rewritten)
        with pytest.raises(UserError, match=r"a\.jsonl changed while it was being read"):
            prepare(llama, dataset=path)
    path.write_bytes(whole)
    assert len(prepare(llama, dataset=path).train) == 20


@pytest.mark.parametrize(("count", "mapped_from"), [(600, 2**18), (20, 1)])
def test_evaluation_sets_hold_no_file_open(llama, tmp_path, monkeypatch, count, mapped_from):
    monkeypatch.setattr(token_cache, "_SMALLEST_MAPPED_BYTES", mapped_from)
    paths = [write_rows(tmp_path / f"{n}.jsonl", [{"input_ids": [1, n % 200, n // 200]}]) for n in range(count)]
    before = psutil.Process().num_fds()
    data = prepare(llama, token_rows(2), eval_dataset=paths)
    assert psutil.Process().num_fds() < before + 10
    assert [contents(part)[0][0] for part in data.evals.values()] == [[1, n % 200, n // 200] for n in range(count)]


def test_the_fingerprint_that_stored_runs_hold_stays_the_same(llama):
    assert (
        prepare(llama, [{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}]).fingerprint
        == "8b0e8e9dbbc48e9236cea35dbce0d959"
    )


@pytest.mark.parametrize("val_size", [0, 0.25])
@pytest.mark.parametrize("is_refused_now", [False, True])
def test_a_run_finds_its_own_tokens(llama, tmp_path, cache, val_size, is_refused_now):
    names = {
        "dataset": [str(write_rows(tmp_path / "a.jsonl", [chat("Which?", str(n)) for n in range(8)]))],
        "eval_dataset": [str(write_rows(tmp_path / "b.jsonl", [chat("And?", "So.")]))],
    }
    then = prepare(llama, val_size=val_size, **names)
    for path in cache.glob(f"*/{token_cache.SUMMARY}"):
        summary = json.loads(path.read_bytes())
        path.write_text(json.dumps({key: value for key, value in summary.items() if key != "checksum"}))
    (tokens,) = (path for path in cache.glob(f"*/{token_cache.TOKENS}") if path.stat().st_size > 500)
    now = None if is_refused_now else prepare(llama, val_size=val_size, system_prompt="Other tokens.", **names)
    fingerprints = [part.fingerprint for part in then.evals.values()]
    options = Options(model=str(llama), val_size=val_size, max_length=then.max_length, **names)

    found = with_stored_tokens(now, then.fingerprint, fingerprints, options)
    assert (texts(found), found.max_length, found.stop_token_ids) == (texts(then), then.max_length, then.stop_token_ids)
    assert {name: contents(part) for name, part in found.evals.items()} == {
        name: contents(part) for name, part in then.evals.items()
    }
    assert with_stored_tokens(now, "0" * 32, fingerprints, options) is None
    flip_a_bit(tokens, 40)
    assert with_stored_tokens(now, then.fingerprint, fingerprints, options) is None
