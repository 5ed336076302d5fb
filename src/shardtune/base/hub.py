"""A model's files, in a local folder or on the hub."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, list_repo_files, try_to_load_from_cache

from shardtune.config.hub_errors import REQUEST_ERRORS, download_error, hub_answer
from shardtune.errors import UserError

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_PARALLEL_DOWNLOADS = 8
_GGUF = "GGUF files cannot be trained. Use the checkpoint that it was made from, with --quantization nf4 if need be"


class ModelFiles:
    """Its errors complete a sentence that begins with the model's name."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._unreachable: Exception | None = None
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
        """Return a file that the model may not have, downloaded if need be."""
        path = self.folder / filename
        # The cache also remembers which files a commit lacks.
        if self.revision and try_to_load_from_cache(self._name, filename, revision=self.revision) is None:
            try:
                hf_hub_download(self._name, filename, revision=self.revision)
            except errors.RemoteEntryNotFoundError:
                return None
            except REQUEST_ERRORS as error:
                # A model in the cache needs no hub, not even to learn which optional files it lacks.
                is_unanswered = isinstance(error, errors.LocalEntryNotFoundError)
                if not is_unanswered or (hub_answer(error) and not self.present_weights()):
                    raise download_error(error, filename) from None
                self._unreachable = error
        return path if path.is_file() else None

    def read_json(self, filename: str) -> dict[str, Any] | None:
        return read_json_object(path) if (path := self.find(filename)) else None

    def present_weights(self, other_names: tuple[str, ...] = ()) -> list[Path]:
        """Return the weight files if all of them are on this machine, and otherwise none."""
        paths = (self.folder / name for name in _WEIGHT_FILES + other_names)
        path = next((path for path in paths if path.is_file()), None)
        files = [self.folder / name for name in weight_file_names(path)] if path else []
        return files if all(file.is_file() for file in files) else []

    def weights(self, other_names: tuple[str, ...] = ()) -> list[Path]:
        """Return the weight files, downloaded if need be.

        Other copies of the weights in the repository are left there.
        """
        if present := self.present_weights(other_names):
            return present
        path = next(filter(None, map(self.find, _WEIGHT_FILES + other_names)), None)
        if path is None and self._unreachable:
            raise download_error(self._unreachable, "its weights")
        if path is None:
            raise UserError("it has no model.safetensors or pytorch_model.bin")
        names = weight_file_names(path)
        if self.revision:
            self._download([name for name in names if not (self.folder / name).is_file()])
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise UserError(f"{missing[0]}, which {path.name} names, is missing")
        return [self.folder / name for name in names]

    def _download(self, filenames: list[str]) -> None:
        """Download files side by side. `snapshot_download` would hide the cause behind a partial cached folder."""

        def download(filename: str) -> None:
            try:
                hf_hub_download(self._name, filename, revision=self.revision)
            except errors.RemoteEntryNotFoundError:
                pass
            except REQUEST_ERRORS as error:
                raise download_error(error, filename) from None

        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            list(pool.map(download, filenames))

    def _fetch_config(self, revision: str | None) -> Path:
        try:
            try:
                return Path(hf_hub_download(self._name, "config.json", revision=revision))
            except errors.RemoteEntryNotFoundError:
                raise _no_config(list_repo_files(self._name, revision=revision)) from None
        except (*REQUEST_ERRORS, errors.HFValidationError) as error:  # type: ignore[misc]
            raise download_error(error, "config.json") from None


def weight_file_names(path: Path) -> list[str]:
    """Return the files that the index at `path` names, or the name of `path` if it holds weights itself."""
    if path.suffix != ".json":
        return [path.name]
    shards = read_json_object(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise UserError(f"{path.name} has no weight_map of tensors to files")
    names = sorted(set(shards.values()))
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise UserError(f"{path.name} names {outside[0]}, which is outside the model's folder")
    return names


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
