"""AdamW over replicated and sharded parameters, with clipping and fp16 loss scaling agreed across ranks."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from shardtune.adapters.names import is_lora_b
from shardtune.config.options import TrainingOptions
from shardtune.parallel.mesh import local, shard_copies
from shardtune.parallel.ranks import Ranks

# As in `torch.amp.GradScaler`, but the loss of one token can be the whole step's, so the scale starts lower.
_FIRST_LOSS_SCALE = 2.0**12
_STEPS_BEFORE_GROWTH = 2000


class Optimizer:
    def __init__(self, model: nn.Module, options: TrainingOptions, ranks: Ranks) -> None:
        self.options, self.ranks = options, ranks
        self.parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.state: dict[str, Tensor] = {
            f"{name}.{moment}": torch.zeros_like(parameter, requires_grad=False)
            for name, parameter in self.parameters.items()
            for moment in ("exp_avg", "exp_avg_sq")
        }
        self.state["updates"] = torch.zeros(1, dtype=torch.int64)
        self.state["loss_scale"] = torch.full((1,), _FIRST_LOSS_SCALE)
        self.state["updates_at_scale"] = torch.zeros(1, dtype=torch.int64)
        self._sharded = [parameter for parameter in self.parameters.values() if isinstance(parameter, DTensor)]
        replicated = [parameter for parameter in self.parameters.values() if not isinstance(parameter, DTensor)]
        # One buffer, so that a step reduces the replicated gradients in one call.
        sizes = [parameter.numel() for parameter in replicated]
        self._replicated_gradients = torch.zeros(sum(sizes), device=ranks.device)
        for parameter, gradient in zip(replicated, self._replicated_gradients.split(sizes), strict=False):
            parameter.grad = gradient.view_as(parameter)

    @property
    def loss_scale(self) -> float:
        return float(self.state["loss_scale"]) if self.options.precision == "fp16" else 1.0

    def zero_gradients(self) -> None:
        self._replicated_gradients.zero_()
        for parameter in self._sharded:
            parameter.grad = None

    def reduce_gradients(self) -> Tensor:
        """Sum the gradients over the ranks. Return this rank's part of their squared norm, still scaled.

        The parts of all ranks add up to the whole, since each is divided by the number of ranks that hold it.
        """
        self.ranks.sum(self._replicated_gradients)
        squared = _squared_norm([self._replicated_gradients]) / self.ranks.world_size
        groups = defaultdict(list)
        for parameter in self._sharded:
            if parameter.grad is not None:
                gradient = local(parameter.grad)
                groups[gradient.device, parameter.device_mesh.size(), shard_copies(parameter)].append(gradient)
        for (_, mesh_size, copies), gradients in groups.items():
            # FSDP2 has averaged them over their mesh.
            torch._foreach_mul_(gradients, mesh_size)
            squared += _squared_norm(gradients).to(self.ranks.device) / copies
        return squared

    def update(self, learning_rate: float, grad_norm: float) -> None:
        """Clip the gradient and take AdamW's step. A gradient that is not finite changes only the loss scale."""
        options, state = self.options, self.state
        if math.isfinite(grad_norm):
            clipping = min(1.0, options.max_grad_norm / (grad_norm + 1e-6)) if options.max_grad_norm else 1.0
            for (device, rate_ratio, decays), names in self._groups().items():
                self._update_group(names, device, learning_rate * rate_ratio, decays, clipping / self.loss_scale)
            state["updates"] += 1
            state["updates_at_scale"] += 1
        if options.precision == "fp16" and (
            not math.isfinite(grad_norm) or state["updates_at_scale"] >= _STEPS_BEFORE_GROWTH
        ):
            state["loss_scale"] *= 2 if math.isfinite(grad_norm) else 0.5
            state["updates_at_scale"].zero_()

    def _groups(self) -> dict[tuple[torch.device, float, bool], list[str]]:
        """Return the parameters' names by device, ratio of their learning rate, and whether they decay."""
        groups = defaultdict(list)
        for name, parameter in self.parameters.items():
            if parameter.grad is not None and local(parameter).numel():
                rate_ratio = self.options.loraplus_lr_ratio if is_lora_b(name) or parameter.ndim == 1 else 1.0
                is_norm_or_bias = parameter.ndim < 2 or "bias" in name or "norm" in name
                groups[local(parameter).device, rate_ratio, not is_norm_or_bias].append(name)
        return groups

    def _update_group(self, names: list[str], device: torch.device, rate: float, decays: bool, factor: float) -> None:
        parameters = [self.parameters[name] for name in names]
        gradients = [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
        if factor != 1:
            torch._foreach_mul_(gradients, factor)
        adamw(
            [local(parameter) for parameter in parameters],
            gradients,
            [local(self.state[f"{name}.exp_avg"]) for name in names],
            [local(self.state[f"{name}.exp_avg_sq"]) for name in names],
            [],
            list(self.state["updates"].to(device, torch.float32).repeat(len(names))),
            fused=True,
            amsgrad=False,
            beta1=self.options.adam_beta1,
            beta2=self.options.adam_beta2,
            lr=rate,
            weight_decay=self.options.weight_decay if decays else 0.0,
            eps=self.options.adam_epsilon,
            maximize=False,
        )


def _squared_norm(tensors: list[Tensor]) -> Tensor:
    """Return the sum of all squares. A CPU takes long tensors in pieces, or it would be off in the fourth digit."""
    pieces = [piece for tensor in tensors for piece in (tensor.flatten().split(2**16) if tensor.is_cpu else [tensor])]
    return torch.stack(torch._foreach_norm(pieces)).double().square().sum()
