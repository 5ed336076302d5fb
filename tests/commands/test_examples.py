"""Each example fits the hardware that its comment names. The shapes are those of the models' config.json."""

import json
from pathlib import Path

import pytest

from tests.support.commands import flags, run_cli

EXAMPLES = Path(__file__).parents[2] / "examples"


def shape(model_type, vocabulary, hidden, intermediate, layers, heads, kv_heads=8, **more):
    return more | {
        "model_type": model_type,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 16384,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }


LLAMA_8B = shape("llama", 128256, 4096, 14336, 32, 32)
LLAMA_70B = shape("llama", 128256, 8192, 28672, 80, 64)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
QWEN_72B = shape("qwen2", 152064, 8192, 29696, 80, 64, quantization_config=GPTQ)
MACHINES = {
    "8b-one-gpu.yaml": (LLAMA_8B, 1, "24GiB", "32GiB"),
    "70b-two-gpus.yaml": (LLAMA_70B, 2, "24GiB", "128GiB"),
    "gptq.yaml": (QWEN_72B, 2, "40GiB", "128GiB"),
    "full.yaml": (LLAMA_8B, 4, "80GiB", "256GiB"),
    "dpo.yaml": (LLAMA_8B, 1, "24GiB", "32GiB"),
}


def plan(folder, config, *arguments):
    (folder / "config.json").write_text(json.dumps(config))
    return json.loads(run_cli("plan", *arguments, "--json", env={"HF_HUB_OFFLINE": "1"}).stdout)


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.yaml")))
def test_example_fits(name, tmp_path):
    config, gpus, gpu_memory, host_memory = MACHINES[name]
    machine = flags(model=tmp_path, gpus=gpus, gpu_memory=gpu_memory, host_memory=host_memory)
    assert plan(tmp_path, config, EXAMPLES / name, *machine)["fits"]


def test_the_sbatch_example_fits_what_it_asks_for(tmp_path):
    lines = (EXAMPLES / "train.sbatch").read_text().splitlines()
    asked = dict(line.removeprefix("#SBATCH --").split("=") for line in lines if line[:7] == "#SBATCH" and "=" in line)
    machine = flags(nodes=asked["nodes"], gpus=asked["gpus-per-node"], host_memory=asked["mem"] + "iB")
    run = EXAMPLES / "70b-two-gpus.yaml"
    assert plan(tmp_path, LLAMA_70B, run, *machine, *flags(model=tmp_path, gpu_memory="24GiB"))["fits"]


def test_llama_recipes_counts_the_reported_parameters_of_code_llama(tmp_path):
    line = "--from llama-recipes --use_peft --peft_method lora --use_fp16 --enable_fsdp --gpus 4 --gpu_memory 16GiB"
    config = shape("llama", 32016, 4096, 11008, 32, 32, 32)
    result = plan(tmp_path, config, *line.split(), "--model_name", tmp_path, "--host_memory", "64GiB")
    assert (result["trainable_parameters"], result["fits"]) == (4_194_304, True)
