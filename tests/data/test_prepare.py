"""Length, evaluation sets, the cache and the `data` command."""

import base64
import json
import os
import random
import subprocess
import sys
import unicodedata
from pathlib import Path

import datasets
import numpy as np
import pytest
import tiktoken
from transformers import AutoTokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from shardtune.config.options import Options
from shardtune.data.chat.encode import make_tokenize
from shardtune.data.chat.tokenizer import load_tokenizer
from shardtune.errors import UserError
from tests.support.chats import chat, prepare, save_tokenizer, texts, trained
from tests.support.commands import run_cli, run_ranks
from tests.support.models import CHAT_TEMPLATE, byte_tokenizer, token_rows, write_rows


def turns(*lengths):
    """Tokens 1, 2, 3 and so on, in runs that are untrained and trained by turns."""
    mask = [index % 2 for index, length in enumerate(lengths) for _ in range(length)]
    return {"input_ids": list(range(1, len(mask) + 1)), "completion_mask": mask}


def ids(examples):
    return [sequence.input_ids.tolist() for example in examples for sequence in example.sequences]


def test_only_the_context_cuts_by_default_and_says_so(llama, capsys):
    rows = [turns(2, 5000), turns(2, 3), turns(6000, 1), turns(3)]
    assert prepare(llama, rows[:3]).train.lengths.tolist() == [5002, 5, 6001]
    assert capsys.readouterr().err == ""
    assert prepare(llama, rows, context=4096).train.lengths.tolist() == [4096, 5]
    notices = capsys.readouterr().err
    assert all(text in notices for text in ("cut to max_length (4,096", "dropped with no trained", "mark no token"))
    assert prepare(llama, rows, max_length=4096, overlong="drop").train.lengths.tolist() == [5]
    with pytest.raises(UserError, match="Raise max_length"):
        prepare(llama, rows, max_length=2)


@pytest.mark.parametrize(
    ("lengths", "kept"),
    [
        ((20, 3), [*range(1, 8), 21, 22, 23]),
        ((3, 20), range(1, 11)),
        ((30, 20), [*range(1, 7), 31, 32, 33, 34]),
        ((2, 2, 20, 2, 5, 5), [*range(1, 9), 25, 26]),
    ],
)
def test_cut_turns_shares_the_room(llama, lengths, kept):
    assert ids(prepare(llama, [turns(*lengths)], max_length=10, overlong="cut_turns").train) == [list(kept)]


@pytest.mark.parametrize("bos", [None, "<s>"])
@pytest.mark.parametrize("length", [7, 8, 9, 30])
def test_text_is_split_and_nothing_is_lost(tmp_path, bos, length):
    tokenizer = save_tokenizer(tmp_path, None, bos=bos)
    pieces = ids(prepare(tmp_path, [{"text": "x" * length}], max_length=8).train)
    assert all(2 <= len(piece) <= 8 for piece in pieces)
    assert not bos or all(piece[0] == tokenizer.bos_token_id for piece in pieces)
    assert "".join(tokenizer.decode(piece[bool(bos) :]) for piece in pieces) == "x" * length + "</s>"


@pytest.mark.parametrize("size", [0.25, 7])
def test_val_size_picks_the_rows_that_datasets_picks(llama, size):
    rows = [{"input_ids": [0, index]} for index in range(30)]
    data = prepare(llama, rows, val_size=size, seed=3)
    expected = datasets.Dataset.from_list(rows).train_test_split(size, seed=3)
    assert ids(data.evals["validation"]) == sorted(expected["test"]["input_ids"])
    assert ids(data.train) == sorted(expected["train"]["input_ids"])
    assert data.trained_token_ids.tolist() == [index for _, index in ids(data.train)]


def test_pieces_of_one_row_are_held_out_together(llama):
    data = prepare(llama, [{"text": letter * 20} for letter in "abcd"], max_length=8, val_size=1)
    assert len(data.evals["validation"]) == 3
    assert len({piece[0] for piece in ids(data.evals["validation"])}) == 1


def test_each_evaluation_set_stands_alone(llama, tmp_path):
    paths = [write_rows(tmp_path / f"{name}.jsonl", token_rows(count)) for name, count in (("math", 2), ("code", 3))]
    data = prepare(llama, token_rows(4), eval_dataset=paths)
    assert (len(data.train), {name: len(rows) for name, rows in data.evals.items()}) == (4, {"math": 2, "code": 3})


