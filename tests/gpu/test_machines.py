"""Machines whose GPUs cannot be used as they are. None may train on its CPU unasked, or hang."""

import json

import pytest
import torch

import shardtune
from shardtune.parallel import devices
from tests.support.commands import PATCH, flags, read_metrics, run_cli, run_ranks
from tests.support.devices import NEEDS_GPU, NEEDS_STAND_IN
from tests.support.models import tiny_model, write_token_rows

pytestmark = pytest.mark.gpu


@pytest.fixture
def run(llama, tmp_path):
    rows = write_token_rows(tmp_path / "rows.jsonl", 4)
    return flags(model=llama, dataset=rows, max_steps=1, output_dir=tmp_path / "out")


@NEEDS_STAND_IN
@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"STAND_IN_DRIVER": "12040"}, ["for CUDA 12.4", "Update the driver", "cu126"]),
        ({"STAND_IN_ARCH": "70"}, ["V100", "no kernels", "cu126"]),
    ],
    ids=["old driver", "no kernels"],
)
def test_a_gpu_that_pytorch_cannot_use_is_refused_with_the_remedy(run, machine, words):
    refused, examined = (run_cli(*command, env=machine, check=False) for command in (["train", *run], ["doctor"]))
    assert (refused.returncode, examined.returncode) == (2, 1)
    [message] = refused.stderr.splitlines()
    assert all(word in message and word in examined.stdout for word in words)
    assert "CPU rank" in run_cli("train", *run, env=machine | {"CUDA_VISIBLE_DEVICES": ""}).stderr


def test_a_cpu_build_is_refused_beside_a_gpu_without_a_driver(tmp_path, monkeypatch):
    for name, vendor, kind in (("a", "0x8086", "0x030000"), ("b", "0x10de", "0x040300"), ("c", "0x10de", "0x030200")):
        assert not devices.bus_has_gpu(tmp_path)
        (tmp_path / name).mkdir()
        (tmp_path / name / "vendor").write_text(f"{vendor}\n")
        (tmp_path / name / "class").write_text(f"{kind}\n")
    monkeypatch.setattr(devices.bus_has_gpu, "__defaults__", (tmp_path,))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(shardtune.UserError, match="not a CUDA build"):
        devices.count_usable_gpus()
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert devices.count_usable_gpus() == 0


@NEEDS_STAND_IN
@pytest.mark.two_gpus
def test_broken_peer_to_peer_is_named_and_its_remedy_works(run, tmp_path):
    broken = {"STAND_IN_BROKEN_P2P": "1", PATCH: "from shardtune.launch import meeting; meeting.LINK_SECONDS = 4"}
    result = run_cli("train", *run, "--nproc", 2, "--stall_timeout", 30, env=broken, check=False)
    assert result.returncode == 1 and result.stderr.count("NCCL_P2P_DISABLE=1") == 1
    run_cli("train", *run, "--nproc", 2, env=broken | {"NCCL_P2P_DISABLE": "1"})
    assert len(read_metrics(tmp_path / "out")) == 1


def settings_after_load(model):
    loaded = shardtune.load(model, offload=True)
    ids = torch.tensor([[3, 4, 5]], device=loaded.device)
    loaded.generate(ids, max_new_tokens=2)
    is_expandable = all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    return loaded.device.type, torch.backends.cuda.cudnn_sdp_enabled(), is_expandable


@NEEDS_GPU
def test_a_loaded_model_takes_inputs_on_the_gpu_which_is_set_up_for_varying_lengths(llama):
    assert run_ranks(1, settings_after_load, llama) == [("cuda", False, True)]


@NEEDS_STAND_IN
def test_a_gpu_without_expandable_segments_gets_fixed_ones(llama, monkeypatch):
    monkeypatch.setenv("STAND_IN_NO_VIRTUAL_MEMORY", "1")
    assert run_ranks(1, settings_after_load, llama) == [("cuda", False, False)]


@pytest.mark.parametrize(("family", "precision"), [("llama", "fp16"), ("gemma3_text", "fp32")])
def test_a_t4_takes_fp16_only_for_a_family_that_stays_in_its_range(family, precision, tmp_path):
    model = tiny_model(tmp_path / "model", family)
    assert json.loads(run_cli("plan", "--model", model, "--gpu_type", "T4", "--json").stdout)["precision"] == precision


@NEEDS_STAND_IN
@pytest.mark.parametrize(("family", "precision"), [("llama", "fp16"), ("gemma3_text", "fp32")])
def test_a_t4_trains(family, precision, run, tmp_path):
    model = tiny_model(tmp_path / "model", family)
    result = run_cli("train", *run, "--model", model, "--nproc", 1, env={"STAND_IN_ARCH": "75"})
    assert f"on 1 GPU, in {precision}" in result.stderr


@NEEDS_STAND_IN
def test_fp8_matmuls_agree_between_a_gpu_with_row_scales_and_one_without(run, tmp_path):
    for arch in ("90", "120"):
        changes = flags(matmul="fp8", nproc=1, output_dir=tmp_path / arch)
        run_cli("train", *run, *changes, env={"STAND_IN_ARCH": arch})
    with_rows, without = (read_metrics(tmp_path / arch)[0] for arch in ("90", "120"))
    assert without["loss"] == pytest.approx(with_rows["loss"], rel=2e-3)
    assert without["grad_norm"] == pytest.approx(with_rows["grad_norm"], rel=0.05)
