"""What a stored run brings along when its result is used: by `eval`, `chat`, `export` and `--adapter`."""

import json
from pathlib import Path

from shardtune.config.adapter_folder import adapter_folder
from shardtune.config.given import Setting, Settings
from shardtune.config.options import OBJECTIVES
from shardtune.config.resolve import LORA_OPTIONS
from shardtune.config.run_file import LEDGER, RUN_FILE, read_run_settings
from shardtune.errors import UserError

# With these, an adapter is the model that was trained. Its template comes with its tokenizer.
CARRIED = ("model", "revision", "quantization", "system_prompt")
# These were for the run's own machine or command. A run.yaml may be a stranger's, so it cannot consent to remote code.
_NOT_FOR_THE_RESULT = (
    *("nproc", "gpu_memory", "host_memory", "pack_tokens", "layout", "offload", "recompute", "compile"),
    *("stall_timeout", "matmul", "trust_remote_code", "chat_template", "adapter", "reference"),
    # The saved adapter has the last word on its own shape.
    *LORA_OPTIONS,
)
# These pick the rows of the run's own data, and do not apply to another `dataset`.
_OF_ITS_DATA = (
    *("dataset_weights", "dataset_dir", "dataset_split", "dataset_config"),
    *("eval_dataset", "val_size", "max_samples"),
)
_BUILT_INTO_A_WHOLE_MODEL = ("model", "revision", "quantization", "tune", "added_tokens")


def carried_by_adapter(given: Settings) -> Settings:
    """Return the base, quantization and system prompt of the adapter's own run, where they are not `given`."""
    adapter = given.get("adapter")
    if not adapter or not adapter.value or isinstance(adapter.value, bool | list | dict):
        return {}
    folder = adapter_folder(adapter.value)
    if (folder / RUN_FILE).is_file():
        stored = read_run_settings(folder / RUN_FILE)
        if _value(stored, "tune") == "full" and not _is_checkpoint(folder):
            raise UserError(f"{adapter.origin} {adapter.value} is a whole model, from full tuning. Give it as --model.")
        return _without_moved_revision({name: stored[name] for name in CARRIED if name in stored}, given)
    try:
        base = json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, KeyError, TypeError):
        return {}  # Loading the adapter says what is wrong with it.
    return {"model": Setting(base, f"{folder / 'adapter_config.json'}: base_model_name_or_path")}


def run_folder_of(path: Path) -> Path | None:
    """Return the run or checkpoint that `path` is, or whose own run.yaml it is."""
    if path.is_dir():
        return path
    is_stored = path.name == RUN_FILE and ((path.parent / LEDGER).is_file() or _is_checkpoint(path.parent))
    return path.parent if is_stored else None


def result_settings(folder: Path, given: Settings) -> Settings:
    """Return the settings that load a run's or a checkpoint's result on this machine, with `given` over them."""
    if not (folder / RUN_FILE).is_file():
        raise UserError(f"{folder} has no {RUN_FILE}. Name the output_dir of a run, or one of its checkpoints.")
    stored = read_run_settings(folder / RUN_FILE)
    dropped = {*_NOT_FOR_THE_RESULT, *(_OF_ITS_DATA if "dataset" in given else ())}
    # The template itself is read from the run's tokenizer. That one was given also decided how text prompts are joined.
    if (template := _value(stored, "chat_template")) == "none":
        dropped.remove("chat_template")
    elif template:
        dropped.add("text_prompts")
    if _value(stored, "precision") != "fp32":
        dropped.add("precision")
    is_full, itself = _value(stored, "tune") == "full", Setting(str(folder), str(folder))
    if _is_checkpoint(folder) or (not is_full and (folder / "adapter_config.json").is_file()):
        own = {"adapter": itself}
    elif is_full and (folder / "config.json").is_file():
        if "model" in given:
            raise UserError(f"--model would have no effect: {folder} holds a whole model. Remove it.")
        dropped.update(_BUILT_INTO_A_WHOLE_MODEL)
        # It is loaded frozen, with the smallest adapter, which starts at zero.
        own = {"model": itself, "lora_r": Setting(1, "lora_r")}
    else:
        steps = sorted(folder.glob("checkpoint-*[0-9]"), key=lambda path: (len(path.name), path.name))
        way_out = f"Finish the run, or name a checkpoint such as {steps[-1]}." if steps else "Finish the run first."
        raise UserError(f"{folder} holds no trained model yet. {way_out}")
    traits = OBJECTIVES.get(str(_value(stored, "objective")))
    if traits and traits.needs_reference and "objective" not in given:
        own["reference"] = Setting(_reference_of(stored, is_whole_model="model" in own), f"{folder / RUN_FILE}")
    kept = {name: setting for name, setting in stored.items() if name not in dropped}
    return _without_moved_revision(kept, given) | own | given


def _reference_of(stored: Settings, is_whole_model: bool) -> object:
    """Return what a preference run was compared with, named so that it means the same beside the run's result."""
    reference = _value(stored, "reference") or "start"
    if reference == "start":
        reference = _value(stored, "adapter") or "base"
    return _value(stored, "model") if reference == "base" and is_whole_model else reference


def _without_moved_revision(stored: Settings, given: Settings) -> Settings:
    """Return `stored` without its revision if `given` moves the model.

    A commit belongs to its repository, so it goes when `given` names the model in another place.
    """
    is_moved = _value(given, "model") not in (None, _value(stored, "model"))
    return {name: setting for name, setting in stored.items() if not (is_moved and name == "revision")}


def _value(settings: Settings, name: str) -> object:
    return settings[name].value if name in settings else None


def _is_checkpoint(folder: Path) -> bool:
    return (folder / "state").is_dir()
