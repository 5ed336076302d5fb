"""Checkpoints in the unusual layouts that publishers use, against Transformers on a plain model of the same values."""

import pytest
import torch

from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.errors import UserError
from shardtune.export.writer import save_full_model
from tests.support.commands import run_ranks
from tests.support.first_step import assert_same_step, first_steps, load_reference, reference_step
from tests.support.formats.layouts import LAYOUTS, one_by_one, quantized_twin
from tests.support.models import tiny_model
from tests.support.quantized import FORMATS

TRAINED = ["modelopt_mixed_with_a_quantized_head", "unsloth_gpt_oss", "llama4_one_by_one_with_a_layer_in_16_bits"]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_read_planned_and_saved_right(name, tmp_path):
    torch.manual_seed(0)
    model, dense = LAYOUTS[name](tmp_path)
    source, expected = ModelSource(Options(model=str(model))), load_reference(dense).state_dict()
    checkpoint = source.open()
    for key in checkpoint.skeleton.state_dict():
        assert torch.equal(checkpoint.tensor(key), expected[key]), key
    for key, matrix in checkpoint.matrices.items():
        weight = (expected[key].mT if matrix.transposed else expected[key]).reshape(matrix.rows, matrix.columns)
        assert torch.equal(checkpoint.matrix_rows(matrix, 1, matrix.rows).decode(), weight[1:]), key
        assert source.expected_format(matrix).bits == checkpoint.format(matrix).bits, key
    save_full_model(source, [], tmp_path / "saved")
    torch.testing.assert_close(load_reference(tmp_path / "saved").state_dict(), expected, rtol=0, atol=0)


def test_layouts_train_on_two_ranks(tmp_path):
    folders = {name: LAYOUTS[name](tmp_path / name) for name in TRAINED}
    cases = [{"model": model, "output": tmp_path / name / "out"} for name, (model, _) in folders.items()]
    for case, step, (_, dense) in zip(cases, run_ranks(2, first_steps, cases)[0], folders.values(), strict=True):
        assert "error" not in step, step["error"]
        assert_same_step(step, reference_step(load_reference(dense, case["output"])))


def test_gates_stored_apart_are_refused_where_the_model_interleaves_them(tmp_path):
    settings, encode = FORMATS["ct-int4"]
    dense = tiny_model(tmp_path / "dense", "gpt_oss", num_local_experts=2, num_experts_per_tok=1, intermediate_size=64)
    model, _ = quantized_twin(dense, settings, one_by_one(lambda _: encode, inputs_first=True))
    with pytest.raises(UserError, match="gate and up rows in turn"):
        ModelSource(Options(model=str(model))).open()
