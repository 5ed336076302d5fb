"""Decode what NVIDIA's Model Optimizer encodes, and compare with its own decoding. It needs `nvidia-modelopt`.

python -m benchmarks.checks.match_modelopt
"""

import torch
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

from shardtune.quant.importers import choose_importer
from shardtune.quant.lazy import LazyTensor


def nvfp4(weight):
    codes, scale, tensor_scale = NVFP4QTensor.quantize(weight, 16)
    values = codes.dequantize(torch.float32, scale=scale, double_scale=tensor_scale, block_sizes={-1: 16})
    return {"weight": codes._quantized_data, "weight_scale": scale, "weight_scale_2": tensor_scale}, values


def mxfp4(weight):
    codes, scale = MXFP4QTensor.quantize(weight, 32)
    values = codes.dequantize(torch.float32, scale=scale, block_sizes={-1: 32})
    return {"weight": codes._quantized_data, "weight_scale": scale.view(len(weight), -1)}, values


def mxfp8(weight):
    codes, scale = MXFP8QTensor.quantize(weight)
    return {"weight": codes._quantized_data, "weight_scale": scale}, codes.dequantize(torch.float32, scale=scale)


def fp8(weight, axis=None, block_sizes=None):
    codes, scale = FP8QTensor.quantize(weight, axis=axis, block_sizes=block_sizes)
    values = codes.dequantize(torch.float32, scale=scale, block_sizes=block_sizes)
    return {"weight": codes._quantized_data, "weight_scale": scale}, values


ENCODERS = {
    "NVFP4": nvfp4,
    "MXFP4": mxfp4,
    "MXFP8": mxfp8,
    "FP8": fp8,
    "FP8_PER_CHANNEL_PER_TOKEN": lambda weight: fp8(weight, axis=0),
    "FP8_PB_WO": lambda weight: fp8(weight, block_sizes={-1: 128, -2: 128}),
}


def main():
    torch.manual_seed(0)
    for algorithm, encode in ENCODERS.items():
        tensors, expected = encode(torch.randn(256, 384) * torch.rand(256, 1))
        stored = {f"layer.{key}": LazyTensor.computed(tensor, tensor.detach) for key, tensor in tensors.items()}
        (matrix,) = choose_importer({"quant_algo": algorithm}).gather(stored).values()
        torch.testing.assert_close(matrix[3:].read().decode(), expected[3:], rtol=0, atol=0)
        print(f"{algorithm}: equal")


if __name__ == "__main__":
    main()
