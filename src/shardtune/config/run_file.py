"""`run.yaml`: every resolved option of a run, in a form that `shardtune train` takes again."""

from pathlib import Path

import yaml

from shardtune.config.given import Setting, Settings, read_settings
from shardtune.config.options import Options
from shardtune.config.validate import validate

RUN_FILE = "run.yaml"
# Lists the files that shardtune wrote, and so marks a folder as a run's.
LEDGER = ".shardtune.json"
# What 0.1.0, which lacked these options, did.
FIRST_RELEASE_MEANINGS = {
    "text_unit": "line",
    "text_prompts": "raw",
    "other_columns": "unused",
    "router_aux_loss_coef": 0.0,
}
# A file with all of these was written by shardtune, which lists every option, and not by hand.
_RARELY_TYPED = {"train_separators", "undesirable_weight", "share_prefixes", "gpu_type", "run_name"}


def write_run_file(options: Options, path: Path) -> None:
    """Write every option to `path`, which is a draft or lies in one: the caller publishes it."""
    text = yaml.safe_dump(options.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    path.write_text(text, encoding="utf-8")


def read_run_file(path: Path) -> Options:
    return validate(Options, without_defaults(read_run_settings(path))).resolved()


def read_run_settings(path: str | Path) -> Settings:
    """Return a YAML file's settings. A run.yaml of 0.1.0 gets the options that say what it meant."""
    settings = read_settings(path)
    if settings.keys() >= _RARELY_TYPED and not settings.keys() & FIRST_RELEASE_MEANINGS:
        settings |= {name: Setting(value, f"{path}: {name}", True) for name, value in FIRST_RELEASE_MEANINGS.items()}
    return settings


def without_defaults(settings: Settings) -> Settings:
    """Drop a file's lines that only restate a default: `lora_r: 16` there does not contradict `tune: full`."""
    options = validate(Options, settings)
    return {
        name: setting
        for name, setting in settings.items()
        if not setting.in_file or getattr(options, name) != Options.model_fields[name].default
    }
