"""Choose a table, and turn a mix of its keys and ours into our options."""

import os
import re
from collections.abc import Callable
from dataclasses import replace

from shardtune.config.given import Setting, Settings, suggestion
from shardtune.config.options import Options
from shardtune.config.resolve import FIXED_BY_ADAPTER, is_given, without_effect
from shardtune.config.trainers.axolotl import AXOLOTL
from shardtune.config.trainers.llama_factory import LLAMA_FACTORY
from shardtune.config.trainers.llama_recipes import LLAMA_RECIPES
from shardtune.config.trainers.table import Table, Translation
from shardtune.config.trainers.trl import RUN_FSDP_QLORA, TRL
from shardtune.config.validate import validate
from shardtune.errors import UserError

TABLES = {
    "trl": TRL,
    "llama-factory": LLAMA_FACTORY,
    "llama-recipes": LLAMA_RECIPES,
    "axolotl": AXOLOTL,
    "run-fsdp-qlora": RUN_FSDP_QLORA,
}


def translate(trainer: str, settings: Settings, world_size: Callable[[Settings], int]) -> Translation:
    table = TABLES[trainer]
    # Their files list unset keys. TRL's `max_length: null` is the one null that means something.
    settings = dict(
        _respell(table, key, s) for key, s in settings.items() if s.value is not None or key == "max_length"
    )
    foreign = {key: replace(setting, earlier=None) for key, setting in settings.items() if table.knows(key)}
    native = {key: setting for key, setting in settings.items() if key not in foreign}
    for key, setting in native.items():
        if key not in Options.model_fields:
            hint = suggestion(key, [*table.keys.model_fields, *table.renamed, *Options.model_fields])
            raise UserError(
                f"{setting.origin} is not an option of {trainer} or of shardtune."
                f"{trainer_hint([key]) or hint or ' It might change the result, so it is not skipped: remove it.'}"
            )
    validate(Options, native)
    out = Translation(lambda: world_size(native), native)
    table.apply(foreign, out)
    for name in native.keys() & out.options.keys():
        _drop(out, name, f"{name} overrides it")
    _drop_idle_options(out)
    os.environ.update(out.environment)
    return out


def _respell(table: Table, key: str, setting: Setting) -> tuple[str, Setting]:
    """Read llama-recipes' `--lora_config.r` as `--r`, and Transformers' `--no_packing` as `--packing false`."""
    key = re.sub(r"^\w+_config\.", "", key)
    if not table.knows(key) and key.startswith("no_") and table.knows(key[3:]) and setting.value is True:
        return key[3:], replace(setting, value=False)
    return key, setting


def _drop_idle_options(out: Translation) -> None:
    """Drop the translated options that would have no effect.

    Other trainers skip options that do not apply, and their files are full of them. Ours would be refused.
    """
    options = validate(Options, out.options | out.native)
    idle = list(without_effect(options))
    if options.adapter:
        idle.append((FIXED_BY_ADAPTER, "with an adapter to start from"))
    for names, reason in idle:
        for name in names:
            if name in out.options and is_given(options, name):
                _drop(out, name, f"unused {reason}")


def _drop(out: Translation, name: str, reason: str) -> None:
    dropped = out.options.pop(name)
    out.no_effect(reason, *(key for key, setting in out.given.items() if setting is dropped))


def trainer_hint(keys: list[str]) -> str:
    """Name the trainers that know the first of these keys and most of the others."""
    known = {name: sum(map(table.knows, keys)) for name, table in TABLES.items() if table.knows(keys[0])}
    best = [f"--from {name}" for name, count in known.items() if count == max(known.values())]
    return f" It is another trainer's: use {' or '.join(best)}." if best else ""
