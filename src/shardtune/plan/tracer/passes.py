"""Tracing one pass of a pack through the model: one layer of each kind, and all that surrounds the layers."""

import inspect
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from shardtune.data.packs import Packing
from shardtune.kernels.loss import LogitTransform
from shardtune.kernels.settings import KernelSettings
from shardtune.model.decoder import decoder_layers, save_activation_memory
from shardtune.model.packed import PackedModel
from shardtune.parallel.placement import Placement
from shardtune.plan.tracer.allocations import AllocationCounter, Usage
from shardtune.plan.tracer.meta_operators import META, map_tensors, tensors_in
from shardtune.plan.tracer.sample_pack import PackSizes, sample_pack

# Whether the layers save their activations, compute them again in the backward pass, or have no backward pass.
Saving = Literal["saved", "recomputed", "inference"]

# About two seconds' worth.
_MOST_OPERATORS = 50_000


@dataclass(frozen=True)
class Pass:
    """One pack's way through the model, and what decides the kernels that it meets."""

    sizes: PackSizes
    saving: Saving
    # Of the GPU, as in `sm_80`. It is None for a CPU.
    capability: int | None
    compiled: bool
    mlp_tokens: int | None
    padding_free: bool
    # The caller's own loop gets logits, or generates.
    own_loop: bool


class LayerBytes(NamedTuple):
    """What one layer needs, its input and output included."""

    # Kept after the forward pass: for the backward pass, or in generation as the key-value cache.
    saved: int
    # The peak of each pass, with what it saves.
    forward: int
    backward: int
    # That peak if the parameters' gradients stay until the layer's end, as they do under FSDP2.
    backward_with_gradients: int


class PassBytes(NamedTuple):
    # For each kind of layer.
    layers: tuple[LayerBytes, ...]
    # The hidden states between two layers.
    hidden: int
    # The layers' other arguments, such as masks and rotary tables.
    arguments: int
    # The peak of all the rest: the embedding, the final norm, the head and the loss.
    loss: int


class Tracer:
    """Traces passes through `model`, which is on the meta device and becomes the tracer's own.

    `kinds` has each decoder layer's kind, and `settings` is the object that the model was built with.
    """

    def __init__(self, model: PreTrainedModel, kinds: Sequence[int], settings: KernelSettings) -> None:
        self._model, self._kinds, self._settings = model, kinds, settings
        self._layers = decoder_layers(model)
        self._modules = list(model.modules())
        self._counters: dict[int | None, AllocationCounter] = {}
        self._counter = AllocationCounter(None)
        self._packed: PackedModel | None = None
        for module in self._modules:
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(META))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._take_gradient)

    def trace(self, run: Pass) -> PassBytes:
        """Return the bytes that `run` needs. It raises whatever the model's code does when it has no values."""
        self._counter = self._counters.setdefault(run.capability, AllocationCounter(run.capability))
        # Every layer holds this one object, so this spares building the model again.
        object.__setattr__(self._settings, "compiled", run.compiled)
        trains = run.saving != "inference"
        if self._model.training != trains:
            self._model.train(trains)
        compute_loss = self._own_loop(run) if run.own_loop else self._trainer_loop(run)
        layers, outside = _LayerTraces(self._counter, trains), Usage()
        with (
            self._layers_through(layers, run),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.set_grad_enabled(trains),
            self._counter.tracing(_MOST_OPERATORS),
            self._counter.counting_in(outside),
        ):
            loss = compute_loss()
            if trains:
                _backward(loss.sum())
        # A layer that a pass of text never calls, such as one that attends to an image, needs nothing.
        by_kind = [layers.bytes.get(kind, LayerBytes(0, 0, 0, 0)) for kind in range(len(set(self._kinds)))]
        return PassBytes(tuple(by_kind), layers.hidden_bytes, layers.argument_bytes, outside.peak)

    def _trainer_loop(self, run: Pass) -> Callable[[], Tensor]:
        if self._packed is None:
            self._packed = PackedModel(self._model, Packing(run.padding_free), META, self._settings)
            # A run reads this from the model's values.
            cap = getattr(self._model.config.get_text_config(), "final_logit_softcapping", None)
            self._packed.transform = LogitTransform(cap=cap)
        return partial(self._packed, sample_pack(run.sizes, run.padding_free))

    def _own_loop(self, run: Pass) -> Callable[[], Tensor]:
        input_ids = torch.empty(1, run.sizes.tokens, dtype=torch.int64, device=META)
        if run.saving != "inference":
            return lambda: self._model(input_ids=input_ids, labels=input_ids, use_cache=False).loss
        keeps_last = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        arguments = {"logits_to_keep": 1} if keeps_last else {}
        return lambda: self._model(input_ids=input_ids, use_cache=True, **arguments).logits

    @contextmanager
    def _layers_through(self, traces: "_LayerTraces", run: Pass) -> Iterator[None]:
        """Wrap the layers as a run of this kind does, and send their calls to `traces`."""
        before = [(module, vars(module).get("forward")) for module in self._modules]
        recomputed = len(self._layers) if run.saving == "recomputed" else 0
        try:
            save_activation_memory(self._model, Placement(recompute_layers=recomputed, mlp_tokens=run.mlp_tokens))
            for layer, kind in zip(self._layers, self._kinds, strict=True):
                layer.forward = partial(traces.call, kind, layer.forward)
            yield
        finally:
            for module, forward in before:
                if forward is None:
                    vars(module).pop("forward", None)
                else:
                    vars(module)["forward"] = forward

    def _take_gradient(self, parameter: Tensor) -> None:
        parameter.grad = None
        if self._counter.usage is not None:
            self._counter.usage.gradients += parameter.nbytes


