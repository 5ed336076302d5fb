"""An export appears whole or not at all, and never takes the place of anything."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from shardtune.errors import RunError, UserError
from shardtune.files import is_disk_error, publish

_DRAFT = ".shardtune-export"
_LOCK = ".lock"


def require_free(path: Path, may_be_empty_folder: bool = True) -> None:
    """Raise `UserError` if something is at `path`, other than an empty folder where that is allowed."""
    if may_be_empty_folder and path.is_dir() and all(entry.name == _DRAFT for entry in path.iterdir()):
        return
    if os.path.lexists(path):
        raise UserError(f"--to: {path} exists already, and an export replaces nothing. Remove it or choose a new name.")


@contextmanager
def drafting(target: Path, is_folder: bool) -> Iterator[Path]:
    """Yield a folder to write in, and publish it as `target`. If that is a file, the folder's files go beside it."""
    with scratch_folder(target) as files:
        yield files

        def require_free_names(folder: Path) -> None:
            for path in files.iterdir():
                require_free(folder / path.name, may_be_empty_folder=False)

        if is_folder:
            publish(files, target, make_room=require_free)
        else:
            publish(files, target.parent, make_room=require_free_names)


@contextmanager
def scratch_folder(target: Path, option: str = "--to") -> Iterator[Path]:
    """Yield an empty folder on `target`'s disk. If this process is killed, the next export there removes it."""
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
        if is_disk_error(error):
            raise RunError(f"cannot write {target}: {error}. Make room on the disk, or write elsewhere.") from None
        raise
    finally:
        shutil.rmtree(files, ignore_errors=True)
        lock.release()
        shutil.rmtree(draft, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """Remove the drafts that killed exports left in `parent`.

    An export makes `files` only while it holds the lock, so one that is starting is left alone.
    """
    for files in parent.glob(f"{_DRAFT}-*/files"):
        with suppress(OSError), FileLock(files.with_name(_LOCK), blocking=False):
            shutil.rmtree(files.parent)
