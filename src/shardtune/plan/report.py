"""A plan, as a table and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from shardtune.console import format_bytes
from shardtune.parallel.placement import Placement
from shardtune.plan.memory import CHECKPOINT_BYTES_PER_PARAMETER, Breakdown, Estimator, Memory


@dataclass(frozen=True)
class Plan:
    placement: Placement
    estimator: Estimator
    # The length of the examples, where there was no data to measure.
    assumed_length: int | None = None
    remedies: list[str] = field(default_factory=list)

    @cached_property
    def memory(self) -> Memory:
        return self.estimator.estimate(self.placement)

    @property
    def fits_memory(self) -> bool:
        return self.memory.load <= 1

    @property
    def fits(self) -> bool:
        free = self.estimator.machine.free_disk
        return self.fits_memory and (free is None or self._disk_bytes(1) <= free)

    @property
    def layout(self) -> str:
        asked, ranks = self.estimator.options.layout, self.placement.shard_ranks
        if asked != "auto":
            return asked
        return "replicate" if ranks == 1 else "shard" if ranks == self.estimator.machine.ranks else "hybrid"

    @property
    def disk_bytes(self) -> int:
        """Return the bytes of the checkpoints that are kept, the one being written, the best one, and the result."""
        options = self.estimator.options
        return self._disk_bytes((options.save_total_limit or 1) + 1 + bool(options.eval_dataset or options.val_size))

    def _disk_bytes(self, checkpoints: int) -> int:
        options, workload = self.estimator.options, self.estimator.workload
        if workload.own_loop or not workload.training:
            return 0
        per_parameter = CHECKPOINT_BYTES_PER_PARAMETER * checkpoints * (options.save_strategy != "no") + 4
        return per_parameter * self.estimator.inventory.trainable

    def as_json(self) -> dict[str, Any]:
        inventory, machine, memory = self.estimator.inventory, self.estimator.machine, self.memory
        return {
            "fits": self.fits,
            "layout": self.layout,
            "device_bytes": sum(memory.rank),
            "host_bytes": sum(memory.host),
            "disk_bytes": self.disk_bytes,
            "parameters": inventory.parameters,
            "trainable_parameters": inventory.trainable,
            "breakdown": {"device": memory.rank._asdict(), "host": memory.host._asdict()},
            "limits": {"device": machine.device_limit, "host": machine.host_limit, "disk": machine.free_disk},
            "ranks": machine.ranks,
            "precision": self.estimator.options.precision,
            "placement": asdict(self.placement),
            "fused_modules": inventory.fusion.fused,
            "unfused_modules": inventory.fusion.unfused,
            "remedies": self.remedies,
            "notes": list(self._notes()),
        }

    def describe(self) -> str:
        options, inventory, machine = self.estimator.options, self.estimator.inventory, self.estimator.machine
        ranks = _count(machine.node_ranks, "GPU" if machine.gpu else "CPU rank")
        lines = [
            f"Plan for {options.model} on {f'{machine.nodes} nodes of ' * (machine.nodes > 1)}{ranks}, "
            f"in {options.precision}: {inventory.parameters:,} parameters, {inventory.trainable:,} trained",
            "",
            *self._table(),
            "",
            f"Layout: {self.describe_layout()}.",
            self._describe_fusion(),
            *self._notes(),
        ]
        if self.fits:
            return "\n".join([*lines, "It fits."])
        remedies = [f"  {remedy} fits" for remedy in self.remedies]
        verdict = "It does not fit. Each of these is enough:" if remedies else "It does not fit, after any one change."
        return "\n".join([*lines, verdict, *remedies])

    def describe_layout(self) -> str:
        return ", ".join(self._choices())

    def _describe_fusion(self) -> str:
        fusion = self.estimator.inventory.fusion
        fused, unfused = (
            ", ".join(f"{count} {name}" for name, count in counts.items()) for counts in (fusion.fused, fusion.unfused)
        )
        return f"Fused: {fused or 'nothing'}." + (f" Running their own code: {unfused}." if unfused else "")

    def _table(self) -> Iterator[str]:
        machine, memory = self.estimator.machine, self.memory
        trained = "trained weights" if self.estimator.inventory.tuning.full else "adapters"
        names = [trained if name == "trained_weights" else name.replace("_", " ") for name in Breakdown._fields]
        rows = [
            *(row for row in zip(names, memory.rank, memory.host, strict=True) if row[1] or row[2] or row[0] == "loss"),
            ("total", sum(memory.rank), sum(memory.host)),
            ("limit", machine.device_limit if machine.gpu else None, machine.host_limit),
        ]
        yield f"  {'':16}{'each GPU' if machine.gpu else 'each rank':>12}{'host, a node':>14}"
        for name, *sizes in rows:
            device, host = (format_bytes(size) if size else "-" for size in sizes)
            yield f"  {name:16}{device:>12}{host:>14}"

    def _choices(self) -> Iterator[str]:
        placement, layers = self.placement, len(self.estimator.inventory.layers)
        yield self.layout
        tokens = f"{self.estimator.pack_size(placement):,} tokens"
        yield (
            f"packs of up to {tokens}" if self.estimator.workload.packable else f"one example of up to {tokens} a pass"
        )
        choices = {
            f"{placement.recompute_layers} of {layers} layers recomputed": placement.recompute_layers,
            f"{placement.offload_layers} of {layers} layers offloaded": placement.offload_layers,
            "embedding and head offloaded": placement.offload_vocabulary,
            "layer inputs offloaded": placement.offload_activations,
            f"MLP in chunks of {placement.mlp_tokens or 0:,}": placement.mlp_tokens,
            "adapters sharded": placement.shard_adapters,
            "gathered weights kept for the backward pass": placement.keep_gathered,
            "freed memory returned at once": not placement.reuse_memory,
            "compiled": placement.compile,
        }
        yield from (text for text, chosen in choices.items() if chosen)

    def _notes(self) -> Iterator[str]:
        options, machine, workload = self.estimator.options, self.estimator.machine, self.estimator.workload
        tuning = self.estimator.inventory.tuning
        examples = [f"that every example has {self.assumed_length:,} tokens"] if self.assumed_length else []
        yield from (f"Assumed: {assumption}." for assumption in (*examples, *machine.assumptions))
        if machine.gpu:
            yield "The reserve is for the CUDA context, NCCL and fragmentation, and on the host for the processes."
        elif machine.device_limit is not None:
            held, limit = format_bytes(sum(self.memory.device)), format_bytes(machine.device_limit)
            yield f"On CPU ranks gpu_memory ({limit}) caps the tensors that are not offloaded, which take {held}."
        if failure := self.estimator.inventory.activations.failure:
            yield f"The activations are a rough guess, since this model's code cannot be traced ({failure})."
        if self.disk_bytes:
            free = "" if machine.free_disk is None else f", and {format_bytes(machine.free_disk)} is free"
            more = " Each further checkpoint adds to that." * (options.save_total_limit == 0)
            yield f"Disk: checkpoints and the result take up to {format_bytes(self.disk_bytes)}{free}.{more}"
            if machine.free_disk is not None and machine.free_disk < self.disk_bytes:
                yield "Warning: the disk is too small for that. Lower --save_total_limit, or move --output_dir."
        if not self.placement.stage_checkpoints:
            yield "The host has no room for a copy of the state, so training waits while a checkpoint is written."
        if options.compile is True and not self.placement.compile:
            yield "compile has no effect: it needs a compiler and Python.h, and on a GPU, Triton and Ampere or later."
        if options.pack_tokens and not workload.packable:
            yield "pack_tokens has no effect: this model runs one example at a time."
        vocabulary = [path for path in tuning.target_modules if path in self.estimator.inventory.vocabulary_paths]
        causes = [*tuning.modules_to_save, *vocabulary, *["added_tokens"] * bool(options.added_tokens)]
        causes += ["DoRA"] * tuning.use_dora
        if causes and not tuning.full and workload.training:
            yield (
                f"This adapter is more than plain LoRA ({', '.join(causes)}), so it must be merged before serving: "
                "`shardtune export` does that."
            )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
