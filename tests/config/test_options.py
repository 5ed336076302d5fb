import random
import shlex
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from shardtune.config.help import describe_in_markdown
from shardtune.config.options import RUN_GROUPS, Options
from shardtune.config.run_file import read_run_file, write_run_file
from shardtune.errors import UserError
from tests.support.commands import run_cli

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--lora-r 4 --learning_rate=3e-4", {"lora_r": 4, "learning_rate": 3e-4}),
        ("--use_dora --shuffle false --offload", {"use_dora": True, "shuffle": False, "offload": True}),
        ("--recompute auto --compile False", {"recompute": "auto", "compile": False}),
        ("--dataset a,b c --dataset d", {"dataset": ["a", "b", "c", "d"]}),
        ("--seed 1 --seed 2", {"seed": 2}),
        ("--gpu_memory 24GiB --host_memory 64GB", {"gpu_memory": 24 * 2**30, "host_memory": 64 * 10**9}),
        ("--columns 'prompt=Q,completion=Best Answer'", {"columns": {"prompt": "Q", "completion": "Best Answer"}}),
        ("--lr_scheduler_kwargs min_lr=1e-5,num_cycles=2", {"lr_scheduler_kwargs": {"min_lr": 1e-5, "num_cycles": 2}}),
        ("""--lr_scheduler_kwargs '{"decay_type": "linear"}'""", {"lr_scheduler_kwargs": {"decay_type": "linear"}}),
        ("--system_prompt=--a,b", {"system_prompt": "--a,b"}),
        ("--added_tokens '[PAD]'", {"added_tokens": ["[PAD]"]}),
        ("--added_tokens '[PAD],[CLS]' '[1]' '{,}' ,", {"added_tokens": ["[PAD]", "[CLS]", "[1]", "{", "}", ","]}),
        ("--added_tokens '[[PAD], <a>]'", {"added_tokens": ["[PAD]", "<a>"]}),
        ("""--added_tokens '["a,b", " c", "\\n", "[PAD]"]'""", {"added_tokens": ["a,b", " c", "\n", "[PAD]"]}),
        ("--lora_target_modules [q_proj] [a,b]", {"lora_target_modules": ["q_proj", "a", "b"]}),
        (r"--lora_target_modules '.*\.\d{1,2}\..*,b'", {"lora_target_modules": [r".*\.\d{1,2}\..*", "b"]}),
        (r"""--lora_target_modules '["\d+"]'""", {"lora_target_modules": [r"\d+"]}),
        ("--dataset '[ab]*.json[l]' hub/a:train[:9],b", {"dataset": ["[ab]*.json[l]", "hub/a:train[:9]", "b"]}),
        ("--columns 'prompt=[{a}, {b}],completion=[c]'", {"columns": {"prompt": "[{a}, {b}]", "completion": "[c]"}}),
        ("--tune full", {"learning_rate": 2e-5, "batch_size": 8}),
        ("--objective dpo --batch_tokens 99", {"learning_rate": 2e-5, "batch_size": None}),
        ("--eval_steps 5", {"eval_strategy": "steps", "save_strategy": "time"}),
    ],
)
def test_flags(read, line, expected):
    options = read(f"--model m {line}")
    assert {name: getattr(options, name) for name in expected} == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_is_read_as_meant_and_flags_override_it(read, encoding):
    text = "model: m\r\nlearning-rate: 2e-4\r\nsave_strategy: no\r\nrun_name: 007\r\nseed: 010\r\nlora_r: 4\r\n"
    text += "system_prompt: né\r\nbatch_size: 4\r\nadapter:\r\ndataset: [a, b]\r\n"
    options = read("--use_dora run.yaml --lora_r 8 --batch_tokens 64 --dataset c", text.encode(encoding))
    assert (options.learning_rate, options.save_strategy, options.run_name, options.seed) == (2e-4, "no", "007", 10)
    assert (options.lora_r, options.batch_size, options.dataset, options.system_prompt) == (8, None, ["c"], "né")


