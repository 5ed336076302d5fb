"""Which files a folder or a glob stands for. No file that may be data is left out in silence."""

import glob
import json
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from shardtune.config.options import TRACKERS
from shardtune.config.run_file import LEDGER
from shardtune.console import notice
from shardtune.data.reading.readers import ENDINGS, file_kind
from shardtune.data.reading.splits import files_of_split, list_paths
from shardtune.errors import UserError

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e|copying|changelog|citation)([._-][a-z]{2}([_-][a-z]{2})?)?(\.md|\.txt|\.cff)?"
    r"|requirements\.txt|dataset_infos?\.json|thumbs\.db|makefile|modelfile"
)
# Scripts, settings, logs, pictures and weights.
_NEVER_DATA = {".py", ".sh", ".sbatch", ".slurm", ".ipynb", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".jinja"}
_NEVER_DATA |= {".log", ".out", ".err", ".lock", ".bak", ".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".gguf"}
# What a run writes to its folder without listing it in the ledger.
_UNLISTED_OUTPUT = re.compile("|".join([r"checkpoint-\d+(\.damaged(-\d+)?)?", r"replaced(-\d+)?", *TRACKERS]))


def glob_files(pattern: Path) -> list[Path]:
    """Return the files that match a pattern, in order of name, without what runs and exports wrote."""
    names = sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    # The folder that is named before the first wildcard, in which `glob.escape` may have bracketed a character.
    fixed = next(folder for folder in pattern.parents if not glob.has_magic(re.sub(r"\[[*?\[]\]", "", str(folder))))
    return _without_output([Path(name) for name in names if Path(name).is_file()], len(fixed.parts))


def folder_files(folder: Path, splits: list[str], text_unit: str) -> list[Path]:
    """Return the folder's data files. If their names divide them into splits, those of the split asked for."""
    found = _without_output(sorted(_walk(folder, ())), len(folder.parts))
    passed_over = [
        path for path in found if path.suffix.lower() in _NEVER_DATA or _ABOUT_THE_DATA.fullmatch(path.name.lower())
    ]
    candidates = sorted(set(found).difference(passed_over))
    if not candidates:
        raise UserError(f"dataset: the folder {folder} holds no data file. Their names end in {ENDINGS}.")
    files = files_of_split(folder, candidates, splits, text_unit)
    if unreadable := [path for path in files if not file_kind(path) or not path.is_file()]:
        raise UserError(
            f"dataset: the folder {folder} holds files that cannot be read as data: {list_paths(unreadable, folder)}. "
            f"Move them out, or unpack or convert them to one of {ENDINGS}."
        )
    if others := sorted(set(candidates).difference(files)):
        notice(f"{folder}: left out, as not of this split: {list_paths(others, folder)}")
    if passed_over:
        notice(f"{folder}: left out, as not data: {list_paths(passed_over, folder)}")
    return files


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Yield every file that is not hidden, through links to folders too."""
    if (real := folder.resolve()) not in above:
        for path in folder.iterdir():
            if not path.name.startswith((".", "~$", "__")):
                yield from _walk(path, (*above, real)) if path.is_dir() else [path]


def _without_output(paths: list[Path], searched_depth: int) -> list[Path]:
    """Leave out what runs and exports wrote, which would otherwise become data on a resume.

    Below the searched folder, that is all of a run's or a model's folder. In it, it is the run's own files.
    """

    @cache
    def is_output_folder(folder: Path) -> bool:
        is_model = (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file()
        return os.path.lexists(folder / LEDGER) or (is_model and any(folder.glob("*.safetensors")))

    def is_output(path: Path) -> bool:
        searched, names = Path(*path.parts[:searched_depth]), path.parts[searched_depth:]
        if (own := ledger_files(searched)) is not None and (names[0] in own or _UNLISTED_OUTPUT.fullmatch(names[0])):
            return True
        return any(is_output_folder(folder) for folder in path.parents[: len(names) - 1])

    ledger_files = cache(_ledger_files)
    return [path for path in paths if not is_output(path)]


def _ledger_files(folder: Path) -> list[str] | None:
    """Return the names that a run has written to the folder, or None if it is no run's."""
    try:
        return list(json.loads((folder / LEDGER).read_bytes()).get("files", []))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"dataset: {folder / LEDGER} is damaged ({error}). Name the data files instead.") from None
