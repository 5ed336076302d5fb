"""The load-balancing loss over a step, against Transformers' own on one padded batch."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.support.commands import run_ranks
from tests.support.families import tiny_family
from tests.support.first_step import ROWS, assert_same_step, first_steps, load_reference

COEFFICIENT = 0.5
# The last row is the first again, so every token of it is a shared prefix.
STEP = [*ROWS, ROWS[0]]


def padded_step(model):
    def padded(key, value):
        return pad_sequence([torch.tensor(row[key]) for row in STEP], batch_first=True, padding_value=value)

    ids = padded("input_ids", -1)
    mask = (ids >= 0).long()
    output = model(input_ids=ids * mask, attention_mask=mask, labels=padded("labels", -100), output_router_logits=True)
    output.loss.backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients)
    return {"loss": output.loss.item(), "aux_loss": output.aux_loss.item(), "grad_norm": norm.item()}


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.two_gpus)])
def test_the_loss_is_transformers_however_the_step_is_cut(ranks, tmp_path):
    qwen, gpt_oss = (
        tiny_family(tmp_path / family, family, router_aux_loss_coef=COEFFICIENT) for family in ("qwen3_moe", "gpt_oss")
    )
    lean = {"pack_tokens": 24, "recompute_layers": 9, "mlp_tokens": 8}
    cases = [
        {"model": qwen, "tune": "full"},
        {"model": qwen, "tune": "full", "placement": lean},
        {"model": gpt_oss, "tune": "full", "placement": lean},
        {"model": qwen, "lora_target_modules": ["q_proj", "gate"], "output": tmp_path / "router", "placement": lean},
        {"model": qwen, "router_aux_loss_coef": COEFFICIENT, "output": tmp_path / "asked"},
    ]
    found = run_ranks(ranks, first_steps, [case | {"rows": STEP} for case in cases])[0]
    for case, step in zip(cases, found, strict=True):
        expected = padded_step(load_reference(case["model"], case.get("output")))
        assert_same_step(step, expected)
        assert step["aux_loss"] == pytest.approx(expected["aux_loss"], abs=1e-4)


def test_where_there_is_no_balancing_loss(llama, tmp_path):
    qwen = tiny_family(tmp_path / "qwen", "qwen3_moe")
    cases = [{"model": qwen}, {"model": qwen, "tune": "full", "router_aux_loss_coef": 0}]
    [[*steps, refused]] = run_ranks(1, first_steps, [*cases, {"model": llama, "router_aux_loss_coef": 0.1}])
    assert [("loss" in step, "aux_loss" in step) for step in steps] == [(True, False)] * 2
    assert "has no load-balancing loss" in refused["error"]
