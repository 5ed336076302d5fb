"""A base model's weights, read a run of rows at a time under the skeleton's names."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from shardtune.base.keys import match_keys
from shardtune.base.matrices import Matrix, find_matrices
from shardtune.errors import UserError
from shardtune.quant.lazy import LazyMatrix, LazyTensor, Stored
from shardtune.quant.quantize import quantize_rows, quantized_format
from shardtune.quant.weight import FrozenWeight, WeightFormat

Part = TypeVar("Part", LazyTensor, LazyMatrix)
# Buffers that old versions of Transformers saved, and the scales of quantized activations.
_LEFTOVER = re.compile(
    r"(inv_freq|masked_bias|position_ids|[._](input|input_global|output|activation|q|k|v|kv)_(scale|zero_point))$"
)


class UntiedHeadError(UserError):
    """The config ties the head to the embedding, and the files hold a head of their own."""


class Checkpoint:
    """The constructor checks every name and shape, so nothing is ever left at a random initial value."""

    def __init__(self, skeleton: PreTrainedModel, stored: dict[str, Stored], quantization: str = "none") -> None:
        self.skeleton = skeleton
        self.matrices = find_matrices(skeleton)
        self.origins = match_keys(skeleton, stored)
        used = {key for origin in self.origins.values() for key in origin.keys}
        # AutoGPTQ gives every layer a bias of zeros, and GPT-2 kept its causal mask as one.
        used |= {key.removesuffix("weight") + "bias" for key in used} | {
            key for key in stored if key.endswith(".attn.bias")
        }
        # Vision towers, for instance.
        self.unused = {key: tensor for key, tensor in stored.items() if not (key in used or _LEFTOVER.search(key))}
        # For each name, the first name of the same tensor.
        self.tied: dict[str, str] = {}
        self._quantization = quantization
        self._targets: dict[str, Tensor] = skeleton.state_dict(keep_vars=True)
        self._parts = {name: self._in_one_format(name, origin.parts) for name, origin in self.origins.items()}
        for name in self.origins:
            self._check(name)
        self._share_tied_tensors()
        if missing := [name for name in self._targets if name not in self._parts]:
            more = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise UserError(f"its weight files lack the tensor {missing[0]}{more}")

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._targets[name].shape)

    def dtype(self, name: str) -> torch.dtype:
        """Return a tensor's dtype as it is stored. A quantized tensor decodes to fp32."""
        dtypes = {part.dtype for part in self._plain(name)}
        return dtypes.pop() if len(dtypes) == 1 else torch.float32

    def format(self, matrix: Matrix) -> WeightFormat:
        """Return how `matrix` is held. An embedding, which is not among `matrices`, is always decoded."""
        if matrix.name not in self.matrices:
            return WeightFormat(matrix.columns, self.dtype(matrix.name))
        if quantized := self._quantized(matrix.name):
            return replace(quantized[0].format, reordered=any(part.format.reordered for part in quantized))
        if self._quantization != "none" and matrix.is_quantizable:
            return quantized_format(self._quantization, matrix.columns, self.dtype(matrix.name))
        return WeightFormat(matrix.columns, self.dtype(matrix.name))

    def order(self, matrix: Matrix) -> Tensor | None:
        """Return the stored order of the columns: `[columns]`, or `[experts, columns]` for experts."""
        if not self.format(matrix).reordered:
            return None
        parts, rows = self._quantized(matrix.name), matrix.rows // max(matrix.experts, 1)
        orders = [_order(next(_clip(parts, start, start + 1))) for start in range(0, matrix.rows, rows)]
        return torch.stack(orders) if matrix.experts else orders[0]

    def matrix_rows(self, matrix: Matrix, start: int, stop: int, device: torch.device | str = "cpu") -> FrozenWeight:
        """Return rows of the [outputs, inputs] matrix. Rows of several reordered experts carry no `order`."""
        format = self.format(matrix)
        if start >= stop:
            tensors = {name: torch.empty(0, width, dtype=dtype) for name, (width, dtype) in format.fields.items()}
            weight = FrozenWeight(format, tensors)
        elif quantized := self._quantized(matrix.name):
            weight = replace(
                FrozenWeight.concatenate([part.read() for part in _clip(quantized, start, stop)]), format=format
            )
            if matrix.experts and start * matrix.experts // matrix.rows != (stop - 1) * matrix.experts // matrix.rows:
                weight = replace(weight, order=None)
        else:
            slabs = self._slabs(matrix)

            def read(start: int, stop: int) -> Tensor:
                return _join([slab.read() for slab in _clip(slabs, start, stop)]).to(device, format.dtype)

            if format.bits is None:
                return FrozenWeight.from_values(read(start, stop))
            return quantize_rows(self._quantization, read, matrix.columns, start, stop)
        tensors = {name: tensor.to(device) for name, tensor in weight.tensors.items()}
        return FrozenWeight(format, tensors, None if weight.order is None else weight.order.to(device))

    def tensor_rows(self, name: str, start: int, stop: int) -> Tensor:
        """Return a slice along axis 0 of any parameter or persistent buffer, as the skeleton holds it."""
        length, *inner = self.shape(name)
        stop = min(stop, length)
        if start >= stop:
            return torch.empty(0, *inner, dtype=self.dtype(name))
        matrix = self.matrices.get(name)
        if matrix and matrix.transposed and self._is_by_output(name):
            if not matrix.experts:
                return self._decode(name, 0, matrix.rows).T[start:stop].contiguous()
            values = self._decode(name, start * inner[1], stop * inner[1])
            return values.view(-1, inner[1], inner[0]).mT.contiguous()
        # A part may be one expert of a stack, and so have an axis less.
        rows = math.prod(inner) // math.prod(self._parts[name][0].shape[1:])
        return self._decode(name, start * rows, stop * rows).view(stop - start, *inner)

    def tensor(self, name: str) -> Tensor:
        shape = self.shape(name)
        return self.tensor_rows(name, 0, shape[0]) if shape else self._plain(name)[0].read()

    def _plain(self, name: str) -> list[LazyTensor]:
        return [part for part in self._parts[name] if isinstance(part, LazyTensor)]

    def _quantized(self, name: str) -> list[LazyMatrix]:
        return [part for part in self._parts[name] if isinstance(part, LazyMatrix)]

    def _is_by_output(self, name: str) -> bool:
        """Return whether the parts are [outputs, inputs] even if the module holds the tensor the other way."""
        origin = self.origins.get(name)
        return bool(origin and (origin.is_by_output or any(isinstance(part, LazyMatrix) for part in origin.parts)))

    def _in_one_format(self, name: str, parts: list[Stored]) -> list[Stored]:
        """Return the parts as one matrix can hold them: decoded, if only some are quantized or not all alike."""
        if name in self.matrices and self.matrices[name].transposed:
            parts = [part.transpose() if isinstance(part, LazyMatrix) else part for part in parts]
        formats = {replace(part.format, reordered=False) if isinstance(part, LazyMatrix) else None for part in parts}
        if len(formats) == 1:
            return parts
        return [part.decoded() if isinstance(part, LazyMatrix) else part for part in parts]

    def _decode(self, name: str, start: int, stop: int) -> Tensor:
        """Return the values of the parts' rows `[start, stop)`."""
        if quantized := self._quantized(name):
            return _join([part.read().decode() for part in _clip(quantized, start, stop)])
        return _join([part.read() for part in _clip(self._plain(name), start, stop)]).to(self.dtype(name))

    def _slabs(self, matrix: Matrix) -> list[LazyTensor]:
        """Return a floating-point matrix as [outputs, inputs] pieces."""
        slabs = []
        for part in self._plain(matrix.name):
            slabs += [part[expert] for expert in range(part.shape[0])] if len(part.shape) == 3 else [part]
        is_swapped = matrix.transposed and not self._is_by_output(matrix.name)
        return [slab.transpose() for slab in slabs] if is_swapped else slabs

    def _check(self, name: str) -> None:
        shape, parts = self.shape(name), self._parts[name]
        if self._is_by_output(name):
            matrix = self.matrices.get(name)
            shape = (matrix.rows, matrix.columns) if matrix else (math.prod(shape[:-1]), *shape[-1:])
            self._check_orders_agree(name, matrix)
        if len(parts) == 1 and len(parts[0].shape) == len(shape):
            fits = parts[0].shape == shape
        else:
            trailing = all(part.shape[1:] == shape[len(shape) - len(part.shape) + 1 :] for part in parts)
            stacked = len(parts) > 1 or shape[:1] == (1,)
            fits = stacked and trailing and sum(math.prod(part.shape) for part in parts) == math.prod(shape)
        if not fits:
            found = f"shape {list(parts[0].shape)}" + (f" in each of {len(parts)} parts" if len(parts) > 1 else "")
            raise UserError(f"the tensor {name} has {found}, where config.json needs {list(shape)}")
        for part in self._plain(name):
            if self._targets[name].is_floating_point() and (
                part.dtype.itemsize == 1 or not part.dtype.is_floating_point
            ):
                raise UserError(f"the tensor {name} is {part.dtype}, and no quantization_config says how to decode it")

    def _check_orders_agree(self, name: str, matrix: Matrix | None) -> None:
        parts = self._quantized(name)
        if matrix and len(parts) > 1 and any(part.format.reordered for part in parts):
            each = max(len(parts) // max(matrix.experts, 1), 1)
            for index, part in enumerate(parts):
                if index % each and not torch.equal(_order(part), _order(parts[index - 1])):
                    raise UserError(f"the parts of {name} share an input, but not an activation order")

    def _share_tied_tensors(self) -> None:
        names_by_tensor = defaultdict(list)
        for name, tensor in self._targets.items():
            names_by_tensor[id(tensor)].append(name)
        for names in names_by_tensor.values():
            self.tied |= dict.fromkeys(names, names[0])
            present = [name for name in names if name in self._parts]
            for name in present[1:]:
                if not torch.equal(self._sample(present[0]), self._sample(name)):
                    raise UntiedHeadError(f"it ties {name} to {present[0]}, but the files hold different values")
            if present:
                self._parts |= dict.fromkeys(names, self._parts[present[0]])

    def _sample(self, name: str) -> Tensor:
        """Return the first and last rows, where special and added tokens are.

        A rank should not read a whole embedding.
        """
        length = self.shape(name)[0]
        return torch.cat([self.tensor_rows(name, start, start + 64) for start in (0, max(length - 64, 0))]).float()


def _clip(parts: Sequence[Part], start: int, stop: int) -> Iterator[Part]:
    """Return rows `[start, stop)` of parts that follow one another."""
    for part in parts:
        if start < part.shape[0] and stop > 0:
            yield part[max(start, 0) : stop]
        start, stop = start - part.shape[0], stop - part.shape[0]


def _join(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _order(part: LazyMatrix) -> Tensor:
    order = part.read_order()
    return torch.arange(part.format.columns) if order is None else order