@pytest.mark.parametrize(
    ("line", "yaml", "message"),
    [
        ("--lora_rr 3", None, "--lora_rr is not an option. Did you mean 'lora_r'?"),
        ("run.yaml", "sede: 1", "run.yaml: sede is not an option. Did you mean 'seed'?"),
        ("--lora-r 0", None, "--lora-r is '0': it should be greater than or equal to 1"),
        ("--learning_rate nan", None, "finite"),
        ("--layout big", None, "'auto', 'replicate', 'shard' or 'hybrid'"),
        ("--offload maybe", None, "auto, true or false"),
        ("--max_steps", None, "--max_steps needs a value"),
        ("--run_name a b", None, "takes one value"),
        ("--gpu_memory 24", None, "24GiB"),
        ("--tune full --lora_r 16", None, "lora_r 16 would have no effect with tune full"),
        ("run.yaml", "tune: full\nlora_r: 4", "lora_r 4 would have no effect"),
        ("--tune full --quantization nf4", None, "tune full cannot"),
        ("--beta 0.2", None, "no effect with objective sft"),
        ("--batch_size 2 --batch_tokens 9", None, "beside batch_tokens"),
        ("--lr_scheduler_type constant --warmup_steps 5", None, "no warm-up"),
        ("--save_steps 2.5", None, "whole number"),
        ("--dataset a,b --dataset_weights 1", None, "one weight for each"),
        ("missing.yaml", None, "cannot read missing.yaml"),
        ("run.yaml", "seed: 1\nseed: 2", "run.yaml line 2: not valid YAML: 'seed' is given twice"),
        ("run.yaml", "seed: 1\n\tlora_r: 2", "run.yaml line 2"),
        ("run.yaml", "- a", "option: value"),
        ("run.yaml", "seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("run.yaml", "seed: !!int x", "does not fit its `!!` tag"),
        ("run.yaml", "dataset: &a [*a]", "line 1: not valid YAML: its aliases expand"),
        ("run.yaml", b"run_name: \xe9", "UTF-8"),
        pytest.param("run.yaml", "seed: " + "[" * 5000, "run.yaml", id="deep"),
        pytest.param("run.yaml", "#" * 2**21, "over 1 MiB", id="large"),
    ],
)
def test_mistakes_are_named(read, line, yaml, message):
    with pytest.raises(UserError) as error:
        read(f"{line} --model m", yaml)
    assert message in str(error.value)


def test_text_that_looks_like_yaml_or_json_stays_text(read, tmp_path):
    texts = [
        "[PAD]",
        "[1]",
        "{a: b}",
        '{"a": 1}',
        "null",
        "~",
        "no",
        "1e3",
        "*a",
        "&a",
        "!b",
        "a: b",
        "- a",
        "'a'",
        "#",
    ]
    for text in texts:
        options = read("--model m --added_tokens {0} --system_prompt {0} --run_name {0}".format(shlex.quote(text)))
        write_run_file(options, tmp_path / "run.yaml")
        for found in (options, read("run.yaml")):
            assert (found.added_tokens, found.system_prompt, found.run_name) == ([text], text, text)
    assert read("--model m run.yaml", "added_tokens: '[PAD]'").added_tokens == ["[PAD]"]


def test_a_file_named_like_a_list_is_that_file(read, tmp_path):
    (tmp_path / "[2024]").mkdir()
    assert read("--model m --dataset [2024]").dataset == [str(tmp_path / "[2024]")]


@pytest.mark.parametrize("repeat", ["[{}]", "{{<<: [{}]}}"])
@pytest.mark.parametrize("source", ["run.yaml", "--from axolotl run.yaml", "--accelerate_config run.yaml"])
def test_nested_aliases_are_refused_before_they_expand(read, source, repeat):
    levels = [f"&a{level + 1} " + repeat.format(",".join([f"*a{level}"] * 9)) for level in range(9)]
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="aliases expand to over 1 MiB"):
            read(f"--model m {source}", f"dataset: [&a0 {{a: b}}, {', '.join(levels)}]")
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_ordinary_aliases_are_read(read):
    options = read("--model m run.yaml", "dataset: &files [a, b]\neval_dataset: *files\n<<: {seed: 3}")
    assert (options.eval_dataset, options.seed) == (["a", "b"], 3)


def test_an_adapters_shape_applies(read, tmp_path, capsys):
    (tmp_path / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 2}')
    options = read("--model m --adapter . --lora_r 8")
    assert (options.lora_r, options.lora_alpha) == (4, 2)
    assert "No effect here: lora_r " in capsys.readouterr().err


def test_any_run_file_is_taken_again(read, tmp_path):
    choices = [
        *("--tune full", "--lora_r 4", "--use_dora", "--objective dpo", "--objective kto", "--beta 0.3"),
        *("--batch_tokens 99", "--lr_scheduler_type constant", "--warmup_steps 0.1", "--save_strategy no"),
        *("--eval_steps 3", "--gpu_memory 1.5GiB", "--offload false", "--system_prompt 'null'", "--run_name ~"),
        *(
            "--columns text=1",
            "--lr_scheduler_kwargs min_lr=1e-5",
            "--dataset m,hub/name:test",
            "--system_prompt 'a\nb'",
        ),
    ]
    generator, accepted = random.Random(0), 0
    for _ in range(60):
        try:
            options = read("--model m " + " ".join(generator.sample(choices, 5)))
        except UserError:
            continue
        accepted += 1
        write_run_file(options, tmp_path / "run.yaml")
        for again in (read("run.yaml"), read_run_file(tmp_path / "run.yaml"), options.resolved()):
            assert again.model_dump() == options.model_dump()
    assert accepted > 20


def test_a_mistake_is_one_line_and_status_2():
    result = run_cli("train", "--model", "m", "--\x1b[2Jsteps", "--lora\x1b[2J", check=False)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "\x1b" not in result.stderr


def test_help_lists_every_option_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "shardtune", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(f"--{name}" in result.stdout for name in [*Options.model_fields, "from"])
    assert " torch" not in result.stderr


def test_the_reference_page_is_current():
    page = (ROOT / "docs/options.md").read_text()
    assert page.endswith(describe_in_markdown(RUN_GROUPS)), "run: python -m shardtune.config.help docs/options.md"
