"""What cannot be loaded is named before any weight is."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.errors import UserError
from tests.support.models import tiny_model
from tests.support.quantized import edit_json, quantized_model

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def refusal(folder, opened=False, **options):
    with pytest.raises(UserError) as caught:
        source = ModelSource(Options(model=str(folder), **options))
        if opened:
            source.open()
    assert str(folder) in str(caught.value)
    return str(caught.value).replace(str(folder), "")


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({key: value.clone() for key, value in tensors.items() if value is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("family", "key"),
    [("starcoder2", "model.layers.1.mlp.act.scales"), ("bloom", "transformer.h.1.mlp.gelu_impl.scales")],
)
def test_awq_activation_scales_are_refused_unless_they_are_1(family, key, tmp_path):
    model, dense = quantized_model(tmp_path, "awq", family)
    edit_tensors(model, {key: torch.ones(160)})
    assert not ModelSource(Options(model=str(model))).open().unused
    edit_tensors(model, {key: torch.rand(160) + 0.5})
    message = refusal(model, opened=True)
    assert f"AWQ with activation scales ({key})" in message
    assert "16-bit checkpoint with --quantization nf4" in message
    assert ModelSource(Options(model=str(dense), quantization="nf4")).open().matrices


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "is_marlin_format": True}, "marlin"),
        ({"quant_method": "gptq", "bits": 5}, "5 bits"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "gemv"),
        ({"quant_method": "aqlm"}, "aqlm"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "rotations"),
        (
            {
                "quant_method": "compressed-tensors",
                "format": "marlin-24",
                "config_groups": {"a": {"weights": {"num_bits": 4}}},
            },
            "marlin-24",
        ),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        ({"quant_algo": "MIXED_PRECISION"}, "quantized_layers"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": ["a"]}, "not valid"),
        ({"quant_method": "auto-round", "bits": 4, "packing_format": "mlx"}, "mlx"),
        ({"quant_method": "auto-round", "bits": 4, "extra_config": {"a": {"data_type": "mx_fp"}}}, "mx_fp"),
    ],
)
def test_an_unsupported_layout_is_named(folder, settings, named):
    edit_json(folder / "config.json", quantization_config=settings)
    assert named in refusal(folder)


def test_options_that_contradict_the_checkpoint(folder):
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    edit_json(folder / "config.json", quantization_config=settings)
    assert "int8 contradicts" in refusal(folder, quantization="int8")
    assert "--tune full" in refusal(folder, tune="full")
    assert "--revision" in refusal(folder, revision="main")
    assert ModelSource(Options(model=str(folder), quantization="nf4")).is_quantized


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "unheard_of", "architectures": ["UnheardOf"]}, "unheard_of"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "own", "auto_map": {"AutoModelForCausalLM": "own.Model"}}, "--trust_remote_code"),
    ],
)
def test_a_config_that_cannot_be_built(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    assert named in refusal(folder)


def test_what_is_not_a_model(tmp_path):
    assert "no such folder" in refusal(tmp_path / "absent")
    assert "no config.json" in refusal(tmp_path)
    (tmp_path / "adapter_config.json").touch()
    assert "--adapter" in refusal(tmp_path)
    (tmp_path / "model.gguf").touch()
    assert "GGUF" in refusal(tmp_path)
    assert "GGUF" in refusal(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("tensor", "named"),
    [(None, "lack"), (torch.zeros(64, 112), "[64, 112]"), (torch.zeros(112, 64, dtype=torch.int8), "int8")],
)
def test_a_missing_or_misshapen_tensor(folder, tensor, named):
    edit_tensors(folder, {UP: tensor})
    message = refusal(folder, opened=True)
    assert UP in message
    assert named in message


@pytest.mark.parametrize("matrix", ["w1", "w2"])
def test_a_missing_expert(tmp_path, matrix):
    tiny_model(tmp_path, "mixtral", num_local_experts=3)
    edit_tensors(tmp_path, {f"model.layers.0.block_sparse_moe.experts.1.{matrix}.weight": None})
    assert "layers.0.mlp.experts" in refusal(tmp_path, opened=True)


def test_a_quantized_matrix_with_a_missing_or_misshapen_part(tmp_path):
    quantized, _ = quantized_model(tmp_path, "gptq")
    for scales in (torch.ones(3, 160), None):
        edit_tensors(quantized, {UP.replace("weight", "scales"): scales})
        assert "up_proj.scales" in refusal(quantized, opened=True)


def test_damaged_weight_files(folder):
    weights = folder / "model.safetensors"
    os.truncate(weights, weights.stat().st_size - 1)
    assert "incomplete" in refusal(folder, opened=True)
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(folder, opened=True)
    weights.unlink()
    assert "no model.safetensors" in refusal(folder, opened=True)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "second.safetensors"}}')
    assert "second.safetensors" in refusal(folder, opened=True)


def test_a_pickle_never_runs(folder):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / "model.safetensors").unlink()
    torch.save({"weight": MakesFolder()}, folder / "pytorch_model.bin")
    assert "never run" in refusal(folder, opened=True)
    assert not (folder / "ran").exists()
