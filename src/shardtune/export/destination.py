"""An export appears whole or not at all, and never takes the place of anything."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from shardtune.errors import RunError, UserError

_DRAFT = ".shardtune-export"
_LOCK = ".lock"


def require_free(path: Path, may_be_empty_folder: bool = True) -> None:
    if may_be_empty_folder and path.is_dir() and all(entry.name == _DRAFT for entry in path.iterdir()):
        return
    if os.path.lexists(path):
        raise UserError(f"--to: {path} exists already, and an export replaces nothing. Remove it or choose a new name.")


@contextmanager
def drafting(target: Path, is_folder: bool) -> Iterator[Path]:
    """A folder to write in. It becomes `target`, or its files move to `target`'s side if that is a file."""
    with scratch_folder(target) as files:
        yield files
        _publish(files, target, is_folder)


@contextmanager
def scratch_folder(target: Path, option: str = "--to") -> Iterator[Path]:
    """An empty folder on `target`'s disk. If this process is killed, the next export to that place removes it."""
    # An empty folder may be a mount point, which nothing can be renamed onto.
    draft = target / _DRAFT if target.is_dir() else target.with_name(f"{_DRAFT}-{target.name}")
    files = draft / "files"
    try:
        draft.mkdir(parents=True, exist_ok=True)
        lock = FileLock(draft / _LOCK, blocking=False)
        lock.acquire()
    except Timeout:
        raise UserError(f"{option}: another export is writing {target}.") from None
    except OSError as error:
        raise UserError(f"{option}: cannot write {target}: {error.strerror}.") from None
    try:
        for left_by_a_killed_export in filter(Path.is_dir, draft.iterdir()):
            shutil.rmtree(left_by_a_killed_export)
        _remove_abandoned(draft.parent)
        files.mkdir()
        yield files
    except Exception as error:
        # tokenizers and safetensors are written in Rust, and their errors are not OSError.
        if isinstance(error, OSError) or "(os error " in str(error):
            raise RunError(f"cannot write {target}: {error}. Make room on the disk, or write elsewhere.") from None
        raise
    finally:
        shutil.rmtree(files, ignore_errors=True)
        lock.release()
        shutil.rmtree(draft, ignore_errors=True)


def sync_files(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _remove_abandoned(parent: Path) -> None:
    """An export makes `files` only while it holds the lock, so one that is starting is left alone."""
    for files in parent.glob(f"{_DRAFT}-*/files"):
        with suppress(OSError), FileLock(files.with_name(_LOCK), blocking=False):
            shutil.rmtree(files.parent)


def _publish(files: Path, target: Path, is_folder: bool) -> None:
    sync_files(files)
    require_free(target, is_folder)
    if is_folder and not target.is_dir():
        files.rename(target)
        return
    # Nothing loads a folder without config.json, so that comes last.
    for path in sorted(files.iterdir(), key=lambda path: path.name == "config.json"):
        final = (target if is_folder else target.parent) / path.name
        require_free(final, may_be_empty_folder=False)
        path.rename(final)