class _LayerTraces:
    """Stands in for the layers during one pass. The first of each kind is traced by itself, and the rest do nothing."""

    def __init__(self, counter: AllocationCounter, trains: bool) -> None:
        self._counter, self._trains = counter, trains
        self.bytes: dict[int, LayerBytes] = {}
        self.hidden_bytes = 0
        self._argument_storages: dict[int, torch.UntypedStorage] = {}
        self._outputs: dict[tuple[int, torch.dtype], Any] = {}

    @property
    def argument_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._argument_storages.values())

    def call(self, kind: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Return something of the form of the layer's output."""
        hidden = args[0] if args else kwargs.pop("hidden_states")
        # Some families widen their hidden states to fp32 in the first layer.
        key = kind, hidden.dtype
        if key not in self._outputs:
            args = self._cut_from_graph(args[1:])
            kwargs = {name: self._cut_from_graph(value) for name, value in kwargs.items()}
            self.bytes[kind], self._outputs[key] = self._trace(lambda x: forward(x, *args, **kwargs), hidden)
        output = self._outputs[key]
        first = output if isinstance(output, Tensor) else output[0]
        if first.shape != hidden.shape:
            raise NotImplementedError("a layer changes the shape of the hidden states")
        self.hidden_bytes = max(self.hidden_bytes, first.nbytes)
        if self._trains and not hidden.requires_grad:
            hidden = hidden + _needing_gradient(hidden.dtype)
        hidden = hidden.to(first.dtype)
        return hidden if isinstance(output, Tensor) else (hidden, *output[1:])

    def _cut_from_graph(self, value: Any) -> Any:
        """Return an argument of a layer without its history, so that the backward pass stops there, and count it."""
        if isinstance(value, MutableMapping):
            # Layers pass keys and values on through such a mapping, so it must stay the same object.
            value.update({name: self._cut_from_graph(part) for name, part in value.items()})
            return value
        for tensor in tensors_in(value):
            self._argument_storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), value)

    def _trace(self, forward: Callable[[Tensor], Any], like: Tensor) -> tuple[LayerBytes, Any]:
        """Return what `forward` needs for an input `like` this one, and a copy of its output that is not counted."""
        usage = Usage()
        with self._counter.counting_in(usage):
            output = forward(_needing_gradient(like.dtype).expand(like.shape).clone())
            forward_peak = usage.restart_peak()
            with self._counter.counting_in(None):
                copy = map_tensors(lambda tensor: torch.empty_like(tensor, device=META), output)
                # The product's backward pass makes a whole gradient, which the layer's can then free.
                end = (tensors_in(output)[0] * 2).sum()
            del output
            saved = usage.live
            usage.restart_peak()
            if self._trains:
                _backward(end)
        return LayerBytes(saved, forward_peak, usage.peak, usage.peak_with_gradients), copy


def _backward(scalar: Tensor) -> None:
    """Run the backward pass. `Tensor.backward` would turn `AsOnDevice` off for as long as that takes."""
    from torch.autograd.graph import _engine_run_backward

    gradient = torch.ones_like(scalar)
    _engine_run_backward((scalar,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True)


def _needing_gradient(dtype: torch.dtype) -> Tensor:
    return torch.empty((), dtype=dtype, device=META, requires_grad=True)
