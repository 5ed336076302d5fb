"""The checkpoint format by itself, on real ranks, with tensors whose right values are known."""

import json
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from shardtune.checkpoints.manifest import (
    FORMAT_VERSION,
    DamagedCheckpoint,
    is_checkpoint,
    read_checkpoint_weights,
    read_manifest,
    verify_files,
)
from shardtune.checkpoints.state import load_state, verify_checkpoint, write_checkpoint
from shardtune.errors import UserError
from shardtune.parallel.ranks import join_ranks
from tests.support.commands import run_ranks


def known_state():
    """Odd shapes, among them scalars and tensors with fewer rows than there are ranks."""
    shapes = random.Random(0)
    generator = torch.Generator().manual_seed(0)
    model = {
        f"layers.{index}.weight": torch.randn([shapes.randint(1, 7) for _ in range(index % 4)], generator=generator)
        for index in range(24)
    }
    optimizer = {f"{name}.moment": 2 * tensor for name, tensor in model.items()}
    return {"model": model, "optimizer": optimizer | {"step": torch.tensor(7)}}


def spread(state, mesh_shape, seed):
    mesh, choices = init_device_mesh("cpu", mesh_shape), random.Random(seed)
    placements = [Replicate(), Shard(0)][-len(mesh_shape) :]
    return {
        part: {
            name: distribute_tensor(tensor, mesh, placements, src_data_rank=None)
            if tensor.ndim and choices.random() < 0.7
            else tensor
            for name, tensor in tensors.items()
        }
        for part, tensors in state.items()
    }


def write(folder, mesh_shape, copy=True):
    join_ranks()
    state = spread(known_state(), mesh_shape, seed=1)

    def spoil():
        for tensors in state.values():
            for tensor in tensors.values():
                tensor.zero_()

    def describe(draft):
        (draft / "note.txt").write_text("a small file")
        return {"step": 1}

    write_checkpoint(state, folder / "draft", folder / "checkpoint-1", dist.group.WORLD, spoil, describe, copy)


def load(path):
    ranks = join_ranks()
    expected = known_state()
    blank = {part: {name: torch.zeros_like(t) for name, t in tensors.items()} for part, tensors in expected.items()}
    state = spread(blank, (ranks.world_size,), seed=2)
    verify_checkpoint(path, ranks)
    load_state(state, path)
    return all(
        torch.equal(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor, expected[part][name])
        for part, tensors in state.items()
        for name, tensor in tensors.items()
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    run_ranks(4, write, folder, (2, 2))
    return folder / "checkpoint-1"


def test_state_returns_on_other_ranks_and_layouts_though_it_changed_once_staged(saved):
    assert run_ranks(3, load, saved) == [True] * 3


def test_without_room_for_a_copy_the_state_is_held_until_it_is_written(tmp_path):
    run_ranks(2, write, tmp_path, (2,), False)
    assert run_ranks(1, load, tmp_path / "checkpoint-1") == [True]


def test_weights_are_read_whole_without_a_process_group(saved):
    weights, expected = read_checkpoint_weights(saved), known_state()["model"]
    assert set(weights) == set(expected)
    assert all(torch.equal(weights[name], tensor) for name, tensor in expected.items())


def test_replicas_are_stored_once_and_nothing_is_pickled(saved):
    files = list((saved / "state").iterdir())
    assert {path.suffix for path in files} == {".safetensors"}
    stored = sum(path.stat().st_size - 8 - int.from_bytes(path.read_bytes()[:8], "little") for path in files)
    assert stored == sum(tensor.nbytes for tensors in known_state().values() for tensor in tensors.values())


def test_any_flipped_bit_cut_or_missing_file_is_found(saved):
    choices = random.Random(0)
    for path in sorted(path for path in saved.rglob("*") if path.is_file()):
        content = path.read_bytes()
        flipped = bytearray(content)
        flipped[choices.choice([at for at, byte in enumerate(content) if byte not in b" \n"][30:] or [0])] ^= 1
        for damaged in (flipped, content[: len(content) // 2], None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(DamagedCheckpoint, match=path.name):
                verify_files(saved, read_manifest(saved)["files"].items())
            assert is_checkpoint(saved)
        path.write_bytes(content)


def test_a_later_format_asks_for_an_upgrade_and_is_not_called_damaged(tmp_path):
    (tmp_path / "checkpoint.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match="Upgrade shardtune") as raised:
        read_checkpoint_weights(tmp_path)
    assert not isinstance(raised.value, DamagedCheckpoint)
