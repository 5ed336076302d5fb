import json
from types import SimpleNamespace

import pytest
import torch

from shardtune.errors import UserError
from shardtune.kernels import eight_bit
from tests.support.commands import flags, run_cli, train
from tests.support.devices import DEVICE
from tests.support.models import tiny_model, token_rows, write_rows
from tests.support.reference import (
    assert_same_adapter,
    assert_same_steps,
    load_base,
    load_peft,
    mean_loss,
    reference_run,
    write_adapter,
)

# Seven rows in steps of five: the second step has fewer examples than three ranks.
ROWS = token_rows(7, prefix=9)
SCHEDULE = {
    "batch_size": 5,
    "max_steps": 4,
    "learning_rate": 2e-3,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 1,
    "weight_decay": 0.1,
}


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("case")
    model = tiny_model(folder / "model", dtype=torch.bfloat16, tie_word_embeddings=request.param)
    adapter = write_adapter(model, folder / "adapter")
    reference = load_peft(model, adapter, nf4=True)
    steps = reference_run(reference, ROWS, **SCHEDULE)
    reference.save_pretrained(folder / "trained")
    data = write_rows(folder / "rows.jsonl", ROWS)
    options = {"model": model, "dataset": data, "adapter": adapter, "quantization": "nf4"}
    return SimpleNamespace(options=options, steps=steps, trained=folder / "trained", reference=reference)


@pytest.mark.parametrize(
    "hardware",
    [
        pytest.param({"nproc": 1}, marks=pytest.mark.gpu),
        pytest.param({"nproc": 1, "offload": True, "recompute": True, "pack_tokens": 60}, marks=pytest.mark.gpu),
        pytest.param(
            {"nproc": 2, "layout": "shard", "share_prefixes": False}, marks=[pytest.mark.gpu, pytest.mark.two_gpus]
        ),
        {"nproc": 3, "layout": "shard", "pack_tokens": 50},
    ],
    ids=str,
)
def test_nf4_lora_matches_peft_over_bitsandbytes(case, hardware, tmp_path):
    assert_same_steps(train(tmp_path, **case.options, **SCHEDULE, **hardware), case.steps)
    assert_same_adapter(tmp_path, case.trained)


@pytest.mark.gpu
def test_eval_gives_pefts_loss(case):
    options = case.options | {"adapter": case.trained, "precision": "fp32"}
    result = json.loads(run_cli("eval", *flags(**options), "--json").stdout)
    assert result["loss"] == pytest.approx(mean_loss(case.reference, ROWS).item(), abs=1e-4)
    assert result["trained_tokens"] == sum(label != -100 for row in ROWS for label in row["labels"])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(case, precision, tmp_path):
    steps = train(tmp_path, **case.options, **SCHEDULE, precision=precision)
    assert [step["loss"] for step in steps] == pytest.approx([step["loss"] for step in case.steps], abs=0.03)
    assert [step["grad_norm"] for step in steps] == pytest.approx([step["grad_norm"] for step in case.steps], rel=0.03)


def test_a_fresh_adapter_depends_on_the_seed_and_not_on_the_ranks(llama, tmp_path):
    options = {"model": llama, "dataset": write_rows(tmp_path / "rows.jsonl", ROWS)} | SCHEDULE
    one = train(tmp_path / "one", **options)
    assert one[0]["loss"] == pytest.approx(mean_loss(load_base(llama), ROWS[:5]).item(), abs=1e-4)
    assert_same_steps(train(tmp_path / "three", **options, nproc=3, layout="replicate"), one)
    assert_same_adapter(tmp_path / "three", tmp_path / "one")
    train(tmp_path / "other", **options, seed=1)
    with pytest.raises(AssertionError, match="lora_A"):
        assert_same_adapter(tmp_path / "other", tmp_path / "one")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "hardware",
    [pytest.param({"offload": True}, marks=pytest.mark.gpu), {"nproc": 3, "layout": "shard", "pack_tokens": 50}],
    ids=str,
)
def test_full_tuning_matches_transformers(tied, hardware, tmp_path):
    model = tiny_model(tmp_path / "model", "qwen2", tie_word_embeddings=tied)
    reference = load_base(model)
    schedule = SCHEDULE | {"learning_rate": 3e-4}
    expected = reference_run(reference, ROWS, **schedule)
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    assert_same_steps(train(tmp_path / "out", model=model, dataset=data, tune="full", **schedule, **hardware), expected)
    ids = torch.tensor([ROWS[0]["input_ids"]])
    torch.testing.assert_close(load_base(tmp_path / "out")(ids).logits, reference(ids).logits, atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "opt"])
def test_trying_the_largest_pack_of_a_long_run_leaves_no_trace(model_type, tmp_path):
    """OPT has no position past its context, which the longest row fills."""
    longest = max(len(row["input_ids"]) for row in ROWS)
    sizes = {"ffn_dim": 64, "dropout": 0.0} if model_type == "opt" else {}
    model = tiny_model(tmp_path / "model", model_type, max_position_embeddings=longest, **sizes)
    options = {"model": model, "dataset": write_rows(tmp_path / "rows.jsonl", ROWS), "batch_size": 2}
    options |= {"lr_scheduler_type": "constant"}
    long, short = (train(tmp_path / str(steps), **options, max_steps=steps) for steps in (50, 2))
    assert_same_steps(long[:2], short)


@pytest.mark.gpu
@pytest.mark.parametrize("matmul", eight_bit.FORMATS)
def test_eight_bit_matmuls_change_the_result_slightly(case, matmul, tmp_path):
    try:
        eight_bit.check_hardware(matmul, DEVICE)
    except UserError as error:
        pytest.skip(str(error))
    steps = train(tmp_path, **case.options, **SCHEDULE, matmul=matmul)
    assert [step["loss"] for step in steps] == pytest.approx([step["loss"] for step in case.steps], rel=0.01)
    assert steps[0]["grad_norm"] == pytest.approx(case.steps[0]["grad_norm"], rel=0.1)
    assert steps[0]["grad_norm"] != pytest.approx(case.steps[0]["grad_norm"], rel=1e-5)
