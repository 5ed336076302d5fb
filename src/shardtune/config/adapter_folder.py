"""Where an adapter's files are: in a folder, or in a snapshot of its hub repository."""

import functools
from pathlib import Path

from shardtune.errors import UserError

# The adapter, its tokenizer and what says how it was trained, but none of the checkpoints beside them.
_FILES = ["adapter_*", "*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "run.yaml"]
_OTHER_FILES = ["checkpoint-*", "runs/*", "wandb/*"]


def adapter_folder(adapter: str | Path) -> Path:
    """Return the folder of a local adapter, or of `NAME` or `NAME@REVISION` on the hub, downloaded if need be."""
    folder = Path(adapter).expanduser()
    return folder if folder.is_dir() else _snapshot(str(adapter))


def pinned(adapter: str) -> str:
    """Return a hub adapter's name with its commit, since a branch may move. A folder stays as it is."""
    if Path(adapter).is_dir():
        return adapter
    return f"{adapter.partition('@')[0]}@{_snapshot(adapter).name}"


@functools.cache
def _snapshot(adapter: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    name, _, revision = adapter.partition("@")
    try:
        folder = snapshot_download(name, revision=revision or None, allow_patterns=_FILES, ignore_patterns=_OTHER_FILES)
    except (OSError, HFValidationError):
        raise UserError(f"adapter {adapter} is not a folder here, and not a hub repository that can be read.") from None
    return Path(folder)
