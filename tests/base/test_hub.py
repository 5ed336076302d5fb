"""Hub models, from a hub of our own: what is known before the download, and what a failure says."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from shardtune.base.matrices import find_matrices
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.errors import UserError
from tests.support.formats.mock_hub import NAME, mock_hub
from tests.support.models import tiny_model
from tests.support.quantized import edit_json, quantized_model

INDEX, SHARDS = "model.safetensors.index.json", ["first.safetensors", "second.safetensors"]


def cut_into_shards(folder, without=None):
    tensors = load_file(folder / "model.safetensors")
    files = {key: SHARDS[index % 2] for index, key in enumerate(tensors) if key != without}
    for shard in SHARDS:
        save_file({key: tensors[key] for key in files if files[key] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    return folder


def planned_formats(source):
    return [source.planned_format(matrix) for matrix in find_matrices(source.skeleton()).values()]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "dense", tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.mark.parametrize("format", ["bnb-nf4-nested", "gptq-act-order", "ct-int4"])
def test_the_headers_tell_each_format_without_a_download(format, hub, tmp_path):
    hub.folder = cut_into_shards(quantized_model(tmp_path, format, num_hidden_layers=6)[0])
    source = ModelSource(Options(model=NAME))
    planned = planned_formats(source)
    assert source.preview() is not None
    assert not list(source.files.folder.glob("*.safetensors"))
    # At most two tensors describe each of a layer's seven matrices, and one layer stands for all.
    assert sum(name in SHARDS for name in hub.requests) <= len(SHARDS) + 2 * 7
    assert planned == [source.open().format(matrix) for matrix in source.open().matrices.values()]


def test_ranks_plan_alike_if_only_some_got_the_headers(hub, tmp_path):
    hub.folder = quantized_model(tmp_path, "gptq")[0]
    edit_json(hub.folder / "config.json", tie_word_embeddings=True)
    sources = [ModelSource(Options(model=NAME)) for _ in range(2)]
    assert sources[0].preview()
    hub.faults["model.safetensors"] = 429
    assert planned_formats(sources[0]) != planned_formats(sources[1])
    for source in sources:
        source.agree_on_preview(lambda _: [(True, False), (False, True)])
    assert planned_formats(sources[0]) == planned_formats(sources[1])
    assert not any(source.config.tie_word_embeddings for source in sources)


def test_a_missing_tensor_is_refused_before_the_download(hub):
    cut_into_shards(tiny_model(hub.folder), without="model.norm.weight")
    source = ModelSource(Options(model=NAME))
    with pytest.raises(UserError, match=r"lack the tensor model\.norm\.weight"):
        planned_formats(source)
    assert not list(source.files.folder.glob("*.safetensors"))


@pytest.mark.parametrize("fault", [None, "no ranges", 503])
def test_a_head_of_its_own_is_untied_as_in_transformers(fault, hub):
    edit_json(tiny_model(hub.folder) / "config.json", tie_word_embeddings=True)
    hub.faults["model.safetensors"] = fault
    source = ModelSource(Options(model=NAME))
    skeleton = source.skeleton()
    # Without the headers, the config is all there is to plan with.
    assert (skeleton.lm_head.weight is skeleton.model.embed_tokens.weight) == bool(fault)
    assert len(planned_formats(source)) == 15
    hub.faults.clear()
    assert torch.equal(
        source.open().tensor("lm_head.weight"), AutoModelForCausalLM.from_pretrained(hub.folder).lm_head.weight
    )
    skeleton = source.skeleton()
    assert skeleton.lm_head.weight is not skeleton.model.embed_tokens.weight
    assert source.plain_config["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    ("filename", "fault", "cause"),
    [
        ("config.json", 403, "HTTP 403. Access is forbidden"),
        ("config.json", 429, "HTTP 429. Its rate limit"),
        (INDEX, 503, "HTTP 503. The fault is the hub's"),
        (INDEX, "drops", "kept breaking off"),
        (SHARDS[1], 403, "HTTP 403"),
        (SHARDS[1], 429, "HTTP 429"),
        (SHARDS[1], "drops", "kept breaking off"),
    ],
)
def test_a_failure_names_its_file_and_cause(filename, fault, cause, hub):
    cut_into_shards(tiny_model(hub.folder))
    hub.faults[filename] = fault
    with pytest.raises(UserError, match=f"{re.escape(filename)} .*{cause}"):
        ModelSource(Options(model=NAME)).download()
    hub.faults.clear()
    assert ModelSource(Options(model=NAME)).open().matrices


def test_a_cached_model_loads_while_the_hub_fails(hub):
    tiny_model(hub.folder)
    ModelSource(Options(model=NAME)).open()
    hub.faults.update(dict.fromkeys(["config.json", "generation_config.json", "model.safetensors"], 503))
    assert (ModelSource(Options(model=NAME)).download() / "model.safetensors").is_file()
