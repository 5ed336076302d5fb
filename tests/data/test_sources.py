"""What a folder, a glob or a name stands for."""

import json
from collections import Counter

import datasets
import pytest

from shardtune.config.options import Options
from shardtune.data.sources import find_source, with_absolute_data
from shardtune.errors import UserError
from tests.support.commands import train
from tests.support.models import token_rows, write_rows


def make(folder, *names):
    """Files whose one row holds their name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}) if name.endswith(".jsonl") else name)


def read(name, **options):
    return [row["text"] for _, row in find_source(str(name), Options(**options)).rows()]


def test_each_file_of_a_folder_is_read_or_named(tmp_path, capsys):
    make(tmp_path, "data/a.jsonl", "data/b.md", "data/README.md", "data/make.py", "elsewhere/c.txt")
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert read(tmp_path / "data") == ["data/a.jsonl", "data/b.md", "elsewhere/c.txt"]
    assert "left out, as not data: README.md, make.py" in capsys.readouterr().err

    make(tmp_path, "data/more.zip", "data/more/d.pdf")
    (tmp_path / "data/gone.jsonl").symlink_to(tmp_path / "nowhere")
    with pytest.raises(UserError, match=r"cannot be read as data: gone\.jsonl, more/d\.pdf, more\.zip\. Move them out"):
        read(tmp_path / "data")


def test_a_documents_title_marks_no_split(tmp_path):
    stories = ["stories/harbour.txt", "stories/night-train.txt", "stories/test-of-time.md"]
    make(tmp_path, *stories, "wiki/wiki.train.txt", "wiki/wiki.test.txt", "plain/train.txt", "plain/test-1.md")
    assert read(tmp_path / "stories") == stories
    assert read(tmp_path / "wiki") + read(tmp_path / "plain") == ["wiki/wiki.train.txt", "plain/train.txt"]


@pytest.mark.parametrize("pattern", ["", "**/*.json*"])
def test_what_a_run_leaves_in_the_data_folder_is_not_data(tmp_path, pattern):
    listed = ["metrics.jsonl", "base_model.json", "model_card.md", "adapter_model.safetensors"]
    folders = ["checkpoint-2", "checkpoint-4.damaged", "replaced-2", "wandb", "tensorboard", "merged"]
    make(tmp_path, "a.jsonl", "more/b.jsonl", *listed, *(f"{name}/config.json" for name in folders))
    make(tmp_path, "merged/model.safetensors")
    (tmp_path / ".shardtune.json").write_text(json.dumps({"files": listed}))
    assert read(tmp_path / pattern) == ["a.jsonl", "more/b.jsonl"]


def test_a_run_in_its_data_folder_is_the_same_run_again(llama, tmp_path):
    write_rows(tmp_path / "rows.jsonl", token_rows(4))
    first = train(tmp_path, model=llama, dataset=tmp_path, max_steps=2, save_steps=1)
    assert find_source(str(tmp_path), Options()).files == [tmp_path / "rows.jsonl"]
    assert train(tmp_path, model=llama, dataset=tmp_path, max_steps=2, save_steps=1) == first


@pytest.mark.parametrize("dataset_dir", [False, True])
def test_names_mean_the_same_from_another_folder(tmp_path, monkeypatch, dataset_dir):
    here, there = tmp_path / "here [1]", tmp_path / "there"
    make(here, "a.jsonl", "parts/b.jsonl", "parts/c.jsonl", "splits/train.jsonl", "splits/test.jsonl", "data/d.jsonl")
    (here / "data/dataset_info.json").write_text(json.dumps({"listed": {"file_name": "d.jsonl"}}))
    there.mkdir()
    monkeypatch.chdir(here)
    names = ["a.jsonl", "a.jsonl:train", "parts/*.jsonl", "splits:test", "listed", *["d.jsonl"] * dataset_dir]
    remote = ["owner/name:test", "hf://datasets/owner/name/*.jsonl"]
    given = {"dataset_dir": str(here / "data")} if dataset_dir else {}
    expected = [read(name, **given) for name in names]

    options = with_absolute_data(Options(dataset=names, eval_dataset=remote, **given))
    monkeypatch.chdir(there)
    assert [read(name, dataset_dir=options.dataset_dir) for name in options.dataset] == expected
    assert options.eval_dataset == remote
    assert with_absolute_data(options) == options


def test_num_samples_is_a_random_sample_that_repeats_if_it_must(tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"text": str(number)} for number in range(50)])
    sizes = {"few": 10, "many": 120, "none": 0}
    registry = {name: {"file_name": "a.jsonl", "num_samples": size} for name, size in sizes.items()}
    (tmp_path / "dataset_info.json").write_text(json.dumps(registry))
    where = {"dataset_dir": str(tmp_path)}
    few, many = read("few", **where), Counter(read("many", **where))
    assert len(set(few)) == 10 and max(map(int, few)) >= 10
    assert read("few", max_samples=3, **where) == few[:3]
    assert read("few", seed=1, **where) != few
    assert find_source("few", Options(seed=1, **where)).identity() != find_source("few", Options(**where)).identity()
    assert (len(many), many.total()) == (50, 120)
    with pytest.raises(UserError, match="num_samples 0"):
        read("none", **where)


def test_files_of_a_hub_data_set(tmp_path, monkeypatch):
    """The hub is stood in for by a local repository, which `load_dataset` reads in the same way."""
    make(tmp_path / "repository", "a.jsonl", "parts/b.jsonl", "parts/c.jsonl")
    load = datasets.load_dataset

    def load_locally(name, config, revision, **options):
        assert (name, revision) == ("owner/name", "v1")
        return load(str(tmp_path / "repository"), config, cache_dir=str(tmp_path / "cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    assert read("hf://datasets/owner/name@v1/parts/*.jsonl") == ["parts/b.jsonl", "parts/c.jsonl"]
    assert read("hf://datasets/owner/name@v1/parts/*.jsonl:train[:50%]") == ["parts/b.jsonl"]
