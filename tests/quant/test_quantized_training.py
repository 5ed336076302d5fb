"""Every format trains, and merges, as the dense model with the same values."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import shardtune
from shardtune.adapters.peft_files import read_adapter
from shardtune.base.source import ModelSource
from shardtune.commands.export import export_run
from shardtune.config.export_options import ExportOptions
from shardtune.config.options import Options
from shardtune.parallel.mesh import local
from tests.support.commands import run_ranks, train
from tests.support.models import token_rows, write_rows
from tests.support.quantized import FORMATS, quantized_model, qwen1_model
from tests.support.reference import assert_same_steps, load_base, load_peft, mean_loss, reference_run, write_adapter

ROWS = token_rows(8, longest=20)
STEPS = {"batch_size": 4, "max_steps": 2, "learning_rate": 1e-2, "warmup_steps": 0}
CASES = [(format, None) for format in FORMATS] + [("gptq-act-order", "mixtral")]


def exported_loss(run):
    export_run(run, ExportOptions(to=str(run / "merged")))
    return mean_loss(AutoModelForCausalLM.from_pretrained(run / "merged"), ROWS).item()


@pytest.mark.parametrize(("format", "family"), CASES)
def test_a_quantized_base_trains_and_merges_like_its_dense_twin(format, family, tmp_path):
    base, dense = quantized_model(tmp_path, format, family, num_hidden_layers=1)
    experts = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    adapter = write_adapter(dense, tmp_path / "adapter", **experts if family or format == "mxfp4" else {})
    reference = load_peft(dense, adapter)
    expected = reference_run(reference, ROWS, **STEPS)
    options = {"model": base, "adapter": adapter, "dataset": write_rows(tmp_path / "rows.jsonl", ROWS), **STEPS}
    for ranks in (1, 3):
        assert_same_steps(train(tmp_path / f"run{ranks}", nproc=ranks, layout="shard", **options), expected)
    assert exported_loss(tmp_path / "run3") == pytest.approx(mean_loss(reference, ROWS).item(), abs=1e-4)


@pytest.mark.parametrize("quantization", ["nf4", "fp4", "int8"])
def test_a_base_quantized_while_loading_merges_to_the_trained_loss(quantization, llama, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    options = {"model": llama, "dataset": data, "eval_dataset": data, "quantization": quantization, **STEPS}
    metrics = train(tmp_path / "run", **options)
    assert exported_loss(tmp_path / "run") == pytest.approx(metrics[-1]["eval_loss"], abs=1e-4)


class FusedQwen(torch.nn.Module):
    """A Qwen2 whose attention reads q, k and v from one `c_attn`, with first-generation Qwen's module names."""

    def __init__(self, model):
        super().__init__()
        self.run = [model]
        self.transformer = torch.nn.Module()
        self.transformer.h = torch.nn.ModuleList(self.block(layer) for layer in model.model.layers)

    @staticmethod
    def block(layer):
        attention, mlp = layer.self_attn, layer.mlp
        thirds = [attention.q_proj, attention.k_proj, attention.v_proj]
        fused = torch.nn.Linear(64, 192)
        fused.load_state_dict(
            {name: torch.cat([getattr(third, name) for third in thirds]) for name in ("weight", "bias")}
        )
        attn = torch.nn.ModuleDict({"c_attn": fused, "c_proj": attention.o_proj})
        feed = torch.nn.ModuleDict({"w1": mlp.up_proj, "w2": mlp.gate_proj, "c_proj": mlp.down_proj})
        routes = {
            (attention, "q_proj"): lambda x: attn["c_attn"](x)[..., :64],
            (attention, "k_proj"): lambda x: attn["c_attn"](x)[..., 64:128],
            (attention, "v_proj"): lambda x: attn["c_attn"](x)[..., 128:],
            (attention, "o_proj"): lambda x: attn["c_proj"](x),
            (mlp, "up_proj"): lambda x: feed["w1"](x),
            (mlp, "gate_proj"): lambda x: feed["w2"](x),
            (mlp, "down_proj"): lambda x: feed["c_proj"](x),
        }
        for (parent, name), route in routes.items():
            delattr(parent, name)
            setattr(parent, name, route)
        return torch.nn.ModuleDict({"attn": attn, "mlp": feed})

    def forward(self, **inputs):
        return self.run[0](**inputs)


@pytest.mark.parametrize(
    ("format", "options", "targets"),
    [
        ("gptq", {"lora_target_modules": "q_proj,v_proj"}, ["c_attn"]),
        (None, {"use_rslora": True}, ["c_attn", "c_proj", "w1", "w2"]),
        (None, {"lora_target_modules": "v_proj,mlp.c_proj", "use_dora": True}, ["c_attn", "mlp.c_proj"]),
    ],
)
def test_first_generation_qwens_adapter_has_the_original_names(format, options, targets, tmp_path):
    qwen1, qwen2 = qwen1_model(tmp_path, format)
    run, data = tmp_path / "run", write_rows(tmp_path / "rows.jsonl", ROWS)
    trained_loss = train(run, model=qwen1, dataset=data, eval_dataset=data, **STEPS, **options)[-1]["eval_loss"]
    assert sorted(json.loads((run / "adapter_config.json").read_text())["target_modules"]) == targets
    config = LoraConfig.from_pretrained(run)
    config.task_type = None
    model = get_peft_model(FusedQwen(load_base(qwen2)), config)
    assert not set_peft_model_state_dict(model, load_file(run / "adapter_model.safetensors")).unexpected_keys
    assert mean_loss(model, ROWS).item() == pytest.approx(trained_loss, abs=1e-4)
    assert exported_loss(run) == pytest.approx(trained_loss, abs=1e-4)
    _, config = read_adapter(run, ModelSource(Options(model=str(qwen1))))
    assert not config["rank_pattern"]
    assert not config["alpha_pattern"]


def frozen_bytes_of_this_rank(folders):
    models = (shardtune.load(folder, layout="shard", precision="fp32") for folder in folders)
    return [sum(local(value).nbytes for value in model.parameters() if not value.requires_grad) for model in models]


def test_a_rank_holds_its_share_of_the_stored_size(tmp_path):
    sizes = {"hidden_size": 192, "intermediate_size": 384, "head_dim": 48, "num_hidden_layers": 1}
    folders = [quantized_model(tmp_path / format, format, **sizes)[0] for format in FORMATS]
    held = zip(*run_ranks(3, frozen_bytes_of_this_rank, folders), strict=True)
    for format, folder, ranks in zip(FORMATS, folders, held, strict=True):
        stored = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
        assert max(ranks) == pytest.approx(stored / 3, rel=0.15), format
