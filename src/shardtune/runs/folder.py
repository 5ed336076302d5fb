"""The output folder: its lock, the run that it holds, and which of its files are ours. Used by the first rank."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from shardtune.checkpoints.manifest import is_checkpoint, json_checksum
from shardtune.checkpoints.state import list_checkpoints
from shardtune.config.run_file import LEDGER
from shardtune.console import notice
from shardtune.errors import UserError
from shardtune.files import SCRATCH, open_like_folder, publish, remove, replacing, scratch_path, set_aside, writing
from shardtune.parallel.agree import on_every_rank, on_first_rank
from shardtune.parallel.ranks import Ranks
from shardtune.runs.history import METRICS, Record
from shardtune.runs.identity import Identity, differences

LOCK = ".shardtune.lock"
REFERENCE_CACHE = ".shardtune-reference-"
# The ranks of a killed run take a moment to die.
LOCK_SECONDS = 2
# What `from_pretrained` looks for. It would take any of these for a part of our result, or in its place.
MODEL_FILES = (
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
    *("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors", "pytorch_model*.bin"),
)


def read_ledger(path: Path) -> dict[str, Any]:
    """Return the folder's record of its run: `identity`, `files`, `resumed_from` and `result`. It may be empty."""
    try:
        return {**json.loads((path / LEDGER).read_bytes())}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {path / LEDGER}: {error}. Remove it, or choose another output_dir.") from None


def _free_name(path: Path) -> Path:
    """Return `path`, or else the first of `path-2`, `path-3` and so on that does not exist."""
    names = itertools.chain([path], (path.with_name(f"{path.name}-{number}") for number in itertools.count(2)))
    return next(name for name in names if not os.path.lexists(name))


def _is_whole(weights: Path) -> bool:
    """Return whether a safetensors file is as long as its header says."""
    with contextlib.suppress(OSError, SafetensorError), safe_open(weights, "numpy"):
        return True
    return False


def require_shared(path: Path, ranks: Ranks) -> None:
    """Raise unless every rank sees the same folder, so that the first checkpoint is not what finds out. Collective."""
    if ranks.local_size == ranks.world_size:
        return

    def leave_mark() -> Path:
        with writing(path):
            mark = scratch_path(path)
            mark.touch()
        return mark

    def find_mark() -> None:
        if not mark.exists():
            raise UserError(
                f"rank {ranks.rank} does not see the output_dir {path} that rank 0 does. Every rank writes a part of "
                "each checkpoint: choose a folder on a shared file system, or set save_strategy to no."
            )

    mark = on_first_rank(ranks, leave_mark)
    on_every_rank(ranks, find_mark)


