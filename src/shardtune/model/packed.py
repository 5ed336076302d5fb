"""The model as the trainer calls it: a pack goes in, and the log-probability of each sequence's labels comes out."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shardtune.data.packs import Pack, Packing
from shardtune.errors import UserError
from shardtune.kernels.attention.segments import Segments, upload
from shardtune.kernels.loss import LogitTransform
from shardtune.layers.attention import attend_within_packs
from shardtune.layers.fused import GatedMLP
from shardtune.model.decoder import decoder_layers

# Small enough that a cap leaves the first unchanged, and large enough that it flattens the last.
_PROBE_LOGITS = (2.0**-20, -3.0, 40.0, -500.0, 2.0**40)


def _forget_longest_position(rotary: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Dynamic NTK keeps the frequencies of the longest sequence so far, until it sees a short one."""

    def at_start(value: Any) -> Any:
        return value[..., :1] * 0 if isinstance(value, Tensor) and not value.is_floating_point() else value

    rotary.forward(*map(at_start, args), **{name: at_start(value) for name, value in kwargs.items()})


class PackedModel(nn.Module):
    def __init__(self, model: PreTrainedModel, packing: Packing, device: torch.device) -> None:
        super().__init__()
        self.model, self.packing, self.device = model, packing, device
        # Found by the first forward pass.
        self.transform: LogitTransform | None = None
        self._hidden: Tensor | None = None
        self._read_rows: Tensor | None = None
        head = model.get_output_embeddings()
        self._probe = (
            torch.tensor(_PROBE_LOGITS, device=device).repeat(head.tokens)[: head.tokens].clone().view(1, 1, -1)
        )
        head.intercept = self._intercept
        # A balancing loss would depend on how the step is cut into packs.
        for switch in ("output_router_logits", "output_attentions", "output_hidden_states"):
            if getattr(model.config.get_text_config(), switch, False):
                setattr(model.config.get_text_config(), switch, False)
        for module in model.modules():
            if hasattr(module, "max_seq_len_cached") and "dynamic" in str(getattr(module, "rope_type", "")):
                module.register_forward_pre_hook(_forget_longest_position, with_kwargs=True)
        if packing.padding_free:
            attend_within_packs(model)
            self._skip_unread_rows(getattr(decoder_layers(model)[-1], "mlp", None))

    def forward(self, pack: Pack) -> Tensor:
        inputs = {"input_ids": upload(pack.input_ids, self.device), "use_cache": False}
        sources = upload(pack.sources, self.device)
        if self.packing.padding_free:
            inputs["position_ids"] = upload(pack.positions, self.device)
            inputs["segments"] = Segments(pack.paths, pack.own_counts, self.device)
            self._read_rows = upload(np.unique(pack.sources), self.device)
        logits = self.model(**inputs).logits
        hidden, self._hidden = self._hidden, None
        if self.transform is None:
            self.transform = self._identify_transform(logits, hidden, pack)
        assert hidden is not None
        hidden = hidden.flatten(0, 1).index_select(0, sources)
        head = self.model.get_output_embeddings()
        per_label = head.log_probabilities(hidden, upload(pack.labels, self.device), self.transform)
        # In fp64, since a preference loss is a small difference of these sums.
        per_use = per_label.index_select(0, upload(pack.predictions, self.device)).double()
        return per_use.new_zeros(pack.sequence_count).index_add(0, upload(pack.owners, self.device), per_use)

    def _intercept(self, hidden: Tensor) -> Tensor:
        self._hidden = hidden
        return self._probe.clone()

    def _identify_transform(self, logits: Tensor, hidden: Tensor | None, pack: Pack) -> LogitTransform:
        """Read what the model does after its head from what it did to known values, so that no table can be wrong."""
        if hidden is not None and hidden.shape[:-1] == pack.input_ids.shape and logits.shape == self._probe.shape:
            smallest, *_, largest = logits.flatten()[: len(_PROBE_LOGITS)].tolist()
            scale = smallest / _PROBE_LOGITS[0]
            transform = LogitTransform(scale, largest if largest < scale * _PROBE_LOGITS[-1] / 2 else None)
            if torch.allclose(transform.apply(self._probe)[0], logits.float(), rtol=1e-5):
                return transform
        raise UserError(f"{self.model.config.model_type} models compute their logits in a way that shardtune cannot.")

    def _skip_unread_rows(self, mlp: nn.Module | None) -> None:
        """Nothing reads the last MLP's output except where the next token is a label."""
        if not isinstance(mlp, GatedMLP):
            return
        whole = mlp.forward

        def forward(x: Tensor) -> Tensor:
            rows = self._read_rows
            if rows is None or len(rows) == x.shape[1]:
                return whole(x)
            return torch.zeros_like(x).index_copy_(1, rows, whole(x.index_select(1, rows)))

        mlp.forward = forward  # type: ignore[method-assign]
