import csv
import gzip
import json
import random

import datasets
import pyarrow
import pytest

from shardtune.data.reading import readers
from shardtune.data.rows.columns import ColumnMapping
from shardtune.errors import UserError
from tests.support.chats import chat, prepare, texts, trained
from tests.support.models import write_rows

ROWS = [
    {"instruction": "Café; or, tea?", "input": None, "output": "NA"},
    {"instruction": "Agent", "input": 'Say "it"\ntwice', "output": "007"},
]
EXPECTED = [
    "<|im_start|>user\nCafé; or, tea?<|im_end|>\n<|im_start|>assistant\nNA<|im_end|>\n",
    '<|im_start|>user\nAgent\n\nSay "it"\ntwice<|im_end|>\n<|im_start|>assistant\n007<|im_end|>\n',
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = 'instruction|input|output\n"Café; or, tea?"||NA\nAgent|"Say ""it""\ntwice"|007\n'
CSV = TABLE.replace("|", ",")
FILES = {
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "lines.json": LINES.encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "windows.JSONL": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "plain.csv": CSV.encode(),
    "windows.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": TABLE.replace("|", ";").encode(),
    "titled.csv": ("Export, May\n,,\n" + CSV.replace("instruction", " Instruction") + ",,\n\n").encode(),
    "titled_like_a_column.csv": ("Conversations,,\n\n" + CSV).encode(),
    "excel.tsv": TABLE.replace("|", "\t").encode("utf-16"),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "zipped.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "frames.jsonl.zst": b"".join(
        pyarrow.compress(row, "zstd", asbytes=True) for row in LINES.encode().splitlines(True)
    ),
    "wrapped.json.gz": gzip.compress(json.dumps({"tags": ["a"], "data": ROWS, "count": 2}).encode("utf-16")),
    "numbered.csv": b',instruction,input,output\n0,"Caf\xc3\xa9; or, tea?",,NA\n1,Agent,"Say ""it""\ntwice",007\n',
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def answers(*names):
    return [{"question": "Which?", "answer": name} for name in names]


def names(data):
    return [text.removesuffix("<|im_end|>") for text in trained(data)]


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(llama, tmp_path, name):
    assert texts(prepare(llama, dataset=write(tmp_path / name, FILES[name]))) == EXPECTED


@pytest.mark.parametrize("name", ["a.txt", "a.md"])
def test_a_text_file_is_one_document_or_one_a_line(llama, tmp_path, name):
    path = write(tmp_path / name, "\ufeff[ SCENE ]\r\n\r\n\tOne, two.\r\n")
    assert trained(prepare(llama, dataset=path)) == ["[ SCENE ]\n\n\tOne, two.\n<|im_end|>"]
    assert names(prepare(llama, dataset=path, text_unit="line")) == ["[ SCENE ]", "\tOne, two."]


@pytest.mark.parametrize("kind", ["json", "jsonl", "csv"])
def test_large_files_of_awkward_text_are_read_back(tmp_path, kind):
    generator = random.Random(0)
    pieces = ['"', "\\", "\n", ",", ";", "]", "}", "é", "😀", "\u2028", "x" * 40]
    rows = [{"text": "a" + "".join(generator.choices(pieces, k=generator.randrange(300)))} for _ in range(3000)]
    path = tmp_path / f"a.{kind}"
    if kind == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["text"], *([row["text"]] for row in rows)])
    else:
        write(path, json.dumps(rows)) if kind == "json" else write_rows(path, rows)
    assert [row for _, row in readers.read_file(path, lambda names: names.count("text"))] == rows


@pytest.mark.parametrize("kind", ["parquet", "disk", "memory"])
def test_arrow_adds_no_null_to_a_tool_call(llama, tmp_path, kind):
    rows = [chat("Go.", "") for _ in range(2)]
    for row, arguments in zip(rows, ({"city": "Oslo"}, {"days": 2}), strict=True):
        row["messages"][1]["tool_calls"] = [{"function": {"name": "f", "arguments": arguments}}]
    table = datasets.Dataset(pyarrow.Table.from_pylist(rows))
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "a.disk")
    data = prepare(llama, table) if kind == "memory" else prepare(llama, dataset=tmp_path / f"a.{kind}")
    assert trained(data) == [
        f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call><|im_end|>'
        for arguments in ('{"city": "Oslo"}', '{"days": 2}')
    ]


def test_both_of_arrows_formats(llama, tmp_path):
    table = pyarrow.Table.from_pylist(ROWS)
    for name, new in (("a.arrow", pyarrow.ipc.new_stream), ("b.arrow", pyarrow.ipc.new_file)):
        with new(str(tmp_path / name), table.schema) as writer:
            writer.write(table)
    assert texts(prepare(llama, dataset=tmp_path)) == EXPECTED * 2


