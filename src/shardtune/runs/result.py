"""What a run's folder, or one of its checkpoints, holds."""

from pathlib import Path

from shardtune.base.hub import read_json_object
from shardtune.config.given import Setting
from shardtune.config.options import Options
from shardtune.config.run_file import without_defaults
from shardtune.config.stored_runs import result_settings
from shardtune.config.validate import validate


def result_options(folder: Path, model: str | None, trust_remote_code: bool) -> Options:
    """Return the run's options, changed so that they load its result on this machine."""
    given = {"trust_remote_code": Setting(trust_remote_code, "--trust_remote_code")}
    if model:
        given["model"] = Setting(model, "--model")
    return validate(Options, without_defaults(result_settings(folder, given))).resolved()


def whole_model_options(run: Options, folder: Path) -> Options:
    """Return options that load `folder` frozen. The smallest adapter is added, and starts at zero."""
    fresh = Options(model=str(folder), lora_r=1)
    names = ("model", "revision", "adapter", "quantization", "tune", "matmul", "added_tokens", "lora_r")
    return run.model_copy(update={name: getattr(fresh, name) for name in names})


def stop_token_ids(folder: Path, eos_token_id: int | None) -> list[int]:
    """Return the ids that stop a reply of the run in `folder`, with those that end a trained turn first."""
    path = folder / "generation_config.json"
    saved = read_json_object(path).get("eos_token_id") if path.is_file() else None
    ids = [*(saved if isinstance(saved, list) else [saved]), eos_token_id]
    return [token for token in dict.fromkeys(ids) if token is not None]
