"""Matrix products in int8 or FP8, with one scale for each row of the left factor and each column of the right."""

import torch
from torch import Tensor

from shardtune.errors import UserError
from shardtune.kernels.compiled import Kernel
from shardtune.kernels.tracing import gpu_capability

FORMATS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
LEAST_CAPABILITY = {"int8": 80, "fp8": 89}
_LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}
# The GPU kernels need aligned sizes and more rows than this.
_ALIGNMENT = 16


def check_hardware(name: str, device: torch.device) -> None:
    """Raise `UserError` unless `device` has instructions for the 8-bit type `name`."""
    if device.type == "cuda":
        has_instructions = torch.cuda.get_device_capability(device) >= divmod(LEAST_CAPABILITY[name], 10)
    else:
        has_instructions = name == "int8" and torch.cpu._is_vnni_supported()
    if not has_instructions:
        needs = "an Ampere or newer GPU, or a CPU with AVX-512 VNNI" if name == "int8" else "an Ada or newer GPU"
        raise UserError(f"matmul {name} needs {needs}. Leave the option out on this machine.")


def applies(left: Tensor, right: Tensor) -> bool:
    """Return whether the 8-bit kernels take factors of these shapes."""
    return len(left) > _ALIGNMENT and not any(size % _ALIGNMENT for size in right.shape)


@Kernel
def _narrow_rows(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    wide = matrix.float()
    scale = wide.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / _LARGEST[dtype]
    scaled = wide * scale.reciprocal()
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype).contiguous(), scale


@Kernel
def _rescale(product: Tensor, row_scale: Tensor, column_scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (product.float() * row_scale * column_scale).to(dtype)


def eight_bit_matmul(left: Tensor, right: Tensor, dtype: torch.dtype, compiled: bool = False) -> Tensor:
    """Return `left @ right` in the dtype of `left`, with both factors first rounded to the 8-bit `dtype`."""
    rows, row_scale = _narrow_rows.variant(compiled)(left, dtype)
    columns, column_scale = _narrow_rows.variant(compiled)(right.T, dtype)
    if not dtype.is_floating_point:
        product = torch._int_mm(rows, columns.T)
    elif _scales_rows(left.device):
        return torch._scaled_mm(rows, columns.T, row_scale, column_scale.T, out_dtype=torch.bfloat16).to(left.dtype)
    else:
        one = row_scale.new_ones(())
        product = torch._scaled_mm(rows, columns.T, one, one, out_dtype=torch.float32)
    return _rescale.variant(compiled)(product, row_scale, column_scale.flatten(), left.dtype)


def _scales_rows(device: torch.device) -> bool:
    """Return whether PyTorch's FP8 kernel takes a scale for each row.

    From sm_120 on, it may take only one for a matrix.
    """
    return gpu_capability(device) < 120
