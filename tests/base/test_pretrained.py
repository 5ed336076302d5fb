"""Reading and writing checkpoints, against what Transformers loads from the same folder."""

import json
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from shardtune.base.source import ModelSource
from shardtune.base.weight_files import open_tensors
from shardtune.config.options import Options
from shardtune.export.safetensors_stream import SafetensorsStream
from shardtune.export.writer import row_ranges, save_full_model
from tests.support.models import TINY, randomize, tiny_model
from tests.support.quantized import FORMATS, edit_json, quantized_model, qwen1_model

EXPERTS = {"num_local_experts": 3, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {},
    "gpt_neox": {},
    "gemma2": {},
    "mixtral": EXPERTS,
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "gpt_oss": EXPERTS,
    "granitemoe": EXPERTS,
}


def source_of(folder, **options):
    return ModelSource(Options(model=str(folder), **options))


def assert_reads_like(source, model):
    checkpoint, expected = source.open(), model.state_dict()
    for name in checkpoint.skeleton.state_dict():
        assert torch.equal(checkpoint.tensor(name), expected[name]), name
        assert expected[name].ndim == 0 or torch.equal(checkpoint.tensor_rows(name, 1, 3), expected[name][1:3]), name
    for name, matrix in checkpoint.matrices.items():
        weight = (expected[name].mT if matrix.transposed else expected[name]).reshape(matrix.rows, matrix.columns)
        order, rows = checkpoint.order(matrix), matrix.rows // max(matrix.experts, 1)
        found = checkpoint.matrix_rows(matrix, 1, matrix.rows)
        if matrix.experts and order is not None:
            weight = weight.gather(1, order.repeat_interleave(rows, dim=0))
        torch.testing.assert_close(found.decode(), weight[1:].float(), rtol=3e-7, atol=0)
    for name, buffer in source.skeleton().named_buffers():
        assert name in expected or torch.equal(buffer, model.get_buffer(name)), name


def assert_saves_like(source, model, folder, auto_class=AutoModelForCausalLM):
    with torch.no_grad():
        trained = {name: model.get_parameter(name).add_(1) for name, _ in source.skeleton().named_parameters()}
    save_full_model(source, iter(trained.items()), folder)
    saved, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_read_and_written_under_its_published_keys(family, tmp_path):
    folder = tiny_model(tmp_path / "base", family, **FAMILIES[family])
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert_reads_like(source_of(folder), model)
    assert_saves_like(source_of(folder), model, tmp_path / "saved")
    assert load_file(tmp_path / "saved/model.safetensors").keys() == load_file(folder / "model.safetensors").keys()


@pytest.mark.parametrize(("family", "text"), [("gemma3", "gemma3_text"), ("llava", "llama")])
def test_a_multimodal_checkpoint_gives_its_text_model_and_keeps_its_tower(family, text, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 32, "patch_size": 2}
    config = AutoConfig.for_model(family, text_config=TINY | {"model_type": text}, vision_config=vision)
    randomize(AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path / "base")
    model, source = AutoModelForImageTextToText.from_pretrained(tmp_path / "base"), source_of(tmp_path / "base")
    assert all("language_model" in name or "lm_head" in name for name in source.skeleton().state_dict())
    assert_reads_like(source, model)
    assert_saves_like(source, model, tmp_path / "saved", AutoModelForImageTextToText)


@pytest.mark.parametrize(
    ("format", "family"),
    [("gptq-act-order", "mixtral"), ("bnb-nf4", "qwen3_moe"), ("fp8", "qwen3_moe"), ("mxfp4", "gpt_oss")],
)
def test_quantized_experts_are_stacked(format, family, tmp_path):
    quantized, dense = quantized_model(tmp_path, format, family, **EXPERTS)
    assert_reads_like(source_of(quantized), AutoModelForCausalLM.from_pretrained(dense))


@pytest.mark.parametrize("format", FORMATS)
def test_the_config_alone_tells_the_size_of_each_matrix(format, tmp_path):
    source = source_of(quantized_model(tmp_path, format, dtype=torch.float16, num_hidden_layers=1)[0])
    for matrix in source.open().matrices.values():
        if matrix.experts or (matrix.is_quantizable and format != "mxfp4"):
            expected, found = source.expected_format(matrix), source.open().format(matrix)
            assert expected.bits == found.bits
            assert expected.row_bytes == pytest.approx(found.row_bytes, rel=0.15)


@pytest.mark.parametrize("format", [None, "gptq-act-order"])
def test_first_generation_qwen_is_read_as_qwen2(format, tmp_path):
    qwen1, qwen2 = qwen1_model(tmp_path, format)
    assert_reads_like(source_of(qwen1), AutoModelForCausalLM.from_pretrained(qwen2))


