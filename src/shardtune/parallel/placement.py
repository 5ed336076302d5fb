"""Where a run keeps its tensors. These choices change speed and memory, never the result."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    # Ranks that hold one copy of the base between them: 1 replicates, all ranks shard, a node's ranks are hybrid.
    shard_ranks: int = 1
    pack_tokens: int = 2048
    # Counted from the first layer.
    recompute_layers: int = 0
    offload_layers: int = 0
    offload_vocabulary: bool = False
    # Keep a layer's gathered weights from its forward pass until its backward pass.
    keep_gathered: bool = False
    # Shard adapters and their optimizer with their layer. Full tuning always does.
    shard_adapters: bool = False
    # Keep the inputs of recomputed layers in host memory.
    offload_activations: bool = False
    # Run each MLP on this many tokens at a time, and again in the backward pass.
    mlp_tokens: int | None = None
    compile: bool = False
    # Copy a checkpoint's state on the host, so that training goes on while it is written.
    stage_checkpoints: bool = True
    # On a CPU, keep freed memory for the next step: faster, but the heap fragments.
    reuse_memory: bool = True
