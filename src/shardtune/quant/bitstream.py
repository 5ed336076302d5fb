"""Integer codes laid end to end in 32-bit words, lowest bit first, as GPTQ and compressed-tensors store them."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardtune.quant.lazy import LazyTensor


def unpack_stream(words: Tensor, bits: int, count: int) -> Tensor:
    """Return the first `count` codes of each row of int32 words, as uint8."""
    # The layout repeats every `period` bytes.
    period = bits // math.gcd(bits, 8)
    rows, width = words.shape[0], words.shape[1] * 4
    data = words.flatten().view(torch.uint8).view(rows, width)
    data = pad(data, (0, -width % period)).view(rows, -(-width // period), period)
    codes = []
    for bit in range(0, 8 * period, bits):
        byte, shift = divmod(bit, 8)
        code = data[..., byte] >> shift
        if shift + bits > 8:
            code |= data[..., byte + 1] << (8 - shift)
        codes.append(code)
    return torch.stack(codes, dim=-1).flatten(1)[:, :count] & (2**bits - 1)


def pack_stream(codes: Tensor, bits: int) -> Tensor:
    """Pack rows of uint8 codes into int32 words, for a width that divides a byte."""
    fields = pad(codes, (0, -codes.shape[1] % (32 // bits))).unflatten(1, (-1, 8 // bits))
    data = fields[..., 0].clone()
    for index in range(1, 8 // bits):
        data |= fields[..., index] << index * bits
    return data.view(torch.int32)


def read_words(words: LazyTensor, bits: int, start: int, stop: int) -> tuple[Tensor, int]:
    """Return each row's whole words that hold codes `[start, stop)`, and how many codes precede `start` in them."""
    period = 32 // math.gcd(bits, 32)
    first = start // period * period
    return words[:, first * bits // 32 : -(-stop * bits // 32)].read(), start - first


def read_stream(words: LazyTensor, bits: int, start: int, stop: int) -> Tensor:
    """Return codes `[start, stop)` of each row."""
    data, skipped = read_words(words, bits, start, stop)
    return unpack_stream(data, bits, skipped + stop - start)[:, skipped:]
