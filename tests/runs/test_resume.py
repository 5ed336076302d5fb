"""What a command does to a folder that is already in use."""

import datetime
import json
import os
import shutil
import socket

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from shardtune.checkpoints.manifest import manifest_text, read_manifest
from shardtune.errors import UserError
from shardtune.runs import resume
from shardtune.training.run import run_training
from tests.support.commands import flags, read_metrics, run_cli, run_ranks, train
from tests.support.interruptions import checkpoint_steps, in_python, largest_difference, results
from tests.support.models import CHAT_TEMPLATE, token_rows, write_token_rows
from tests.support.reference import write_adapter


def attempt(folder, **options):
    return run_cli("train", *flags(output_dir=folder, **options), check=False)


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != ".shardtune.lock"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_a_finished_run_is_left_as_it_is(finished, options):
    before = contents(finished)
    result = attempt(finished, **options)
    assert result.returncode == 0
    assert "already finished" in result.stderr
    assert contents(finished) == before


def test_run_yaml_repeats_the_run(tmp_path, unbroken):
    written = yaml.safe_load((unbroken / "run.yaml").read_text())
    assert (written["precision"], written["max_length"], written["warmup_steps"]) == ("fp32", 2048, 0)
    assert "already finished" in run_cli("train", unbroken / "run.yaml").stderr
    run_cli("train", unbroken / "run.yaml", "--output_dir", tmp_path)
    assert results(read_metrics(tmp_path)) == results(read_metrics(unbroken))


def test_a_truncated_checkpoint_is_skipped_with_a_notice(unfinished, unbroken, options):
    shard = next((unfinished / "checkpoint-4" / "state").glob("optimizer-*"))
    shard.write_bytes(shard.read_bytes()[:-100])
    result = attempt(unfinished, **options | {"nproc": 2, "layout": "shard", "save_total_limit": 1})
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("checkpoint-4 is damaged") == 1
    assert "checkpoint-2, after step 2" in result.stderr
    assert largest_difference(read_metrics(unfinished), read_metrics(unbroken), "loss") < 1e-4
    assert checkpoint_steps(unfinished) == [8]
    assert (unfinished / "checkpoint-4.damaged" / "state" / shard.name).is_file()


def test_whole_weights_resume_whatever_became_of_the_files_beside_them(unfinished, unbroken, options):
    newest = unfinished / "checkpoint-4"
    (newest / "tokenizer.json").unlink()
    (newest / "run.yaml").write_text((newest / "run.yaml").read_text().replace("output_dir: /", "output_dir: /moved/"))
    (newest / "metrics.jsonl").unlink()
    refused = attempt(unfinished, **options)
    assert refused.returncode == 2 and "has whole weights" in refused.stderr
    shutil.copy(unbroken / "metrics.jsonl", unfinished)
    assert "after step 4" in attempt(unfinished, **options).stderr
    assert results(read_metrics(unfinished)) == results(read_metrics(unbroken))


def test_a_finished_run_whose_adapter_is_cut_short_saves_it_again(finished, options):
    adapter = finished / "adapter_model.safetensors"
    whole = adapter.read_bytes()
    adapter.write_bytes(whole[:-100])
    assert "after step 8" in attempt(finished, **options).stderr
    assert adapter.read_bytes() == whole


def test_overwrite_sets_an_unfinished_run_aside(tmp_path, finished, unbroken, options):
    ledger = json.loads((finished / ".shardtune.json").read_text())
    (finished / ".shardtune.json").write_text(json.dumps(ledger | {"result": None}))
    longer = write_token_rows(tmp_path / "longer.jsonl", 15)
    result = attempt(finished, **options | {"dataset": longer}, overwrite_output_dir=True)
    assert "held an unfinished run that differs from this one (dataset was" in result.stderr
    assert contents(finished / "replaced" / "checkpoint-6") == contents(unbroken / "checkpoint-6")
    assert "after step 8" in attempt(finished / "replaced", **options).stderr


def test_an_unfinished_run_resumes_in_spite_of_overwrite_and_of_moved_inputs(tmp_path, unfinished, unbroken, options):
    moved = {
        "model": shutil.copytree(options["model"], tmp_path / "model"),
        "dataset": shutil.copy(options["dataset"], tmp_path / "moved.jsonl"),
    }
    resumed = train(unfinished, **options | moved, overwrite_output_dir=True)
    assert resumed[:4] == read_metrics(unbroken)[:4]
    assert results(resumed) == results(read_metrics(unbroken))


def test_resume_from_checkpoint_picks_one(finished, unbroken, options):
    resumed = train(finished, **options, resume_from_checkpoint=finished / "checkpoint-2")
    original = read_metrics(unbroken)
    assert resumed[:2] == original[:2]
    assert resumed[2]["seconds"] != original[2]["seconds"]
    assert results(resumed) == results(original)


