"""Every release must resume and export the runs in `fixtures/format-1`. Never write them again.

Each has a checkpoint after step 3 of 8, in the middle of an epoch. `lora` and `full` were saved by two ranks, and have
the unbroken run's `metrics.jsonl`. The others are whole folders that d4659c7 left, with that run's `unbroken.jsonl`.
The models' weights are random, the rows are made by formula, and the recorded paths are stand-ins.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from shardtune.checkpoints.manifest import read_manifest
from tests.support.commands import flags, read_metrics, run_cli, train
from tests.support.interruptions import largest_difference
from tests.support.models import write_rows

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"
OPTIONS = {"batch_size": 2, "max_steps": 8, "learning_rate": 1e-2, "shuffle": True, "max_length": 64}
KINDS = {"lora": {"quantization": "nf4", "lora_r": 2}, "full": {"tune": "full"}}


@pytest.mark.parametrize("kind", KINDS)
def test_a_format_1_checkpoint_resumes(tmp_path, kind):
    checkpoint = shutil.copytree(FIXTURE / kind / "checkpoint-3", tmp_path / "checkpoint-3")
    assert read_manifest(checkpoint)["format_version"] == 1
    resumed = train(tmp_path, model=FIXTURE / "model", dataset=FIXTURE / "rows.jsonl", **OPTIONS | KINDS[kind])
    unbroken = read_metrics(FIXTURE / kind)
    # Equal times show that these steps were not simply trained again.
    assert resumed[:3] == unbroken[:3]
    assert largest_difference(resumed, unbroken, "loss") < 1e-4
    assert largest_difference(resumed, unbroken, "grad_norm") < 1e-4


FOLDERS = {
    "lora-folder": {
        "dataset": "rows.jsonl",
        "lora_r": 2,
        "quantization": "nf4",
        "system_prompt": "Be brief.",
        "val_size": 2,
    },
    "full-folder": {"dataset": "rows.jsonl", "tune": "full"},
    "experts": {"dataset": "rows.jsonl", "lora_r": 2, "model": "experts-model"},
    "raw-prompts": {"dataset": "prompts.jsonl", "lora_r": 2, "quantization": "nf4"},
    "text-lines": {"dataset": "lines.txt", "lora_r": 2},
}


def inputs_of(kind):
    return {"model": FIXTURE / FOLDERS[kind].get("model", "model"), "dataset": FIXTURE / FOLDERS[kind]["dataset"]}


def assert_unbroken(folder, kind):
    unbroken = [json.loads(line) for line in (FIXTURE / kind / "unbroken.jsonl").read_text().splitlines()]
    assert largest_difference(read_metrics(folder), unbroken, "loss") < 1e-4
    assert largest_difference(read_metrics(folder), unbroken, "tokens") == 0


@pytest.mark.parametrize("kind", FOLDERS)
def test_the_same_command_resumes_a_released_run_on_its_own_tokens_and_it_exports(tmp_path, kind):
    out = shutil.copytree(FIXTURE / kind, tmp_path / "out")
    command = flags(**OPTIONS | FOLDERS[kind] | inputs_of(kind), precision="fp32", save_steps=3, output_dir=out)
    run_cli("export", out / "checkpoint-3", "--model", inputs_of(kind)["model"], "--to", tmp_path / "early")
    assert "after step 3" in run_cli("train", *command).stderr
    assert_unbroken(out, kind)
    assert "already finished" in run_cli("train", *command).stderr
    run_cli("export", out, "--to", tmp_path / "merged")
    trained = json.loads(run_cli("eval", out, "--json").stdout)["loss"]
    merged = run_cli(
        "eval", out / "run.yaml", "--json", "--adapter", "", *flags(model=tmp_path / "merged", quantization="none")
    )
    assert json.loads(merged.stdout)["loss"] == pytest.approx(trained, abs=1e-4)


@pytest.mark.parametrize("kind", ["raw-prompts", "text-lines"])
def test_a_released_run_yaml_keeps_its_meaning(tmp_path, kind):
    run_cli("train", FIXTURE / kind / "run.yaml", *flags(**inputs_of(kind), output_dir=tmp_path))
    assert_unbroken(tmp_path, kind)
    written = yaml.safe_load((tmp_path / "run.yaml").read_text())
    assert (written["text_unit"], written["text_prompts"]) == ("line", "raw")


def test_a_run_that_replaces_a_released_one_has_todays_defaults(tmp_path):
    out = shutil.copytree(FIXTURE / "raw-prompts", tmp_path / "out")
    rows = write_rows(tmp_path / "other.jsonl", [{"prompt": "Hello", "completion": "Hi"}])
    options = OPTIONS | FOLDERS["raw-prompts"] | {"model": FIXTURE / "model", "dataset": rows}
    train(out, env={"SHARDTUNE_CACHE": str(tmp_path / "cache")}, **options, overwrite_output_dir=True)
    assert yaml.safe_load((out / "run.yaml").read_text())["text_prompts"] == "template"


@pytest.mark.parametrize("kind", ["masked-reply", "stray-quote"])
def test_rows_that_are_now_read_differently_or_refused_resume_from_the_token_cache(tmp_path, kind):
    """0.1.0 trained a reply marked `"loss": false`, and joined the rows after a stray quote."""
    out, cache = shutil.copytree(FIXTURE / kind, tmp_path / "out"), tmp_path / "cache"
    inputs = {"model": FIXTURE / "model", "dataset": next(FIXTURE.glob(f"{kind}.*")), "output_dir": out}
    command = ["train", *flags(**OPTIONS | inputs, lora_r=2, precision="fp32", nproc=2)]
    without_cache = run_cli(*command, env={"SHARDTUNE_CACHE": str(cache)}, check=False)
    assert without_cache.returncode == 2 and (out / "checkpoint-3").is_dir()
    shutil.copytree(FIXTURE / "token-cache", cache / "data", dirs_exist_ok=True)
    assert "from the cache" in run_cli(*command, env={"SHARDTUNE_CACHE": str(cache)}).stderr
    assert_unbroken(out, kind)
