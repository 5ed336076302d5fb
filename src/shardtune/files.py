"""Changes to files that a crash leaves either done or not done.

Whatever shardtune writes for keeps is written as a draft under another name, and then given to `publish`.
"""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from shardtune.activity import mark_progress
from shardtune.console import notice
from shardtune.errors import RunError

# Whatever has this prefix is unfinished, and is removed by the next run in the folder.
SCRATCH = ".shardtune-scratch-"
# No library loads a model or an adapter from a folder that lacks its config.
_CONFIG_FILES = ("config.json", "adapter_config.json")
# From a folder that may be written but not listed, and from file systems that sync only files.
_CANNOT_SYNC_FOLDER = (errno.EACCES, errno.EINVAL, errno.ENOTSUP)


def scratch_path(folder: Path) -> Path:
    """Return a new hidden name in `folder`, for a draft."""
    return folder / f"{SCRATCH}{secrets.token_hex(6)}"


def publish(draft: Path, target: Path, make_room: Callable[[Path], object] | None = None, durable: bool = True) -> None:
    """Put a finished file or folder in `target`'s place, on the same file system, by renaming it.

    If `target` is a folder already, it may be a mount point or hold other files. The draft's entries then move into
    it one by one, each replacing its namesake, and a model's config last, so that no part of a model loads as a whole.

    `make_room(target)` removes or refuses what is in the way. It is called once the draft is safely on disk.
    Without `durable` nothing is synced, which is enough for content that is verified whenever it is read.
    """
    if durable:
        for path in [*draft.rglob("*"), draft]:
            sync(path)
    if make_room:
        make_room(target)
    if draft.is_dir() and target.is_dir():
        changed_folder = target
        for entry in sorted(draft.iterdir(), key=lambda entry: (entry.name in _CONFIG_FILES, entry.name)):
            if entry.is_dir():
                remove(target / entry.name)
            entry.replace(target / entry.name)
    else:
        changed_folder = target.parent
        draft.replace(target)
    if durable:
        sync(changed_folder)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write a file to, and publish that as `path` if the block succeeds."""
    draft = scratch_path(path.parent)
    with writing(path):
        try:
            yield draft
            publish(draft, path)
        finally:
            draft.unlink(missing_ok=True)


def is_disk_error(error: Exception) -> bool:
    """Return whether the system refused a read or a write. safetensors and tokenizers say so only in their message."""
    return isinstance(error, OSError) or "(os error " in str(error)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full or failing disk under a run's folder into a `RunError` that names `path`."""
    try:
        yield
    except Exception as error:
        if not is_disk_error(error):
            raise
        raise RunError(
            f"cannot write {path}: {getattr(error, 'strerror', None) or error}. Earlier checkpoints are whole. "
            "Make room on the disk, or move the folder, and run the same command again."
        ) from None


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of entries, to disk, so that it survives the loss of the machine."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC_FOLDER or not path.is_dir():
            raise
    mark_progress()


def open_like_folder(path: Path) -> None:
    """Give a file its folder's permissions. safetensors makes files private, which shuts out colleagues and servers."""
    path.chmod(path.parent.stat().st_mode & 0o666)


def remove(path: Path) -> None:
    """Remove a file or a folder, if it exists. A folder is renamed first, so that a crash leaves no part of it."""
    if path.is_dir() and not path.is_symlink():
        # An NFS client may still hold a file open; the next run takes what is left.
        shutil.rmtree(path.rename(scratch_path(path.parent)), ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def set_aside(path: Path) -> None:
    """Rename something that shardtune did not write to `NAME.bak`, if it exists, to free its name."""
    if os.path.lexists(path):
        backup = path
        while os.path.lexists(backup):
            backup = backup.with_name(backup.name + ".bak")
        path.rename(backup)
        notice(f"{path} was not written by shardtune. It is kept as {backup.name}.")
