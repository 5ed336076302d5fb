"""Start this process's command again in its place, with a note from the attempt that failed.

Ranks cannot leave a collective that one of them will never join. A process that replaces itself keeps its id, so this
works under any launcher.
"""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from shardtune.config.options import Options

_NOTES, _OPTIONS = "SHARDTUNE_RESTARTS", "SHARDTUNE_OPTIONS"
_passed_on: dict[str, str] = {}
_arguments: list[str] | None = None

Note = dict[str, Any]


def allow_restart(module: str, *arguments: str) -> None:
    """Declare that this process is shardtune's own, and that `python -m module arguments` repeats it."""
    global _arguments
    _arguments = [sys.executable, "-P", "-m", module, *arguments]


def read_once(read: Callable[[], Options]) -> Options:
    """Return the command's options as its first attempt read them: the YAML file may have been edited since."""
    if earlier_notes() and _OPTIONS in os.environ:
        return Options.model_validate_json(os.environ[_OPTIONS])
    options = read()
    _passed_on[_OPTIONS] = options.model_dump_json(exclude_unset=True)
    return options


def is_own_process() -> bool:
    """Return whether shardtune's command or launcher started this process.

    Otherwise it is the user's script or notebook.
    """
    return _arguments is not None


def earlier_notes() -> list[Note]:
    """Return one note for each time that this process has been restarted."""
    return json.loads(os.environ.get(_NOTES, "[]"))


def restart(note: Note) -> NoReturn:
    """Replace this process, from any of its threads."""
    assert _arguments
    # The GPU's memory is freed only once the driver's files are closed, and libraries may not have asked for that.
    for descriptor in (int(path.name) for path in Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):
            os.set_inheritable(descriptor, descriptor <= 2)
    passed_on = {_NOTES: json.dumps([*earlier_notes(), note]), "PYTHONPATH": os.pathsep.join(sys.path)}
    os.execve(sys.executable, _arguments, os.environ | _passed_on | passed_on)