def test_the_cache_follows_the_data_the_tokenizer_and_the_options(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTUNE_CACHE", str(tmp_path / "cache"))
    model, path = tmp_path / "model", write_rows(tmp_path / "a.jsonl", [chat("a", "b")])
    save_tokenizer(model, CHAT_TEMPLATE)
    first = prepare(model, dataset=path)
    assert prepare(model, dataset=write_rows(tmp_path / "b.jsonl", [chat("a", "b")])).fingerprint == first.fingerprint
    (tokens,) = (tmp_path / "cache").glob("data/*/tokens.bin")
    assert (tmp_path / "cache/data").stat().st_mode & 0o077 == 0
    expected = texts(first)
    tokens.write_bytes(b"")
    assert texts(prepare(model, dataset=path)) == expected

    written = path.stat()
    os.utime(write_rows(path, [chat("a", "c")]), ns=(written.st_atime_ns, written.st_mtime_ns))
    assert trained(prepare(model, dataset=path)) == ["c<|im_end|>"]
    save_tokenizer(model, CHAT_TEMPLATE.replace("im_end", "stop"))
    assert trained(prepare(model, dataset=path)) == ["c<|stop|>"]
    assert "Be brief." in texts(prepare(model, dataset=path, system_prompt="Be brief."))[0]


def fingerprint_and_file(model, path, cache):
    os.environ["SHARDTUNE_CACHE"] = str(cache)
    return prepare(model, dataset=path).fingerprint, [file.stat().st_mtime_ns for file in cache.glob("data/*/*.bin")]


def test_ranks_share_one_tokenization(llama, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [chat(f"{index}?", f"{index}!") for index in range(1500)])
    first, second = run_ranks(2, fingerprint_and_file, llama, path, tmp_path / "cache")
    assert first == second


def test_workers_keep_the_order_and_report_a_bad_row(llama):
    rows = [chat("Which?", str(index)) for index in range(1500)]
    assert trained(prepare(llama, rows)) == [f"{index}<|im_end|>" for index in range(1500)]
    with pytest.raises(UserError, match="row 1501: field 'messages'"):
        prepare(llama, [*rows, chat("Alone.")])


def test_cached_data_is_shown_as_text_without_torch(llama, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [chat("[red]Hi[/bold] :smile: \x1b[2J é", "[link=x]Yo")])
    arguments = ["data", "--model", str(llama), "--dataset", str(path)]
    shown = run_cli(*arguments, env={"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}).stdout
    assert "[red]Hi[/bold] :smile: \\x1b[2J" in shown
    assert "\x1b[32m[link=x]Yo<|im_end|>" in shown
    program = "import sys; from shardtune.cli import main; main(); sys.exit('transformers' in sys.modules)"
    command, ascii_only = [sys.executable, "-c", program, *arguments], os.environ | {"PYTHONIOENCODING": "ascii"}
    cached = subprocess.run(command, capture_output=True, text=True, check=True, env=ascii_only)
    assert "\\xe9" in cached.stdout
    assert "[[[link=x]Yo<|im_end|>]]" in cached.stdout
    assert "11  trained tokens" in cached.stdout


def test_json_output_can_be_trained_on_again(llama, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [chat("Which?", chosen="This.", rejected="That one.")])
    lines = run_cli("data", "--model", llama, "--dataset", path, "--objective", "dpo", "--json").stdout.splitlines()
    again = prepare(llama, map(json.loads, lines), objective="dpo")
    assert trained(again) == ["This.<|im_end|>", "That one.<|im_end|>"]
    assert again.fingerprint == prepare(llama, dataset=path, objective="dpo").fingerprint


def awkward_texts(count):
    generator = random.Random(0)
    pieces = [*"  \n\n\t\r.,'é1\x1c\x85\xa0\u3000\u0301语", "'s", "the", "e\u0301", "2024", "<|im_end|>"]
    return ["".join(generator.choices(pieces, k=20)) for _ in range(count)]


def test_a_tokenizers_saved_truncation_and_padding_change_no_tokens():
    tokenizer, samples = byte_tokenizer(), awkward_texts(50)
    expected = tokenizer(samples, add_special_tokens=False)["input_ids"]
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=500)
    assert list(map(make_tokenize(tokenizer), samples)) == expected


def test_first_generation_qwen_matches_tiktoken(tmp_path):
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the", b"20", "é".encode(), b"\n\n"]
    lines = [f"{base64.b64encode(token).decode()} {rank}" for rank, token in enumerate(tokens)]
    Path(tmp_path, "qwen.tiktoken").write_text("\n".join(lines))
    Path(tmp_path, "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["remote.Tokenizer", null]}}')
    special = {name: len(tokens) + index for index, name in enumerate(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])}
    ranks = {token: rank for rank, token in enumerate(tokens)}
    oracle = tiktoken.Encoding("qwen", pat_str=PRETOKENIZE_REGEX, mergeable_ranks=ranks, special_tokens=special)
    load_tokenizer(Options(model=str(tmp_path))).save_pretrained(tmp_path / "out")
    saved = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert len(saved) == len(tokens) + 208
    for text in awkward_texts(200):
        assert saved.encode(text) == oracle.encode(unicodedata.normalize("NFC", text), allowed_special="all")
    expected = (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        "<|im_start|>user\nthe 2024<|im_end|>\n<|im_start|>assistant\nthe end<|im_end|>\n"
    )
    sequence = prepare(tmp_path, [chat("the 2024", "the end")]).train[0].sequences[0]
    assert np.array_equal(sequence.input_ids, oracle.encode(expected, allowed_special="all"))


def test_the_tokenizer_beside_an_adapter_wins(llama, tmp_path):
    load_tokenizer(Options(model=str(llama), chat_template="alpaca", added_tokens=["<new>"])).save_pretrained(tmp_path)
    data = prepare(llama, [chat("a", "<new>")], adapter=str(tmp_path))
    assert texts(data)[0].endswith("### Response:\n<new><|im_end|>")
    assert data.largest_token_id == 259
