"""The model as the trainer calls it: a pack goes in, and the log-probability of each trained token comes out."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shardtune.console import notice
from shardtune.data.packs import Pack, Packing
from shardtune.errors import UserError
from shardtune.kernels.attention.segments import Segments, upload
from shardtune.kernels.loss import LogitTransform
from shardtune.kernels.settings import KernelSettings
from shardtune.layers.attention import PackInputs, allow_packs, masks_for_a_pack
from shardtune.layers.overrides import overriding
from shardtune.model.decoder import decoder_layers
from shardtune.model.fusion import is_fused
from shardtune.model.token_mixers import mixes_tokens

# Small enough that a cap leaves the first unchanged, and large enough that it flattens the last.
_PROBE_LOGITS = (2.0**-20, -3.0, 40.0, -500.0, 2.0**40)


class PackedModel(nn.Module):
    """Runs `model` on packs. It keeps nothing from one call to the next, and `model` still takes ordinary batches."""

    def __init__(
        self, model: PreTrainedModel, packing: Packing, device: torch.device, settings: KernelSettings
    ) -> None:
        super().__init__()
        packing = _without_leaks(packing, model)
        self.model, self.packing, self.device, self.settings = model, packing, device, settings
        # What the model does to its head's output. The first forward pass finds it.
        self.transform: LogitTransform | None = None
        vocabulary = model.get_output_embeddings().tokens
        probe_logits = np.resize(np.array(_PROBE_LOGITS, np.float32), (1, 1, vocabulary))
        self._probe = torch.tensor(probe_logits, device=device)
        # Transformers' own balancing loss would depend on how the step is cut into packs.
        for switch in ("output_router_logits", "output_attentions", "output_hidden_states"):
            if getattr(model.config.get_text_config(), switch, False):
                setattr(model.config.get_text_config(), switch, False)
        for module in model.modules():
            if hasattr(module, "max_seq_len_cached") and "dynamic" in str(getattr(module, "rope_type", "")):
                module.register_forward_pre_hook(_forget_longest_position, with_kwargs=True)
        if packing.padding_free:
            allow_packs(model)
            for layer in decoder_layers(model):
                if mixers := _token_mixers(layer):
                    layer.forward = partial(_pass_pack_on, layer.forward, mixers)
            last_layer = decoder_layers(model)[-1]
            if is_fused(mlp := getattr(last_layer, "mlp", None)):
                last_layer.forward = partial(_skip_unscored_rows, last_layer.forward, mlp)

    def forward(self, pack: Pack) -> Tensor:
        """Return the log-probability of each trained token, `[trained tokens]`, one sequence after another."""
        hidden = self._final_hidden_states(pack).index_select(0, upload(pack.prediction_rows, self.device))
        labels = upload(pack.prediction_labels, self.device)
        logprobs = self.model.get_output_embeddings().compute_logprobs(hidden, labels, self.transform)
        # In fp64, since a preference loss is a small difference of their sums.
        return logprobs.index_select(0, upload(pack.token_predictions, self.device)).double()

    def _final_hidden_states(self, pack: Pack) -> Tensor:
        """Run Transformers' forward pass, and return what it gives to the head, `[tokens, width]`.

        For the length of the call, the head answers with known values in place of `[tokens, vocabulary]` logits.
        """
        head_inputs = []

        def capture(hidden: Tensor) -> Tensor:
            head_inputs.append(hidden)
            return self._probe.clone()

        input_ids = upload(pack.input_ids, self.device)
        with overriding(self.model.get_output_embeddings(), forward=capture), masks_for_a_pack():
            logits = self.model(input_ids=input_ids, use_cache=False, **self._pack_arguments(pack)).logits
        if self.transform is None:
            self.transform = self._identify_transform(logits, head_inputs, pack)
        return head_inputs[-1].flatten(0, 1)

    def _pack_arguments(self, pack: Pack) -> dict[str, Any]:
        if not pack.padding_free:
            return {}
        segments = Segments(pack.paths, pack.own_counts, self.device)
        scored_rows = upload(np.unique(pack.prediction_rows), self.device)
        position_ids = upload(pack.position_ids, self.device)
        return {"position_ids": position_ids, "pack": PackInputs(segments, self.settings, scored_rows)}

    def _identify_transform(self, logits: Tensor, head_inputs: list[Tensor], pack: Pack) -> LogitTransform:
        """Read what the model does after its head from what it did to known values, so that no table can be wrong."""
        if head_inputs and head_inputs[-1].shape[:-1] == pack.input_ids.shape and logits.shape == self._probe.shape:
            smallest, *_, largest = logits.flatten()[: len(_PROBE_LOGITS)].tolist()
            scale = smallest / _PROBE_LOGITS[0]
            is_capped = largest < scale * _PROBE_LOGITS[-1] / 2
            transform = LogitTransform(scale, largest if is_capped else None)
            if torch.allclose(transform.apply(self._probe)[0], logits.float(), rtol=1e-5):
                return transform
        raise UserError(f"{self.model.config.model_type} models compute their logits in a way that shardtune cannot.")


def _token_mixers(layer: nn.Module) -> list[nn.Module]:
    """Return the modules of a decoder layer in which tokens meet outside the attention function."""
    return [module for module in layer.modules() if mixes_tokens(module)]


def leaking_mixers(model: PreTrainedModel) -> list[str]:
    """Return the classes of those modules that run their own code, which would let a pack's examples see each other."""
    mixers = [mixer for layer in decoder_layers(model) for mixer in _token_mixers(layer)]
    return sorted({type(mixer).__name__ for mixer in mixers if not is_fused(mixer)})


def _without_leaks(packing: Packing, model: PreTrainedModel) -> Packing:
    """Return `packing`, or one example a pack if a layer that runs its own code would let examples see each other."""
    unfused = leaking_mixers(model)
    if not (packing.padding_free and unfused):
        return packing
    notice(f"Examples run one at a time, since {', '.join(unfused)} could not be matched with shardtune's own code.")
    return packing.one_example_a_pack()


def _pass_pack_on(layer_forward: Callable[..., Any], mixers: list[nn.Module], *args: Any, **kwargs: Any) -> Any:
    """Run a decoder layer and give its `pack` to `mixers`, since not every layer passes its arguments on."""
    with ExitStack() as stack:
        for mixer in mixers:
            stack.enter_context(overriding(mixer, forward=partial(mixer.forward, pack=kwargs.get("pack"))))
        return layer_forward(*args, **kwargs)


def _forget_longest_position(rotary: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Reset dynamic NTK scaling, which keeps the frequencies of the longest sequence until it sees a short one."""

    def at_start(value: Any) -> Any:
        return value[..., :1] * 0 if isinstance(value, Tensor) and not value.is_floating_point() else value

    rotary.forward(*map(at_start, args), **{name: at_start(value) for name, value in kwargs.items()})


def _skip_unscored_rows(layer_forward: Callable[..., Any], mlp: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the last layer, and its MLP only on the rows that the loss reads. Nothing reads the others."""
    if (pack := kwargs.get("pack")) is None or pack.scored_rows is None:
        return layer_forward(*args, **kwargs)
    rows, on_all_rows = pack.scored_rows, mlp.forward

    def on_scored_rows(x: Tensor) -> Tensor:
        if len(rows) == x.shape[1]:
            return on_all_rows(x)
        return torch.zeros_like(x).index_copy_(1, rows, on_all_rows(x.index_select(1, rows)))

    with overriding(mlp, forward=on_scored_rows):
        return layer_forward(*args, **kwargs)
