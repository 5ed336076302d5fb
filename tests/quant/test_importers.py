"""Each format against the library that defines it."""

import random
from itertools import pairwise

import pytest
import torch
from safetensors.torch import save_file

from shardtune.base.weight_files import open_tensors
from shardtune.quant.importers import choose_importer
from shardtune.quant.weight import FrozenWeight
from tests.support import quantized
from tests.support.quantized import FORMATS

# For each format, what its rows and columns must be multiples of.
MULTIPLES = {"gptq": (32, 32), "awq": (8, 32), "ct-int4": (1, 32), "ct-int3": (1, 32), "mxfp4": (1, 32)}
MULTIPLES |= {"nvfp4": (1, 16), "mx": (1, 32), "auto-round": (32, 32)}
MORE_FORMATS = {
    "nvfp4-ct": quantized.microscaled("nvfp4-pack-quantized"),
    "mxfp4-ct": quantized.microscaled("mxfp4-pack-quantized"),
    "mxfp8-ct": quantized.microscaled("mxfp8-quantized"),
    "mxfp4-deepseek": quantized.deepseek_fp4(),
    "mxfp4-modelopt": quantized.modelopt("MXFP4"),
    "mxfp8-modelopt": quantized.modelopt("MXFP8"),
    "fp8-modelopt": quantized.modelopt("FP8"),
    "auto-round-gptq": quantized.auto_rounded("auto_round:auto_gptq", quantized.gptq()),
    "auto-round-own": quantized.auto_rounded("auto_round", quantized.gptq(2, v2=True)),
    "auto-round-awq": quantized.auto_rounded("auto_round:auto_awq", quantized.awq()),
    "gptq-3bit-v2-act-order": quantized.gptq(3, 64, v2=True, desc_act=True),
    "bnb-fp4-nested": quantized.bnb4("fp4", nested=True, block=256),
    "ct-packed-channel-asymmetric": quantized.compressed(num_bits=4, strategy="channel", symmetric=False),
    "ct-packed-5bit": quantized.compressed(num_bits=5, strategy="channel"),
    "ct-packed-8bit": quantized.compressed(num_bits=8, strategy="tensor"),
    "ct-int8-asymmetric": quantized.compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False),
    "ct-fp8-block": quantized.compressed(
        "float-quantized", num_bits=8, type="float", strategy="block", block_structure=[16, 24]
    ),
}


def import_matrix(folder, config, tensors):
    path = folder / "matrix.safetensors"
    save_file({"experts.down_proj" + suffix: tensor.contiguous() for suffix, tensor in tensors.items()}, path)
    (matrix,) = choose_importer(config).gather(open_tensors(path)).values()
    return matrix


