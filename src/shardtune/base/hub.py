"""A model's files, in a local folder or on the hub."""

import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, list_repo_files, snapshot_download, try_to_load_from_cache

from shardtune.errors import UserError

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_GGUF = "GGUF files cannot be trained. Use the checkpoint that it was made from, with --quantization nf4 if need be"


class ModelFiles:
    """Its errors complete a sentence that begins with the model's name."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        # The commit of a hub model, so that every file comes from the same one.
        self.revision: str | None = None
        self.folder = Path(name).expanduser()
        if name.lower().endswith(".gguf") and not self.folder.is_dir():
            raise UserError(_GGUF)
        if self.folder.is_file():
            raise UserError("this is a file. Name the folder that holds config.json and the weights")
        if not self.folder.is_dir():
            if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
                raise UserError("there is no such folder")
            self.folder = self._fetch_config(revision).parent
            self.revision = self.folder.name
        elif revision is not None:
            raise UserError(f"--revision {revision} applies to hub models, and this is a local folder")
        if not (self.folder / "config.json").is_file():
            raise _no_config([path.name for path in self.folder.iterdir()])

    def find(self, filename: str) -> Path | None:
        """A file that the model may not have, downloaded if need be."""
        path = self.folder / filename
        # The cache also remembers which files a commit lacks.
        if self.revision and try_to_load_from_cache(self._name, filename, revision=self.revision) is None:
            try:
                hf_hub_download(self._name, filename, revision=self.revision)
            except errors.EntryNotFoundError:
                return None
            except OSError as error:
                raise _download_error(error) from None
        return path if path.is_file() else None

    def read_json(self, filename: str) -> dict[str, Any] | None:
        return read_json_object(path) if (path := self.find(filename)) else None

    def weights(self, other_names: tuple[str, ...] = ()) -> list[Path]:
        """The weight files, downloaded if need be. Other copies of the weights in the repository are left there."""
        path = next(filter(None, map(self.find, _WEIGHT_FILES + other_names)), None)
        if path is None:
            offline = " in the cache, and none could be downloaded" if self.revision else ""
            raise UserError(f"it has no model.safetensors or pytorch_model.bin{offline}")
        if path.suffix != ".json":
            return [path]
        shards = read_json_object(path).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise UserError(f"{path.name} has no weight_map of tensors to files")
        names = sorted(set(shards.values()))
        if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
            raise UserError(f"{path.name} names {outside[0]}, which is outside the model's folder")
        if self.revision and not all((self.folder / name).is_file() for name in names):
            try:
                snapshot_download(self._name, revision=self.revision, allow_patterns=names)
            except OSError as error:
                raise _download_error(error) from None
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise UserError(f"{missing[0]}, which {path.name} names, is missing")
        return [self.folder / name for name in names]

    def _fetch_config(self, revision: str | None) -> Path:
        try:
            return Path(hf_hub_download(self._name, "config.json", revision=revision))
        except errors.RemoteEntryNotFoundError:
            raise _no_config(list_repo_files(self._name, revision=revision)) from None
        except (OSError, errors.HFValidationError) as error:
            raise _download_error(error) from None


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, OSError, RecursionError) as error:
        raise UserError(f"{path.name} cannot be read as JSON ({error})") from None
    if not isinstance(content, dict):
        raise UserError(f"{path.name} holds no JSON object")
    return content


def _no_config(filenames: list[str]) -> UserError:
    if any(name.lower().endswith(".gguf") for name in filenames):
        return UserError(_GGUF)
    if "adapter_config.json" in filenames:
        return UserError("this is an adapter. Give it as --adapter, and its base as --model")
    return UserError("it has no config.json, so it is not a model in the Transformers layout")


def _download_error(error: Exception) -> UserError:
    if isinstance(error, errors.GatedRepoError):
        return UserError("it is gated. Accept its terms on its hub page, then run `hf auth login` or set HF_TOKEN")
    if isinstance(error, errors.RevisionNotFoundError):
        return UserError("it has no such --revision")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return UserError("no folder or hub model has this name. For a private model, run `hf auth login`")
    if isinstance(error, errors.LocalEntryNotFoundError):
        return UserError(
            "it is neither a folder nor in the cache, and the hub cannot be reached. "
            "Check the name, or run `shardtune fetch` where there is a network"
        )
    return UserError(f"the download failed ({error})")
