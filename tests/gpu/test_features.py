"""A step of each feature on the GPUs, against the same step on a CPU, which the other tests hold to its oracle.

A new feature gets a case here, or a test of its own with the `gpu` mark.
"""

from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.commands import PATCH, flags, run_cli, run_ranks, train
from tests.support.devices import NEEDS_GPU
from tests.support.families import tiny_family
from tests.support.first_step import ROWS, assert_same_step, first_steps
from tests.support.interruptions import largest_difference
from tests.support.models import write_rows
from tests.support.quantized import quantized_model
from tests.support.runs import peft_run

pytestmark = [pytest.mark.gpu, NEEDS_GPU]

PAIRS = [
    {f"{side}_{name}": ids for side, row in (("chosen", good), ("rejected", bad)) for name, ids in row.items()}
    for good, bad in zip(ROWS, ROWS[::-1], strict=True)
]
FAMILIES = ("gemma2", "gemma3_text", "gpt_oss", "qwen3_moe", "deepseek_v3", "llama4_text", "gpt2", "falcon", "mamba2")
FAMILIES += ("qwen3_5_text", "nemotron_h", "lfm2")
# With the library that writes each, which a GPU machine may lack.
WRITERS = {"bnb-nf4-nested": "bitsandbytes", "bnb-int8": "bitsandbytes", "mxfp4": "transformers"}
WRITERS |= {"gptq-act-order": "auto_round", "awq": "auto_round", "fp8": "compressed_tensors"}
WRITERS |= {"nvfp4": "compressed_tensors"}
FORMATS = [name for name, writer in WRITERS.items() if find_spec(writer)]
OPTIONS = {
    "nf4": {"quantization": "nf4"},
    "int8": {"quantization": "int8"},
    "dora": {"quantization": "nf4", "use_dora": True},
    "added tokens": {"added_tokens": ["<a>"], "lora_target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "modules to save": {"lora_modules_to_save": ["lm_head"]},
    "full": {"tune": "full"},
    "offloaded": {"placement": {"offload_layers": 2, "offload_vocabulary": True, "shard_adapters": True}},
    "dpo": {"objective": "dpo", "rows": PAIRS},
    "orpo": {"objective": "orpo", "rows": PAIRS},
    "kto": {"objective": "kto", "rows": [row | {"label": bool(index % 2)} for index, row in enumerate(ROWS)]},
}


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.two_gpus)], ids=["one GPU", "two GPUs"])
def steps(request, llama, tmp_path_factory):
    """By name, a case's step on the GPUs and on the CPU. One process does them all, since its start takes longest."""
    cases = {name: {"model": llama} | options for name, options in OPTIONS.items()}
    cases |= {name: {"model": tiny_family(tmp_path_factory.mktemp(name), name)} for name in FAMILIES}
    cases |= {name: {"model": quantized_model(tmp_path_factory.mktemp(name), name)[0]} for name in FORMATS}
    on_gpus = run_ranks(request.param, first_steps, list(cases.values()))[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        (on_cpu,) = run_ranks(1, first_steps, list(cases.values()))
    return dict(zip(cases, zip(on_gpus, on_cpu, strict=True), strict=True))


@pytest.mark.parametrize("name", [*OPTIONS, *FAMILIES, *FORMATS])
def test_a_step_equals_the_cpus(steps, name):
    on_gpus, on_cpu = steps[name]
    assert "error" not in on_cpu, on_cpu["error"]
    assert_same_step(on_gpus, on_cpu)


@pytest.mark.hub
@pytest.mark.two_gpus
def test_the_readmes_first_command_has_the_cpus_losses(tmp_path):
    demo = Path(__file__).parents[2] / "examples/demo.jsonl"
    options = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "dataset": demo, "quantization": "nf4", "nproc": 2}
    on_gpus = train(tmp_path / "gpus", env={"STAND_IN_MIB": "8000"}, **options, max_steps=3)
    on_cpu = train(tmp_path / "cpu", env={"CUDA_VISIBLE_DEVICES": ""}, **options, max_steps=3)
    assert largest_difference(on_gpus, on_cpu, "loss") < 1e-3


def test_chat_gives_the_cpus_reply(llama, tmp_path):
    command = ["chat", peft_run(llama, tmp_path, {"quantization": "nf4"}), "--prompt", "Hello", "--max_new_tokens", 6]
    assert run_cli(*command).stdout == run_cli(*command, env={"CUDA_VISIBLE_DEVICES": ""}).stdout


PRINTS_MEMORY_AT_EACH_PLAN = """
import gc
from shardtune.plan import choose
measure = choose.measure_machine
# The planner traces one that holds no memory.
held = lambda: sum(type(thing).__name__ == "PackedModel" and thing.device.type != "meta" for thing in gc.get_objects())
choose.measure_machine = lambda *args: (print("models held:", held()), measure(*args))[1]
"""


def test_an_exports_check_frees_the_first_model_before_it_plans_the_second(llama, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    run = peft_run(llama, tmp_path / "run", {"dataset": [str(rows)]})
    arguments = flags(to=tmp_path / "merged", nproc=1)
    lines = run_cli("export", run, *arguments, "--check", env={PATCH: PRINTS_MEMORY_AT_EACH_PLAN}).stdout.splitlines()
    assert lines.count("models held: 0") == 2
    trained, exported = (float(line.split()[2]) for line in lines if " loss: " in line)
    assert exported == pytest.approx(trained, abs=1e-3)