@pytest.mark.parametrize("name", FORMATS | MORE_FORMATS)
def test_any_rows_decode_to_the_oracles_values(name, tmp_path):
    config, encode = (FORMATS | MORE_FORMATS)[name]
    steps = next((steps for start, steps in MULTIPLES.items() if name.startswith(start)), (1, 1))
    generator = random.Random(name)
    torch.manual_seed(0)
    for _ in range(6):
        rows, columns = (step * generator.randint(2, 220 // step) for step in steps)
        weight = torch.randn(3, columns, rows) if name == "mxfp4" else torch.randn(rows, columns)
        tensors, expected = encode(weight)
        expected = expected.mT.flatten(0, 1) if name == "mxfp4" else expected
        matrix = import_matrix(tmp_path, config, tensors)
        cuts = [0, *sorted(generator.sample(range(1, len(expected)), min(3, len(expected) - 1))), len(expected)]
        pieces = [matrix[start:stop].read() for start, stop in pairwise(cuts)]
        # bitsandbytes divides by 127 after multiplying, and we before.
        tolerance = 3e-7 if name == "bnb-int8" else 0
        torch.testing.assert_close(FrozenWeight.concatenate(pieces).decode(), expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_takes_within_15_percent_of_its_stored_size(name, tmp_path):
    config, encode = FORMATS[name]
    tensors, _ = encode(torch.randn(1, 768, 128) if name == "mxfp4" else torch.randn(128, 768))
    # Tables and state do not grow with the matrix.
    stored = sum(tensor.nbytes for key, tensor in tensors.items() if "quant_" not in key and key != ".g_idx")
    held = sum(tensor.nbytes for tensor in import_matrix(tmp_path, config, tensors).read().tensors.values())
    assert held <= 1.15 * stored


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4-ct", "mxfp8-ct"])
def test_8_bit_scales_stay_8_bit_and_survive_any_cut(name, tmp_path):
    config, encode = (FORMATS | MORE_FORMATS)[name]
    tensors, expected = encode(torch.randn(130, 512))
    weight = import_matrix(tmp_path, config, tensors).read()
    assert weight.format.row_bytes * len(weight) <= 1.02 * sum(tensor.nbytes for tensor in tensors.values())
    for axis in (0, 1):
        assert torch.equal(torch.cat([part.decode() for part in weight.split(axis, 3)], axis), expected)
    assert torch.equal(weight.take(torch.tensor([7, 2])).decode(), expected[[7, 2]])


def test_gptq_zero_point_of_0_is_read_as_gptqmodel_saves_it(tmp_path):
    config, encode = quantized.gptq(v2=True)
    tensors, _ = encode(torch.randn(32, 32))
    tensors[".qzeros"] &= 0x0F0FF0F0
    expected = import_matrix(tmp_path, config, tensors).read().decode()
    tensors[".qzeros"] -= 0x11111111
    assert torch.equal(
        import_matrix(tmp_path, config | {"checkpoint_format": "gptq"}, tensors).read().decode(), expected
    )


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("stored_as_v2", [False, True])
def test_symmetric_gptq_is_read_right_whichever_version_the_config_names(bits, stored_as_v2, tmp_path):
    config, encode = quantized.gptq(bits, v2=stored_as_v2, sym=True)
    tensors, expected = encode(torch.randn(64, 96))
    for version in (None, "gptq", "gptq_v2"):
        matrix = import_matrix(tmp_path, config | {"checkpoint_format": version}, tensors)
        assert torch.equal(torch.cat([matrix[:5].read().decode(), matrix[5:].read().decode()]), expected)


@pytest.mark.parametrize("v2", [False, True])
def test_gptq_zero_points_that_vary_are_used_though_the_config_says_symmetric(v2, tmp_path):
    config, encode = quantized.gptq(v2=v2)
    tensors, expected = encode(torch.randn(64, 96))
    assert torch.equal(import_matrix(tmp_path, config | {"sym": True}, tensors).read().decode(), expected)


def test_compressed_tensors_activation_order(tmp_path):
    config, encode = FORMATS["ct-int4"]
    tensors, in_order = encode(torch.randn(5, 96))
    groups = (torch.randperm(96) // 32).int()
    scale = tensors[".weight_scale"]
    expected = (in_order / scale.repeat_interleave(32, 1)).round() * scale[:, groups]
    assert torch.equal(import_matrix(tmp_path, config, tensors | {".weight_g_idx": groups}).read().decode(), expected)
    unset = {".weight_g_idx": torch.full_like(groups, -1)}
    assert torch.equal(import_matrix(tmp_path, config, tensors | unset).read().decode(), in_order)


def test_fp8_scales_stored_as_exponents(tmp_path):
    config, encode = quantized.fp8((16, 16))
    weight = encode(torch.randn(20, 32))[0][".weight"]
    exponents = torch.randint(120, 130, (2, 2), dtype=torch.uint8)
    scales = 2.0 ** (exponents.int() - 127)
    expected = weight.float() * scales.repeat_interleave(16, 0).repeat_interleave(16, 1)[:20]
    assert torch.equal(
        import_matrix(tmp_path, config, {".weight": weight, ".scale": exponents}).read().decode(), expected
    )
