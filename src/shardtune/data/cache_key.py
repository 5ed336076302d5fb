"""What decides a cache entry's tokens, and the check that its files stayed the same while they were read."""

import os
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from shardtune.config.options import Options
from shardtune.data.chat.tokenizer import (
    TOKENIZER_FILES,
    template_text,
)
from shardtune.data.token_cache import hash_file
from shardtune.errors import UserError

_TEMPLATE_HOLDERS = ("tokenizer_config.json", "chat_template.json")
# The options that change a row's tokens.
_SHAPING_OPTIONS = {
    "chat_template",
    "train_separators",
    "objective",
    "system_prompt",
    "train_on",
    "overlong",
    "added_tokens",
    "trust_remote_code",
    "encoding",
    "text_unit",
    "text_prompts",
    "other_columns",
}


def tokenizing_settings(options: Options, folder: Path, stops_folder: Path, limit: int, now: datetime) -> list[Any]:
    """Return everything but the rows that decides the tokens, this package's code included."""
    package = Path(__file__).parent
    patterns = TOKENIZER_FILES + ["*.py"] * options.trust_remote_code
    files = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    files |= set(stops_folder.glob("generation_config.json"))
    files_by_name = sorted((path.name, hash_file(path)) for path in files)
    code = [hash_file(path) for path in sorted([*package.rglob("*.py"), *package.rglob("*.jinja")])]
    template = options.chat_template and template_text(options.chat_template)
    shaping = {name: getattr(options, name) for name in sorted(_SHAPING_OPTIONS)}
    own = (path for path in files if path.suffix == ".jinja" or path.name in _TEMPLATE_HOLDERS)
    is_dated = "strftime_now" in template if template else any(b"strftime_now" in path.read_bytes() for path in own)
    versions = [version("transformers"), version("tokenizers")]
    return [files_by_name, code, versions, template, shaping, limit, is_dated and str(now.date())]


def file_stamp(path: Path) -> tuple[int, ...] | None:
    """Return a value that changes with every write to the file, or None if it cannot be opened.

    A second checksum would miss a file that was emptied and written again as it was.
    """
    try:
        # Opening it makes an NFS client ask the server.
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def require_unchanged(stamps: dict[Path, tuple[int, ...] | None]) -> None:
    """Raise if a file no longer has its stamp. Rows that are not those of the key must never reach the cache."""
    for path, stamp in stamps.items():
        if file_stamp(path) != stamp:
            raise UserError(f"{path} changed while it was being read. Run the command again once it is complete.")