def test_a_text_over_the_limit_on_a_row_loses_nothing(tmp_path):
    text = ("x" * 999 + "\n") * 20_000
    rows = [row["text"] for _, row in readers.read_file(write(tmp_path / "a.txt", text), ColumnMapping().header_score)]
    assert len(rows) == 2 and "".join(rows) == text


def test_val_size_divides_a_lone_document(llama, tmp_path):
    data = prepare(llama, dataset=write(tmp_path / "a.txt", "x" * 79), max_length=8, val_size=0.2)
    assert (len(data.train), len(data.evals["validation"])) == (8, 2)


@pytest.mark.parametrize(
    ("content", "ending"),
    [
        (LINES.encode(), "jsonl"),
        (FILES["array.json"], "jsonl"),
        (FILES["excel.tsv"], "tsv"),
        (FILES["plain.csv"], "csv"),
        (FILES["titled.csv"], "csv"),
    ],
    ids=range(5),
)
def test_rows_named_as_text_are_refused_with_both_ways_out(llama, tmp_path, content, ending):
    path = write(tmp_path / "a.txt", content)
    with pytest.raises(UserError, match=rf"Rename it to 'a\.{ending}' .* or to 'a\.md'"):
        prepare(llama, dataset=path)
    assert len(prepare(llama, dataset=path, text_unit="line").train) > 1
    assert texts(prepare(llama, dataset=write(tmp_path / f"a.{ending}", content))) == EXPECTED
    assert len(prepare(llama, dataset=write(tmp_path / "a.md", content)).train) == 1


def test_a_table_of_unknown_columns_is_not_trained_as_text(llama, tmp_path):
    with pytest.raises(UserError, match="looks like a table"):
        prepare(llama, dataset=write(tmp_path / "a.txt", "Frage\tAntwort\nWas?\tDas.\n".encode("utf-16")))


@pytest.mark.parametrize(
    "text",
    [
        "Well, yes.\nNo, then.\n",
        "def f():\n\treturn 1\n",
        "| a | b |\n|---|---|\n",
        "{Title}\nText\n",
        "Conversations\n\nWe spoke, and left.\n",
    ],
)
def test_prose_is_not_taken_for_rows(llama, tmp_path, text):
    assert names(prepare(llama, dataset=write(tmp_path / "a.txt", text))) == [text]


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_a_stray_quote_does_not_join_rows(llama, tmp_path, name, delimiter):
    table = 'instruction|output\nQuote it|"To be or not\nName a tree|Oak\nSize?|12"\nLast|one\n'.replace("|", delimiter)
    with pytest.raises(UserError, match=f"{name} line 2: a quote opens a cell of 3 lines"):
        prepare(llama, dataset=write(tmp_path / name, table))
    mended = write(tmp_path / name, table.replace('"To be or not', '"""To be or not"'))
    assert names(prepare(llama, dataset=mended)) == ['"To be or not', "Oak", '12"', "one"]


@pytest.mark.parametrize("dialect", ["excel", "excel-tab"])
@pytest.mark.parametrize("reply", ["if x:\n\treturn 1", "Hi\nfine, thanks\nand you, too", "a\tb\n1\t2", "Pay\n1,000"])
def test_a_cell_of_several_lines_is_no_stray_quote(llama, tmp_path, dialect, reply):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, dialect).writerows([["question", "answer"], ["Which?", reply]])
    assert names(prepare(llama, dataset=tmp_path / "a.csv")) == [reply]


def test_numbers_stay_as_typed(llama, tmp_path):
    typed = ["1.10", "1e3", "0.1234567890123456789012", "2.5", "100"] * 120
    lines = "".join(f'{{"question": "Which?", "answer": {number}}}\n' for number in typed)
    assert names(prepare(llama, dataset=write(tmp_path / "a.jsonl", lines))) == typed


@pytest.mark.parametrize(("encoding", "reply"), [("cp1252", "Café \u2013 5 €"), ("gbk", "你好亅乗")])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "question,answer\nWhich?,X\n"),
        ("a.jsonl", '{"question": "Which?", "answer": "X"}'),
        ("a.txt", "X"),
    ],
    ids=["csv", "json", "text"],
)
def test_another_encoding_is_refused_until_it_is_named(llama, tmp_path, name, content, encoding, reply):
    path = write(tmp_path / name, content.replace("X", reply).encode(encoding))
    with pytest.raises(UserError, match=f"{name}.* is not UTF-8 text.*--encoding {encoding}"):
        prepare(llama, dataset=path)
    marked = write(tmp_path / f"marked-{name}", content.replace("X", reply).encode("utf-8-sig"))
    assert names(prepare(llama, dataset=[path, marked], encoding=encoding)) == [reply] * 2