def test_gptq_settings_and_weights_under_autogptqs_file_names(tmp_path):
    quantized, dense = quantized_model(tmp_path, "gptq")
    settings = json.loads((quantized / "config.json").read_text())["quantization_config"]
    (quantized / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": settings["group_size"]}))
    shutil.copy(dense / "config.json", quantized)
    (quantized / "model.safetensors").rename(quantized / "gptq_model-4bit-32g.safetensors")
    assert_reads_like(source_of(quantized), AutoModelForCausalLM.from_pretrained(dense))


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_model_bin_without_the_base_models_prefix(zipped, tmp_path):
    folder = tiny_model(tmp_path, "gpt2")
    model = AutoModelForCausalLM.from_pretrained(folder)
    # Old files also hold views: this one is stored transposed, in the middle of a larger storage.
    state = dict(model.transformer.state_dict())
    state["wpe.weight"] = state["wpe.weight"].T.repeat(2, 1).contiguous()[64:].T
    torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (folder / "model.safetensors").unlink()
    assert_reads_like(source_of(folder), model)


def test_a_sharded_checkpoint_of_mixed_and_odd_sized_tensors(tmp_path):
    tensors = {
        f"tensor{index}": torch.randn(index, 7).to(dtype)
        for index, dtype in enumerate([torch.int8, torch.half, torch.float] * 9)
    }
    stream = SafetensorsStream(tmp_path, shard_bytes=2000)
    for key, tensor in tensors.items():
        stream.add_pieces(key, tensor.shape, tensor.dtype, tensor.split(2))
    stream.close()
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) > 2
    for key, tensor in tensors.items():
        assert torch.equal(load_file(tmp_path / files[key])[key], tensor)
        assert torch.equal(open_tensors(tmp_path / files[key])[key][1:, 2:5].read(), tensor[1:, 2:5])


def test_what_was_read_does_not_stay_in_memory(tmp_path):
    save_file({"weight": torch.ones(2**15, 2**12, dtype=torch.bfloat16)}, tmp_path / "model.safetensors")
    tensor, before = open_tensors(tmp_path / "model.safetensors")["weight"], psutil.Process().memory_info().rss
    assert all(tensor[start:stop].read()[-1, -1] == 1 for start, stop in row_ranges(*tensor.shape))
    assert psutil.Process().memory_info().rss - before < 2**26


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_repositorys_own_code_runs_when_asked(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(llama, tmp_path / "own")
    (folder / "own.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes)
    source = source_of(folder, trust_remote_code=True)
    assert type(source.skeleton()).__name__ == "OwnModel"
    assert all(parameter.is_meta for parameter in source.skeleton().parameters())
    assert_reads_like(source, AutoModelForCausalLM.from_pretrained(llama))


def test_trusting_the_code_of_a_known_family_says_once_why_it_does_not_run(llama, tmp_path, capsys):
    folder = shutil.copytree(llama, tmp_path / "own")
    (folder / "own.py").write_text(REMOTE_CODE)
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "own.OwnModel"})
    source_of(folder)
    assert "trust_remote_code" not in capsys.readouterr().err
    for _ in range(2):
        assert type(source_of(folder, trust_remote_code=True).skeleton()).__name__ == "LlamaForCausalLM"
    assert capsys.readouterr().err.count("its model_type llama is built into Transformers") == 1


@pytest.mark.hub
def test_a_hub_model_is_pinned_to_its_commit():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    source = source_of(name)
    assert len(source.revision) == 40
    assert_reads_like(source, AutoModelForCausalLM.from_pretrained(name, revision=source.revision))


def test_every_shared_config_builds(shared_data):
    billions = {"Llama-3.1-8B": 8.03, "Qwen3-30B-A3B": 30.53, "Qwen-72B-Chat-Int4": 72.29}
    for name, expected in billions.items():
        skeleton = source_of(shared_data / "configs" / name).skeleton()
        assert skeleton.num_parameters() / 1e9 == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(("family", "bits"), [("llama", 8), ("gpt2", 4), ("mixtral", 4)])
def test_a_bitsandbytes_checkpoint_that_transformers_saved(family, bits, tmp_path):
    folder = tiny_model(tmp_path / "dense", family, **FAMILIES[family] | {"intermediate_size": 128})
    settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map="cpu").save_pretrained(
        tmp_path
    )
    source, dense = source_of(tmp_path), source_of(folder, quantization="nf4" if bits == 4 else "int8")
    for matrix in source.open().matrices.values():
        assert source.open().format(matrix).bits == source.expected_format(matrix).bits, matrix.name
        if source.open().format(matrix).bits:
            found, expected = (each.open().matrix_rows(matrix, 0, matrix.rows).decode() for each in (source, dense))
            # LLM.int8 rounds its weights to fp16 first.
            torch.testing.assert_close(found, expected, rtol=0, atol=5e-3 if bits == 8 else 0)