class RunFolder:
    """A run's `output_dir`. Its `ledger` lists the files that shardtune wrote, and no others are ever removed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ledger: dict[str, Any] = {}
        self._lock = FileLock(path / LOCK, thread_local=False)
        self._created = False

    def lock(self) -> None:
        """Create the folder if need be, lock it, and read its ledger.

        The operating system holds the lock, over NFS too, and drops it however the process ends.
        """
        try:
            self._created = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise UserError(
                f"output_dir {self.path} is in use by another run. Wait for it to end, or choose another output_dir."
            ) from None
        except OSError as error:
            raise UserError(f"cannot use output_dir {self.path}: {error.strerror}. Choose another folder.") from None
        self.ledger = read_ledger(self.path)

    def unlock(self) -> None:
        """Remove leftover drafts and release the lock. A folder that was made for a run that never began goes too."""
        if self._lock.is_locked:
            self._remove_matching(SCRATCH)
            if self._created and not self.ledger:
                with contextlib.suppress(OSError):
                    (self.path / LOCK).unlink()
                    self.path.rmdir()
            self._lock.release()

    @property
    def is_finished(self) -> bool:
        """Whether the run ended, and its weights are still here and of their full length."""
        weights = [name for name in self.ledger.get("files", []) if name.endswith(".safetensors")]
        return bool(self.ledger.get("result")) and all(_is_whole(self.path / name) for name in weights)

    def identity(self) -> Identity | None:
        """Return the run in this folder, unless it never finished a step and so has nothing to lose."""
        metrics = self.path / METRICS
        has_steps = self.is_finished or list_checkpoints(self.path) or (metrics.exists() and metrics.stat().st_size)
        return self.ledger.get("identity") if has_steps else None

    def foreign_results(self) -> list[str]:
        """Return the names of the weights and checkpoints that another program left here."""
        others = [path.name for path in self.path.glob("checkpoint-*[0-9]") if not is_checkpoint(path)]
        return [] if self.ledger else sorted(self._foreign_model_files() + others)

    def own_files(self) -> list[Path]:
        """Return the checkpoints and other files that the run wrote, which replacing it removes."""
        # A ledger is only a file, so its names are matched against the folder and never followed.
        listed = [path for path in self.path.iterdir() if path.name in self.ledger.get("files", [])]
        return [*list_checkpoints(self.path).values(), *listed]

    def reference_cache(self, identity: Identity) -> Path:
        """Return the folder for the reference log-probabilities of the run with this identity."""
        return self.path / f"{REFERENCE_CACHE}{json_checksum(identity)[:16]}"

    def is_free(self, name: str) -> bool:
        """Return whether writing `name` would displace nothing of the user's."""
        return name in self.ledger["files"] or not (self.path / name).exists()

    def begin(self, identity: Identity, resumed_from: str | None, replace: bool, damaged: list[Path]) -> None:
        """Make the folder this run's. With `replace`, take away what an earlier run wrote, and nothing else.

        `damaged` checkpoints here get a name under which no run prunes them: their weights may still be of use.
        """
        with writing(self.path):
            self._remove_matching(SCRATCH)
            for path in damaged:
                if path.parent == self.path:
                    kept = path.rename(_free_name(path.with_name(f"{path.name}.damaged")))
                    notice(f"{path} is kept as {kept.name}.")
            if replace:
                resumed = resumed_from and Path(resumed_from).resolve()
                self._take_away([path for path in self.own_files() if path.resolve() != resumed], identity)
            files = [] if replace else self.ledger.get("files", [])
            self._update(identity=identity, resumed_from=resumed_from, result=None, files=files)

    def _take_away(self, paths: list[Path], successor: Identity) -> None:
        """Remove an earlier run's files or, if it is unfinished and has checkpoints, move them to a folder of theirs.

        A requeued job has `overwrite_output_dir` in its command, and must not lose days to one row added meanwhile.
        """
        if self.ledger.get("result") or not any(map(is_checkpoint, paths)):
            for path in paths:
                remove(path)
            return
        earlier = self.ledger.get("identity")
        why = f" ({'; '.join(differences(earlier, successor))})" if earlier else ""
        shelter = _free_name(self.path / "replaced")
        shelter.mkdir()
        for path in paths:
            path.rename(shelter / path.name)
        if self.ledger:
            shutil.copy(self.path / LEDGER, shelter)
        notice(f"{self.path} held an unfinished run that differs from this one{why}. It is kept in {shelter}.")

    def claim(self, *names: str) -> None:
        """Record names as ours before writing to them."""
        if new := [name for name in names if name not in self.ledger["files"]]:
            with writing(self.path):
                for name in new:
                    set_aside(self.path / name)
            self._update(files=self.ledger["files"] + new)

    def write(self, name: str, write: Callable[[Path], object]) -> None:
        """Claim `name`, have `write` fill a draft, and publish that."""
        self.claim(name)
        with replacing(self.path / name) as draft:
            write(draft)

    def move_in(self, draft: Path) -> None:
        """Move the files of a finished model into the folder."""
        paths = sorted(draft.iterdir())
        self.claim(*(path.name for path in paths))
        with writing(self.path):
            for name in self._foreign_model_files():
                set_aside(self.path / name)
            for path in filter(Path.is_file, paths):
                open_like_folder(path)
            publish(draft, self.path)

    def finish(self, last_step: Record) -> None:
        """Record that the run has ended with these metrics."""
        self._update(result=last_step)
        # An identity only samples a model's tensors, so a later run must not trust these.
        self._remove_matching(REFERENCE_CACHE)

    def _foreign_model_files(self) -> list[str]:
        found = {path.name for pattern in MODEL_FILES for path in self.path.glob(pattern)}
        return sorted(found.difference(self.ledger.get("files", [])))

    def _update(self, **fields: Any) -> None:
        self.ledger |= fields
        with replacing(self.path / LEDGER) as draft:
            draft.write_text(json.dumps(self.ledger, indent=1) + "\n")

    def _remove_matching(self, prefix: str) -> None:
        for path in list(self.path.glob(f"{prefix}*")):
            with contextlib.suppress(OSError):
                remove(path)