def test_a_changed_run_is_refused_by_name_and_nothing_is_lost(tmp_path, finished, options):
    model = shutil.copytree(options["model"], tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    save_file({name: 2 * tensor for name, tensor in weights.items()}, model / "model.safetensors", {"format": "pt"})
    dataset = write_token_rows(tmp_path / "other.jsonl", 14, seed=1)
    before = contents(finished)
    result = attempt(finished, **options | {"model": model, "dataset": dataset, "learning_rate": 0.5})
    assert result.returncode == 2
    for named in ("learning_rate was 0.001 and is now 0.5", str(model), "other.jsonl", "--overwrite_output_dir"):
        assert named in result.stderr
    assert contents(finished) == before


def test_a_file_edited_in_place_is_a_different_run(tmp_path, options):
    options = options | {"dataset": write_token_rows(tmp_path / "rows.jsonl", 4), "max_steps": 1}
    train(tmp_path / "out", **options)
    write_token_rows(tmp_path / "rows.jsonl", 4, seed=1)
    assert "the content of dataset has changed" in attempt(tmp_path / "out", **options).stderr


def test_another_runs_checkpoint_is_refused(tmp_path, unbroken, options):
    result = attempt(tmp_path / "out", **options, seed=1, resume_from_checkpoint=unbroken / "checkpoint-2")
    assert result.returncode == 2
    assert "seed was 42 and is now 1" in result.stderr
    assert not (tmp_path / "out").exists()


def test_overwrite_removes_only_what_shardtune_wrote(finished, options):
    theirs = {"notes.txt": b"mine", "checkpoint-500/optimizer.pt": b"another trainer's", "data/rows.json": b"[]"}
    for name, content in theirs.items():
        (finished / name).parent.mkdir(exist_ok=True)
        (finished / name).write_bytes(content)
    assert len(train(finished, **options | {"max_steps": 2, "tune": "full"}, overwrite_output_dir=True)) == 2
    assert contents(finished).items() >= theirs.items()
    assert checkpoint_steps(finished) == [2, 500]
    assert not list(finished.glob("adapter_*"))


def test_overwrite_waits_until_the_new_run_can_train(tmp_path, finished, options):
    model = shutil.copytree(options["model"], tmp_path / "model")
    save_file({"lm_head.weight": torch.zeros(1)}, model / "model.safetensors", {"format": "pt"})
    before = contents(finished)
    assert attempt(finished, **options | {"model": model}, overwrite_output_dir=True).returncode == 2
    assert contents(finished) == before


def test_another_programs_files_are_never_lost(tmp_path, options):
    for name in ("adapter_model.safetensors", "README.md"):
        (tmp_path / name).write_text("theirs")
    refused = attempt(tmp_path, **options)
    assert refused.returncode == 2
    assert "adapter_model.safetensors, which shardtune did not write" in refused.stderr
    train(tmp_path, **options | {"max_steps": 1}, overwrite_output_dir=True)
    assert (tmp_path / "adapter_model.safetensors.bak").read_text() == (tmp_path / "README.md").read_text() == "theirs"
    assert "shardtune" in (tmp_path / "model_card.md").read_text()


@pytest.mark.parametrize("inside", ["", "checkpoint-4"])
def test_a_run_does_not_replace_the_adapter_that_it_starts_from(finished, options, inside):
    result = attempt(finished, **options, adapter=finished / inside, overwrite_output_dir=True)
    assert result.returncode == 2
    assert "would be replaced by the run that reads it" in result.stderr


def test_a_run_does_not_replace_the_template_or_the_data_that_it_reads(finished, options):
    rows = shutil.copy(options["dataset"], finished / "checkpoint-2" / "rows.jsonl")
    before = contents(finished)
    for inside in ({"chat_template": finished / "chat_template.jinja"}, {"dataset": rows}):
        result = attempt(finished, **options | inside, overwrite_output_dir=True)
        assert "would be replaced by the run that reads it" in result.stderr
    assert contents(finished) == before


def test_overwrite_keeps_the_checkpoint_that_the_new_run_resumes(tmp_path, unbroken, options):
    train(tmp_path, **options | {"max_steps": 1})
    picked = shutil.copytree(unbroken / "checkpoint-6", tmp_path / "checkpoint-6")
    train(tmp_path, **options, resume_from_checkpoint=picked, overwrite_output_dir=True)
    assert checkpoint_steps(tmp_path) == [6, 8]


def test_run_yaml_does_not_carry_leave_to_overwrite(tmp_path, options):
    train(tmp_path, **options | {"max_steps": 1}, overwrite_output_dir=True)
    result = run_cli("train", tmp_path / "run.yaml", "--seed", 1, check=False)
    assert "holds a different run" in result.stderr


def test_another_programs_adapter_is_not_loaded_over_a_full_model(tmp_path, options):
    write_adapter(options["model"], tmp_path)
    train(tmp_path, **options | {"max_steps": 1, "tune": "full"}, overwrite_output_dir=True)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(loaded, load_file(tmp_path / "model.safetensors"))
    assert (tmp_path / "adapter_model.safetensors.bak").exists()


def test_a_compiled_run_resumes_where_there_is_no_compiler(unfinished, options):
    manifest = read_manifest(unfinished / "checkpoint-4")
    manifest["setup"]["placement"]["compile"] = True
    (unfinished / "checkpoint-4" / "checkpoint.json").write_text(manifest_text(manifest))
    run_cli("train", *flags(output_dir=unfinished, **options), env={"CC": "no-compiler", "CXX": "no-compiler"})
    assert not read_manifest(unfinished / "checkpoint-8")["setup"]["placement"]["compile"]


@pytest.mark.parametrize("text", ["", "[]"])
def test_a_broken_list_of_files_is_named(finished, options, text):
    (finished / ".shardtune.json").write_text(text)
    result = attempt(finished, **options)
    assert result.returncode == 2
    assert ".shardtune.json" in result.stderr


def test_a_checkpoint_serves_as_an_adapter(unbroken, options):
    inputs = flags(model=options["model"], dataset=options["dataset"], precision="fp32")
    losses = [
        json.loads(run_cli("eval", "--json", *inputs, "--adapter", unbroken / name).stdout)["loss"]
        for name in ("", "checkpoint-8", "checkpoint-2")
    ]
    assert losses[0] == losses[1] < losses[2]


@pytest.mark.parametrize(
    "variant",
    [{"tune": "full", "nproc": 3, "offload": True}, {"precision": "fp16", "use_dora": True}],
    ids=["full", "fp16"],
)
def test_other_kinds_of_state_resume_exactly(tmp_path, options, variant):
    options = options | variant | {"max_steps": 4, "layout": "shard"}
    unbroken = train(tmp_path / "unbroken", **options)
    resumed = train(tmp_path / "resumed", **options, resume_from_checkpoint=tmp_path / "unbroken" / "checkpoint-2")
    assert json.dumps(results(resumed), sort_keys=True) == json.dumps(results(unbroken), sort_keys=True)


def test_the_saved_placement_is_reused_on_the_same_hardware_only(unfinished, options):
    """A planner that sees other free memory would choose other packs, which round differently."""
    manifest = read_manifest(unfinished / "checkpoint-4")
    manifest["setup"]["placement"]["pack_tokens"] = 61
    (unfinished / "checkpoint-4" / "checkpoint.json").write_text(manifest_text(manifest))
    other = shutil.copytree(unfinished, unfinished.with_name("other"))
    train(unfinished, **options | {"precision": "auto"})
    train(other, **options | {"precision": "auto"}, recompute=True)
    same, replanned = (read_manifest(folder / "checkpoint-8")["setup"] for folder in (unfinished, other))
    assert same == manifest["setup"]
    assert replanned["placement"]["pack_tokens"] != 61
    assert replanned["precision"] == "fp32"


def train_on_a_day(options, day, last_step):
    class Calendar(datetime.date):
        today = classmethod(lambda cls: cls(2025, 1, day))

    def stop(record):
        if record["step"] == last_step:
            raise InterruptedError

    resume.date = Calendar
    os.environ["SHARDTUNE_CACHE"] = f"{options.output_dir}-cache-{day}"
    rows = [{"messages": [{"role": "user", "content": "Day?"}, {"role": "assistant", "content": "Today."}]}]
    with pytest.raises(InterruptedError):
        run_training(options, stop, rows=rows)


def test_a_template_that_prints_the_date_resumes_on_another_day_and_node(tmp_path, options):
    dated = "{{ strftime_now('%d %b %Y %H:%M:%S') }}" + CHAT_TEMPLATE
    options = in_python(tmp_path / "out", options, dataset=[], chat_template=dated)
    run_ranks(1, train_on_a_day, options, 1, 3)
    first_day = read_metrics(tmp_path / "out")
    run_ranks(1, train_on_a_day, options, 2, 4)
    assert results(read_metrics(tmp_path / "out")[:3]) == results(first_day)


def train_on_rows_of_its_own(options):
    with pytest.raises(UserError, match="rank 1 reads other data"):
        run_training(options, rows=token_rows(4, seed=int(os.environ["RANK"])))


def test_ranks_that_read_different_data_are_refused(tmp_path, options):
    run_ranks(2, train_on_rows_of_its_own, in_python(tmp_path / "out", options))
    assert not (tmp_path / "out").exists()


def train_as_a_node_with_its_own_disk(options, disks):
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    os.chdir(disks[int(os.environ["RANK"])])
    with pytest.raises(UserError, match="shared file system"):
        run_training(options.model_copy(update={"output_dir": "out"}))


def test_nodes_without_a_shared_folder_are_refused_at_the_start(tmp_path_factory, options):
    disks = [tmp_path_factory.mktemp("node") for _ in range(2)]
    run_ranks(2, train_as_a_node_with_its_own_disk, in_python("out", options), disks)
    assert not any(list(disk.iterdir()) for disk in disks)