def test_an_encoding_that_is_unknown_or_hides_the_header(llama, tmp_path):
    path = write(tmp_path / "a.csv", "问题,回答\na,b\n".encode("gbk"))
    with pytest.raises(UserError, match="--encoding gbk"):
        prepare(llama, dataset=path, columns={"prompt": "问题", "completion": "回答"})
    for name in ("windows", "base64"):
        with pytest.raises(UserError, match=f"encoding: '{name}' is not known"):
            prepare(llama, dataset=path, encoding=name)


def test_a_wrapped_list_may_be_larger_than_a_row(tmp_path):
    rows = [{"question": f"{number}?", "answer": "x" * 120} for number in range(130_000)]
    path = write(tmp_path / "a.json", json.dumps({"version": 1.0, "data": rows, "source": {"name": "a"}}))
    assert path.stat().st_size > readers.MAX_ROW_CHARACTERS
    assert [row for _, row in readers.read_file(path, ColumnMapping().header_score)] == rows


def test_values_of_mixed_types_survive_parquet(llama, tmp_path):
    if not hasattr(datasets, "Json"):
        pytest.skip("this version of datasets has no JSON type")
    rows = [chat("Which?", "a"), chat("Which?", [{"type": "text", "text": "b"}])]
    features = datasets.Features({"messages": [{"role": datasets.Value("string"), "content": datasets.Json()}]})
    datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / "a.parquet")
    assert names(prepare(llama, dataset=tmp_path / "a.parquet")) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + "\n{oops}\n", r"a.jsonl row 3 \(line 4\): not valid JSON"),
        ("a.json", json.dumps(ROWS)[:-1], "ends before its closing"),
        ("a.json", '{"text": ' + "[" * 200 + "]" * 200 + "}", "line 1: nested deeper than the limit of 100"),
        ("a.json", "[" * 100_000, "nested deeper"),
        ("a.jsonl", '{"text": "' + "x" * 2**25, "line 1: the row is larger than the limit"),
        ("a.txt", "x" * 2**25, "line 1: the row is larger than the limit"),
        ("a.csv", CSV + "a,b,c,d\n", r"row 4 \(line 5\): 4 cells under 3"),
        ("a.csv", CSV + "a,b,\n", "field 'output' is missing"),
        ("a.csv", CSV + 'a,"b,c\nd,e,f\n', "line 5.*unexpected end of data"),
        ("a.csv", CSV.encode("cp1252"), "line 2: field 'instruction'.*UTF-8"),
        ("a.csv", "question,answer,answer\na,b,c\n", "two columns are named 'answer'"),
        ("a.csv", "Kind,Body\ntext,a\ntext,b\n", "keys are 'Kind', 'Body'"),
        ("a.jsonl.gz", FILES["zipped.jsonl.gz"][:-20], "a.jsonl.gz: cannot be read"),
        ("a.parquet", "text", "a.parquet: cannot be read"),
        ("a.xlsx", "text", "a.xlsx: cannot be read as a workbook"),
        ("a.jsonl.zst", FILES["zipped.jsonl.zst"][:-20], "a.jsonl.zst: cannot be read"),
        ("a.jsonl.zst", "text", "a.jsonl.zst: cannot be read"),
        ("a.arrow", "text", "a.arrow: cannot be read"),
        ("a.zip", "text", "cannot tell the format"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists of rows: 'train', 'test'"),
        ("a.json", json.dumps({"system": "Be brief.", "data": ROWS}), "'system' is outside the rows of 'data'"),
        ("a.json", json.dumps({"data": ROWS})[:-1], "ends before its closing"),
        ("a.json", "[]", "has no rows"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_file_is_named(llama, tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        prepare(llama, dataset=write(tmp_path / name, content))


@pytest.mark.parametrize("option", ["dataset", "chat_template"])
@pytest.mark.parametrize("path", ["x" * 300, "~no-such-user/a.json"], ids=["long", "home"])
def test_a_path_that_cannot_be_looked_up_is_named(llama, option, path):
    with pytest.raises(UserError, match=f"{option}: '{path}'"):
        prepare(llama, answers("a"), **{option: path})


def test_folders_globs_and_splits(llama, tmp_path):
    for name in ("all/b", "all/a", "all/gsm_test", "all/.hidden", "split/train-0", "split/train-1", "split/test"):
        write(tmp_path / f"{name}.jsonl", json.dumps(answers(name.partition("/")[2])))
    splits = {name: datasets.Dataset.from_list(answers(name)) for name in ("train", "dev")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "disk")
    expected = {
        "all": ["a", "b", "gsm_test"],
        "all/[ab].jsonl": ["a", "b"],
        "split": ["train-0", "train-1"],
        "split:test": ["test"],
        "disk": ["train"],
        "disk:dev": ["dev"],
    }
    assert {name: names(prepare(llama, dataset=tmp_path / name)) for name in expected} == expected
    assert names(prepare(llama, dataset=[tmp_path / "split", tmp_path / "all"], max_samples=1)) == ["train-0", "a"]
    with pytest.raises(UserError, match=r"no split 'test'. It has train, dev"):
        prepare(llama, dataset=tmp_path / "disk", dataset_split="test")
    with pytest.raises(UserError, match=r"Did you mean '.*a\.jsonl'"):
        prepare(llama, dataset=tmp_path / "all/a.json")


def test_a_hub_name_goes_to_load_dataset(llama, tmp_path, monkeypatch):
    """The hub is stood in for by a local repository, which `load_dataset` reads in the same way."""
    write(tmp_path / "repository/test.jsonl", json.dumps(answers("a", "b")))
    load = datasets.load_dataset

    def load_locally(name, config, **options):
        assert (name, config) == ("owner/name", "default")
        return load(str(tmp_path / "repository"), config, cache_dir=str(tmp_path / "cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    assert names(prepare(llama, dataset="owner/name:test[1:]", dataset_config="default")) == ["b"]
    with pytest.raises(UserError, match=r"could not be loaded from the hub.*train"):
        prepare(llama, dataset="owner/name", dataset_config="default")


def test_names_from_dataset_info(llama, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"q": "Add.", "x": "1 2", "a": "3", "b": "4", "system": "Not listed."}])
    write_rows(tmp_path / "b.jsonl", [{"log": [{"who": "me", "said": "Hi"}, {"who": "it", "said": "Yo"}]}])
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "me", "assistant_tag": "it"}
    registry = {
        "sums": {"file_name": "a.jsonl", "columns": {"prompt": "q", "query": "x", "response": "a"}},
        "logs": {"file_name": "b.jsonl", "formatting": "sharegpt", "columns": {"messages": "log"}, "tags": tags},
        "pairs": {"file_name": "a.jsonl", "ranking": True, "columns": {"prompt": "q", "chosen": "a", "rejected": "b"}},
        "pages": {"file_name": "a.jsonl", "columns": {"prompt": "q"}},
    }
    write(tmp_path / "dataset_info.json", json.dumps(registry))
    assert texts(prepare(llama, dataset=["sums", "logs", "pages"], dataset_dir=str(tmp_path))) == [
        "<|im_start|>user\nAdd.\n1 2<|im_end|>\n<|im_start|>assistant\n3<|im_end|>\n",
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYo<|im_end|>\n",
        "Add.<|im_end|>",
    ]
    assert names(prepare(llama, dataset="pairs", dataset_dir=str(tmp_path), objective="dpo")) == ["3", "4"]


@pytest.mark.parametrize(
    ("name", "rows", "options"),
    [
        ("alpaca_gpteacher_codegen.json", 4535, {}),
        ("alpaca_rasbt.json", 1100, {}),
        ("alpaca_zh.json", 1000, {}),
        ("c4_demo.jsonl", 300, {}),
        ("gsm8k_test.jsonl", 1319, {}),
        ("kto_en.json", 300, {"objective": "kto"}),
        ("openai_drone_training.jsonl", 103, {}),
        ("openai_toy_chat.jsonl", 5, {}),
        ("preference_rasbt.json", 1100, {"objective": "dpo"}),
        ("preference_sharegpt_dpo_en.json", 300, {"objective": "dpo"}),
        ("sharegpt_fastchat_dummy.json", 500, {}),
        ("sharegpt_glaive_toolcall_en.json", 300, {}),
        ("truthfulqa.csv", 790, {"columns": {"prompt": "Question", "completion": "Best Answer"}}),
        ("wiki_demo.txt", 30, {"text_unit": "line"}),
    ],
)
def test_public_files_lose_no_row(llama, shared_data, name, rows, options):
    assert prepare(llama, dataset=shared_data / name, **options).train.rows.tolist() == list(range(rows))


@pytest.mark.parametrize("pattern", ["", "**/*.jsonl"])
def test_a_run_inside_the_data_folder_does_not_become_data(llama, pattern, tmp_path):
    write_rows(tmp_path / "rows.jsonl", ROWS)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/.shardtune.json").write_text("{}")
    write_rows(tmp_path / "out/metrics.jsonl", [{"step": 1}])
    assert texts(prepare(llama, dataset=tmp_path / pattern)) == EXPECTED
