"""Write, find, check and load checkpoints. `checkpoints/manifest.py` describes their format."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from shardtune.checkpoints.manifest import (
    MANIFEST,
    OFFSETS,
    SHARDING_HEADER,
    STATE,
    file_checksum,
    is_checkpoint,
    manifest_text,
    read_manifest,
    verify_files,
)
from shardtune.errors import UserError
from shardtune.files import open_like_folder, publish, remove, set_aside, sync, writing
from shardtune.parallel.agree import on_every_rank, on_first_rank
from shardtune.parallel.ranks import Ranks

State = dict[str, dict[str, torch.Tensor]]
Describe = Callable[[Path], dict[str, Any]]


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step}"


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """Return the checkpoints in a folder, whole or not, by step and newest first."""
    paths = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
    found = {int(path.name.removeprefix("checkpoint-")): path for path in paths if is_checkpoint(path)}
    return dict(sorted(found.items(), reverse=True))


def verify_checkpoint(folder: Path, ranks: Ranks) -> dict[str, Any]:
    """Return the manifest if the state is whole, or raise on every rank. Each rank checks a share of the files.

    The files beside the state serve other commands. A run does not need them, and so does not lose its weights to them.
    """
    manifest = on_first_rank(ranks, lambda: read_manifest(folder))
    state = [(name, checksum) for name, checksum in manifest["files"].items() if name.startswith(f"{STATE}/")]
    share = state[ranks.rank :: ranks.world_size]
    on_every_rank(ranks, lambda: verify_files(folder, share))
    return manifest


def load_state(state: State, folder: Path) -> None:
    """Fill this rank's shards in place, whatever the ranks and layout that wrote them."""
    reader = dcp.HuggingFaceStorageReader(str((folder / STATE).absolute()))
    with torch.no_grad(), _unwrapped_failures():
        dcp.load(_flatten(state), storage_reader=reader)


def write_checkpoint(
    state: State,
    draft: Path,
    target: Path,
    group: dist.ProcessGroup | None,
    staged: Callable[[], None],
    describe: Describe,
    copy: bool = True,
) -> None:
    """Write every rank's shards to `draft`, and rename it to `target` once it is whole. Raises on all ranks or none.

    `staged` is called when the state may change again: once this rank has its copy or, without `copy`, once it has
    written the tensors that are already in host memory from where they are. `describe` is called on the first rank,
    to add the small files and give the manifest's fields. Without `group`, this rank writes the whole state.
    """
    writer = _ShardWriter(draft, target, staged, describe, copy)
    try:
        with _unwrapped_failures():
            dcp.save(_flatten(state), storage_writer=writer, process_group=group, no_dist=group is None)
    finally:
        if group is None or group.rank() == 0:
            remove(draft)


def _flatten(state: State) -> dict[str, torch.Tensor]:
    return {f"{part}/{name}": tensor for part, tensors in state.items() for name, tensor in tensors.items()}


@contextlib.contextmanager
def _unwrapped_failures() -> Iterator[None]:
    """Raise a failing rank's own error in place of PyTorch's collection of them, so that it keeps its type."""
    try:
        yield
    except dcp.CheckpointException as failed:
        raise next(iter(failed.failures.values()))[0] from None


class _ShardWriter(dcp.HuggingFaceStorageWriter):
    """Writes PyTorch's safetensors layout to a draft, with checksums, and publishes it."""

    def __init__(self, draft: Path, target: Path, staged: Callable[[], None], describe: Describe, copy: bool) -> None:
        super().__init__(str(draft))
        self.draft, self.target, self.staged, self.describe, self.copy = draft, target, staged, describe, copy

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        with writing(self.target):
            (self.draft / STATE).mkdir(parents=True, exist_ok=True)
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Tell each rank its number, for the names of its files."""
        return [dataclasses.replace(plan, storage_data=rank) for rank, plan in enumerate(plans)]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Write this rank's shards, and return each file's name and checksum."""
        shards = _shards_on_host(plan.items, planner, self.copy)
        if self.copy:
            self.staged()
        places = {item.index.fqn: {OFFSETS: item.tensor_data.chunk.offsets} for item in plan.items if item.tensor_data}
        results = []
        # The weights get files of their own, so that an export does not read the optimizer.
        for part in {key.partition("/")[0] for key in shards}:
            name = f"{STATE}/{part}-{plan.storage_data}.safetensors"
            keys, path = [key for key in shards if key.startswith(f"{part}/")], self.draft / name
            header = {SHARDING_HEADER: json.dumps({key: places[key] for key in keys}), "format": "pt"}
            with writing(self.target):
                save_file({key: shards.pop(key) for key in keys}, path, header)
                open_like_folder(path)
                # Only the node that wrote a file can flush it.
                sync(path)
                results.append(WriteResult(MetadataIndex(part), path.stat().st_size, (name, file_checksum(path))))
        if not self.copy:
            self.staged()
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """Add the small files and the manifest, and publish the draft.

        Runs on the first rank, once all have written.
        """
        files = dict(result.storage_data for of_rank in results for result in of_rank)
        with writing(self.target):
            if set(files) != {f"{STATE}/{path.name}" for path in (self.draft / STATE).iterdir()}:
                raise UserError(f"cannot save {self.target}: the nodes do not share the file system of output_dir.")
            fields = self.describe(self.draft)
            for path in self.draft.rglob("*"):
                if path.is_file() and path.parent.name != STATE:
                    files[path.relative_to(self.draft).as_posix()] = file_checksum(path)
            (self.draft / MANIFEST).write_text(manifest_text(fields | {"files": files}))
            publish(self.draft, self.target, make_room=remove if is_checkpoint(self.target) else set_aside)


def _shards_on_host(items: list[WriteItem], planner: SavePlanner, copy: bool) -> dict[str, torch.Tensor]:
    """Return this rank's shards in host memory, by key. With `copy`, none shares memory with the state."""
    shards = {item.index.fqn: cast(torch.Tensor, planner.resolve_data(item)).detach() for item in items}
    # Ranks past a tensor's last row hold empty shards, all at the same offset.
    return {key: shard.to("cpu", copy=copy).contiguous() for key, shard in shards.items() if shard.numel()}
