"""Changes to the output folder that a crash leaves either done or not done."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from shardtune.activity import mark_progress
from shardtune.console import notice
from shardtune.errors import RunError

# Whatever has this prefix is unfinished, and is removed by the next run in the folder.
SCRATCH = ".shardtune-scratch-"


def scratch_path(folder: Path) -> Path:
    return folder / f"{SCRATCH}{secrets.token_hex(6)}"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full or failing disk as such."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers are written in Rust, and their errors are not OSError.
        if not isinstance(error, OSError) and "(os error " not in str(error):
            raise
        raise RunError(
            f"cannot write {path}: {getattr(error, 'strerror', None) or error}. Earlier checkpoints are whole. "
            "Make room on the disk, or move the folder, and run the same command again."
        ) from None


def sync(path: Path) -> None:
    """Make a file, or a folder's entries, survive the loss of the machine."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    mark_progress()


def open_like_folder(path: Path) -> None:
    """safetensors makes its files private, so that a colleague or a server could not read them."""
    path.chmod(path.parent.stat().st_mode & 0o666)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path to write to, which then takes the place of `path`."""
    draft = scratch_path(path.parent)
    with writing(path):
        try:
            yield draft
            sync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        # An NFS client may still hold a file open; the next run takes what is left.
        shutil.rmtree(path.rename(scratch_path(path.parent)), ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def set_aside(path: Path) -> None:
    """Keep something that shardtune did not write, and whose name it needs."""
    if os.path.lexists(path):
        backup = path
        while os.path.lexists(backup):
            backup = backup.with_name(backup.name + ".bak")
        path.rename(backup)
        notice(f"{path} was not written by shardtune. It is kept as {backup.name}.")
